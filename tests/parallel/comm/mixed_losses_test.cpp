// DistributedDataParallel on losses of several terms and on gradients of several passes: exact, or an Error.
#include "tests/parallel/comm/pair.h"

using namespace shoal;
using namespace shoal::test::wrapped;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;

TEST_CASE("a mean that is added to loss() is weighted by rows, from its output or from the bare module") {
  on_every_group([](ProcessGroup& group) {
    Pair pair(group);
    const Data a(group, uneven(group), 1), b(group, uneven(group), 2), c(group, uneven(group, 1), 3);
    const auto plain = [&](const Data& data) { return mse_loss(pair.plain.forward(data.x), data.y); };
    Tensor output;
    const auto keeping = [&](const Tensor& result, const Tensor& target) { return mse_loss(output = result, target); };
    const auto joined = [&](const Data& data) { return pair.ddp.loss(keeping, data.own(data.x), data.own(data.y)); };

    (plain(a) + mean(pow(pair.plain.forward(a.x), 2))).backward();
    Tensor loss = joined(a);
    (loss + mean(pow(output, 2))).backward();
    pair.check();

    (plain(a) + plain(b)).backward();
    (joined(a) + mse_loss(pair.net.forward(b.own(b.x)), b.own(b.y))).backward();
    pair.check();

    (plain(a) + plain(c) + mean(pow(pair.plain.forward(c.x), 2))).backward();  // c is dealt unlike a
    loss = joined(a);
    loss = loss + joined(c);
    (loss + mean(pow(output, 2))).backward();
    pair.check();

    (plain(a) + plain(c)).backward();
    loss = joined(a);
    (loss + joined(c)).backward();
    pair.check();

    (plain(a) + plain(c) + mean(pow(pair.plain.forward(a.x), 2))).backward();
    loss = joined(a) + mse_loss(pair.ddp(c.own(c.x)), c.own(c.y));
    (loss + mean(pow(output, 2))).backward();
    pair.check();
  });
}

TEST_CASE("an input that needs a gradient, but comes from no other call, counts its rows") {
  on_threads(2, [](ProcessGroup& group) {
    Pair pair(group);
    const Data a(group, {2, 5}, 1), b(group, {5, 2}, 2);
    const Tensor delta = zeros({3}, {.dtype = DType::float64, .requires_grad = true});
    const auto perturbed = [&] { return mse_loss(pair.ddp(b.own(b.x) + delta), b.own(b.y)); };
    (mse_loss(pair.plain.forward(a.x), a.y) + mse_loss(pair.plain.forward(b.x), b.y)).backward();
    (pair.ddp.loss(mse_loss, a.own(a.x), a.own(a.y)) + perturbed()).backward();
    pair.check();
    (mse_loss(pair.plain.forward(a.x), a.y) + mse_loss(pair.plain.forward(b.x), b.y)).backward();
    (mse_loss(pair.ddp(a.own(a.x)), a.own(a.y)) + perturbed()).backward();
    pair.check();
  });
}

TEST_CASE("an optimizer step on gradients from no_sync is told at once, however small") {
  on_threads(2, [](ProcessGroup& group) {
    Pair pair(group);
    optim::SGD optimizer(pair.net.parameters(), {.lr = 1e-7});
    const Data data(group, uneven(group));
    for (int step = 0; step < 4; ++step) {
      pair.backward(data);
      optimizer.step();
      optimizer.zero_grad();
    }
    {
      const auto no_sync = pair.ddp.no_sync();
      pair.backward(data);
      CHECK_ERROR(optimizer.step(), "not yet summed", "no_sync");
    }
  });
}

TEST_CASE("gradients from before the wrapping are kept if the ranks agree on them, and else are an Error") {
  on_threads(2, [](ProcessGroup& group) {
    Net plain = make_net(0, false), net = make_net(0, false);
    const Data data(group, {5, 2});
    const auto backward = [&](auto& ddp) { mse_loss(ddp(data.own(data.x)), data.own(data.y)).backward(); };
    mse_loss(net.forward(data.own(data.x)), data.own(data.y)).backward();
    {
      DistributedDataParallel first(net, group);
      for (int attempt = 0; attempt < 2; ++attempt)
        CHECK_ERROR(backward(first), "earlier gradient of conv.weight differs", "zero_grad()");
      net.zero_grad();
      backward(first);
    }
    {
      DistributedDataParallel second(net, group);  // leaves its gradient unsummed, for the next wrapper
      const auto no_sync = second.no_sync();
      backward(second);
    }
    DistributedDataParallel third(net, group);
    backward(third);
    (mse_loss(plain.forward(data.x), data.y) * 3).backward();
    CHECK_CLOSE(net.conv.weight.grad(), plain.conv.weight.grad(), 1e-10);
  });
}
