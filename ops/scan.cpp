// Running sums and products. Both are the recurrence y[j] = a[j] y[j - 1] + b[j], and so are their gradients.
#include "engine/autograd/formula.h"
#include "ops/index.h"
#include "ops/math.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

// Each element's neighbour before it along `dim`, or after it; `edge` where it has none.
Tensor neighbours(const Tensor& x, int dim, bool after, double edge) {
  if (x.numel() == 0) return x;
  const Tensor end = filled(with_size(x.shape(), dim, 1), edge, x.dtype(), x.device());
  return after ? cat({x.slice(dim, 1), end}, dim) : cat({end, x.slice(dim, 0, -1)}, dim);
}

// See Kernels::recurrence. It divides by nothing, so zeros among the factors do no harm.
Tensor recurrence(const char* name, const Tensor& a, const Tensor& b, int dim, bool reverse) {
  const Tensor& like = a.defined() ? a : b;
  const Tensor out = empty(like.shape(), like);
  kernels(out.device())
      .recurrence(out, a.defined() ? as_contiguous(a) : a, b.defined() ? as_contiguous(b) : b,
                  extent_around(out.shape(), dim), reverse);
  const double start = b.defined() ? 0 : 1;
  return differentiable(
      record(name, out, {a, b}, [=, a = Saved(a), y = saved_for(a, out)](const Tensor& grad, const Node& node) {
        const Tensor factors = node.input(0, *a);
        const Tensor carried =
            recurrence(name, factors.defined() ? neighbours(factors, dim, !reverse, 0) : factors, grad, dim, !reverse);
        return Gradients{node.needs(0) ? carried * neighbours(node.output(*y), dim, reverse, start) : Tensor(),
                         carried};
      }));
}

Tensor running(const char* name, const Tensor& x, int dim, bool product) {
  if (is_bfloat16(x)) return as_statistic(running(name, widened(x), dim, product));
  const Op op(name, x);
  if (x.dim() == 0) return running(name, x.unsqueeze(0), dim, product).squeeze(0);
  const Tensor wide = x.to(facts_of(x.dtype()).summed_as);
  Tensor out = recurrence(name, product ? wide : Tensor(), product ? Tensor() : wide, op.dim(dim, x), false);
  mark_if_across_rows(out, x, op.dim(dim, x), name);
  return out;
}

}  // namespace

template <class>
Tensor cumsum(const Tensor& x, int dim) {
  return running("cumsum", x, dim, false);
}
template <class>
Tensor cumprod(const Tensor& x, int dim) {
  return running("cumprod", x, dim, true);
}

SHOAL_INSTANTIATE(cumsum)
SHOAL_INSTANTIATE(cumprod)

}  // namespace shoal
