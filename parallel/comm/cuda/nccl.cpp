// The communicator for ranks that each have a GPU: NCCL, on a stream of its own.
//
// NCCL's kernels wait for their peers for ever. So the communicator is non-blocking, and a watchdog aborts it when a
// rank is lost or a transfer outlasts the time-out. That frees the device, and the next host wait throws the reason.
// Any CUDA call may be held up behind such a kernel, so the watchdog makes none before it aborts, and a second thread
// asks CUDA which transfers have ended.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <set>
#include <thread>
#include <utility>

#include "engine/copy.h"
#include "engine/cuda/dtypes.h"
#include "engine/cuda/gpu.h"
#include "engine/function_ref.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"
#include "ops/math.h"
#include "parallel/comm/communicator.h"

namespace shoal::detail {
namespace {

using Clock = WaitingClock;
using namespace std::chrono_literals;

ncclDataType_t type_of(const Tensor& tensor) { return nccl_name(tensor.dtype()); }

ncclRedOp_t operation_of(ReduceOp op) {
  return op == ReduceOp::max ? ncclMax : op == ReduceOp::min ? ncclMin : ncclSum;
}

std::size_t count_of(const Tensor& tensor) { return static_cast<std::size_t>(tensor.numel()); }

bool is_even(Bounds bounds) {
  return std::ranges::adjacent_find(bounds, [&](auto first, auto last) { return last - first != bounds[1]; }) ==
         bounds.end();
}

class Nccl final : public Communicator {
 public:
  Nccl(Control& control, Device device, bool one_process)
      : control_(control),
        gpu_(use_gpu(device)),
        one_process_(one_process),
        stream_(gpu_.index()),
        ready_(gpu_.index()),
        aborted_(gpu_.index()) {
    ncclUniqueId id{};
    if (control.rank() == 0) check_call(ncclGetUniqueId(&id), "ncclGetUniqueId");
    control.exchange(std::string(std::begin(id.internal), sizeof id.internal))
        .front()
        .copy(std::begin(id.internal), sizeof id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    abort_on_error([&] {
      ncclComm_t comm = nullptr;
      const ncclResult_t result = ncclCommInitRankConfig(&comm, control.size(), id, control.rank(), &config);
      comm_.reset(comm);
      finish_call(result, "ncclCommInitRankConfig");
    });
    follower_ = std::thread([this] { follow(); });
    watchdog_ = std::thread([this] { watch(); });
  }

  ~Nccl() override {
    (std::lock_guard(mutex_), stopping_ = true);
    changed_.notify_all();
    follower_.join();
    watchdog_.join();                                       // which closes the communicator
    if (one_process_ && second_hand_) gpu_.defer(nullptr);  // the rank that failed first reports to the same caller
  }

  const char* name() const override { return "NCCL"; }

  Pending all_reduce(const Tensor& buffer, ReduceOp op) override {
    const auto reduce = [&](const Tensor& part, ReduceOp how) {
      return ncclAllReduce(data(part), data(part), count_of(part), type_of(part), operation_of(how), comm_.get(),
                           stream_.get());
    };
    if (operation_of(op) == ncclSum || !is_floating(buffer.dtype()))
      return collective("ncclAllReduce", 1, [&](int /*only*/) { return reduce(buffer, op); });
    // NCCL's maximum and minimum drop NaN, so its places are joined too.
    const Tensor missing = buffer != buffer;  // NOLINT(misc-redundant-expression)
    const Pending both = collective(
        "ncclAllReduce", 2, [&](int i) { return i == 0 ? reduce(buffer, op) : reduce(missing, ReduceOp::max); });
    return [both, buffer, missing] {
      both();
      copy_into(buffer, masked_fill(buffer, missing, NAN));
    };
  }

  Pending broadcast(const Tensor& buffer, int root) override {
    return collective("ncclBroadcast", 1, [&](int /*only*/) { return broadcast_call(buffer, root); });
  }

  // NCCL's own all-gather and reduce-scatter need pieces of one size. Others go as one call for each piece.
  Pending all_gather(const Tensor& buffer, Bounds bounds) override {
    if (!is_even(bounds)) {
      return collective("ncclBroadcast", control_.size(),
                        [&](int root) { return broadcast_call(piece(buffer, bounds, root), root); });
    }
    const Tensor own = piece(buffer, bounds, control_.rank());
    return collective("ncclAllGather", 1, [&](int /*only*/) {
      return ncclAllGather(data(own), data(buffer), count_of(own), type_of(own), comm_.get(), stream_.get());
    });
  }

  Pending reduce_scatter(const Tensor& buffer, Bounds bounds, ReduceOp op) override {
    if (!is_even(bounds)) {
      return collective("ncclReduce", control_.size(), [&](int root) {
        const Tensor part = piece(buffer, bounds, root);
        if (part.numel() == 0) return ncclSuccess;
        return ncclReduce(data(part), data(part), count_of(part), type_of(part), operation_of(op), root, comm_.get(),
                          stream_.get());
      });
    }
    const Tensor own = piece(buffer, bounds, control_.rank());
    return collective("ncclReduceScatter", 1, [&](int /*only*/) {
      return ncclReduceScatter(data(buffer), data(own), count_of(own), type_of(own), operation_of(op), comm_.get(),
                               stream_.get());
    });
  }

  Pending send_recv(const Tensor& outgoing, int to, const Tensor& incoming, int from) override {
    return issue("ncclSend and ncclRecv", 2, false, [&](int half) {
      const Tensor& tensor = half == 0 ? outgoing : incoming;
      if (!tensor.defined()) return ncclSuccess;
      if (half == 0) return ncclSend(data(tensor), count_of(tensor), type_of(tensor), to, comm_.get(), stream_.get());
      return ncclRecv(data(tensor), count_of(tensor), type_of(tensor), from, comm_.get(), stream_.get());
    });
  }

 private:
  ncclResult_t broadcast_call(const Tensor& buffer, int root) {
    if (buffer.numel() == 0) return ncclSuccess;
    return ncclBroadcast(data(buffer), data(buffer), count_of(buffer), type_of(buffer), root, comm_.get(),
                         stream_.get());
  }

  // Ranks that are threads launch together, while no thread takes or frees memory: see memory_calls().
  Pending collective(const char* name, int count, FunctionRef<ncclResult_t(int)> call) {
    if (!one_process_) return issue(name, count, false, call);
    control_.exchange({});  // no rank needs memory to get here any more
    std::unique_lock alone(memory_calls(), std::defer_lock);
    if (control_.rank() == 0) alone.lock();
    control_.exchange({});
    return issue(name, count, true, call);
  }

  // Makes `count` calls, which progress together. `meet` waits until all ranks have made theirs.
  Pending issue(const char* name, int count, bool meet, FunctionRef<ncclResult_t(int)> call) {
    keep_current(gpu_.index());
    const std::shared_ptr<CudaEvent> done = unused_event();
    ready_.record(gpu_.stream());
    ready_.block(stream_);
    const std::lock_guard lock(mutex_);
    control_.require_working();  // the communicator is there for as long as the group works
    abort_on_error([&] {
      finish_call(as_group(count, call), name);  // only now is the kernel in the stream
      done->record(stream_);
      if (!meet) return;
      second_hand_ = true;  // if this throws, another rank has failed
      control_.exchange({});
      second_hand_ = false;
    });
    if (in_flight_.empty()) deadline_ = after(control_.timeout());
    in_flight_.push_back(done);
    return [&gpu = gpu_, done] {
      keep_current(gpu.index());
      done->block(gpu.stream());
    };
  }

  std::shared_ptr<CudaEvent> unused_event() {
    const bool reuse = !events_.empty() && events_.front().use_count() == 1;
    events_.push_back(reuse ? events_.front() : std::make_shared<CudaEvent>(gpu_.index()));
    if (reuse) events_.pop_front();
    return events_.back();
  }

  ncclResult_t as_group(int count, FunctionRef<ncclResult_t(int)> call) {
    if (count == 1) return call(0);
    check_call(ncclGroupStart(), "ncclGroupStart");
    const auto failed = [](ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; };
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < count && !failed(result); ++i) result = call(i);
    const ncclResult_t end = ncclGroupEnd();
    return failed(result) ? result : end;
  }

