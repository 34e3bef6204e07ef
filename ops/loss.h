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

// What becomes of the losses of the single items.
enum class Reduction { mean, sum, none };

// For every loss but cross_entropy.
struct LossOptions {
  Reduction reduction = Reduction::mean;
};

// With a mean, the divisor is the number of targets that count.
struct CrossEntropyOptions {
  Reduction reduction = Reduction::mean;
  std::int64_t ignore_index = -100;  // targets with this value do not count
};

// A loss between two tensors of one shape. Shapes that differ are an Error, never a silent broadcast.
struct Loss {
  Loss() = default;  // mse_loss
  constexpr explicit Loss(detail::LossKind kind) : kind_(kind) {}
  Tensor operator()(const Tensor& input, const Tensor& target, LossOptions options = {}) const;

 private:
  detail::LossKind kind_{};
};

// Logits [N, C, ...] against int64 classes [N, ...].
struct CrossEntropy {
  Tensor operator()(const Tensor& logits, const Tensor& classes, CrossEntropyOptions options = {}) const;
};

// The squared error; half of that within 1, and linear beyond; the log loss of sigmoid(input).
extern const Loss mse_loss, smooth_l1_loss, binary_cross_entropy_with_logits;
// Minus log_softmax at each target's class.
extern const CrossEntropy cross_entropy;

// A loss for the parallel strategies, which join its shards exactly. Any callable will do, since means know what they
// divided by. With `count`, the whole loss counts as one mean of that many items.
class Criterion {
 public:
  template <std::invocable<const Tensor&, const Tensor&> F>
  Criterion(F mean_loss) : mean_loss_(std::move(mean_loss)) {}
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
// A criterion's result as a scalar; an Error if it is more than one number.
Tensor one_number(const Tensor& loss);

}  // namespace detail
}  // namespace shoal
