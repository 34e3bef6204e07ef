// Losses and loops from common recipes, against one device. Each is exact, or warns by the name that is given.
#include "tests/parallel/comm/groups.h"

using namespace shoal;
using parallel::DataParallel;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;

namespace {

using In = const Tensor&;
constexpr TensorOptions f64{.dtype = DType::float64};

// Eight rows, of which the first five have no class that counts. Three ranks get 5, 0 and 3.
struct Job {
  explicit Job(const ProcessGroup& of, parallel::DistributedOptions options = {})
      : group(of), ddp(model, of, options) {}
  static nn::Linear make_model() {
    manual_seed(1);
    nn::Linear layer(3, 3);
    layer.to(DType::float64);
    return layer;
  }
  Tensor own(In all) const {
    return all.narrow(0, group.rank() == 0 ? 0 : 5, group.rank() == 0 ? 5 : group.rank() == 1 ? 0 : 3);
  }
  void check() {
    CHECK_CLOSE(model.weight.grad(), plain.weight.grad(), 1e-9);
    model.zero_grad();
    plain.zero_grad();
  }

  ProcessGroup group;
  nn::Linear plain = make_model(), model = make_model();
  Tensor x = randn({8, 3}, f64), y = tensor({-100, -100, -100, -100, -100, 0, 2, 1});
  Tensor ragged = tensor({1, -100, -100, 0, -100, 0, 2, 1});
  DistributedDataParallel<nn::Linear> ddp;
};

struct Recipe {
  const char* name;
  Tensor (*loss)(In out, In y);
  const char* warning = nullptr;
};

Tensor mask_of(In y) { return (y >= 0).to(DType::float64); }
Tensor errors_of(In out) { return sum(out * out, 1); }

}  // namespace

TEST_CASE("everyday losses are exact or warn, inside loss() and outside it") {
  const std::vector<Recipe> recipes{
      {"all rows over a clamped count",
       [](In out, In y) { return sum(errors_of(out)) / clamp(sum(mask_of(y)), 1, 1e9); }},
      {"a count that is clamped everywhere",
       [](In out, In y) { return sum(errors_of(out)) / clamp(sum(mask_of(y)), 4, 1e9); }},
      {"a count plus one", [](In out, In y) { return sum(errors_of(out) * mask_of(y)) / (sum(mask_of(y)) + 1); }},
      {"a count as a difference",
       [](In out, In y) { return sum(errors_of(out) * mask_of(y)) / (y.numel() - sum(y < 0)); }},
      {"a count of at least one",
       [](In out, In /*y*/) { return sum(out * out) / std::max<std::int64_t>(out.size(0), 1); }},
      {"a count that is summed in place",
       [](In out, In y) {
         Tensor count = zeros({}, {DType::float64, out.device()});
         count += sum(mask_of(y));
         return cross_entropy(out, y, {Reduction::sum}) / count;
       }},
      {"a mean over a mean", [](In out, In y) { return mean(errors_of(out) * mask_of(y)) / mean(mask_of(y)); }},
      {"a loop over the rows",
       [](In out, In y) {
         std::vector<Tensor> rows;
         for (std::int64_t i = 0; i < out.size(0); ++i) rows.push_back(out[i] - mean(out[i]));
         return cross_entropy(rows.empty() ? out : stack(rows), y);
       }},
      {"rows that are cut to their lengths",
       [](In out, In y) {
         std::vector<Tensor> rows;
         for (std::int64_t i = 0; i < out.size(0); ++i)
           rows.push_back(out[i].unsqueeze(1).narrow(0, 0, y[i].item() < 0 ? 1 : 3));
         return mean(rows.empty() ? out : cat(rows));
       }},
      {"an integer count that is clamped",
       [](In out, In y) { return sum(errors_of(out)) / clamp_min(sum(y >= 0), 1); }},
      {"a mean over a batch that is second", [](In out, In /*y*/) { return sum(mean(exp(out).transpose(0, 1), 1)); }},
      {"a dot product over the rows", [](In out, In y) { return matmul(errors_of(out), mask_of(y)) / y.size(0); }},
      {"a ratio for each class, with the classes first",
       [](In out, In /*y*/) {
         const Tensor p = sigmoid(out).transpose(0, 1);
         return mean(sum(p * p, 1) / sum(p, 1));
       },
       "nonlinear_mean"},
      {"pairs by broadcasting", [](In out, In /*y*/) { return mean(exp(out.unsqueeze(0) - out.unsqueeze(1))); },
       "nonlinear_mean"},
      {"pairs by linear", [](In out, In /*y*/) { return mean(exp(linear(out, out))); }, "nonlinear_mean"},
      {"pairs of two views",
       [](In out, In /*y*/) {
         const Tensor both = cat({out, exp(out)});
         return mean(exp(matmul(both, both.transpose(0, 1))));
       },
       "nonlinear_mean"},
      {"elements picked by their mean", [](In out, In /*y*/) { return mean(out[out > mean(out)]); }, "nonlinear_mean"},
      {"a sum over a mean", [](In out, In /*y*/) { return sum(out) / mean(exp(out.detach())); }, "nonlinear_mean"},
      {"a sum over the targets' variance", [](In out, In y) { return sum(out) / var(mask_of(y)); }, "nonlinear_mean"},
      {"a gate over all rows", [](In out, In /*y*/) { return mean(out * any(out > 0)); }, "nonlinear_mean"},
      {"a sum with a round coefficient", [](In out, In /*y*/) { return mean(out) + sum(abs(out)) * (1 / 1500.0); },
       "unknown_count"},
      {"a detached mean", [](In out, In /*y*/) { return mean(pow(out - mean(out, 0).detach(), 2)); }, "nonlinear_mean"},
      {"a mean of the targets", [](In out, In y) { return mean(errors_of(out) * (mask_of(y) - mean(mask_of(y)))); },
       "nonlinear_mean"},
      {"rows above the mean", [](In out, In /*y*/) { return mean(out * (out > mean(out))); }, "nonlinear_mean"},
      {"a covariance", [](In out, In /*y*/) { return mean(pow(matmul(out.transpose(0, 1), out), 2)); },
       "nonlinear_mean"},
      {"pairs of rows", [](In out, In /*y*/) { return mean(exp(matmul(out, out.transpose(0, 1)))); }, "nonlinear_mean"},
      {"a mean times the rows", [](In out, In /*y*/) { return mean(out) * out.size(0); }, "unknown_count"},
  };
  on_threads(3, [&](ProcessGroup& group) {
    for (const Recipe& recipe : recipes) {
      for (const bool inside : {false, true}) {
        INFO(std::string(recipe.name));
        Job job(group);
        const Tensor x = job.own(job.x), y = job.own(job.y);
        const auto step = [&] { (inside ? job.ddp.loss(recipe.loss, x, y) : recipe.loss(job.ddp(x), y)).backward(); };
        if (recipe.warning != nullptr) {
          CHECK_ERROR(step(), recipe.warning);
          continue;
        }
        step();
        recipe.loss(job.plain(job.x), job.y).backward();
        job.check();
      }
    }
  });
}