  void check_call(ncclResult_t result, const char* call) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    throw control_.transport_failed(fmt::format("{} failed on cuda:{}: {} ({}). NCCL_DEBUG=INFO says more", call,
                                                gpu_.index(), ncclGetErrorString(result), ncclGetLastError(nullptr)));
  }

  ncclResult_t state() {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(comm_.get(), &state);
    return result == ncclSuccess ? state : result;
  }

  // Throws if waiting any longer is of no use.
  void require_hope(Clock::time_point deadline) {
    if (const auto fault = control_.fault()) {
      second_hand_ = true;
      throw control_.give_up(*fault, -1);
    }
    if (Clock::now() > deadline) throw control_.time_out();
  }

  void finish_call(ncclResult_t result, const char* call) {
    const auto start = Clock::now();
    while (result == ncclInProgress) {
      require_hope(start + control_.timeout());
      // Most calls take microseconds; the first of each kind connects the ranks.
      Clock::now() - start < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(200us);
      result = state();
    }
    check_call(result, call);
  }

  void abort_on_error(FunctionRef<void()> body) {
    try {
      body();
    } catch (const Error& error) {
      const GroupFailure failure = control_.give_up(error.what(), control_.rank());
      if (!in_flight_.empty()) {  // before the abort lets a waiting host go
        gpu_.defer(std::make_exception_ptr(
            GroupFailure(fmt::format("a collective on cuda:{} was aborted, so what was computed since is wrong: {}",
                                     gpu_.index(), failure.what()))));
      }
      comm_.reset();
      keep_current(gpu_.index());
      aborted_.record(stream_);  // the aborted kernels' buffers are about to be freed
      aborted_.block(gpu_.stream());
      throw;
    }
  }

