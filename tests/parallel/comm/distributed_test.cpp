// DistributedDataParallel against one device that is given the whole batch. Every rank computes that reference itself.
#include <atomic>
#include <random>

#include "tests/parallel/comm/pair.h"

using namespace shoal;
using namespace shoal::test::wrapped;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;

namespace {

Tensor penalty(const Net& net) { return sum(net.out.weight * net.out.weight) * 0.1; }

}  // namespace

TEST_CASE("property: training on any shards, buckets and layers equals one device") {
  on_every_group([](ProcessGroup& group) {
    std::mt19937 random(group.size());
    for (int trial = 0; trial < 6; ++trial) {
      Pair pair(group, trial % 2 == 0, {.bucket_bytes = std::array<std::size_t, 3>{1, 600, 1 << 20}.at(trial % 3)});
      pair.net.checkpointed = random() % 2 == 0;
      const optim::SGDOptions options{.lr = 0.1, .momentum = 0.9};
      optim::SGD plain_optimizer(pair.plain.parameters(), options), optimizer(pair.net.parameters(), options);
      for (int step = 0; step < 3; ++step) {
        std::vector<std::int64_t> rows(group.size());
        for (auto left = 1 + random() % 12; left > 0; --left) ++rows[random() % rows.size()];
        plain_optimizer.zero_grad();
        optimizer.zero_grad();
        pair.backward(Data(group, rows, random()));
        plain_optimizer.step();
        optimizer.step();
        pair.check();
      }
      pair.ddp.check_sync();
    }
  });
}

TEST_CASE("shards of 4, 3 and 0 rows, with a penalty and a learned factor in the loss") {
  on_every_group([](ProcessGroup& group) {
    for (const bool normalize : {false, true}) {
      Pair pair(group, normalize);
      // With three ranks or more, rank 0 or rank 2 has no rows.
      const Data data(group, uneven(group, normalize && group.size() == 4 ? 2 : 0));
      // One factor is used nowhere else, and one also below BatchNorm.
      const auto loss = [&](const Net& net, const Tensor& error) {
        return error * exp(net.never.bias[0] - net.conv.bias[0]) + penalty(net);
      };
      for (int pass = 0; pass < 3; ++pass) {  // the last adds to gradients that are partial
        const auto backward = [&] {
          loss(pair.net, mse_loss(pair.ddp(data.own(data.x)), data.own(data.y))).backward();
        };
        loss(pair.plain, mse_loss(pair.plain.forward(data.x), data.y)).backward();
        if (pass == 1) {
          const auto no_sync = pair.ddp.no_sync();
          backward();
        } else {
          backward();
          pair.check();
        }
      }
    }
  });
}

TEST_CASE("a parameter that one rank uses, one that none does, and a frozen one") {
  on_every_group([](ProcessGroup& group) {
    for (const bool normalize : {false, true}) {
      Pair pair(group, normalize, {.bucket_bytes = 1});
      for (Net* net : {&pair.plain, &pair.net}) net->hidden.bias.requires_grad_(false);
      const Data data(group, uneven(group));
      const Tensor gate = (arange(data.x.size(0)) < 4).to(DType::float64).unsqueeze(1);  // rank 0's rows
      mse_loss(pair.plain.forward(data.x, gate), data.y).backward();
      const auto own_gate = group.rank() == 0 ? std::optional(data.own(gate).to("cpu:8")) : std::nullopt;
      mse_loss(pair.ddp(data.own(data.x).to("cpu:8"), own_gate), data.own(data.y)).backward();
      pair.check();
      CHECK(pair.net.extra.weight.grad().defined());
      CHECK(!pair.net.never.weight.grad().defined());
    }
  });
}

TEST_CASE("two forward calls, with one backward or with one each") {
  on_every_group([](ProcessGroup& group) {
    Pair pair(group, true, {.bucket_bytes = 100});
    pair.net.checkpointed = true;
    const auto plain = [&](const Data& data) { return mse_loss(pair.plain.forward(data.x), data.y); };
    const auto wrapped = [&](const Data& data) { return mse_loss(pair.ddp(data.own(data.x)), data.own(data.y)); };
    const Data a(group, uneven(group), 1), b(group, uneven(group), 2), c(group, uneven(group, 1), 3);
    const auto both = [](const auto& loss, const Data& first, const Data& second) {
      const Tensor early = loss(first);
      return std::pair(early, loss(second));
    };
    for (const auto& losses : {both(plain, a, b), both(wrapped, a, b)}) (losses.first + losses.second).backward();
    pair.check();
    for (const auto& losses : {both(plain, a, c), both(wrapped, a, c)}) {
      losses.first.backward();
      losses.second.backward();
    }
    pair.check();
    for (const auto& unlike : {both(plain, a, c), both(wrapped, a, c)}) (unlike.first + unlike.second).backward();
    pair.check();
  });
}

