// Groups of parameters, against one optimizer for each group.
#include "tests/check.h"

using namespace shoal;

namespace {

std::vector<Tensor> four_parameters() {
  manual_seed(0);
  return {randn({3}), randn({2, 2}), randn({5}), randn({1})};
}

void step_on_sine(optim::Optimizer& optimizer, const std::vector<Tensor>& parameters) {
  for (const Tensor& parameter : parameters) parameter.set_grad(sin(parameter.detach()));
  optimizer.step();
}

template <class Optimizer, class Options>
void check_groups(Options options) {
  options.lr = 0.1;
  options.weight_decay = 0.2;
  const std::vector<Tensor> own = four_parameters(), apart = four_parameters();
  Optimizer grouped({own[0]}, options);
  grouped.add_param_group({own[1], own[2], own[1]}, {.lr = 0.3});
  grouped.add_param_group({}, {.lr = 7});
  std::vector<Optimizer> each{Optimizer({apart[0]}, options), Optimizer({apart[1], apart[2]}, options)};
  const auto step_at = [&](Optimizer& optimizer, double lr) {
    optimizer.set_lr(lr);
    step_on_sine(optimizer, own);
    for (std::size_t i = 0; i < each.size(); ++i) {
      each[i].set_lr(i == 1 ? 3 * lr : lr);
      step_on_sine(each[i], apart);
    }
  };
  step_at(grouped, 0.1);
  step_at(grouped, 0);

  // A group may join late, and the ratios outlast a rate of 0.
  grouped.add_param_group({own[3]}, {.weight_decay = 0});
  options.weight_decay = 0;
  each.push_back(Optimizer({apart[3]}, options));
  step_at(grouped, 0.05);

  Optimizer resumed({own[0]});
  resumed.add_param_group({own[1], own[2]}, {.weight_decay = 9});
  resumed.add_param_group({});
  resumed.add_param_group({own[3]}, {.lr = 9});
  resumed.load_state_dict(grouped.state_dict());
  step_at(resumed, 0.2);
  for (std::size_t i = 0; i < own.size(); ++i) CHECK_CLOSE(own[i], apart[i]);
}

// As a program that knows nothing of groups has it.
struct Signs : optim::Optimizer {
  Signs(std::vector<Tensor> parameters, double lr) : Optimizer(std::move(parameters), lr) {}
  void step() override {
    for (const Tensor& parameter : parameters()) parameter.detach() -= lr() * sign(parameter.grad());
  }
};

struct GroupedSigns : Signs {
  using Signs::Signs;
  void accept_group(const std::vector<Tensor>& /*parameters*/, optim::ParamGroupOptions /*options*/) override {}
  void step() override {
    for (std::size_t i = 0; i < parameters().size(); ++i)
      parameters()[i].detach() -= group_options(i).lr.value_or(lr()) * sign(parameters()[i].grad());
  }
};

}  // namespace

TEST_CASE("each group steps as an optimizer of its own would, through a schedule and through saved state") {
  check_groups<optim::SGD>(optim::SGDOptions{.momentum = 0.9});
  check_groups<optim::Adam>(optim::AdamOptions{});
  check_groups<optim::AdamW>(optim::AdamWOptions{});
  check_groups<optim::RMSprop>(optim::RMSpropOptions{.momentum = 0.5, .centered = true});
  check_groups<optim::Adadelta>(optim::AdadeltaOptions{.eps = 0.1});
}

TEST_CASE("a group or a state that is refused changes nothing") {
  const Tensor first = ones({1}), second = ones({2});
  optim::SGD plain({first}, {.lr = 0}), grouped({first}, {.lr = 0.5});
  CHECK_ERROR(plain.add_param_group({second}, {.lr = 0.1}), "ratio", "above 0");
  CHECK_ERROR(grouped.add_param_group({second, first}), "[1]", "another group");
  CHECK_ERROR(grouped.add_param_group({second}, {.lr = -1}), "learning rate is -1");
  CHECK_ERROR(grouped.add_param_group({second}, {.weight_decay = -2}), "weight decay is -2");
  CHECK_ERROR(grouped.add_param_group({ones({1}).requires_grad_() * 2}), "not a leaf");
  grouped.add_param_group({second}, {.lr = 2});

  CHECK_ERROR(plain.load_state_dict(grouped.state_dict()), "[0, 1]", "at [0]", "add_param_group");
  CHECK_ERROR(grouped.load_state_dict(plain.state_dict()), "parameters [0]", "at [0, 1]");
  StateDict damaged = grouped.state_dict();
  damaged["lr"] = full({}, 9.0);
  damaged["param_group.1.lr_ratio"] = full({}, -1.0);
  CHECK_ERROR(grouped.load_state_dict(damaged), "param_group.1.lr_ratio is -1");
  second.set_grad(ones({2}));
  grouped.step();
  CHECK_CLOSE(second, -ones({2}));
}

TEST_CASE("a program's own optimizer takes groups only if it says so") {
  const Tensor first = ones({1}), second = ones({1});
  Signs plain({first}, 0.25);
  CHECK_ERROR(plain.add_param_group({second}), "accept_group");
  step_on_sine(plain, {first, second});
  CHECK((first.item() == 0.75 && second.item() == 1));
  GroupedSigns grouped({first}, 0.25);
  grouped.add_param_group({second}, {.lr = 1});
  grouped.set_lr(0.125);
  step_on_sine(grouped, {first, second});
  CHECK((first.item() == 0.625 && second.item() == 0.5));
}
