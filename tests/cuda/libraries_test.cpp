// Which of the libraries' kernels an op reaches, and what happens when they refuse. products_test.cpp has the values.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "tests/check.h"
#include "tests/cuda/configured.h"

using namespace shoal;
using stand_in::Counts;

namespace {

std::int64_t counted(std::int64_t Counts::*counter, const std::function<void()>& body) {
  const std::int64_t before = stand_in::counts().*counter;
  body();
  return stand_in::counts().*counter - before;
}

std::string stderr_of(const std::function<void()>& body) {
  std::FILE* file = std::tmpfile();
  const int original = dup(STDERR_FILENO);
  dup2(fileno(file), STDERR_FILENO);
  const std::string error = test::error_of(body);
  dup2(original, STDERR_FILENO);
  close(original);
  CHECK(error == "(no Error)");
  std::string text(1000, '\0');
  text.resize(static_cast<std::size_t>(std::max<ssize_t>(0, pread(fileno(file), text.data(), text.size(), 0))));
  std::fclose(file);
  return text;
}

Tensor leaf(const Shape& shape) { return ones(shape, {.requires_grad = true}); }

// Equal keys give equal weights, so the output is 1 and the value's gradient too.
void attend(const Shape& shape, const AttentionOptions& options = {}) {
  const Tensor value = leaf(shape), out = scaled_dot_product_attention(leaf(shape), leaf(shape), value, options);
  sum(out).backward();
  CHECK_CLOSE(out, ones(shape));
  CHECK_CLOSE(value.grad(), ones(shape));
}

}  // namespace

TEST_CASE("a GPU older than sm_80 computes bfloat16 in float32, and says so once") {
  const test::Configured old({.old_device = 3});
  const DeviceGuard guard("cuda:3");
  const Autocast autocast;
  const auto work = [] {
    const Tensor weight = leaf({3, 300}), filter = leaf({2, 4, 3, 3});
    const Tensor y = linear(ones({2, 300}), weight, full({3}, 2.0)), image = conv2d(leaf({1, 4, 3, 4}), filter);
    (sum(y) + sum(image)).backward();
    CHECK(y.dtype() == DType::bfloat16);
    CHECK_CLOSE(y, full({2, 3}, 302));  // a sum in bfloat16 would stop at 256
    CHECK_CLOSE(image, full({1, 2, 1, 2}, 36));
    CHECK_CLOSE(weight.grad(), full({3, 300}, 2));
    CHECK_CLOSE(filter.grad(), full({2, 4, 3, 3}, 2));
    attend({1, 2, 4, 8});
  };
  const std::string said = stderr_of(work);
  CHECK(test::lacking(said, {"this GPU has no bfloat16", "not be faster"}) == "");
  CHECK(std::ranges::count(said, '\n') == 1);
  CHECK(stderr_of(work) == "");
  CHECK(counted(&Counts::products, work) > 0);
  CHECK(counted(&Counts::convolutions, work) == 3);
}

TEST_CASE("a layer is one call of cuBLASLt, whose algorithm is chosen once") {
  const DeviceGuard guard("cuda:1");
  for (const DType dtype : {DType::float32, DType::float64, DType::bfloat16}) {
    const Tensor x = ones({3, 5}, {.dtype = dtype}), weight = ones({2, 5}, {.dtype = dtype});
    const Tensor one = ones({2}, {.dtype = dtype}), two = one * 2;
    CHECK(counted(&Counts::product_searches, [&] {
            CHECK_CLOSE(linear(x, weight, one), full({3, 2}, 6));
            CHECK_CLOSE(linear(x, weight, two), full({3, 2}, 7));
          }) == 1);
    CHECK(counted(&Counts::products, [&] { linear(x, weight, one); }) == 1);
    CHECK(counted(&Counts::launches, [&] { linear(x, weight, one); }) == 0);
  }
}

TEST_CASE("set_tf32 reaches a layer with a bias") {
  const DeviceGuard guard("cuda:1");
  for (const bool on : {true, false}) {
    set_tf32(on);
    CHECK(linear(full({1, 1}, 1 + 0x1p-12), ones({1, 1}), zeros({1})).item() == (on ? 1 : 1 + 0x1p-12));
  }
}

TEST_CASE("a layer for which cuBLASLt has no algorithm runs on cuBLAS, and asks only once") {
  const test::Configured none({.no_bias_algorithm = true});
  const DeviceGuard guard("cuda:1");
  const auto work = [] { CHECK_CLOSE(linear(ones({1, 7}), ones({2, 7}), tensor({1.0, 2.0}))[0], tensor({8.0, 9.0})); };
  CHECK(counted(&Counts::product_searches, work) == 1);
  CHECK(counted(&Counts::product_searches, work) == 0);
}

TEST_CASE("under Autocast a layer rounds its three tensors in one launch, and all its products are in bfloat16") {
  const DeviceGuard guard("cuda:1");
  const Tensor x = leaf({4, 8}), weight = leaf({16, 8}), bias = leaf({16});
  const Autocast autocast;
  CHECK(counted(&Counts::launches, [&] { linear(x, weight, bias); }) == 1);
  CHECK(counted(&Counts::bfloat16_products, [&] { sum(linear(x, weight, bias)).backward(); }) == 3);
}

