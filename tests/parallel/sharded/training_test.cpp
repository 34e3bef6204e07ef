// FullyShardedDataParallel gives one device's gradients and weights, in a fraction of its memory.
#include "tests/parallel/random_program.h"
#include "tests/parallel/sharded/sharded.h"

using namespace shoal;
using namespace test;
using parallel::DistributedDataParallel;
using parallel::FullyShardedDataParallel;
using parallel::ProcessGroup;

namespace {

nn::Sequential like_layers(std::int64_t width) {
  nn::Sequential model;
  for (int i = 0; i < 16; ++i) model.push_back(Residual(width));
  return model;
}

// The most that `body` adds to a device's memory.
std::size_t peak_of(Device device, const std::function<void()>& body) {
  const std::size_t before = memory_stats(device).allocated;
  reset_peak_memory(device);
  body();
  return memory_stats(device).peak - before;
}

}  // namespace

TEST_CASE("property: any program on any shards under FullyShardedDataParallel") {
  const unsigned trials = programs(12, 3);
  on_every_group([&](ProcessGroup& group) {
    std::mt19937 engine(group.size());
    for (unsigned trial = 0; trial < trials; ++trial) {
      const bool micro_batches = trial % 3 == 2;
      const Program program = random_program(engine(), !micro_batches);
      std::vector<std::int64_t> bounds{0, program.input.size(0)};
      while (std::ssize(bounds) <= group.size())
        bounds.push_back(static_cast<std::int64_t>(engine() % (program.input.size(0) + 1)));
      std::ranges::sort(bounds);
      const std::int64_t first = bounds[group.rank()], rows = bounds[group.rank() + 1] - first;
      const Tensor x = program.input.narrow(0, first, rows), y = program.target.narrow(0, first, rows);
      const std::size_t bucket_bytes = std::array{1, 200, 1 << 20}.at(engine() % 3);

      check_program(program, micro_batches, [&](nn::Sequential& result, const Criterion& /*of_result*/) {
        nn::Sequential model = nn::clone(result);
        FullyShardedDataParallel fsdp(model, group, {.bucket_bytes = bucket_bytes});
        const Criterion criterion = program.criterion_for(model);
        Tensor loss;
        for (int step = 0; step < 2; ++step) {  // the second gathers ahead in the order of the first
          model.zero_grad();
          if (trial % 3 == 0) (loss = fsdp.loss(criterion, x, y)).backward();
          if (trial % 3 == 1) criterion(fsdp(x), y).backward();
          if (micro_batches) loss = fsdp.forward_backward(criterion, x, y, 3);
        }
        for (std::size_t i = 0; i < result.parameters().size(); ++i)
          result.parameters()[i].set_grad(
              whole_gradient(group, fsdp.parameters()[i], result.parameters()[i]).to(result.parameters()[i].device()));
        return loss;
      });
    }
  });
}

TEST_CASE("sharded training with tied, frozen and unused weights, checkpoints and clipping follows one device") {
  on_every_group([](ProcessGroup& group) {
    const Sentences data;
    Words plain, model(group.rank());  // the shards get rank 0's
    FullyShardedDataParallel fsdp(model, group, small_buckets);
    optim::AdamW expected(plain.parameters(), {.lr = 0.05}), optimizer(fsdp.parameters(), {.lr = 0.05});
    for (int step = 0; step < 4; ++step) {
      model.recompute = step % 2 == 1;
      expected.zero_grad();
      optimizer.zero_grad();
      const Tensor whole = cross_entropy(plain.forward(data.ids), data.next);
      whole.backward();
      const Tensor loss = fsdp.loss(cross_entropy, rows_of(group, data.ids), rows_of(group, data.next));
      loss.backward();
      CHECK_CLOSE(loss, whole, 1e-9);
      const double norm = step < 2 ? fsdp.clip_grad_norm_(0.1) : optim::clip_grad_norm_(fsdp.parameters(), 0.1);
      CHECK(norm == doctest::Approx(optim::clip_grad_norm_(plain.parameters(), 0.1)).epsilon(1e-9));
      check_gradients(group, fsdp, plain);
      expected.step();
      optimizer.step();
      const NoGrad no_grad;
      for (Words* each : {&plain, &model}) each->last.weight *= 0.9;  // a change in place reaches the shards
    }
    check_state(fsdp.state_dict(), plain.state_dict(), 1e-7);
    fsdp.check_sync();
  });
}

