// What a kind of device must provide to the engine, and how the CUDA plug-in offers its devices.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "engine/tensor.h"

namespace shoal::detail {

class Kernels;

// One device. Any thread may call it. Calls may return before the work is done, but take effect in the order made, so
// a block may be handed out again as soon as its last use has been issued.
class Backend {
 public:
  using Clock = std::chrono::steady_clock;
  virtual ~Backend() = default;

  // Whether the host may read and write this device's memory directly.
  virtual bool on_host() const = 0;
  // Null when the device is full. Only the caching allocator calls these two.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* block) = 0;
  virtual void synchronize() = 0;

  // Between a dense tensor on this device and as many bytes on the host, which are the caller's again on return.
  virtual void upload(const Tensor& to, const void* from) = 0;
  virtual void download(void* to, const Tensor& from) = 0;
  // Starts a download of a dense tensor. The result never waits, and gives the bytes once they have arrived. A device
  // that runs ahead of the host overrides this, which downloads at once.
  virtual std::function<std::optional<std::string>()> download_later(const Tensor& from);
  // Between dense tensors with the same layout and dtype, on two devices of this kind. `to` is on this one.
  virtual void transfer(const Tensor& to, const Tensor& from) = 0;

  // On tensors of this device with one shape and any strides. copy casts; add takes one floating dtype.
  virtual void copy(const Tensor& to, const Tensor& from) = 0;
  virtual void fill(const Tensor& to, Scalar value) = 0;
  virtual void add(const Tensor& to, const Tensor& a, const Tensor& b) = 0;

  // The other kernels. Null for the CPU's, which ops/ holds itself.
  virtual const Kernels* kernels() const = 0;

  // Marks this point in the device's work. The result tells when the device reached it, and may wait for that.
  virtual std::function<Clock::time_point()> timestamp() = 0;
};

// An Error that says why, if there is no such device.
Backend& backend(Device device);
Backend& cpu_backend();

// The plug-in exports `extern "C" Plugin* shoal_cuda_plugin(const char* version)`, which is given the core's version
// and returns null if that is not its own.
class Plugin {
 public:
  virtual ~Plugin() = default;
  // An Error that says why, if CUDA cannot start.
  virtual int device_count() = 0;
  // Lives for ever.
  virtual Backend& backend(int index) = 0;
};

// Opens the plug-in on the first call. An Error that says why, if it cannot.
Plugin& cuda_plugin();

}  // namespace shoal::detail
