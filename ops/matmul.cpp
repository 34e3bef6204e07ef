#include "ops/matmul.h"

#include <array>
#include <tuple>

#include "engine/autograd/formula.h"
#include "engine/autograd/unseen.h"
#include "engine/pager.h"
#include "ops/convert.h"
#include "ops/fused_kernels.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

// The last two dimensions swapped, outside the graph.
Tensor transposed(const Tensor& x) {
  const auto swapped = [](const Shape& list) {
    Shape result = list;
    result.set(-1, list[-2]);
    result.set(-2, list[-1]);
    return result;
  };
  return view(x, swapped(x.shape()), swapped(strides(x)));
}

// Whether the elements along `inner` are adjacent, and those lines do not overlap.
bool lies_along(const Tensor& x, int inner, int outer) {
  const Shape &sizes = x.shape(), &steps = strides(x);
  return (sizes[inner] == 1 || steps[inner] == 1) && (sizes[outer] == 1 || steps[outer] >= sizes[inner]);
}

bool lies_in_rows(const Tensor& x) { return lies_along(x, -1, -2); }

// Libraries take matrices that lie in rows or in columns; anything else is copied.
Tensor as_matrices(const Tensor& x) { return lies_in_rows(x) || lies_along(x, -2, -1) ? x : as_contiguous(x); }

// [M, K] by [K, N], or a batch of each, outside the graph. That of two bfloat16 may be asked for as float32.
Tensor product(const Tensor& a, const Tensor& b, const Tensor& bias = {}, std::optional<DType> dtype = {}) {
  Tensor out = empty(with_size(a.shape(), -1, b.size(-1)), dtype.value_or(a.dtype()), a.device());
  if (a.numel() != 0 && b.numel() != 0) {
    kernels(a.device()).matmul(out, as_matrices(a), as_matrices(b), bias.defined() ? as_contiguous(bias) : bias);
  } else if (bias.defined()) {
    copy_into(out, view(bias, out.shape(), {0, strides(bias)[0]}));
  } else {
    fill(out, 0);
  }
  return out;
}

// The product, lying in rows or in columns: a gradient that lies as its tensor does is never transposed in memory.
Tensor product_in(bool rows, const Tensor& a, const Tensor& b) {
  return rows ? product(a, b) : transposed(product(transposed(b), transposed(a)));
}

Tensor recorded_product(const Op& op, const Tensor& a, const Tensor& b) {
  return differentiable(
      op.record(product(a, b), {a, b},
                [a_rows = lies_in_rows(a), b_rows = lies_in_rows(b), left = saved_for(b, a), right = saved_for(a, b)](
                    const Tensor& grad, const Node& node) {
                  if (creating_graph()) {
                    return Gradients{node.needs(0) ? matmul(grad, node.input(1, *right).transpose(-1, -2)) : Tensor(),
                                     node.needs(1) ? matmul(node.input(0, *left).transpose(-1, -2), grad) : Tensor()};
                  }
                  return Gradients{node.needs(0) ? product_in(a_rows, grad, transposed(*right)) : Tensor(),
                                   node.needs(1) ? product_in(b_rows, transposed(*left), grad) : Tensor()};
                }));
}

// `size` entries along a dimension, outside the graph.
Tensor part(const Tensor& x, int dim, std::int64_t first, std::int64_t size) {
  return x.size(dim) == size ? x : view(x, with_size(x.shape(), dim, size), strides(x), first * strides(x)[dim]);
}

// The dtype of the gradient of a layer's input. Only Autocast makes it differ from grad's. The input may have been
// converted since the forward pass, which the backward pass then reports.
DType gradient_dtype(const Node& node, std::size_t input, const Tensor& grad) {
  return is_bfloat16(grad) && node.slot_of(input).dtype == DType::float32 ? DType::float32 : grad.dtype();
}

// The gradient of a layer's weights. With micro-batches it is added straight to what they have accumulated.
Tensor weight_gradient(const Node& node, const Tensor& grad, const Tensor& x) {
  const Tensor a = transposed(grad);
  const auto add = [&](const Tensor& sum) { kernels(x.device()).add_matmul(sum, a, as_matrices(x)); };
  return a.numel() != 0 && x.numel() != 0 && add_to_leaf(node, 1, add)
             ? Tensor()
             : product(a, x, {}, gradient_dtype(node, 1, grad));
}

// The sum of the rows.
Tensor bias_gradient(const Node& node, const Tensor& grad) {
  if (!is_contiguous(grad)) return wide_sum(grad, 0).to(gradient_dtype(node, 2, grad));
  Tensor sum = empty({grad.size(1)}, wide(grad.dtype()), grad.device());
  kernels(grad.device()).reduce(Reducer::sum, sum, grad, {1, grad.size(0), grad.size(1)}, 1);
  return sum.to(gradient_dtype(node, 2, grad));
}

