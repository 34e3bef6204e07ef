// Ways to write a loss or a loop that people bring from PyTorch, against one device. The shards are equal, which hides
// what differs between unequal ones, and then unequal.
#include "tests/parallel/distributed/job.h"

using namespace shoal;
using namespace shoal::test::habits;

TEST_CASE("loops over the rows are exact") {
  check_exact("each row over its own count", [](In out, In y) {
    std::vector<Tensor> rows;
    for (std::int64_t i = 0; i < out.size(0); ++i)
      rows.push_back(sum(errors(out)[i] * mask_of(y)[i]) / clamp_min(sum(mask_of(y)[i]), 1));
    return mean(stack(rows));
  });
  check_exact("a total over the tokens that the host has counted", [](In out, In y) {
    Tensor total = zero(out);
    double tokens = 0;
    for (std::int64_t i = 0; i < out.size(0); ++i) {
      total = total + sum(errors(out)[i]);
      tokens += 1 + std::abs(y[i][0].item()) * 1.25;
    }
    return total / tokens;
  });
  check_exact("slices of one row", [](In out, In y) {
    Tensor total = zero(out);
    for (std::int64_t i = 0; i < out.size(0); ++i) {
      const Tensor counts = mask_of(y).slice(0, i, i + 1);
      total = total + sum(errors(out).slice(0, i, i + 1) * counts) / (sum(counts) + 1);
    }
    return total / out.size(0);
  });
  check_exact("the rows that have more than one token", [](In out, In y) {
    std::vector<Tensor> rows;
    for (std::int64_t i = 0; i < out.size(0); ++i) {
      if (y[i][1].item() >= 0) rows.push_back(mean(errors(out)[i]));
    }
    return mean(stack(rows));
  });
  check_told("a total that nothing divides", "nothing divides", [](In out, In /*y*/) {
    Tensor total = zero(out);
    for (std::int64_t i = 0; i < out.size(0); ++i) total = total + mean(out[i]);
    return total;
  });
}

TEST_CASE("counts that are equal by chance, and counts in other spellings, are exact") {
  check_exact("label smoothing",
              [](In out, In y) { return cross_entropy(logits(out), y.flatten(), {.label_smoothing = 0.1}); });
  check_exact("nll_loss", [](In out, In y) { return nll_loss(log_softmax(logits(out), 1), y.flatten()); });
  check_exact("a count by item()", [](In out, In y) { return sum(errors(out) * mask_of(y)) / sum(y >= 0).item(); });
  check_exact("a count by item(), with a guard",
              [](In out, In y) { return sum(errors(out) * mask_of(y)) / (sum(y >= 0).item() + 1e-6); });
  check_exact("an upper bound that the count stays under",
              [](In out, In y) { return sum(errors(out) * mask_of(y)) / clamp(sum(mask_of(y)), 1, 1000); });
  check_exact("copies of a mean", [](In out, In /*y*/) { return sum(mean(out * out).expand({3})); });
  check_exact("a clamped count by item(), which is 0 on one shard",
              [](In out, In y) { return sum(errors(out)) / clamp_min(sum(all(y < 0, 1)), 1).item(); });
  check_exact("unequal counts by item(), times a constant",
              [](In out, In y) { return sum(errors(out)) / (sum(reward(y)).item() * std::log(2.0)); });
  check_exact("a count by item() plus the rows",
              [](In out, In y) { return sum(errors(out)) / (sum(y >= 0).item() + static_cast<double>(out.size(0))); });
  check_exact("a running total between a count and its use", [](In out, In y) {
    const double weights = sum(reward(y)).item();
    const Tensor total = sum(errors(out));
    CHECK(total.item() > 0);
    return total / (weights * 4);
  });
  check_exact("the first row times 0", [](In out, In /*y*/) { return mean(out * out) + 0 * out.narrow(1, 0, 1)[0]; });
  check_exact("the size of a selection", [](In out, In y) {
    const Tensor chosen = errors(out)[y >= 0];
    return sum(chosen) / chosen.size(0);
  });
  check_exact("a selection with time first",
              [](In out, In y) { return mean(errors(out).transpose(0, 1)[y.transpose(0, 1) >= 0]); });
  check_exact("weights by where", [](In out, In y) {
    const Tensor weights = where(y >= 0, 3.0, 1.0);
    return sum(errors(out) * weights) / sum(weights);
  });
  check_exact("a squared norm", [](In out, In /*y*/) { return pow(norm(out), 2) / out.size(0); });
  check_exact("divided before the sum", [](In out, In /*y*/) { return sum(errors(out) / out.size(0)); });
  check_exact("two sums over constants, over the rows",
              [](In out, In /*y*/) { return (sum(out * out) / 6 + sum(abs(out)) / 3) / out.size(0); });
  check_exact("a mean added to each row", [](In out, In /*y*/) { return mean(scores(out) + 0.5 * mean(out * out)); });
  check_exact("an unused output times 0", [](In out, In /*y*/) { return mean(out * out) + 0 * sum(out); });
  check_exact("constants as long as a shard", [](In out, In /*y*/) {
    const Tensor window = linspace(1, 2, 8, {out.dtype(), out.device()});
    return mean(out.narrow(1, 0, 8) * (window / sum(window)));
  });
}

