// Every differentiable op: its gradient against finite differences, its float32 kernels against its float64 ones on the
// CPU, and the same again on inputs that are not contiguous.
#include "engine/runtime/recorder.h"
#include "engine/runtime/task_context.h"
#include "tests/check.h"

using namespace shoal;

namespace {

using In = const std::vector<Tensor>&;

struct Case {
  const char* name;
  std::vector<Shape> shapes;
  Tensor (*op)(In);
};

Tensor indices(const Tensor& like, const std::vector<std::int64_t>& values, const Shape& shape) {
  return tensor(values, shape, {.device = like.device()});
}

Tensor constant(const Tensor& like, std::int64_t size, double value) {
  return full({size}, value, {like.dtype(), like.device()});
}

std::vector<Case> cases() {
  const std::vector<Shape> one{{3, 11}}, two{{3, 11}, {3, 11}}, broadcast{{2, 1, 9}, {3, 1}}, image{{2, 9, 4, 5}};
  return {
      {"add", broadcast, [](In x) { return x[0] + x[1]; }},
      {"subtract", broadcast, [](In x) { return x[0] - x[1]; }},
      {"multiply", broadcast, [](In x) { return x[0] * x[1]; }},
      {"divide", broadcast, [](In x) { return x[0] / (abs(x[1]) + 1); }},
      {"with numbers", one, [](In x) { return -(2 - x[0] * 3) / 4 + 1 / (5 + x[0]); }},
      {"maximum", broadcast, [](In x) { return maximum(x[0], x[1]); }},
      {"minimum", broadcast, [](In x) { return minimum(x[0], x[1]); }},
      {"exp", one, [](In x) { return exp(x[0]); }},
      {"log", one, [](In x) { return log(x[0] + 6); }},
      {"sqrt", one, [](In x) { return sqrt(x[0] + 6); }},
      {"abs", one, [](In x) { return abs(x[0]); }},
      {"sin", one, [](In x) { return sin(x[0]); }},
      {"cos", one, [](In x) { return cos(x[0]); }},
      {"tanh", one, [](In x) { return tanh(x[0]); }},
      {"sigmoid", one, [](In x) { return sigmoid(x[0]); }},
      {"relu", one, [](In x) { return relu(x[0]); }},
      {"gelu", one, [](In x) { return gelu(x[0]); }},
      {"gelu by tanh", one, [](In x) { return gelu(x[0], Gelu::tanh); }},
      {"leaky_relu", one, [](In x) { return leaky_relu(x[0], 0.2); }},
      {"pow", one, [](In x) { return pow(x[0], 2) + pow(x[0], 3) + pow(x[0] + 6, -1.5); }},
      {"clamp", one, [](In x) { return clamp(x[0], -0.5, 0.5); }},
      {"where", broadcast, [](In x) { return where(x[0] > 0, x[0], x[1]); }},
      {"masked_fill", one, [](In x) { return masked_fill(x[0], x[0][0] > 0, 2); }},
      {"tril", one, [](In x) { return tril(x[0]); }},
      {"sum",
       {{2, 3, 4}},
       [](In x) {
         return sum(x[0], {0, 2}) + sum(x[0]) + sum(x[0], 1, true)[0][0][1];
       }},
      {"mean",
       {{2, 3, 4}},
       [](In x) {
         return mean(x[0], {-1, 1}, true);
       }},
      {"var", one, [](In x) { return var(x[0], 1); }},
      {"amax", one, [](In x) { return amax(x[0], 0); }},
      {"amin", one, [](In x) { return amin(x[0]); }},
      {"softmax", {{2, 19}}, [](In x) { return softmax(x[0], 1) + softmax(x[0], 0); }},
      {"log_softmax", {{2, 19}}, [](In x) { return log_softmax(x[0], -1); }},
      {"views",
       {{2, 3, 4}},
       [](In x) {
         return x[0].permute({2, 0, 1}).flatten(0, 1).narrow(0, 1, 5).transpose(0, 1)[1].unsqueeze(0).expand({2, 5});
       }},
      {"copies", one, [](In x) { return x[0].transpose(0, 1).contiguous().clone().to("cpu:9").to(x[0].device()); }},
      {"cat",
       {{2, 3}, {2, 1}},
       [](In x) {
         return cat({x[0], x[1], x[0]}, 1);
       }},
      {"stack", two,
       [](In x) {
         return stack({x[0], x[1]}, -1);
       }},
      {"split", one, [](In x) { return split(x[0], 4, 1)[2] * split(x[0], 3, 1)[0]; }},
      {"pad", one,
       [](In x) {
         return pad(x[0], {2, -3, 0, 1}, 0.5);
       }},
      {"flip", one, [](In x) { return flip(flip(x[0], 0), 1); }},
      {"index_select", one,
       [](In x) {
         return index_select(x[0], 1, indices(x[0], {4, 0, 4}, {3}));
       }},
      {"take_along_dim", one,
       [](In x) {
         return take_along_dim(x[0], indices(x[0], {2, 0, 2}, {3, 1}), 0);
       }},
      {"embedding", one,
       [](In x) {
         return embedding(indices(x[0], {2, 0, 2, 2}, {2, 2}), x[0]);
       }},
      {"matmul", {{7, 3}, {3, 9}}, [](In x) { return matmul(x[0], x[1]); }},
      {"matmul of vectors",
       {{9}, {9, 10}, {10}},
       [](In x) { return matmul(matmul(x[0], x[1]), x[2]) + matmul(x[1], x[2]); }},
      {"matmul of batches", {{2, 1, 2, 3}, {3, 3, 2}}, [](In x) { return matmul(x[0], x[1]); }},
      {"linear", {{2, 3, 4}, {5, 4}, {5}}, [](In x) { return linear(x[0], x[1], x[2]); }},
      {"conv2d", {{2, 2, 4, 4}, {3, 2, 3, 3}, {3}}, [](In x) { return conv2d(x[0], x[1], x[2], {.padding = 1}); }},
      {"conv2d in groups",
       {{1, 4, 6, 5}, {2, 2, 2, 3}},
       [](In x) {
         return conv2d(x[0], x[1], {}, {{2, 1}, {1, 0}, {2, 1}, 2});
       }},
      {"max_pool2d", image,
       [](In x) {
         return max_pool2d(x[0], 3, {2, 1});
       }},
      {"avg_pool2d", image,
       [](In x) {
         return avg_pool2d(x[0], {2, 3}, {2, 1});
       }},
      {"batch_norm",
       {{3, 2, 2, 3}, {2}, {2}},
       [](In x) { return batch_norm(x[0], {}, {}, x[1], x[2], {.training = true}); }},
      {"batch_norm in eval",
       {{3, 2}, {2}, {2}},
       [](In x) { return batch_norm(x[0], constant(x[0], 2, 1), constant(x[0], 2, 3), x[1], x[2]); }},
      {"layer_norm", {{2, 17}, {17}, {17}}, [](In x) { return layer_norm(x[0], x[1], x[2]); }},
      {"mse_loss", two, [](In x) { return mse_loss(x[0], x[1]); }},
      {"smooth_l1_loss", two, [](In x) { return smooth_l1_loss(x[0], x[1], {Reduction::sum}); }},
      {"logistic loss", two, [](In x) { return binary_cross_entropy_with_logits(x[0], x[1], {Reduction::none}); }},
      {"cross_entropy", one,
       [](In x) {
         return cross_entropy(x[0], indices(x[0], {10, -100, 0}, {3}));
       }},
      // clang-format off
      {"silu, elu, softplus", one, [](In x) { return silu(x[0]) + elu(x[0], 0.5) * softplus(x[0], 2, 1.5); }},
      {"log1p, rsqrt", one, [](In x) { return log1p(x[0] + 6) * rsqrt(x[0] + 6); }},
      {"floor, round, sign", one, [](In x) { return x[0] * (floor(x[0]) + round(x[0]) + sign(x[0])); }},
      {"pow of tensors", broadcast, [](In x) { return pow(x[0] + 6, x[1]) + pow(2, x[0]); }},
      {"slice, diagonal, diag", one, [](In x) { return diag(x[0].slice(1, -9, 100, 4)[0], 1)[1].slice(0, 1) * diagonal(x[0], 2); }},
      {"triu, roll, repeat", one, [](In x) { return repeat(roll(triu(x[0], 1), -2, 1), {2, 1, 2}); }},
      {"pad by mode", one, [](In x) { return pad(x[0], {2, 3, 1, 0}, PadMode::reflect) * pad(x[0], {0, 5, 0, 1}, PadMode::replicate) * pad(x[0], {6, -1, 1, 0}, PadMode::circular); }},
      {"gather", one, [](In x) { return gather(x[0], 1, indices(x[0], {4, 0, 4, 10}, {2, 2})); }},
      {"scatter_add", two, [](In x) { return scatter_add(x[0], 0, indices(x[0], {2, 0, 2, 1}, {2, 2}), x[1]); }},
      {"index_add", two, [](In x) { return index_add(x[0], 0, indices(x[0], {2, 0, 2}, {3}), x[1]); }},
      {"by a mask", one, [](In x) { return x[0][x[0] > 0] * masked_select(x[0], x[0] > 0); }},
      {"cumsum, cumprod", {{2, 4, 3}}, [](In x) { return cumsum(x[0], 2) + cumprod(x[0], 1) + cumprod(relu(x[0]), -1); }},
      {"sort, topk", one, [](In x) { return sort(x[0], 0).values.narrow(1, 0, 4) * topk(x[0], 4).values; }},
      {"logsumexp, stddev", one, [](In x) { return logsumexp(x[0], 1) * stddev(x[0], 1); }},
      {"norms", one, [](In x) { return normalize(x[0]) * norm(x[0], 1, 0) * norm(x[0], 3, 1, true) / norm(x[0], INFINITY); }},
      {"conv_transpose2d", {{2, 4, 2, 3}, {4, 1, 2, 2}, {2}}, [](In x) { return conv_transpose2d(x[0], x[1], x[2], {{2, 1}, {1, 0}, 1, {1, 2}, 2}); }},
      {"conv1d", {{2, 2, 7}, {3, 2, 3}}, [](In x) { return conv1d(x[0], x[1], {}, {.stride = 2, .padding = 1, .padding_mode = PadMode::reflect}); }},
      {"pooling with ceil_mode", image, [](In x) { return max_pool2d(x[0], 3, {.ceil_mode = true}) * avg_pool2d(x[0], 3, {.ceil_mode = true}); }},
      {"l1_loss, kl_div", two, [](In x) { return l1_loss(x[0], x[1]) + kl_div(x[0], exp(x[1]), {Reduction::batchmean}); }},
      {"binary_cross_entropy", two, [](In x) { return binary_cross_entropy(sigmoid(x[0]), sigmoid(x[1])); }},
      {"pos_weight", two, [](In x) { return binary_cross_entropy_with_logits(x[0], sigmoid(x[1]), {.pos_weight = constant(x[0], 11, 3)}); }},
      {"soft targets", two, [](In x) { return cross_entropy(x[0], softmax(x[1], 1), {.label_smoothing = 0.1}); }},
      {"class weights", one, [](In x) { return cross_entropy(x[0], indices(x[0], {10, -100, 0}, {3}), {.weight = arange(11) + 1, .label_smoothing = 0.2}); }},
      // clang-format on
  };
}

// The same values, with the dimensions reversed in memory and a gap after every element.
Tensor scattered(const Tensor& x) {
  std::vector<std::int64_t> reversed;
  for (int dim = x.dim() - 1; dim >= 0; --dim) reversed.push_back(dim);
  return stack({x.permute(reversed), x.permute(reversed)}, -1).narrow(-1, 1, 1).squeeze(-1).permute(reversed);
}

// The output, then each input's gradient.
std::vector<Tensor> results(const Case& c, std::vector<Tensor> inputs) {
  for (Tensor& input : inputs) input = input.detach().requires_grad_();
  std::vector<Tensor> all{c.op(inputs)};
  all[0].backward(cos(arange(all[0].numel())).reshape(all[0].shape()));
  for (const Tensor& input : inputs) all.push_back(input.grad());
  return all;
}

}  // namespace