TEST_CASE("sharded gradients accumulate with and without no_sync, and zero_grad ends that") {
  on_every_group([](ProcessGroup& group) {
    const Sentences data;
    Words plain, model;
    FullyShardedDataParallel fsdp(model, group, small_buckets);
    optim::SGD optimizer(fsdp.parameters());
    const auto pass = [&](double factor, bool sync) {
      const auto run = [&] {
        (factor * cross_entropy(fsdp(rows_of(group, data.ids)), rows_of(group, data.next))).backward();
      };
      if (sync) return run();
      const auto no_sync = fsdp.no_sync();
      run();
    };
    pass(100, false);
    if (group.size() > 1) CHECK_ERROR(optimizer.step(), "no_sync");
    optimizer.zero_grad();
    pass(1, true), pass(2, false), pass(4, false), pass(8, true);
    (15 * cross_entropy(plain.forward(data.ids), data.next)).backward();
    check_gradients(group, fsdp, plain);
    optimizer.step();
  });
}

TEST_CASE("a gradient penalty and a layer that one rank skips are exact when sharded") {
  struct Branches : nn::Module {
    nn::Linear first{3, 4}, extra{4, 4}, last{4, 1};
    SHOAL_MODULE(first, extra, last)
    Tensor forward(const Tensor& x, bool more) { return last(more ? tanh(extra(first(x))) : tanh(first(x))); }
  };
  on_threads(2, [](ProcessGroup& group) {
    manual_seed(0);
    Branches plain, model = nn::clone(plain), other = nn::clone(plain);
    const Tensor x = randn({6, 3});
    const auto penalty = [](auto&& call, const Tensor& rows) {
      const Tensor in = rows.detach().clone().requires_grad_();
      return mean(pow(autograd::grad(sum(call.forward(in, true)), {in}, {.create_graph = true})[0], 2));
    };
    FullyShardedDataParallel fsdp(model, group, small_buckets);
    penalty(plain, x).backward();
    penalty(fsdp, rows_of(group, x)).backward();
    check_gradients(group, fsdp, plain, 1e-5);

    plain.zero_grad();
    FullyShardedDataParallel one_bucket(other, group);
    mean(cat({plain.forward(x.narrow(0, 0, 3), true), plain.forward(x.narrow(0, 3, 3), false)})).backward();
    mean(one_bucket(rows_of(group, x), group.rank() == 0)).backward();
    check_gradients(group, one_bucket, plain, 1e-5);
  });
}

TEST_CASE("sharding works on a subgroup, and beside DistributedDataParallel in one pass") {
  on_every_group([](ProcessGroup& job) {
    const ProcessGroup group = job.split(job.rank() % 2);
    manual_seed(job.rank() % 2);
    nn::Sequential body(nn::Linear(3, 4), nn::BatchNorm1d(4), nn::Linear(4, 4)), head(nn::Linear(4, 2));
    nn::Sequential plain_body = nn::clone(body), plain_head = nn::clone(head);
    const Tensor x = randn({7, 3}), y = randn({7, 2});
    FullyShardedDataParallel fsdp(body, group, small_buckets);
    DistributedDataParallel ddp(head, group, small_buckets);
    mse_loss(plain_head(plain_body(x)), y).backward();
    mse_loss(ddp(fsdp(rows_of(group, x))), rows_of(group, y)).backward();
    check_gradients(group, fsdp, plain_body, 1e-4);
    CHECK_CLOSE(head.parameters()[0].grad(), plain_head.parameters()[0].grad(), 1e-4);
    check_state(fsdp.state_dict(), plain_body.state_dict(), 1e-5);
  });
}

TEST_CASE("under Autocast sharding gives DistributedDataParallel's gradients, and keeps no rounded weights") {
  const Allow slow("slow_bfloat16");
  on_threads(2, [](ProcessGroup& group) {
    manual_seed(0);
    nn::Sequential model(nn::Conv2d(2, 4, 3), nn::Flatten(), nn::Linear(16, 64), nn::Linear(64, 64), nn::Linear(64, 2));
    nn::Sequential copy = nn::clone(model);
    const Tensor x = rows_of(group, randn({2, 2, 4, 4})), y = rows_of(group, randn({2, 2}));
    FullyShardedDataParallel fsdp(model, group, small_buckets);
    DistributedDataParallel ddp(copy, group);
    const Autocast autocast;
    ddp.loss(mse_loss, x, y).backward();
    const std::size_t before = memory_stats(group.device()).allocated;
    const Tensor loss = fsdp.loss(mse_loss, x, y);
    if (distinct(2)) CHECK(memory_stats(group.device()).allocated - before < 64 * 64);
    loss.backward();
    check_gradients(group, fsdp, copy, 1e-6);
  });
}