TEST_CASE("rows that meet other rows warn") {
  const char* warning = "nonlinear_mean";
  check_told("a column against a vector", warning,
             [](In out, In y) { return mean(pow(scores(out).unsqueeze(1) - scores(out) * reward(y), 2)); });
  check_told("neighbours", warning,
             [](In out, In /*y*/) { return mean(pow(out.slice(0, 1) - out.slice(0, 0, -1), 2)); });
  check_told("the first row as an anchor", warning, [](In out, In /*y*/) { return mean(pow(out - out[0], 2)); });
  check_told("a term of the first row", "first or last row",
             [](In out, In /*y*/) { return mean(out * out) + sum(pow(out[0], 2)); });
  check_told("a reshape in place of a transpose", "reshape", [](In out, In /*y*/) {
    return mean(amax(out.narrow(1, 0, 3).reshape({3, out.size(0)}), 1));
  });
  check_told("a diagonal", "across the rows", [](In out, In /*y*/) { return mean(pow(diagonal(out), 2)); });
  check_told("a statistic as a mask", warning,
             [](In out, In /*y*/) { return mean(where(out > mean(out).detach(), out, 0.0)); });
  check_told("a statistic as the classes", warning,
             [](In out, In /*y*/) { return cross_entropy(out, argmax(out - mean(out, 0), 1)); });
  check_told("a statistic written into a view", warning, [](In out, In /*y*/) {
    const Tensor centre = zeros({12}, {out.dtype(), out.device()});
    centre[0].copy_(mean(out).detach());
    return mean(pow(out - centre, 2));
  });
  check_told("a statistic by item()", "item()",
             [](In out, In /*y*/) { return mean(clamp_max(out, 0.2 * amax(out).item())); });
  check_told("a mean over a mean of other items", warning,
             [](In out, In y) { return mean(errors(out)[y >= 0]) / mean(errors(out)).detach(); });
}