TEST_CASE("every op passes gradcheck, and agrees across dtypes, devices and layouts") {
  for (const Case& c : cases()) {
    INFO(std::string(c.name));
    manual_seed(3);
    std::vector<Tensor> exact, doubles, floats, strided;
    for (const Shape& shape : c.shapes) {
      floats.push_back(randn(shape));
      strided.push_back(scattered(floats.back()));
      doubles.push_back(floats.back().to(DType::float64));
      exact.push_back(doubles.back().to("cpu"));
    }
    CHECK_NOTHROW(autograd::gradcheck(c.op, exact));
    const std::vector<Tensor> expected = results(c, exact);
    for (const auto& inputs : {doubles, floats, strided}) {
      const std::vector<Tensor> actual = results(c, inputs);
      const double tolerance = inputs[0].dtype() == DType::float64 ? 1e-11 : 2e-5;
      for (std::size_t i = 0; i < expected.size(); ++i) CHECK_CLOSE(actual[i], expected[i], tolerance);
    }
  }
}

TEST_CASE("every op's gradient passes gradcheck in its turn, or is an Error that names the op") {
  for (const Case& c : cases()) {
    INFO(std::string(c.name));
    manual_seed(3);
    std::vector<Tensor> inputs;
    for (const Shape& shape : c.shapes) inputs.push_back(randn(shape, {DType::float64, "cpu", true}));
    const auto gradients = [&](In given) {
      const detail::Scoped recording(detail::task_context().recording, true);
      std::vector<Tensor> x;
      for (const Tensor& input : given) x.push_back(input.requires_grad() ? input : input.detach().requires_grad_());
      std::vector<Tensor> all = autograd::grad(sum(sin(c.op(x))), x, {.create_graph = true});
      for (Tensor& grad : all) grad = grad.flatten();
      return cat(all);
    };
    if (std::string(c.name).starts_with("batch_norm")) {
      CHECK_ERROR(gradients(inputs), "batch_norm", "create_graph");
      continue;
    }
    CHECK_NOTHROW(autograd::gradcheck(gradients, inputs));
    const Tensor recorded = gradients(inputs);
    std::vector<Tensor> plain, moved;
    for (const Tensor& input : inputs) CHECK(!input.grad().defined());
    sum(sin(c.op(inputs))).backward();
    for (const Tensor& input : inputs) plain.push_back(input.grad().flatten());
    CHECK_CLOSE(recorded, cat(plain), 1e-10);
    for (const Tensor& input : inputs) moved.push_back(input.detach().to(test::device()));
    CHECK_CLOSE(gradients(moved), recorded, 1e-10);
  }
}

