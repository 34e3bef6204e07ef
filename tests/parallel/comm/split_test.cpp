// Groups made by split: who is in them, that they work side by side, and how their Errors name a rank.
#include "parallel/comm/group.h"
#include "tests/parallel/comm/groups.h"

using namespace shoal;
using namespace std::chrono_literals;
using parallel::ProcessGroup;

namespace {

using Ranks = std::vector<std::int64_t>;

// What the members of `part` call themselves in `whole`.
Ranks members(const ProcessGroup& part, const ProcessGroup& whole) {
  return part.all_gather(tensor({std::int64_t{whole.rank()}})).to_vector<std::int64_t>();
}

Ranks ranks_where(int size, const std::function<bool(int)>& test) {
  Ranks ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (test(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

TEST_CASE("split: the ranks of a color, ordered by key and then by rank, also when split again") {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size(), r = group.rank();
    Ranks expected = ranks_where(n, [&](int other) { return other % 2 == r % 2; });
    const ProcessGroup half = group.split(r % 2 - 5);
    CHECK(members(half, group) == expected);
    CHECK(half.rank() == r / 2);
    CHECK(half.device() == group.device());

    std::ranges::reverse(expected);
    CHECK(members(half.split(0, -r), group) == expected);
    const ProcessGroup quarter = half.split(half.rank() % 2);
    CHECK(members(quarter, group) == ranks_where(n, [&](int other) { return other % 4 == r % 4; }));

    detail::Group& inner = *detail::GroupAccess::group(quarter);
    CHECK(&inner.root() == detail::GroupAccess::group(group).get());
    CHECK(inner.root_rank(inner.rank()) == r);
  });
}

TEST_CASE("split: rows and columns of a grid work side by side, each at its own pace") {
  on_every_group([](ProcessGroup& group) {
    const int r = group.rank();
    const ProcessGroup row = group.split(r / 2), column = group.split(r % 2);
    const Tensor large = ones({50000}), small = ones({1});
    parallel::Work work = column.all_reduce_async(large);
    for (int turn = 0; turn <= r / 2; ++turn) row.barrier();
    row.all_reduce(small);
    work.wait();
    CHECK(small.item() == row.size());
    CHECK_CLOSE(large, full({50000}, 1.0 * column.size()));

    const int n = column.size(), next = (column.rank() + 1) % n, previous = (column.rank() + n - 1) % n;
    CHECK(column.send_recv(tensor({1.0 * r}), next, previous).item() == 2 * previous + r % 2);
    group.barrier();
  });
}

TEST_CASE("split: a subgroup has the communicator that its own devices call for") {
  const auto name = [](const ProcessGroup& of) {
    return std::string(detail::GroupAccess::group(of)->communicator_name());
  };
  // Four ranks on two GPUs cannot use NCCL, but each half of them can.
  const std::vector<Device> devices = test::devices(4);
  std::vector<std::string> expected(4);
  for (const int first : {0, 2}) {
    parallel::spawn({devices[first], devices[first + 1]},
                    [&](ProcessGroup& pair) { expected[first + pair.rank()] = name(pair); });
  }
  on_threads(4, [&](ProcessGroup& group) {
    CHECK(name(group.split(group.rank() / 2)) == expected[group.rank()]);
    CHECK(name(group.split(group.rank())) == "none");
  });
}

TEST_CASE("split: a disagreement names ranks by their numbers in the job, and all groups go on") {
  on_threads(4, [](ProcessGroup& group) {
    const int r = group.rank();
    try {
      const ProcessGroup half = group.split(r % 2);
      if (r % 2 == 1) half.all_reduce(ones({r}));
      CHECK(r % 2 == 0);
    } catch (const Error& error) {
      CHECK(test::lacking(error.what(),
                          {"all_reduce among the job's ranks 1, 3", "rank 3: all_reduce (sum) of float32 [3]"}) == "");
    }
    CHECK_ERROR(r == 0 ? group.barrier() : static_cast<void>(group.split(0)), "rank 0: barrier",
                "ranks 1, 2, 3: split");
    group.barrier();
  });
}

TEST_CASE("split: a rank that has dropped its subgroup is named") {
  on_threads(4, [](ProcessGroup& group) {
    std::optional<ProcessGroup> half = group.split(group.rank() / 2);
    if (group.rank() == 3) half.reset();
    CHECK_ERROR(group.rank() == 2 ? half.value().barrier() : group.barrier(), "rank 3 has left");
  });
}

TEST_CASE("split: a time-out names the rank that waits in another group") {
  const auto body = [](ProcessGroup& group) {
    const ProcessGroup first = group.split(group.rank() > 0), second = group.split(group.rank() > 0);
    if (group.rank() == 0) return;
    const std::string error = test::error_of([&] { (group.rank() == 1 ? first : second).barrier(); });
    CHECK(test::lacking(error, {"among the job's ranks 1, 2", "is in barrier of another group"}) == "");
    CHECK((test::lacking(error, {"rank 1 did not make"}).empty() ||
           test::lacking(error, {"rank 2 did not make"}).empty()));
  };
  on_threads(3, body, 2s);
}

TEST_CASE("split: a subgroup is no use once spawn has returned" * doctest::skip(launched())) {
  std::optional<ProcessGroup> kept;
  on_threads(2, [&](ProcessGroup& group) {
    const ProcessGroup copy = group.split(0);
    if (group.rank() == 0) kept = copy;
  });
  CHECK_ERROR(kept.value().barrier(), "has left");
}
