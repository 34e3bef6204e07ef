#include "ops/reduce.h"

#include <algorithm>
#include <array>
#include <bitset>

#include "engine/autograd/formula.h"
#include "engine/autograd/padding.h"
#include "engine/runtime/warn.h"
#include "ops/math.h"
#include "ops/op.h"

namespace shoal {

using namespace detail;

namespace {

// Which dimensions of a tensor go.
struct Plan {
  Plan(const Op& op, const Tensor& x, const Dims& dims) : kept(x.shape()) {
    for (const std::int64_t dim : dims.list) {
      if (x.dim() == 0 && (dim == 0 || dim == -1)) continue;
      op.require(!reduced[op.dim(dim, x)], "{} names a dimension twice.", dims.list);
      reduced.set(op.dim(dim, x));
    }
    if (dims.list.size() == 0) reduced.set();
    for (int dim = 0; dim < x.dim(); ++dim) {
      if (reduced[dim]) {
        count *= x.size(dim);
        kept.set(dim, 1);
      } else {
        dropped.push_back(x.size(dim));
      }
    }
  }

  bool takes_batch(const Tensor& x) const { return x.dim() > 0 && reduces_batch(x, reduced, dropped.size() == 0); }
  // How often each element is counted because expand() has repeated it.
  double copies_in(const Tensor& x) const {
    double copies = 1;
    for (int dim = 0; dim < x.dim(); ++dim)
      copies *= reduced[dim] && strides(x)[dim] == 0 ? static_cast<double>(x.size(dim)) : 1;
    return copies;
  }
  // For a result that still has the batch.
  void keep_batch(const Tensor& out, const Tensor& x) const {
    const int batch = impl(x).batch.dim();
    if (batch <= 0 || reduced[batch] || out.dim() == x.dim()) return;
    move_batch(out, batch - static_cast<int>((reduced << (Shape::max_size - batch)).count()));
  }
  void mark_statistic(const Tensor& out, const Tensor& x, const char* op) const {
    if (!takes_batch(x)) return keep_batch(out, x);
    if (!is_one_row(x)) return detail::mark_statistic(out, op);
    if (out.dim() < x.dim()) impl(out).batch.place = BatchMark::row;
  }

