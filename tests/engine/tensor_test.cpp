// Devices, memory, views, changes in place, and the random generator.
#include <limits>
#include <numeric>

#include "engine/philox.h"
#include "tests/check.h"

using namespace shoal;

TEST_CASE("device names parse, and bad ones show the forms that do") {
  CHECK(Device("cpu") == Device("cpu:0"));
  CHECK(Device("cuda:3").is_cuda());
  CHECK(Device("cuda:3").index() == 3);
  CHECK(Device(std::string("cuda")).str() == "cuda:0");
  for (const char* name : {"", "gpu", "cpu:", "cpu:-1", "cpu:1x", "cpu1", " cpu", "cpu:99999999999"}) {
    CHECK_ERROR(Device(name), "not a device", "cpu:N");
  }
  CHECK_ERROR(zeros({1}, {.device = "cuda:999"}), "cuda:999 is not available");
}

TEST_CASE("a guard sets where new tensors go, and no op mixes devices") {
  const Device outside = current_device();
  {
    const DeviceGuard guard("cpu:5");
    CHECK(nn::Linear(1, 1).weight.device() == Device("cpu:5"));
    CHECK_ERROR(ones({2}) + ones({2}, {.device = "cpu:6"}), "add", "cpu:5", "cpu:6", "to()");
  }
  CHECK(current_device() == outside);
}

TEST_CASE("the account counts live bytes, and a limit is an OutOfMemory that the program survives") {
  const Device device = current_device();
  const std::size_t before = memory_stats(device).allocated;
  reset_peak_memory(device);
  {
    const Tensor x = zeros({1000});
    const Tensor view = x.narrow(0, 0, 10);
    CHECK(memory_stats(device).allocated == before + 4000);
  }
  CHECK(memory_stats(device).allocated == before);
  CHECK(memory_stats(device).peak == before + 4000);

  set_memory_limit(device, before + 5000);
  CHECK_THROWS_AS(zeros({2000}), OutOfMemory);
  CHECK_ERROR(zeros({2000}), device.str(), "7.8 KiB", "limit", "smaller batch");
  CHECK(sum(ones({1000})).item() == 1000);
  set_memory_limit(device, 0);
  CHECK_THROWS_AS(zeros({1 << 25, 1 << 25}), OutOfMemory);
  CHECK_ERROR(zeros({1LL << 40, 1LL << 40}), "more elements");
  CHECK_ERROR(zeros({2, -1}), "negative");
}

TEST_CASE("a steady training step takes no more memory from the system") {
  nn::Sequential model(nn::Conv2d(1, 8, 3), nn::ReLU(), nn::Flatten(), nn::Linear(128, 3));
  optim::Adam adam(model.parameters());
  const Tensor x = randn({5, 1, 6, 6}), y = randint(0, 3, {5});
  std::vector<std::size_t> reserved;
  for (int step = 0; step < 8; ++step) {
    adam.zero_grad();
    cross_entropy(model(x), y).backward();
    adam.step();
    reserved.push_back(memory_stats(current_device()).reserved);
  }
  CHECK(reserved[1] == reserved[7]);
}

TEST_CASE("a tensor has its own copy of the values that it was made from") {
  std::vector<double> values{1, 2, 3, 4};
  const Tensor x = tensor(values, {2, 2});
  values.assign(4, 0);
  CHECK(x.dtype() == DType::float64);
  CHECK(x.to_vector<int>() == std::vector{1, 2, 3, 4});
  CHECK(tensor(std::vector{true, false}, {2}).to_vector<bool>() == std::vector{true, false});
  CHECK_ERROR(tensor(values, {3}), "4 values", "[3]");
  CHECK_ERROR(x.item(), "[2, 2]");
  CHECK_ERROR(Tensor().shape(), "undefined");
}