TEST_CASE("random negatives and a codebook's statistics warn, and a rank's own graph does not") {
  check_told("negatives", "at random", [](In out, In /*y*/) {
    return mean(out * out[randint(0, out.size(0), {out.size(0)}, {.device = out.device()})]);
  });
  check_told("several for each row, and never the row itself", "at random", [](In out, In /*y*/) {
    const std::int64_t rows = out.size(0);
    const Tensor others = randint(0, rows - 1, {rows, 3}), places = others + (others >= arange(rows).unsqueeze(1));
    return mean(out.unsqueeze(1) * out[places.to(out.device())]);
  });
  check_told("by rand and embedding", "at random", [](In out, In /*y*/) {
    return mean(out * embedding((rand({out.size(0)}, {.device = out.device()}) * out.size(0)).to(DType::int64), out));
  });
  if (test::devices(2)[0].is_cpu() && test::devices(2)[1].is_cpu()) {
    check_told("among all tokens", "at random",
               [](In out, In /*y*/) { return mean(logits(out) * logits(out)[randperm(out.size(0) * 4)]); });
    check_exact("among a row's own tokens", [](In out, In /*y*/) {
      const Tensor any = randint(0, 4, {out.size(0), 4}) + 4 * arange(out.size(0)).unsqueeze(1);
      return mean(pow(logits(out.narrow(1, 0, 3).repeat({1, 4}))[any.flatten()], 2));  // which are all alike
    });
  }
  struct Net : nn::Module {
    nn::Linear layer = Job::make_model();
    SHOAL_MODULE(layer)
    Tensor forward(In x, char way) {
      const Tensor z = layer(x), table = zeros({4, 12}, {z.dtype(), z.device()});
      if (way == 'm') return z + z[randperm(z.size(0), {.device = z.device()})];
      const Tensor near = z.narrow(1, 0, 4), places = arange(z.size(0), {.device = z.device()});
      if (way == 'e') return index_add(zeros_like(z), 0, places[argmax(near, 1) == 0], z[argmax(near, 1) == 0]);
      const Tensor bins = way == 'c' ? argmin(near, 1) : way == 't' ? topk(near, 1).indices.flatten() : places / 2;
      return index_add(table, 0, bins.to(DType::int64), z);
    }
  };
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    Net model, plain;
    DistributedDataParallel ddp(model, group);
    const Tensor x = job.own(job.x), edges = randint(0, 8, {2, 16});
    CHECK_ERROR(mean(pow(ddp(x, 'm'), 2)).backward(), "at random");
    for (const char codes : {'c', 't'}) CHECK_ERROR(mean(pow(ddp(x, codes), 2)).backward(), "index_add");
    model.zero_grad();
    for (const char own : {'e', 'g'}) {  // an expert's tokens, and graphs of two nodes
      mean(pow(ddp(x, own), 2)).backward();
      (mean(pow(cat({plain.forward(job.x.narrow(0, 0, 8), own), plain.forward(job.x.narrow(0, 8, 8), own)}), 2)))
          .backward();
      CHECK_CLOSE(model.layer.weight.grad(), plain.layer.weight.grad(), 1e-9);
    }
    const Tensor nodes = job.output();
    CHECK_NOTHROW(mean(nodes[edges[0]] * nodes[edges[1]]).backward());  // drawn as data, before the forward pass
  });
}