TEST_CASE("a convolution that cuDNN lacks in bfloat16 warns, and runs on cuDNN in float32") {
  const test::Configured none({.no_bfloat16_algorithm = true});
  const DeviceGuard guard("cuda:1");
  const Autocast autocast;
  const Tensor x = leaf({1, 2, 2, 3}), weight = (arange(8).to(DType::float32).view({1, 2, 2, 2})).requires_grad_();
  CHECK_ERROR(conv2d(x, weight), "no bfloat16 algorithm for input [1, 2, 2, 3]", "slow_convolution");
  const test::Allow slow("slow_convolution");
  CHECK(counted(&Counts::convolutions, [&] { sum(conv2d(x, weight)).backward(); }) >= 3);
  CHECK(x.grad().to_vector() == std::vector<float>{0, 1, 1, 2, 5, 3, 4, 9, 5, 6, 13, 7});
  CHECK_CLOSE(weight.grad(), full({1, 2, 2, 2}, 2));
}

TEST_CASE("a convolution transposes a weight once, or never if it lies channels-last") {
  const DeviceGuard guard("cuda:1");
  const Tensor x = conv2d(ones({1, 1, 4, 4}), ones({4, 1, 1, 1})).requires_grad_(), weight = leaf({4, 4, 3, 3});
  const Tensor grad = conv2d(x, weight).detach();
  const auto pass = [&] {
    for (const Tensor& each : {x, weight}) each.set_grad({});
    conv2d(x, weight).backward(grad);
  };
  const std::int64_t plain = counted(&Counts::launches, pass);
  channels_last_({weight});
  CHECK(counted(&Counts::launches, pass) == plain - 2);  // the weight's copy, and its gradient's
  CHECK(counted(&Counts::launches, pass) == 0);
}

TEST_CASE("fused attention builds a graph for each pass once, and repeats if it is asked to") {
  const DeviceGuard guard("cuda:1");
  const Autocast autocast;
  const auto work = [] { attend({2, 3, 4, 8}); };
  CHECK(counted(&Counts::attention_graphs, work) == 2);
  CHECK(counted(&Counts::attention_graphs, work) == 0);
  CHECK(counted(&Counts::attention_passes, work) == 2);
  CHECK(counted(&Counts::products, work) == 0);
  CHECK(counted(&Counts::unrepeatable_attention_passes, work) == 1);
  const test::Deterministic repeatable;
  CHECK(counted(&Counts::unrepeatable_attention_passes, work) == 0);
}

TEST_CASE("attention on the parts of one projection copies nothing, forward or backward") {
  const DeviceGuard guard("cuda:1");
  const Tensor projection = ones({2, 5, 48}, {.dtype = DType::bfloat16, .requires_grad = true});
  const Tensor grad = ones({2, 5, 16}, {.dtype = DType::bfloat16});
  CHECK(counted(&Counts::launches, [&] {
          const std::vector<Tensor> parts = split(projection.reshape({2, 5, 6, 8}).transpose(1, 2), 2, 1);
          scaled_dot_product_attention(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2).backward(grad);
        }) == 0);
}

TEST_CASE("attention that cuDNN refuses runs on the portable kernels, and says so once") {
  const DeviceGuard guard("cuda:1");
  const Autocast autocast;
  const auto work = [] { attend({1, 1, 4, 256}); };
  CHECK(test::lacking(stderr_of(work), {"[1, 1, 4, 256]", "slower kernels", "too wide"}) == "");
  CHECK(stderr_of(work) == "");
  CHECK(counted(&Counts::attention_passes, work) == 1);
  CHECK(counted(&Counts::attention_graphs, work) == 0);
}

TEST_CASE("attention is not fused in float32, with a mask or dropout, or for each length of a growing text") {
  const DeviceGuard guard("cuda:1");
  CHECK(counted(&Counts::attention_passes, [] { attend({1, 1, 4, 8}); }) == 0);
  const Autocast autocast;
  const auto passes = [](std::int64_t time, const AttentionOptions& options) {
    const Tensor x = ones({1, 1, time, 8});
    return counted(&Counts::attention_passes, [&] { scaled_dot_product_attention(x, x, x, options); });
  };
  CHECK(passes(64, {}) == 1);
  CHECK(passes(65, {}) == 0);
  CHECK(passes(64, {.mask = zeros({64, 64})}) == 0);
  CHECK(passes(64, {.dropout = 0.5}) == 0);
}

TEST_CASE("fused attention that fails is an Error, whose advice works") {
  const test::Configured failing({.attention_fails = true});
  const DeviceGuard guard("cuda:1");
  const Autocast autocast;
  CHECK_ERROR(attend({1, 1, 4, 8}), "failed on cuda:1", "SHOAL_FUSED_ATTENTION=0");
  setenv("SHOAL_FUSED_ATTENTION", "0", 1);
  attend({1, 1, 4, 8});
  unsetenv("SHOAL_FUSED_ATTENTION");
}
