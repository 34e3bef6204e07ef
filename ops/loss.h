// Losses. They are objects, so that one can be called and also passed: dp.loss(cross_entropy, x, y).
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <utility>

#include "../engine/tensor.h"

namespace shoal {

namespace detail {
enum class LossKind { squared, smooth_l1, logistic };
struct CriterionAccess;
}  // namespace detail

// What becomes of the losses of the single items. batchmean is their sum over the number of rows.
enum class Reduction { mean, sum, none, batchmean };

// A tensor in the options of a loss may be on any device, so one serves all replicas.
struct LossOptions {
  Reduction reduction = Reduction::mean;
  Tensor weight{};      // of each item; it broadcasts. For the two binary cross-entropies.
  Tensor pos_weight{};  // of the positive targets; it broadcasts. For binary_cross_entropy_with_logits.
};

// With a mean, the divisor is the number of targets that count, or the sum of their classes' weights.
struct CrossEntropyOptions {
  Reduction reduction = Reduction::mean;
  std::int64_t ignore_index = -100;  // targets with this value do not count
  Tensor weight{};                   // [C]
  double label_smoothing = 0;        // this share of each target is spread evenly over the classes
};

struct KlDivOptions {
  Reduction reduction = Reduction::mean;  // batchmean gives the divergence of a row, on average
  bool log_target = false;
};

// A loss between two tensors of one shape. Shapes that differ are an Error, never a silent broadcast.
struct Loss {
  Loss() = default;  // mse_loss
  constexpr explicit Loss(detail::LossKind kind) : kind_(kind) {}
  Tensor operator()(const Tensor& input, const Tensor& target, LossOptions options = {}) const;

 private:
  detail::LossKind kind_{};
};

// Logits [N, C, ...] against int64 classes [N, ...], or against probabilities of their own shape.
struct CrossEntropy {
  Tensor operator()(const Tensor& logits, const Tensor& classes, CrossEntropyOptions options = {}) const;
};

// The squared error; half of that within 1, and linear beyond; the log loss of sigmoid(input).
extern const Loss mse_loss, smooth_l1_loss, binary_cross_entropy_with_logits;
// Minus log_softmax at each target's class.
extern const CrossEntropy cross_entropy;

// Templates, so that a program's own functions of these names win. Those of two arguments can be passed as a Criterion.
#define SHOAL_DECLARE_LOSS(name, Options)                                         \
  template <class = void>                                                         \
  Tensor name(const Tensor& input, const Tensor& target, const Options& options); \
  template <class = void>                                                         \
  Tensor name(const Tensor& input, const Tensor& target) {                        \
    return name(input, target, Options());                                        \
  }
SHOAL_DECLARE_LOSS(l1_loss, LossOptions)
SHOAL_DECLARE_LOSS(binary_cross_entropy, LossOptions)  // of probabilities
SHOAL_DECLARE_LOSS(nll_loss, CrossEntropyOptions)      // of log-probabilities
SHOAL_DECLARE_LOSS(kl_div, KlDivOptions)               // of log-probabilities, against probabilities
#undef SHOAL_DECLARE_LOSS

// A loss for the parallel strategies, which join its shards exactly. Any callable will do, since means know what they
// divided by. With `count`, the whole loss counts as one mean of that many items.
class Criterion {
 public:
  template <std::invocable<const Tensor&, const Tensor&> F>
  Criterion(F mean_loss) : mean_loss_(std::move(mean_loss)) {}
  Criterion(Tensor (*mean_loss)(const Tensor&, const Tensor&)) : mean_loss_(mean_loss) {}
  Criterion(std::function<Tensor(const Tensor& output, const Tensor& target)> mean_loss,
            std::function<Tensor(const Tensor& target)> count)
      : mean_loss_(std::move(mean_loss)), count_(std::move(count)) {}

  // The mean loss, as a scalar.
  Tensor operator()(const Tensor& output, const Tensor& target) const;

 private:
  friend struct detail::CriterionAccess;
  std::function<Tensor(const Tensor&, const Tensor&)> mean_loss_;
  std::function<Tensor(const Tensor&)> count_;
};

namespace detail {

struct CriterionAccess {
  // Empty if it has no count of its own.
  static const std::function<Tensor(const Tensor&)>& count(const Criterion& criterion) { return criterion.count_; }
};
// The single items' losses, reduced as a library loss does it.
Tensor reduced(const Tensor& losses, Reduction reduction);
// A criterion's result as a scalar; an Error if it is more than one number.
Tensor one_number(const Tensor& loss);

}  // namespace detail
}  // namespace shoal
