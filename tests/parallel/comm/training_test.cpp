// Whole training runs on a group: the data loader, resuming, failures halfway, and what the recorder hears.
#include <condition_variable>
#include <mutex>

#include "engine/runtime/recorder.h"
#include "tests/parallel/comm/groups.h"

using namespace shoal;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;

namespace {

class Log : public detail::Listener {
 public:
  struct Entry {
    detail::Activity activity;
    std::string name;
    std::size_t bytes;
    bool to_peer;
  };
  void begin(const detail::Event& event) override {
    const std::lock_guard lock(mutex_);
    entries_.push_back({event.activity, std::string(event.name), event.bytes, event.peer.has_value()});
    changed_.notify_all();
  }
  void end() override {}

  bool wait_for(detail::Activity activity) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, std::chrono::seconds(60), [&] {
      return std::any_of(entries_.begin(), entries_.end(),
                         [&](const Entry& entry) { return entry.activity == activity; });
    });
  }
  std::size_t bytes(detail::Activity activity, bool to_peer) {
    const std::lock_guard lock(mutex_);
    std::size_t total = 0;
    for (const Entry& entry : entries_)
      total += entry.activity == activity && entry.to_peer == to_peer ? entry.bytes : 0;
    return total;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Entry> entries_;
};

struct Listening {
  Listening() { detail::add_listener(log); }
  Listening(const Listening&) = delete;
  Listening& operator=(const Listening&) = delete;
  ~Listening() { detail::remove_listener(log.get()); }
  std::shared_ptr<Log> log = std::make_shared<Log>();
};

// Everything that a run needs to go on, made as a user's program would make it.
struct Run {
  Run(const ProcessGroup& group, const Tensor& inputs, const Tensor& targets)
      : ddp(model, group, {.bucket_bytes = 64}),
        loader(inputs, targets, {.batch_size = 4, .shuffle = true, .rank = group.rank(), .world_size = group.size()}) {}
  void epoch() {
    for (const data::Batch& batch : loader) {
      optimizer.zero_grad();
      ddp.loss(mse_loss, batch.input, batch.target).backward();
      optimizer.step();
    }
  }
  nn::Sequential model{nn::Linear(3, 6), nn::BatchNorm1d(6), nn::Dropout(0.3), nn::Linear(6, 1)};
  DistributedDataParallel<nn::Sequential> ddp;
  optim::Adam optimizer{model.parameters()};
  data::DataLoader loader;
};

}  // namespace

TEST_CASE("10 samples: each once per epoch over all ranks, in a new order, with exact counts") {
  on_every_group([](ProcessGroup& group) {
    data::DataLoader loader(arange(10), arange(10),
                            {.batch_size = 3, .shuffle = true, .rank = group.rank(), .world_size = group.size()});
    std::vector<std::vector<std::int64_t>> orders;
    for (int epoch = 0; epoch < 3; ++epoch) {
      std::vector<Tensor> seen;
      Tensor hits = tensor({0});
      for (const data::Batch& batch : loader) {
        seen.push_back(group.all_gather(batch.input));
        hits += sum(batch.target < 4);
      }
      group.all_reduce(hits);
      CHECK(hits.item() == 4);
      std::vector<std::int64_t> order = cat(seen).to_vector<std::int64_t>();
      CHECK(std::count(orders.begin(), orders.end(), order) == 0);
      orders.push_back(order);
      std::sort(order.begin(), order.end());
      CHECK((order == std::vector<std::int64_t>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}));
    }
  });
}

TEST_CASE("every rank resumes from rank 0's state, and goes on bit for bit") {
  on_every_group([](ProcessGroup& group) {
    manual_seed(3);
    const Tensor inputs = randn({10, 3}), targets = randn({10, 1});
    Run unbroken(group, inputs, targets);
    unbroken.epoch();
    const auto of_rank_0 = [&](StateDict state) {
      for (auto& entry : state) group.broadcast(entry.second = entry.second.detach().clone());
      return state;
    };
    const StateDict weights = of_rank_0(unbroken.model.state_dict());
    const StateDict moments = of_rank_0(unbroken.optimizer.state_dict());
    const StateDict random = of_rank_0({{"state", get_rng_state()}});
    unbroken.epoch();

    manual_seed(77 + group.rank());
    Run resumed(group, inputs, targets);
    resumed.model.load_state_dict(weights);
    resumed.optimizer.load_state_dict(moments);
    set_rng_state(random.at("state"));
    resumed.loader.set_epoch(1);
    resumed.epoch();
    const StateDict expected = unbroken.model.state_dict();
    for (const auto& entry : resumed.model.state_dict()) CHECK_CLOSE(entry.second, expected.at(entry.first), 0);
    CHECK(!allclose(weights.at("0.weight"), expected.at("0.weight")));
  });
}