TEST_CASE("of 16 like layers with Adam, each of four ranks peaks at no more than 0.35 of one device" *
          doctest::skip(launched() || !distinct(4))) {
  const auto train = [](auto& forward, optim::Optimizer&& optimizer, std::int64_t rows) {
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      mean(forward(randn({rows, 256}))).backward();
      optimizer.step();
    }
  };
  const std::size_t whole = peak_of(device(), [&] {
    nn::Sequential model = like_layers(256);
    train(model, optim::Adam(model.parameters()), 4);
  });
  on_threads(4, [&](ProcessGroup& group) {
    manual_seed(group.rank());
    const std::size_t peak = peak_of(group.device(), [&] {
      nn::Sequential model = [] {
        const DeviceGuard host("cpu:9");
        return like_layers(256);
      }();
      FullyShardedDataParallel fsdp(model, group);
      train(fsdp, optim::Adam(fsdp.parameters()), 1);
    });
    CHECK(static_cast<double>(peak) <= 0.35 * static_cast<double>(whole));
  });
}

TEST_CASE("ranks that use sharded parameters in different orders get an Error") {
  struct Either : nn::Module {
    nn::Linear a{4, 4}, b{4, 4};
    SHOAL_MODULE(a, b)
    Tensor forward(const Tensor& x, bool swap) { return swap ? a(b(x)) : b(a(x)); }
  };
  on_threads(2, [](ProcessGroup& group) {
    Either model;
    FullyShardedDataParallel fsdp(model, group, {.bucket_bytes = 80});
    CHECK_ERROR(fsdp(ones({1, 4}), group.rank() == 1), "a.weight", "b.weight", "same order");
  });
  on_threads(2, [](ProcessGroup& group) {
    Either model;
    const FullyShardedDataParallel fsdp(model, group);
    if (group.rank() == 0) CHECK_ERROR(model.a.bias.to_vector<float>(), "a.weight to b.bias", "on all ranks");
  });
}

TEST_CASE("what would go wrong in silence with a sharded module is an Error") {
  on_threads(2, [](ProcessGroup& group) {
    manual_seed(group.rank());
    nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4));
    const Tensor x = randn({2, 4});
    {
      FullyShardedDataParallel fsdp(model, group);
      optim::SGD optimizer(fsdp.parameters());
      mean(fsdp(x)).backward();
      CHECK_ERROR(optim::SGD(model.parameters()).step(), "0.weight is sharded", "wrapper's parameters()");
      CHECK_ERROR(optim::clip_grad_norm_(model.parameters(), 1), "is sharded");
      CHECK_ERROR(parallel::ShardedOptimizer(fsdp.parameters(), group, optim::SGDOptions{}), "plain optimizer");
      CHECK_ERROR((mean(fsdp(x)) + sum(pow(fsdp.parameters()[0], 2))).backward(), "a shard", "module's own");
      CHECK_ERROR(DistributedDataParallel(model, group), "another wrapper");
      CHECK_ERROR(parallel::data_parallel(model, x, {group.device(), "cpu:11"}), "inside DataParallel");
      CHECK_ERROR(nn::init::normal_(fsdp.parameters()[0]), "a shard", "module's own");
      CHECK_ERROR(nn::init::normal_(model.parameters()[0]), "0.weight differs", "one seed");
      HookHandle hook = fsdp.parameters()[1].register_hook([](const Tensor& grad) { return grad; });
      CHECK_ERROR(mean(fsdp(x)).backward(), "0.bias has a hook");
      hook.remove();
      CHECK(fsdp.parameters()[0].shape() == Shape{8, 1});  // so grouping by dim() finds the weights
      CHECK(fsdp.parameters()[1].shape() == Shape{2});
      const Tensor loss = mean(fsdp(x));
      optimizer.step();
      CHECK_ERROR(loss.backward(), "changed in place");
      optimizer.zero_grad();
      mean(fsdp(x)).backward();
      optimizer.set_lr(0.1 * (1 + group.rank()));
      optimizer.step();
      CHECK_ERROR(mean(fsdp(x)).backward(), "learning rate");
    }
    CHECK_ERROR(model(x), "has been destroyed", "state_dict()");

    nn::Linear a(4, 4), b(4, 4);
    b.weight = nn::Parameter(a.weight.transpose(0, 1));
    nn::Sequential aliased(a, b);
    CHECK_ERROR(FullyShardedDataParallel(aliased, group), "share memory");
  });
}

TEST_CASE("freezing a parameter or its shard freezes both") {
  on_threads(2, [](ProcessGroup& group) {
    manual_seed(group.rank());
    nn::Sequential model(nn::Linear(2, 2), nn::Linear(2, 2));
    FullyShardedDataParallel fsdp(model, group);
    const auto trained = [&] {
      model.zero_grad();
      mean(fsdp(randn({2, 2}))).backward();
      std::string flags;
      for (const Tensor& shard : fsdp.parameters()) flags += shard.grad().defined() ? '+' : '-';
      return flags;
    };
    model.parameters()[0].requires_grad_(false);
    fsdp.parameters()[3].requires_grad_(false);
    CHECK(trained() == "-++-");
    fsdp.parameters()[0].requires_grad_(true);
    CHECK(trained() == "+++-");
  });
}
