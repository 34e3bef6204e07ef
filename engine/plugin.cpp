// Finds and opens the CUDA plug-in. Loading cuBLAS is slow, so that waits until a GPU is asked for and a driver exists.
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <variant>

#include "engine/backend.h"
#include "engine/require.h"

namespace shoal::detail {
namespace {

// Beside the core library, and absolute: a search by name fails under AddressSanitizer.
std::filesystem::path default_path() {
  Dl_info core{};
  dladdr(reinterpret_cast<void*>(&cuda_plugin), &core);
  return std::filesystem::absolute(core.dli_fname).parent_path() / "libshoal_cuda.so";
}

// The plug-in, or the reason that there is none.
std::variant<Plugin*, std::string> open_plugin() {
  const char* chosen = std::getenv("SHOAL_CUDA_PLUGIN");
  const std::filesystem::path path = chosen ? chosen : default_path();
  if (!chosen && !std::filesystem::exists(path)) {
    return fmt::format("this shoal was built without CUDA (there is no {})", path.string());
  }
  if (!chosen && !dlopen("libcuda.so.1", RTLD_LAZY)) return "no NVIDIA driver is installed (there is no libcuda.so.1)";
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* entry = library ? dlsym(library, "shoal_cuda_plugin") : nullptr;
  if (!entry) return fmt::format("the CUDA plug-in does not load ({})", dlerror());
  if (Plugin* plugin = reinterpret_cast<Plugin* (*)(const char*)>(entry)(SHOAL_VERSION)) return plugin;
  return fmt::format("{} belongs to another version of shoal than {}", path.string(), SHOAL_VERSION);
}

}  // namespace

Plugin& cuda_plugin() {
  static const auto& opened = *new auto(open_plugin());  // outlives main
  if (const auto* reason = std::get_if<std::string>(&opened)) throw Error(*reason);
  return *std::get<Plugin*>(opened);
}

}  // namespace shoal::detail
