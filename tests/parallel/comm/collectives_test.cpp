// The collectives, against closed forms. The same bodies run over threads, Gloo and NCCL.
#include <atomic>
#include <cmath>
#include <thread>

#include "engine/autograd/graph.h"
#include "tests/parallel/comm/groups.h"

using namespace shoal;
using namespace std::chrono_literals;
using parallel::ProcessGroup;
using parallel::ReduceOp;

namespace {

// Element i is formula(i).
Tensor table(const Shape& shape, const std::function<double(std::int64_t)>& formula, DType dtype = DType::float32) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  std::vector<double> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = formula(i);
  return tensor(values, shape).to(dtype);
}

bool same(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype() && a.to_vector<double>() == b.to_vector<double>();
}

// 0 + 1 + ... + (n - 1)
int triangle(int n) { return n * (n - 1) / 2; }

}  // namespace

TEST_CASE("all_reduce: every operation, dtype and size, also fewer elements than ranks") {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size(), r = group.rank();
    for (const DType dtype : {DType::float32, DType::float64, DType::int64, DType::uint8}) {
      for (const std::int64_t count : {1, 3, 29}) {
        const auto check = [&](ReduceOp op, const std::function<double(std::int64_t)>& expected) {
          const Tensor values = table(
              {count}, [&](auto i) { return i + (r + i) % n; }, dtype);
          group.all_reduce(values, op);
          CHECK(same(values, table({count}, expected, dtype)));
        };
        check(ReduceOp::sum, [&](auto i) { return n * i + triangle(n); });
        check(ReduceOp::max, [&](auto i) { return i + n - 1; });
        check(ReduceOp::min, [&](auto i) { return i; });
      }
    }
    const Tensor large = table({300001}, [&](auto i) { return i % 1000 + 2 * r; });
    group.all_reduce(large, ReduceOp::mean);
    CHECK(allclose(large, table({300001}, [&](auto i) { return i % 1000 + n - 1; })));
  });
}

TEST_CASE("all_reduce: all ranks get the same bits, and NaN is kept") {
  on_every_group([](ProcessGroup& group) {
    manual_seed(group.rank());
    const Tensor values = randn({1, 101});
    group.all_reduce(values);
    CHECK(same(group.all_gather(values), values.expand({group.size(), 101})));
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::max, ReduceOp::min}) {
      const Tensor peaks =
          tensor({group.rank() == group.size() - 1 ? NAN : 1.0F, group.rank() == 0 ? NAN : 1.0F, 0.0F});
      group.all_reduce(peaks, op);
      CHECK((peaks == peaks).to_vector<bool>() == std::vector{false, false, true});
    }
  });
}

TEST_CASE("all_reduce: small and large buffers are summed in the ring's order" *
          doctest::skip(test::devices(1).front().is_cuda())) {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size();
    for (const std::int64_t each : {3, 9000}) {
      manual_seed(7);
      const Tensor terms = randn({n, n, each}), own = terms[group.rank()].clone();
      group.all_reduce(own);
      for (int piece = 0; piece < n; ++piece) {
        Tensor expected = terms[(piece + 1) % n][piece];
        for (int step = 2; step <= n; ++step) expected = expected + terms[(piece + step) % n][piece];
        CHECK(same(own[piece], expected));
      }
    }
  });
}

TEST_CASE("all_reduce of views, large integers, booleans and empty tensors") {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size(), r = group.rank();
    // Odd ranks hold the same values in another order in memory.
    const Tensor values = table({2, 3}, [&](auto i) { return i + r; });
    const Tensor view = r % 2 == 0 ? values : values.transpose(0, 1).contiguous().transpose(0, 1);
    group.all_reduce(view);
    CHECK(same(view, table({2, 3}, [&](auto i) { return n * i + triangle(n); })));

    const Tensor whole = ones({2, 3});
    group.all_reduce(whole.narrow(1, 1, 1));
    CHECK(same(whole, table({2, 3}, [&](auto i) { return i % 3 == 1 ? n : 1; })));

    const std::int64_t big = (std::int64_t{1} << 55) + 1;
    const Tensor integers = tensor({big});
    group.all_reduce(integers);
    CHECK(integers.item<std::int64_t>() == n * big);

    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::max, ReduceOp::min}) {
      const Tensor flags = tensor({true, false, r == 0});
      group.all_reduce(flags, op);
      CHECK(same(flags, tensor({true, false, op != ReduceOp::min || n == 1})));
    }
    group.all_reduce(zeros({0, 3}));

    const Tensor elsewhere = ones({2}, {.device = "cpu:9"});
    group.all_reduce(elsewhere);
    CHECK(same(elsewhere, full({2}, 1.0 * n)));
  });
}