TEST_CASE("all-reducing a loss or its count for a log changes no gradient") {
  on_threads(3, [](ProcessGroup& group) {
    Job job(group);
    cross_entropy(job.plain(job.x), job.ragged).backward();
    const Tensor y = job.own(job.ragged), count = sum(y >= 0);
    const Tensor loss = cross_entropy(job.ddp(job.own(job.x)), y, {Reduction::sum}) / count;
    group.all_reduce(loss.detach());
    group.all_reduce(count);
    loss.backward();
    job.check();
    const auto summed = [&] { return cross_entropy(job.ddp(job.own(job.x)), y, {Reduction::sum}); };
    CHECK_ERROR((summed() / count).backward(), "all 3 ranks' items", "unknown_count");
    (summed() / count * 3).backward();
    cross_entropy(job.plain(job.x), job.ragged).backward();
    job.check();
  });
}

TEST_CASE("losses of gathered rows: a library sum, and a pass in two steps") {
  on_threads(3, [](ProcessGroup& group) {
    Job job(group);
    const auto loss = [&](In out) { return mse_loss(out, job.x, {Reduction::sum}); };
    loss(job.plain(job.x)).backward();
    loss(group.all_gather(job.ddp(job.own(job.x)))).backward();
    job.check();

    loss(job.plain(job.x)).backward();
    const Tensor cached = job.ddp(job.own(job.x)).detach().requires_grad_();
    loss(group.all_gather(cached)).backward();
    job.ddp(job.own(job.x)).backward(cached.grad());
    job.check();

    const auto gathering = [&](In out, In /*target*/) { return sqrt(mean(pow(group.all_gather(out), 2))); };
    CHECK_ERROR(job.ddp.forward_backward(gathering, job.own(job.x), job.own(job.x), 2), "one micro-batch at a time");
  });
}

TEST_CASE("with Reduction::sum, a criterion's sums add up under every strategy") {
  const auto sums = [](In out, In target) { return mse_loss(out, target, {Reduction::sum}) + 0.1 * sum(exp(out)); };
  on_threads(3, [&](ProcessGroup& group) {
    Job job(group, {.reduction = Reduction::sum});
    const Tensor expected = sums(job.plain(job.x), job.x);
    CHECK_CLOSE(job.ddp.forward_backward(sums, job.own(job.x), job.own(job.x), 2), expected, 1e-9);
    nn::Sequential chain(nn::clone(job.plain), nn::Flatten());
    const std::vector two{group.device(), group.device()};
    CHECK_CLOSE(DataParallel(chain, two, {.reduction = Reduction::sum}).loss(sums, job.x, job.x), expected, 1e-9);
    CHECK_CLOSE(parallel::Pipeline(chain, two, {.reduction = Reduction::sum}).forward_backward(sums, job.x, job.x),
                expected, 1e-9);
    expected.backward();
    job.check();
  });
}

