// Modules as values, and optimizers against their formulas.
#include <sstream>

#include "tests/check.h"

using namespace shoal;

namespace {

struct Block : nn::Module {
  nn::Linear fc{2, 2};
  std::optional<nn::BatchNorm1d> norm;
  SHOAL_MODULE(fc, norm)
  Tensor forward(const Tensor& x) { return fc(x); }
};

struct Net : nn::Module {
  nn::Parameter scale = ones({1});
  std::vector<Block> blocks = std::vector<Block>(2);
  Tensor counter = full({}, 0);
  SHOAL_MODULE(scale, blocks, counter)
};

}  // namespace

TEST_CASE("members are named by their paths, in the order listed") {
  Net net;
  net.blocks[1].norm.emplace(2);
  std::string names;
  for (const auto& named : net.named_parameters()) names += named.first + " ";
  CHECK(names ==
        "scale blocks.0.fc.weight blocks.0.fc.bias blocks.1.fc.weight blocks.1.fc.bias blocks.1.norm.weight "
        "blocks.1.norm.bias ");
  CHECK(net.state_dict().size() == 11);
  CHECK(net.modules().size() == 6);
  net.eval();
  CHECK_FALSE(net.blocks[1].norm->training());
}

TEST_CASE("a buffer whose elements share memory cannot be loaded into") {
  Net net;
  net.counter = zeros({1}).expand({2});
  CHECK_ERROR(net.load_state_dict({{"counter", ones({2})}}, {.strict = false}), "counter", "expand()");
}

TEST_CASE("a module prints its tree and its parameter count") {
  std::ostringstream text;
  text << nn::Sequential(Block(), nn::ReLU());
  CHECK(text.str() ==
        "Sequential(\n  0: Block(\n    fc: Linear(weight: [2, 2], bias: [2])\n  )\n  1: ReLU()\n)\n6 parameters");
}

TEST_CASE("a copy shares tensors, a clone does not, and listing two copies is an error") {
  const Block block;
  Block copy, own = nn::clone(block);
  copy = block;
  nn::init::constant_(block.fc.bias, 3);
  CHECK_CLOSE(copy.fc.bias, full({2}, 3.0));
  CHECK(amax(own.fc.bias).item() < 1);
  CHECK(own.fc.bias.requires_grad());
  CHECK(nn::Sequential(block, own).parameters().size() == 4);
  CHECK_ERROR(nn::Sequential(block, copy).parameters(), "0.fc.weight", "1.fc.weight", "clone");

  struct Wider : Block {};
  const Wider wider;
  CHECK_ERROR(nn::clone<Block>(wider), "Wider", "Block");
  struct Borrower : nn::Module {
    explicit Borrower(Block& lent) : block(lent) {}
    Block& block;
    SHOAL_MODULE(block)
  };
  Block lent;
  CHECK_ERROR(nn::clone(Borrower(lent)), "block.fc.weight", "by value");
}

TEST_CASE("to() keeps an optimizer's handles, gradients and state good") {
  const auto train = [](bool move) {
    manual_seed(0);
    nn::Linear model(3, 2);
    optim::Adam adam(model.parameters(), {.lr = 0.1});
    Tensor x = randn({4, 3});
    for (int step = 0; step < 3; ++step) {
      adam.zero_grad();
      sum(tanh(model(x))).backward();
      if (move && step == 1) {
        model.to("cpu:3");
        model.to(DType::float64);
        x = x.to("cpu:3").to(DType::float64);
      }
      adam.step();
    }
    return Tensor(model.weight);
  };
  const Tensor moved = train(true);
  CHECK((moved.device() == Device("cpu:3") && moved.dtype() == DType::float64));
  CHECK_CLOSE(moved, train(false));
}

TEST_CASE("SGD and Adam follow their formulas, and skip a parameter without a gradient") {
  const Tensor p = ones({1}, {.requires_grad = true}), idle = ones({1}, {.requires_grad = true});
  optim::SGD sgd({p, idle, p}, {.lr = 0.1, .momentum = 0.5, .weight_decay = 1});
  p.set_grad(ones({1}));
  sgd.step();  // velocity 2
  sgd.step();  // velocity 1 + 1.8
  CHECK(p.item() == doctest::Approx(1 - 0.2 - 0.28));
  CHECK(idle.item() == 1);

  optim::Adam adam({p}, {.lr = 0.01});
  p.set_grad(full({1}, -40.0));
  adam.step();  // the first step is lr, whatever the gradient's size
  CHECK(p.item() == doctest::Approx(0.53));
}

TEST_CASE("an optimizer refuses what it could not train") {
  const Tensor p = ones({1}, {.requires_grad = true});
  CHECK_ERROR(optim::SGD({}), "empty");
  CHECK_ERROR(optim::SGD({p * 2}), "not a leaf");
  CHECK_ERROR(optim::SGD({p}, {.lr = -1}), "-1");
  CHECK_ERROR(optim::SGD({p}, {.nesterov = true}), "momentum");
  CHECK_ERROR(optim::Adam({p}, {.beta2 = 1}), "beta2", "below 1");
  CHECK_ERROR(optim::Adam({p}).load_state_dict(optim::AdamW({p}).state_dict()), "AdamW's");
  CHECK_ERROR(optim::Adam({p}).load_state_dict(optim::SGD({p}).state_dict()), "kind of optimizer");
}