TEST_CASE("factors and divisors that are no count of the shard warn") {
  check_told("a loss of two terms times the rows", "unknown_count",
             [](In out, In /*y*/) { return (mean(out * out) + mean(abs(out))) * out.size(0); });
  check_told("a count plus ten", "added on every shard",
             [](In out, In y) { return sum(errors(out)) / (sum(mask_of(y)) + 10); });
  check_told("a running average of a count", "running average",
             [](In out, In y) { return sum(errors(out)) / (18.05 + (0.1 * sum(reward(y)).item())); });
  check_told("std::max for a count of 0", "in place of a count",
             [](In out, In y) { return sum(errors(out)) / std::max(sum(y > 5).item(), 1.0); });
  on_threads(2, [](ProcessGroup& group) {
    Job job(group, 15);
    const auto penalized = [&] {
      return mean(job.output()) + 0.5 / job.own(job.x).size(0) * sum(pow(job.model.weight, 2));
    };
    CHECK_ERROR(penalized().backward(), "weights alone");

    const Tensor rows = full({}, job.own(job.x).size(0), f64);
    if (group.device().is_cpu()) CHECK_ERROR((mean(job.output()) * rows).backward(), "factor that differs");
    const auto bounded = [&] { return sum(job.output()) / clamp(sum(mask_of(job.own(job.y))), 1, 30); };
    if (group.device().is_cpu()) CHECK_ERROR(bounded().backward(), "upper bound of 30");
    const auto shuffled = [&] {
      const Tensor out = job.output();
      return mean(out * out[roll(arange(out.size(0)), 1).to(out.device())]);
    };
    if (group.device().is_cpu()) CHECK_ERROR(shuffled().backward(), "another order");
    const Tensor input = job.own(job.x).clone().requires_grad_();
    mean(pow(job.ddp(input), 2)).backward();
    CHECK_ERROR(mean(job.ddp(input.grad() / stddev(input.grad()))).backward(), "nonlinear_mean");

    Job even(group);
    const auto steps = [&] {
      for (int step = 0; step < 8; ++step) (sum(even.output()) / 20).backward();
    };
    CHECK_ERROR(steps(), "step after step");
    const std::int64_t own_rows = 8;
    const auto by_own_rows = [&](In out, In /*y*/) { return sum(out) / own_rows; };
    CHECK_ERROR(even.ddp.forward_backward(by_own_rows, even.own(even.x), even.own(even.y), 2), "rows of them all");

    DataParallel dp(job.plain, {group.device(), group.device()});
    const double tokens = sum(even.y >= 0).item();
    CHECK_ERROR(dp.loss([&](In out, In /*y*/) { return sum(out) / tokens; }, even.x, even.y),
                "before the batch was cut");
    const auto halves = [](In out, In /*y*/) { return mean(softplus(chunk(out, 2)[0] - chunk(out, 2)[1])); };
    CHECK_ERROR(dp.loss(halves, even.x, even.y), "nonlinear_mean");
  });
}

TEST_CASE("tensors from outside the wrapper warn if they are a rank's rows, and not if they are constants") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    const Tensor keys = job.plain(job.x).detach(), y = job.own(job.y);
    const auto contrast = [&](In with) { return mean(logsumexp(matmul(job.output(), with.transpose(0, 1)), 1)); };
    CHECK_ERROR(contrast(job.own(keys)).backward(), "outside the wrapper");
    CHECK_ERROR(mean(job.output() * roll(job.own(keys), 1, 0)).backward(), "outside the wrapper");
    CHECK_ERROR(mean(scores(job.output()) * softmax(reward(y), 0)).backward(), "outside the wrapper");
    CHECK_ERROR((mean(job.output()) + sum(job.model(job.own(job.x)))).backward(), "bare module");
    const Tensor out = job.output();
    CHECK_ERROR(mean(exp(group.all_gather(out - mean(out, 0)))).backward(), "nonlinear_mean");
    job.model.zero_grad();
    const Tensor prototypes = keys.narrow(0, 0, 8);
    contrast(prototypes).backward();
    job.check(mean(logsumexp(matmul(job.plain(job.x), prototypes.transpose(0, 1)), 1)));
  });
}

TEST_CASE("one packed row on each rank, an empty rank, and counts that are joined by hand are exact") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group, 11);
    const Tensor x = job.own(job.x), y = job.own(job.y);
    mean(pow(job.ddp(x.unsqueeze(0)).squeeze(0), 2)).backward();
    job.check(mean(pow(job.plain(job.x), 2)));

    const Tensor all_or_none = job.x.narrow(0, 0, group.rank() == 0 ? 11 : 0);
    mean(pow(job.ddp(all_or_none).view({all_or_none.size(0), -1}), 2)).backward();
    job.check(mean(pow(job.plain(job.x), 2)));

    const Tensor tokens = sum(mask_of(y)), logged = sum(mask_of(y));
    group.all_reduce(tokens, parallel::ReduceOp::mean);
    const Tensor loss = sum(errors(job.output())) / tokens + sum(errors(job.output())) / clamp_min(logged, 1);
    group.all_reduce(logged);
    loss.backward();
    job.check(2 * sum(errors(job.plain(job.x))) / sum(mask_of(job.y)));
  });
}

