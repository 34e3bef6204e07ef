// The plug-in's entry: counting and opening GPUs, and passing the recorder's spans on to NVIDIA's profilers.
#include <cstdlib>
#include <string_view>

#include "engine/cuda/gpu.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace shoal::detail {
namespace {

#ifdef NVTX_VERSION
class NvtxRanges final : public Listener {
 public:
  void begin(const Event& event) override {
    std::string name(event.name);
    if (event.activity == Activity::gradient) name += " backward";
    if (event.index >= 0) name += fmt::format(" {}", event.index);
    nvtxRangePushA(name.c_str());
  }
  void end() override { nvtxRangePop(); }
};

// A profiler announces itself with this variable. Without one, the recorder stays off.
[[gnu::constructor]] void serve_profiler() {
  if (std::getenv("NVTX_INJECTION64_PATH") != nullptr) add_listener(std::make_shared<NvtxRanges>());
}
#endif

class CudaPlugin final : public Plugin {
 public:
  int device_count() override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess) return count;
    cudaGetLastError();
    if (status == cudaErrorInsufficientDriver) {
      int driver = 0;
      require(cudaDriverGetVersion(&driver) == cudaSuccess && driver != 0, "no NVIDIA driver is installed");
      fail("the NVIDIA driver supports CUDA {}.{}, but shoal was built with CUDA {}; update the driver", driver / 1000,
           driver % 1000 / 10, CUDART_VERSION / 1000);
    }
    fail("cudaGetDeviceCount failed: {} (CUDA error {})", cudaGetErrorString(status), static_cast<int>(status));
  }

  // The core asks once for each. Never destroyed, since CUDA may be gone by the time static destructors run.
  Backend& backend(int index) override { return *new Gpu(index); }
};

}  // namespace
}  // namespace shoal::detail

extern "C" [[gnu::visibility("default")]] shoal::detail::Plugin* shoal_cuda_plugin(const char* version) {
  if (std::string_view(version) != SHOAL_VERSION) return nullptr;
  static auto* const plugin = new shoal::detail::CudaPlugin;
  return plugin;
}
