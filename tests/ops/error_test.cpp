// Bad arguments: each error names the op, the values at fault and the way out.
#include "tests/check.h"

using namespace shoal;

TEST_CASE("shapes that do not fit are named") {
  CHECK_ERROR(ones({2, 3}) + ones({4}), "add", "[2, 3]", "[4]");
  CHECK_ERROR(matmul(ones({2, 3}), ones({2, 3})), "matmul", "[2, 3]", "Transpose");
  CHECK_ERROR(nn::Linear(5, 2)(ones({3, 4})), "linear", "[3, 4]", "[2, 5]");
  CHECK_ERROR(conv2d(ones({2, 9, 9, 4}), ones({8, 4, 3, 3})), "conv2d", "has 9 channels", "expects 4", "{0, 3, 1, 2}");
  CHECK_ERROR(conv2d(ones({1, 1, 2, 2}), ones({1, 1, 3, 3})), "conv2d", "covers [3, 3]");
  CHECK_ERROR(conv2d(ones({1, 1, 4, 4}), ones({1, 1, 3, 3}), {}, {.stride = 0}), "stride [0, 0]");
  CHECK_ERROR(max_pool2d(ones({4, 4}), 2), "max_pool2d", "[4, 4]");
  CHECK_ERROR(avg_pool2d(ones({1, 1, 4, 4}), 2, {.padding = 2}), "more than half");
  CHECK_ERROR(cat({ones({2, 3}), ones({2, 4})}), "cat", "[2, 4]", "[2, 3]");
  CHECK_ERROR(sum(ones({2, 3}), {1, -1}), "twice");
  CHECK_ERROR(amax(ones({0, 3}), 0), "no element");
  CHECK_ERROR(nn::BatchNorm2d(3)(ones({2, 4, 2, 2})), "4 features", "[3]");
  CHECK_ERROR(nn::BatchNorm1d(3)(ones({1, 3})), "more than one value", "eval()");
  CHECK_ERROR(layer_norm(ones({2, 4}), ones({3})), "layer_norm", "[3]");
}

TEST_CASE("dtypes that do not fit are named") {
  CHECK_ERROR(nn::Linear(2, 2)(arange(2)), "linear", "int64", "to(DType::float32)");
  CHECK_ERROR(nn::Linear(2, 2)(ones({2}, {.dtype = DType::float64})), "float64", "float32");
  CHECK_ERROR(cross_entropy(ones({2, 3}), ones({2})), "float32", "int64");
  CHECK_ERROR(where(ones({2}), ones({2}), ones({2})), "boolean");
  CHECK_ERROR(ones({2}) & ones({2}), "masks");
  CHECK_ERROR(arange(2).requires_grad_(), "int64");
  CHECK_ERROR(arange(2).fill_(NAN), "fill_", "int64", "nan");
  CHECK_ERROR(pad(arange(2), {1, 1}, -INFINITY), "pad", "-inf");
  CHECK_ERROR(full({1}, 300, {.dtype = DType::uint8}), "uint8", "300");
  CHECK_ERROR(randint(0, 1000, {1}, {.dtype = DType::uint8}), "uint8", "999");
  CHECK_ERROR(relu(Tensor()), "relu", "undefined");
}

TEST_CASE("a loss never broadcasts") {
  CHECK_ERROR(mse_loss(ones({4, 1}), ones({4})), "mse_loss", "[4, 1]", "[4]", "squeeze");
  CHECK_ERROR(cross_entropy(ones({2, 5, 3}), zeros({2, 5}, {.dtype = DType::int64})), "[2, 5, 3]", "flatten");
}

TEST_CASE("a class out of range gives the index and the limit, and the program goes on") {
  CHECK_ERROR(cross_entropy(ones({2, 3}), tensor({0, 7})), "class 7", "3 classes");
  CHECK_ERROR(cross_entropy(ones({2, 3}), tensor({-1, 0})), "class -1");
  CHECK_ERROR(index_select(ones({3}), 0, tensor({3})), "index 3", "size 3");
  CHECK(cross_entropy(ones({2, 3}), tensor({0, 2})).item() == doctest::Approx(std::log(3.0)));
}
