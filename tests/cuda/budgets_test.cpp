// What one steady training step asks of CUDA, at full size, on the runtime that only logs calls. docs/gpu.md has the
// table. A budget is a target. A ceiling is what a step needs today: lower it when the step gets cheaper.
#include <fmt/core.h>

#include <barrier>

#include "examples/models/cnn.h"
#include "examples/models/resnet18.h"
#include "examples/models/transformer.h"
#include "tests/check.h"
#include "tests/cuda/logging/log.h"

using namespace shoal;

namespace {

struct Cost {
  logging::Log log = logging::take_log();
  double peak_megabytes = 0;  // on the fullest GPU

  // Of the functions whose names contain one of these.
  std::int64_t calls_of(std::initializer_list<std::string_view> parts) const {
    std::int64_t total = 0;
    for (const auto& [function, count] : log.calls) {
      if (std::ranges::any_of(parts, [&name = function](auto part) { return name.find(part) != std::string::npos; }))
        total += count;
    }
    return total;
  }
  std::int64_t calls() const { return calls_of({""}); }
  std::int64_t library_calls() const {
    const auto with_bias = log.calls.find("cublasLtMatmul");  // which also begins the names of other functions
    return calls_of({"cublasGemm", "cudnnConvolution", "cudnnBackendExecute"}) +
           (with_bias == log.calls.end() ? 0 : with_bias->second);
  }
  std::int64_t launches() const { return calls_of({"cudaLaunch"}) + library_calls(); }
  std::int64_t copies() const { return calls_of({"cudaMemcpy"}); }
  std::int64_t host_waits() const { return calls_of({"Synchronize", "cudaFree"}); }
  std::int64_t allocations() const { return calls_of({"cudaMalloc", "cudaHostAlloc"}); }
  double copied_megabytes() const { return static_cast<double>(log.copied_bytes) / 1e6; }

  void print(const std::string& step) const {
    fmt::print("{}: {} calls, {} launches, {} copies of {:.1f} MB, {} host waits, peak {:.1f} MB\n", step, calls(),
               launches(), copies(), copied_megabytes(), host_waits(), peak_megabytes);
    for (const auto& [function, count] : log.calls) fmt::print("  {:7} {}\n", count, function);
  }
};

std::vector<Device> gpus(std::size_t count) {
  std::vector<Device> all = cuda_devices();
  all.erase(all.begin() + static_cast<std::ptrdiff_t>(count), all.end());
  return all;
}

void start_counting(const std::vector<Device>& devices) {
  for (const Device device : devices) reset_peak_memory(device);
  logging::take_log();
}

Cost stop_counting(const std::vector<Device>& devices) {
  Cost cost;
  for (const Device device : devices)
    cost.peak_megabytes = std::max(cost.peak_megabytes, static_cast<double>(memory_stats(device).peak) / 1e6);
  return cost;
}

// The median of five steps. Threads race, so now and then a step needs a block more than any before it.
Cost steady(const std::string& name, const std::vector<Device>& devices, const std::function<void()>& step) {
  for (int warm_up = 0; warm_up < 12; ++warm_up) step();  // staging buffers are used in turn, each with its events
  std::vector<Cost> costs;
  while (costs.size() < 5) {
    start_counting(devices);
    step();
    costs.push_back(stop_counting(devices));
  }
  std::ranges::sort(costs, {}, &Cost::calls);
  costs[2].print(name);
  return costs[2];
}

// A model on the current device, with a batch for `replicas` GPUs.
struct Job {
  nn::Sequential model;
  Tensor input, target;
  Criterion criterion = cross_entropy;
  std::shared_ptr<optim::Optimizer> optimizer = std::make_shared<optim::AdamW>(model.parameters());