TEST_CASE("autograd::grad gives derivatives of any order, and says what it cannot do") {
  const Tensor x = full({}, 2, {DType::float64, {}, true}), unused = ones({}, {.requires_grad = true});
  Tensor y = x * x * x * x;
  for (const double expected : {32, 48, 48, 24}) {
    y = autograd::grad(y, {x}, {.create_graph = true})[0];
    CHECK(y.item() == expected);
  }
  const Tensor middle = exp(x), out = middle * 3;
  CHECK(autograd::grad(out, {middle, x}, {.retain_graph = true})[0].item() == 3);
  CHECK(!autograd::grad(out, {x}, {.retain_graph = true})[0].requires_grad());
  CHECK_ERROR(autograd::grad(out, {unused}), "input 0", "allow_unused");
  CHECK(!autograd::grad(out, {unused, x}, {.allow_unused = true})[0].defined());
  CHECK_ERROR(autograd::grad(out, {x}), "freed this graph");
  CHECK_ERROR(autograd::grad(exp(x), {x.detach()}), "requires_grad_()");
  const Tensor own = autograd::function(
      "mine", {x}, [&] { return x.clone(); }, [](const Tensor& grad, auto&&...) { return std::vector{grad}; });
  CHECK_ERROR(autograd::grad(own, {x}, {.create_graph = true}), "mine", "create_graph");
  CHECK(!x.grad().defined());
}

