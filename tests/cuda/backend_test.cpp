// What the CUDA layer promises on any GPU, real or simulated. Expected values come from the CPU or a closed form.
#include <cmath>
#include <thread>

#include "engine/backend.h"
#include "parallel/bucketed/all_gather.h"
#include "tests/check.h"

using namespace shoal;

namespace {

struct Modes {
  Modes(bool tf32, bool deterministic) {
    set_tf32(tf32);
    set_deterministic(deterministic);
  }
  Modes(const Modes&) = delete;
  ~Modes() {
    set_tf32(false);
    set_deterministic(false);
  }
};

Tensor on_cpu(const Shape& shape, DType dtype = DType::float32) {
  return randn(shape, {.dtype = dtype, .device = "cpu"});
}

// The same function of the same inputs on the GPU and on the CPU, and its gradients.
void check_against_cpu(const std::vector<Tensor>& inputs, const std::function<Tensor(const std::vector<Tensor>&)>& f) {
  const auto run = [&](Device device) {
    const DeviceGuard guard(device);
    std::vector<Tensor> moved;
    for (const Tensor& input : inputs) moved.push_back(input.to(device).detach().requires_grad_());
    std::vector<Tensor> results{f(moved)};
    manual_seed(1);
    results[0].backward(on_cpu(results[0].shape(), results[0].dtype()).to(device));
    for (const Tensor& input : moved) results.push_back(input.grad());
    return results;
  };
  const std::vector<Tensor> expected = run("cpu"), got = run(test::device());
  for (std::size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK_CLOSE(got[i], expected[i], 1e-4);
  }
}

}  // namespace

