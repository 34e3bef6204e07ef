// The tuned kernels against the reference ones, on shapes that reach each of their paths and in each known trap.
#include <algorithm>
#include <array>
#include <limits>
#include <random>
#include <thread>

#include "tests/check.h"

#ifdef _OPENMP
#include <omp.h>
#endif

using namespace shoal;

namespace {

using Op = std::function<Tensor(const std::vector<Tensor>&)>;

// float64 on the CPU runs the reference kernels.
std::string disagreement(const Op& op, const std::vector<Tensor>& inputs, double tolerance = 2e-4) {
  std::vector<Tensor> tuned, exact;
  for (const Tensor& input : inputs) {
    tuned.push_back(input.detach().requires_grad_());
    exact.push_back(input.detach().to("cpu").to(DType::float64).requires_grad_());
  }
  const Tensor actual = op(tuned), expected = op(exact), grad = randn_like(actual);
  actual.backward(grad);
  expected.backward(grad);
  std::string found = test::difference(actual, expected, tolerance);
  for (std::size_t i = 0; i < inputs.size(); ++i)
    found += test::difference(tuned[i].grad(), exact[i].grad(), tolerance);
  return found;
}

const Op product = [](const std::vector<Tensor>& x) { return matmul(x[0], x[1]); };
const Op layer = [](const std::vector<Tensor>& x) { return linear(x[0], x[1], x[2]); };
const Op convolution = [](const std::vector<Tensor>& x) { return conv2d(x[0], x[1], x[2], {.padding = 1}); };

// Large enough to go to the library, on several threads.
std::string large_disagreement() {
  return disagreement(layer, {randn({130, 140}), randn({150, 140}), randn({150})}) +
         disagreement(convolution, {randn({4, 16, 12, 12}), randn({16, 16, 3, 3}), randn({16})}) +
         disagreement([](const std::vector<Tensor>& x) { return conv2d(x[0], x[1], {}, {.stride = 2}); },
                      {randn({8, 16, 17, 17}), randn({16, 16, 3, 3})});
}

class Threads {
 public:
  explicit Threads(int count) { set_num_threads(count); }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() { set_num_threads(previous_); }

 private:
  int previous_ = get_num_threads();
};

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
constexpr float infinity = std::numeric_limits<float>::infinity();

}  // namespace

TEST_CASE("products agree in every size class and layout") {
  const Threads threads(3);
  const std::vector<Shape> sizes{{1, 1, 1},    {5, 7, 3},    {20, 10, 10},   {13, 300, 35},
                                 {1, 26, 9},   {1, 700, 77}, {1203, 26, 1},  {70, 9, 1},
                                 {3, 5000, 1}, {200, 1, 17}, {16, 700, 260}, {131, 129, 140}};
  for (const Shape& size : sizes) {
    INFO(size);
    const std::int64_t rows = size[0], depth = size[1], columns = size[2];
    const auto matrix = [](std::int64_t height, std::int64_t width, int layout) {
      if (layout == 0) return randn({height, width});
      return layout == 1 ? randn({width, height + 2}).narrow(1, 1, height).transpose(0, 1)
                         : randn({height, width + 3}).narrow(1, 2, width);
    };
    for (int layout = 0; layout < 6; ++layout) {
      CHECK(disagreement(product, {matrix(rows, depth, layout % 3), matrix(depth, columns, layout / 2)}) == "");
    }
    CHECK(disagreement(layer, {randn({rows, depth}), randn({columns, depth}), randn({columns})}) == "");
  }
  CHECK(disagreement(product, {randn({2, 130, 130}), randn({2, 130, 130}).transpose(1, 2)}) == "");
  CHECK(disagreement(product, {randn({9, 20}), randn({5, 20, 33})}) == "");
}

TEST_CASE("a large layer on a few rows agrees, with ragged edges and strided inputs") {
  const Threads threads(3);
  for (const Shape& size : {Shape{19, 523, 515}, Shape{2, 257, 1030}}) {
    INFO(size);
    const Tensor x = randn({size[1], size[0]}).transpose(0, 1), weight = randn({size[2], size[1]}) / 8;
    const Tensor bias = randn({size[2]});
    CHECK(disagreement(layer, {x.contiguous(), weight, bias}) == "");
    CHECK(disagreement(layer, {x, weight.transpose(0, 1).contiguous().transpose(0, 1), bias}) == "");
  }
  CHECK(disagreement(layer, {randn({515, 7}), randn({523, 7}), randn({523})}) == "");
}

