// The most that this processor can do, with no code of shoal's. Usage: peak arithmetic|memory THREADS SECONDS
// A step is 10^8 float32 operations on registers, or one read of as many bytes as the regression's table has.
#include <cstring>
#include <vector>

#include "bench/timing.h"

namespace {

constexpr std::int64_t operations = 100'000'000, table_bytes = std::int64_t{65'000} * 26 * 4;
constexpr int chains = 12;  // independent, to keep the units busy

template <class Floats>
[[gnu::always_inline]] inline float total(const std::array<Floats, chains>& sums) {
  float result = 0;
  for (const Floats& sum : sums) {
    for (std::size_t lane = 0; lane < sizeof(Floats) / 4; ++lane) result += sum[lane];
  }
  return result;
}

// Sums `count` floats from `first`, or without them does `count` operations.
template <class Floats>
[[gnu::always_inline]] inline float work(const float* first, std::int64_t count) {
  constexpr std::int64_t lanes = sizeof(Floats) / 4;
  std::array<Floats, chains> sums{};
  const volatile float unknown = 0.5;
  const Floats half = Floats{} + unknown;
  for (Floats& sum : sums) sum += unknown;
  for (std::int64_t done = 0; first == nullptr && done < count; done += 2 * lanes * chains) {
#pragma GCC unroll 12
    for (int i = 0; i < chains; ++i) sums[i] = sums[i] * half + half;
  }
  for (std::int64_t done = 0; first != nullptr && done + lanes * chains <= count; done += lanes * chains) {
#pragma GCC unroll 12
    for (int i = 0; i < chains; ++i) {
      Floats values;
      std::memcpy(&values, first + done + i * lanes, sizeof values);
      sums[i] += values;
    }
  }
  return total(sums);
}

using Floats4 = float __attribute__((vector_size(16)));
#ifdef __x86_64__
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));
[[gnu::target("avx2,fma")]] float with_avx2(const float* first, std::int64_t count) {
  return work<Floats8>(first, count);
}
[[gnu::target("avx512f")]] float with_avx512(const float* first, std::int64_t count) {
  return work<Floats16>(first, count);
}
#endif

float with_widest_vectors(const float* first, std::int64_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return with_avx512(first, count);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2(first, count);
#endif
  return work<Floats4>(first, count);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const bool memory = argv[1] == std::string("memory");
  const int threads = std::stoi(argv[2]);
  const std::int64_t share = (memory ? table_bytes / 4 : operations) / threads / 16 * 16;
  struct alignas(64) Line {
    std::array<float, 16> values{1};
  };
  const std::vector<Line> table(table_bytes / sizeof(Line));
  const double microseconds = bench::Timer{.seconds = std::stod(argv[3])}.microseconds([&] {
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads)
#endif
    for (int thread = 0; thread < threads; ++thread) {
      const float* first = memory ? table[thread * share / 16].values.data() : nullptr;
      [[maybe_unused]] const volatile float used = with_widest_vectors(first, share);
    }
  });
  std::printf("{\"us\": %.2f, \"amount\": %ld}\n", microseconds, memory ? table_bytes : operations);
}