TEST_CASE("inputs: one that is centred by its shard warns, and a perturbation or a shared one does not") {
  on_threads(3, [](ProcessGroup& group) {
    Job job(group);
    const Tensor x = job.own(job.x);
    CHECK_ERROR(mean(job.ddp(x - mean(x, 0))).backward(), "before the wrapper", "nonlinear_mean");
    Tensor delta = zeros_like(x).requires_grad_();
    (mean(job.ddp(x + delta)) + mean(job.ddp(job.x))).backward();
    const NoGrad no_grad;
    delta += delta.grad();
    CHECK_CLOSE(delta, mean(job.plain.weight, 0).expand(x.shape()) / 8, 1e-9);
  });
}

TEST_CASE("an added parameter may have a loss of its own, on detached outputs") {
  on_threads(3, [](ProcessGroup& group) {
    Job job(group);
    const nn::Parameter temperature = ones({}, f64);
    job.ddp.add_parameters({temperature});
    (temperature * mean(job.ddp(job.own(job.x))).detach()).backward();
    CHECK_CLOSE(temperature.grad(), mean(job.plain(job.x)), 1e-9);
  });
}

TEST_CASE("accumulation over an input that has a graph, and with a criterion that zeros do not suit") {
  on_threads(3, [](ProcessGroup& group) {
    Job job(group);
    nn::Tanh head;
    const auto picky = [](In out, In target) {
      if (amax(abs(out)).item() == 0) throw std::runtime_error("all zeros");
      return mse_loss(out, target);
    };
    nn::Linear body = nn::clone(job.plain);
    DataParallel(head, {}).forward_backward(picky, body(job.x), job.x, 3);
    mse_loss(tanh(job.plain(job.x)), job.x).backward();
    CHECK_CLOSE(body.weight.grad(), job.plain.weight.grad(), 1e-9);
    CHECK_ERROR(job.ddp.forward_backward(picky, job.x + group.rank(), job.x, 2), "output of zeros", "all zeros");
  });
}

TEST_CASE("the rows are found again when forward has moved them away and back, or copied them") {
  struct Net : nn::Module {
    nn::Linear layer = Job::make_model();
    SHOAL_MODULE(layer)
    Tensor forward(In x) { return layer(zeros_like(x).copy_(x)).transpose(0, 1).transpose(0, 1); }
  };
  const auto balance = [](In out, In /*target*/) { return mean(pow(mean(out, 0), 2)); };
  on_threads(3, [&](ProcessGroup& group) {
    const Job job(group);
    Net model;
    CHECK_ERROR(DataParallel(model, {group.device(), group.device()}).loss(balance, job.x, job.x), "nonlinear_mean");
    DistributedDataParallel ddp(model, group);
    const Tensor x = job.own(job.x);
    CHECK_ERROR(balance(ddp(x), x).backward(), "nonlinear_mean");
    CHECK_ERROR((ddp.loss(mse_loss, x, x) * x.size(0)).backward(), "differs between the shards");
  });
}

TEST_CASE("an output of DataParallel that does not have the batch in place warns" * doctest::skip(launched())) {
  struct Net : nn::Module {
    nn::Linear layer{2, 2};
    SHOAL_MODULE(layer)
    Tensor forward(In x, int way) {
      return way == 0 ? layer.weight : way == 1 ? layer(x).transpose(0, 1) : cat({layer(x), layer(-x)});
    }
  } model;
  for (const int way : {0, 1, 2})
    CHECK_ERROR(DataParallel(model, test::devices(2))(ones({6, 2}), way), "replica_state");
}

TEST_CASE("a divisor that is not the shard's own count warns" * doctest::skip(launched())) {
  nn::Linear model = Job::make_model();
  const Tensor x = randn({12, 3}, f64), all = sum(ones({23}, f64));
  const auto by_all = [&](In out, In /*y*/) { return sum(out * out) / all.to(out.device()); };
  CHECK_ERROR(DataParallel(model, {current_device()}).forward_backward(by_all, x, x, 2), "divides a sum by 23");
  DataParallel dp(model, test::devices(2));
  CHECK_ERROR(dp.loss(by_all, x, x), "divides a sum by 23");
  const auto penalized = [](In out, In weight) { return mean(out) + sum(weight * weight) / out.size(0); };
  CHECK_ERROR(dp.loss(penalized, x, parallel::whole(model.weight)), "weights alone");
}

TEST_CASE("a pass in two steps warns if its losses have different counts") {
  on_threads(3, [&](ProcessGroup& group) {
    Job job(group);
    const Tensor z = job.ddp(job.own(job.x)), cut = z.detach().requires_grad_();
    cross_entropy(cut, job.own(job.ragged)).backward();
    mean(cut * cut).backward();
    CHECK_ERROR(z.backward(cut.grad()), "several losses");
  });
}
