// Ops of a tensor and a number.
#include "engine/bfloat16.h"
#include "tests/check.h"

using namespace shoal;

namespace {

float rounded(float value) { return detail::BFloat16(value); }

}  // namespace

TEST_CASE("a number meets a bfloat16 tensor in float32, and only the result is rounded") {
  const Tensor x = arange(1, 200).to(DType::bfloat16);
  constexpr float number = 1.0039F;  // which bfloat16 would make 1
  const Tensor constant = full({}, number);
  const auto check = [&](const Tensor& actual, float (*formula)(float)) {
    std::vector<float> expected = x.to_vector<float>();
    for (float& value : expected) value = rounded(formula(value));
    CHECK(actual.dtype() == DType::bfloat16);
    CHECK(actual.to_vector<float>() == expected);
  };
  for (const Tensor& y :
       {x * number, number * x, x * constant, constant * x, x.clone() *= number, x.clone() *= constant})
    check(y, [](float v) { return v * number; });
  for (const Tensor& y : {x / number, x / constant, x.clone() /= number}) check(y, [](float v) { return v / number; });
  for (const Tensor& y : {x - number, x - constant, x + -number, x.clone() -= number})
    check(y, [](float v) { return v - number; });
  for (const Tensor& y : {number - x, constant - x}) check(y, [](float v) { return number - v; });
  for (const Tensor& y : {number / x, constant / x}) check(y, [](float v) { return number / v; });
  CHECK(pow(number, x)[198].item() == rounded(std::pow(number, 199.0F)));

  const Tensor leaf = x.clone().requires_grad_();
  (leaf * number).backward(x);
  check(leaf.grad(), [](float v) { return v * number; });
}

TEST_CASE("a number on either side of a comparison or of where keeps its side") {
  const Tensor x = arange(3), mask = x == 1;
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::int64, DType::uint8}) {
    const Tensor y = x.to(dtype);
    for (const Tensor& above : {y > 1, 1 < y, y >= 2, 2 <= y}) CHECK(above.to_vector<int>() == std::vector{0, 0, 1});
    for (const Tensor& below : {y<1, 1> y, y <= 0, 0 >= y}) CHECK(below.to_vector<int>() == std::vector{1, 0, 0});
    CHECK(where(mask, y, 7).to_vector<int>() == std::vector{7, 1, 7});
    CHECK(where(mask, 7, y).to_vector<int>() == std::vector{0, 7, 2});
  }
}

TEST_CASE("the gradient of a number to the power of a tensor is y log(base), and 0 where 0 has a finite power") {
  const Tensor x = tensor({-1.0, 0.0, 2.0}).requires_grad_();
  const double log = std::log(2.5);
  for (const bool create_graph : {false, true}) {
    const auto slope = [&](double base) {
      return autograd::grad(sum(pow(base, x)), {x}, {.create_graph = create_graph})[0];
    };
    CHECK_CLOSE(slope(2.5), tensor({0.4 * log, log, 6.25 * log}));
    CHECK(slope(0).to_vector<double>() == std::vector<double>{-HUGE_VAL, 0, 0});
  }
}
