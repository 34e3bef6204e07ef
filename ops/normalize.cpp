#include "ops/normalize.h"

#include <array>

#include "engine/autograd/checkpoint.h"
#include "engine/autograd/formula.h"
#include "engine/runtime/warn.h"
#include "ops/math.h"
#include "ops/norm_layers.h"
#include "ops/op.h"
#include "ops/peers.h"
#include "ops/random.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

// An uninitialized tensor of the dtype in which x's statistics are kept.
Tensor wide_empty(const Shape& shape, const Tensor& x) { return empty(shape, wide(x.dtype()), x.device()); }

// One value per column of the table for a kernel: the given vector, or a constant where there is none.
Tensor per_feature(const Tensor& table, const Tensor& vector, double otherwise) {
  if (vector.defined()) return as_contiguous(vector);
  return filled({table.size(1)}, otherwise, wide(table.dtype()), table.device());
}

// As [rows, features], with the features of dimension `dim` (1 or the last) adjacent in memory. Outside the graph.
Tensor as_table(const Tensor& x, int dim) {
  const std::int64_t features = x.size(dim);
  const Tensor packed = with_strides(x, dim == 1 ? channels_last(x.shape()) : row_major(x.shape()));
  return view(packed, {x.numel() / features, features}, {features, 1});
}

Tensor from_table(const Tensor& table, const Shape& shape, int dim) {
  return view(table, shape, dim == 1 ? channels_last(shape) : row_major(shape));
}

// A running statistic as the kernel takes it: itself if it can be, and otherwise a copy.
Tensor for_kernel(const Tensor& running) {
  return running.defined() ? as_contiguous(is_bfloat16(running) ? widened(running.detach()) : running) : running;
}

void write_back(const Tensor& running, const Tensor& updated) {
  if (!updated.defined()) return;
  if (data(running) != data(updated)) copy_into(running, updated);
  mark_changed(running);
}

// The peers with whom this task shares the batch, if any.
Peers* find_peers(const Op& op) {
  Peers* peers = innermost<Peers>();
  for (Peers* each = peers; each != nullptr; each = innermost<Peers>(each->outer.get())) {
    op.require(
        each->task_depth == task_context().task_depth,
        "the layer is in a parallel call inside another, so it cannot see the whole batch. Move it out of the inner "
        "call, or give the outer one {{.sync_batch_norm = false}}.");
  }
  return peers;
}

// The gradient of x needs two sums over every peer's rows. So batch_norm is two nodes with the peers' all_gather
// between them. The later node passes on the incoming gradient as it is, and hands its own sums to each row of the
// gathered moments; all_gather's gradient adds those up; and the earlier node computes the gradient of x in one pass.
class BatchNormSteps {
 public:
  BatchNormSteps(const Op& op, const Tensor& x, const Tensor& weight, const Tensor& bias)
      : op_(op),
        table_(as_table(x, 1)),
        weight_(widened(weight)),
        bias_(widened(bias)),
        scale_(per_feature(table_, weight_, 1)),
        early_{x.detach(), empty({1, 2 * x.size(1) + 1}, DType::float64, x.device())} {
    record_early_node(x);
  }

  // The count, means and squared deviations of this shard's rows.
  Tensor own_moments() const {
    op_->moments(early_[1], table_);
    return early_[1];
  }

  // By all peers' `moments`, which update what there is of `running`; or, if there are none, by `running`.
  Tensor normalize(const Tensor& moments, const Running& running, double eps, NodeKind kind) const {
    const Tensor& x = early_[0];
    const Tensor out = empty(table_.shape(), table_), stats = wide_empty({2 * x.size(1) + 1}, x);
    op_->batch_norm(out, stats, table_, scale_, per_feature(table_, bias_, 0),
                    moments.defined() ? as_contiguous(moments) : moments, running, eps);
    const bool needed = should_record(std::initializer_list<Tensor>{x, weight_, bias_});
    *stats_ = Saved(stats, needed);
    const auto gradient = [stats = stats_, table = Saved(table_, needed), channels = x.size(1),
                           peer_count = moments.defined() ? moments.size(0) : 0](const Tensor& grad, const Node& node) {
      const Tensor packed = with_strides(grad, channels_last(grad.shape()));
      if (!node.needs(1) && !node.needs(2) && !node.needs(3)) return Gradients{packed, {}, {}, {}};
      const Tensor sums = empty({2 * channels + 1}, DType::float64, grad.device());
      const Tensor weight_grad = wide_empty({channels}, grad), bias_grad = wide_empty({channels}, grad);
      kernels(grad.device()).batch_norm_sums(sums, weight_grad, bias_grad, as_table(packed, 1), **stats, *table);
      return Gradients{packed, sums.expand({peer_count, sums.numel()}), weight_grad, bias_grad};
    };
    return record(op_.name(), from_table(out, x.shape(), 1), {x, moments, weight_, bias_}, gradient, kind);
  }

