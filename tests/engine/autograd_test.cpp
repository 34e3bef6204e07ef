// The graph and the backward pass.
#include "tests/check.h"

using namespace shoal;

TEST_CASE("gradients follow the chain rule, and add up over paths and passes") {
  const Tensor x = tensor({1.0, 2.0, 3.0}, {.requires_grad = true});
  CHECK_FALSE(x.grad().defined());
  sum(x * x + 3 * x).backward();
  CHECK_CLOSE(x.grad(), tensor({5.0, 7.0, 9.0}));
  sum(x).backward();
  CHECK_CLOSE(x.grad(), tensor({6.0, 8.0, 10.0}));
}

TEST_CASE("two leaves never share one gradient's memory") {
  const Tensor a = zeros({2}, {.requires_grad = true}), b = zeros({2}, {.requires_grad = true});
  const Tensor seed = tensor({1.0, 2.0});
  (a + b).backward(seed);
  a.grad() *= 10;
  CHECK_CLOSE(b.grad(), tensor({1.0, 2.0}));
  CHECK_CLOSE(seed, tensor({1.0, 2.0}));
}

TEST_CASE("a gradient that two nodes share is not overwritten by either") {
  const Tensor x = tensor({-1.0, 2.0}, {.requires_grad = true});
  sum((relu(x) + relu(-x)) * tensor({3.0, 5.0})).backward();
  CHECK_CLOSE(x.grad(), tensor({-3.0, 5.0}));
}

TEST_CASE("a second backward, and one of a non-scalar, say what to do") {
  const Tensor x = ones({3}, {.requires_grad = true});
  const Tensor y = sum(x * x);
  y.backward({}, {.retain_graph = true});
  y.backward();
  CHECK_ERROR(y.backward(), "freed", "retain_graph");
  CHECK_CLOSE(x.grad(), full({3}, 4.0));
  CHECK_ERROR((x * x).backward(), "[3]", "sum()");
  CHECK_ERROR((x * x).backward(ones({2})), "[2]", "[3]");
  CHECK_ERROR(sum(ones({2})).backward(), "no graph");
}

TEST_CASE("changing a saved tensor is an error in backward, and changing a tracked one at once") {
  Tensor x = ones({2}, {.requires_grad = true}), scale = ones({2});
  const Tensor y = sum(x * scale);
  scale[0].fill_(2);
  CHECK_ERROR(y.backward(), "changed in place");
  CHECK_ERROR(x += 1, "x = x + y", "NoGrad");
  CHECK_ERROR(scale.copy_(x), "requires a gradient");
  const NoGrad no_grad;
  x += 1;
  CHECK_CLOSE(x, full({2}, 2.0));
  CHECK_FALSE((x * 2).requires_grad());
}

TEST_CASE("a hook sees the whole gradient once, may replace it, and can be removed") {
  const Tensor x = ones({2}, {.requires_grad = true});
  const Tensor y = x * 2;
  std::vector<float> seen;
  HookHandle handle = y.register_hook([&](const Tensor& grad) {
    seen.push_back(grad[0].item<float>());
    return grad * 10;
  });
  const Tensor loss = sum(y + y * 3);
  loss.backward({}, {.retain_graph = true});
  CHECK_CLOSE(x.grad(), full({2}, 80.0));
  handle.remove();
  loss.backward();
  CHECK(seen == std::vector<float>{4});
  CHECK_CLOSE(x.grad(), full({2}, 88.0));
}

TEST_CASE("a hook that returns the wrong shape or starts a backward is an error") {
  const Tensor x = ones({2}, {.requires_grad = true}), other = sum(ones({2}, {.requires_grad = true}));
  HookHandle handle = x.register_hook([](const Tensor&) { return ones({3}); });
  CHECK_ERROR(sum(x).backward(), "a hook", "[3]", "[2]");
  handle.remove();
  x.register_hook([&](const Tensor&) {
    other.backward();
    return Tensor();
  });
  CHECK_ERROR(sum(x).backward(), "inside another");
}

