#include "parallel/bucketed/gpu_collectives.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "engine/backend.h"

namespace shoal::detail {

GpuCollectivesMaker& gpu_collectives_maker() {
  static GpuCollectivesMaker maker = nullptr;
  return maker;
}

GpuCollectives* gpu_collectives(const std::vector<Device>& devices) {
  const auto unfit = [&](Device device) {
    return backend(device).on_host() || std::ranges::count(devices, device) > 1;
  };
  if (devices.size() < 2 || std::ranges::any_of(devices, unfit) || gpu_collectives_maker() == nullptr) return nullptr;

  // Never destroyed, since CUDA may be gone by the time static destructors run.
  static auto* const made = new std::vector<std::pair<std::vector<Device>, std::unique_ptr<GpuCollectives>>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (const auto& [gpus, collectives] : *made) {
    if (gpus == devices) return collectives.get();
  }
  return made->emplace_back(devices, gpu_collectives_maker()(devices)).second.get();
}

}  // namespace shoal::detail
