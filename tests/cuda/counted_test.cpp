// What only the stand-in can show of the CUDA layer: its calls counted, and failures injected. Needs four devices.
#include "engine/cuda/dtypes.h"
#include "engine/cuda/gpu.h"
#include "tests/check.h"
#include "tests/cuda/configured.h"

using namespace shoal;

namespace {

nn::Sequential small_cnn() {
  return nn::Sequential(nn::Conv2d(1, 4, 3), nn::BatchNorm2d(4), nn::ReLU(), nn::MaxPool2d(2), nn::Flatten(),
                        nn::Dropout(0.1), nn::Linear(36, 5));
}

}  // namespace

TEST_CASE("a GPU that is not used is not touched") {  // first, since it cannot be undone
  CHECK(cuda_devices().size() == 4);
  const DeviceGuard guard("cuda:2");
  CHECK(sum(ones({3})).item() == 3);
  CHECK(stand_in::has_context(2));
  CHECK(!stand_in::has_context(1));
  CHECK(!stand_in::has_context(0));
  CHECK_THROWS_WITH_AS(ones({1}, {.device = "cuda:4"}), doctest::Contains("this machine has 4 GPUs"), Error);
}

TEST_CASE("a steady training step allocates nothing, searches for nothing and never waits") {
  for (const std::vector<Device>& devices : {std::vector<Device>{"cuda:0"}, {"cuda:0", "cuda:0"}, cuda_devices()}) {
    CAPTURE(devices.size());
    manual_seed(0);
    const Tensor images = randn({8, 1, 8, 8}, {.device = "cpu"}), classes = randint(0, 5, {8}, {.device = "cpu"});
    nn::Sequential model = small_cnn();
    model.to(devices[0]);
    parallel::DataParallel replicas(model, devices);
    optim::Adam adam(model.parameters(), {.lr = 0.01});
    const auto train = [&](int steps) {
      Tensor loss;
      for (int step = 0; step < steps; ++step) {
        adam.zero_grad();
        loss = replicas.loss(cross_entropy, images, classes);
        loss.backward();
        adam.step();
      }
      return loss;
    };
    const double first = train(1).item();
    // Replicas that share a GPU share its cache, whose size then depends on how their threads happen to overlap.
    const bool shared = devices.size() == 2;
    train(4);
    const stand_in::Counts before = stand_in::counts();
    const Tensor last = train(10);
    const stand_in::Counts after = stand_in::counts();
    CHECK(after.launches > before.launches);
    CHECK(after.convolutions - before.convolutions == 10 * 2 * std::ssize(devices));  // forward, and for the weight
    if (!shared) CHECK(after.mallocs == before.mallocs);
    CHECK(after.host_waits == before.host_waits);
    CHECK(after.algorithm_searches == before.algorithm_searches);
    CHECK(last.item() < first);
    CHECK(stand_in::counts().host_waits == after.host_waits + 1);
  }
}

TEST_CASE("a full device gives up its cache, then throws OutOfMemory, and goes on") {
  const DeviceGuard guard("cuda:3");
  const auto mebibytes = [](std::int64_t count) { return Shape{count << 18}; };
  const Tensor kept = full({10}, 2);
  const test::Configured small({.capacity = std::size_t{64 + 12} << 20});  // 64 MiB go to the staging buffers
  ones(mebibytes(8));
  CHECK(memory_stats("cuda:3").reserved >= 8 << 20);
  const Tensor held = ones(mebibytes(6));  // fits only once the cached block has gone
  CHECK_THROWS_WITH_AS(ones(mebibytes(8)), doctest::Contains("out of memory on cuda:3"), OutOfMemory);
  CHECK(sum(kept * held[5]).item() == 20);
}

TEST_CASE("copies go directly between peers, and through the host between others") {
  const Tensor x = full({3}, 2, {.device = "cuda:0"});
  const stand_in::Counts before = stand_in::counts();
  CHECK(sum(x.to("cuda:1")).item() == 6);
  CHECK(stand_in::counts().direct_peer_copies == before.direct_peer_copies + 1);
  CHECK(sum(x.to("cuda:2")).item() == 6);
  CHECK(stand_in::counts().staged_peer_copies == before.staged_peer_copies + 1);
}

