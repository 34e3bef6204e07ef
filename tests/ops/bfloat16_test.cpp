// bfloat16 and Autocast on one device. tests/golden compares every op's error with PyTorch's.
#include <bit>
#include <limits>

#include "tests/check.h"
#include "tests/scratch.h"

using namespace shoal;

namespace {

constexpr DType bf16 = DType::bfloat16;

Tensor rounded(const Tensor& x) { return x.detach().to(bf16).to(DType::float32); }

}  // namespace

TEST_CASE("converting to bfloat16 rounds to the nearest, and a tie to the even one") {
  constexpr float step = 1.0F / 128, infinity = std::numeric_limits<float>::infinity();
  const float almost_infinity = std::bit_cast<float>(0x7F800001U), all_ones = std::bit_cast<float>(0xFFFFFFFFU);
  const Tensor x = tensor({1 + step / 2, 1 + 3 * step / 2, 1 + 0.51F * step, -1 - 0.49F * step, 3.4e38F, -infinity,
                           almost_infinity, all_ones});
  CHECK_CLOSE(x.to(bf16), tensor({1.0F, 1 + 2 * step, 1 + step, -1.0F, infinity, -infinity, NAN, NAN}), 0);
}

TEST_CASE("sums and products of bfloat16 accumulate in float32") {
  const Tensor many = ones({4096}, {.dtype = bf16});  // a bfloat16 sum would stop growing at 256
  CHECK(sum(many).item() == 4096);
  CHECK(mean(many).item() == 1);
  CHECK(sum(many.reshape({2048, 2}), 0).to_vector() == std::vector<float>{2048, 2048});
  CHECK(matmul(many, many).item() == 4096);
  CHECK(cumsum(many, 0)[4095].item() == 4096);
  CHECK(softmax(many, 0)[0].item() == 1.0 / 4096);
  CHECK(conv2d(many.reshape({1, 256, 4, 4}), many.reshape({1, 256, 4, 4})).item() == 4096);
  CHECK(avg_pool2d(many.reshape({1, 1, 64, 64}), 64).item() == 1);

  const Tensor table = ones({1, 2}, {.dtype = bf16, .requires_grad = true});
  sum(index_select(table, 0, zeros({1024}, {.dtype = DType::int64}))).backward();
  CHECK(table.grad().to_vector() == std::vector<float>{1024, 1024});
  const Tensor spread = ones({1}, {.dtype = bf16, .requires_grad = true});
  sum(spread * many).backward();
  CHECK(spread.grad().item() == 4096);
}

TEST_CASE("Autocast runs products in bfloat16, and keeps statistics, losses and gradients in float32") {
  nn::Linear layer(6, 5);
  nn::Conv2d conv(2, 3, 3);
  const Tensor x = randn({4, 6}), heads = randn({1, 2, 3, 8});
  {
    const Autocast autocast;
    const Tensor y = layer(x), image = conv(randn({2, 2, 5, 5}));
    for (const Tensor& result : {y, image, relu(y), matmul(x, x.transpose(0, 1)), max_pool2d(image, 2),
                                 scaled_dot_product_attention(heads, heads, heads)})
      CHECK(result.dtype() == bf16);
    const Tensor loss = cross_entropy(y, tensor({0, 1, 2, 3})) + mse_loss(image, zeros(image.shape()));
    for (const Tensor& result : {loss, sum(y), mean(y), softmax(y, 1), x + 1}) CHECK(result.dtype() == DType::float32);
    loss.backward();
    CHECK(matmul(x.to(DType::float64), x.to(DType::float64).transpose(0, 1)).dtype() == DType::float64);
    const Autocast off(false);
    CHECK(layer(x).dtype() == DType::float32);
    CHECK_ERROR(layer(x.to(bf16)), "bfloat16", "Autocast");
  }
  CHECK(layer(x).dtype() == DType::float32);
  for (const Tensor& p : {layer.weight, layer.bias, conv.weight, conv.bias}) CHECK(p.grad().dtype() == DType::float32);
}

TEST_CASE("under Autocast a layer's gradients are the exact products of its rounded operands") {
  nn::Linear layer(40, 30);
  const Tensor x = randn({50, 40}, {.requires_grad = true}), grad = rounded(randn({50, 30}));
  const Autocast autocast;
  for (int pass = 0; pass < 2; ++pass) layer(x).backward(grad);
  const Autocast off(false);
  CHECK_CLOSE(layer.weight.grad(), 2 * matmul(grad.transpose(0, 1), rounded(x)), 1e-4);
  CHECK_CLOSE(layer.bias.grad(), 2 * sum(grad, 0), 1e-4);
  CHECK_CLOSE(x.grad(), 2 * matmul(grad, rounded(layer.weight)), 1e-4);
}