TEST_CASE("sort agrees with std::stable_sort at every length, with ties and NaN") {
  manual_seed(5);
  for (const std::int64_t n : {1, 2, 7, 63, 64, 300}) {
    const Tensor ties = randint(-9, 9, {n}), reals = masked_fill(ties * 0.5, ties == 3, NAN);
    for (const Tensor& x : {ties, reals, reals.to(DType::float64)}) {
      for (const bool descending : {false, true}) {
        const auto keys = where(isnan(x), 99, x).to_vector<double>();
        auto order = arange(n).to_vector<std::int64_t>();
        std::ranges::stable_sort(order, {}, [&](std::int64_t i) { return descending ? -keys[i] : keys[i]; });
        CHECK_CLOSE(sort(x, 0, descending).indices, tensor(order, {n}), 0);
        CHECK_CLOSE(topk(x, (n + 40) / 41, 0, descending).indices, tensor(order, {n}).narrow(0, 0, (n + 40) / 41), 0);
      }
    }
  }
}

TEST_CASE("multinomial without replacement repeats nothing, and draws in proportion") {
  manual_seed(6);
  const Tensor draws = multinomial(tensor({1.0, 0.0, 3.0, 4.0}).expand({4000, 4}), 3, false);
  CHECK(all(sort(draws).values == tensor({0, 2, 3})).item<bool>());
  CHECK_CLOSE(mean(one_hot(draws.transpose(0, 1)[0], 4) * 1.0, 0), tensor({0.125, 0.0, 0.375, 0.5}), 0.03);
  CHECK_ERROR(multinomial(tensor({1.0, 0.0}), 2, false), "fewer above 0");
}

