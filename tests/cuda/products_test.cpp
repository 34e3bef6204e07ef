// Products, convolutions and attention on NVIDIA's libraries, on any GPU, real or simulated. Expected values are the
// CPU's in float32, from inputs that bfloat16 holds exactly.
#include <filesystem>
#include <random>

#include "engine/tensor_impl.h"
#include "tests/check.h"

using namespace shoal;

namespace {

using Inputs = std::vector<Tensor>;
using Function = std::function<Tensor(const Inputs&)>;

enum class Precision : std::uint8_t { float32, bfloat16, autocast };
constexpr double one_rounding = 0x1p-8;

Tensor exact_numbers(const Shape& shape) {
  return randn(shape, {.device = "cpu"}).to(DType::bfloat16).to(DType::float32);
}

// The result, and then the gradient of each input.
Inputs evaluate(const Function& f, const std::vector<Shape>& shapes, Device device, Precision precision) {
  const DeviceGuard guard(device);
  manual_seed(0);
  const DType dtype = precision == Precision::bfloat16 ? DType::bfloat16 : DType::float32;
  Inputs inputs;
  for (const Shape& shape : shapes) inputs.push_back(exact_numbers(shape).to(device).to(dtype).requires_grad_());
  const Autocast autocast(precision == Precision::autocast);
  Inputs results{f(inputs)};
  CHECK(results[0].dtype() == (precision == Precision::float32 ? DType::float32 : DType::bfloat16));
  results[0].backward(exact_numbers(results[0].shape()).to(device).to(results[0].dtype()));
  for (const Tensor& input : inputs) results.push_back(input.grad());
  return results;
}

// `tolerance` is a share of each tensor's largest element.
void check_against_cpu(const Function& f, const std::vector<Shape>& shapes, double tolerance,
                       std::initializer_list<Precision> precisions = {Precision::bfloat16, Precision::autocast}) {
  const Inputs expected = evaluate(f, shapes, "cpu", Precision::float32);
  for (const Precision precision : precisions) {
    const Inputs actual = evaluate(f, shapes, test::device(), precision);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      INFO("precision ", static_cast<int>(precision), ", result ", i, " for ", shapes[0]);
      REQUIRE(actual[i].shape() == expected[i].shape());
      const Tensor error = actual[i].to("cpu").to(DType::float32) - expected[i];
      CHECK(amax(abs(error)).item() <= tolerance * amax(abs(expected[i])).item());
    }
  }
}

Tensor layer(const Inputs& x) { return linear(x[0], x[1], x[2]); }

Function attention(AttentionOptions options) {
  return [=](const Inputs& x) { return scaled_dot_product_attention(x[0], x[1], x[2], options); };
}

// The kernels round the weights and their gradients on the way, as well as the results.
constexpr double attention_tolerance = 4 * one_rounding;

}  // namespace

TEST_CASE("a product in bfloat16 is rounded once, however its matrices lie") {
  const Function product = [](const Inputs& x) { return matmul(x[0], x[1]); };
  check_against_cpu(product, {{5, 4099}, {4099, 3}}, one_rounding);
  check_against_cpu(product, {{3, 16, 8}, {3, 8, 24}}, one_rounding);
  check_against_cpu([](const Inputs& x) { return matmul(x[0].transpose(0, 1), x[1].narrow(1, 1, 6)); },
                    {{9, 4}, {9, 8}}, one_rounding);
}

TEST_CASE("a layer adds its bias in the product, at any size") {
  for (const Shape& sizes : {Shape{16, 8, 24}, {7, 5, 3}, {1, 9, 4}, {33, 26, 1}, {1, 1, 1}, {3, 2050, 2}}) {
    const std::vector<Shape> shapes{{sizes[0], sizes[1]}, {sizes[2], sizes[1]}, {sizes[2]}};
    check_against_cpu(layer, shapes, 1e-5, {Precision::float32});
    check_against_cpu(layer, shapes, one_rounding);
  }
}

TEST_CASE("a layer of one shape takes tensors that start anywhere") {
  for (int variant = 0; variant < 8; ++variant) {  // the aligned ones first, whose plan the others must not use
    const Function shifted = [=](const Inputs& x) {
      return linear(x[0].narrow(0, variant & 1, 64).view({4, 16}), x[1].narrow(0, variant / 2 & 1, 128).view({8, 16}),
                    x[2].narrow(0, variant / 4, 8));
    };
    check_against_cpu(shifted, {{65}, {129}, {9}}, 1e-5, {Precision::float32});
    check_against_cpu(shifted, {{65}, {129}, {9}}, one_rounding);
  }
}

TEST_CASE("a large layer with an odd number of outputs is right under Autocast, which pads it") {
  check_against_cpu(layer, {{520, 512}, {515, 512}, {515}}, one_rounding, {Precision::autocast});  // in two blocks
}

TEST_CASE("a convolution in bfloat16 is rounded once") {
  const auto convolution = [](Conv2dOptions options) -> Function {
    return [=](const Inputs& x) { return conv2d(x[0], x[1], {}, options); };
  };
  check_against_cpu(convolution({.padding = 1}), {{2, 8, 6, 5}, {16, 8, 3, 3}}, one_rounding);
  check_against_cpu(convolution({.stride = 2, .padding = 3}), {{2, 3, 9, 9}, {8, 3, 7, 7}}, one_rounding);
  check_against_cpu(convolution({.groups = 2}), {{1, 4, 5, 5}, {6, 2, 2, 3}}, one_rounding);
  check_against_cpu([](const Inputs& x) { return conv_transpose2d(x[0], x[1]); }, {{2, 8, 3, 4}, {8, 4, 2, 3}},
                    one_rounding);
}