TEST_CASE("a layer's gradients accumulate over micro-batches to the whole batch's, whoever watches them") {
  const Threads threads(2);
  for (const std::int64_t width : {9, 523}) {
    for (const std::string_view watcher : {"nobody", "a hook", "nobody, in columns"}) {
      INFO(width, " columns, watched by ", watcher);
      const Tensor x = randn({15, width}), grad = randn({15, width - 6});
      Tensor weight =
          watcher.ends_with("columns") ? randn({width, width - 6}).transpose(0, 1) : randn({width - 6, width});
      weight.requires_grad_();
      Tensor seen = zeros(weight.shape());
      if (watcher == "a hook") weight.register_hook([&](const Tensor& part) { return seen += part, Tensor(); });
      for (std::int64_t first = 0; first < 15; first += 5) {
        const Tensor rows = x.narrow(0, first, 5);
        (linear(rows, weight) + linear(rows * 2, weight)).backward(grad.narrow(0, first, 5));
      }
      const auto exact = [](const Tensor& tensor) { return tensor.to("cpu").to(DType::float64); };
      const Tensor expected = 3 * matmul(exact(grad).transpose(0, 1), exact(x));
      CHECK(test::difference(weight.grad(), expected, 2e-4) == "");
      if (watcher == "a hook") CHECK(test::difference(seen, expected, 2e-4) == "");
    }
  }
}

TEST_CASE("accumulating into a gradient that another graph has saved is noticed there") {
  const Tensor weight = ones({2, 3}, {.requires_grad = true});
  sum(linear(ones({4, 3}), weight)).backward();
  const Tensor other = sum(ones({2, 3}, {.requires_grad = true}) * weight.grad());
  sum(linear(ones({4, 3}), weight)).backward();
  CHECK_ERROR(other.backward(), "changed in place");
}

TEST_CASE("a weight that is frozen between forward and backward keeps its gradient as it was") {
  Tensor weight = ones({2, 3}, {.requires_grad = true});
  sum(linear(ones({4, 3}), weight)).backward();
  const Tensor again = sum(linear(ones({4, 3}), weight));
  weight.requires_grad_(false);
  again.backward();
  CHECK_CLOSE(weight.grad(), full({2, 3}, 4.0));
}

TEST_CASE("flip and a broadcast number reach every element of rows longer than a buffer") {
  for (const std::int64_t length : {3, 1024, 2503}) {
    const Tensor rising = arange(2 * length).to(DType::float32).reshape({2, length});
    CHECK_CLOSE(flip(rising, 1) + rising, tensor({length - 1, 3 * length - 1}).unsqueeze(1).expand({2, length}) * 1.0);
  }
}

