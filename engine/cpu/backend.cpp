// The back end of every cpu:N. They differ only in their accounts, which the allocators keep.
#include "engine/backend.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "engine/cpu/map.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

void copy_bytes(void* to, const void* from, std::size_t bytes) {
  parallel_for(static_cast<std::int64_t>((bytes + 63) / 64), 4, [&](std::int64_t begin, std::int64_t end) {
    const auto first = static_cast<std::size_t>(begin) * 64;
    std::memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first,
                std::min(static_cast<std::size_t>(end) * 64, bytes) - first);
  });
}

class CpuBackend final : public Backend {
 public:
  bool on_host() const override { return true; }

  void* allocate(std::size_t bytes) override {
    constexpr std::size_t huge_page = 2 << 20;
    void* block = nullptr;
    if (bytes > std::size_t{1} << 39) return nullptr;  // no machine has it, and sanitizers abort when asked
    if (posix_memalign(&block, bytes >= huge_page ? huge_page : 64, bytes) != 0) return nullptr;
    if (bytes >= huge_page) madvise(block, bytes, MADV_HUGEPAGE);
    return block;
  }
  void release(void* block) override { std::free(block); }
  void synchronize() override {}

  void upload(const Tensor& to, const void* from) override { copy_bytes(data(to), from, byte_size(to)); }
  void download(void* to, const Tensor& from) override { copy_bytes(to, data(from), byte_size(from)); }
  void transfer(const Tensor& to, const Tensor& from) override { upload(to, data(from)); }

  void copy(const Tensor& to, const Tensor& from) override {
    dispatch(to.dtype(), [&]<class To>(To) {
      dispatch(from.dtype(), [&]<class From>(From) {
        map_on_cpu<To, From>([](From value) { return convert<To>(value); }, 1, to, from);
      });
    });
  }

  void fill(const Tensor& to, Scalar value) override {
    dispatch(to.dtype(), [&]<class T>(T) { map_on_cpu<T>([value = value.as<T>()] { return value; }, 1, to); });
  }

  void add(const Tensor& to, const Tensor& a, const Tensor& b) override {
    dispatch_floating(to.dtype(),
                      [&]<class T>(T) { map_on_cpu<T, T, T>([](T x, T y) { return x + y; }, 1, to, a, b); });
  }

  const Kernels* kernels() const override { return nullptr; }

  std::function<Clock::time_point()> timestamp() override {
    return [now = Clock::now()] { return now; };
  }
};

}  // namespace

Backend& cpu_backend() {
  static auto* const instance = new CpuBackend;  // tensors are still freed after static destructors have run
  return *instance;
}

}  // namespace shoal::detail
