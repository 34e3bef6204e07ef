#include "engine/cuda/map_plan.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace shoal::detail {
namespace {

// Of elements, and of offsets. It leaves room to step past the last item by a whole grid.
constexpr std::int64_t part_limit = INT32_MAX - (1 << 24);

// Whether every row of the operand starts where a pack of `length` may.
bool lies_in_packs(const StridedLoops& loops, int k, int length) {
  const auto bytes = static_cast<std::size_t>(length * loops.widths[k]);
  const auto suits = [&](std::uintptr_t distance) { return suits_packs(distance, bytes); };
  return loops.strides[k][0] == loops.widths[k] && suits(reinterpret_cast<std::uintptr_t>(loops.first[k])) &&
         std::all_of(loops.strides[k] + 1, loops.strides[k] + loops.rank, suits);
}

// The most elements that one loop moves an operand by, or its count if that is more.
std::int64_t reach_of(const StridedLoops& loops, int loop) {
  std::int64_t stride = 1;
  for (int k = 0; k < loops.operands; ++k)
    stride = std::max(stride, std::abs(loops.strides[k][loop]) / loops.widths[k]);
  return stride * (loops.sizes[loop] - 1);
}

}  // namespace

ItemLoops::ItemLoops(const StridedLoops& loops) : items(static_cast<int>(loops.numel)), rank(loops.rank) {
  std::copy_n(loops.first, loops.operands, first);
  for (int loop = 0; loop < rank; ++loop) {
    sizes[loop] = Divisor(loops.sizes[loop]);
    for (int k = 0; k < loops.operands; ++k)
      strides[k][loop] = static_cast<int>(loops.strides[k][loop] / loops.widths[k]);
  }
}

void ItemLoops::group(int loop, int length, int pitch) {
  const int before = sizes[loop], after = (before + length - 1) / length;
  items = items / before * after;
  sizes[loop] = Divisor(after);
  for (auto& operand : strides) operand[loop] *= after == 1 ? 0 : pitch;
}

MapPlan::MapPlan(const StridedLoops& loops, int length) : ItemLoops(loops), columns(sizes[0]) {
  for (int k = 0; k < loops.operands; ++k)
    packed = packed && (lies_in_packs(loops, k, length) || (k > 0 && strides[k][0] == 0));
  pitch = packed ? length : 1;
  gap = packed ? 1 : (columns + length - 1) / length;
  for (int k = 0; k < loops.operands; ++k) steps[k] = gap * strides[k][0];
  group(0, length, pitch);
}

TilePlan::TilePlan(const StridedLoops& loops)
    : ItemLoops(loops), columns(sizes[0]), rows(sizes[1]), row_step(strides[0][1]), column_step(strides[1][0]) {
  group(0, side, side);
  group(1, side, side);
}

bool arrange_for_tiles(StridedLoops& loops) {
  constexpr std::int64_t least = TilePlan::side / 4;  // in a thinner tile most threads would idle
  if (loops.strides[0][0] != loops.widths[0] || loops.strides[1][0] <= loops.widths[1]) return false;
  for (int loop = 1; loop < loops.rank; ++loop) {
    if (loops.strides[1][loop] != loops.widths[1] || std::min(loops.sizes[0], loops.sizes[loop]) < least) continue;
    std::swap(loops.sizes[1], loops.sizes[loop]);
    for (int k = 0; k < loops.operands; ++k) std::swap(loops.strides[k][1], loops.strides[k][loop]);
    return true;
  }
  return false;
}

void for_each_part(const StridedLoops& loops, FunctionRef<void(const StridedLoops&)> launch) {
  if (loops.numel == 0) return;
  int longest = 0;
  std::int64_t reach = 0;
  for (int loop = 0; loop < loops.rank; ++loop) {
    reach += reach_of(loops, loop);
    if (reach_of(loops, loop) > reach_of(loops, longest)) longest = loop;
  }
  if (loops.numel <= part_limit && reach <= part_limit) return launch(loops);

  const std::int64_t size = loops.sizes[longest];
  const std::int64_t half = size / 2 - (size < 256 ? 0 : size / 2 % 128);  // so that the second half has packs too
  for (const auto& [start, count] : {std::pair<std::int64_t, std::int64_t>(0, half), {half, size - half}}) {
    StridedLoops part = loops;
    part.sizes[longest] = count;
    part.numel = loops.numel / size * count;
    for (int k = 0; k < loops.operands; ++k) part.first[k] += start * loops.strides[k][longest];
    for_each_part(part, launch);
  }
}

}  // namespace shoal::detail