 private:
  void record_early_node(const Tensor& x) const {
    record_many(op_.name(), early_, {&x, 1},
                [stats = stats_, table = saved_for(x, table_), scale = saved_for(x, scale_)](Gradients& grads,
                                                                                             const Node& node) {
                  const Slot& slot = node.outputs[0];
                  if (!grads[0].defined())
                    grads[0] = filled(slot.shape, 0, slot.dtype, slot.device);  // only peers used theirs
                  const bool reuse = is_sole_owner(grads[0]);
                  const Tensor grad = as_table(grads[0], 1), result = reuse ? grad : empty(grad.shape(), grad);
                  const Tensor sums = grads[1].defined() ? as_contiguous(grads[1]) : Tensor();
                  kernels(grad.device()).batch_norm_grad(result, grad, **stats, *table, *scale, sums);
                  return Gradients{from_table(result, grads[0].shape(), 1)};
                });
  }

  const Op& op_;
  Tensor table_, weight_, bias_, scale_;
  std::vector<Tensor> early_;                                 // the earlier node's outputs: x again, and its moments
  std::shared_ptr<Saved> stats_ = std::make_shared<Saved>();  // both nodes need them, once the peers have answered
};

// The gradients of the input, the weight and the bias, as recorded ops.
Gradients layer_norm_gradients(const Tensor& grad, const Tensor& x, const Tensor& weight, double eps) {
  if (is_bfloat16(x)) {
    Gradients grads = layer_norm_gradients(widened(grad), widened(x), weight, eps);
    grads[0] = grads[0].to(x.dtype());
    return grads;
  }
  const Tensor centered = x - mean(x, -1, true), inverse = rsqrt(mean(centered * centered, -1, true) + eps);
  const Tensor normalized = centered * inverse, scaled = grad * weight;
  const auto over_rows = [](const Tensor& terms) {
    return sum(terms.reshape({terms.numel() / terms.size(-1), terms.size(-1)}), 0);
  };
  return {inverse * (scaled - mean(scaled, -1, true) - normalized * mean(scaled * normalized, -1, true)),
          over_rows(grad * normalized), over_rows(grad)};
}

Tensor dropped(const char* name, const Tensor& x, double p, bool training, bool whole_channels) {
  require(p >= 0 && p <= 1, "{}: the probability is {}, but must be from 0 to 1.", name, p);
  if (!training || p == 0) return x;
  const Op op(name, x);
  op.require_floating({x});
  Shape channels = x.shape();
  for (int dim = 2; dim < x.dim(); ++dim) channels.set(dim, 1);
  const Tensor mask = whole_channels ? empty(channels, x) : empty_like(x);
  draw(name, mask, Distribution::bernoulli, 1 - p, p == 1 ? 0 : 1 / (1 - p));
  if (!whole_channels || x.dim() != 4 || strides(x)[1] != 1) return x * mask;
  const Shape row = with_size(x.shape(), 2, 1);  // with the channels innermost, a whole row makes a faster loop
  return x * with_strides(mask.expand(row), channels_last(row));
}

}  // namespace

void detail::require_per_feature(const Op& op, const Tensor& x, int dim, std::initializer_list<Tensor> vectors) {
  for (const Tensor& vector : vectors) {
    if (!vector.defined()) continue;
    op.require(wide(vector.dtype()) == wide(x.dtype()),
               "one tensor is {} and another, {}, is {}. Convert one with to(DType).", x.dtype(), vector.shape(),
               vector.dtype());
    op.require(vector.shape() == Shape{x.size(dim)}, "input {} has {} features in dimension {}, but the layer has {}.",
               x.shape(), x.size(dim), dim, vector.shape());
  }
}

