// Element-wise loops on the CPU. Each functor compiles to one loop over adjacent elements; shared code feeds it any
// other strides through small buffers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "engine/cpu/threads.h"
#include "engine/strided.h"

namespace shoal::detail {

// Calls run(pointers, count) on runs of elements that are adjacent in every operand. Operand 0 is only written.
using Run = FunctionRef<void(std::byte* const* pointers, std::int64_t count)>;
void for_each_run(const StridedLoops& loops, std::int64_t cost, Run run);

template <class Out, class... In, class F>
void map_run(F f, std::int64_t count, Out* out, const In*... in) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) out[i] = f(in[i]...);
}

// out = f(in...) for tensors of one shape, whose elements are Out and In.... An input may be `out` itself.
template <class Out, class... In, class F, class... Tensors>
void map_on_cpu(F f, const Tensor& out, const Tensors&... in) {
  constexpr std::int64_t cost = std::max<std::size_t>(sizeof...(In), 1);
  for_each_run(StridedLoops({&out, &in...}), cost, [&](std::byte* const* pointers, std::int64_t count) {
    [&]<std::size_t... k>(std::index_sequence<k...>) {
      vectorized([&] {
        map_run(f, count, reinterpret_cast<Out*>(pointers[0]), reinterpret_cast<const In*>(pointers[k + 1])...);
      });
    }
    (std::index_sequence_for<In...>{});
  });
}

}  // namespace shoal::detail
