// autograd::checkpoint against the same computation without it.
#include <memory>

#include "tests/check.h"
#include "tests/parallel/random_model.h"

using namespace shoal;
using autograd::checkpoint;

namespace {

const TensorOptions doubles{.dtype = DType::float64};
const TensorOptions tracked{.dtype = DType::float64, .requires_grad = true};

// Runs its layers under `depth` levels of checkpoints, each of which halves them.
struct Nested : nn::Module {
  Nested(nn::Sequential all, int levels) : layers(std::move(all)), depth(levels) {}
  nn::Sequential layers;
  int depth;
  SHOAL_MODULE(layers)

  Tensor forward(const Tensor& x) { return run(x, 0, layers.size(), depth); }
  Tensor run(const Tensor& x, std::size_t first, std::size_t count, int levels) {
    if (levels == 0) return layers.slice(first, count)(x);
    const auto halves = [this, first, count, levels](const Tensor& h) {
      return run(run(h, first, count / 2, levels - 1), first + count / 2, count - count / 2, levels - 1);
    };
    return checkpoint(halves, x);
  }
};

void check_same(const nn::Module& model, const nn::Module& reference, double tolerance) {
  const StateDict state = model.state_dict();
  for (const auto& entry : reference.state_dict()) {
    CAPTURE(entry.first);
    CHECK_CLOSE(state.at(entry.first), entry.second, tolerance);
    CHECK(test::gradient_difference(state.at(entry.first), entry.second, tolerance) == "");
  }
}

nn::Sequential noisy_layers() {
  nn::Sequential layers(nn::Linear(3, 8), nn::Dropout(), nn::BatchNorm1d(8), nn::Tanh(), nn::Linear(8, 8),
                        nn::BatchNorm1d(8), nn::Dropout(0.2), nn::Linear(8, 3));
  layers.to(DType::float64);
  return layers;
}

std::size_t allocated() { return memory_stats(test::device()).allocated; }

}  // namespace

TEST_CASE("checkpoints, nested or not, change no bit of any model's gradients and statistics") {
  const test::Deterministic repeatable;
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const test::Problem problem = test::random_problem(seed);
    Nested plain(problem.model, 0), model(nn::clone(problem.model), 1 + static_cast<int>(seed % 3));
    const Tensor x = problem.input.clone().requires_grad_(seed % 2 == 0);
    const Tensor plain_x = problem.input.clone().requires_grad_(seed % 2 == 0);
    problem.criterion(plain.forward(plain_x), problem.target).backward();
    problem.criterion(model.forward(x), problem.target).backward();
    CHECK(model.parameters()[0].grad().defined());
    check_same(model, plain, 0);
    CHECK(test::gradient_difference(x, plain_x, 0) == "");
  }
}

TEST_CASE("the second run has the same dropout masks, and leaves the generator and BatchNorm alone") {
  const nn::Sequential start = noisy_layers();
  const Tensor x = randn({6, 3}, doubles);
  std::vector<Nested> models;
  std::vector<Tensor> draws;
  for (const int depth : {0, 1, 3}) {
    manual_seed(3);
    Nested& model = models.emplace_back(nn::clone(start), depth);
    const Tensor first = model.forward(x), second = model.forward(x * 2);
    (mse_loss(first, x) + mse_loss(second, rand({6, 3}, doubles))).backward();
    draws.push_back(rand({4}));
    CHECK_CLOSE(draws.back(), draws[0], 0);
    CHECK(model.state_dict().at("layers.2.num_batches_tracked").item() == 2);
    check_same(model, models[0], 0);
  }
}

TEST_CASE("an integer input, a captured result and a body that saves nothing all get their gradients") {
  const Tensor table = randn({4, 2}, tracked), scale = randn({2}, tracked), ids = tensor({3, 0, 3});
  const auto loss = [&](const std::vector<Tensor>& inputs) {
    const auto body = [rows = inputs[0], factor = exp(inputs[1])](const Tensor& indices) {
      return tanh(index_select(rows, 0, indices) * factor);
    };
    return checkpoint([](const Tensor& h) { return h; }, checkpoint(body, ids));
  };
  CHECK_NOTHROW(autograd::gradcheck(loss, {table, scale}));
}

