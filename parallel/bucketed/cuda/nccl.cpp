// DataParallel's collectives by NCCL. One thread makes the calls of all GPUs as one group, so none can be missing or
// differ, and unlike a process group's communicator this needs no watchdog.
#include <nccl.h>

#include <cstdint>

#include "engine/cuda/dtypes.h"
#include "engine/cuda/gpu.h"
#include "engine/tensor_impl.h"
#include "parallel/bucketed/gpu_collectives.h"

namespace shoal::detail {
namespace {

void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return;
  fail("DataParallel: {} failed: {} ({}). NCCL_DEBUG=INFO says more, and SHOAL_NCCL=0 copies the buckets without NCCL.",
       call, ncclGetErrorString(result), ncclGetLastError(nullptr));
}

class NcclCollectives final : public GpuCollectives {
 public:
  explicit NcclCollectives(const std::vector<Device>& gpus) {
    std::vector<int> indices;
    for (const Device device : gpus) {
      const int index = indices.emplace_back(device.index());
      ranks_.push_back({&gpu_of(device), CudaStream(index), CudaEvent(index)});
    }
    std::vector<ncclComm_t> comms(gpus.size());
    const std::shared_lock no_launch(memory_calls());
    check_nccl(ncclCommInitAll(comms.data(), static_cast<int>(comms.size()), indices.data()), "ncclCommInitAll");
    for (std::size_t i = 0; i < comms.size(); ++i) ranks_[i].comm.reset(comms[i]);
  }

  // On the compute streams, since nothing can start before the weights are there.
  void broadcast(std::span<const Tensor> buffers) override {
    const std::lock_guard lock(mutex_);
    as_group("ncclBroadcast", buffers, buffers, [](const Rank& rank, const Call& call) {
      return ncclBroadcast(call.from, call.to, call.count, call.type, 0, rank.comm.get(), rank.gpu->stream().get());
    });
    errors_go_out();
  }

  std::function<void()> reduce(std::span<const Tensor> buffers) override {
    const std::lock_guard lock(mutex_);
    have_current(source().index());
    for (Rank& rank : ranks_) rank.order(rank.gpu->stream(), rank.stream);
    as_group("ncclReduce", buffers, buffers, [](const Rank& rank, const Call& call) {
      return ncclReduce(call.from, call.to, call.count, call.type, ncclSum, 0, rank.comm.get(), rank.stream.get());
    });
    errors_come_in();
    return [this, number = ++reduces_] { join(number); };
  }

  void all_gather(std::span<const Tensor> parts, std::span<const Tensor> results) override {
    const std::lock_guard lock(mutex_);
    as_group("ncclAllGather", parts, results, [](const Rank& rank, const Call& call) {
      return ncclAllGather(call.from, call.to, call.count, call.type, rank.comm.get(), rank.gpu->stream().get());
    });
    errors_come_in();
    errors_go_out();
  }

  void all_reduce(std::span<const Tensor> terms, std::span<const Tensor> results) override {
    const std::lock_guard lock(mutex_);
    as_group("ncclAllReduce", terms, results, [](const Rank& rank, const Call& call) {
      return ncclAllReduce(call.from, call.to, call.count, call.type, ncclSum, rank.comm.get(),
                           rank.gpu->stream().get());
    });
    errors_come_in();
    errors_go_out();
  }

 private:
  struct Rank {
    Gpu* gpu;
    CudaStream stream;  // for reducing, beside the backward pass
    CudaEvent event;
    Owned<ncclComm_t, ncclCommAbort> comm{};

    void order(const CudaStream& before, const CudaStream& after) {
      event.record(before);
      event.block(after);
    }
  };

  struct Call {
    const void* from;
    void* to;
    std::size_t count;  // of `from`
    ncclDataType_t type;
  };

  Gpu& source() const { return *ranks_.front().gpu; }

  // A GPU's errors, such as a bad index, follow its results.
  void errors_come_in() const {
    for (const Rank& rank : std::span(ranks_).subspan(1)) source().receives_from(*rank.gpu);
  }
  void errors_go_out() const {
    for (const Rank& rank : std::span(ranks_).subspan(1)) rank.gpu->receives_from(source());
  }

  // The kernels are launched when the group ends. No thread takes or frees memory meanwhile: see memory_calls().
  void as_group(const char* name, std::span<const Tensor> from, std::span<const Tensor> to,
                FunctionRef<ncclResult_t(const Rank&, const Call&)> call) const {
    const auto count = static_cast<std::size_t>(from[0].numel());
    const ncclDataType_t type = nccl_name(from[0].dtype());
    have_current(source().index());
    const std::lock_guard alone(memory_calls());
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    ncclResult_t result = ncclSuccess;
    for (std::size_t i = 0; i < ranks_.size() && result == ncclSuccess; ++i)
      result = call(ranks_[i], {data(from[i]), data(to[i]), count, type});
    const ncclResult_t end = ncclGroupEnd();  // which launches nothing if a call has failed
    check_nccl(result == ncclSuccess ? end : result, name);
  }

  // A stream works in order, so one wait serves all the reduces made so far.
  void join(std::uint64_t number) {
    const std::lock_guard lock(mutex_);
    if (number <= joined_) return;
    have_current(source().index());
    for (Rank& rank : ranks_) rank.order(rank.stream, rank.gpu->stream());
    joined_ = reduces_;
  }

  std::mutex mutex_;  // NCCL lets only one thread use a communicator
  std::vector<Rank> ranks_;
  std::uint64_t reduces_ = 0;
  std::uint64_t joined_ = 0;
};

std::unique_ptr<GpuCollectives> make_collectives(const std::vector<Device>& gpus) {
  return nccl_allowed() ? std::make_unique<NcclCollectives>(gpus) : nullptr;
}

[[gnu::constructor]] void offer_collectives() { gpu_collectives_maker() = make_collectives; }

}  // namespace
}  // namespace shoal::detail