TEST_CASE("randint is even, also in the pairs that it takes from one random number") {
  constexpr std::int64_t quarter = 9000;
  for (const std::int64_t range : {3, 65'535, 65'536, 65'537}) {
    INFO(range);
    const std::vector<std::int64_t> values = randint(-5, range - 5, {4 * quarter}).to_vector<std::int64_t>();
    CHECK(*std::ranges::min_element(values) >= -5);
    CHECK(*std::ranges::max_element(values) < range - 5);
    for (const std::int64_t first : {std::int64_t{0}, 2 * quarter}) {
      std::array<int, 9> pairs{};
      const auto third = [&](std::int64_t i) { return (values[first + i] + 5) * 3 / range; };
      for (std::int64_t i = 0; i < quarter; ++i) ++pairs.at(third(i) * 3 + third(i + quarter));
      for (const int count : pairs) CHECK(std::abs(count - 1000) < 150);  // five deviations
    }
  }
}

TEST_CASE("softmax is right to a few roundings down to where float32 underflows, and zero below") {
  const Tensor falling = arange(8000).to(DType::float32) * -0.01;
  const Tensor exact = softmax(falling.to("cpu").to(DType::float64), 0);
  CHECK(amax(abs(softmax(falling, 0).to("cpu") / exact - 1)).item() < 5e-7);
  CHECK(softmax(tensor({0.0, -200.0, -1e30, -infinity}), 0).to_vector() == std::vector<float>{1, 0, 0, 0});
  CHECK(std::isnan(softmax(tensor({0.0, not_a_number}), 0)[0].item()));
}

TEST_CASE("an infinity in a product reaches only its own row") {
  const Tensor x = ones({9, 26});
  x[4][20].fill_(infinity);
  const Tensor expected = full({9}, 26.0);
  expected[4].fill_(infinity);
  CHECK_CLOSE(matmul(x, ones({26})), expected);
}

TEST_CASE("products with an empty side are zeros or empty, and so are convolutions of no images") {
  static_cast<void>(full({3, 4}, not_a_number));  // so that the next block of this size is not zero by chance
  CHECK_CLOSE(matmul(ones({3, 0}), ones({0, 4})), zeros({3, 4}));
  CHECK_CLOSE(linear(ones({2, 0}), ones({2, 0}), tensor({1.0, 2.0})), tensor({1.0, 2.0}).expand({2, 2}));
  CHECK(matmul(ones({0, 3}), ones({3, 4})).shape() == Shape{0, 4});
  nn::Conv2d conv(2, 3, 3);
  sum(max_pool2d(conv(ones({0, 2, 6, 6})), 2)).backward();
  CHECK_CLOSE(conv.weight.grad(), zeros({3, 2, 3, 3}));
}

TEST_CASE("convolutions and pools of random geometry agree") {
  const Threads threads(2);
  std::mt19937 engine(5);
  const auto pick = [&](std::vector<std::int64_t> choices) { return choices[engine() % choices.size()]; };
  for (int run = 0; run < 40; ++run) {
    const std::int64_t groups = pick({1, 1, 1, 2}), in = pick({1, 3, 8, 16, 20}), out = pick({1, 5, 16, 24});
    const bool plain = run % 2 == 0;  // 3 x 3 with stride 1
    const Size2d kernel = plain ? Size2d(3) : Size2d(pick({1, 2, 3}), pick({1, 3, 4}));
    const Conv2dOptions options{plain ? Size2d(1) : Size2d(pick({1, 2}), pick({1, 3})),
                                {pick({0, 1, 2}), pick({0, 1})},
                                {plain ? 1 : pick({1, 2}), 1},
                                groups};
    const Tensor x = randn({pick({1, 3}), in * groups, pick({5, 8, 11}), pick({4, 9, 14})});
    INFO("run ", run, " on ", x.shape());
    CHECK(disagreement([&](const std::vector<Tensor>& t) { return conv2d(t[0], t[1], t[2], options); },
                       {x, randn({out * groups, in, kernel.height, kernel.width}), randn({out * groups})}) == "");
    const Size2d window(pick({2, 2, 3}), pick({2, 2, 4}));
    const Pool2dOptions pool{{pick({0, 1, 3}), pick({0, 2})}, {pick({0, 1}), pick({0, 1})}};
    CHECK(disagreement([&](const std::vector<Tensor>& t) { return max_pool2d(t[0], window, pool); }, {x}) == "");
    CHECK(disagreement([&](const std::vector<Tensor>& t) { return avg_pool2d(t[0], window, pool); }, {x}) == "");
  }
  CHECK(disagreement([](const std::vector<Tensor>& t) { return max_pool2d(t[0], 17); }, {randn({1, 8, 17, 35})}) == "");
}

TEST_CASE("3 x 3 convolutions of many channels agree, at odd sizes and every padding") {
  for (const int count : {1, 3}) {
    const Threads threads(count);
    for (const Size2d padding : {Size2d(0), Size2d(1), Size2d(2, 0)}) {
      CHECK(disagreement([&](const std::vector<Tensor>& t) { return conv2d(t[0], t[1], t[2], {.padding = padding}); },
                         {randn({3, 16, 11, 14}), randn({32, 16, 3, 3}), randn({32})}) == "");
    }
  }
}

TEST_CASE("large convolutions whose filter is twice the stride agree, transposed too") {
  const auto strided = [](std::int64_t stride) {
    return
        [stride](const std::vector<Tensor>& t) { return conv2d(t[0], t[1], t[2], {.stride = stride, .padding = 1}); };
  };
  CHECK(disagreement(strided(4), {randn({8, 2, 36, 37}), randn({16, 2, 8, 8}) / 4, randn({16})}) == "");
  const Op doubling = [](const std::vector<Tensor>& t) {
    return conv_transpose2d(t[0], t[1], {}, {.stride = 2, .padding = 1, .output_padding = {1, 0}});
  };
  CHECK(disagreement(doubling, {randn({32, 16, 4, 4}) / 4, randn({16, 32, 4, 4}) / 4}) == "");
}

TEST_CASE("ReLU and max-pool keep NaN and minus infinity") {
  CHECK_CLOSE(relu(full({20}, not_a_number)), full({20}, not_a_number));
  const Tensor x = full({1, 9, 2, 4}, -infinity);
  x.narrow(3, 0, 1).narrow(2, 0, 1).fill_(not_a_number);
  x.narrow(3, 1, 1).fill_(5);
  CHECK_CLOSE(max_pool2d(x, 2), tensor({not_a_number, -infinity}).expand({1, 9, 1, 2}));
}

TEST_CASE("sums keep their digits, and do not depend on the thread count") {
  CHECK(sum(full({3'000'000}, 0.1F)).item() == doctest::Approx(3e6 * double{0.1F}).epsilon(1e-7));
  const Tensor x = randn({3, 2000, 37}, {.dtype = DType::float64});
  const auto sums = [&](int count) {
    const Threads threads(count);
    return cat({sum(x).unsqueeze(0), sum(x, 1).flatten(), sum(x, {0, 2}), argmax(x, 1).flatten()}).to_vector<double>();
  };
  const std::vector<double> one = sums(1), values = x.to_vector<double>();
  CHECK(sums(3) == one);
  double column = 0;
  std::size_t best = 0;
  for (std::size_t row = 0; row < 2000; ++row) {
    column += values[row * 37];
    if (values[row * 37] > values[best * 37]) best = row;
  }
  CHECK(one[1] == doctest::Approx(column).epsilon(1e-12));
  CHECK(one[1 + 111 + 2000] == static_cast<double>(best));
}

// As in the gradient of a softmax over a vocabulary.
TEST_CASE("a long product keeps its small terms beside a large one") {
  const Tensor terms = cat({ones({1}), full({50'000}, 4e-8)});
  for (const auto& [rows, columns] : {std::pair(2, 16), {8, 128}}) {
    CHECK_CLOSE(matmul(terms.repeat({rows, 1}), ones({50'001, columns})), full({rows, columns}, 1.002), 2e-4);
  }
}

TEST_CASE("BatchNorm keeps float32's digits on data far from zero") {
  const Tensor noise = randn({500, 3});
  CHECK_CLOSE(nn::BatchNorm1d(3)(noise + 1000), nn::BatchNorm1d(3)(noise), 1e-3);
}

TEST_CASE("one shape run from several threads at once is right") {
  std::vector<std::string> found(3);
  std::vector<std::jthread> threads;
  for (std::string& result : found) {
    threads.emplace_back([&result, device = current_device()] {
      const DeviceGuard guard(device);
      for (int run = 0; run < 2; ++run) result += large_disagreement();
    });
  }
  threads.clear();
  CHECK(found == std::vector<std::string>(3));
}

// tests/meson.build runs this again under OMP_DYNAMIC and OMP_THREAD_LIMIT.
TEST_CASE("results hold when OpenMP would grant fewer threads than asked") {
  for (const int count : {8, 1, 2}) {
    const Threads threads(count);
    CHECK(large_disagreement() == "");
  }
#ifdef _OPENMP
  const Threads threads(4);
  std::vector<std::string> found(2);
#pragma omp parallel num_threads(2)
  found[omp_get_thread_num()] = large_disagreement();
  CHECK(found == std::vector<std::string>(2));
#endif
}

TEST_CASE("the gradient of index_select counts each pick once, with more threads than rows") {
  const Threads threads(8);
  const Tensor table = ones({3, 2}, {.requires_grad = true});
  sum(index_select(table, 0, tensor({0, 2, 0}))).backward();
  CHECK(table.grad().to_vector() == std::vector<float>{2, 2, 0, 0, 1, 1});
}

// A GPU has a kernel of its own for the smaller of these.
TEST_CASE("cross-entropy agrees on small tables and large ones, and reports a bad class in both") {
  for (const Shape& shape : {Shape{1, 1}, Shape{37, 10}, Shape{1024, 32}, Shape{1025, 3}, Shape{5, 33}}) {
    INFO(shape);
    const Tensor classes = randint(0, shape[1], {shape[0]});
    if (shape[0] > 1) classes[1].fill_(-100);
    for (const Reduction reduction : {Reduction::mean, Reduction::sum}) {
      const auto loss = [&](const std::vector<Tensor>& x) {
        return cross_entropy(x[0], classes.to(x[0].device()), {.reduction = reduction});
      };
      CHECK(disagreement(loss, {randn(shape) * 30}) == "");
    }
    classes[shape[0] - 1].fill_(shape[1]);
    CHECK_ERROR(cross_entropy(randn(shape), classes), "cross_entropy", "out of range");
  }
}
