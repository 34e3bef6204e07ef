#include "ops/loss.h"

#include <array>

#include "engine/autograd/formula.h"
#include "ops/math.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

constinit const Loss mse_loss(LossKind::squared);
constinit const Loss smooth_l1_loss(LossKind::smooth_l1);
constinit const Loss binary_cross_entropy_with_logits(LossKind::logistic);
constinit const CrossEntropy cross_entropy;

namespace {

// The sum of the losses, over `count` if there is one. With no items the gradient is NaN, which the kernel ignores.
Tensor total_over(const Tensor& losses, const Tensor& count) {
  const Tensor items = count.defined() ? constant_of(count).to(losses.dtype()) : Tensor();
  const Tensor total = constant_of(sum(constant_of(losses)));
  return record(items.defined() ? "mean" : "sum", constant_of(items.defined() ? total / items : total), {losses},
                [items = saved_for(losses, items), shape = losses.shape()](const Tensor& grad) {
                  return Gradients{((*items).defined() ? grad / *items : grad).expand(shape)};
                });
}

}  // namespace

Tensor Loss::operator()(const Tensor& input, const Tensor& target, LossOptions options) const {
  static constexpr std::array<std::pair<const char*, functor::Binary>, 3> kinds{
      {{"mse_loss", functor::SquaredError{}},
       {"smooth_l1_loss", functor::SmoothL1{}},
       {"binary_cross_entropy_with_logits", functor::LogisticLoss{}}}};
  const auto& [name, functor] = kinds.at(static_cast<std::size_t>(kind_));
  require(input.shape() == target.shape(),
          "{}: the input has shape {} but the target has {}, and broadcasting them would give a wrong loss. Reshape "
          "one, with squeeze() or unsqueeze() say.",
          name, input.shape(), target.shape());
  if (options.reduction == Reduction::none) return floating_binary(name, functor, input, target);
  const bool is_mean = options.reduction == Reduction::mean;
  const double divisor = is_mean ? static_cast<double>(input.numel()) : 1;
  Tensor loss = floating_binary(name, functor, input, target, divisor);
  mark_term(loss, input, {is_mean ? Count::Kind::items : Count::Kind::library_sum, divisor});
  return loss;
}

Tensor CrossEntropy::operator()(const Tensor& logits, const Tensor& classes, CrossEntropyOptions options) const {
  const Op op("cross_entropy", logits, classes);
  op.require_floating({logits});
  op.require(classes.shape() != logits.shape(),
             "the target {} has the shape of the logits, but must hold one class index for each row. For probabilities "
             "or one-hot rows over several classes, write -mean(sum(target * log_softmax(logits, 1), 1)). For one "
             "logit a row, use binary_cross_entropy_with_logits.",
             classes.shape());
  op.require(classes.dtype() == DType::int64,
             "the classes are {}, but must be int64 indices. Convert them with to(DType::int64).", classes.dtype());
  const int class_dim = logits.dim() == 1 ? 0 : 1;
  op.require(
      logits.dim() > 0 && logits.size(class_dim) > 0 && without_dim(logits.shape(), class_dim) == classes.shape(),
      "logits {} do not fit classes {}: they must be [N, C, ...] and [N, ...]. If the classes are the last "
      "dimension, flatten both: logits.flatten(0, -2), classes.flatten().",
      logits.shape(), classes.shape());
  const std::int64_t rows = classes.numel(), choices = logits.size(class_dim), ignored = options.ignore_index;
  Tensor table = logits;
  for (int dim = 1; dim + 1 < logits.dim(); ++dim) table = table.transpose(dim, dim + 1);
  if (table.dim() != 2) table = table.reshape({rows, choices});
  const LossScope* scope = innermost<LossScope>();
  const bool counting = scope != nullptr && scope->counting;
  if (!counting) table = table.contiguous();
  const Tensor targets = as_contiguous(classes);
  op->check_indices(targets, choices, ignored,
                    "cross_entropy: class {} is out of range for {} classes, which count from 0.");

  const Tensor stats = empty({rows, 2}, table);
  Tensor losses = empty(classes.shape(), table);
  counting ? fill(losses, 0) : op->cross_entropy(losses, stats, table, targets, ignored);
  losses = op.record(
      losses, {table},
      [stats = saved_for(table, stats), x = saved_for(table, table), targets = saved_for(table, targets),
       ignored](const Tensor& grad) {
        const Tensor values = *x;
        const Tensor result = empty(values.shape(), values);
        kernels(grad.device()).cross_entropy_grad(result, as_contiguous(grad), *stats, values, *targets, ignored);
        return Gradients{result};
      });
  if (options.reduction == Reduction::none) return losses;
  const bool is_mean = options.reduction == Reduction::mean;
  const Tensor count = is_mean ? sum(targets != ignored) : Tensor();
  Tensor loss = total_over(losses, count);
  mark_term(loss, logits, {is_mean ? Count::Kind::items : Count::Kind::library_sum, 1, count});
  return loss;
}

Tensor Criterion::operator()(const Tensor& output, const Tensor& target) const {
  require(mean_loss_ != nullptr, "Criterion: the loss function is empty.");
  return one_number(mean_loss_(output, target));
}

Tensor detail::one_number(const Tensor& loss) {
  require(loss.numel() == 1, "Criterion: the loss has shape {}, but must be one number, the mean over the items.",
          loss.shape());
  return loss.dim() == 0 ? loss : loss.reshape({});
}

}  // namespace shoal