// How many outputs a GPU computes for a layer under Autocast. Its fast kernels need rows that start at multiples of 16
// bytes. So a large layer, such as one with an output for each of 50,257 tokens, is worth padding with zeros, though
// its result and that result's gradient must then be copied.
std::int64_t padded_outputs(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto can_pad = [](const Tensor& t) {
    return !t.defined() || (t.dtype() == DType::float32 && is_contiguous(t));
  };
  const bool large = x.size(0) >= 256 && std::min(weight.size(0), weight.size(1)) >= 512;
  return large && can_pad(weight) && can_pad(bias) ? (weight.size(0) + 7) / 8 * 8 : weight.size(0);
}

// What autocast() would give for linear's tensors, outside the graph. A GPU rounds them in one launch, and may pad.
std::array<Tensor, 3> operands(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  std::array all{x, weight, bias};
  if (!task_context().autocast) return all;
  const FusedKernels* fused = kernels(x.device()).fused();
  const std::int64_t outputs = padded_outputs(x, weight, bias);
  std::vector<Tensor> from, to;
  for (Tensor& each : all) {
    if (!each.defined() || each.dtype() != DType::float32) continue;
    if (!fused || !is_dense(each)) {
      each = converted(each, DType::bfloat16);
      continue;
    }
    from.push_back(each);
    const bool grows = &each != all.data() && outputs != each.size(0);
    each = grows ? empty(with_size(each.shape(), 0, outputs), DType::bfloat16, x.device())
                 : empty_like(each, DType::bfloat16);
    to.push_back(each);
  }
  if (fused) fused->round_each(to, from);
  copied_from(weight, all[1]);
  return all;
}

// The gradients of the input and weight of a layer that was padded to `outputs`. `grad` may be the step's largest
// tensor, so it is padded a quarter at a time, unless that is small beside the weight.
std::pair<Tensor, Tensor> padded_gradients(const Tensor& grad, const Node& node, const Tensor& x, const Tensor& w,
                                           std::int64_t outputs) {
  const std::int64_t rows = grad.size(0), used = grad.size(1), inputs = (node.needs(0) ? w : x).size(1);
  const std::int64_t block = std::min(rows, std::max((rows + 3) / 4, inputs));
  const Tensor padded = empty({block, outputs}, grad);
  fill(part(padded, 1, used, outputs - used), 0);
  const auto room = [&](std::size_t i, std::int64_t height) {
    return node.needs(i) ? empty({height, inputs}, node.slot_of(i).dtype, grad.device()) : Tensor();
  };
  const Tensor x_grad = room(0, rows), w_grad = room(1, outputs);
  const Kernels& k = kernels(grad.device());
  for (std::int64_t first = 0; first < rows; first += block) {
    const std::int64_t count = std::min(block, rows - first);
    const Tensor g = part(padded, 0, 0, count);
    copy_into(part(g, 1, 0, used), part(grad, 0, first, count));
    if (node.needs(0)) k.matmul(part(x_grad, 0, first, count), g, w, {});
    if (!node.needs(1)) continue;
    const Tensor a = transposed(g), b = as_matrices(part(x, 0, first, count));
    first == 0 ? k.matmul(w_grad, a, b, {}) : k.add_matmul(w_grad, a, b);
  }
  return {x_grad, node.needs(1) ? part(w_grad, 0, 0, used) : Tensor()};
}

// linear's gradients as recorded ops. `x` and `w` are the operands, which Autocast may have rounded.
Gradients recorded_linear_gradients(const Tensor& grad, const Node& node, const Tensor& x, const Tensor& w) {
  const auto input = [&](std::size_t i, const Tensor& value) {
    return node.inputs[i].node ? node.input(i, converted(value, node.slot_of(i).dtype)).to(value.dtype()) : value;
  };
  Gradients grads{node.needs(0) ? matmul(grad, input(1, part(w, 0, 0, grad.size(1)))) : Tensor(),
                  node.needs(1) ? matmul(grad.transpose(0, 1), input(0, x)) : Tensor(),
                  node.needs(2) ? wide_sum(grad, 0) : Tensor()};
  for (std::size_t i = 0; i < grads.size(); ++i) {
    if (node.needs(i)) grads[i] = grads[i].to(node.slot_of(i).dtype);
  }
  return grads;
}

// The product of x's vectors with a matrix, in x's shape.
Tensor unflattened(const Tensor& product, const Tensor& x) {
  Tensor out = product.reshape(with_size(x.shape(), -1, product.size(1)));
  if (const BatchMark& batch = impl(x).batch; batch.dim() >= 0 && batch.dim() + 1 < x.dim()) impl(out).batch = batch;
  return out;
}

