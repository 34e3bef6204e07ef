// The back end of one GPU. All host threads share its one compute stream, so its work is done in the order issued.
#pragma once

#include <cstdint>
#include <exception>
#include <mutex>
#include <set>

#include "engine/backend.h"
#include "engine/cuda/runtime.h"
#include "engine/cuda/staging.h"

namespace shoal::detail {

// Where a kernel reports an index out of range, in host memory that the device can write. An assertion on the device
// would end the process's use of CUDA.
struct BadIndex {
  enum State : int { none, claimed, written };
  int state;
  std::int64_t index;
  std::int64_t limit;
  const char* message;  // formats the two
};

class Gpu final : public Backend {
 public:
  explicit Gpu(int index);

  int index() const { return index_; }
  bool has_bfloat16() const { return has_bfloat16_; }
  const CudaStream& stream() const { return compute_; }
  BadIndex* bad_index() const { return bad_index_; }
  // Sets what the next host wait for this device's work throws; null withdraws it.
  void defer(std::exception_ptr error);
  // Notes that results of `source` reach this GPU by another way than transfer(), so that its errors follow them.
  void receives_from(Gpu& source);

  bool on_host() const override { return false; }
  void* allocate(std::size_t bytes) override;
  void release(void* block) override;
  void synchronize() override;
  void upload(const Tensor& to, const void* from) override;
  void download(void* to, const Tensor& from) override;
  std::function<std::optional<std::string>()> download_later(const Tensor& from) override;
  void transfer(const Tensor& to, const Tensor& from) override;
  std::function<Clock::time_point()> timestamp() override;
  // In kernels.cu.
  void copy(const Tensor& to, const Tensor& from) override;
  void fill(const Tensor& to, Scalar value) override;
  void add(const Tensor& to, const Tensor& a, const Tensor& b) override;
  // In ops/cuda/.
  const Kernels* kernels() const override;

 private:
  // One moment on both the device's clock and the host's.
  struct Epoch {
    CudaEvent event;
    Clock::time_point time{};
  };

  void unpack(DeviceRing::Slot& slot, std::byte* to, std::size_t bytes);
  void copy_from_peer(const CudaStream& stream, void* to, DeviceRing::Slot& slot, int peer, std::size_t bytes);
  void copy_directly(const Tensor& to, const Tensor& from, Gpu& source);
  void connect(int peer);
  void throw_deferred();

  int index_;
  bool has_bfloat16_ = false;
  CudaStream compute_;
  CudaStream copies_;  // fills the inbox
  CudaStream idle_;    // reaches an event at once
  PinnedPool pinned_;

  std::mutex errors_mutex_;  // for these two. Never held across a CUDA call, so a watchdog can always report.
  BadIndex* bad_index_ = nullptr;
  std::exception_ptr deferred_;

  std::mutex mutex_;  // for all below, and never held while the host waits for the device's work
  DeviceRing inbox_;
  DeviceRing outbox_;
  CudaEvent direct_;  // joins the two compute streams around a direct copy
  std::set<int> peers_;
  std::set<Gpu*> upstream_{this};  // GPUs whose results, and so whose errors, have reached this one
  std::shared_ptr<Epoch> epoch_;
};

// The back end of a cuda device.
inline Gpu& gpu_of(Device device) { return static_cast<Gpu&>(backend(device)); }
// The same, and it becomes this thread's current GPU.
Gpu& use_gpu(Device device);

}  // namespace shoal::detail