TEST_CASE("a copy's source goes on while the destination is busy, and so does a large copy") {
  for (const std::int64_t count : {3, 100'000}) {
    CAPTURE(count);
    Tensor x = full({count}, 2, {.device = "cuda:0"}), arrived;
    synchronize("cuda:1");
    {
      cudaStream_t busy = detail::gpu_of("cuda:1").stream().get();
      const test::Configured stalled({.patience = std::chrono::seconds(1), .stalled = busy});
      const std::int64_t before = stand_in::counts().direct_peer_copies;
      ones({3}, {.device = "cuda:1"});
      arrived = x.to("cuda:1");
      x += 1;
      CHECK(x[count - 1].item() == 3);
      if (count > 3) CHECK(stand_in::counts().direct_peer_copies == before + 1);
    }
    CHECK(sum(arrived).item() == 2 * count);
  }
}

TEST_CASE("a download for later never waits, and needs no work after it to be done") {
  detail::Backend& gpu = detail::backend("cuda:1");
  Tensor x = tensor({97, 98}, {.dtype = DType::uint8, .device = "cuda:1"});
  const std::int64_t waits = stand_in::counts().host_waits;
  const auto first = gpu.download_later(x);
  x += 2;
  const auto second = gpu.download_later(x);
  CHECK_FALSE(second().has_value());
  CHECK(stand_in::counts().host_waits == waits);
  synchronize("cuda:1");
  CHECK(second() == "cd");
  const test::Configured stalled(
      {.patience = std::chrono::seconds(1), .stalled = detail::gpu_of("cuda:1").stream().get()});
  x += 2;
  CHECK(first() == "ab");
}

TEST_CASE("a program may choose another GPU itself between two ops") {
  const test::Configured own({.program_sets_device = true});
  const DeviceGuard guard("cuda:1");
  const Tensor x = ones({1, 1, 2, 2});
  const std::vector<std::function<Tensor()>> ops{[&] { return x + x; }, [&] { return matmul(x, x); },
                                                 [&] { return conv2d(x, x) * 2; },
                                                 [&] { return x.to("cuda:0").to("cuda:1") * 2; }};
  for (const auto& op : ops) {
    REQUIRE(cudaSetDevice(2) == cudaSuccess);
    CHECK(sum(op()).item() == 8);
  }
}

TEST_CASE("a failed call is an Error that names it and the device") {
  const DeviceGuard guard("cuda:1");
  const auto work = [] {
    const Tensor x = tensor({1.0, 2.0}) + ones({2}, {.device = "cuda:0"}).to("cuda:1");
    synchronize("cuda:1");
    return sum(x).item();
  };
  for (const char* call : {"cudaLaunchKernelEx", "cudaMemcpyPeerAsync", "cudaMemcpyAsync", "cudaEventRecord",
                           "cudaStreamWaitEvent", "cudaStreamSynchronize", "cudaEventSynchronize", "cudaSetDevice"}) {
    const test::Configured failing({.failing_call = call});
    CHECK_THROWS_WITH_AS(work(), doctest::Contains((std::string(call) + " failed on cuda:").c_str()), Error);
    CHECK(work() == 5);
  }
}

TEST_CASE("set_tf32 reaches both libraries") {
  const DeviceGuard guard("cuda:0");
  const Tensor x = full({1, 1, 1, 1}, 1 + 0x1p-12), one = ones({1, 1, 1, 1});
  for (const bool on : {true, false}) {
    set_tf32(on);
    CHECK(matmul(x, one).item() == (on ? 1 : 1 + 0x1p-12));
    CHECK(conv2d(x, one).item() == (on ? 1 : 1 + 0x1p-12));
  }
}

TEST_CASE("set_deterministic leaves out the algorithms that do not repeat") {
  const DeviceGuard guard("cuda:0");
  for (const bool on : {true, false}) {
    set_deterministic(on);
    const Tensor x = ones({1, 2, 4, 4}, {.requires_grad = true}), weight = ones({2, 2, 3, 3}, {.requires_grad = true});
    if (!on) sum(conv2d(x, weight)).backward();  // times the algorithms
    const std::int64_t before = stand_in::counts().unrepeatable_convolutions;
    sum(conv2d(x, weight)).backward();
    CHECK(stand_in::counts().unrepeatable_convolutions - before == (on ? 0 : 2));
  }
}

TEST_CASE("cuDNN's algorithms are timed once for each shape, and the fastest is kept") {
  const DeviceGuard guard("cuda:0");
  for (const int slow : {0, 1}) {  // the heuristic puts 0 first, and it alone does not repeat
    CAPTURE(slow);
    const test::Configured timed({.slow_algorithm = slow});
    const Tensor x = ones({1, 1, 5, 6 + slow}), weight = ones({1, 1, 2, 2}, {.requires_grad = true});
    sum(conv2d(x, weight)).backward();
    const stand_in::Counts before = stand_in::counts();
    sum(conv2d(x, weight)).backward();
    const stand_in::Counts after = stand_in::counts();
    CHECK(after.convolutions - before.convolutions == 2);
    CHECK(after.unrepeatable_convolutions - before.unrepeatable_convolutions == (slow == 0 ? 0 : 1));
    CHECK(after.host_waits == before.host_waits);
    CHECK(weight.grad().to_vector() == std::vector<float>(4, static_cast<float>(2 * 4 * (5 + slow))));
  }
}

TEST_CASE("in deterministic mode no timing has a say in the algorithm") {
  const DeviceGuard guard("cuda:0");
  const test::Deterministic repeatable;
  const std::int64_t before = stand_in::counts().host_waits;
  conv2d(ones({1, 1, 5, 9}), ones({1, 1, 2, 2}));
  CHECK(stand_in::counts().host_waits == before);
}

TEST_CASE("a convolution for which cuDNN has no algorithm warns, searches once, and runs on the plain kernels") {
  const test::Configured unsupported({.no_algorithm = true});
  const DeviceGuard guard("cuda:0");
  const Tensor x = ones({1, 1, 1, 3}, {.requires_grad = true}),
               weight = full({1, 1, 1, 2}, 2.0, {.requires_grad = true});
  const std::int64_t searches = stand_in::counts().algorithm_searches;
  CHECK_ERROR(conv2d(x, weight), "no algorithm for input [1, 1, 1, 3]", "slow_convolution");
  const test::Allow slow("slow_convolution");
  const Tensor y = conv2d(x, weight, ones({1}));
  CHECK(stand_in::counts().algorithm_searches == searches + 1);
  sum(y).backward();
  CHECK(y.to_vector() == std::vector<float>{5, 5});
  CHECK(x.grad().to_vector() == std::vector<float>{2, 4, 2});
  CHECK(weight.grad().to_vector() == std::vector<float>{2, 2});
}

TEST_CASE("a cuDNN that lacks a part is an Error, and no reason for the plain kernels") {
  const DeviceGuard guard("cuda:0");
  const test::Allow slow("slow_convolution");
  const Tensor x = ones({1, 1, 3, 7}), weight = ones({1, 1, 3, 7});
  for (const cudnnStatus_t status :
       {CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE, CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING,
        CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART, CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED}) {
    const test::Configured broken({.cudnn_status = status});
    CHECK_ERROR(conv2d(x, weight), "cuda:0", "cuDNN is not installed whole");
  }
  const std::int64_t before = stand_in::counts().convolutions;
  CHECK(conv2d(x, weight).item() == 21);
  CHECK(stand_in::counts().convolutions > before);
}

TEST_CASE("a dtype that cuBLAS and cuDNN lack is an Error, and is not taken for another") {
  for (const DType dtype : {DType::int64, DType::uint8, DType::boolean})
    CHECK_ERROR(detail::product_names(dtype), "do not compute in", detail::facts_of(dtype).name);
}

TEST_CASE("a profiler sees each op and its gradient as an NVTX range") {
  const Tensor x = ones({1}, {.device = "cuda:0", .requires_grad = true});
  stand_in::take_ranges();
  const Tensor y = exp(x);
  CHECK(stand_in::take_ranges() == "<exp>");
  y.backward();
  CHECK(stand_in::take_ranges().find("<exp backward") != std::string::npos);
}
