// The CPU's table of kernels: the portable ones, but for those that are tuned.
#include "engine/backend.h"
#include "engine/require.h"
#include "ops/portable/portable.h"

namespace shoal::detail {
namespace {

class Reference : public cpu::Portable {
 public:
  void check_indices(In indices, std::int64_t limit, std::int64_t ignored, const char* message) const override {
    for (const std::int64_t index : std::span(data<std::int64_t>(indices), static_cast<std::size_t>(indices.numel()))) {
      if ((index < 0 || index >= limit) && index != ignored)
        throw Error(fmt::format(fmt::runtime(message), index, limit));
    }
  }
};

}  // namespace

const Kernels& reference_kernels() {
  static const Reference instance;
  return instance;
}

const Kernels& cpu_kernels() { return reference_kernels(); }

const Kernels& kernels(Device device) {
  const Kernels* own = backend(device).kernels();
  return own ? *own : cpu_kernels();
}

}  // namespace shoal::detail
