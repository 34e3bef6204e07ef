// Numbers at the edges of their dtypes, and sizes at the edges of sense.
#include <limits>

#include "tests/check.h"

using namespace shoal;

namespace {

constexpr double inf = std::numeric_limits<double>::infinity();
const TensorOptions wide{.dtype = DType::float64}, bytes{.dtype = DType::uint8};

}  // namespace

TEST_CASE("a variance neither overflows early nor suffers from a large mean") {
  for (const auto& [outlier, options] : {std::pair(1e20, TensorOptions{}), std::pair(1e155, wide)}) {
    const Tensor x = zeros({100}, options);
    x[37].fill_(outlier);
    CHECK_CLOSE(var(x), full({}, outlier / 100 * outlier, options));
  }
  for (const auto& [base, options] : {std::pair(1e7, TensorOptions{}), std::pair(0x1p52, wide)}) {
    const Tensor x = tensor({base, base + 1}, options).requires_grad_();
    CHECK(var(x).item() == 0.5);
    var(x).backward();
    CHECK_CLOSE(x.grad(), tensor({-1.0, 1.0}));
    CHECK_CLOSE(var(stack({x, x + 2, x * 0}, 1), 0), tensor({0.5, 0.5, 0.0}));
  }
  CHECK(var(tensor({1e308, 1e308}, wide)).item() == 0);
  const double n = 50'000;  // long enough to be cut into chunks
  CHECK_CLOSE(var(arange(50'000, {.dtype = DType::float32}) + 1e7), full({}, n * (n + 1) / 12));
}

TEST_CASE("the logistic loss of an infinite logit is its limit") {
  for (const TensorOptions& options : {TensorOptions{}, wide}) {
    const Tensor logits = tensor({-inf, inf, -inf, inf, -inf, NAN}, options).requires_grad_();
    const Tensor losses = binary_cross_entropy_with_logits(logits, tensor({0.0, 1.0, 1.0, 0.0, 0.5, 1.0}, options),
                                                           {.reduction = Reduction::none});
    CHECK_CLOSE(losses, tensor({0.0, 0.0, inf, inf, inf, NAN}));
    sum(losses).backward();
    CHECK_CLOSE(logits.grad(), tensor({0.0, 0.0, -1.0, 1.0, -0.5, NAN}));
  }
}

TEST_CASE("no value wraps in an op that makes a tensor") {
  const Tensor pixels = tensor({1, 200}, bytes);
  CHECK_ERROR(clamp(pixels, 300, 400), "clamp", "uint8", "300");
  CHECK_ERROR(clamp(pixels, -5, -1), "clamp", "uint8", "-1");
  CHECK_CLOSE(clamp(pixels, -5, 400), pixels);
  CHECK_CLOSE(clamp(pixels, 300, 7), tensor({7, 7}));
  CHECK(clamp(pixels, 2, 100).dtype() == DType::uint8);
  CHECK(clamp(tensor({false}), 2, 5).item() == 2);
  CHECK_ERROR(arange(257, bytes), "arange", "uint8", "256");
  CHECK_ERROR(randperm(257, bytes), "randperm", "uint8", "256");
  CHECK(amax(arange(256, bytes)).item() == 255);
  CHECK_ERROR(arange(250, 262, 3, bytes), "arange", "uint8", "259");
  CHECK_ERROR(arange(-2, 5, 1, bytes), "arange", "uint8", "-2");
  CHECK(amax(arange(250, 259, 5, bytes)).item() == 255);
  CHECK_ERROR(arange(250.0, 262.0, 3.0, bytes), "arange", "uint8", "259");
  CHECK_ERROR(linspace(0, 300, 4, bytes), "linspace", "uint8", "300");
  CHECK(amax(linspace(0, 255, 8, bytes)).item() == 255);
  CHECK_ERROR(tensor({1, 300}, bytes), "uint8 cannot hold");
  CHECK_ERROR(tensor({1e19}, {.dtype = DType::int64}), "int64 cannot hold");
  CHECK_ERROR(tensor(std::vector{~0ULL}, {1}), "int64", "18446744073709551615");
  CHECK_ERROR(full({}, ~0ULL, {.dtype = DType::int64}), "int64 cannot hold");
  CHECK_ERROR(pixels + 300, "300", "uint8");
  CHECK_ERROR(pixels.clone() *= 256, "256", "uint8");
  CHECK_CLOSE(pixels + -1, tensor({0, 199}));
  CHECK_CLOSE(pixels.clone() += tensor({-1, 1}), tensor({0, 201}));
  CHECK_ERROR(maximum(pixels, full({}, 300)), "uint8 cannot hold");
  CHECK_ERROR(where(pixels > 1, pixels, full({}, -1)), "uint8 cannot hold");
}

TEST_CASE("no value wraps in a conversion") {
  for (const double value : {-1.0, 256.0, inf, double{NAN}}) {
    const Tensor x = tensor({3.0, value, 4.0});
    CHECK_ERROR(x.to(DType::uint8), "uint8 cannot hold");
    CHECK_ERROR(zeros({3}, bytes).copy_(x), "uint8 cannot hold");
    CHECK_ERROR(x.to_vector<std::uint8_t>(), "uint8 cannot hold");
  }
  for (const double value : {0x1p63, -1e19, -inf, double{NAN}}) {
    CHECK_ERROR(tensor({value}).to(DType::int64), "int64 cannot hold");
    CHECK_ERROR(tensor({value}).item<int>(), "int64 cannot hold");
  }
  CHECK_ERROR(tensor({256}).to(DType::uint8), "uint8 cannot hold");
  CHECK_ERROR(tensor({1LL << 31}).item<int>(), "2147483648", "32 bits");
  CHECK_ERROR(tensor({-1}).item<unsigned>(), "-1", "32 bits");
  CHECK_CLOSE(tensor({-0.9, 255.9}).to(DType::uint8), tensor({0, 255}));
  CHECK(tensor({-0x1p63}).to(DType::int64).item<std::int64_t>() == INT64_MIN);

  nn::BatchNorm1d norm(1);
  StateDict state = norm.state_dict();
  state["num_batches_tracked"] = full({}, inf);
  CHECK_ERROR(norm.load_state_dict(state), "int64 cannot hold");
}

TEST_CASE("a mask is multiplied and added in place, as and and or") {
  const Tensor a = tensor({true, true, false, false}), b = tensor({true, false, true, false});
  CHECK_CLOSE(a.clone() *= b, tensor({1, 0, 0, 0}));
  CHECK_CLOSE(a.clone() += b, tensor({1, 1, 1, 0}));
  CHECK_ERROR(a.clone() -= b, "mask");
  CHECK_ERROR(a.clone() += 1, "mask");
}

TEST_CASE("a write to a copy that reshape made is told, while the original can miss it") {
  const auto image = [] { return conv2d(ones({1, 1, 3, 3}), ones({2, 1, 2, 2})); };
  Tensor x = image();
  CHECK_ERROR(image().reshape({-1}).fill_(0), "fill_", "had to copy", "reshape_copied");
  CHECK_ERROR(x.flatten(1)[0].copy_(zeros({8})), "copy_", "reshape_copied");
  CHECK_ERROR(x.flatten() *= 2, "reshape_copied");
  CHECK_ERROR(nn::init::normal_(x.flatten()), "reshape_copied");

  Tensor flat = image().flatten();
  CHECK_CLOSE(flat *= 2, full({8}, 8));
  CHECK_CLOSE(x.flatten().clone() *= 2, full({8}, 8));
  const Tensor leaf = ones({8}, {.requires_grad = true});
  leaf.reshape(x.shape()).backward(x);
  CHECK_CLOSE(leaf.grad() *= 2, full({8}, 8));
  x = x.contiguous();
  x.reshape({-1}).fill_(0);
  CHECK(sum(x).item() == 0);
}

TEST_CASE("a window far beyond its image is a quick Error") {
  const Tensor x = ones({1, 1, 4, 4}), w = ones({1, 1, 3, 3});
  for (const std::int64_t huge : {std::int64_t{1} << 30, std::int64_t{1} << 62, INT64_MAX}) {
    CHECK_ERROR(max_pool2d(x, huge, {.padding = huge / 2}), "max_pool2d", "at most 65536");
    CHECK_ERROR(avg_pool2d(x, {1, huge}, {.padding = {0, huge / 2}}), "avg_pool2d", "at most 65536");
    CHECK_ERROR(max_pool2d(x, 2, {.stride = huge}), "at most 65536");
    CHECK_ERROR(conv2d(x, w, {}, {.stride = huge}), "conv2d", "at most 65536");
    CHECK_ERROR(conv2d(x, w, {}, {.padding = huge}), "conv2d", "at most 65536");
    CHECK_ERROR(conv2d(x, w, {}, {.dilation = huge}), "conv2d", "at most 65536");
  }
  CHECK_ERROR(pad(x, {INT64_MAX, INT64_MAX}), "pad", "beyond");
  CHECK_ERROR(pad(x, {INT64_MIN, INT64_MIN}), "pad", "beyond");

  const std::int64_t large = 1 << 16;
  const Tensor leaf = x.clone().requires_grad_(), filter = w.clone().requires_grad_();
  const Tensor pooled = max_pool2d(leaf, large, {.padding = large / 2});
  const Tensor dilated = conv2d(leaf, filter, {}, {.padding = large, .dilation = large});
  const Tensor strided = conv2d(leaf, filter, {}, {.stride = large, .padding = large});
  CHECK_CLOSE(pooled, ones({1, 1, 1, 1}));
  CHECK_CLOSE(dilated, x);
  CHECK(sum(strided).item() == 9);
  (sum(pooled) + sum(dilated) + sum(strided)).backward();
  CHECK(sum(leaf.grad()).item() == 1 + 16 + 9);
  CHECK(sum(filter.grad()).item() == 16 + 9);
}
