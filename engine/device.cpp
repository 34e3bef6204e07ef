// Device names, and the table from a device to its allocator and back end.
#include "engine/device.h"

#include <atomic>
#include <charconv>
#include <ostream>
#include <string_view>

#include "engine/allocator.h"
#include "engine/meta/meta.h"
#include "engine/require.h"
#include "engine/runtime/lifetime.h"

namespace shoal {
namespace {

constexpr int max_devices = 1024;  // of each kind

std::array<std::array<std::atomic<detail::Allocator*>, max_devices>, 3> allocators;  // CPU, meta and GPU devices
std::mutex opening;

std::vector<Device> numbered(const char* kind, int count) {
  std::vector<Device> devices;
  devices.reserve(static_cast<std::size_t>(count));
  for (int index = 0; index < count; ++index) devices.emplace_back(fmt::format("{}:{}", kind, index));
  return devices;
}

detail::Backend& open_backend(Device device) {
  if (device.is_cpu()) return detail::cpu_backend();
  if (device.is_meta()) return detail::meta::backend();
  try {
    const int count = detail::cuda_plugin().device_count();
    detail::require(device.index() < count, "this machine has {} GPU{}", count, count == 1 ? "" : "s");
    return detail::cuda_plugin().backend(device.index());
  } catch (const Error& error) {
    detail::fail("{} is not available: {}. cuda_devices() lists the GPUs, and cpu:0, cpu:1, ... work anywhere.", device,
                 error.what());
  }
}

}  // namespace

Device::Device(const char* name) {
  const std::string_view text = name ? name : "";
  const std::string_view kind = text.substr(0, text.find(':'));
  kind_ = kind == "cpu" ? Kind::cpu : kind == "cuda" ? Kind::cuda : Kind::meta;
  bool valid = !is_meta() || kind == "meta";
  if (valid && kind != text) {
    const char* last = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + kind.size() + 1, last, index_);
    valid = parsed.ec == std::errc{} && parsed.ptr == last && index_ >= 0 && index_ < max_devices;
  }
  detail::require(
      valid,
      R"(Device: "{}" is not a device. Write "cpu", "cpu:N", "cuda", "cuda:N", "meta" or "meta:N", with N below {}.)",
      text, max_devices);
}

Device::Device(const std::string& name) : Device(name.c_str()) {}

std::string Device::str() const { return fmt::format("{}:{}", is_cpu() ? "cpu" : is_cuda() ? "cuda" : "meta", index_); }
std::string detail::text(const Device& device) { return device.str(); }
std::ostream& operator<<(std::ostream& stream, const Device& device) { return stream << device.str(); }

std::vector<Device> cpu_devices(int count) {
  detail::require(count >= 0 && count <= max_devices, "cpu_devices: the count is {}, but must be from 0 to {}.", count,
                  max_devices);
  return numbered("cpu", count);
}

std::vector<Device> meta_devices(int count) {
  detail::require(count >= 0 && count <= max_devices, "meta_devices: the count is {}, but must be from 0 to {}.", count,
                  max_devices);
  return numbered("meta", count);
}

std::vector<Device> cuda_devices() {
  try {
    return numbered("cuda", detail::cuda_plugin().device_count());
  } catch (const Error&) {
    return {};  // using cuda:0 gives the reason
  }
}

namespace {

[[gnu::noinline]] detail::Allocator& open_allocator(std::atomic<detail::Allocator*>& entry, Device device) {
  const std::lock_guard lock(opening);
  if (!entry) entry = new detail::Allocator(device, open_backend(device));
  return *entry;
}

}  // namespace

detail::Allocator& detail::allocator(Device device) {
  const std::size_t kind = device.is_cpu() ? 0 : device.is_meta() ? 1 : 2;
  std::atomic<Allocator*>& entry = allocators[kind][static_cast<std::size_t>(device.index())];
  if (Allocator* found = entry.load(std::memory_order_acquire)) return *found;
  return open_allocator(entry, device);
}

// Not the GPUs': CUDA does not work in a forked child.
void detail::lock_allocators(bool locked) {
  if (locked) opening.lock();
  for (const std::size_t kind : {0, 1}) {
    for (Allocator* each : allocators[kind]) {
      if (each) locked ? each->mutex().lock() : each->mutex().unlock();
    }
  }
  if (!locked) opening.unlock();
}

detail::Backend& detail::backend(Device device) { return allocator(device).backend(); }

void synchronize(Device device) { detail::backend(device).synchronize(); }
MemoryStats memory_stats(Device device) { return detail::allocator(device).stats(); }
void reset_peak_memory(Device device) { detail::allocator(device).reset_peak(); }
void set_memory_limit(Device device, std::size_t bytes) { detail::allocator(device).set_limit(bytes); }

}  // namespace shoal
