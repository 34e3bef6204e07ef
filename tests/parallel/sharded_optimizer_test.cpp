// ShardedOptimizer against the plain optimizers on one device.
#include "parallel/sharded_optimizer.h"

#include <memory>

#include "tests/check.h"
#include "tests/parallel/random_model.h"

using namespace shoal;
using parallel::ProcessGroup;
using parallel::ShardedOptimizer;

namespace {

const TensorOptions doubles{.dtype = DType::float64};
const optim::AdamOptions adam{.lr = 0.01, .eps = 1e-3, .weight_decay = 0.1};  // eps keeps rounding from growing

// Plain without a group.
std::unique_ptr<optim::Optimizer> make_optimizer(unsigned kind, const nn::Module& model, const ProcessGroup* group) {
  const auto make = [&]<class Plain>(auto options) -> std::unique_ptr<optim::Optimizer> {
    if (group) return std::make_unique<ShardedOptimizer>(model.parameters(), *group, options);
    return std::make_unique<Plain>(model.parameters(), options);
  };
  if (kind == 0) return make.operator()<optim::SGD>(optim::SGDOptions{.lr = 0.05});
  if (kind == 1) return make.operator()<optim::SGD>(optim::SGDOptions{.lr = 0.05, .momentum = 0.9, .nesterov = true});
  if (kind == 2) return make.operator()<optim::Adam>(adam);
  return make.operator()<optim::AdamW>(optim::AdamWOptions{.lr = 0.01, .eps = 1e-3});
}

void check_same(const StateDict& actual, const StateDict& expected, double tolerance = 1e-9) {
  REQUIRE(actual.size() == expected.size());
  for (const auto& entry : expected) {
    CAPTURE(entry.first);
    CHECK_CLOSE(actual.at(entry.first), entry.second, tolerance);
  }
}

Tensor rows_of(const Tensor& batch, const ProcessGroup& group) {
  const std::int64_t first = batch.size(0) * group.rank() / group.size();
  return batch.narrow(0, first, batch.size(0) * (group.rank() + 1) / group.size() - first);
}

// Runs its layers under a checkpoint, if asked.
struct Wrapped : nn::Module {
  nn::Sequential layers;
  bool checkpoint = false;
  SHOAL_MODULE(layers)
  Tensor forward(const Tensor& x) {
    return checkpoint ? autograd::checkpoint([this](const Tensor& h) { return layers(h); }, x) : layers(x);
  }
};

struct Run {
  StateDict model, optimizer;
};

// Three steps with clipping and a falling rate, from `start` if it is given. With no ranks: plain, on one device.
Run train(unsigned seed, int ranks, const Run* start = nullptr) {
  std::vector<Run> ends(std::max(ranks, 1));
  const auto body = [&](const ProcessGroup* group) {
    const test::Problem problem = test::random_problem(seed);
    Wrapped model;
    model.layers = problem.model;
    model.checkpoint = group && seed % 8 < 4;
    const auto optimizer = make_optimizer(seed % 4, model, group);
    if (start) model.load_state_dict(start->model);
    if (start) optimizer->load_state_dict(start->optimizer);
    std::optional<parallel::DistributedDataParallel<Wrapped>> wrapper;
    if (group) wrapper.emplace(model, *group);
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad();
      (group ? wrapper->loss(problem.criterion, rows_of(problem.input, *group), rows_of(problem.target, *group))
             : problem.criterion(model.forward(problem.input), problem.target))
          .backward();
      optim::clip_grad_norm_(model.parameters(), 0.2);
      optimizer->step();
      optimizer->set_lr(optimizer->lr() * 0.8);
    }
    if (group) wrapper->check_sync();
    ends[group ? group->rank() : 0] = {model.state_dict(), optimizer->state_dict()};
  };
  ranks == 0 ? body(nullptr) : parallel::spawn(test::devices(ranks), [&](ProcessGroup& group) { body(&group); });
  for (const Run& end : ends) check_same(end.optimizer, ends[0].optimizer, 0);
  return ends[0];
}

// A step whose gradient is the parameter's sine, on every rank alike.
void step_on_sine(optim::Optimizer& optimizer, const std::vector<Tensor>& parameters) {
  optimizer.zero_grad();
  for (const Tensor& parameter : parameters) parameter.set_grad(sin(parameter.detach()));
  optimizer.step();
}

// `script` with a sharded Adam on each rank must leave the parameters and the state that it does with a plain one.
void check_like_plain(int ranks, const std::function<std::vector<Tensor>()>& make,
                      const std::function<void(optim::Optimizer&, const std::vector<Tensor>&)>& script) {
  const auto outcome = [&](optim::Optimizer&& optimizer, const std::vector<Tensor>& parameters) {
    script(optimizer, parameters);
    StateDict state = optimizer.state_dict();
    for (std::size_t i = 0; i < parameters.size(); ++i) state["parameter " + std::to_string(i)] = parameters[i];
    return state;
  };
  std::vector<StateDict> outcomes(ranks);
  parallel::spawn(test::devices(ranks), [&](ProcessGroup& group) {
    const std::vector<Tensor> own = make();
    outcomes[group.rank()] = outcome(ShardedOptimizer(own, group, adam), own);
  });
  const std::vector<Tensor> plain = make();
  const StateDict expected = outcome(optim::Adam(plain, adam), plain);
  for (const StateDict& actual : outcomes) check_same(actual, expected, 1e-6);
}