TEST_CASE("the body runs once more, and only if a gradient needs it") {
  int runs = 0;
  const auto body = [&](const Tensor& h) { return ++runs, sin(sin(h)); };
  const Tensor x = full({3}, 0.5, tracked);
  {
    const NoGrad no_grad;
    CHECK(!checkpoint(body, x).requires_grad());
  }
  CHECK(checkpoint(body, x.detach()).numel() == 3);
  CHECK(runs == 2);

  const Tensor loss = sum(checkpoint(body, x));
  loss.backward({}, {.retain_graph = true});
  loss.backward();
  CHECK(runs == 4);
  CHECK_CLOSE(x.grad(), full({3}, 2 * std::cos(std::sin(0.5)) * std::cos(0.5), doubles), 1e-12);
  CHECK_ERROR(loss.backward(), "freed this graph", "retain_graph");
}

TEST_CASE("a hook inside the body is called once") {
  int calls = 0;
  const auto body = [&](const Tensor& x) {
    const Tensor h = x * x;
    h.register_hook([&](const Tensor& grad) { return ++calls, grad * 10; });
    return h * h;
  };
  const Tensor x = full({1}, 2, tracked);
  checkpoint(body, x).backward();
  CHECK(calls == 1);
  CHECK(x.grad().item() == 320);
}

TEST_CASE("under DataParallel it equals one device, BatchNorm included, after the wrapper has gone") {
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const test::Problem problem = test::random_problem(seed);
    const std::vector<Device> devices = test::devices(2 + static_cast<int>(seed % 3));
    Nested plain(problem.model, 0), model(nn::clone(problem.model), 1 + static_cast<int>(seed / 3 % 3));
    problem.criterion(plain.forward(problem.input), problem.target).backward();
    const Tensor loss =
        seed % 2 == 0 ? parallel::DataParallel(model, devices).loss(problem.criterion, problem.input, problem.target)
                      : problem.criterion(parallel::data_parallel(model, problem.input, devices), problem.target);
    loss.backward();
    check_same(model, plain, 1e-9);
  }
}

TEST_CASE("inside and around replicas it repeats their dropout masks") {
  const nn::Sequential start = noisy_layers();
  const Tensor x = randn({7, 3}, doubles);
  std::vector<Nested> models;
  for (const int variant : {0, 1, 2, 3}) {
    manual_seed(4);
    Nested& model = models.emplace_back(nn::clone(start), variant % 2);
    const auto spread = [&](const Tensor& h) { return tanh(parallel::data_parallel(model, h, test::devices(3))); };
    mse_loss(variant < 2 ? spread(x) : checkpoint(spread, x), x).backward();
    check_same(model, models[0], 1e-12);
  }
}

TEST_CASE("under DistributedDataParallel it repeats each rank's dropout masks") {
  const nn::Sequential start = noisy_layers();
  const Tensor x = randn({7, 3}, doubles);
  std::vector<Nested> models;
  for (const int depth : {0, 2}) {
    std::vector<Nested> copies{{nn::clone(start), depth}, {nn::clone(start), depth}, {nn::clone(start), depth}};
    parallel::spawn(test::devices(3), [&](parallel::ProcessGroup& group) {
      manual_seed(4);
      parallel::DistributedDataParallel wrapper(copies[group.rank()], group, {.bucket_bytes = 64});
      const Tensor rows = x.narrow(0, 4 * (group.rank() % 2), std::vector{4, 3, 0}[group.rank()]).to(group.device());
      mse_loss(wrapper(rows), rows).backward();
    });
    models.push_back(copies[2]);
  }
  check_same(models[1], models[0], 1e-12);
}

