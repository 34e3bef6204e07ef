// Sums, normalization, softmax and cross-entropy, on shapes that reach each path of their launchers. The expected
// values are the formulas, written with element-wise ops and sums in float64 on the CPU.
#include <algorithm>
#include <limits>

#include "tests/check.h"

using namespace shoal;

namespace {

using In = const std::vector<Tensor>&;
using Function = std::function<Tensor(In)>;

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr DType dtypes[] = {DType::float32, DType::bfloat16};

Tensor exact(const Tensor& x) { return x.detach().to("cpu").to(DType::float64); }

// The same values, `offset` elements past an aligned address.
Tensor placed(const Tensor& x, DType dtype, std::int64_t offset = 0) {
  const Tensor flat = cat({zeros({offset}), x.flatten()}).to(dtype);
  return flat.narrow(0, offset, x.numel()).reshape(x.shape());
}

// Each element may be off by one rounding to its dtype, and by `slack` of the largest, or of `scale` if that is more.
std::string error(const Tensor& actual, const Tensor& expected, double slack, double scale = 0) {
  if (actual.shape() != expected.shape()) return "the shapes differ";
  const std::vector<double> a = actual.to_vector<double>(), b = expected.to_vector<double>();
  const double rounding = actual.dtype() == DType::bfloat16 ? 0x1p-8 : 0x1p-24;
  double largest = scale;
  for (const double value : b) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const bool same = a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]));
    if (same || (std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= rounding * std::abs(b[i]) + slack * largest)) continue;
    std::ostringstream text;
    text.precision(9);
    text << "element " << i << " is " << a[i] << ", expected " << b[i] << "; ";
    return text.str();
  }
  return "";
}

// Of the result, and of each input's gradient. A parameter's is a sum of random terms, which may happen to cancel.
std::string errors(const Function& op, const Function& formula, In inputs, double slack = 3e-6) {
  std::vector<Tensor> own, wide;
  for (const Tensor& input : inputs) {
    own.push_back(input.detach().requires_grad_());
    wide.push_back(exact(input).requires_grad_());
  }
  const Tensor actual = op(own), expected = formula(wide), grad = randn(actual.shape()).to(actual.dtype());
  actual.backward(grad);
  expected.backward(exact(grad));
  std::string found = error(actual, expected, slack);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const double terms = static_cast<double>(inputs[0].numel()) / static_cast<double>(inputs[i].numel());
    const std::string wrong = error(own[i].grad(), wide[i].grad(), slack, i == 0 ? 0 : std::sqrt(terms));
    if (!wrong.empty()) found += "gradient " + std::to_string(i) + ": " + wrong;
  }
  return found;
}

Tensor standardized(const Tensor& x, const Dims& dims) {
  const Tensor centered = x - mean(x, dims, true);
  return centered / sqrt(mean(centered * centered, dims, true) + 1e-5);
}

Tensor log_shares(const Tensor& x) {
  const Tensor lowered = x - amax(x.detach(), -1, true);
  return lowered - log(sum(exp(lowered), -1, true));
}

Tensor by_rows(In x) { return layer_norm(x[0], x[1], x[2]); }
Tensor by_rows_formula(In x) { return standardized(x[0], -1) * x[1] + x[2]; }
Tensor by_columns(In x) { return batch_norm(x[0], {}, {}, x[1], x[2], {.training = true}); }
Tensor by_columns_formula(In x) { return standardized(x[0], 0) * x[1] + x[2]; }
Tensor by_groups(In x) { return group_norm(x[0], 2, x[1], x[2]); }
Tensor by_groups_formula(In x) {
  return standardized(x[0].reshape({x[0].size(0), 2, -1}), 2).reshape(x[0].shape()) * x[1].unsqueeze(1) +
         x[2].unsqueeze(1);
}

std::vector<Tensor> with_parameters(const Tensor& x) { return {x, randn({x.size(1)}), randn({x.size(1)})}; }

// Calls check(x) on random values of each shape and dtype, at an aligned address and past one.
void for_each_input(const std::vector<Shape>& shapes, const std::function<void(const Tensor&)>& check) {
  for (const Shape& shape : shapes) {
    for (const DType dtype : dtypes) {
      for (const int offset : {0, 3}) {
        INFO(shape, " of ", dtype, " at offset ", offset);
        check(placed(randn(shape), dtype, offset));
      }
    }
  }
}

// Fewer elements than a pack, rows that share a warp, a warp's, a block's, and more than its registers hold.
const std::vector<Shape> row_shapes{{9, 3}, {5, 24}, {3, 131}, {2, 768}, {3, 1100}, {2, 9001}};
// One chunk and several, with ragged last ones; columns that fill no pack, and more than one tile of them.
const std::vector<Shape> table_shapes{{7, 3}, {300, 1}, {41, 16}, {2500, 5}, {333, 64}, {9, 536}};

}  // namespace