Shape batch_of(const Tensor& x) { return without_dim(without_dim(x.shape(), x.dim() - 1), x.dim() - 2); }

Shape followed_by(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

}  // namespace

Tensor matmul(const Tensor& left, const Tensor& right) {
  const Op op("matmul", left, right);
  const Tensor a = autocast(left), b = autocast(right);
  op.require(a.dim() > 0 && b.dim() > 0, "shapes {} and {}: each needs a dimension. Use * for a number.", a.shape(),
             b.shape());
  op.require(a.size(-1) == b.size(b.dim() == 1 ? 0 : -2), "inner sizes differ: {} and {}. Transpose one?", a.shape(),
             b.shape());
  op.require(a.dtype() == b.dtype() && size_of(a.dtype()) > 1,
             "the tensors are {} and {}, but must have one dtype, floating or int64. Convert with to(DType).",
             left.dtype(), right.dtype());
  if (b.dim() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);
  if (a.dim() == 2 && b.dim() == 2) {
    Tensor out = recorded_product(op, a, b);
    mark_product(out, a, b);
    return out;
  }
  if (b.dim() == 2) return unflattened(recorded_product(op, a.flatten(0, -2), b), a);

  const Shape batch = broadcast(op, batch_of(a), batch_of(b));
  const auto stacked = [&](const Tensor& x) {
    return x.expand(followed_by(batch, x.size(-2), x.size(-1))).flatten(0, -3);
  };
  Tensor out = recorded_product(op, stacked(a), stacked(b)).reshape(followed_by(batch, a.size(-2), b.size(-1)));
  // Dimensions are matched from the end.
  const auto place_in = [&](const Tensor& x, int summed) {
    const int dim = impl(x).batch.dim();
    return dim < 0 || dim == x.dim() + summed ? -1 : dim + out.dim() - x.dim();
  };
  const int of_a = place_in(a, -1), of_b = place_in(b, -2);
  const int place = !impl(a).batch.is_shard() ? of_b : !impl(b).batch.is_shard() || of_a == of_b ? of_a : -1;
  if (place > 0) move_batch(out, place);
  if (of_a == out.dim() - 2 && of_b == out.dim() - 1) mark_nonlinear(out, op.name());
  return out;
}

Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const Op op("linear", input, weight, bias);
  op.require_floating({input, weight, bias});
  op.require(weight.dim() == 2, "the weight has shape {}, but must be [out, in].", weight.shape());
  op.require(input.dim() > 0 && input.size(-1) == weight.size(1),
             "input {} does not end in the {} features that the weight {} expects. Is a flatten(1) missing?",
             input.shape(), weight.size(1), weight.shape());
  if (bias.defined()) {
    op.require(bias.shape() == Shape{weight.size(0)}, "the bias {} does not fit the weight {}.", bias.shape(),
               weight.shape());
  }
  const Tensor x = input.dim() == 2 ? input : input.dim() == 1 ? input.unsqueeze(0) : input.flatten(0, -2);
  // Autocast's casts are not recorded, so that float32 gradients come straight from the products, unrounded.
  const auto [rows, w, b] = operands(x, weight, bias);
  const Tensor out = differentiable(op.record(
      as_contiguous(part(product(rows, transposed(w), b), 1, 0, weight.size(0))), {x, weight, bias},
      [x = saved_for(weight, rows), outputs = w.size(0), w = saved_for(x, w)](const Tensor& grad, const Node& node) {
        if (creating_graph()) return recorded_linear_gradients(grad, node, *x, *w);
        const Tensor g = as_matrices(grad);
        Gradients grads(3);
        if (outputs == g.size(1)) {
          if (node.needs(0)) grads[0] = product(g, *w, {}, gradient_dtype(node, 0, g));
          if (node.needs(1)) grads[1] = weight_gradient(node, g, *x);
        } else if (node.needs(0) || node.needs(1)) {
          std::tie(grads[0], grads[1]) = padded_gradients(g, node, *x, *w, outputs);
        }
        if (node.needs(2)) grads[2] = bias_gradient(node, g);
        return grads;
      }));
  if (impl(x).batch.dim() == 0)
    impl(weight).batch.dim() == 0 ? mark_nonlinear(out, op.name()) : note_if_rows(out, weight, 0);
  if (impl(weight).batch.dim() == 0 && !impl(x).batch.is_shard()) move_batch(out, 1);
  if (input.dim() > 1) mark_if_across_rows(out, input, input.dim() - 1, op.name());
  return input.dim() == 2 ? out : unflattened(out, input);
}

}  // namespace shoal