TEST_CASE("copies of every length arrive whole, and their source may change at once") {
  const std::vector<Device> gpus = test::devices(3);
  for (const std::int64_t count : {1, 40'000, 3'300'001, 5'300'001}) {  // several staging buffers; more than all
    CAPTURE(count);
    const Tensor expected = arange(count, {.device = "cpu"});
    Tensor hop = expected.clone();
    for (const Device device : {gpus[0], gpus[1], gpus[2], Device("cpu")}) {
      Tensor next = zeros({count}, {.dtype = DType::int64, .device = device});
      next.copy_(hop);
      hop.fill_(-1);
      hop = next;
    }
    CHECK(sum(hop != expected).item() == 0);
  }
}

TEST_CASE("threads copy between GPUs in both directions at once") {
  const std::vector<Device> gpus = test::devices(2);
  std::vector<double> totals(4);
  std::vector<std::jthread> threads;
  for (std::size_t i = 0; i < totals.size(); ++i) {
    threads.emplace_back([&, i] {
      Tensor x = full({100}, i, {.device = gpus[i % 2]});
      for (std::size_t hop = 1; hop <= 50; ++hop) x = x.to(gpus[(i + hop) % 2]) + 1;
      totals[i] = sum(x).item();
    });
  }
  threads.clear();
  CHECK(totals == std::vector<double>{5000, 5100, 5200, 5300});
}

TEST_CASE("an all-gather between replicas has the values and gradients of a cat on one device") {
  const std::vector<Device> gpus = test::devices(test::distinct(3) ? 3 : 2);
  const auto count = std::ssize(gpus);
  manual_seed(0);
  for (const bool one_row : {true, false}) {  // BatchNorm's gradient is one row expanded
    CAPTURE(one_row);
    const Tensor table = on_cpu({count, 4}, DType::float64);
    const Tensor grad = on_cpu({one_row ? 1 : count, 4}, DType::float64);
    std::vector<Tensor> rows;
    for (std::int64_t i = 0; i < count; ++i) rows.push_back(table.narrow(0, i, 1).to(gpus[i]).requires_grad_());
    for (std::int64_t i = 0; i < count; ++i) {  // one table at a time, so that the others have no gradient
      const Tensor gathered = detail::all_gather(rows)[i];
      CHECK(gathered.device() == gpus[i]);
      CHECK_CLOSE(gathered, table, 0);
      gathered.backward(grad.to(gpus[i]).expand({count, 4}));
    }
    for (std::int64_t i = 0; i < count; ++i)
      CHECK_CLOSE(rows[i].grad(), grad.narrow(0, one_row ? 0 : i, 1) * count, 1e-12);
  }
}

TEST_CASE("rows of every length that the launcher tells apart") {
  manual_seed(0);
  for (const std::int64_t length : {1, 7, 8, 17, 33, 64, 127, 129, 1024, 1025, 20'000}) {
    CAPTURE(length);
    const std::int64_t rows = length < 200 ? 37 : 3;
    check_against_cpu({on_cpu({rows, length})}, [](const auto& x) { return log_softmax(x[0], 1); });
    const Tensor x = on_cpu({rows, length});
    CHECK(argmax(x.to(test::device()), 1).to_vector() == argmax(x, 1).to_vector());
  }
  for (const Shape& shape : {Shape{2, 3, 2}, {1, 9, 3}, {3, 5, 33}, {2, 40, 70}, {1, 700, 5}, {1, 3000, 9}}) {
    CAPTURE(shape);
    check_against_cpu({on_cpu(shape, DType::float64)}, [](const auto& x) { return sum(x[0], 1) + amax(x[0], 1); });
  }
}

TEST_CASE("matrices reach cuBLAS in every layout, with sizes of 1 and broadcast batches") {
  manual_seed(0);
  for (int variant = 0; variant < 32; ++variant) {
    CAPTURE(variant);
    const std::int64_t m = variant & 1 ? 1 : 3, k = variant & 2 ? 1 : 4, n = variant & 4 ? 1 : 5;
    const auto matrices = [](const Tensor& x, std::int64_t rows, std::int64_t columns, bool transposed) {
      return (transposed ? x.transpose(-1, -2) : x).narrow(-2, 1, rows).narrow(-1, 1, columns);
    };
    for (const Shape& left : {Shape{7, 7}, Shape{2, 7, 7}}) {
      check_against_cpu({on_cpu(left), on_cpu({2, 7, 7})}, [&](const auto& x) {
        return matmul(matrices(x[0], m, k, variant & 8), matrices(x[1], k, n, variant & 16));
      });
    }
  }
}

TEST_CASE("convolutions reach cuDNN with groups, strides, dilation, and from a view") {
  manual_seed(0);
  for (const DType dtype : {DType::float32, DType::float64}) {
    check_against_cpu(
        {on_cpu({3, 7, 9, 6}, dtype), on_cpu({4, 3, 3, 2}, dtype), on_cpu({4}, dtype)}, [](const auto& x) {
          const Tensor images = x[0].narrow(0, 1, 2).permute({0, 3, 1, 2});  // starts off a 16-byte boundary in float32
          return conv2d(images, x[1], x[2], {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 3}, .groups = 2});
        });
  }
}

TEST_CASE("float32 is true float32 unless TF32 is turned on") {
  const double x = 1 + std::ldexp(1, -12);  // TF32 rounds it to 1
  const auto check_products = [&](double tolerance) {
    const Tensor product = matmul(full({64, 64}, x), ones({64, 64}));
    const Tensor image = conv2d(full({2, 64, 8, 8}, x), ones({64, 64, 1, 1}));
    CHECK(amax(abs(product / 64 - x)).item() < tolerance);
    CHECK(amax(abs(image / 64 - x)).item() < tolerance);
  };
  check_products(1e-6);
  (Modes(true, false), check_products(1e-3));
  check_products(1e-6);
}

TEST_CASE("in deterministic mode a convolution's gradients repeat bit for bit") {
  const Modes modes(false, true);
  const auto gradients = [] {
    manual_seed(3);
    const Tensor x = randn({8, 4, 12, 12}, {.requires_grad = true}), w = randn({8, 4, 3, 3}, {.requires_grad = true});
    sum(tanh(conv2d(x, w))).backward();
    return std::pair(x.grad().to_vector(), w.grad().to_vector());
  };
  CHECK(gradients() == gradients());
}

TEST_CASE("a bad index on one GPU is an Error at the next wait on any that its results reach") {
  const std::vector<Device> gpus = test::devices(2);
  const auto picked = [&](std::int64_t index) {
    const DeviceGuard guard(gpus[1]);
    return sum(index_select(ones({5, 2}), 0, tensor({std::int64_t{1}, index}))).to(gpus[0]);
  };
  const Tensor bad = picked(77);
  CHECK_ERROR(bad.item(), "77", "5", gpus[1].str());
  CHECK(picked(4).item() == 4);
}

TEST_CASE("more memory than any GPU has is an OutOfMemory, and the program goes on") {
  CHECK_THROWS_AS(zeros({std::int64_t{1} << 40}), OutOfMemory);
  CHECK(sum(ones({1000})).item() == 1000);
}

TEST_CASE("timestamps follow the device's work, on the host's clock") {
  using Clock = detail::Backend::Clock;
  detail::Backend& gpu = detail::backend(test::device());
  const auto slack = std::chrono::seconds(1);
  const auto before = Clock::now();
  const auto first = gpu.timestamp();
  const Tensor product = matmul(ones({100, 100}), ones({100, 100}));
  const auto second = gpu.timestamp();
  const Clock::time_point start = first(), end = second();
  CHECK(start > before - slack);
  CHECK(end > start);
  CHECK(end < Clock::now() + slack);
}