Tensor counting(const Shape& shape) { return cos(arange(zeros(shape).numel()) + 0.5).reshape(shape); }

}  // namespace

TEST_CASE("any model trains as on one device with sharded state, clipping and checkpoints") {
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const Run sharded = train(seed, 1 + static_cast<int>(seed % 5)), plain = train(seed, 0);
    check_same(sharded.model, plain.model);
    check_same(sharded.optimizer, plain.optimizer);
  }
}

TEST_CASE("a run that is saved on 4 ranks resumes on 3, or on the plain optimizer") {
  for (const unsigned seed : {1U, 2U, 7U}) {
    CAPTURE(seed);
    const Run saved = train(seed, 4), plain_half = train(seed, 0), expected = train(seed, 0, &plain_half);
    for (const Run& resumed : {train(seed, 3, &saved), train(seed, 0, &saved), train(seed, 2, &plain_half)}) {
      check_same(resumed.model, expected.model);
      check_same(resumed.optimizer, expected.optimizer);
    }
  }
}

TEST_CASE("more ranks than elements leave some shares empty") {
  const auto make = [] { return std::vector{counting({2}), counting({}), counting({0, 3})}; };
  check_like_plain(5, make, [](optim::Optimizer& optimizer, const std::vector<Tensor>& parameters) {
    step_on_sine(optimizer, parameters);
    optimizer.load_state_dict(optimizer.state_dict());
    step_on_sine(optimizer, parameters);
  });
}

TEST_CASE("parameters may be transposed, strided, elsewhere, listed twice, or at times without a gradient") {
  const auto make = [] {
    const Tensor twice = counting({5});
    return std::vector{twice, counting({3, 4}).transpose(0, 1), counting({4, 5}).narrow(1, 1, 3),
                       counting({7}).to("cpu:9"), twice};
  };
  check_like_plain(3, make, [](optim::Optimizer& optimizer, const std::vector<Tensor>& parameters) {
    step_on_sine(optimizer, {parameters[1], parameters[2]});
    step_on_sine(optimizer, parameters);
    StateDict state = optimizer.state_dict();
    for (auto& entry : state) entry.second = entry.second.contiguous();  // as a file gives it back
    optimizer.load_state_dict(state);
    step_on_sine(optimizer, {parameters[0], parameters[1], parameters[2]});
  });
}

TEST_CASE("groups keep their options, also when they join late or are loaded") {
  const auto make = [] { return std::vector{counting({5})}; };
  check_like_plain(3, make, [](optim::Optimizer& optimizer, const std::vector<Tensor>& parameters) {
    const std::vector all{parameters[0], counting({2, 2}), counting({7})};
    step_on_sine(optimizer, parameters);
    optimizer.set_lr(0.05);
    optimizer.add_param_group({all[1]}, {.lr = 0.2});
    optimizer.add_param_group({all[2]}, {.weight_decay = 0});
    step_on_sine(optimizer, all);
    StateDict state = optimizer.state_dict();
    state["param_group.2.lr_ratio"] = full({}, 8.0);
    optimizer.load_state_dict(state);
    optimizer.set_lr(0.1);
    for (int step = 0; step < 2; ++step) step_on_sine(optimizer, all);  // the second sees the first in its gradient
  });
  parallel::spawn(test::devices(2), [](ProcessGroup& group) {
    ShardedOptimizer optimizer({ones({4})}, group, {.lr = 1, .momentum = 0.9});
    optimizer.add_param_group({ones({3})}, {.lr = 2 + group.rank()});
    CHECK_ERROR(optimizer.step(), "parameter 1", "at lr 2", "at lr 3");
  });
}

TEST_CASE("RMSprop and Adadelta are sharded too") {
  const auto check = []<class Plain>(const auto& options) {
    const auto outcome = [](const auto& make) {
      const std::vector parameters{counting({2}), counting({4, 2}).transpose(0, 1)};
      auto optimizer = make(parameters);
      for (int step = 0; step < 3; ++step) step_on_sine(optimizer, parameters);
      return optimizer.state_dict();
    };
    const StateDict expected = outcome([&](const auto& all) { return Plain(all, options); });
    std::vector<StateDict> outcomes(3);
    parallel::spawn(test::devices(3), [&](ProcessGroup& group) {
      outcomes[group.rank()] = outcome([&](const auto& all) { return ShardedOptimizer(all, group, options); });
    });
    for (const StateDict& actual : outcomes) check_same(actual, expected, 1e-6);
  };
  check.operator()<optim::RMSprop>(optim::RMSpropOptions{.momentum = 0.5, .centered = true});
  check.operator()<optim::Adadelta>(optim::AdadeltaOptions{.eps = 0.1});
}

