// The NCCL communicator's choice, its waits and its watchdog, on simulated devices. The collectives' values are tested
// with those of the other communicators, in tests/parallel/comm/.
#include <atomic>
#include <barrier>
#include <cstdlib>

#include "parallel/bucketed/gpu_collectives.h"
#include "parallel/comm/group.h"
#include "tests/check.h"
#include "tests/cuda/configured.h"

using namespace shoal;
using namespace std::chrono_literals;
using parallel::ProcessGroup;

namespace {

const std::vector<Device> three{"cuda:1", "cuda:2", "cuda:3"};

std::string communicator_of(const std::vector<Device>& devices) {
  std::string name;
  parallel::spawn(devices, [&](ProcessGroup& group) {
    if (group.rank() == 0) name = detail::GroupAccess::group(group)->communicator_name();
  });
  return name;
}

// An aborted group leaves nothing behind that fails the next.
void check_devices_still_work() {
  parallel::spawn(three, [](ProcessGroup& group) {
    const Tensor x = ones({2});
    group.all_reduce(x);
    CHECK(x.to_vector() == std::vector<float>{3, 3});
  });
}

}  // namespace

TEST_CASE("NCCL serves ranks that have a GPU each, and closes without an abort") {
  const std::int64_t aborts = stand_in::counts().aborts;
  CHECK(communicator_of(three) == "NCCL");
  CHECK(stand_in::counts().aborts == aborts);
  CHECK(communicator_of({"cuda:1", "cuda:1"}) != "NCCL");
  CHECK(communicator_of({"cuda:1", "cpu:0"}) != "NCCL");
}

TEST_CASE("a steady step of DistributedDataParallel over NCCL never waits for a GPU") {
  std::vector<stand_in::Counts> counts;
  std::barrier count(std::ssize(three), [&]() noexcept { counts.push_back(stand_in::counts()); });
  parallel::spawn(three, [&](ProcessGroup& group) {
    nn::Sequential model(nn::Linear(4, 6), nn::BatchNorm1d(6), nn::ReLU(), nn::Linear(6, 3));
    parallel::DistributedDataParallel replica(model, group, {.bucket_bytes = 64});
    optim::SGD sgd(model.parameters(), {.lr = 0.1});
    const Tensor x = randn({2 + group.rank(), 4}), classes = randint(0, 3, {2 + group.rank()});
    for (int step = 0; step < 6; ++step) {
      if (step == 2) count.arrive_and_wait();
      sgd.zero_grad();
      (step % 2 == 0 ? cross_entropy(replica(x), classes) : replica.loss(cross_entropy, x, classes)).backward();
      sgd.step();
    }
    count.arrive_and_wait();
    replica.check_sync();
  });
  CHECK(counts.at(1).collectives > counts.at(0).collectives);
  CHECK(counts.at(1).host_waits == counts.at(0).host_waits);
}

TEST_CASE("no rank takes memory while only some of the threads have launched a collective") {
  const test::Configured late({.late_launch = 5ms});
  const stand_in::Counts before = stand_in::counts();
  parallel::spawn(three, [](ProcessGroup& group) {
    const Tensor x = zeros({2});
    std::vector<Tensor> kept;  // so that each is a new block
    for (int step = 0; step < 20; ++step) {
      parallel::Work work = group.all_reduce_async(x);
      kept.push_back(zeros({1000}));
      work.wait();
      kept.push_back(zeros({1000}));
    }
  });
  CHECK(stand_in::counts().mallocs > before.mallocs + 100);
  CHECK(stand_in::counts().risky_mallocs == before.risky_mallocs);
}

TEST_CASE("a transfer that will never end is aborted, and the waiting host gets an Error, not its values") {
  stand_in::Settings settings;
  std::chrono::milliseconds timeout = 100s;
  std::string words;
  SUBCASE("the link is cut") {
    settings.link_down = true;
    timeout = 2s;
    words = "was aborted";
  }
  SUBCASE("NCCL loses a peer") {
    settings.peer_lost = true;
    words = "a transfer failed on cuda:";
  }
  std::atomic<int> told = 0;
  const auto rank_main = [&](ProcessGroup& group) {
    const Tensor x = ones({2});
    group.all_reduce(x);
    group.barrier();  // every rank has issued it
    stand_in::configure(settings);
    told += test::lacking(test::error_of([&] { x.to_vector(); }), {words}).empty() ? 1 : 0;
    CHECK_THROWS_AS(group.all_reduce(x), Error);
  };
  {
    const test::Configured down({.link_down = true});
    parallel::spawn(three, rank_main, {.timeout = timeout});
  }
  CHECK(told == 3);
  check_devices_still_work();
}

