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

TEST_CASE("a larger number that is added to a count after item() applies once, or warns") {
  on_threads(2, [](ProcessGroup& group) {
    for (const std::int64_t rows : {16, 15, 11}) {
      for (const int micro_batches : {1, 2}) {
        CAPTURE(rows);
        CAPTURE(micro_batches);
        Job job(group, rows);
        double guard = 0;
        const auto loss = [&](In out, In y) {
          return sum(errors(out) * mask_of(y)) / (sum(mask_of(y)).item() + guard);
        };
        const auto step = [&] { job.ddp.forward_backward(loss, job.own(job.x), job.own(job.y), micro_batches); };
        for (const double fraction : {0.1, 0.5}) {
          guard = fraction;
          CHECK(test::error_of(step) == "(no Error)");
          job.check(loss(job.plain(job.x), job.y));
        }
        guard = 1;
        CHECK_ERROR(step(), "1 is added on every shard");
        guard = 2.5;
        CHECK_ERROR(step(), "unknown_count");
      }
    }
    Job job(group, 11);
    const auto steps = [&](const auto& divisor) {
      for (int step = 0; step < 8; ++step) {
        const Tensor out = job.output(), y = masked_fill(job.own(job.y), arange(4) == step % 4, -100);
        (sum(errors(out)) / divisor(sum(y >= 0).item())).backward();
      }
    };
    CHECK_ERROR(steps([](double count) { return count + 10; }), "10 is added on every shard");
    // The count is read for a log.
    CHECK_NOTHROW(steps([&](double /*count*/) { return group.rank() == 0 ? 41 : 22; }));
  });
  check_exact("a half, and then a constant",
              [](In out, In y) { return sum(errors(out)) / (sum(y >= 0).item() + 0.5) / 4; });
  check_exact("a half on flat targets",
              [](In out, In y) { return sum(errors(out)) / (sum(y.flatten() > 0).item() + 0.5); });
  check_exact("a half on a count of 0", [](In out, In y) {
    const Tensor empty_rows = all(y < 0, 1);
    return sum(scores(out) * empty_rows) / (sum(empty_rows).item() + 0.5) + mean(out * out);
  });
}

TEST_CASE("multiples and reciprocals of a count that was read are exact, though the shards' counts are equal") {
  check_exact("thrice the count", [](In out, In y) { return sum(errors(out)) / (3 * sum(y >= 0).item()); });
  check_exact("a reciprocal", [](In out, In y) { return sum(errors(out)) * (1 / (sum(y >= 0).item() + 0.5)); });
  check_exact("a weight before the sum", [](In out, In y) { return 0.3 * sum(errors(out)) / (sum(y > 0).item() * 3); });
  check_exact("a weight, and a count of 0 for a log", [](In out, In y) {
    CHECK(sum(y > 5).item() == 0);
    return 2 * sum(errors(out)) / (sum(reward(y)).item() * 3) / std::log(2.0);
  });
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    const Tensor total = sum(scores(job.output()) * all(job.own(job.y) < 0, 1));
    CHECK_ERROR((total / (3 * std::max(sum(all(job.own(job.y) < 0, 1)).item(), 1.0))).backward(), "which divisor");
  });
  on_threads(2, [](ProcessGroup& group) {
    Job job(group, 11);
    const Tensor total = sum(errors(job.output()));
    CHECK_ERROR((total * (1 / (sum(job.own(job.y) >= 0).item() + 1))).backward(), "1 is added");
    Job fresh(group.split(0));
    const auto plus_one = [](In out, In y) {
      return sum(scores(out) * all(y < 0, 1)) / (sum(all(y < 0, 1)).item() + 1);
    };
    CHECK_ERROR(fresh.ddp.forward_backward(plus_one, fresh.own(fresh.x), fresh.own(fresh.y), 2), "1 is added");
    // On the second rank, the count is a multiple of the rows.
    const auto loss = [](In out, In y) { return sum(errors(out)) * (1 / sum(y >= 0).item()); };
    const Tensor y = where(arange(11).unsqueeze(1) < 8, job.y, 0);
    job.model.zero_grad();
    loss(job.output(), job.own(y)).backward();
    job.check(loss(job.plain(job.x), y));
  });
}