TEST_CASE("hooks on several devices run in one order every time") {
  const auto devices = test::devices(4);
  const auto order = [&] {
    std::vector<std::size_t> calls;
    const auto outputs = parallel::parallel_apply(devices, [&](std::size_t i) {
      const Tensor y = exp(ones({2}, {.requires_grad = true}));
      y.register_hook([&calls, i](const Tensor&) {
        calls.push_back(i);
        return Tensor();
      });
      return y * y;
    });
    sum(parallel::gather(outputs, devices[0])).backward();
    return calls;
  };
  const auto first = order();
  CHECK(first.size() == 4);
  for (int run = 0; run < 20; ++run) CHECK(order() == first);
}

TEST_CASE("a long chain neither runs nor is destroyed by recursion") {
  const Tensor x = ones({1}, {.device = "cpu", .requires_grad = true});
  Tensor y = x;
  for (int i = 0; i < 200'000; ++i) y = y.reshape({1});
  y.backward();
  CHECK(x.grad().item() == 1);
  y = Tensor();
}

TEST_CASE("the pass frees saved tensors, and the graph has no cycles") {
  const Tensor x = ones({1000}, {.requires_grad = true});
  const std::size_t before = memory_stats(x.device()).allocated;
  static_cast<void>(sum(exp(tanh(x))));
  CHECK(memory_stats(x.device()).allocated == before);
  const Tensor loss = sum(exp(tanh(x)));
  loss.backward();
  CHECK(memory_stats(x.device()).allocated == before + 4000 + 4);
}

TEST_CASE("a user's function has its own gradient, which gradcheck judges") {
  const auto cube = [](double factor) {
    return [factor](const std::vector<Tensor>& in) {
      return autograd::function(
          "cube", in, [&] { return in[0] * in[0] * in[0]; },
          [factor](const Tensor& grad, const std::vector<Tensor>& inputs, const Tensor&) {
            return std::vector{grad * factor * inputs[0] * inputs[0]};
          });
    };
  };
  const Tensor x = tensor({1.0, 3.0}, {.dtype = DType::float64, .requires_grad = true});
  autograd::gradcheck(cube(3), {x});
  CHECK_ERROR(autograd::gradcheck(cube(2), {x}), "element 1 of input 0", "18", "27");
  CHECK_ERROR(autograd::gradcheck(cube(3), {ones({2}, {.requires_grad = true})}), "float64");
  CHECK_FALSE(x.grad().defined());

  const auto returning = [&](const std::vector<Tensor>& grads) {
    return sum(autograd::function(
        "odd", {x}, [&] { return x.detach(); }, [=](auto&, auto&, auto&) { return grads; }));
  };
  CHECK_ERROR(returning({}).backward(), "odd", "0 gradients for 1");
  CHECK_ERROR(returning({ones({5})}).backward(), "odd", "[5]", "[2]");
}

TEST_CASE("a refused change is no change, and a leaf that is frozen after forward gets no gradient") {
  Tensor x = ones({2}), a = ones({2}, {.requires_grad = true}), b = ones({2}, {.requires_grad = true});
  const Tensor loss = sum(x * a * b);
  CHECK_ERROR(x += ones({3}), "broadcast");
  b.requires_grad_(false);
  loss.backward();
  CHECK_CLOSE(a.grad(), ones({2}));
  CHECK_FALSE(b.grad().defined());
}

TEST_CASE("a checkpoint notices a change to a tensor that no op saved") {
  const Tensor w = ones({1000}, {.requires_grad = true}), shift = zeros({1000});
  const Tensor y = autograd::checkpoint([&](const Tensor& t) { return pow(t + shift, 2); }, w);
  shift[1] += 5;
  CHECK_ERROR(sum(y).backward(), "changed in place");
}

TEST_CASE("a layer that is converted or moved between forward and backward gives an Error, and keeps its gradient") {
  for (const bool moves : {false, true}) {
    if (moves && !test::distinct(2)) continue;
    nn::Linear layer(2, 1);
    layer.to(DType::float64);
    const Tensor x = full({1, 2}, 2, {.dtype = DType::float64});
    sum(layer(x)).backward();
    const Tensor loss = sum(layer(x));
    moves ? layer.to(test::devices(2)[1]) : layer.to(DType::float32);
    CHECK_ERROR(loss.backward(), "run its forward pass again");
    CHECK_CLOSE(layer.weight.grad(), full({1, 2}, 2));
  }
}
