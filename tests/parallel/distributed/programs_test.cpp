// Random programs under every strategy: each is exact, or warns where the manual says that it will.
#include "tests/parallel/comm/groups.h"
#include "tests/parallel/random_program.h"

using namespace shoal;
using parallel::DataParallel;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;
using test::check_program;
using test::Program;
using test::random_program;

TEST_CASE("property: any program under DataParallel, accumulation and Pipeline" * doctest::skip(launched())) {
  const unsigned count = programs(120, 15);
  unsigned told = 0;
  for (unsigned seed = 0; seed < count; ++seed) {
    const std::vector<Device> devices = test::devices(1 + static_cast<int>(seed % 4));
    const int micro_batches = 2 + static_cast<int>(seed % 3);
    const Program normalized = random_program(seed, true), program = random_program(seed, false);
    told += check_program(normalized, false, [&](nn::Sequential& model, const Criterion& criterion) {
      const Tensor loss = DataParallel(model, devices).loss(criterion, normalized.input, normalized.target);
      loss.backward();
      return loss;
    });
    check_program(program, true, [&](nn::Sequential& model, const Criterion& criterion) {
      DataParallel dp(model, seed % 8 == 0 ? std::vector<Device>() : devices);
      return dp.forward_backward(criterion, program.input, program.target, micro_batches);
    });
    check_program(program, true, [&](nn::Sequential& model, const Criterion& criterion) {
      const auto schedule = seed % 2 == 0 ? parallel::Schedule::gpipe : parallel::Schedule::one_f_one_b;
      parallel::Pipeline pipeline(model, devices, {micro_batches, schedule, {}, seed % 5 == 0});
      return pipeline.forward_backward(criterion, program.input, program.target);
    });
  }
  CHECK(told > 0);
  CHECK(told < count / 2);
}

TEST_CASE("property: any program on any shards under DistributedDataParallel") {
  on_every_group([](ProcessGroup& group) {
    std::mt19937 engine(group.size());
    for (unsigned trial = 0; trial < programs(24, 3); ++trial) {
      const unsigned seed = engine();
      const Program normalized = random_program(seed, true), program = random_program(seed, false);
      // Cut at random places, so some ranks have no rows.
      const auto dealt = [&](const Program& whole) {
        std::vector<std::int64_t> bounds{0, whole.input.size(0)};
        while (std::ssize(bounds) <= group.size())
          bounds.push_back(static_cast<std::int64_t>(engine() % (whole.input.size(0) + 1)));
        std::ranges::sort(bounds);
        const std::int64_t first = bounds[group.rank()], rows = bounds[group.rank() + 1] - first;
        return data::Batch{whole.input.narrow(0, first, rows), whole.target.narrow(0, first, rows)};
      };
      const data::Batch a = dealt(normalized), b = dealt(normalized), c = dealt(program);
      check_program(normalized, false, [&](nn::Sequential& model, const Criterion& criterion) {
        DistributedDataParallel ddp(model, group);
        const Tensor loss = ddp.loss(criterion, a.input, a.target);
        loss.backward();
        return loss;
      });
      check_program(normalized, false, [&](nn::Sequential& model, const Criterion& criterion) {
        DistributedDataParallel ddp(model, group, {.bucket_bytes = 200});
        criterion(ddp(b.input), b.target).backward();
        return Tensor();
      });
      check_program(program, true, [&](nn::Sequential& model, const Criterion& criterion) {
        return DistributedDataParallel(model, group)
            .forward_backward(criterion, c.input, c.target, 2 + static_cast<int>(trial % 2));
      });
    }
  });
}
