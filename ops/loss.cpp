// Losses between two tensors of one shape. classification.cpp has those over classes.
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

namespace {

double divisor_for(Reduction reduction, const Tensor& items) {
  if (reduction == Reduction::batchmean && items.dim() > 0) return static_cast<double>(items.size(0));
  return reduction == Reduction::mean ? static_cast<double>(items.numel()) : 1;
}

Tensor marked(Tensor loss, const Tensor& items, Reduction reduction) {
  // With the batch behind it, the first size is a constant.
  const bool adds_up =
      reduction == Reduction::sum || (reduction == Reduction::batchmean && impl(items).batch.dim() > 0);
  mark_term(loss, items,
            adds_up ? Count{Count::Kind::library_sum} : Count{Count::Kind::items, divisor_for(reduction, items)});
  return loss;
}

void require_alike(const char* name, const Tensor& input, const Tensor& target) {
  require(input.shape() == target.shape(),
          "{}: the input has shape {} but the target has {}, and broadcasting them would give a wrong loss. Reshape "
          "one, with squeeze() or unsqueeze() say.",
          name, input.shape(), target.shape());
}

// One of the options' weights, ready to multiply with `input`.
Tensor weight_for(const char* name, const Tensor& input, const Tensor& weight) {
  if (!weight.defined()) return weight;
  require(broadcast(Op(name, input), input.shape(), weight.shape()) == input.shape(),
          "{}: the weight or pos_weight {} does not broadcast to the input {}.", name, weight.shape(), input.shape());
  return weight.to(input.device()).to(is_floating(input.dtype()) ? wide(input.dtype()) : DType::float32);
}

Tensor pairwise(const char* name, const functor::Binary& functor, const Tensor& input, const Tensor& target,
                const LossOptions& options) {
  if (is_bfloat16(input) || is_bfloat16(target))
    return pairwise(name, functor, widened(input), widened(target), options);
  require_alike(name, input, target);
  require(!options.pos_weight.defined(), "{}: pos_weight is for binary_cross_entropy_with_logits alone.", name);
  const Reduction reduction = options.reduction;
  if (reduction != Reduction::none && !options.weight.defined())
    return marked(floating_binary(name, functor, input, target, divisor_for(reduction, input)), input, reduction);
  const Tensor losses = floating_binary(name, functor, input, target);
  return reduced(options.weight.defined() ? losses * weight_for(name, input, options.weight) : losses, reduction);
}

void refuse_weight(const char* name, const LossOptions& options) {
  require(!options.weight.defined(), "{}: it takes no weight. Multiply the losses of Reduction::none by it.", name);
}

}  // namespace

Tensor detail::reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  const Tensor total = reduction == Reduction::mean ? mean(losses) : sum(losses);
  return marked(reduction == Reduction::batchmean ? total / divisor_for(reduction, losses) : total, losses, reduction);
}

Tensor Loss::operator()(const Tensor& input, const Tensor& target, LossOptions options) const {
  static constexpr std::array<std::pair<const char*, functor::Binary>, 3> kinds{
      {{"mse_loss", functor::SquaredError{}},
       {"smooth_l1_loss", functor::SmoothL1{}},
       {"binary_cross_entropy_with_logits", functor::LogisticLoss{}}}};
  const auto& [name, functor] = kinds.at(static_cast<std::size_t>(kind_));
  if (kind_ != LossKind::logistic) refuse_weight(name, options);
  if (kind_ != LossKind::logistic || !options.pos_weight.defined())
    return pairwise(name, functor, input, target, options);
  // The weights p t and 1 - t on the two outcomes are the plain loss for another target, times their sum.
  require_alike(name, input, target);
  const Tensor positive = weight_for(name, input, options.pos_weight) * widened(target),
               total = positive + (1 - widened(target));
  const Tensor weight = options.weight.defined() ? total * weight_for(name, input, options.weight) : total;
  return pairwise(name, functor, input, positive / masked_fill(total, total == 0, 1), {options.reduction, weight});
}

template <class>
Tensor l1_loss(const Tensor& input, const Tensor& target, const LossOptions& options) {
  refuse_weight("l1_loss", options);
  return pairwise("l1_loss", functor::AbsoluteError{}, input, target, options);
}

template <class>
Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const LossOptions& options) {
  const auto require_probabilities = [](const Tensor& x, const char* message) {
    if (x.numel() != 0) require_all((amin(x.detach()) >= 0) & (amax(x.detach()) <= 1), message);
  };
  require_probabilities(input,
                        "binary_cross_entropy: the input has a value that is not from 0 to 1. For logits, use "
                        "binary_cross_entropy_with_logits.");
  require_probabilities(target,
                        "binary_cross_entropy: the target has a value that is not from 0 to 1. Divide pixels by 255.");
  return pairwise("binary_cross_entropy", functor::LogLoss{}, input, target, options);
}

template <class>
Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivOptions& options) {
  if (!options.log_target) return pairwise("kl_div", functor::Divergence{}, input, target, {options.reduction});
  require_alike("kl_div", input, target);
  return reduced(exp(widened(target)) * (widened(target) - widened(input)), options.reduction);
}

template Tensor l1_loss<>(const Tensor&, const Tensor&, const LossOptions&);
template Tensor binary_cross_entropy<>(const Tensor&, const Tensor&, const LossOptions&);
template Tensor kl_div<>(const Tensor&, const Tensor&, const KlDivOptions&);

Tensor Criterion::operator()(const Tensor& output, const Tensor& target) const {
  require(mean_loss_ != nullptr, "Criterion: the loss function is empty.");
  Tensor loss = one_number(mean_loss_(output, target));
  // A strategy's loss() asks for the count itself.
  if (!count_ || !depends_on_shard(output) || formula_of(loss) != nullptr || innermost<LossScope>() != nullptr)
    return loss;
  const Tensor count = count_(target);
  if (count.numel() == 1) mark_term(loss, output, {Count::Kind::items, 1, copy_of(count, loss.device())});
  return loss;
}

Tensor detail::one_number(const Tensor& loss) {
  require(loss.numel() == 1, "Criterion: the loss has shape {}, but must be one number, the mean over the items.",
          loss.shape());
  Tensor number = loss.dim() == 0 ? loss : loss.reshape({});
  // A metric that has been computed on the host counts as a mean over the rows that were read.
  const std::int64_t rows = task_context().reads.rows;
  if (rows != 0 && !loss.requires_grad() && !is_followed(loss) && !depends_on_shard(loss) &&
      innermost<LossScope>() != nullptr)
    set_batch(number = constant_of(number), {BatchMark::inner, rows});
  return number;
}

}  // namespace shoal