Tensor detail::counted_batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                                  const Tensor& weight, const Tensor& bias, Tensor batches, BatchNormOptions options) {
  const Op op("batch_norm", x, running_mean, running_var, weight, bias);
  op.require_floating({x});
  op.require(x.dim() >= 2 && x.size(1) > 0, "the input has shape {}, but must be [batch, channels, ...].", x.shape());
  op.require(running_mean.defined() == running_var.defined() && (running_mean.defined() || options.training),
             "it needs both running_mean and running_var, or in training neither.");
  require_per_feature(op, x, 1, {running_mean, running_var, weight, bias});
  const BatchNormSteps steps(op, x, weight, bias);
  if (!options.training) {
    note_op(op.name(), NodeKind::op, {}, std::array{running_mean, running_var});  // a checkpoint needs them unchanged
    Tensor out = steps.normalize({}, {for_kernel(running_mean), for_kernel(running_var)}, options.eps, NodeKind::op);
    if (formula_of(running_mean) != nullptr) follow_all(op.name(), out, {out, running_mean, running_var});
    return out;
  }

  // A shard has all of its own statistics if the rows are among the channels, as in instance normalization, or if
  // there are no rows.
  const BatchMark& batch = impl(x).batch;
  const bool alone = (batch.dim() == 1 && x.size(0) == 1) ||
                     (batch.place == BatchMark::unknown && task_context().scope && is_of_weights_alone(x));
  Peers* peers = alone ? nullptr : find_peers(op);
  if (peers != nullptr && batch.rows > 1 && batch.first_row >= 0 && (batch.is_cut || batch.place == BatchMark::row)) {
    warn(Warning::nonlinear_mean,
         "batch_norm: the input {} is a part of a shard's rows, picked by its place, and is normalized together with "
         "that part of every other shard. To normalize each part alone, set {{.sync_batch_norm = false}}.",
         x.shape());
  }
  op.require(peers || x.numel() != x.size(1),
             "training needs more than one value per channel, but the input is {}. Use a larger batch, or eval().",
             x.shape());
  const Tensor own = steps.own_moments(), &layer = running_mean.defined() ? running_mean : weight;
  const Tensor moments = peers ? Checkpoint::once([&] { return peers->all_gather(own, layer); }) : own;
  Running running;
  if (!task_context().replaying) {
    running = {for_kernel(running_mean), for_kernel(running_var), {}, options.momentum};
    if (batches.defined() && batches.dtype() == DType::int64 && batches.numel() == 1 &&
        batches.device() == x.device()) {
      running.batches = batches;
    } else if (batches.defined()) {
      batches += 1;
    }
  }
  const bool sees_batch = peers || alone || impl(x).batch.place == BatchMark::whole;
  Tensor out = steps.normalize(moments, running, options.eps, sees_batch ? NodeKind::op : NodeKind::own_statistics);
  write_back(running_mean, running.mean);
  write_back(running_var, running.variance);
  write_back(batches, running.batches);
  if (!sees_batch && !out.requires_grad()) mark_reduced(out, x);  // with no node, no backward pass would notice
  return out;
}

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, BatchNormOptions options) {
  return counted_batch_norm(x, running_mean, running_var, weight, bias, {}, options);
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  if (is_bfloat16(weight) || is_bfloat16(bias)) return layer_norm(x, widened(weight), widened(bias), eps);
  const Op op("layer_norm", x, weight, bias);
  op.require_floating({x});
  op.require(x.dim() > 0 && x.size(-1) > 0, "the input has shape {}, but must be [..., features].", x.shape());
  require_per_feature(op, x, -1, {weight, bias});
  const Tensor table = as_table(x, -1), scale = per_feature(table, weight, 1);
  Tensor out = empty(x.shape(), x);
  const Tensor stats = wide_empty({table.size(0), 2}, x);
  op->layer_norm(out, stats, table, scale, per_feature(table, bias, 0), eps);
  differentiable(op.record(
      out, {x, weight, bias},
      [table = Saved(table), stats = Saved(stats), scale = Saved(scale), eps](const Tensor& grad, const Node& node) {
        if (creating_graph())
          return layer_norm_gradients(grad, node.input(0, from_table(*table, grad.shape(), -1)), node.input(1, *scale),
                                      eps);
        const Kernels& k = kernels(grad.device());
        const bool reuse = is_sole_owner(grad) && is_contiguous(grad);
        const Tensor g = as_table(grad, -1);
        Gradients grads(3);
        if (node.needs(1) || node.needs(2)) {
          for (const std::size_t i : {1, 2}) grads[i] = wide_empty({g.size(1)}, g);
          k.layer_norm_parameter_grads(grads[1], grads[2], g, *stats, *table);
        }
        if (node.needs(0)) {
          grads[0] = reuse ? grad : empty(grad.shape(), grad);
          k.layer_norm_grad(grads[0], g, *stats, *table, *scale);
        }
        return grads;
      }));
  mark_if_across_rows(out, x, x.dim() - 1, op.name());
  return out;
}

Tensor dropout(const Tensor& x, double p, bool training) { return dropped("dropout", x, p, training, false); }

template <class>
Tensor dropout2d(const Tensor& x, double p, bool training) {
  require(x.dim() >= 2, "dropout2d: the input has shape {}, but must be [batch, channels, ...].", x.shape());
  return dropped("dropout2d", x, p, training, true);
}
SHOAL_INSTANTIATE(dropout2d)

}  // namespace shoal