TEST_CASE("all_reduce_async: several at once keep their order among other calls") {
  on_every_group([](ProcessGroup& group) {
    const Tensor first = ones({5000}), second = full({2, 2}, 2.0).transpose(0, 1), third = ones({1}),
                 dropped = ones({1});
    parallel::Work early = group.all_reduce_async(first), late = group.all_reduce_async(second, ReduceOp::mean);
    group.all_reduce(third);
    late.wait();
    late.wait();
    early.wait();
    static_cast<void>(group.all_reduce_async(dropped));
    CHECK(same(first, full({5000}, 1.0 * group.size())));
    CHECK(allclose(second, full({2, 2}, 2.0)));
    CHECK(third.item() == group.size());
    CHECK(dropped.item() == group.size());
  });
}

TEST_CASE("all_reduce_async returns before the other ranks have called it") {
  std::atomic<bool> returned = false;
  on_threads(2, [&](ProcessGroup& group) {
    if (group.rank() == 1) returned.wait(false);
    const Tensor value = ones({1});
    parallel::Work work = group.all_reduce_async(value);
    returned = true;
    returned.notify_all();
    work.wait();
    CHECK(value.item() == 2);
  });
}

TEST_CASE("all_sum: leaves its argument alone, and gives it the sum of the ranks' gradients") {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size(), r = group.rank();
    const Tensor values = table({3, 2}, [&](auto i) { return i + r; }).transpose(0, 1);
    Tensor term = values.clone().requires_grad_(r != 1);  // rank 1's is a constant, yet it must join the backward pass
    const Tensor total = group.all_sum(term);
    CHECK(same(total, table({3, 2}, [&](auto i) { return n * i + triangle(n); }).transpose(0, 1)));
    CHECK(same(term, values));
    (sum(total * total) * (r + 1)).backward();
    if (r != 1) CHECK(same(term.grad(), total * 2 * triangle(n + 1)));
    CHECK(same(group.all_sum(tensor({r == 0, false})), tensor({true, false})));
    CHECK(group.all_sum(ones({}, {.device = "cpu:9"})).device() == Device("cpu:9"));
  });
}

TEST_CASE("broadcast: from every root, into views and parameters") {
  on_every_group([](ProcessGroup& group) {
    for (int root = 0; root < group.size(); ++root) {
      Tensor weight = table({3, 2}, [&](auto i) { return i + 10 * group.rank(); }).transpose(0, 1).detach();
      group.broadcast(weight.requires_grad_(), root);
      CHECK(same(weight, table({3, 2}, [&](auto i) { return i + 10 * root; }).transpose(0, 1)));
      const Tensor flag = tensor({group.rank() == root});
      group.broadcast(flag, root);
      CHECK(flag.item<bool>());
    }
  });
}

TEST_CASE("all_gather: rank r gives r rows, and gets back the sum of the gradients for them") {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size(), r = group.rank();
    Tensor part = table({r, 2}, [&](auto i) { return 2 * triangle(r) + i; });
    part.requires_grad_(r != 0 || n == 1);  // rank 0's empty part is a constant, yet it must join the backward pass
    const Tensor whole = group.all_gather(part);
    CHECK(same(whole, table({triangle(n), 2}, [](auto i) { return i; })));
    (sum(whole * whole) * (r + 1)).backward();
    if (r != 0) CHECK(same(part.grad(), part * 2 * triangle(n + 1)));
  });
}

TEST_CASE("reduce_scatter: rows are dealt evenly, and every rank gets the whole gradient") {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size(), r = group.rank();
    const std::int64_t rows = 5 / n + (r < 5 % n ? 1 : 0), first = 5 / n * r + std::min(r, 5 % n);
    Tensor whole = table({5, 2}, [&](auto i) { return i + r; });
    const Tensor total = table({5, 2}, [&](auto i) { return n * i + triangle(n); });
    const Tensor own = group.reduce_scatter(whole.requires_grad_());
    CHECK(same(own, total.narrow(0, first, rows)));
    CHECK(same(whole, table({5, 2}, [&](auto i) { return i + r; })));
    sum(own * own).backward();
    CHECK(same(whole.grad(), total * 2));
  });
}

