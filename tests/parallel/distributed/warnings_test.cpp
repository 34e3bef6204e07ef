// Programs that cannot give one device's answer, and are told so. The tests are strict, so a warning is an Error.
#include "tests/parallel/comm/groups.h"

using namespace shoal;
using parallel::DataParallel;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;

namespace {

void on_several_ranks(const Body& body) {
  on_every_group([&](ProcessGroup& group) {
    if (group.size() > 1) body(group);
  });
}

// A wrapped layer, and rows that differ from rank to rank.
struct Job {
  explicit Job(const ProcessGroup& group) : ddp(model, group), x(arange(6).reshape({3, 2}) * (1.0 + group.rank())) {}
  void step() {
    optimizer.zero_grad();
    mean(ddp(x)).backward();
    optimizer.step();
  }
  nn::Linear model{2, 2};
  DistributedDataParallel<nn::Linear> ddp;
  optim::SGD optimizer{model.parameters(), {.lr = 0.01}};
  Tensor x;
};

Tensor root_mean_square(const Tensor& output, const Tensor& target) { return sqrt(mse_loss(output, target)); }

}  // namespace

TEST_CASE("the root of a shard's mean warns, and the root of loss() is exact") {
  on_several_ranks([](ProcessGroup& group) {
    Job job(group);
    CHECK_ERROR(job.ddp.loss(root_mean_square, job.x, job.x), "sqrt", "nonlinear_mean");
    CHECK_ERROR(root_mean_square(job.ddp(job.x), job.x).backward(), "sqrt", "nonlinear_mean");
    nn::Linear plain = nn::clone(job.model);
    const Tensor all = group.all_gather(job.x);
    root_mean_square(plain(all), all).backward();
    sqrt(job.ddp.loss(mse_loss, job.x, job.x)).backward();
    CHECK_CLOSE(job.model.weight.grad(), plain.weight.grad());
    CHECK_ERROR(DataParallel(plain, {group.device(), group.device()}).loss(root_mean_square, all, all),
                "nonlinear_mean");
  });
}

TEST_CASE("a sum that no count of its own shard divides warns") {
  on_several_ranks([](ProcessGroup& group) {
    Job job(group);
    const auto squares = [&] { return sum(pow(job.ddp(job.x).narrow(1, 0, 1).expand({3, 11}), 2)); };
    CHECK_ERROR(squares().backward(), "nothing divides", "unknown_count");
    CHECK_ERROR((mean(job.ddp(job.x)) + 0.1 * squares()).backward(), "nothing divides", "unknown_count");
    CHECK_ERROR((squares() / (3 * group.size())).backward(), "on every shard", "unknown_count");
    CHECK_ERROR((squares() / 2).backward(), "on every shard", "unknown_count");
    (squares() * (0.5 / 3)).backward();
  });
}

TEST_CASE("a step on a parameter that no wrapper has warns, until its gradient is all-reduced") {
  on_several_ranks([](ProcessGroup& group) {
    Job job(group);
    const nn::Parameter scale = ones({});
    optim::SGD optimizer({scale}, {.lr = 0.1});
    mean(job.ddp(job.x) * scale).backward();
    CHECK_ERROR(optimizer.step(), "add_parameters", "unwrapped_parameter");
    {
      const NoGrad no_grad;
      CHECK_ERROR(Tensor(scale) -= 0.1 * scale.grad(), "unwrapped_parameter");
    }
    CHECK(scale.item() == 1);
    group.all_reduce(scale.grad());
    optimizer.step();
    CHECK_CLOSE(scale, 1 - 0.1 * mean(job.model(group.all_gather(job.x))));
  });
}

TEST_CASE("a layer that SHOAL_MODULE leaves out warns" * doctest::skip(launched())) {
  struct Forgetful : nn::Module {
    nn::Linear listed{2, 2}, forgotten{2, 2};
    SHOAL_MODULE(listed)
  } model;
  CHECK_ERROR(model.parameters(), "Forgetful", "Linear", "unlisted_layer");
  CHECK_ERROR(model.state_dict(), "unlisted_layer");
  struct Noisy : nn::Module {
    nn::Linear listed{2, 2};
    nn::ReLU stateless;
    nn::Dropout dropout;
    SHOAL_MODULE(listed)
  } noisy;
  CHECK_ERROR(noisy.eval(), "Dropout", "unlisted_layer");
}

TEST_CASE("a vector of layers that SHOAL_MODULE leaves out warns in backward") {
  struct Forgetful : nn::Module {
    nn::Linear listed{2, 2};
    std::vector<nn::Linear> forgotten{nn::Linear(2, 2)};
    SHOAL_MODULE(listed)
    Tensor forward(const Tensor& x) { return forgotten[0](listed(x)); }
  };
  on_several_ranks([](ProcessGroup& group) {
    Forgetful model;
    DistributedDataParallel ddp(model, group);
    CHECK_ERROR(mean(ddp(ones({2, 2}))).backward(), "unlisted_layer");
  });
}

TEST_CASE("ShardedOptimizer over a layer that nobody wrapped warns") {
  on_several_ranks([](ProcessGroup& group) {
    nn::Linear layer(2, 2);
    parallel::ShardedOptimizer optimizer(layer.parameters(), group, optim::SGDOptions{});
    mean(layer(full({1, 2}, 1.0 + group.rank()))).backward();
    CHECK_ERROR(optimizer.step(), "unwrapped_parameter");
  });
}