TEST_CASE("a rank that throws frees those whose GPUs wait for it, long before the time-out") {
  const auto rank_main = [](ProcessGroup& group) {
    const Tensor x = ones({2});
    group.all_reduce(x);
    group.barrier();
    if (group.rank() == 1) throw Error("the disk is full");
    CHECK_ERROR(x.to_vector(), "was aborted", "rank 1", "the disk is full");
  };
  stand_in::Settings settings{.patience = 20s, .link_down = true};
  SUBCASE("CUDA answers") {}
  SUBCASE("CUDA calls are held up behind the transfer") { settings.queries_held = true; }
  {
    const test::Configured down(settings);
    CHECK_ERROR(parallel::spawn(three, rank_main), "the disk is full");
  }
  check_devices_still_work();
}

TEST_CASE("a rank that leaves early says so before it waits for the others to close") {
  const test::Configured impatient({.patience = 20s});
  const auto rank_main = [](ProcessGroup& group) {
    if (group.rank() != 1) group.all_reduce(ones({2}));
  };
  CHECK_ERROR(parallel::spawn(three, rank_main, {.timeout = 30s}), "rank 1 has left the group");
  CHECK(stand_in::take_fault().empty());
}

TEST_CASE("SHOAL_NCCL=0 keeps process groups and DataParallel off NCCL") {
  setenv("SHOAL_NCCL", "0", 1);
  CHECK(communicator_of(three) != "NCCL");
  CHECK(detail::gpu_collectives({"cuda:3", "cuda:0"}) == nullptr);
  unsetenv("SHOAL_NCCL");
}

TEST_CASE("one thread broadcasts every dtype from the first GPU of a list") {
  for (const DType dtype : {DType::float32, DType::float64, DType::int64, DType::uint8, DType::boolean}) {
    const Tensor values = tensor({0, 1, 1, 0, 1}).to(dtype);
    std::vector<Tensor> buffers{values.to(three[0])};
    for (const Device device : {three[1], three[2]}) buffers.push_back(zeros({5}, {.dtype = dtype, .device = device}));
    detail::gpu_collectives(three)->broadcast(buffers);
    for (const Tensor& buffer : buffers) CHECK(buffer.to_vector<int>() == std::vector{0, 1, 1, 0, 1});
  }
}

TEST_CASE("a reduce onto the first GPU runs beside the GPUs' later work, until they are joined") {
  const auto buckets = [](double unit) {
    std::vector<Tensor> buffers;
    for (const Device device : three) buffers.push_back(full({2}, unit * device.index(), {.device = device}));
    return buffers;
  };
  detail::GpuCollectives& nccl = *detail::gpu_collectives(three);
  const std::vector<Tensor> first = buckets(1), second = buckets(10);
  std::function<void()> join_first;
  {
    const test::Configured slow({.patience = 5s, .link_down = true});
    join_first = nccl.reduce(first);
    for (const Device device : three) CHECK(sum(ones({3}, {.device = device})).item() == 3);
  }
  const std::function<void()> join_second = nccl.reduce(second);
  join_first();
  CHECK(first[0].to_vector() == std::vector<float>{6, 6});
  join_second();
  CHECK(second[0].to_vector() == std::vector<float>{60, 60});
  CHECK(second[2].to_vector() == std::vector<float>{30, 30});
}

TEST_CASE("a bad index on one GPU follows its gradients through a reduce") {
  const std::vector<Device> gpus{"cuda:0", "cuda:3"};
  const Tensor bad = index_select(ones({5}, {.device = gpus[1]}), 0, tensor({77}, {.device = gpus[1]}));
  const std::vector<Tensor> buffers{ones({1}, {.device = gpus[0]}), bad};
  detail::gpu_collectives(gpus)->reduce(buffers)();
  CHECK_ERROR(buffers[0].item(), "77", "cuda:3");
}

TEST_CASE("an NCCL that cannot start is an Error that says how to go without") {
  const test::Configured failing({.failing_call = "ncclCommInitAll"});
  CHECK_ERROR(detail::gpu_collectives({"cuda:2", "cuda:0"}), "ncclCommInitAll failed", "SHOAL_NCCL=0");
}