  bool watching() const { return comm_ && !(stopping_ && in_flight_.empty()); }

  // Forgets the transfers that have ended.
  void follow() try {
    make_current(gpu_.index());
    std::unique_lock lock(mutex_);
    while (watching()) {
      changed_.wait_for(lock, stopping_ ? 1ms : 20ms);
      while (comm_ && !in_flight_.empty()) {
        const CudaEvent& first = *in_flight_.front();
        lock.unlock();
        const bool ended = first.reached();
        lock.lock();
        if (!ended || !comm_ || state() != ncclSuccess) break;  // a kernel also ends when its connection has failed
        in_flight_.pop_front();
        deadline_ = after(control_.timeout());
      }
    }
    changed_.notify_all();
  } catch (const Error& error) {
    control_.give_up(error.what(), control_.rank());
  }

  void check_transfers(std::unique_lock<std::mutex>& lock) {
    // A transfer that has ended is not lost with the group, so the follower gets a moment to find that out.
    if (control_.fault()) changed_.wait_for(lock, 200ms, [&] { return in_flight_.empty(); });
    if (!comm_ || in_flight_.empty()) return;
    abort_on_error([&] {
      check_call(state(), "a transfer");
      require_hope(deadline_);
    });
  }

  // Finalizing sends what the last transfers left in NCCL's buffers. It may also wait for the other ranks, which learn
  // that this one has left only afterwards; so it gets a moment, and no more. Destroying does wait for them, with no
  // limit, so a rank that expects another call from this one must be told first.
  void close() {
    if (control_.fault()) return;
    make_current(gpu_.index());
    const auto deadline = Clock::now() + 2s;
    ncclResult_t result = ncclCommFinalize(comm_.get());
    for (; result == ncclInProgress && Clock::now() < deadline; result = state()) std::this_thread::sleep_for(200us);
    control_.leave();
    if (result == ncclSuccess) check_call(ncclCommDestroy(comm_.release()), "ncclCommDestroy");
  }

  void watch() {
    std::unique_lock lock(mutex_);
    try {
      while (watching()) {
        changed_.wait_for(lock, 20ms);
        check_transfers(lock);
      }
      if (comm_) close();
    } catch (const Error& error) {
      control_.give_up(error.what(), control_.rank());  // the rank's next call throws it
    }
    comm_.reset();
  }

  Control& control_;
  Gpu& gpu_;
  bool one_process_;
  CudaStream stream_;
  CudaEvent ready_;
  std::deque<std::shared_ptr<CudaEvent>> events_;  // that mark the end of a transfer, oldest first

  std::mutex mutex_;  // for all below: NCCL lets only one thread use a communicator, or abort it
  std::condition_variable changed_;
  CudaEvent aborted_;
  Owned<ncclComm_t, ncclCommAbort> comm_;
  std::deque<std::shared_ptr<CudaEvent>> in_flight_;
  Clock::time_point deadline_;  // for the first of them
  bool second_hand_ = false;    // the failure was not found here
  bool stopping_ = false;
  std::thread follower_;
  std::thread watchdog_;
};

// Null if any rank has turned NCCL off, or if two share a GPU, which NCCL refuses.
std::unique_ptr<Communicator> make_nccl(Control& control, Device device) {
  if (std::ranges::count(control.exchange(nccl_allowed() ? "on" : "off"), "off") != 0) return nullptr;
  std::array<char, 32> bus{};
  const int index = use_gpu(device).index();
  check(cudaDeviceGetPCIBusId(bus.data(), static_cast<int>(bus.size()), index), "cudaDeviceGetPCIBusId", index);
  const char* chosen = std::getenv("NCCL_HOSTID");  // which NCCL takes for the host's name
  const std::string host = chosen ? chosen : host_name();
  const auto distinct = [&](const auto& within_host) {
    const std::vector<std::string> all = control.exchange(fmt::format("{}/{}", host, within_host));
    return std::set(all.begin(), all.end()).size();
  };
  if (std::cmp_less(distinct(bus.data()), control.size())) return nullptr;
  return std::make_unique<Nccl>(control, device, distinct(getpid()) == 1);
}

[[gnu::constructor]] void offer_nccl() { gpu_communicator_maker() = make_nccl; }

}  // namespace
}  // namespace shoal::detail