  std::bitset<Shape::max_size> reduced;
  Shape kept, dropped;     // the result's shape, with and without keepdim
  std::int64_t count = 1;  // elements per result
};

// Whether a sum or a softmax of bfloat16 is rounded to that, or left as float32.
enum class Result { rounded, wide };

Result by_autocast() { return task_context().autocast ? Result::wide : Result::rounded; }
DType dtype_of(Result result, const Tensor& x) { return result == Result::wide ? wide(x.dtype()) : x.dtype(); }

// Reduces in the order of memory, so that it copies only when the reduced dimensions are not neighbours there.
Tensor run(const Op& op, Reducer reducer, const Tensor& input, const Plan& plan, bool keepdim, double divisor = 1,
           Result result = Result::rounded) {
  const Tensor x = reducer == Reducer::sum ? input.to(facts_of(input.dtype()).summed_as) : input;
  const Shape layout = dense_strides(x);
  std::vector<int> order;  // innermost first
  order.reserve(Shape::max_size);
  for (int dim = x.dim() - 1; dim >= 0; --dim) {
    if (x.size(dim) == 1) continue;
    order.insert(std::find_if(order.begin(), order.end(), [&](int other) { return layout[other] > layout[dim]; }), dim);
  }
  const auto goes = [&](int dim) { return plan.reduced[dim]; };
  if (!std::is_partitioned(std::find_if(order.begin(), order.end(), goes), order.end(), goes)) {
    std::stable_partition(order.begin(), order.end(),
                          [&, inner = goes(order[0])](int dim) { return goes(dim) == inner; });
  }

  Shape in_strides = layout, out_strides = row_major(plan.kept), dropped_strides;
  Extent extent{1, 1, 1};
  for (const int dim : order) {
    in_strides.set(dim, extent.outer * extent.length * extent.inner);
    out_strides.set(dim, extent.outer * extent.inner);
    (goes(dim) ? extent.length : extent.length == 1 ? extent.inner : extent.outer) *= x.size(dim);
  }
  for (int dim = 0; dim < x.dim(); ++dim) {
    if (!goes(dim)) dropped_strides.push_back(out_strides[dim]);
  }
  Tensor out = empty(keepdim ? plan.kept : plan.dropped, keepdim ? out_strides : dropped_strides, dtype_of(result, x),
                     x.device());
  op->reduce(reducer, out, with_strides(x, in_strides), extent, divisor);
  if (plan.reduced[0]) mark_reduced(out, input);
  return out;
}

void warn_if_piece(const Op& op, const Tensor& x) {
  if (!impl(x).storage->is_piece) return;
  warn(Warning::partial_gradient,
       "{}: the gradient {} is this rank's piece under FullyShardedDataParallel, so the result is not the whole "
       "gradient's. Take the norm from clip_grad_norm_, or all_reduce() a sum.",
       op.name(), x.shape());
}

Tensor sum_over(const Op& op, const Tensor& x, const Plan& plan, bool keepdim, double divisor, Result result) {
  const auto gradient = [source = x.shape(), dtype = x.dtype(), kept = plan.kept, divisor](const Tensor& grad) {
    return Gradients{(divisor == 1 ? grad : widened(grad) / divisor).to(dtype).reshape(kept).expand(source)};
  };
  Tensor out = differentiable(op.record(run(op, Reducer::sum, x, plan, keepdim, divisor, result), {x}, gradient));
  plan.keep_batch(out, x);
  return out;
}

Tensor extreme(const char* name, Reducer reducer, const Tensor& x, const Dims& dims, bool keepdim) {
  if (is_bfloat16(x)) return in_float32(x, [&](const Tensor& y) { return extreme(name, reducer, y, dims, keepdim); });
  const Op op(name, x);
  const Plan plan(op, x, dims);
  op.require(plan.count > 0, "there is no element to choose in a tensor of shape {}.", x.shape());
  Tensor out = run(op, reducer, x, plan, keepdim);
  if (reducer == Reducer::max) note_lengths(x, out);
  differentiable(
      op.record(out, {x}, [x = saved_for(x, x), out = saved_for(x, out), kept = plan.kept, dims](const Tensor& grad) {
        const Tensor chosen = (*x == (*out).reshape(kept)).to(grad.dtype());
        return Gradients{grad.reshape(kept) / sum(chosen, dims, true) * chosen};
      }));
  plan.mark_statistic(out, x, name);
  return out;
}

Tensor place_of(const char* name, Reducer reducer, const Tensor& x, int dim, bool keepdim) {
  if (x.defined() && x.dim() == 0) return place_of(name, reducer, x.detach().unsqueeze(0), dim, false);
  const Op op(name, x);
  const Plan plan(op, x, dim);
  op.require(plan.count > 0, "there is no element to choose along dimension {} of {}.", dim, x.shape());
  Tensor out = empty(keepdim ? plan.kept : plan.dropped, DType::int64, x.device());
  op->arg_extreme(reducer, out, as_contiguous(is_floating(x.dtype()) ? widened(x.detach()) : x.to(DType::int64)),
                  extent_around(x.shape(), op.dim(dim, x)));
  follow_batch(name, NodeKind::op, {&out, 1}, {&x, 1});
  if (depends_on_shard(x)) impl(out).batch.indices = BatchMark::chosen;
  plan.mark_statistic(out, x, name);
  return out;
}

Tensor any_or_all(const char* name, Reducer reducer, const Tensor& x, const Dims& dims, bool keepdim) {
  const Op op(name, x);
  const Plan plan(op, x, dims);
  Tensor out = run(op, reducer, x.dtype() == DType::boolean ? x : x != 0, plan, keepdim);
  follow_batch(name, NodeKind::op, {&out, 1}, {&x, 1});
  plan.mark_statistic(out, x, name);
  return out;
}

Tensor softmax_along(const char* name, const Tensor& input, int dim, bool log) {
  if (input.defined() && input.dim() == 0) return softmax_along(name, input.unsqueeze(0), dim, log)[0];
  const Op op(name, input);
  op.require_floating({input});
  if (op.dim(dim, input) != input.dim() - 1) {
    Tensor out = softmax_along(name, input.transpose(dim, -1), -1, log).transpose(dim, -1);
    mark_padding(out, std::exchange(impl(out).batch, impl(input).batch).padding);
    mark_mixing(out, input, op.dim(dim, input), name);
    return out;
  }
  Tensor out = empty(input.shape(), dtype_of(by_autocast(), input), input.device());
  op->softmax(out, as_contiguous(input), log);
  differentiable(op.record(
      out, {input}, [out = saved_for(input, out), log, dtype = input.dtype()](const Tensor& grad, const Node& node) {
        if (creating_graph()) {
          const Tensor y = widened(node.output(*out)), g = widened(grad);
          return Gradients{(log ? g - exp(y) * sum(g, -1, true) : y * (g - sum(g * y, -1, true))).to(dtype)};
        }
        const bool reuse = is_sole_owner(grad) && is_contiguous(grad) && grad.dtype() == dtype;
        const Tensor result = reuse ? grad : empty(grad.shape(), dtype, grad.device());
        kernels(grad.device()).softmax_grad(result, as_contiguous(grad), *out, log);
        return Gradients{result};
      }));
  mark_padding(out, unmasked_padding(out, out.dim() - 1, log ? -60 : 1e-26, Padding::in_softmax));
  mark_mixing(out, input, op.dim(dim, input), name);
  return out;
}

Tensor sum_as(Result result, const Tensor& x, const Dims& dims, bool keepdim) {
  const Op op("sum", x);
  const Plan plan(op, x, dims);
  Tensor out = sum_over(op, x, plan, keepdim, 1, result);
  if (plan.takes_batch(x)) {
    mark_term(out, x, {});
    return out;
  }
  mark_padding(out, padding_along(x, plan.reduced, Padding::in_sum));
  const double copies = is_followed(x) ? plan.copies_in(x) : 1;
  return linear_in(
      out, x, [=](const Tensor& terms) { return sum_as(result, terms, dims, keepdim); },
      copies == 1 ? Factor() : Factor{empty({}, x), copies});
}

Tensor mean_as(Result result, const Tensor& x, const Dims& dims, bool keepdim) {
  const Op op("mean", x);
  op.require_floating({x});
  const Plan plan(op, x, dims);
  warn_if_piece(op, x);
  const auto count = static_cast<double>(plan.count);
  Tensor out = sum_over(op, x, plan, keepdim, count, result);
  if (plan.takes_batch(x)) {
    mark_mean(out, x, count);
    return out;
  }
  mark_padding(out, padding_along(x, plan.reduced, Padding::in_mean));
  linear_in(out, x, [=](const Tensor& terms) { return mean_as(result, terms, dims, keepdim); });
  if (const Formula* inner = formula_of(x); inner != nullptr && inner->count && formula_of(out) != nullptr) {
    Count nested = *inner->count;  // a mean of means over the batch has the product of their counts
    nested.number *= count;
    if (!nested.is_undivided()) mark_term(out, x, nested);
  }
  return out;
}

}  // namespace

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) { return sum_as(by_autocast(), x, dims, keepdim); }
Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) { return mean_as(by_autocast(), x, dims, keepdim); }
Tensor detail::wide_sum(const Tensor& x, const Dims& dims) { return sum_as(Result::wide, x, dims, false); }