TEST_CASE("a gradient penalty under Autocast is float32's, to bfloat16's precision") {
  nn::Sequential critic(nn::Conv2d(2, 4, 3), nn::Tanh(), nn::Flatten(), nn::Linear(16, 8), nn::Tanh(),
                        nn::Linear(8, 1));
  const Tensor x = randn({5, 2, 4, 4}, {.requires_grad = true}), weight = critic.parameters()[0];
  const auto gradient = [&](bool on) {
    const Autocast autocast(on);
    const Tensor slope = autograd::grad(sum(critic(x)), {x}, {.create_graph = true})[0];
    return autograd::grad(sum(slope * slope), {weight})[0];
  };
  const Tensor exact = gradient(false), mixed = gradient(true);
  const double error = (norm(mixed - exact) / norm(exact)).item();
  CHECK(error > 1e-5);
  CHECK(error < 0.03);
}

TEST_CASE("a checkpoint's second run is under the Autocast of its first") {
  nn::Sequential model(nn::Linear(6, 6), nn::Tanh(), nn::Linear(6, 2));
  const Tensor x = randn({4, 6}), weight = model.parameters()[0];
  const auto gradient = [&](bool forward_on, bool checkpointed) {
    Tensor loss;
    {
      const Autocast autocast(forward_on);
      loss = sum(checkpointed ? autograd::checkpoint([&](const Tensor& rows) { return model(rows); }, x) : model(x));
    }
    const Autocast opposite(!forward_on);
    model.zero_grad();
    loss.backward();
    return weight.grad().clone();
  };
  for (const bool on : {false, true}) CHECK_CLOSE(gradient(on, true), gradient(on, false), 0);
  CHECK(test::difference(gradient(true, true), gradient(false, true)) != "");
}

TEST_CASE("filling bfloat16 with a number that would become infinite is an Error") {
  const Tensor x = ones({2}, {.dtype = bf16});
  CHECK_ERROR(masked_fill(x, x > 0, std::numeric_limits<float>::lowest()), "masked_fill", "bfloat16", "cannot hold");
  CHECK_ERROR(full({2}, 1e39, {.dtype = bf16}), "full", "cannot hold");
  CHECK(masked_fill(x, x > 0, -0x1.fep127)[0].item() == -0x1.fep127);
  CHECK(std::isinf(masked_fill(x, x > 0, -INFINITY)[0].item()));
}

TEST_CASE("a function's backward runs under its forward's Autocast, and it and hooks may mix the two dtypes") {
  const Tensor x = ones({2, 3}, {.requires_grad = true}), weight = full({4, 3}, 0.5);
  Tensor loss;
  {
    const Autocast autocast;
    const Tensor y = autograd::function(
        "layer", {x}, [&] { return linear(x, weight); },
        [&](const Tensor& grad, const auto&, const auto&) { return std::vector{matmul(grad, weight)}; });
    y.register_hook([](const Tensor& grad) { return grad * full({4}, 3.0); });
    loss = sum(autograd::function(
        "straight_through", {y}, [&] { return round(y.to(DType::float32)); },
        [](const Tensor& grad, const auto&, const auto&) { return std::vector{grad}; }));
  }
  loss.backward();
  CHECK(x.grad().dtype() == DType::float32);
  CHECK_CLOSE(x.grad(), full({2, 3}, 6.0));
}

TEST_CASE("under Autocast, adding by index takes float32 with bfloat16") {
  const Autocast autocast;
  const Tensor x = ones({2}, {.dtype = bf16}), source = full({2}, 0.001), twice = tensor({1, 1});
  CHECK_CLOSE(index_add(x, 0, twice, source), tensor({1.0, 1.002}));
  CHECK_CLOSE(scatter_add(x, 0, twice, source), tensor({1.0, 1.002}));
}

TEST_CASE("bfloat16 goes through files unchanged, and is widened unless asked not to") {
  const Scratch folder;
  const Tensor x = randn({5, 3}).to(bf16).transpose(0, 1);
  save({{"x", x}}, folder / "x.safetensors");
  const Tensor wide = load(folder / "x.safetensors").at("x");
  const Tensor kept = load_file(folder / "x.safetensors", {.widen = false}).at("x");
  CHECK(wide.dtype() == DType::float32);
  CHECK(kept.dtype() == bf16);
  data::write_npy(x, folder / "x.npy");
  for (const Tensor& read : {wide, kept, data::read_npy(folder / "x.npy")}) CHECK_CLOSE(read, x, 0);
}

TEST_CASE("a model in bfloat16 resumes with its optimizer's state as if it had never stopped") {
  const Scratch folder;
  const Tensor x = randn({8, 4}).to(bf16), start = randn({3, 4}).to(bf16);
  const Tensor first = start.clone().requires_grad_(), second = start.clone().requires_grad_();
  optim::Adam unbroken({first}, {.lr = 0.1}), resumed({second}, {.lr = 0.1});
  const auto step = [&](optim::Optimizer& optimizer, const Tensor& weight) {
    optimizer.zero_grad();
    mse_loss(linear(x, weight), x.narrow(1, 0, 3)).backward();
    optimizer.step();
  };
  step(unbroken, first);
  save(unbroken.state_dict(), folder / "adam.safetensors");
  resumed.load_state_dict(load(folder / "adam.safetensors"));
  second.detach().copy_(first.detach());
  step(unbroken, first);
  step(resumed, second);
  CHECK_CLOSE(second, first, 0);
  CHECK(test::difference(first, start, 0.05) != "");
}
