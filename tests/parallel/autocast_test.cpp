// Autocast under each strategy, and bfloat16 between ranks.
#include "tests/check.h"

using namespace shoal;

namespace {

nn::Sequential model_for_images() {
  manual_seed(3);
  return nn::Sequential(nn::Conv2d(2, 4, 3), nn::ReLU(), nn::Flatten(), nn::Linear(16, 12), nn::LayerNorm(12),
                        nn::Tanh(), nn::Linear(12, 3));
}

Tensor gradients_of(const nn::Module& model) {
  std::vector<Tensor> all;
  for (const Tensor& parameter : model.parameters()) all.push_back(parameter.grad().flatten().to("cpu"));
  return cat(all);
}

// Uneven on two devices.
struct Problem {
  Tensor x = randn({9, 2, 4, 4}), y = randint(0, 3, {9});
  Tensor mixed = on_one_device(true), plain = on_one_device(false);

  Tensor on_one_device(bool on) const {
    nn::Sequential model = model_for_images();
    const Autocast autocast(on);
    cross_entropy(model(x), y).backward();
    return gradients_of(model);
  }
  // Float32's gradient would fail this.
  void check(const nn::Module& model) const {
    CHECK(norm(gradients_of(model) - mixed).item() < 0.5 * norm(plain - mixed).item());
  }
};

}  // namespace

TEST_CASE("DataParallel under Autocast gives one device's gradients") {
  const Problem problem;
  const Autocast autocast;
  for (const bool gathers : {false, true}) {
    nn::Sequential model = model_for_images();
    parallel::DataParallel wrapper(model, test::devices(2));
    (gathers ? cross_entropy(wrapper(problem.x), problem.y) : wrapper.loss(cross_entropy, problem.x, problem.y))
        .backward();
    problem.check(model);
  }
}

TEST_CASE("a pipeline under Autocast gives one device's gradients, with checkpoints too") {
  const Problem problem;
  const Autocast autocast;
  for (const bool checkpoint : {false, true}) {
    nn::Sequential model = model_for_images();
    parallel::Pipeline pipeline(model, test::devices(2), {.micro_batches = 2, .checkpoint = checkpoint});
    pipeline.forward_backward(cross_entropy, problem.x, problem.y);
    problem.check(model);
  }
}

TEST_CASE("ranks inherit Autocast, and give one device's gradients") {
  const Problem problem;
  std::vector<nn::Sequential> models{model_for_images(), model_for_images()};
  const Autocast autocast;
  parallel::spawn(test::devices(2), [&](parallel::ProcessGroup& group) {
    const auto own = [&](const Tensor& all) {
      return all.narrow(0, group.rank() * 5, 5 - group.rank()).to(group.device());
    };
    models[group.rank()].to(group.device());
    parallel::DistributedDataParallel wrapper(models[group.rank()], group);
    cross_entropy(wrapper(own(problem.x)), own(problem.y)).backward();
  });
  for (const nn::Sequential& model : models) problem.check(model);
}

TEST_CASE("gradients that travel as bfloat16 are close to the exact ones, and the same on every rank") {
  for (const std::int64_t width : {3, 300}) {  // a small bucket takes another way
    const Tensor x = randn({6, width}), y = randn({6, width});
    nn::Linear whole(width, width);
    mse_loss(whole(x), y).backward();
    std::vector<Tensor> found(3);
    parallel::spawn(test::devices(3), [&](parallel::ProcessGroup& group) {
      const auto own = [&](const Tensor& all) { return all.narrow(0, group.rank() * 2, 2).to(group.device()); };
      nn::Linear model(width, width);
      model.load_state_dict(whole.state_dict());
      parallel::DistributedDataParallel wrapper(model, group, {.bfloat16_gradients = true});
      mse_loss(wrapper(own(x)), own(y)).backward();
      found[group.rank()] = gradients_of(model);
    });
    CHECK(found[0].dtype() == DType::float32);
    CHECK_CLOSE(found[0], found[0].to(DType::bfloat16), 0);
    CHECK_CLOSE(found[0], found[2], 0);
    CHECK(norm(found[0] - gradients_of(whole)).item() < 0.01 * norm(found[0]).item());
  }
}

TEST_CASE("a gradient that accumulates over passes is not rounded to bfloat16 in each") {
  for (const bool some_deferred : {false, true}) {
    parallel::spawn(test::devices(2), [&](parallel::ProcessGroup& group) {
      nn::Linear model(1, 1);
      parallel::DistributedDataParallel wrapper(model, group, {.bfloat16_gradients = true});
      const auto pass = [&](double value) { mean(wrapper(full({2, 1}, value * (1 + 2 * group.rank())))).backward(); };
      pass(512);
      for (int i = 0; i < 4; ++i) {  // 1024 + 1 is 1024 in bfloat16
        if (some_deferred) {
          const auto deferred = wrapper.no_sync();
          pass(0);
        }
        pass(0.5);
      }
      CHECK(model.weight.grad().item() == 1028);
    });
  }
}

TEST_CASE("collectives take bfloat16, and round a sum once") {
  parallel::spawn(test::devices(3), [](parallel::ProcessGroup& group) {
    for (const std::int64_t size : {3, 30'000}) {
      const auto own = [&] { return full({size}, group.rank() == 0 ? 256 : 1, {.dtype = DType::bfloat16}); };
      const Tensor total = own(), most = own(), shared = own();  // 256 + 1 is 256 in bfloat16
      group.all_reduce(total);
      group.all_reduce(most, parallel::ReduceOp::max);
      group.broadcast(shared, 1);
      const Tensor piece = group.reduce_scatter(own()), gathered = group.all_gather(own());
      CHECK_CLOSE(total, full({size}, 258.0), 0);
      CHECK_CLOSE(most, full({size}, 256.0), 0);
      CHECK_CLOSE(shared, ones({size}), 0);
      CHECK_CLOSE(piece, full({size / 3}, 258.0), 0);
      CHECK_CLOSE(gathered.flatten(), cat({full({size}, 256.0), ones({2 * size})}), 0);
      const Tensor received = group.send_recv(own(), (group.rank() + 1) % 3, (group.rank() + 2) % 3);
      CHECK_CLOSE(received, full({size}, group.rank() == 1 ? 256.0 : 1.0), 0);
      for (const Tensor& result : {piece, gathered, received, group.all_sum(own())})
        CHECK(result.dtype() == DType::bfloat16);
    }
  });
}