TEST_CASE("a loss of the bare module, or of a wrapper that is gone, is an Error") {
  on_threads(2, [](ProcessGroup& group) {
    Net net = make_net(0, false);
    const Data data(group, uneven(group));
    Tensor orphan;
    {
      DistributedDataParallel ddp(net, group);
      CHECK_ERROR(sum(net.forward(data.x)).backward(), "conv.weight", "bare module");
      orphan = sum(ddp(data.x));
    }
    CHECK_ERROR(orphan.backward(), "has been destroyed");
    sum(net.forward(data.x)).backward();  // unwrapped, it is a plain module again
    CHECK(net.out.bias.grad()[0].item() == 7);
  });
}

TEST_CASE("to(DType) and load_state_dict after wrapping stay in sync, or are an Error") {
  on_every_group([](ProcessGroup& group) {
    Pair pair(group);
    const Data data(group, uneven(group));
    for (Net* net : {&pair.plain, &pair.net}) {
      net->to(DType::float32);
      net->load_state_dict(make_net(5, false).state_dict());
    }
    sum(pair.ddp(data.own(data.x).to(DType::float32))).backward();
    CHECK(pair.net.out.weight.grad().dtype() == DType::float32);
    for (Net* net : {&pair.plain, &pair.net}) {
      net->zero_grad();
      net->to(DType::float64);
    }
    pair.backward(data);
    pair.check();
    if (group.size() == 1) return;
    if (group.rank() == 1) pair.net.load_state_dict(make_net(6, false).state_dict());
    CHECK_ERROR(pair.backward(data), "conv.weight differs between rank 0 and rank 1");
    pair.net.extra.weight = pair.net.hidden.weight;
    CHECK_ERROR(pair.ddp(data.x), "parameters have changed");
  });
}

TEST_CASE("weights loaded unlike on every rank in the middle of training are an Error") {
  on_threads(2, [](ProcessGroup& group) {
    Pair pair(group);
    optim::SGD optimizer(pair.net.parameters());
    const Data data(group, uneven(group));
    for (int step = 0; step < 3; ++step) {
      pair.backward(data);
      optimizer.step();
    }
    pair.net.load_state_dict(make_net(group.rank(), false).state_dict());
    CHECK_ERROR(pair.backward(data), "conv.weight differs");
  });
}

TEST_CASE("an optimizer step that one rank leaves out is an Error at the next pass") {
  on_threads(2, [](ProcessGroup& group) {
    Pair pair(group);
    optim::SGD optimizer(pair.net.parameters(), {.lr = 0.1});
    const Data data(group, uneven(group));
    for (int step = 0; step < 4; ++step) {
      pair.backward(data);
      if (step < 3 || group.rank() == 0) optimizer.step();
    }
    CHECK_ERROR(pair.backward(data), "differs between rank 0 and rank 1");
  });
}

TEST_CASE("gradients accumulate with and without no_sync, and each is summed once") {
  on_every_group([](ProcessGroup& group) {
    Pair pair(group, true, {.bucket_bytes = 300});
    pair.backward(Data(group, uneven(group), 1));
    {
      const auto no_sync = pair.ddp.no_sync();
      const Data data(group, uneven(group, 1), 2);  // only this pass uses `extra`
      const Tensor gate = ones({1}, f64);
      mse_loss(pair.plain.forward(data.x, gate), data.y).backward();
      mse_loss(pair.ddp(data.own(data.x), gate), data.own(data.y)).backward();
      const Tensor grads = group.all_gather(pair.net.extra.bias.grad().unsqueeze(0));
      if (group.size() > 1) CHECK(!allclose(grads[0], grads[1]));
    }
    for (const int seed : {3, 4}) {
      pair.backward(Data(group, uneven(group), seed));
      pair.check();
    }
  });
}

TEST_CASE("a loss over gathered features, also through a second wrapped module") {
  on_every_group([](ProcessGroup& group) {
    Pair pair(group, false, {.bucket_bytes = 1});
    nn::Linear head(3, 2);
    head.to(DType::float64);
    DistributedDataParallel wrapped_head(head, group);
    nn::Linear plain_head = nn::clone(head);
    const Data data(group, uneven(group));
    const auto contrast = [](const Tensor& z) {
      return cross_entropy(matmul(z, z.transpose(0, 1)), arange(z.size(0)));
    };
    contrast(plain_head(pair.plain.forward(data.x))).backward();
    contrast(wrapped_head(group.all_gather(pair.ddp(data.own(data.x))))).backward();
    pair.check();
    CHECK(allclose(head.weight.grad(), plain_head.weight.grad()));
  });
}

