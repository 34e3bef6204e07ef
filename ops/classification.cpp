// Losses over classes. Plain cross-entropy has its own kernels; with weights or smoothing it is made of other ops.
#include "engine/autograd/formula.h"
#include "engine/autograd/padding.h"
#include "ops/create.h"
#include "ops/fused_kernels.h"
#include "ops/index.h"
#include "ops/loss.h"
#include "ops/math.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

constinit const CrossEntropy cross_entropy;

namespace {

int class_dim(const Tensor& scores) { return scores.dim() == 1 ? 0 : 1; }

// Formats a class and their number.
constexpr const char* out_of_range = "cross_entropy: class {} is out of range for {} classes, which count from 0.";

void require_classes(const Op& op, const Tensor& scores, const Tensor& classes) {
  op.require(classes.shape() != scores.shape(),
             "the target {} is {} and has the shape of the logits, but must hold one class index for each row. For "
             "one-hot rows, take argmax(target, 1), or convert them to the logits' dtype. For one logit a row, use "
             "binary_cross_entropy_with_logits.",
             classes.shape(), classes.dtype());
  op.require(classes.dtype() == DType::int64,
             "the classes are {}, but must be int64 indices. Convert them with to(DType::int64).", classes.dtype());
  op.require(scores.dim() != 2 || classes.shape() != Shape{scores.size(0), 1},
             "logits {} do not fit classes {}, which must be [N]. Write classes.squeeze(1).", scores.shape(),
             classes.shape());
  op.require(without_dim(scores.shape(), class_dim(scores)) == classes.shape(),
             "logits {} do not fit classes {}: they must be [N, C, ...] and [N, ...]. If the classes are the last "
             "dimension, flatten both: logits.flatten(0, -2), classes.flatten().",
             scores.shape(), classes.shape());
}

// Checks the options, and gives the classes' weights beside the scores, if there are any.
Tensor class_weights(const Op& op, const Tensor& scores, const CrossEntropyOptions& options) {
  op.require_floating({scores});
  op.require(scores.dim() > 0 && scores.size(class_dim(scores)) > 0,
             "logits {} must be [N, C, ...], with at least one class.", scores.shape());
  op.require(options.reduction != Reduction::batchmean, "the reduction is batchmean, but must be mean, sum or none.");
  op.require(options.label_smoothing >= 0 && options.label_smoothing <= 1,
             "label_smoothing is {}, but must be from 0 to 1.", options.label_smoothing);
  if (!options.weight.defined()) return {};
  op.require(options.weight.shape() == Shape{scores.size(class_dim(scores))},
             "the weight {} must have one entry for each class of the logits {}.", options.weight.shape(),
             scores.shape());
  return options.weight.detach().to(scores.device()).to(wide(scores.dtype()));
}

// The sum over the classes of `terms` times their weights.
Tensor over_classes(const Tensor& terms, const Tensor& weights) {
  Tensor column = weights;
  for (int dim = 2; dim < terms.dim() && weights.defined(); ++dim) column = column.unsqueeze(-1);
  return sum(weights.defined() ? terms * column : terms, class_dim(terms));
}

// The scores, marked if the loss is going to count their padding.
Tensor with_padding(const Tensor& scores, const Tensor& classes, const CrossEntropyOptions& options) {
  const int dim = class_dim(scores);
  Padding padding = padding_along(scores, ~std::bitset<Shape::max_size>().set(dim), Padding::in_loss);
  const auto has = [](const Tensor& x, double value) {
    return x.defined() && (!may_look_at(x) || std::ranges::count(x.to_vector<double>(), value) != 0);
  };
  if (padding.use == Padding::none || options.reduction == Reduction::none ||
      has(classes, static_cast<double>(options.ignore_index)) || has(options.weight, 0))
    padding = unmasked_padding(scores, dim, -60, Padding::in_softmax);  // the classes may be the places
  if (padding.use == Padding::none) return scores;
  Tensor marked = Access::make<const TensorImpl&>(impl(scores));
  mark_padding(marked, padding);
  return marked;
}

Tensor of_log_probabilities(const Tensor& logs, const Tensor& classes, const Tensor& weights,
                            const CrossEntropyOptions& options) {
  const int dim = class_dim(logs);
  const Tensor ignored = classes == options.ignore_index, chosen = masked_fill(classes, ignored, 0);
  const Tensor counts =
      masked_fill(weights.defined() ? weights[chosen] : ones({}, {logs.dtype(), logs.device()}), ignored, 0);
  Tensor gains = gather(logs, dim, chosen.unsqueeze(dim)).squeeze(dim);
  if (weights.defined()) gains = gains * counts;
  if (const double share = options.label_smoothing; share != 0)
    gains = gains * (1 - share) + over_classes(logs, weights) * (share / static_cast<double>(logs.size(dim)));
  const Tensor losses = masked_fill(-gains, ignored, 0);
  if (options.reduction != Reduction::mean) return reduced(losses, options.reduction);
  // Smoothing gives a loss to a shard whose classes all weigh 0. The bound keeps that, and is not part of the total.
  const bool bounded = weights.defined() && options.label_smoothing != 0 && depends_on_shard(losses);
  return sum(losses) / (bounded ? clamp_min(sum(counts), 0x1p-40) : sum(counts));
}

// The kernel's gradient once more, made of recorded ops. `grad` has one value, or one for each row.
Tensor logit_gradient(const Tensor& grad, const Tensor& table, const Tensor& targets, std::int64_t ignored) {
  const Tensor flat = targets.reshape({table.size(0), 1}),
               hits = flat == arange(table.size(1), {.device = flat.device()});
  const Tensor by_row = grad.expand(targets.shape()).reshape(flat.shape());
  return (masked_fill(by_row, flat == ignored, 0) * (softmax(widened(table), 1) - hits)).to(table.dtype());
}

Tensor fused(const Op& op, const Tensor& logits, const Tensor& classes, const CrossEntropyOptions& options) {
  const std::int64_t rows = classes.numel(), choices = logits.size(class_dim(logits)), ignored = options.ignore_index;
  Tensor table = logits;
  for (int dim = 1; dim + 1 < logits.dim(); ++dim) table = table.transpose(dim, dim + 1);
  if (table.dim() != 2) table = table.reshape({rows, choices});
  const LossScope* scope = innermost<LossScope>();
  const bool counting = scope != nullptr && scope->counting;
  if (!counting) table = table.contiguous();
  const Tensor targets = as_contiguous(classes);

  const DType dtype = wide(table.dtype());
  const Tensor stats = empty({rows, 2}, dtype, table.device()), losses = empty(classes.shape(), dtype, table.device());
  const bool reduces = options.reduction != Reduction::none, is_mean = options.reduction == Reduction::mean;
  Tensor loss = reduces ? empty({}, losses) : losses;
  const Tensor count = is_mean ? empty({}, DType::int64, table.device()) : Tensor();
  const FusedKernels* at_once = reduces && !counting ? op->fused() : nullptr;
  if (!at_once || !at_once->small_cross_entropy(loss, count, stats, table, targets, ignored, out_of_range)) {
    op->check_indices(targets, choices, ignored, out_of_range);
    counting ? fill(losses, 0) : op->cross_entropy(losses, stats, table, targets, ignored);
    // Whether a sum that the program divides has any items shows in its value.
    if (counting && !is_mean) copy_into(losses, (targets != ignored).to(dtype));
    if (reduces) op->total_loss(loss, count, losses, targets, ignored);
  }
  // With no items a mean's gradient is NaN, which only the ignored rows would get.
  const auto gradient = [stats = saved_for(table, stats), x = saved_for(table, table),
                         targets = saved_for(table, targets), count = saved_for(table, count),
                         ignored](const Tensor& grad, const Node& node) {
    const Tensor values = node.input(0, *x);
    if (creating_graph())
      return Gradients{logit_gradient((*count).defined() ? grad / *count : grad, values, *targets, ignored)};
    const Tensor result = empty(values.shape(), values);
    kernels(grad.device()).cross_entropy_grad(result, as_contiguous(grad), *count, *stats, values, *targets, ignored);
    return Gradients{result};
  };
  differentiable(op.record(loss, {table}, gradient));
  follow_all(op.name(), loss, {logits, classes});
  if (const int batch = impl(logits).batch.dim(); !reduces && batch >= 0)
    move_batch(loss, batch > 1 ? batch - 1 : batch == 0 ? 0 : -1);
  if (reduces) mark_term(loss, logits, {is_mean ? Count::Kind::items : Count::Kind::library_sum, 1, count});
  return loss;
}

}  // namespace