TEST_CASE("a divisor from the host is judged over several steps") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group, 11);
    const auto step = [&](double first, double second) {
      (sum(errors(job.output())) / (group.rank() == 0 ? first : second)).backward();
      job.check(sum(errors(job.plain(job.x))) / (first + second));
    };
    step(7, 5);
    CHECK_ERROR(step(5.5, 5.5), "by 5.5 on every shard");
    const Tensor out = job.output();
    CHECK(sum(where(arange(out.size(0)) == 0, 2.25, 0.0)).item() == 2.25);  // for a log
    CHECK_ERROR((sum(errors(out)) / 2.5).backward(), "unknown_count");
    job.model.zero_grad();
    step(7, 5);
    for (int tie = 0; tie < 7; ++tie) step(5, 5);
    CHECK_ERROR(step(5, 5), "step after step");
    const auto in_turns = [&] {
      for (int turn = 0; turn < 12; ++turn) {
        step(7, 5);
        step(6, 6);
      }
    };
    CHECK_ERROR(in_turns(), "step after step");
    for (int again = 0; again < 7; ++again) step(9, 4);
    CHECK_ERROR(step(9, 4), "1 is added");

    const auto by_columns = [&] {
      for (int column = 0; column < 8; ++column) {
        const Tensor out = job.output(), own = full({out.size(0)}, column + 1 + group.rank());
        (sum(out * out) / (3 * sum(own).item() + 1)).backward();
      }
    };
    CHECK_ERROR(by_columns(), "1 is added");
  });
}

TEST_CASE("in micro-batches, a tally for a log changes nothing, and two counts each keep their guard") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    double right = 0;
    const auto logged = [&](In out, In y) {
      right += sum(argmax(out, 1) == y.narrow(1, 0, 1).flatten()).item();
      return sum(errors(out)) / y.size(0);
    };
    job.ddp.forward_backward(logged, job.own(job.x), job.own(job.y), 8);
    job.check(logged(job.plain(job.x), job.y));

    const auto two = [](In out, In y) {
      const Tensor losses = cross_entropy(logits(out), y.flatten(), {.reduction = Reduction::none});
      const Tensor first = y.flatten() == 0, second = y.flatten() == 1;
      const double firsts = sum(first).item(), seconds = sum(second).item();
      return sum(losses * first) / std::max(firsts, 1.0) + sum(losses * second) / std::max(seconds, 1.0);
    };
    // Each micro-batch has a first class in both its rows or in none, and a second class once or twice.
    const Tensor y = tensor({0, 1, 2, 2, 0, 2, 2, 2, 1, 2, 2, 2, 1, 2, 2, 2}).view({4, 4}).repeat({4, 1});
    job.ddp.forward_backward(two, job.own(job.x), job.own(y), 4);
    job.check(two(job.plain(job.x), y));
    CHECK_ERROR(job.ddp.forward_backward(two, job.own(job.x), clamp_min(job.own(y), 0) + (job.own(y) == 0) * 2, 4),
                "may be a clamped count of 0");
  });
}

TEST_CASE("a multiple of a clamped count of 0 warns with one row on each rank") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    const Tensor x = job.own(job.x).narrow(0, 0, 1), counts = full({1}, group.rank(), f64);
    const auto loss = [&] {
      const Tensor out = job.ddp(x);
      return sum(scores(out) * counts) / (3 * clamp_min(sum(counts), 1).item());
    };
    CHECK_ERROR(loss().backward(), "clamped");
  });
}

namespace {

// Each row's twelve outputs are steps in time, of which the shard keeps as many as its longest row has.
struct Padded {
  Padded(In out, In lengths)
      : values(out.slice(1, 0, amax(lengths).item<std::int64_t>())),
        mask(arange(values.size(1), {.device = out.device()}) < lengths.to(out.device()).unsqueeze(1)),
        steps(stack({values, sin(values)}, 2)) {}
  Tensor mean_of(In terms) const { return sum(terms * mask) / sum(mask); }