TEST_CASE("the optimizer follows a module that is converted between steps") {
  const auto make = [] { return std::vector<Tensor>{nn::Parameter(counting({4, 3}))}; };
  check_like_plain(2, make, [](optim::Optimizer& optimizer, const std::vector<Tensor>& parameters) {
    nn::Embedding owner(4, 3);
    static_cast<Tensor&>(owner.weight) = parameters[0];
    step_on_sine(optimizer, parameters);
    owner.to(DType::float64);
    step_on_sine(optimizer, parameters);
  });
}

TEST_CASE("a rank's Adam state is its share of the whole, also beside a frozen layer" *
          doctest::skip(!test::distinct(4))) {
  const test::Allow unlike_gradients("unwrapped_parameter");
  for (const int ranks : {2, 3, 4}) {
    std::vector<double> shares(ranks);
    parallel::spawn(test::devices(ranks), [&](ProcessGroup& group) {
      const nn::Sequential model(nn::Linear(50, 90), nn::Linear(90, 7), nn::Linear(7, 3), nn::Linear(3, 1));
      const std::vector<Tensor> all = model.parameters(), trained(all.begin() + 2, all.end());
      ShardedOptimizer optimizer(all, group, adam);
      const std::size_t before = memory_stats(group.device()).allocated;
      step_on_sine(optimizer, trained);
      optimizer.zero_grad();
      const double whole = 2 * sizeof(float) * (91 * 7 + 8 * 3 + 4);
      shares[group.rank()] = static_cast<double>(memory_stats(group.device()).allocated - before) / whole;
    });
    for (const double share : shares) CHECK(std::abs(share * ranks - 1) <= 0.05);
  }
}

TEST_CASE("ranks that differ get an Error that shows both sides") {
  const auto errors_of = [](const std::function<void(ProcessGroup&)>& body) {
    std::vector<std::string> errors(2);
    parallel::spawn(test::devices(2),
                    [&](ProcessGroup& group) { errors[group.rank()] = test::error_of([&] { body(group); }); });
    return errors;
  };
  const auto check_all = [](const std::vector<std::string>& errors, const std::vector<std::string>& words) {
    for (const std::string& error : errors) CHECK(test::lacking(error, words) == "");
  };
  check_all(errors_of([](ProcessGroup& group) {
              const std::vector parameters{ones({4}), ones({3})};
              ShardedOptimizer optimizer(parameters, group, adam);
              step_on_sine(optimizer, {parameters[group.rank()]});
            }),
            {"parameter 0", "with a gradient on rank 0", "without a gradient on rank 1"});
  check_all(errors_of([](ProcessGroup& group) { ShardedOptimizer({ones({4 + group.rank()})}, group, adam).step(); }),
            {"[4]", "[5]"});
  check_all(errors_of([](ProcessGroup& group) {
              const ShardedOptimizer optimizer({ones({4})}, group, adam);
              group.rank() == 0 ? static_cast<void>(optimizer.state_dict()) : group.barrier();
            }),
            {"state_dict", "barrier"});
  check_all(errors_of([](ProcessGroup& group) {
              const std::vector parameters{ones({4})};
              (group.rank() == 0 ? ShardedOptimizer(parameters, group, adam)
                                 : ShardedOptimizer(parameters, group, optim::SGDOptions{}))
                  .step();
            }),
            {"Adam", "SGD"});
}

TEST_CASE("a step on gradients from no_sync is an Error, until they are summed") {
  parallel::spawn(test::devices(2), [](ProcessGroup& group) {
    nn::Linear model(3, 2);
    parallel::DistributedDataParallel replica(model, group);
    ShardedOptimizer optimizer(model.parameters(), group, optim::SGDOptions{.lr = 0.5});
    const Tensor before = model.weight.detach().clone();
    {
      const auto guard = replica.no_sync();
      sum(replica(full({1, 3}, 1.0 + group.rank()))).backward();
    }
    CHECK_ERROR(optimizer.step(), "gradient of parameter 0", "no_sync");
    CHECK_CLOSE(model.weight, before);
    for (const Tensor& parameter : model.parameters()) group.all_reduce(parameter.grad());
    optimizer.step();
    CHECK_CLOSE(model.weight, before - 0.5 * 1.5);
  });
}

TEST_CASE("a state that does not fit is an Error, and changes nothing") {
  const std::vector other{ones({2, 3}, doubles)};
  optim::Adam source(other, {.lr = 0.5});
  step_on_sine(source, other);
  const StateDict misfit = source.state_dict();
  const auto make = [] { return std::vector{counting({3, 2})}; };
  check_like_plain(2, make, [&](optim::Optimizer& optimizer, const std::vector<Tensor>& parameters) {
    step_on_sine(optimizer, parameters);
    CHECK_ERROR(optimizer.load_state_dict(misfit), "state.0.exp_avg", "[2, 3]", "[3, 2]");
    CHECK(optimizer.lr() == adam.lr);
    step_on_sine(optimizer, parameters);
  });
}