TEST_CASE("views share memory, and reshape copies only when it must") {
  const test::Allow copies("reshape_copied");
  const Tensor x = arange(24).reshape({2, 3, 4});
  const Tensor turned = x.permute({2, 0, 1});
  turned.reshape({4, 6})[1].fill_(-1);  // the last two are evenly spaced, so this is a view
  CHECK(x[1][2].to_vector<int>() == std::vector{20, -1, 22, 23});
  turned.reshape({-1}).fill_(0);
  CHECK(x[-1][-1][-1].item<int>() == 23);
  CHECK(x.narrow(2, -2, 2).flatten().narrow(0, 0, 4).to_vector<int>() == std::vector{2, 3, 6, 7});
  CHECK_ERROR(x.reshape({5, -1}), "24 elements", "[5, -1]");
  CHECK_ERROR(x.permute({0, 0, 1}), "each dimension");
  CHECK_ERROR(x.narrow(1, 2, 2), "do not fit");
  CHECK_ERROR(x[2], "no row 2");
  CHECK_ERROR(x.size(3), "no dimension 3");
  CHECK_ERROR(x.expand({2, 5, 4}), "only a size of 1");
}

TEST_CASE("a large copy follows any strides, at any thread count") {
  const Tensor x = arange(3 * 40 * 700).reshape({3, 40, 700});
  std::vector<int> expected;
  for (int k = 0; k < 700; ++k) {
    for (int i = 0; i < 3; ++i) {
      for (int j = 1; j < 40; ++j) expected.push_back((i * 40 + j) * 700 + k);
    }
  }
  const int threads = get_num_threads();
  for (const int count : {1, 3}) {
    set_num_threads(count);
    for (const DType dtype : {DType::float32, DType::int64}) {
      CHECK(x.to(dtype).narrow(1, 1, 39).permute({2, 0, 1}).contiguous().to_vector<int>() == expected);
    }
  }
  set_num_threads(threads);
}

TEST_CASE("indices past 2^31 work") {
  if (test::simulated()) return;  // the stand-in would touch all of it
  constexpr std::int64_t size = (std::int64_t{1} << 31) + 64;
  const Tensor x = ones({1}, {.dtype = DType::uint8}).expand({size});
  CHECK(x.numel() == size);
  if (std::getenv("SHOAL_TEST_LARGE") == nullptr) return;  // takes 2 GiB
  Tensor y = x.clone();
  y += 2;
  y.narrow(0, size - 2, 1).fill_(7);
  CHECK(y.narrow(0, size - 3, 3).to_vector<int>() == std::vector{3, 7, 3});
  CHECK(index_select(y, 0, tensor({size - 2})).item<int>() == 7);
}

TEST_CASE("a change in place reads an overlapping source before it writes") {
  const Tensor x = arange(5);
  x.narrow(0, 1, 4).copy_(x.narrow(0, 0, 4));
  CHECK(x.to_vector<int>() == std::vector{0, 0, 1, 2, 3});
  Tensor square = arange(4).reshape({2, 2});
  square += square.transpose(0, 1);
  CHECK(square.to_vector<int>() == std::vector{0, 3, 3, 6});
  CHECK_ERROR(x.expand({2, 5}).fill_(1), "expand()");
  CHECK_ERROR(x[0].copy_(x), "[5] does not fit into []");
}

TEST_CASE("copy_ takes any device, dtype and layout, and broadcasts") {
  Tensor target = zeros({3, 2}).transpose(0, 1);
  target.copy_(tensor({1, 2, 3}, {.device = "cpu:7"}));
  CHECK(target.to_vector() == std::vector<float>{1, 2, 3, 1, 2, 3});
}

TEST_CASE("dividing a uint8 batch in place shows the spelling that gives float32") {
  Tensor images = full({2}, 51, {.dtype = DType::uint8});
  CHECK_ERROR(images /= 255, "x / 255", "float32");
  CHECK_ERROR(images *= 0.5, "x * y");
  CHECK((images / 255).dtype() == DType::float32);
  CHECK_CLOSE(images / 255, full({2}, 0.2));
  CHECK_CLOSE(images / 510, full({2}, 0.1));
  CHECK((arange(2) + 1).dtype() == DType::int64);
  CHECK((arange(2) + 1.0).dtype() == DType::float32);
}