  Tensor values, mask, steps;
};

using PaddedLoss = std::function<Tensor(const Padded&)>;

template <class Layer>
Layer recurrent(const Padded& batch, bool bidirectional = false) {
  manual_seed(2);
  Layer layer(2, 3, {.batch_first = true, .bidirectional = bidirectional});
  layer.to(DType::float64);
  layer.to(batch.values.device());
  for (Tensor parameter : layer.parameters()) parameter.requires_grad_(false);
  return layer;
}

// The ranks' longest rows have 5 and 9 steps.
void check_padding(const std::string& name, bool is_seen, const PaddedLoss& of, const Tensor& given = {}) {
  on_threads(2, [&](ProcessGroup& group) {
    INFO(name);
    Job job(group);
    const Tensor lengths = given.defined() ? given.to(group.device()) : (arange(16) / 2 + 2).to(DType::int64);
    const auto loss = [&](In out, In own) { return of(Padded(out, own)); };
    for (const int micro_batches : {0, 1}) {
      const auto step = [&] {
        if (micro_batches == 0) return loss(job.output(), job.own(lengths)).backward();
        job.ddp.forward_backward(loss, job.own(job.x), job.own(lengths), micro_batches);
      };
      if (is_seen) {
        CHECK_ERROR(step(), "longest row, 5 on one and 9 on another");
      } else {
        CHECK(test::error_of(step) == "(no Error)");
        job.check(loss(job.plain(job.x), lengths));
      }
    }
  });
}

Tensor attend(const Padded& batch, const AttentionOptions& options) {
  const Tensor heads = batch.steps.unsqueeze(1);
  return batch.mean_of(sum(scaled_dot_product_attention(heads, heads, heads, options), {1, 3}));
}

Tensor classify(const Padded& batch, std::int64_t padding, const CrossEntropyOptions& options = {}) {
  const Tensor classes = masked_fill(batch.mask.to(DType::int64), ~batch.mask, padding);
  return cross_entropy(batch.steps.flatten(0, 1), classes.flatten(), options);
}

}  // namespace

TEST_CASE("padding up to each shard's longest row warns where an op sees it") {
  using Batch = const Padded&;
  check_padding("softmax", true, [](Batch b) { return b.mean_of(softmax(b.values, 1) * b.values); });
  check_padding("log_softmax of an inner dimension", true,
                [](Batch b) { return b.mean_of(sum(log_softmax(b.steps, 1), 2)); });
  check_padding("softmax, and a mean of each row under its mask", true,
                [](Batch b) { return mean(sum(softmax(b.values, 1) * b.mask, 1) / sum(b.mask, 1)); });
  check_padding("a sum over the length", true, [](Batch b) { return mean(sum(b.values, 1) / b.values.size(1)); });
  check_padding("a sum over its size", true, [](Batch b) { return sum(b.values) / b.values.numel(); });
  check_padding("places as classes", true, [](Batch b) { return cross_entropy(b.values, argmax(b.mask, 1)); });
  check_padding("attention", true, [](Batch b) { return attend(b, {}); });
  check_padding("cross_entropy", true, [](Batch b) { return classify(b, 0); });
  check_padding("smoothed", true, [](Batch b) { return classify(b, 0, {.label_smoothing = 0.1}); });
  check_padding("the last state", true, [](Batch b) { return mean(recurrent<nn::GRU>(b)(b.steps).second); });
  check_padding("the last memory", true, [](Batch b) { return mean(recurrent<nn::LSTM>(b)(b.steps).second.second); });
  check_padding("the last output", true,
                [](Batch b) { return mean(recurrent<nn::GRU>(b)(b.steps).first.narrow(1, -1, 1)); });
  check_padding("both directions", true,
                [](Batch b) { return b.mean_of(sum(recurrent<nn::GRU>(b, true)(b.steps).first, 2)); });
}

