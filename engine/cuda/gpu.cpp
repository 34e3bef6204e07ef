// A GPU's memory, its copies to and from other devices, and the waits at which its errors surface.
#include "engine/cuda/gpu.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <utility>

#include "engine/require.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

// Below this, the calls that join two streams take longer than the copy that they would hide.
constexpr std::size_t overlap_bytes = std::size_t{128} << 10;

template <class Body>
void for_each_piece(const Tensor& tensor, Body body) {
  const std::size_t total = byte_size(tensor);
  for (std::size_t first = 0; first < total; first += staging_bytes)
    body(first, std::min(staging_bytes, total - first));
}

}  // namespace

Gpu& use_gpu(Device device) {
  Gpu& gpu = gpu_of(device);
  make_current(gpu.index());
  return gpu;
}

Gpu::Gpu(int index)
    : index_(index),
      compute_(index),
      copies_(index),
      idle_(index),
      pinned_(index),
      inbox_(index),
      outbox_(index),
      direct_(index) {
  void* memory = nullptr;  // addressing is unified, so kernels use the same pointer
  check(cudaHostAlloc(&memory, sizeof(BadIndex), cudaHostAllocMapped), "cudaHostAlloc", index_);
  bad_index_ = new (memory) BadIndex{};
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index_), "cudaDeviceGetAttribute", index_);
  has_bfloat16_ = major >= 8;
}

void* Gpu::allocate(std::size_t bytes) {
  make_current(index_);
  void* block = nullptr;
  const std::shared_lock no_launch(memory_calls());
  const cudaError_t status = cudaMalloc(&block, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "cudaMalloc", index_);
  return block;
}

void Gpu::release(void* block) {
  make_current(index_);
  compute_.synchronize();  // the block's last use has been issued, but may not have run
  const std::shared_lock no_launch(memory_calls());
  check(cudaFree(block), "cudaFree", index_);
}

void Gpu::synchronize() {
  keep_current(index_);
  compute_.synchronize();
  throw_deferred();
}

// The copy stream has been told to fill the slot.
void Gpu::unpack(DeviceRing::Slot& slot, std::byte* to, std::size_t bytes) {
  slot.filled.record(copies_);
  slot.filled.block(compute_);
  compute_.copy(to, slot.memory.get(), bytes, cudaMemcpyDeviceToDevice);
  slot.emptied_by(compute_);
}

void Gpu::upload(const Tensor& to, const void* from) {
  keep_current(index_);
  for_each_piece(to, [&](std::size_t first, std::size_t bytes) {
    PinnedPool::Buffer buffer = pinned_.take(bytes);
    std::memcpy(buffer.memory, static_cast<const std::byte*>(from) + first, bytes);
    if (bytes < overlap_bytes) {
      compute_.copy(data(to) + first, buffer.memory, bytes, cudaMemcpyHostToDevice);
      buffer.last_use.record(compute_);
    } else {
      const std::lock_guard lock(mutex_);
      DeviceRing::Slot& slot = inbox_.next();
      slot.await_empty(copies_);
      copies_.copy(slot.memory.get(), buffer.memory, bytes, cudaMemcpyHostToDevice);
      buffer.last_use.record(copies_);
      unpack(slot, data(to) + first, bytes);
    }
    pinned_.give_back(std::move(buffer));
  });
}

void Gpu::download(void* to, const Tensor& from) {
  keep_current(index_);
  for_each_piece(from, [&](std::size_t first, std::size_t bytes) {
    PinnedPool::Buffer buffer = pinned_.take(bytes);
    compute_.copy(buffer.memory, data(from) + first, bytes, cudaMemcpyDeviceToHost);
    buffer.last_use.record(compute_);
    buffer.last_use.synchronize();
    std::memcpy(static_cast<std::byte*>(to) + first, buffer.memory, bytes);
    pinned_.give_back(std::move(buffer));
  });
  throw_deferred();
}

std::function<std::optional<std::string>()> Gpu::download_later(const Tensor& from) {
  const std::size_t bytes = byte_size(from);
  keep_current(index_);
  const auto give_back = [this](PinnedPool::Buffer* buffer) {
    pinned_.give_back(std::move(*std::unique_ptr<PinnedPool::Buffer>(buffer)));
  };
  const std::shared_ptr<PinnedPool::Buffer> buffer(new PinnedPool::Buffer(pinned_.take(bytes)), give_back);
  if (bytes != 0) compute_.copy(buffer->memory, data(from), bytes, cudaMemcpyDeviceToHost);
  buffer->last_use.record(compute_);
  return [this, buffer, bytes]() -> std::optional<std::string> {
    keep_current(index_);
    if (!buffer->last_use.reached()) return {};
    throw_deferred();
    return std::string(static_cast<const char*>(buffer->memory), bytes);
  };
}