TEST_CASE("a convolution in bfloat16 adds its bias before it rounds") {
  const Autocast autocast;
  for (int call = 0; call < 2; ++call) {  // the first tries several algorithms on the same output
    const Tensor y = conv2d(ones({1, 257, 1, 2}), ones({2, 257, 1, 1}), tensor({1.0, -1.0}));
    CHECK(y.to_vector() == std::vector<float>{258, 258, 256, 256});  // 257 would be rounded to 256
  }
}

TEST_CASE("weights that lie channels-last train and are saved as any others") {
  const auto trained = [](bool channels_last) {
    manual_seed(0);
    nn::Sequential model(nn::Conv2d(3, 4, 3), nn::ReLU(), nn::Conv2d(4, 2, 2), nn::Flatten(), nn::Linear(8, 1));
    optim::SGD sgd(model.parameters(), {.lr = 0.1, .momentum = 0.9});
    const Tensor x = randn({2, 3, 5, 5}), y = randn({2, 1});
    for (int step = 0; step < 3; ++step) {
      mse_loss(model(x), y).backward();
      if (channels_last && step == 1) channels_last_(model.parameters());  // with a gradient and a momentum
      sgd.step();
      sgd.zero_grad();
    }
    const Tensor weight = model.parameters()[0];
    CHECK(detail::strides(weight) == (channels_last ? Shape{27, 1, 9, 3} : Shape{27, 9, 3, 1}));
    return model;
  };
  nn::Sequential plain = trained(false), turned = trained(true);
  const auto file = std::filesystem::temp_directory_path() / ("shoal-" + std::to_string(std::random_device()()));
  save(turned.state_dict(), file);
  const StateDict loaded = load(file);
  std::filesystem::remove(file);
  for (const auto& [name, tensor] : plain.state_dict()) CHECK_CLOSE(loaded.at(name), tensor);

  nn::init::constant_(turned.parameters()[0], 0);
  turned.load_state_dict(loaded);
  CHECK_CLOSE(turned.parameters()[0], plain.parameters()[0]);
  CHECK(detail::strides(turned.parameters()[0])[1] == 1);
}

TEST_CASE("attention in bfloat16 agrees with the CPU's") {
  for (const bool causal : {false, true}) {
    CAPTURE(causal);
    const auto check = [&](const std::vector<Shape>& shapes, std::optional<double> scale = {}) {
      check_against_cpu(attention({.causal = causal, .scale = scale}), shapes, attention_tolerance);
    };
    check({{1, 2, 64, 16}, {1, 2, 64, 16}, {1, 2, 64, 16}});
    check({{2, 4, 5, 8}, {2, 2, 9, 8}, {2, 2, 9, 24}}, 0.25);  // heads that share their keys
    check({{2, 2, 9, 8}, {2, 1, 5, 8}, {2, 1, 5, 8}});
    check({{7, 8}, {7, 8}, {7, 8}});
    check({{1, 1, 3, 256}, {1, 1, 3, 256}, {1, 1, 3, 256}});  // some GPUs fuse only the forward pass
    check({{1, 2, 4, 6}, {1, 2, 4, 6}, {1, 2, 4, 6}});        // and none these two
    check({{1, 2, 4, 8}, {1, 2, 4, 8}, {1, 2, 4, 8}}, -0.25);
  }
}

TEST_CASE("attention in bfloat16 reads its inputs wherever they lie") {
  const Function packed = [](const Inputs& x) {
    return attention({.causal = true})(split(x[0].transpose(1, 2), 2, 1)).transpose(1, 2).flatten(2);
  };
  check_against_cpu(packed, {{2, 10, 6, 16}}, attention_tolerance);
  const Function awkward = [](const Inputs& x) {
    return attention({})({x[0].narrow(3, 1, 8), x[1].transpose(2, 3), x[2].expand({2, 2, 6, 8})});
  };
  check_against_cpu(awkward, {{2, 2, 5, 16}, {2, 2, 8, 6}, {1, 2, 6, 8}}, attention_tolerance);
  const Function one_for_all = [](const Inputs& x) { return attention({.causal = true})({x[0], x[0], x[0]}); };
  check_against_cpu(one_for_all, {{1, 2, 6, 8}}, 2 * attention_tolerance);  // three gradients are added
  const Function again = [](const Inputs& x) {
    return autograd::checkpoint([=](const Tensor& query) { return attention({})({query, x[1], x[2]}); }, x[0]);
  };
  check_against_cpu(again, {{1, 2, 6, 8}, {1, 2, 6, 8}, {1, 2, 6, 8}}, attention_tolerance);
}

TEST_CASE("attention in bfloat16 agrees with the CPU's when there is no gradient") {
  const Inputs x{exact_numbers({1, 2, 64, 8}), exact_numbers({1, 2, 128, 8}), exact_numbers({1, 2, 128, 8})};
  const Tensor expected = attention({})(x);
  const Autocast autocast;
  const Device gpu = test::device();
  CHECK_CLOSE(attention({})({x[0].to(gpu), x[1].to(gpu), x[2].to(gpu)}), expected, attention_tolerance);
}