TEST_CASE("one row on each rank, a summed gradient over a rank's rows, and an empty micro-batch are told") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    const Tensor x = job.own(job.x), row = x.narrow(0, 0, 1);
    CHECK_ERROR(mean(scores(job.ddp(row)) / mean(abs(row))).backward(), "outside the wrapper");
    mse_loss(job.output(), zeros({8, 12}, f64), {.reduction = Reduction::sum}).backward();
    Tensor grad = job.model.weight.grad();
    CHECK_ERROR(grad /= 8, "this rank's rows alone");
    CHECK_ERROR(grad *= 1.0 / 8, "this rank's rows alone");
    CHECK_ERROR(0.125F * grad, "this rank's rows alone");
    grad *= 1.0 / 16;
    job.check(sum(pow(job.plain(job.x), 2)) / 16);
    const auto largest = [](In out, In y) { return mean(out) + 0 * amax(y); };
    CHECK_ERROR(job.ddp.forward_backward(largest, row, row, 2), "fewer rows than micro-batches");
  });
}

TEST_CASE("DataParallel: sums by index that stay within a row, and a mean up to the longest row" *
          doctest::skip(launched())) {
  struct Net : nn::Module {
    SHOAL_MODULE()
    Tensor forward(In x, char way) {
      const Tensor tokens = x.flatten(), places = arange(tokens.size(0), {.device = x.device()});
      if (way == 'e') return index_add(zeros_like(tokens), 0, places[tokens > 0], tokens[tokens > 0]).view(x.shape());
      if (way == 's') {
        const Tensor chosen = places[tokens > 0].unsqueeze(1).expand({-1, 2});
        return scatter_add(zeros({x.numel(), 2}, {x.dtype(), x.device()}), 0, chosen, tokens[chosen]).view({-1, 8});
      }
      if (way == 'p')
        return index_add(zeros_like(sum(x, 1)), 0, (places / 4).to(DType::int64)[tokens > 0], tokens[tokens > 0]);
      if (way == 'l') return mean(x.slice(1, 0, amax(sum(x > 0, 1)).item<std::int64_t>()), 1);
      const Tensor bins = way == 'g' ? places / 4 : tokens > 0;
      return index_add(zeros_like(sum(x, 1)), 0, bins.to(DType::int64), tokens);
    }
  } model;
  DataParallel dp(model, test::devices(2));
  const Tensor x = arange(16, f64).reshape({4, 4}) - 5;
  // An expert in two spellings, graphs, and the tokens that are no padding.
  for (const char way : {'e', 's', 'g', 'p'}) CHECK_CLOSE(dp(x, way), model.forward(x, way), 1e-9);
  CHECK_ERROR(dp(x, 'c'), "index_add");  // classes
  CHECK_ERROR(dp(x, 'l'), "longest row");
}

TEST_CASE("a loss keeps its counts when a warning about it is allowed") {
  allow("nonlinear_mean");
  const auto loss = [](In out, In y) {
    const Tensor shifted = logits(out - amax(out).detach());  // which the softmax takes out again
    return cross_entropy(shifted, y.flatten()) + 0 * sqrt(mean(out * out));
  };
  on_threads(2, [&](ProcessGroup& group) {
    Job job(group, 11);
    loss(job.output(), job.own(job.y)).backward();
    job.check(loss(job.plain(job.x), job.y));
  });
  detail::disallow("nonlinear_mean");
}

TEST_CASE("gradients that are one rank's own warn when they are used") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group);
    nn::Parameter alpha = ones({}, f64);
    mean(alpha * job.output().detach()).backward();
    CHECK_ERROR(optim::SGD({alpha}, {.lr = 0.1}).step(), "unwrapped_parameter");
    const auto step_by_hand = [&] {
      const NoGrad no_grad;
      alpha -= sign(alpha.grad());
    };
    CHECK_ERROR(step_by_hand(), "unwrapped_parameter");

    const Tensor input = job.own(job.x).clone().requires_grad_(), each_row = scores(job.output());
    CHECK_ERROR(sum(job.ddp(input)).backward(), "nothing divides");
    CHECK_ERROR(each_row.backward(ones_like(each_row)), "nothing divides");

    const Tensor kept = job.plain.weight.detach() > 0;
    for (const nn::Linear* layer : {&job.model, &job.plain})
      layer->weight.register_hook([kept](In grad) { return 2 * where(kept, grad, 0.0); });
    mean(pow(job.output(), 2)).backward();
    job.check(mean(pow(job.plain(job.x), 2)));
    job.model.weight.register_hook([](In grad) { return clamp(grad, -0.01, 0.01); });
    CHECK_ERROR(mean(job.output()).backward(), "a hook applies clamp");
  });
}