TEST_CASE("16 blocks in 4 checkpoints need at most half the memory, and leave none behind") {
  nn::Sequential model;
  for (int i = 0; i < 16; ++i) model.push_back(nn::Sequential(nn::Linear(8, 8), nn::GELU()));
  const Tensor x = randn({512, 8});
  const auto forward = [&](bool checkpoints) {
    Tensor h = x;
    for (std::size_t group = 0; group < 4; ++group) {
      const auto body = [&model, group](const Tensor& input) { return model.slice(4 * group, 4)(input); };
      h = checkpoints ? checkpoint(body, h) : body(h);
    }
    return sum(h);
  };
  forward(false).backward();
  const std::size_t at_rest = allocated();
  std::vector<double> peaks;
  for (const bool checkpoints : {false, true}) {
    reset_peak_memory(test::device());
    const Tensor loss = forward(checkpoints);
    loss.backward();
    peaks.push_back(static_cast<double>(memory_stats(test::device()).peak - at_rest));
    CHECK(allocated() == at_rest + sizeof(float));
  }
  MESSAGE("of the plain peak: ", peaks[1] / peaks[0]);
  CHECK(peaks[1] <= 0.5 * peaks[0]);
  forward(true);  // a graph that is dropped without a backward pass
  CHECK(allocated() == at_rest);
}

TEST_CASE("a body that differs on its second run is an Error") {
  const Tensor x = randn({5, 3}, tracked);
  using Body = std::function<Tensor(const Tensor&)>;
  const Body first = [](const Tensor& h) { return sin(sin(h * 2)); };
  const std::vector<Body> seconds{[](const Tensor& h) { return sin(h * 2); },
                                  [](const Tensor& h) { return sin(sin(sin(h * 2))); },
                                  [](const Tensor& h) { return sin(sin(h.narrow(0, 0, 2) * 2)); },
                                  [](const Tensor& h) { return sin(sin(h.to(DType::float32) * 2)); },
                                  [](const Tensor& h) { return sin(sin(h * 3)); },
                                  [](const Tensor& h) { return sin(cos(h * 2)); }};
  for (const Body& second : seconds) {
    Body body = first;
    const Tensor loss = sum(checkpoint([&](const Tensor& h) { return body(h); }, x));
    body = second;
    CHECK_ERROR(loss.backward(), "checkpoint", "when it ran again");
  }

  nn::BatchNorm1d norm(3);
  norm.to(DType::float64);
  const Tensor loss = sum(checkpoint([&](const Tensor& h) { return norm(h * 3 + 1); }, x));
  norm.eval();
  CHECK_ERROR(loss.backward(), "checkpoint", "eval()");
}

TEST_CASE("a body whose output is empty, NaN or infinite is not mistaken for one that differs") {
  for (const Tensor& values : {zeros({0, 3}), tensor({-1.0, 0.0, 2.0})}) {
    const Tensor x = values.clone().requires_grad_();
    sum(checkpoint([](const Tensor& h) { return log(h); }, x)).backward();
    CHECK_CLOSE(x.grad(), 1 / values);
  }
}

TEST_CASE("a change in place between the two runs is an Error") {
  for (const int changed : {0, 1, 2}) {
    CAPTURE(changed);
    nn::Linear layer(3, 3);
    const Tensor x = randn({4, 3}, {.requires_grad = true});
    const Tensor loss = sum(checkpoint([&](const Tensor& h) { return sin(layer(h + 1)); }, x));
    std::vector<Tensor>{x, layer.weight, layer.bias}[changed].detach() += 1;
    CHECK_ERROR(loss.backward(), "changed");
  }
}

TEST_CASE("a body that throws in either run leaves the thread as it was") {
  const Tensor x = full({1}, 3, tracked);
  int runs_left = 0;
  const auto body = [&](const Tensor& h) {
    if (runs_left-- == 0) throw Error("broken body");
    return h * h;
  };
  CHECK_ERROR(checkpoint(body, x), "broken body");
  runs_left = 1;
  const Tensor loss = checkpoint(body, x);
  CHECK_ERROR(loss.backward({}, {.retain_graph = true}), "broken body");
  loss.backward();
  CHECK(x.grad().item() == 6);
  CHECK_ERROR(checkpoint(nullptr, x), "body is empty");
}