TEST_CASE("one rank validates and saves alone, and that does not change the next step") {
  on_every_group([](ProcessGroup& group) {
    Pair pair(group, true);
    const Data data(group, uneven(group));
    if (group.rank() == 0) {
      pair.net.eval();
      pair.plain.eval();
      CHECK(allclose(pair.ddp(data.x), pair.plain.forward(data.x)));  // recorded, but never differentiated
      CHECK(pair.net.state_dict().size() == pair.plain.state_dict().size());
      pair.net.train();
      pair.plain.train();
    }
    pair.backward(data);
    pair.check();
  });
}

TEST_CASE("loss: the mean over the counted targets of all ranks, under either reduction") {
  on_every_group([](ProcessGroup& group) {
    for (const Reduction reduction : {Reduction::mean, Reduction::sum}) {
      Pair pair(group, true, {.reduction = reduction});
      const Data data(group, uneven(group));
      // With several ranks, all of rank 0's targets are ignored.
      const Tensor classes = masked_fill(argmax(data.y, 1), arange(data.y.size(0)) < (group.size() > 1 ? 4 : 1), -100);
      const Tensor expected = cross_entropy(pair.plain.forward(data.x), classes);
      const Tensor loss = pair.ddp.loss(cross_entropy, data.own(data.x), data.own(classes));
      CHECK(loss.item() == doctest::Approx(expected.item()).epsilon(1e-10));
      expected.backward();
      loss.backward();
      pair.check();
    }
  });
}

TEST_CASE("Reduction::sum adds the ranks' losses unweighted") {
  on_every_group([](ProcessGroup& group) {
    Pair pair(group, true, {.reduction = Reduction::sum});
    const Data data(group, uneven(group));
    mse_loss(pair.plain.forward(data.x), data.y, {Reduction::sum}).backward();
    mse_loss(pair.ddp(data.own(data.x)), data.own(data.y), {Reduction::sum}).backward();
    pair.check();
  });
}

TEST_CASE("without sync_batch_norm each rank normalizes its own rows") {
  on_threads(2, [](ProcessGroup& group) {
    Pair pair(group, true, {.sync_batch_norm = false});
    const Data data(group, uneven(group));
    CHECK(allclose(pair.ddp(data.own(data.x)), pair.plain.forward(data.own(data.x))));
  });
}

TEST_CASE("models that differ, no_sync on one rank, and BatchNorm layers out of step are named") {
  on_threads(2, [](ProcessGroup& group) {
    nn::Linear layer(3, 10 + 2 * group.rank());
    CHECK_ERROR(DistributedDataParallel(layer, group), "weight", "[10, 3]", "[12, 3]");

    struct Branches : nn::Module {
      nn::BatchNorm1d left{2}, right{2};
      SHOAL_MODULE(left, right)
      Tensor forward(const Tensor& x, bool go_left) { return go_left ? left(x) : right(x); }
    } branches;
    DistributedDataParallel ddp(branches, group);
    CHECK_ERROR(ddp(randn({3, 2}), group.rank() == 0), "left.running_mean", "right.running_mean");
    const Tensor loss = sum(ddp(randn({3, 2}), true));
    const auto deferred = [&] {
      const auto no_sync = ddp.no_sync();
      loss.backward();
    };
    CHECK_ERROR(group.rank() == 0 ? deferred() : loss.backward(), "4 of them under no_sync", "0 of them");
  });
}

TEST_CASE("one module wrapped by two ranks is an Error" * doctest::skip(launched())) {
  nn::Linear shared(2, 2);
  const auto wrap = [&](ProcessGroup& group) { DistributedDataParallel(shared, group); };
  CHECK_ERROR(on_threads(2, wrap), "already wrapped by another rank", "clone()");
}

TEST_CASE("check_sync names the first parameter that differs, by however little") {
  on_threads(3, [](ProcessGroup& group) {
    Pair pair(group);
    if (group.rank() == 2) pair.net.extra.bias.detach()[5] += 1e-14;
    CHECK_ERROR(pair.ddp.check_sync(), "extra.bias differs between rank 0 and rank 2");
  });
}

TEST_CASE("dropout masks differ between ranks with one seed, and from call to call") {
  on_every_group([](ProcessGroup& group) {
    nn::Dropout dropout;
    DistributedDataParallel ddp(dropout, group);
    manual_seed(1);
    const Tensor masks = group.all_gather(ddp(ones({1, 200})));
    for (int rank = 1; rank < group.size(); ++rank) CHECK(!allclose(masks[rank], masks[0]));
    CHECK(!allclose(ddp(ones({1, 200}))[0], masks[group.rank()]));
  });
}