Tensor CrossEntropy::operator()(const Tensor& logits, const Tensor& classes, CrossEntropyOptions options) const {
  const Op op("cross_entropy", logits, classes);
  const Tensor weights = class_weights(op, logits, options);
  const int dim = class_dim(logits);
  const double share = options.label_smoothing;
  if (classes.shape() == logits.shape() && is_floating(classes.dtype())) {
    op.require(logits.dim() > 1 && logits.size(dim) > 1,
               "logits {} against a floating target look like one logit a row, for which there is "
               "binary_cross_entropy_with_logits. Probabilities over classes must be [N, C, ...].",
               logits.shape());
    op.require(options.ignore_index < 0, "ignore_index is for class indices, but the target holds probabilities.");
    Tensor target = widened(classes);
    if (share != 0) target = target * (1 - share) + share / static_cast<double>(logits.size(dim));
    return reduced(-over_classes(log_softmax(widened(logits), dim) * target, weights), options.reduction);
  }
  require_classes(op, logits, classes);
  const Tensor scores = with_padding(logits, classes, options);
  if (!weights.defined() && share == 0) return fused(op, scores, classes, options);
  op->check_indices(as_contiguous(classes), logits.size(dim), options.ignore_index, out_of_range);
  return of_log_probabilities(log_softmax(widened(scores), dim), classes, weights, options);
}

template <class>
Tensor nll_loss(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options) {
  if (is_bfloat16(input)) return nll_loss(widened(input), target, options);
  const Op op("nll_loss", input, target);
  const Tensor weights = class_weights(op, input, options);
  require_classes(op, input, target);
  op->check_indices(as_contiguous(target), input.size(class_dim(input)), options.ignore_index,
                    "nll_loss: class {} is out of range for {} classes, which count from 0.");
  return of_log_probabilities(with_padding(input, target, options), target, weights, options);
}
template Tensor nll_loss<>(const Tensor&, const Tensor&, const CrossEntropyOptions&);

}  // namespace shoal