TEST_CASE("dropout keeps the mean, and its gradient is its mask") {
  const Tensor x = ones({10'000}, {.requires_grad = true});
  const Tensor y = dropout(x, 0.25);
  sum(y).backward();
  CHECK(std::abs(sum(y == 0).item() - 2500) < 200);
  CHECK(amax(y).item() == doctest::Approx(4.0 / 3));
  CHECK_CLOSE(x.grad(), y);
  CHECK_CLOSE(dropout(x, 1), zeros_like(x));
  CHECK_CLOSE(dropout(x, 0.25, false), x);
}

TEST_CASE("the bytes that a loop over slices allocates grow in line with the slices") {
  struct Counter : detail::Listener {
    void begin(const detail::Event& /*event*/) override {}
    void end() override {}
    void allocated(Device /*device*/, const void* /*block*/, std::size_t size) override { bytes += size; }
    std::size_t bytes = 0;
  };
  using Slice = Tensor (*)(const Tensor& x, std::int64_t t);
  const std::vector<std::pair<std::string, Slice>> slices{
      {"operator[]", [](const Tensor& x, std::int64_t t) { return x[t]; }},
      {"narrow", [](const Tensor& x, std::int64_t t) { return x.narrow(0, t, 1); }},
      {"index_select", [](const Tensor& x, std::int64_t t) { return index_select(x, 0, tensor({t})); }},
      {"take_along_dim",
       [](const Tensor& x, std::int64_t t) {
         return take_along_dim(x, full({1, 1}, t), 0);
       }},
      {"embedding", [](const Tensor& x, std::int64_t t) { return embedding(tensor({t}), x); }}};
  for (const auto& entry : slices) {
    for (const bool transposed : {false, true}) {
      CAPTURE(entry.first);
      CAPTURE(transposed);
      const auto bytes_for = [&](std::int64_t steps) {
        const Tensor leaf = randn(transposed ? Shape{16, steps} : Shape{steps, 16}, {.requires_grad = true});
        const Tensor x = transposed ? leaf.transpose(0, 1) : leaf;
        const auto counter = std::make_shared<Counter>();
        detail::add_listener(counter);
        Tensor h = zeros({1, 16});
        for (std::int64_t t = 0; t < steps; ++t) h = h + entry.second(x, t) * t;
        sum(h).backward();
        detail::remove_listener(counter.get());
        const Tensor weights = arange(steps).unsqueeze(1).expand(x.shape());
        CHECK_CLOSE(h[0], sum(x * weights, 0), 1e-2);
        CHECK_CLOSE(transposed ? leaf.grad().transpose(0, 1) : leaf.grad(), weights);
        return counter->bytes;
      };
      CHECK(bytes_for(400) < 11 * bytes_for(40));
    }
  }
}

TEST_CASE("slices add to a gradient that lies in another order, or that others hold") {
  const Tensor x = ones({2, 3}, {.requires_grad = true}), seed = ones({3, 2}).transpose(0, 1);
  const Tensor parts = sum(index_select(x, 1, tensor({2, 2}))) + sum(x[0]);
  const Tensor whole = autograd::function(
      "same", {x}, [] { return zeros({}); }, [&](auto&&...) { return std::vector{seed}; });
  (parts + whole).backward();
  CHECK_CLOSE(x.grad().flatten(), tensor({2, 2, 4, 1, 1, 3}));
  CHECK_CLOSE(seed, ones({2, 3}));
}