TEST_CASE("the engine knows a collective's node, and a tensor that the ranks have made whole") {
  on_threads(2, [](ProcessGroup& group) {
    const Tensor x = ones({2}, {.requires_grad = true});
    for (const Tensor& result : {group.all_sum(x), group.all_gather(x), group.reduce_scatter(x)}) {
      CHECK(detail::impl(result).edge.node->kind == detail::NodeKind::collective);
    }
    const Tensor summed = ones({2}), later = ones({2}), copied = ones({2});
    for (const Tensor& term : {summed, later, copied}) detail::impl(term).storage->is_partial = true;
    group.all_reduce(summed, ReduceOp::mean);
    group.all_reduce_async(later).wait();
    group.broadcast(copied);
    for (const Tensor& whole : {summed, later, copied}) CHECK(!detail::is_partial(whole));
  });
}

TEST_CASE("send and recv: the shape and dtype travel with the tensor") {
  on_every_group([](ProcessGroup& group) {
    for (const Tensor& sent :
         {arange(6).reshape({2, 3}).transpose(0, 1), full({}, 2.5), zeros({0, 4}), tensor({true})}) {
      const Tensor held = group.rank() == 0 ? sent : group.recv(group.rank() - 1);
      if (group.rank() + 1 < group.size()) group.send(held, group.rank() + 1);
      CHECK(same(held, sent));
      CHECK(held.device() == group.device());
    }
  });
}

TEST_CASE("send_recv: a ring turns, also when one rank uses send and recv instead") {
  on_every_group([](ProcessGroup& group) {
    const int n = group.size(), r = group.rank(), next = (r + 1) % n, previous = (r + n - 1) % n;
    const Tensor own = full({r + 1}, 1.0 * r), expected = full({previous + 1}, 1.0 * previous);
    CHECK(same(group.send_recv(own, next, previous), expected));
    if (n == 1) return;
    for (const bool send_first : {true, false}) {
      if (r == 0 && send_first) group.send(own, next);
      CHECK(same(r == 0 ? group.recv(previous) : group.send_recv(own, next, previous), expected));
      if (r == 0 && !send_first) group.send(own, next);
    }
  });
}

TEST_CASE("send_recv: ranks that have never met swap large tensors, some by send and recv") {
  on_every_group([](ProcessGroup& whole) {
    const int n = whole.size(), r = whole.rank(), next = (r + 1) % n, previous = (r + n - 1) % n;
    if (n == 1) return;
    const auto own = [](int rank) { return full({rank == 3 ? 5 : 10000}, 1.0 * rank); };
    for (const bool send_first : {true, false}) {
      const ProcessGroup group = whole.split(0);
      if (r == 0 && send_first) group.send(own(r), next);
      CHECK(same(r == 0 ? group.recv(previous) : group.send_recv(own(r), next, previous), own(previous)));
      if (r == 0 && !send_first) group.send(own(r), next);
    }
  });
}

TEST_CASE("barrier: nobody passes before the last has come") {
  std::atomic<int> arrived = 0;
  on_threads(3, [&](ProcessGroup& group) {
    std::this_thread::sleep_for(10ms * group.rank());
    ++arrived;
    group.barrier();
    CHECK(arrived == 3);
  });
}

TEST_CASE("a disagreement is an Error on every rank that shows both sides, and the group goes on") {
  on_every_group([](ProcessGroup& group) {
    if (group.size() == 1) return;
    const bool odd_one = group.rank() == 1;
    const Tensor values = ones({10});
    CHECK_ERROR(group.all_reduce(ones({odd_one ? 12 : 10})), "[10]", "rank 1: all_reduce (sum) of float32 [12]");
    CHECK_ERROR(odd_one ? group.broadcast(values) : group.all_reduce(values), ": all_reduce", "rank 1: broadcast");
    CHECK_ERROR(group.all_reduce(odd_one ? values.to(DType::float64) : values), "float32", "float64");
    CHECK_ERROR(group.all_reduce(values, odd_one ? ReduceOp::max : ReduceOp::sum), "(sum)", "(max)");
    CHECK_ERROR(group.broadcast(values, odd_one ? 1 : 0), "from rank 0", "from rank 1");
    CHECK_ERROR(group.all_gather(ones({2, odd_one ? 4 : 3})), "rows [3]", "rows [4]");
    group.all_reduce(values);
    CHECK(same(values, full({10}, 1.0 * group.size())));
  });
}