TEST_CASE("a DataParallel inside the wrapped module still gives the gradient of one device") {
  struct Inner : nn::Module {
    nn::Sequential layers{nn::Linear(3, 4), nn::Tanh(), nn::Linear(4, 2)};
    SHOAL_MODULE(layers)
    Tensor forward(const Tensor& x) { return parallel::data_parallel(layers, x, {x.device(), "cpu:11"}); }
  };
  on_threads(2, [](ProcessGroup& group) {
    manual_seed(0);
    Inner model;
    nn::Sequential plain = nn::clone(model.layers);
    DistributedDataParallel ddp(model, group, {.bucket_bytes = 1});
    const Tensor x = randn({8, 3});
    mean(plain(x)).backward();
    mean(ddp(group.rank() == 0 ? x.narrow(0, 0, 5) : x.narrow(0, 5, 3))).backward();
    for (std::size_t i = 0; i < 4; ++i) CHECK_CLOSE(model.parameters()[i].grad(), plain.parameters()[i].grad());
  });
}

TEST_CASE("a backward pass that fails on every rank leaves the next one right") {
  on_every_group([](ProcessGroup& group) {
    nn::Sequential model(nn::Linear(2, 2), nn::Linear(2, 1));
    DistributedDataParallel ddp(model, group, {.bucket_bytes = 1});
    HookHandle hook = model.parameters()[0].register_hook([](const Tensor&) -> Tensor { throw Error("hook failed"); });
    CHECK_ERROR(mean(ddp(ones({2, 2}))).backward(), "hook failed");
    hook.remove();
    model.zero_grad();
    mean(ddp(ones({2, 2}))).backward();
    CHECK_CLOSE(model.parameters()[3].grad(), ones({1}));
  });
}

TEST_CASE("a rank that runs out of memory inside a collective is named by the others") {
  if (!test::distinct(2)) return;
  on_threads(2, [](ProcessGroup& group) {
    const Tensor part = ones({1 << 16});
    if (group.rank() == 0) {
      CHECK_ERROR(group.all_gather(part), "rank 1 failed in all_gather");
      return;
    }
    set_memory_limit(group.device(), memory_stats(group.device()).allocated + 1024);
    CHECK_THROWS_AS(group.all_gather(part), OutOfMemory);
    set_memory_limit(group.device(), 0);
  });
}

TEST_CASE("the last layer's bucket is under way before the first layer's gradient is computed") {
  const Listening listening;
  on_threads(2, [&](ProcessGroup& group) {
    nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4));
    DistributedDataParallel ddp(model, group, {.bucket_bytes = 80});
    model.parameters()[0].register_hook([&](const Tensor&) {
      CHECK(listening.log->wait_for(detail::Activity::bucket));
      return Tensor();
    });
    sum(ddp(ones({1, 4}))).backward();
  });
}

TEST_CASE("N ranks send 2 (N - 1) times the gradient's bytes, once for any number of no_sync passes" *
          doctest::skip(launched())) {
  for (const int ranks : {2, 3, 7}) {
    const Listening listening;
    parallel::spawn(cpu_devices(ranks), [](ProcessGroup& group) {
      nn::Linear model(10, 10);
      DistributedDataParallel ddp(model, group);
      for (int pass = 0; pass < 3; ++pass) {
        const auto no_sync = ddp.no_sync();
        sum(ddp(ones({1, 10}))).backward();
      }
      sum(ddp(ones({1, 10}))).backward();
    });
    CHECK(listening.log->bytes(detail::Activity::bucket, false) == ranks * 440);
    CHECK(listening.log->bytes(detail::Activity::collective, true) == 2 * (ranks - 1) * 440);
  }
}