TEST_CASE("padding that is masked, or comes after what is used, is exact") {
  using Batch = const Padded&;
  const auto filled = [](Batch b) {
    return b.mean_of(softmax(masked_fill(b.values, ~b.mask, -INFINITY), 1) * b.values);
  };
  check_padding("filled", false, filled);
  check_padding("no padding on either rank", false, filled, where(arange(16) < 8, 5, 9));
  check_padding("added", false, [](Batch b) { return b.mean_of(log_softmax(b.values - 1e4 * ~b.mask, 1)); });
  check_padding("on the left", false, [](Batch b) {
    return b.mean_of(flip(softmax(flip(masked_fill(b.values, ~b.mask, -1e9), 1), 1), 1) * b.values);
  });
  check_padding("masked afterwards, and normalized again", false, [](Batch b) {
    const Tensor weights = softmax(b.values, 1) * b.mask;
    return b.mean_of(weights / sum(weights, 1, true) * b.values);
  });
  check_padding("causal", false, [](Batch b) { return attend(b, {.causal = true}); });
  check_padding("masked keys", false, [](Batch b) { return attend(b, {.mask = b.mask.unsqueeze(1).unsqueeze(1)}); });
  check_padding("ignored", false, [](Batch b) { return classify(b, -100); });
  check_padding("a class of weight 0", false, [](Batch b) { return classify(b, 0, {.weight = tensor({0.0, 1.0})}); });
  check_padding("each token's loss", false,
                [](Batch b) { return b.mean_of(classify(b, 0, {.reduction = Reduction::none}).view(b.mask.shape())); });
  check_padding("all outputs", false, [](Batch b) { return b.mean_of(sum(recurrent<nn::GRU>(b)(b.steps).first, 2)); });
  check_padding("a loop over the outputs", false, [](Batch b) {
    const Tensor outputs = recurrent<nn::GRU>(b)(b.steps).first;
    std::vector<Tensor> steps;
    for (std::int64_t t = 0; t < outputs.size(1); ++t) steps.push_back(outputs.transpose(0, 1)[t]);
    return b.mean_of(sum(stack(steps, 1), 2));
  });
  check_padding("a loop from the last output", false, [](Batch b) {
    const Tensor outputs = recurrent<nn::GRU>(b)(b.steps).first;
    Tensor total = zero(b.values);
    for (std::int64_t t = outputs.size(1) - 1; t >= 0; --t)
      total = total + outputs.narrow(1, t, 1) * b.mask.narrow(1, t, 1).unsqueeze(2);
    return mean(total);
  });
  check_padding("two softmaxes over features, each of which fits one rank", false, [](Batch b) {
    const Tensor pooled = sum(b.values * b.mask, 1, true), ramp = arange(9, {pooled.dtype(), pooled.device()});
    return mean(pow(softmax(pooled * ramp, 1), 2)) * 0.5 +
           mean(pow(softmax(softmax(pooled * ramp, 1).narrow(1, 0, 5), 1), 2));
  });
  check_padding(
      "as many features as a longest row has steps", false,
      [](Batch b) { return b.mean_of(mean(softmax(b.steps, 2) * b.steps, 2)); },
      where(arange(16) < 8, 2, 3) - (arange(16) == 0) - (arange(16) == 8));
}

TEST_CASE("a batch that is trimmed before it is cut into micro-batches") {
  struct Pooling : nn::Module {
    nn::Linear layer = Job::make_model();
    SHOAL_MODULE(layer)
    Tensor forward(In x) { return x.size(-1) == 3 ? layer(x).narrow(2, 0, 2) : layer(mean(x, 1).narrow(1, 0, 3)); }
  };
  on_threads(2, [](ProcessGroup& group) {
    Pooling model;
    DistributedDataParallel ddp(model, group);
    const Tensor lengths = tensor({4, 4, 3, 2}) + 3 * group.rank();
    const auto trimmed = [&](std::int64_t features) {
      return (randn({4, 9, features}, f64) + group.rank()).slice(1, 0, amax(lengths).item<std::int64_t>());
    };
    CHECK_ERROR(ddp.forward_backward(mse_loss, trimmed(4), zeros({4, 12}, f64), 2), "4 on one and 7 on another");
    // The first micro-batch has no padding to ignore.
    const Tensor x = trimmed(3), classes = where(arange(x.size(1)) < lengths.unsqueeze(1), 1, -100);
    const auto of_tokens = [](In out, In y) { return cross_entropy(out.flatten(0, 1), y.flatten()); };
    CHECK_NOTHROW(ddp.forward_backward(of_tokens, x, classes, 2));
  });
}