TEST_CASE("transfers that can never meet are an Error at once") {
  on_threads(2, [](ProcessGroup& group) {
    CHECK_ERROR(group.send(ones({1}), 1 - group.rank()), "send to rank 0", "send to rank 1", "send_recv");
  });
  on_threads(3, [](ProcessGroup& group) {
    const auto call = [&] { group.rank() == 0 ? static_cast<void>(group.recv(1)) : group.barrier(); };
    CHECK_ERROR(call(), "rank 0: recv from rank 1", "rank 1: barrier");
  });
}

TEST_CASE("a disagreement in the background is reported even if nobody waits for it") {
  on_threads(2, [](ProcessGroup& group) {
    static_cast<void>(group.all_reduce_async(ones({group.rank() + 1})));
    CHECK_ERROR(group.barrier(), "[1]", "[2]");
  });
}

TEST_CASE("wrong arguments are named, and cost no collective") {
  on_every_group([](ProcessGroup& group) {
    const Tensor tracked = ones({2}, {.requires_grad = true});
    CHECK_ERROR(group.all_reduce(tracked * 2), "all_reduce", "all_sum", "detach()");
    CHECK_ERROR(group.all_reduce(ones({1}).expand({3})), "expanded");
    CHECK_ERROR(group.all_reduce(arange(3), ReduceOp::mean), "mean of int64");
    CHECK_ERROR(group.all_reduce(Tensor()), "undefined");
    CHECK_ERROR(group.broadcast(ones({1}), group.size()), "`root` is");
    CHECK_ERROR(group.all_gather(ones({})), "unsqueeze(0)");
    CHECK_ERROR(group.send(ones({1}), group.rank()), "this rank itself");
    CHECK_ERROR(group.recv(-1), "`from` is -1");
    group.barrier();
  });
}

TEST_CASE("a rank that has returned is named, and the group stays failed") {
  on_threads(3, [](ProcessGroup& group) {
    group.all_reduce(ones({100}));
    if (group.rank() == 2) return;
    CHECK_ERROR(group.all_reduce(ones({100})), "all_reduce: rank 2 has left");
    CHECK_ERROR(group.barrier(), "barrier: rank 2 has left");
  });
}

TEST_CASE("a rank that is busy elsewhere is named at the time-out") {
  std::atomic<bool> failed = false;
  const auto body = [&](ProcessGroup& group) {
    if (group.rank() == 1) failed.wait(false);
    CHECK_ERROR((group.barrier(), group.barrier()), "timed out after 1 s", "rank 1 did not make the call");
    failed = true;
    failed.notify_all();
  };
  on_threads(2, body, 1s);
}

TEST_CASE("spawn throws the first failure, not its echoes, and can be called again" * doctest::skip(launched())) {
  const auto body = [](ProcessGroup& group) {
    if (group.rank() == 2) throw OutOfMemory("no room");
    group.all_reduce(ones({3}));
  };
  CHECK(test::error_of([&] { on_threads(4, body); }) == "rank 2 on " + test::devices(4)[2].str() + ": no room");
  CHECK_THROWS_AS(on_threads(4, body), OutOfMemory);
}

TEST_CASE("spawn: ranks may share a device or mix kinds, and a handle is no use afterwards" *
          doctest::skip(launched())) {
  const Device device = test::devices(1).front();
  const std::vector<Device> devices{device, device, "cpu:5"};
  std::optional<ProcessGroup> kept;
  parallel::spawn(devices, [&](ProcessGroup& group) {
    CHECK(current_device() == devices[group.rank()]);
    const Tensor values = ones({7});
    group.all_reduce(values);
    CHECK(same(values, full({7}, 3.0)));
    if (group.rank() == 0) kept = group;
  });
  CHECK_ERROR(kept.value().barrier(), "has left");
  CHECK_ERROR(parallel::spawn({}, [](ProcessGroup&) {}), "list of devices is empty");
}
