#include "ops/fused_attention.h"

#include <cmath>

#include "ops/op.h"

namespace shoal::detail {
namespace {

constexpr std::int64_t per_access = 8;  // bfloat16 elements in the 16 bytes that the kernels move at a time

// The tensor itself if the kernels can read it in place, as they can the parts of one projection.
Tensor readable(const Tensor& x) {
  bool fits = strides(x)[3] == 1 && impl(x).offset % per_access == 0 && !is_expanded(x);
  for (int dim = 0; dim < 3; ++dim) fits = fits && (x.size(dim) == 1 || strides(x)[dim] % per_access == 0);
  if (fits) return x;
  Tensor copy = empty(x.shape(), x);
  copy_into(copy, x);
  return copy;
}

// The heads or the time innermost, as in the query, so that joining the heads again copies nothing.
Tensor empty_output(const Tensor& query, std::int64_t width) {
  const std::int64_t heads = query.size(1), time = query.size(2);
  const Shape shape = with_size(query.shape(), 3, width), by_time{time * heads * width, width, heads * width, 1};
  return empty(shape, strides(query)[1] < strides(query)[2] ? by_time : row_major(shape), query.dtype(),
               query.device());
}

// If query, key and value are the consecutive heads of one dense tensor, so are their gradients. The gradient of the
// split() that made them is then that tensor, without a copy.
std::vector<Tensor> empty_gradients(const AttentionPass& pass) {
  const std::vector<Tensor> parts{pass.query, pass.key, pass.value};
  const TensorImpl& first = impl(pass.query);
  std::int64_t heads = 0;
  bool consecutive = true;
  for (const Tensor& part : parts) {
    consecutive = consecutive && impl(part).storage == first.storage && has_strides(part, first.strides) &&
                  with_size(part.shape(), 1, first.shape[1]) == first.shape &&
                  impl(part).offset == first.offset + heads * first.strides[1];
    heads += part.size(1);
  }
  const Shape shape = with_size(first.shape, 1, heads);
  const bool packed = consecutive && is_dense(view(pass.query, shape, first.strides));
  const Tensor whole = packed ? empty(shape, first.strides, first.dtype, first.device) : Tensor();
  std::vector<Tensor> grads;
  grads.reserve(parts.size());
  for (const Tensor& part : parts) {
    grads.push_back(packed ? view(whole, part.shape(), first.strides, impl(part).offset - first.offset)
                           : empty_output(part, part.size(3)));
  }
  return grads;
}

}  // namespace

std::optional<AttentionPass> fused_attention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                                             bool causal, bool for_gradient) {
  const FusedKernels* fused = kernels(query.device()).fused();
  if (!fused || !is_bfloat16(query) || query.numel() == 0 || value.numel() == 0) return {};
  if (query.size(3) % per_access != 0 || value.size(3) % per_access != 0) return {};
  // The kernels may look for a row's largest score before they scale it.
  const auto factor = static_cast<float>(scale);
  if (!std::isnormal(factor) || factor < 0) return {};
  // Each new shape compiles a kernel, and generating text meets every length once.
  const std::int64_t queries = query.size(2), keys = key.size(2);
  if (for_gradient ? std::min(queries, keys) == 1 : queries % 64 != 0 || keys % 64 != 0) return {};

  AttentionPass pass{readable(query), readable(key), readable(value), {}, {}, factor, causal};
  pass.out = empty_output(pass.query, value.size(3));
  if (for_gradient) pass.stats = empty(with_size(query.shape(), 3, 1), DType::float32, query.device());
  return fused->attention(pass) ? std::optional(pass) : std::nullopt;
}

std::vector<Tensor> fused_attention_gradients(const Tensor& grad, const AttentionPass& pass) {
  Tensor like_out = grad;
  if (!has_strides(grad, strides(pass.out)) || impl(grad).offset % per_access != 0)
    copy_into(like_out = empty_like(pass.out), grad);
  std::vector<Tensor> grads = empty_gradients(pass);
  if (!kernels(grad.device()).fused()->attention_grad(grads[0], grads[1], grads[2], like_out, pass)) grads.clear();
  return grads;
}

}  // namespace shoal::detail