Tensor var(const Tensor& x, const Dims& dims, VarOptions options) {
  if (is_bfloat16(x)) return as_statistic(var(widened(x), dims, options));
  const Op op("var", x);
  op.require_floating({x});
  const Plan plan(op, x, dims);
  const double divisor = std::max(0.0, static_cast<double>(plan.count - options.correction));
  Tensor out = run(op, Reducer::variance, x, plan, options.keepdim, divisor);
  differentiable(
      op.record(out, {x}, [x = saved_for(x, x), kept = plan.kept, dims, divisor](const Tensor& grad, const Node& node) {
        // The deviations sum to zero, so no gradient passes through the mean.
        const Tensor values = node.input(0, *x);
        Tensor deviations = values - mean(values, dims, true);
        if (creating_graph()) return Gradients{deviations * (grad * (2 / divisor)).reshape(kept)};
        const Tensor rest = mean(deviations, dims, true);  // what rounding the first mean left over
        deviations -= masked_fill(rest, rest != rest, 0);
        return Gradients{deviations *= (grad * (2 / divisor)).reshape(kept)};
      }));
  plan.mark_statistic(out, x, "var");
  return out;
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) { return extreme("amax", Reducer::max, x, dims, keepdim); }
Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) { return extreme("amin", Reducer::min, x, dims, keepdim); }

Tensor argmax(const Tensor& x, int dim, bool keepdim) { return place_of("argmax", Reducer::max, x, dim, keepdim); }

Tensor softmax(const Tensor& x, int dim) { return softmax_along("softmax", x, dim, false); }
Tensor log_softmax(const Tensor& x, int dim) { return softmax_along("log_softmax", x, dim, true); }

Tensor detail::two_norm(const Tensor& x, const Dims& dims, bool keepdim) {
  const Op op("norm", x);
  const Plan plan(op, x, dims);
  Tensor out = run(op, Reducer::norm, x, plan, keepdim);
  differentiable(op.record(
      out, {x}, [x = saved_for(x, x), out = saved_for(x, out), kept = plan.kept](const Tensor& grad, const Node& node) {
        const Tensor length = node.output(*out);
        return Gradients{node.input(0, *x) * (grad / masked_fill(length, length == 0, INFINITY)).reshape(kept)};
      }));
  plan.mark_statistic(out, x, "norm");
  if (plan.takes_batch(x) && !is_one_row(x)) mark_norm(out, x);
  warn_if_piece(op, x);
  return out;
}

template <class>
Tensor argmin(const Tensor& x, int dim, bool keepdim) {
  return place_of("argmin", Reducer::min, x, dim, keepdim);
}
template <class>
Tensor any(const Tensor& x, const Dims& dims, bool keepdim) {
  return any_or_all("any", Reducer::max, x, dims, keepdim);
}
template <class>
Tensor all(const Tensor& x, const Dims& dims, bool keepdim) {
  return any_or_all("all", Reducer::min, x, dims, keepdim);
}

SHOAL_INSTANTIATE(argmin)
SHOAL_INSTANTIATE(any)
SHOAL_INSTANTIATE(all)

}  // namespace shoal