TEST_CASE("sums and means of rows and of columns are rounded once") {
  for_each_input({{3, 5, 7}, {2, 2100, 8}, {2, 30, 137}}, [](const Tensor& x) {
    for (const Dims& dims : {Dims{1}, Dims{0, 1}, Dims{1, 2}})
      CHECK(error(sum(x, dims), sum(exact(x), dims), 1e-6) == "");
    CHECK(error(mean(x, 1), mean(exact(x), 1), 1e-6) == "");
  });
  for_each_input({{2, 70'001}}, [](const Tensor& x) { CHECK(error(sum(x, 1), sum(exact(x), 1), 1e-6) == ""); });
  const Tensor many = ones({70'001, 2}, {.dtype = DType::bfloat16});
  const Autocast autocast;
  CHECK(sum(many, 0).to_vector() == std::vector<float>{70'001, 70'001});
  CHECK(sum(many).item() == 140'002);
  CHECK_CLOSE(sum(many.narrow(0, 0, 0), 0), zeros({2}));
}

TEST_CASE("softmax and log_softmax follow their formulas") {
  for_each_input(row_shapes, [](const Tensor& x) {
    const Function plain = [](In t) { return softmax(t[0], 1); }, logs = [](In t) { return log_softmax(t[0], 1); };
    const Function shares = [](In t) { return exp(log_shares(t[0])); }, formula = [](In t) { return log_shares(t[0]); };
    if (x.dtype() == DType::bfloat16) {
      CHECK(error(plain({x}), shares({exact(x)}), 0x1p-20) == "");
      CHECK(error(logs({x}), formula({exact(x)}), 0x1p-20) == "");
      CHECK(errors(plain, shares, {x}, 0x1p-6) == "");  // the gradient comes from the rounded result
    }
    const Autocast autocast;
    CHECK(errors(plain, shares, {x}) == "");
    CHECK(errors(logs, formula, {x}) == "");
  });
}

TEST_CASE("cross_entropy follows its formula under each reduction, and skips ignored rows") {
  for_each_input(row_shapes, [](const Tensor& x) {
    const Tensor classes = randint(0, x.size(1), {x.size(0)}), hits = exact(classes.unsqueeze(1) == arange(x.size(1)));
    classes[0].fill_(-100);
    hits[0].fill_(0);
    const auto losses = [&](In t) { return -sum(log_shares(t[0]) * hits, 1); };
    const auto under = [&](Reduction reduction) {
      return [=](In t) { return cross_entropy(t[0], classes, {.reduction = reduction}); };
    };
    CHECK(errors(under(Reduction::none), losses, {x}) == "");
    CHECK(errors(under(Reduction::sum), [&](In t) { return sum(losses(t)); }, {x}) == "");
    CHECK(errors(under(Reduction::mean), [&](In t) { return sum(losses(t)) / (x.size(0) - 1); }, {x}) == "");
  });
}

TEST_CASE("cross_entropy needs no memory for bfloat16 logits but their gradient's") {
  const Tensor logits = randn({8, 4000}).to(DType::bfloat16).requires_grad_(), classes = randint(0, 4000, {8});
  reset_peak_memory(logits.device());
  const auto before = memory_stats(logits.device()).peak;
  cross_entropy(logits, classes).backward();
  CHECK(memory_stats(logits.device()).peak - before < 2 * 8 * 4000 + 1000);
}

TEST_CASE("LayerNorm and BatchNorm follow their formulas") {
  for_each_input(row_shapes,
                 [](const Tensor& x) { CHECK(errors(by_rows, by_rows_formula, with_parameters(x)) == ""); });
  for_each_input({{333, 64}},
                 [](const Tensor& x) { CHECK(errors(by_rows, by_rows_formula, with_parameters(x)) == ""); });
  for_each_input(table_shapes,
                 [](const Tensor& x) { CHECK(errors(by_columns, by_columns_formula, with_parameters(x)) == ""); });
}

TEST_CASE("GroupNorm follows its formula in either order in memory") {
  for_each_input({{2, 6, 1}, {3, 16, 37}, {2, 2, 2100}}, [](const Tensor& x) {
    CHECK(errors(by_groups, by_groups_formula, with_parameters(x)) == "");
    const Tensor channels_last = x.reshape({x.size(0), x.size(2), x.size(1)}).transpose(1, 2);
    CHECK(errors(by_groups, by_groups_formula, with_parameters(channels_last)) == "");
  });
  CHECK(errors(by_groups, by_groups_formula, with_parameters(randn({1, 2, 66'000}))) == "");
}

TEST_CASE("BatchNorm updates its running statistics once a batch, and uses them in eval") {
  for_each_input({{333, 64}, {9, 536}}, [](const Tensor& x) {
    nn::BatchNorm1d layer(x.size(1));
    layer(x);
    CHECK(error(layer.running_mean, 0.1 * mean(exact(x), 0), 1e-6) == "");
    CHECK(error(layer.running_var, 0.9 + 0.1 * var(exact(x), 0), 1e-6) == "");
    layer.eval();
    const auto formula = [&](In t) {
      return (t[0] - exact(layer.running_mean)) / sqrt(exact(layer.running_var) + 1e-5);
    };
    CHECK(errors([&](In t) { return layer(t[0]); }, formula, {x}) == "");
    CHECK(layer.num_batches_tracked.item() == 1);
  });
}

TEST_CASE("a variance keeps its digits beside a large mean, and beside an outlier in any row") {
  const auto variances = [](const Tensor& x) {
    const Tensor means = zeros({x.size(1)}), result = zeros({x.size(1)});
    batch_norm(x, means, result, {}, {}, {.training = true, .momentum = 1});
    return result;
  };
  const Tensor far = randn({5000, 4}) * 0.01 + 1000;
  CHECK(error(variances(far), var(exact(far), 0), 1e-6) == "");
  const Tensor spikes = (arange(200).unsqueeze(1) == arange(200)).to(DType::float32) * 5.123;
  CHECK(error(variances(spikes), var(exact(spikes), 0), 1e-6) == "");

  // Rounding the mean to float32 moves all of a group's results alike, so their spread is still exact.
  const Tensor rows = far.reshape({2, 2, 5000}), spread = var(standardized(exact(rows), 2), 2);
  CHECK(error(var(layer_norm(rows, {}, {}), 2), spread, 2e-5) == "");
  CHECK(error(var(group_norm(rows, 2), 2), spread, 2e-5) == "");
}

TEST_CASE("an infinity or a NaN reaches its own row or column, and no other") {
  for (const DType dtype : dtypes) {
    for (const std::int64_t length : {5, 8300}) {
      INFO(length, " of ", dtype);
      const Tensor x = randn({6, length}).to(dtype);
      x[0][0].fill_(infinity);
      x[1][length - 1].fill_(not_a_number);
      x[2].narrow(0, 0, length - 2).fill_(-infinity);
      x[3].fill_(-infinity);
      x[4][2].fill_(3e38);
      const Tensor logs = log_shares(exact(x)), columns = x.transpose(0, 1).contiguous();
      CHECK(error(softmax(x, 1), exp(logs), 1e-6) == "");
      CHECK(error(log_softmax(x, 1).narrow(0, 0, 4), logs.narrow(0, 0, 4), 1e-6) == "");
      const Tensor last = full({6}, length - 1, {.dtype = DType::int64});
      CHECK(error(cross_entropy(x, last, {.reduction = Reduction::none}), -logs.transpose(0, 1)[length - 1], 1e-6) ==
            "");
      CHECK(error(sum(x, 1), sum(exact(x), 1), 1e-6) == "");
      CHECK(error(sum(columns, 0), sum(exact(x), 1), 1e-6) == "");

      x[4].fill_(7);
      const Tensor expected = standardized(exact(x), 1), table = x.transpose(0, 1);
      CHECK(error(layer_norm(x, {}, {}), expected, 1e-6) == "");
      CHECK(error(group_norm(x.unsqueeze(0), 6)[0], expected, 1e-6) == "");
      CHECK(error(batch_norm(table, {}, {}, {}, {}, {.training = true}), expected.transpose(0, 1), 1e-6) == "");
    }
  }
}

TEST_CASE("normalization and sums give the same bits on any number of threads") {
  if (test::device().is_cuda()) return;  // its launchers take no notice of the count
  const std::vector<Tensor> inputs = with_parameters(randn({1500, 72}));
  const Tensor grad = randn({1500, 72});
  const auto results = [&](int threads) {
    const int before = get_num_threads();
    set_num_threads(threads);
    std::vector<Tensor> all{sum(grad, 0), sum(grad).unsqueeze(0)};
    for (const auto op : {by_rows, by_columns}) {
      std::vector<Tensor> leaves;
      for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_());
      const Tensor out = op(leaves);
      out.backward(grad);
      all.push_back(out.detach().flatten());
      for (const Tensor& leaf : leaves) all.push_back(leaf.grad().flatten());
    }
    set_num_threads(before);
    return cat(all).to_vector();
  };
  CHECK(results(3) == results(1));
}