// Where two GPUs cannot reach each other, the driver stages their copies through the host.
void Gpu::connect(int peer) {
  if (!peers_.insert(peer).second) return;
  make_current(index_);
  int reachable = 0;
  check(cudaDeviceCanAccessPeer(&reachable, index_, peer), "cudaDeviceCanAccessPeer", index_);
  if (reachable == 0) return;
  const cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
  const bool harmless = status == cudaErrorPeerAccessAlreadyEnabled || status == cudaErrorTooManyPeers;
  if (harmless) cudaGetLastError();
  if (!harmless) check(status, "cudaDeviceEnablePeerAccess", index_);
}

// Empties a slot of the peer's outbox.
void Gpu::copy_from_peer(const CudaStream& stream, void* to, DeviceRing::Slot& slot, int peer, std::size_t bytes) {
  slot.filled.block(stream);
  check(cudaMemcpyPeerAsync(to, index_, slot.memory.get(), peer, bytes, stream.get()), "cudaMemcpyPeerAsync", index_);
  slot.emptied_by(stream);
}

// For more than the outbox holds. The source has to wait then in any case, and staging would only add copies and calls.
void Gpu::copy_directly(const Tensor& to, const Tensor& from, Gpu& source) {
  source.direct_.record(source.compute_);
  source.direct_.block(compute_);
  check(cudaMemcpyPeerAsync(data(to), index_, data(from), source.index_, byte_size(from), compute_.get()),
        "cudaMemcpyPeerAsync", index_);
  direct_.record(compute_);
  direct_.block(source.compute_);
}

void Gpu::transfer(const Tensor& to, const Tensor& from) {
  Gpu& source = gpu_of(from.device());
  receives_from(source);
  const std::scoped_lock lock(mutex_, source.mutex_);
  source.connect(index_);
  connect(source.index_);
  have_current(index_);
  if (byte_size(from) > DeviceRing::bytes) return copy_directly(to, from, source);
  for_each_piece(from, [&](std::size_t first, std::size_t bytes) {
    DeviceRing::Slot& out = source.outbox_.next();
    out.await_empty(source.compute_);
    source.compute_.copy(out.memory.get(), data(from) + first, bytes, cudaMemcpyDeviceToDevice);
    out.filled.record(source.compute_);
    if (bytes < overlap_bytes) return copy_from_peer(compute_, data(to) + first, out, source.index_, bytes);

    DeviceRing::Slot& in = inbox_.next();
    in.await_empty(copies_);
    copy_from_peer(copies_, in.memory.get(), out, source.index_, bytes);
    unpack(in, data(to) + first, bytes);
  });
}

void Gpu::receives_from(Gpu& source) {
  const std::scoped_lock lock(mutex_, source.mutex_);
  upstream_.insert(source.upstream_.begin(), source.upstream_.end());
}

void Gpu::defer(std::exception_ptr error) {
  const std::lock_guard lock(errors_mutex_);
  deferred_ = std::move(error);
}

void Gpu::throw_deferred() {
  const std::set<Gpu*> upstream = (std::lock_guard(mutex_), upstream_);
  std::exception_ptr first;
  for (Gpu* gpu : upstream) {  // all are cleared, since one bad batch often reaches several replicas
    const std::lock_guard lock(gpu->errors_mutex_);
    BadIndex& bad = *gpu->bad_index_;
    if (const std::atomic_ref state(bad.state); state.load() == BadIndex::written) {
      first = std::make_exception_ptr(Error(fmt::format(
          "{} This happened on cuda:{} since the host last waited for it, so what was computed since is wrong.",
          fmt::format(fmt::runtime(bad.message), bad.index, bad.limit), gpu->index_)));
      state.store(BadIndex::none);
    }
    if (gpu->deferred_) first = std::exchange(gpu->deferred_, nullptr);
  }
  if (first) std::rethrow_exception(first);
}

std::function<Backend::Clock::time_point()> Gpu::timestamp() {
  const auto mark = std::make_shared<CudaEvent>(index_, cudaEventDefault);
  const std::lock_guard lock(mutex_);
  // Elapsed times are floats, which hold microseconds for this long.
  if (!epoch_ || Clock::now() - epoch_->time > std::chrono::seconds(10)) {
    epoch_ = std::make_shared<Epoch>(Epoch{CudaEvent(index_, cudaEventDefault)});
    epoch_->event.record(idle_);
    epoch_->event.synchronize();
    epoch_->time = Clock::now();
  }
  mark->record(compute_);
  return [index = index_, mark, epoch = epoch_] {
    make_current(index);
    mark->synchronize();
    const std::chrono::duration<double, std::milli> elapsed(mark->milliseconds_since(epoch->event));
    return epoch->time + std::chrono::duration_cast<Clock::duration>(elapsed);
  };
}

}  // namespace shoal::detail
