// A model's state through files: tied weights, a checkpoint that fits in part, and resuming a run.
#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "examples/models/transformer.h"
#include "tests/check.h"
#include "tests/golden/folder.h"
#include "tests/scratch.h"

namespace shoal {
namespace {

struct Tied : nn::Module {
  nn::Embedding tokens{5, 3};
  nn::Linear head{3, 5, {.bias = false}};
  SHOAL_MODULE(tokens, head)
  Tied() { head.weight = tokens.weight; }
  Tensor forward(const Tensor& ids) { return head(tanh(tokens(ids))); }
};

// The gradient must be the sum of those of two separate copies of the weight.
void check_tied(Tied& model) {
  const DeviceGuard guard(model.head.weight.device());
  const Tensor ids = tensor({0, 4, 4, 2});
  const Tensor next = tensor({1, 3, 0, 2});
  const Tensor table = model.tokens.weight.detach().clone().requires_grad_();
  const Tensor head = model.tokens.weight.detach().clone().requires_grad_();
  cross_entropy(linear(tanh(index_select(table, 0, ids)), head), next).backward();
  model.zero_grad();
  cross_entropy(model.forward(ids), next).backward();
  CHECK(model.parameters().size() == 1);
  CHECK(allclose(model.tokens.weight.grad(), table.grad() + head.grad(), 1e-5, 1e-6));
  CHECK(allclose(model.head.weight.grad(), model.tokens.weight.grad(), 0, 0));
}

std::vector<double> values_of(const StateDict& state) {
  std::vector<double> values;
  for (const auto& named : state) {
    for (const double value : named.second.to_vector<double>()) values.push_back(value);
  }
  return values;
}

TEST_CASE("an embedding tied to the output layer stays one tensor through to, clone, replicate, save and load") {
  manual_seed(1);
  Tied model;
  model.to(test::devices(2)[1]);
  check_tied(model);
  Tied copy = nn::clone(model);
  copy.to(DType::float64);
  check_tied(copy);
  for (const Tied& replica : parallel::replicate(model, test::devices(3))) CHECK(replica.parameters().size() == 1);

  const Scratch folder;
  save(model.state_dict(), folder / "tied");
  // Python's safetensors keeps only one name of a tied tensor.
  for (const char* dropped : {"", "head.weight", "tokens.weight"}) {
    StateDict state = load(folder / "tied");
    state.erase(dropped);
    Tied loaded;
    loaded.load_state_dict(state);
    CHECK(values_of(loaded.state_dict()) == values_of(model.state_dict()));
    check_tied(loaded);
  }
}

TEST_CASE("a transformer with tied embeddings gets one device's gradients from three, and never sees ahead") {
  manual_seed(2);
  models::Transformer model({.vocabulary = 7, .context = 5, .width = 8, .heads = 2});
  models::Transformer alone = nn::clone(model);
  const Tensor ids = randint(0, 7, {4, 5});
  parallel::DataParallel replicas(model, test::devices(3));
  sum(sin(replicas(ids))).backward();
  sum(sin(alone.forward(ids))).backward();
  for (std::size_t i = 0; i < model.parameters().size(); ++i) {
    CHECK(allclose(model.parameters()[i].grad(), alone.parameters()[i].grad(), 1e-4, 1e-4));
  }
  CHECK(allclose(model.forward(ids.narrow(1, 0, 3)), model.forward(ids).narrow(1, 0, 3), 1e-5, 1e-6));
}

TEST_CASE("a checkpoint that fits in part is an Error that lists every fault, and the model is unchanged") {
  nn::Sequential model(nn::Linear(2, 3), nn::Linear(3, 4));
  const std::vector<double> before = values_of(model.state_dict());
  StateDict state{{"0.weight", ones({3, 2})}, {"1.weight", ones({5, 3})}, {"1.bias", ones({4})}, {"2.bias", ones({1})}};
  CHECK_ERROR(model.load_state_dict(state), "0.bias", "2.bias", "1.weight", "[5, 3]", "[4, 3]");
  CHECK_THROWS_AS(model.load_state_dict(state, {.strict = false}), Error);
  CHECK(values_of(model.state_dict()) == before);

  state.erase("1.weight");
  const nn::LoadResult result = model.load_state_dict(state, {.strict = false});
  CHECK(std::ranges::is_permutation(result.missing, std::vector<std::string>{"0.bias", "1.weight"}));
  CHECK(result.unexpected == std::vector<std::string>{"2.bias"});
  CHECK(sum(model.state_dict().at("0.weight")).item() == 6);
}

TEST_CASE("an embedding index out of range is an Error with the index and the limit, and the program goes on") {
  nn::Embedding table(13, 2);
  for (const int index : {13, 57, -1}) {
    CHECK_ERROR(table(tensor({0, index})), "index " + std::to_string(index), "13 rows");
  }
  CHECK(table(tensor({12})).to_vector() == table.weight[12].to_vector());
}

// The recipe of docs/data.md, on a model whose steps depend on the data order, dropout and BatchNorm.
template <class Optimizer>
struct Run {
  nn::Sequential model{nn::Linear(3, 8), nn::BatchNorm1d(8), nn::Dropout(0.5), nn::Linear(8, 1)};
  Optimizer optimizer;
  data::DataLoader loader;
  std::int64_t step = 0;