TEST_CASE("Philox gives the known answers of its authors' reference") {
  const auto zero = detail::philox(0, 0, 0);
  CHECK(std::vector{zero.a, zero.b, zero.c, zero.d} == std::vector{0x6627e8d5U, 0xe169c58dU, 0xbc57ac4cU, 0x9b00dbd8U});
  const auto full = detail::philox(~0ULL, ~0ULL, ~0ULL);
  CHECK(std::vector{full.a, full.b, full.c, full.d} == std::vector{0x408f276dU, 0x41c83b0eU, 0xa20bc7c6U, 0x6d5451fdU});
}

TEST_CASE("one seed gives the same draws on any device and at any thread count, and a saved state resumes them") {
  const int threads = get_num_threads();
  manual_seed(7);
  set_num_threads(1);
  const Tensor uniform = rand({50'001}, {.device = "cpu"}), normal = randn({50'001}, {.device = "cpu"});
  manual_seed(7);
  set_num_threads(3);
  CHECK(rand({50'001}).to_vector() == uniform.to_vector());
  const Tensor state = get_rng_state();
  CHECK_CLOSE(randn({50'001}), normal, current_device().is_cuda() ? 1e-5 : 0);
  set_rng_state(state);
  CHECK_CLOSE(randn({50'001}), normal);
  set_num_threads(threads);
  CHECK_ERROR(set_rng_state(zeros({4})), "int64");
}

TEST_CASE("draws have their distributions") {
  manual_seed(1);
  for (const DType dtype : {DType::float32, DType::float64}) {
    const Tensor uniform = rand({40'003}, {.dtype = dtype}), normal = randn({40'003}, {.dtype = dtype});
    CHECK(std::abs(mean(uniform).item() - 0.5) < 0.01);
    CHECK(std::abs(var(uniform).item() - 1.0 / 12) < 0.002);
    CHECK((amin(uniform).item() >= 0 && amax(uniform).item() < 1));
    CHECK(std::abs(mean(normal).item()) < 0.02);
    CHECK(std::abs(var(normal).item() - 1) < 0.03);
    CHECK(std::abs(mean(pow(normal, 4)).item() - 3) < 0.2);
    CHECK(std::abs(mean(normal.narrow(0, 0, 10'001) * normal.narrow(0, 10'001, 10'001)).item()) < 0.04);
  }
  const Tensor dice = randint(1, 7, {6000});
  CHECK((amin(dice).item() == 1 && amax(dice).item() == 6));
  CHECK(std::abs(mean(randint(-(1LL << 62), 1LL << 62, {4001}) / 0x1p62).item()) < 0.04);
  std::vector<int> order = randperm(100).to_vector<int>(), sorted(100);
  std::iota(sorted.begin(), sorted.end(), 0);
  CHECK(order != sorted);
  CHECK(std::is_permutation(order.begin(), order.end(), sorted.begin()));
  const Tensor picks = multinomial(tensor({0.0, 3.0, 0.0, 1.0, 0.0}), 4000);
  CHECK(sum((picks == 1) | (picks == 3)).item() == 4000);
  CHECK(std::abs(sum(picks == 1).item() - 3000) < 120);
  const Tensor sparse = zeros({2, 50});
  for (const std::int64_t place : {15, 16, 49}) sparse[1][place].fill_(1);
  sparse[0][32].fill_(1);
  const Tensor rare = multinomial(sparse, 3000);
  CHECK(sum(rare[0] == 32).item() == 3000);
  CHECK(sum((rare == 15) | (rare == 16) | (rare == 49)).item() == 3000);
  for (const std::int64_t place : {15, 16, 49}) CHECK(std::abs(sum(rare == place).item() - 1000) < 120);
  CHECK_ERROR(multinomial(tensor({1.0, -0.5}), 1), "negative", "softmax");
}
