// The indices of 32 bits that a GPU's element-wise kernels use, at sizes that no test could allocate.
#include "engine/cuda/map_plan.h"

#include <random>

#include "engine/tensor_impl.h"
#include "tests/check.h"

using namespace shoal;
using namespace shoal::detail;

namespace {

// A copy of floats between two views that start at address 2^60. Nothing is read.
StridedLoops copy_between(const Shape& shape, const Shape& to_strides, const Shape& from_strides) {
  const Tensor one = zeros({1}, {.device = "cpu"});
  const Tensor to = view(one, shape, to_strides), from = view(one, shape, from_strides);
  StridedLoops loops({&to, &from});
  loops.first[0] = loops.first[1] = reinterpret_cast<std::byte*>(std::uintptr_t{1} << 60);  // NOLINT(*-no-int-to-ptr)
  return loops;
}

// In elements, from that address.
std::int64_t offset_of(const void* address, std::int64_t further = 0) {
  return (reinterpret_cast<std::intptr_t>(address) - (std::int64_t{1} << 60)) / 4 + further;
}

}  // namespace

TEST_CASE("a Divisor gives the quotient, on both sides of its multiples and up to the largest int") {
  std::mt19937 random(1);
  std::vector<int> divisors{3, 7, 641, 50'257, INT32_MAX - 1, INT32_MAX};
  for (int bit = 0; bit < 31; ++bit) {
    const int power = 1 << bit;
    divisors.insert(divisors.end(), {power, power + 1, power + static_cast<int>(random() % power)});
  }
  for (const int by : divisors) {
    const int last = INT32_MAX / by * by;
    for (const int number : {0, 1, by - 1, by, last - 1, last, INT32_MAX, static_cast<int>(random() / 2)})
      CHECK(number / Divisor(by) == number / by);
  }
}

TEST_CASE("a map of more than 2^31 elements, or with offsets beyond that, is cut into parts that tile it") {
  constexpr std::int64_t big = std::int64_t{1} << 31;
  struct Case {
    std::int64_t rows, columns, row_stride, column_stride;
    bool packed;
  };
  for (const Case& each :
       {Case{1, 3 * big + 5, 0, 1, true}, Case{100'003, 50'304, 0, 1, true}, Case{5, 12, big + 4, 1, true},
        Case{70'001, 50'257, 1, 70'001, false}, Case{3, 9, -big, -1, false}}) {
    INFO(each.rows, " x ", each.columns);
    std::int64_t parts = 0, elements = 0;
    std::vector<std::int64_t> corners;  // in the target, of each part
    const auto check_part = [&](const StridedLoops& part) {
      ++parts;
      elements += part.numel;
      const MapPlan plan(part, 4);
      CHECK(plan.packed == each.packed);
      for (const int item : {0, plan.items / 3, plan.items - 1}) {
        int at[2];
        const int left = plan.columns - plan.locate(item, at) * plan.pitch;
        for (int j = 0; j < 4 && j * plan.gap < left; ++j) {
          const std::int64_t to = offset_of(plan.first[0], at[0] + j * plan.steps[0]);
          const std::int64_t row = to / each.columns, column = to % each.columns;
          CHECK(row < each.rows);
          CHECK(offset_of(plan.first[1], at[1] + j * plan.steps[1]) ==
                row * each.row_stride + column * each.column_stride);
        }
      }
      CHECK(std::ranges::count(corners, offset_of(part.first[0])) == 0);
      corners.push_back(offset_of(part.first[0]));
    };
    for_each_part(copy_between({each.rows, each.columns}, {each.columns, 1}, {each.row_stride, each.column_stride}),
                  check_part);
    CHECK(parts > 1);
    CHECK(elements == each.rows * each.columns);
  }
}

TEST_CASE("dense tensors and common broadcasts go in packs, and transposes in tiles") {
  const Shape shape{6, 40, 64}, dense{2560, 64, 1};
  for (const Shape& strides :
       {dense, Shape{0, 0, 1}, Shape{0, 64, 1}, Shape{40, 1, 0}, Shape{0, 0, 0}, Shape{7680, 192, 1}}) {
    StridedLoops loops = copy_between(shape, dense, strides);
    CHECK(MapPlan(loops, 4).packed);
    CHECK(MapPlan(loops, 4).items == 6 * 40 * 16);
    CHECK(!arrange_for_tiles(loops));
  }
  CHECK(!MapPlan(copy_between(shape, dense, {2600, 65, 1}), 4).packed);
  StridedLoops transposed = copy_between(shape, dense, {2560, 1, 40});
  REQUIRE(arrange_for_tiles(transposed));
  CHECK(TilePlan(transposed).items == 6);
}