  Run(const Tensor& x, const Tensor& y, const auto& options)
      : optimizer(model.parameters(), options), loader(x, y, {.batch_size = 4, .shuffle = true, .seed = 5}) {}

  void train_until(std::int64_t last) {
    while (true) {
      for (const data::Batch& batch : loader) {
        if (step == last) return;
        optimizer.zero_grad();
        mse_loss(model(batch.input), batch.target).backward();
        optimizer.step();
        optimizer.set_lr(optimizer.lr() * 0.9);
        ++step;
      }
    }
  }

  StateDict state() const {
    StateDict state{{"rng", get_rng_state()}, {"step", tensor({step})}};
    state.merge(add_prefix("model.", model.state_dict()));
    state.merge(add_prefix("optimizer.", optimizer.state_dict()));
    return state;
  }

  void resume(const StateDict& state) {
    model.load_state_dict(under_prefix("model.", state));
    optimizer.load_state_dict(under_prefix("optimizer.", state));
    set_rng_state(state.at("rng"));
    step = state.at("step").item<std::int64_t>();
    loader.set_epoch(step / loader.size(), step % loader.size());
  }
};

template <class Optimizer>
void check_resuming(const auto& options) {
  manual_seed(3);
  const Tensor x = randn({14, 3});
  const Tensor y = randn({14, 1});
  const auto start = [&](std::uint64_t seed) {
    manual_seed(seed);
    return Run<Optimizer>(x, y, options);
  };
  auto unbroken = start(4);
  unbroken.train_until(11);
  const std::vector<double> expected = values_of(unbroken.state());

  for (const std::int64_t stop : {0, 4, 6}) {  // before any step, between epochs, inside one
    const Scratch folder;
    auto stopped = start(4);
    stopped.train_until(stop);
    save(stopped.state(), folder / "checkpoint");
    auto resumed = start(99);
    resumed.resume(load(folder / "checkpoint"));
    resumed.train_until(11);
    CHECK(values_of(resumed.state()) == expected);
  }
}

TEST_CASE("a resumed run is bit for bit the run that never stopped") {
  check_resuming<optim::SGD>(optim::SGDOptions{.lr = 0.05, .momentum = 0.9});
  check_resuming<optim::AdamW>(optim::AdamWOptions{.lr = 0.05});
  check_resuming<optim::RMSprop>(optim::RMSpropOptions{.momentum = 0.9, .centered = true});
  check_resuming<optim::Adadelta>(optim::AdadeltaOptions{});
}

// Version 0.1.0 wrote the file: an optimizer's state, and its three parameters then and after two more steps in which
// the gradient is the parameter's sine. No option is at its default, and the parameters have had 3, 2 and 0 steps.
template <class Optimizer>
void check_stored(const std::string& kind) {
  const StateDict file = under_prefix(kind + ".", load(GOLDEN_DIR "/../data/optimizers-0.1.0.safetensors"));
  const StateDict stored = under_prefix("optimizer.", file);
  std::vector<Tensor> parameters;
  for (const auto& named : under_prefix("before.", file))
    parameters.push_back(named.second.to(test::device()).requires_grad_());
  Optimizer optimizer(parameters);
  optimizer.load_state_dict(stored);
  const StateDict again = optimizer.state_dict();
  CHECK(std::ranges::equal(again, stored, [](const auto& a, const auto& b) { return a.first == b.first; }));
  CHECK(values_of(again) == values_of(stored));
  for (int step = 0; step < 2; ++step) {
    for (const Tensor& parameter : parameters) parameter.set_grad(sin(parameter.detach()));
    optimizer.step();
  }
  for (const int i : {0, 1, 2}) CHECK_CLOSE(parameters.at(i), file.at("after." + std::to_string(i)));
}

TEST_CASE("optimizer state from version 0.1.0 opens whole, is saved as it was, and resumes") {
  check_stored<optim::SGD>("sgd");
  check_stored<optim::Adam>("adam");
  check_stored<optim::AdamW>("adamw");
}

}  // namespace
}  // namespace shoal