TEST_CASE("under Reduction::sum a sum over a constant adds up, and a mean beside a sum needs loss()") {
  on_threads(2, [](ProcessGroup& group) {
    Job job(group, 16, {.reduction = Reduction::sum});
    const auto loss = [](In out, In /*y*/) { return mean(out * out) + sum(abs(out)) / 1000 + 0.1 * sum(out); };
    CHECK_ERROR(loss(job.output(), job.y).backward(), "beside a sum");
    job.ddp.loss(loss, job.own(job.x), job.own(job.y)).backward();
    job.check(loss(job.plain(job.x), job.y));
  });
}

TEST_CASE("ranks warn if they load the same rows, draw the same noise or are in different modes") {
  on_threads(2, [](ProcessGroup& group) {
    for (const int world_size : {1, 2}) {
      Job job(group);
      const data::Batch batch = *data::DataLoader(job.x, job.y, {.batch_size = 8, .world_size = world_size}).begin();
      CHECK_ERROR(mean(job.ddp(batch.input + group.rank())).backward(), "give the same rows");
    }
    Job job(group);
    const Tensor x = job.own(job.x);
    CHECK_ERROR(mean(job.ddp(x + randn_like(x))).backward(), "the same noise");
    const auto by_shape = [&] {
      for (int step = 0; step < 4; ++step) mean(job.ddp(x + randn({8, 3}, f64))).backward();
    };
    CHECK_ERROR(by_shape(), "the same noise");
    for (int step = 0; step < 4; ++step) mean(job.ddp(job.own(randn({16, 3}, f64)))).backward();
    manual_seed(group.rank());
    by_shape();
    mean(job.ddp(x + randn_like(x))).backward();
    job.model.train(group.rank() == 1);
    CHECK_ERROR(mean(job.output()).backward(), "train() on rank 1 but in eval() on rank 0");
  });
}

TEST_CASE("DataParallel: BatchNorm of each sample, a queue of rows, and numbers that are about the rows" *
          doctest::skip(launched())) {
  struct Net : nn::Module {
    nn::Linear layer = Job::make_model();
    Tensor queue = zeros({16, 12}, f64);
    SHOAL_MODULE(layer, queue)
    Tensor forward(In x, const std::vector<int>& list) {
      const Tensor out = layer(x);
      if (list.size() == 1) queue.narrow(0, 0, out.size(0)).copy_(out.detach());
      if (list.size() == 2) return batch_norm(out[0].reshape({4, 3}), {}, {}, {}, {}, {.training = true});
      return batch_norm(out.reshape({1, -1, 4}), {}, {}, {}, {}, {.training = true}).reshape({-1, 12});
    }
  } model;
  DataParallel dp(model, test::devices(2));
  const Tensor x = randn({6, 3}, f64);
  CHECK_CLOSE(dp(x, std::vector<int>()), model.forward(x, {}), 1e-9);
  CHECK_ERROR(dp(x, std::vector<int>(1)), "the member queue");
  CHECK_ERROR(dp(x, std::vector<int>(2)), "picked by its place");
  CHECK_ERROR(dp(x, std::vector<int>(6)), "a list of 6 numbers");

  struct Counting : nn::Module {
    SHOAL_MODULE()
    std::pair<Tensor, std::int64_t> forward(In rows) { return {rows, rows.size(0)}; }
  } counting;
  CHECK_ERROR(DataParallel(counting, test::devices(2))(ones({5})), "returns a number");
}
