// Counts and lengths that a program reads with item(), against one device.
#include "tests/parallel/distributed/job.h"

using namespace shoal;
using namespace shoal::test::habits;

TEST_CASE("a count that is all-reduced and then read is a mean count, or warns") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group, 11);
    const Tensor tokens = sum(mask_of(job.own(job.y)));
    group.all_reduce(tokens);
    (sum(errors(job.output())) / clamp_min(tokens / 2, 1).item()).backward();
    job.check(sum(errors(job.plain(job.x))) / sum(mask_of(job.y)));
    CHECK_ERROR((sum(errors(job.output())) / tokens.item()).backward(), "all 2 ranks' items");

    const Tensor chosen = arange(11).unsqueeze(1) < 2,
                 boxes = sum(job.own(chosen));  // one for each rank, both on rank 0
    group.all_reduce(boxes);
    (sum(job.output() * job.own(chosen)) / clamp_min(boxes / 2, 1).item()).backward();
    job.check(sum(job.plain(job.x) * chosen) / 2);

    Job even(group);
    const Tensor hits = sum(ones({4}, f64));
    group.all_reduce(hits);
    CHECK(hits.item() == 8);  // for a log, and the rows by chance
    (sum(errors(even.output())) / 8).backward();
    even.check(sum(errors(even.plain(even.x))) / 16);
  });
}

TEST_CASE("a guard that is added to a count after item() applies once, in micro-batches too") {
  on_threads(2, [](ProcessGroup& group) {
    for (const double guard : {1e-8, 1e-3, 1e-2}) {
      for (const int micro_batches : {1, 2}) {
        CAPTURE(guard);
        CAPTURE(micro_batches);
        Job job(group, 15);
        const auto loss = [&](In out, In y) {
          return sum(errors(out) * mask_of(y)) / (sum(mask_of(y)).item() + guard);
        };
        job.ddp.forward_backward(loss, job.own(job.x), job.own(job.y), micro_batches);
        job.check(loss(job.plain(job.x), job.y));
      }
    }
    Job job(group);
    const Tensor out = job.output();
    CHECK(sum(full({8}, 0.999, f64)).item() < 8);  // for a log, and near the rows by chance
    (sum(errors(out)) / 8).backward();
    job.check(sum(errors(job.plain(job.x))) / 16);
  });
}

TEST_CASE("a clamped count of 0 warns if item() hides which divisor it became") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    const Tensor y = job.own(job.y), empty_rows = sum(all(y < 0, 1));  // none on rank 0, and one on rank 1
    const auto beside_a_true_one = [&] {
      const double other = sum(arange(8) == 0).item(), count = clamp_min(empty_rows, 1).item();
      return sum(errors(job.output())) / count + sum(errors(job.output())) / other;
    };
    CHECK_ERROR(beside_a_true_one().backward(), "may be a clamped count of 0");
    CHECK_ERROR((sum(errors(job.output())) / (3 * clamp_min(2 * empty_rows, 1).item())).backward(), "which divisor");
  });
}

TEST_CASE("a mean over each shard's longest row warns, and one with a mask is exact") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    const Tensor lengths = (arange(16) / 2 + 2).to(DType::int64), own = job.own(lengths);
    const auto trimmed = [](In out, In of) { return pow(out.slice(1, 0, amax(of).item<std::int64_t>()), 2); };
    const auto masked = [&](In out, In of) {
      const Tensor squares = trimmed(out, of), mask = arange(squares.size(1)) < of.unsqueeze(1);
      return sum(squares * mask) / sum(mask);
    };
    CHECK_ERROR(mean(trimmed(job.output(), own)).backward(), "longest row, 5 on one and 9 on another");
    CHECK_ERROR(mean(sqrt(mean(trimmed(job.output(), own), 1))).backward(), "longest row");
    const Tensor filtered = job.own(job.x)[own > 0];
    CHECK_ERROR(mean(trimmed(job.ddp(filtered), own)).backward(), "longest row");
    masked(job.output(), own).backward();
    job.check(masked(job.plain(job.x), lengths));
    for (const bool by_rows : {false, true}) {
      const auto over_the_mask = [&](In out, In of) {
        const Tensor squares = trimmed(out, of), mask = (arange(squares.size(1)) < of.unsqueeze(1)).to(DType::float64);
        return by_rows ? mean(mean(squares * mask, 1) / mean(mask, 1)) : mean(squares * mask) / mean(mask);
      };
      over_the_mask(job.output(), own).backward();
      job.check(over_the_mask(job.plain(job.x), lengths));
    }
    const Tensor buckets = where(arange(16) < 8, 3, 7);
    const auto chosen = [&](In out, In of) {
      const Tensor squares = trimmed(out, of);
      return mean(squares[arange(squares.size(1)) < of.unsqueeze(1)]);
    };
    chosen(job.output(), job.own(buckets)).backward();
    job.check(chosen(job.plain(job.x), buckets));
  });
}
