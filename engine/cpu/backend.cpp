// The back end of every cpu:N. They differ only in their accounts, which the allocators keep.
#include "engine/backend.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "engine/cpu/lanes.h"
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

// A float32 copy that turns matrices round, as between NHWC and NCHW, goes eight by eight. False if it is not one.
bool copy_transposed(const StridedLoops& loops) {
  const auto &to = loops.strides[0], &from = loops.strides[1];
  if (loops.rank < 2 || loops.rank > 3 || to[0] != 4 || from[0] == 0 || from[1] != 4) return false;
  const std::int64_t columns = loops.sizes[0], rows = loops.sizes[1];
  if (std::min(rows, columns) < cpu::lane_count) return false;
  const std::int64_t bands = std::max<std::int64_t>(rows / 32, 1);  // the last takes the rest
  parallel_for(
      loops.numel / (rows * columns) * bands, rows / bands * columns, [&](std::int64_t begin, std::int64_t end) {
        vectorized([&, to_stride = to[1] / 4, from_stride = from[0] / 4] {
          for (std::int64_t i = begin; i < end; ++i) {
            const std::int64_t matrix = i / bands, top = i % bands * 32,
                               height = i % bands + 1 == bands ? rows - top : 32;
            auto* target =
                reinterpret_cast<float*>(loops.first[0] + (matrix == 0 ? 0 : matrix * to[2])) + top * to_stride;
            const auto* source =
                reinterpret_cast<const float*>(loops.first[1] + (matrix == 0 ? 0 : matrix * from[2])) + top;
            cpu::for_vectors(columns, [&](std::int64_t column) {
              cpu::for_vectors(height, [&](std::int64_t row) {
                cpu::transpose_eight(target + row * to_stride + column, to_stride, source + column * from_stride + row,
                                     from_stride);
              });
            });
          }
        });
      });
  return true;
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
    if (to.dtype() == from.dtype()) {
      const StridedLoops loops({&to, &from});
      if (to.dtype() == DType::float32 && copy_transposed(loops)) return;
      // On AMD's processors, memmove is three times slower between rows that are not aligned alike.
      if (to.dtype() == DType::float32 && loops.rank > 1 && (loops.first[0] - loops.first[1]) % 32 != 0)
        return map_on_cpu<float, float>([](float x) { return x; }, to, from);
      return for_each_run(loops, 1, [&](std::byte* const* at, std::int64_t count) {
        std::memmove(at[0], at[1], static_cast<std::size_t>(count * loops.widths[0]));
      });
    }
    dispatch(to.dtype(), [&]<class To>(To) {
      dispatch(from.dtype(), [&]<class From>(From) {
        map_on_cpu<To, From>([](From value) { return convert<To>(value); }, to, from);
      });
    });
  }

  void fill(const Tensor& to, Scalar value) override {
    dispatch(to.dtype(), [&]<class T>(T) { map_on_cpu<T>([value = value.as<T>()] { return value; }, to); });
  }

  void add(const Tensor& to, const Tensor& a, const Tensor& b) override {
    dispatch_any_floating(to.dtype(),
                          [&]<class T>(T) { map_on_cpu<T, T, T>([](T x, T y) { return T(x + y); }, to, a, b); });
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