  void step(const std::function<void()>& forward_backward) const {
    optimizer->zero_grad();
    forward_backward();
    optimizer->step();
  }
  void forward_backward() { criterion(model(input), target).backward(); }
};

Job regression() {
  Job job{nn::Sequential(nn::Linear(26, 1)), randn({65'000, 26}), randn({65'000, 1}), mse_loss};
  job.optimizer = std::make_shared<optim::SGD>(job.model.parameters(), optim::SGDOptions{0.01, 0.95});
  return job;
}

Job on_images(nn::Sequential model, const Shape& images, std::int64_t classes) {
  channels_last_(model.parameters());
  return {std::move(model), randn(images), randint(0, classes, {images[0]})};
}

Job cnn() { return on_images(nn::Sequential(models::Cnn()), {128, 1, 28, 28}, 10); }

Job resnet18(std::int64_t replicas = 1) {
  return on_images(nn::Sequential(models::ResNet18()), {256 * replicas, 3, 224, 224}, 1000);
}

const models::TransformerOptions gpt2_sizes{50'257, 1024, 768, 12, 12};

Job gpt2(std::int64_t replicas = 1) {
  const Shape batch{16 * replicas, 1024};
  const auto loss = [](const Tensor& logits, const Tensor& next) {
    return cross_entropy(logits.flatten(0, 1), next.flatten());
  };
  return {nn::Sequential(models::Transformer(gpt2_sizes)), randint(0, 50'257, batch), randint(0, 50'257, batch), loss};
}

struct Limits {
  std::int64_t calls;  // the budget for calls beyond those of a forward and backward pass on one GPU, for each replica
  double copied_megabytes, peak_megabytes;
};

// Checks a step with dp.loss(), and one with criterion(dp(x), y), which gathers the whole output on the first GPU.
void check_data_parallel(const std::string& name, Job (*make)(std::int64_t), int replicas, Limits with_loss,
                         Limits with_forward) {
  const std::int64_t alone = [&] {
    Job job = make(1);
    const auto pass = [&] {
      job.optimizer->zero_grad();
      job.forward_backward();
    };
    return steady(name + ", one replica alone", gpus(1), pass).calls();
  }();
  Job job = make(replicas);
  parallel::DataParallel dp(job.model, gpus(replicas));
  const auto check = [&](const std::string& step, Limits most, const std::function<Tensor()>& loss) {
    const Cost cost = steady(step, gpus(replicas), [&] { job.step([&] { loss().backward(); }); });
    const std::int64_t beyond_replicas = cost.calls() - replicas * alone;
    fmt::print("{}: {} calls beyond the replicas' own\n", step, beyond_replicas);
    CHECK(beyond_replicas <= most.calls);
    CHECK(cost.calls_of({"ncclReduce"}) >= 2 * replicas);  // so a bucket can leave while backward goes on
    CHECK(cost.allocations() + cost.host_waits() == 0);
    CHECK(cost.copied_megabytes() <= most.copied_megabytes);
    CHECK(cost.peak_megabytes <= most.peak_megabytes);
  };
  check(name + ", dp.loss", with_loss, [&] { return dp.loss(job.criterion, job.input, job.target); });
  check(name + ", dp(x)", with_forward, [&] { return job.criterion(dp(job.input), job.target); });
}

// All ranks' costs together, for `steps` steps.
Cost under_distributed(const std::string& name, Job (*make)(), int ranks, int steps) {
  for (const Device device :
       gpus(ranks)) {  // empties the cache, so that no counted step frees an earlier test's blocks
    set_memory_limit(device, 1);
    set_memory_limit(device, 0);
  }
  const test::Allow no_values("same_data");
  std::optional<Cost> cost;
  bool counting = false;
  std::barrier all(ranks, [&]() noexcept {
    if (std::exchange(counting, true)) return static_cast<void>(cost = stop_counting(gpus(ranks)));
    start_counting(gpus(ranks));
  });
  parallel::spawn(gpus(ranks), [&](parallel::ProcessGroup& group) {
    Job job = make();
    parallel::DistributedDataParallel ddp(job.model, group);
    for (int step = -12; step < steps; ++step) {
      if (step == 0) all.arrive_and_wait();
      job.step([&] { job.criterion(ddp(job.input), job.target).backward(); });
    }
    all.arrive_and_wait();
  });
  const Cost total = cost.value_or(Cost());
  total.print(name);
  return total;
}

}  // namespace

TEST_CASE("a step on one GPU stays under its ceilings, and neither copies, allocates nor waits") {
  struct Ceiling {
    const char* name;
    Job (*make)();
    std::int64_t launches;
    double peak_megabytes;
  };
  for (const Ceiling& each : {Ceiling{"regression", regression, 8, 7.6}, Ceiling{"CNN", cnn, 35, 41},
                              Ceiling{"ResNet-18", [] { return resnet18(); }, 245, 5700},
                              Ceiling{"GPT-2", [] { return gpt2(); }, 730, 18'100}}) {
    Job job = each.make();
    const Cost cost = steady(each.name, gpus(1), [&] { job.step([&] { job.forward_backward(); }); });
    CHECK(cost.launches() > 0);
    CHECK(cost.launches() <= each.launches);
    CHECK(cost.peak_megabytes <= each.peak_megabytes);
    // A library's call comes with a cudaSetDevice, and cuBLASLt's also with its bias's address.
    CHECK(cost.calls() - cost.launches() - cost.calls_of({"DescSetAttribute"}) <= cost.library_calls());
    CHECK(cost.copies() + cost.allocations() + cost.host_waits() == 0);
  }
}

TEST_CASE("under Autocast, GPT-2 is within its budgets and ResNet-18 under its ceilings") {
  const auto cost_of = [](const std::string& name, Job job) {
    const Cost cost = steady(name + " under Autocast", gpus(1), [&] {
      job.step([&] {
        const Autocast autocast;
        job.forward_backward();
      });
    });
    CHECK(cost.copies() + cost.allocations() + cost.host_waits() == 0);
    CHECK(cost.log.unaligned_products == 0);
    return cost;
  };
  const Cost text = cost_of("GPT-2", gpt2());
  CHECK(text.launches() <= 600);
  CHECK(text.peak_megabytes <= 12'000);
  CHECK(text.calls_of({"cudnnBackendExecute"}) == 2 * gpt2_sizes.layers);
  const Cost images = cost_of("ResNet-18", resnet18());
  CHECK(images.launches() <= 288);
  CHECK(images.peak_megabytes <= 3030);
}

TEST_CASE("a number travels with the kernel that uses it, forward and backward") {
  const Tensor x = randn({64, 64}).requires_grad_(), grad = ones({64, 64}), mask = grad > 0;
  const auto launches = [&](const std::function<Tensor()>& op) {
    start_counting(gpus(1));
    if (const Tensor y = op(); y.requires_grad()) autograd::grad(y, {x}, {.grad = grad});
    return stop_counting(gpus(1)).launches();
  };
  const std::int64_t plain = launches([&] { return exp(x); });
  CHECK(launches([&] { return x / 8; }) == plain);
  CHECK(launches([&] { return 8 / x; }) == plain);
  CHECK(launches([&] { return 0.1 * x; }) == plain);
  CHECK(launches([&] { return 1 - x; }) == plain);
  CHECK(launches([&] { return pow(2.5, x); }) == plain);
  CHECK(launches([&] { return masked_fill(x, mask, -1); }) == plain);
  CHECK(launches([&] { return grad + 1; }) == 1);
  CHECK(launches([&] { return grad < 1; }) == 1);
  CHECK(launches([&, y = Tensor(grad)]() mutable { return y *= 1; }) == 1);
}

TEST_CASE("clipping waits for the GPU once, or not at all if the norm stays there") {
  Job job = gpt2();
  const auto clipped = [&](const std::string& name, auto clip) {
    return steady(name, gpus(1), [&] {
      job.step([&] {
        job.forward_backward();
        clip(job.model.parameters(), 1.0);
      });
    });
  };
  CHECK(clipped("GPT-2, clipped", optim::clip_grad_norm_).host_waits() == 1);
  CHECK(clipped("GPT-2, clipped on the device", optim::clip_grad_norm_on_device_).host_waits() == 0);
}

TEST_CASE("GPT-2 under DataParallel on 8 GPUs is within its budget") {
  check_data_parallel("GPT-2 on 8 GPUs", gpt2, 8, {1000, 6, 17'900}, {1000, 46'200, 64'000});
}

TEST_CASE("ResNet-18 under DataParallel on 4 GPUs is within its budget") {
  check_data_parallel("ResNet-18 on 4 GPUs", resnet18, 4, {400, 465, 6150}, {400, 485, 6150});
}

TEST_CASE("a Pipeline's step copies only activations and their gradients, and never waits") {
  nn::Sequential layers;
  for (int layer = 0; layer < 8; ++layer) layers.push_back(nn::Linear(1024, 1024));
  Job job{layers, randn({512, 1024}), randn({512, 1024}), mse_loss};
  parallel::Pipeline pipeline(job.model, gpus(4), {.micro_batches = 8});
  job.optimizer = std::make_shared<optim::SGD>(job.model.parameters());
  const Cost cost = steady("Pipeline on 4 GPUs", gpus(4),
                           [&] { job.step([&] { pipeline.forward_backward(job.criterion, job.input, job.target); }); });
  // Each micro-batch crosses three borders both ways, and the target goes to the last stage.
  CHECK(cost.calls_of({"cudaMemcpyPeer"}) == 8 * 3 * 2 + 1);
  CHECK(cost.host_waits() == 0);
  CHECK(cost.calls() <= 1300);

  const Tensor classes = randint(0, 1024, {512});  // their count is known only on the GPU
  const auto pass = [&] { pipeline.forward_backward(cross_entropy, job.input, classes); };
  CHECK(steady("Pipeline with cross_entropy", gpus(4), [&] { job.step(pass); }).host_waits() == 0);
}

TEST_CASE("a step under DistributedDataParallel stays under its ceilings, and never waits") {
  const Cost cost = under_distributed(
      "GPT-2 on 8 ranks", [] { return gpt2(); }, 8, 1);
  CHECK(cost.calls_of({"ncclAllReduce"}) >= 8);
  CHECK(cost.host_waits() == 0);
  CHECK(cost.launches() <= 8 * 890);
  CHECK(cost.copied_megabytes() <= 0.1);
  CHECK(cost.peak_megabytes <= 18'100);
}

TEST_CASE("over 1,100 steps, DistributedDataParallel's checks neither wait nor fetch the weights") {
  const Cost cost = under_distributed("1,100 steps of the CNN on 2 ranks", cnn, 2, 1100);
  CHECK(cost.host_waits() == 0);
  CHECK(cost.log.copied_bytes <= 2 * 1100 * 64);  // a sample of 16 values, by each rank at most at each step
}