TEST_CASE("a penalty that forward keeps in a member is exact on one device, and warns on several" *
          doctest::skip(launched())) {
  struct Encoder : nn::Module {
    nn::Linear layer{2, 2};
    Tensor penalty = zeros({});
    SHOAL_MODULE(layer, penalty)
    Tensor forward(const Tensor& x) {
      const Tensor z = layer(x);
      penalty = mean(z * z);
      return z;
    }
  } plain;
  Encoder model = nn::clone(plain);
  const Tensor x = randn({4, 2});
  const Tensor expected = mse_loss(plain.forward(x), x);
  (expected + plain.penalty).backward();
  const Tensor loss = DataParallel(model, test::devices(1)).loss(mse_loss, x, x);
  (loss + model.penalty).backward();
  CHECK_CLOSE(model.layer.weight.grad(), plain.layer.weight.grad());
  CHECK_ERROR(DataParallel(model, test::devices(2)).loss(mse_loss, x, x), "penalty", "replica_state");
}

TEST_CASE("a forward that writes a parameter under DataParallel warns" * doctest::skip(launched())) {
  struct Clipping : nn::Module {
    nn::Parameter weight = ones({2});
    SHOAL_MODULE(weight)
    Tensor forward(const Tensor& x) const {
      weight.detach() *= 0.5;
      return x * weight;
    }
  } model;
  CHECK_ERROR(DataParallel(model, test::devices(2))(ones({4, 2})), "weight", "replica_state");
}

TEST_CASE("a buffer that forward updates from its rows warns") {
  struct Centering : nn::Module {
    nn::Parameter weight = ones({});
    Tensor center = zeros({});
    SHOAL_MODULE(weight, center)
    Tensor forward(const Tensor& x) {
      center = 0.5 * center + 0.5 * mean(x);
      return x * weight;
    }
  };
  on_several_ranks([](ProcessGroup& group) {
    Centering model, replicated;
    DistributedDataParallel ddp(model, group);
    const auto train = [&] {
      for (int step = 0; step < 3; ++step) mean(ddp(full({2}, 8.0 * group.rank()))).backward();
    };
    CHECK_ERROR(train(), "center", "ranks_differ");
    CHECK_ERROR(ddp.check_sync(), "center", "ranks_differ");
    CHECK_ERROR(DataParallel(replicated, {group.device(), group.device()})(randn({4})), "center", "replica_state");
  });
}

TEST_CASE("set_lr on one rank is told at the next pass") {
  on_several_ranks([](ProcessGroup& group) {
    Job job(group);
    for (int step = 0; step < 20; ++step) job.step();
    if (group.rank() == 0) job.optimizer.set_lr(0.010001);
    job.step();
    CHECK_ERROR(job.step(), "learning rate", "0.010001", "ranks_differ");
  });
}

TEST_CASE("a step or a clip on gradients from no_sync warns, also if all ranks have the same") {
  on_several_ranks([](ProcessGroup& group) {
    Job job(group);
    {
      const auto no_sync = job.ddp.no_sync();
      mean(job.ddp(ones({2, 2}))).backward();
    }
    CHECK_ERROR(job.optimizer.step(), "no_sync", "partial_gradient");
    CHECK_ERROR(optim::clip_grad_norm_(job.model.parameters(), 1), "no_sync", "partial_gradient");
  });
}

TEST_CASE("a BatchNorm of the bare module beside a call of the wrapper warns") {
  on_several_ranks([](ProcessGroup& group) {
    nn::Sequential model(nn::Linear(2, 2), nn::BatchNorm1d(2));
    DistributedDataParallel ddp(model, group);
    const Tensor x = randn({3, 2}) + group.rank(), wrapped = mean(ddp(x));
    CHECK_ERROR((wrapped + mean(model.forward(x))).backward(), "BatchNorm", "bare_module");
  });
}

TEST_CASE("loaders that are out of step, or seeded by rank, warn") {
  on_several_ranks([](ProcessGroup& group) {
    for (const bool peeks : {true, false}) {
      Job job(group);
      const Tensor rows = arange(16).reshape({8, 2}) * 1.0;
      const std::uint64_t seed = peeks ? 42 : 42 + group.rank();
      data::DataLoader loader(
          rows, rows,
          {.batch_size = 4, .shuffle = true, .seed = seed, .rank = group.rank(), .world_size = group.size()});
      if (peeks && group.rank() == 0) static_cast<void>(*loader.begin());
      const data::Batch batch = *loader.begin();
      CHECK_ERROR(job.ddp.loss(mse_loss, batch.input, batch.target).backward(), "same seed", "ranks_differ");
    }
  });
}

TEST_CASE("the same rows or the same noise on every rank warn") {
  on_several_ranks([](ProcessGroup& group) {
    Job job(group);
    manual_seed(3);
    CHECK_ERROR(mean(job.ddp(randn({4, 2}))).backward(), "same input", "same_data");
    manual_seed(3 + group.rank());
    mean(job.ddp(randn({4, 2}))).backward();
    mean(job.ddp(group.all_gather(job.x))).backward();  // gathered rows are rightly alike
  });
}

TEST_CASE("a loader that drops its only batch warns" * doctest::skip(launched())) {
  CHECK_ERROR(data::DataLoader(ones({3}), ones({3}), {.batch_size = 4, .drop_last = true}), "3 rows", "no_batches");
}
