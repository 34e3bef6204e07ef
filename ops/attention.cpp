// Attention, a block of queries at a time. Only one block's scores exist at once, and the gradient computes them again,
// unless they are few enough to keep. A GPU has fused kernels for the commonest case in bfloat16, which this one
// checks.
#include "ops/attention.h"

#include <array>
#include <cmath>

#include "engine/autograd/formula.h"
#include "engine/autograd/padding.h"
#include "engine/meta/meta.h"
#include "ops/convert.h"
#include "ops/fused_attention.h"
#include "ops/math.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

// In here a tensor is [batch, key heads, query heads of each, time, width], and a mask ends in [queries, keys].
constexpr int outer_dims = 4;

// A part of the scores. It is cut along one outer dimension, has one entry of those before, and all of those after.
struct Block {
  Shape first, sizes;
  std::int64_t times = 1;  // on a meta device, how many like blocks it stands for

  // The view of a tensor that is like the queries or the mask. A dimension of size 1 stays as it is.
  Tensor of(const Tensor& x, std::int64_t width) const {
    Shape shape = with_size(x.shape(), outer_dims, width);
    std::int64_t offset = 0;
    for (int dim = 0; dim < outer_dims; ++dim) {
      if (shape[dim] == 1) continue;
      shape.set(dim, sizes[dim]);
      offset += first[dim] * strides(x)[dim];
    }
    return view(x, shape, strides(x), offset);
  }
  Tensor of_mask(const Tensor& mask) const { return of(mask, std::min(mask.size(-1), sizes[-1])); }

  // Batches of matrices for a product. They are views of a row-major tensor, and may be copies of any other.
  Tensor queries(const Tensor& x) const { return matrices(of(x, x.size(-1))); }
  Tensor keys(const Tensor& x) const {
    const std::int64_t offset = first[0] * strides(x)[0] + first[1] * strides(x)[1];
    return matrices(view(x, {sizes[0], sizes[1], 1, sizes[-1], x.size(-1)}, strides(x), offset));
  }
  static Tensor matrices(const Tensor& x) {
    const Tensor stacked = x.reshape({x.size(0) * x.size(1), x.size(2) * x.size(3), x.size(4)});
    return strides(stacked)[2] == 1 && strides(stacked)[1] >= x.size(4) ? stacked : as_contiguous(stacked);
  }
};

struct Settings {
  double scale, dropout;
  bool causal;
  Generator generator;  // where dropout's numbers begin
};

// Its tensors are outside the graph.
class Attention {
 public:
  Attention(Tensor query, Tensor key, Tensor value, Tensor mask, const Settings& settings)
      : q_(std::move(query)),
        k_(std::move(key)),
        v_(std::move(value)),
        mask_(std::move(mask)),
        settings_(settings),
        kernels_(kernels(q_.device())) {}

  Tensor forward() {
    Tensor out = empty(with_size(q_.shape(), outer_dims, v_.size(-1)), q_);
    if (is_empty()) fill(out, 0);
    for (const Block& block : blocks()) {
      const meta::Repeat repeat(block.times);
      const Tensor p = weights(block, block.queries(q_), block.keys(k_));
      if (settings_.dropout > 0) multiply(p, dropout_factors(p));
      kernels_.matmul(block.queries(out), p, block.keys(v_), {});
      if (keeps_weights()) kept_ = p;
    }
    return out;
  }

  Gradients backward(const Tensor& grad, const Node& node, const Tensor& kept) {
    Gradients grads;
    const std::vector<Block> all = blocks();
    for (const Tensor& x : {q_, k_, v_, mask_}) {
      const std::size_t i = grads.size();
      grads.push_back(node.needs(i) ? empty(x.shape(), q_) : Tensor());
      const bool is_sum =
          all.empty() || i == 3 || (i > 0 && !has_all_queries(all[0]));  // else each part is written once
      if (node.needs(i) && is_sum) fill(grads[i], 0);
    }
    for (const Block& block : all) {
      const meta::Repeat repeat(block.times);
      const Tensor q = block.queries(q_), k = block.keys(k_), g = block.queries(grad);
      const Tensor p = kept.defined() ? kept : weights(block, q, k);
      const Tensor ds = product(g, block.keys(v_).transpose(1, 2));
      {
        const Tensor factors = settings_.dropout > 0 ? dropout_factors(p) : Tensor();
        if (factors.defined()) multiply(ds, factors);
        kernels_.softmax_grad(ds, ds, p, false);
        if (factors.defined()) multiply(p, factors);
      }
      if (node.needs(0)) kernels_.matmul(block.queries(grads[0]), ds, k, {});
      if (node.needs(1)) add_product(block.keys(grads[1]), ds.transpose(1, 2), q, block);
      if (node.needs(2)) add_product(block.keys(grads[2]), p.transpose(1, 2), g, block);
      if (node.needs(3)) add_to_mask(block.of_mask(grads[3]), ds.reshape(block.sizes));
    }
    for (const std::size_t i : {0, 1}) {
      if (node.needs(i)) grads[i] *= settings_.scale;
    }
    return grads;
  }

  const Generator& generator() const { return settings_.generator; }
  const Tensor& kept() const { return kept_; }

 private:
  bool is_empty() const { return q_.numel() == 0 || v_.numel() == 0; }

  // On a CPU, scores that are no larger than the queries and keys are one block, which is kept for the gradient.
  bool keeps_weights() const {
    return !acts_as_gpu(q_.device()) && settings_.dropout == 0 && scores() <= q_.numel() + k_.numel();
  }
  std::int64_t scores() const { return q_.numel() / q_.size(-1) * k_.size(3); }

  // The gradient holds three blocks of scores at once, which together are no larger than the inputs. A CPU is fastest
  // on blocks that stay in its cache. On a GPU, short sequences get up to 1 GiB, which saves many launches.
  std::int64_t scores_per_block() const {
    if (keeps_weights()) return scores();
    const std::int64_t room = std::max<std::int64_t>((q_.numel() + k_.numel()) / 2, 1 << 15);
    if (acts_as_gpu(q_.device())) return k_.size(3) <= 1024 ? std::max<std::int64_t>(room, 1 << 28) : room;
    return std::min(room, std::max<std::int64_t>(128 * k_.size(3), 1 << 16));
  }

  std::vector<Block> blocks() const {
    if (is_empty()) return {};
    Shape whole = with_size(q_.shape(), outer_dims, k_.size(3));
    Shape sizes = whole;
    std::int64_t room = scores_per_block() / whole[-1];
    for (int dim = outer_dims - 1; dim >= 0; --dim) {
      sizes.set(dim, std::clamp<std::int64_t>(room, 1, whole[dim]));
      room /= whole[dim];
    }
    std::int64_t times = 1;
    for (const int dim : {0, 1}) {
      if (!q_.device().is_meta() || sizes[dim] != 1) continue;
      times *= whole[dim];
      whole.set(dim, 1);
    }
    std::vector<Block> all;
    for (Shape first{0, 0, 0, 0}; first[0] < whole[0];) {
      Block& block = all.emplace_back(Block{first, sizes, times});
      for (int dim = 0; dim < outer_dims; ++dim) block.sizes.set(dim, std::min(sizes[dim], whole[dim] - first[dim]));
      if (settings_.causal && !has_all_queries(block))
        block.sizes.set(-1, std::min(whole[-1], first[3] + block.sizes[3]));  // none of them sees a later key
      int dim = outer_dims - 1;
      for (; dim > 0 && first[dim] + sizes[dim] >= whole[dim]; --dim) first.set(dim, 0);
      first.set(dim, first[dim] + sizes[dim]);
    }
    return all;
  }

  // Whether no other block meets this one's keys.
  bool has_all_queries(const Block& block) const {
    return block.sizes[2] == q_.size(2) && block.sizes[3] == q_.size(3);
  }

  Tensor weights(const Block& block, const Tensor& q, const Tensor& k) const {
    Tensor p = product(q, k.transpose(1, 2));
    kernels_.attention_weights(p.reshape(block.sizes),
                               mask_.defined() ? block.of_mask(mask_).expand(block.sizes) : Tensor(), settings_.scale,
                               settings_.causal ? block.first[3] + 1 : block.sizes[-1]);
    return p;
  }

  Tensor dropout_factors(const Tensor& p) {
    const double kept = 1 - settings_.dropout;
    Tensor factors = empty_like(p);
    kernels_.random(factors, settings_.generator.take(p.numel() + 2), Distribution::bernoulli, kept,
                    kept == 0 ? 0 : 1 / kept);
    return factors;
  }

  void multiply(const Tensor& x, const Tensor& by) const { kernels_.binary(functor::Multiply{}, x, x, by); }

  Tensor product(const Tensor& a, const Tensor& b) const {
    Tensor out = empty({a.size(0), a.size(1), b.size(2)}, a);
    kernels_.matmul(out, a, b, {});
    return out;
  }

  void add_product(const Tensor& total, const Tensor& a, const Tensor& b, const Block& block) const {
    has_all_queries(block) ? kernels_.matmul(total, a, b, {}) : kernels_.add_matmul(total[0], a[0], b[0]);
  }

  static void add_to_mask(const Tensor& total, const Tensor& ds) {
    Dims spread;
    for (int dim = 0; dim < ds.dim(); ++dim) {
      if (total.size(dim) != ds.size(dim)) spread.list.push_back(dim);
    }
    add_into(total, spread.list.size() == 0 ? ds : sum(ds, spread, true));
  }

  Tensor q_, k_, v_, mask_, kept_;
  Settings settings_;
  const Kernels& kernels_;
};

// The gradients of a fused pass whose backward kernel does not exist, as for wide heads on some GPUs.
Gradients unfused_gradients(const Tensor& grad, const Node& node, const AttentionPass& pass, const Settings& settings) {
  const auto wide_groups = [&](const Tensor& x) {
    return converted(x, DType::float32).reshape({x.size(0), pass.key.size(1), -1, x.size(2), x.size(3)});
  };
  Gradients grads = Attention(wide_groups(pass.query), wide_groups(pass.key), wide_groups(pass.value), {}, settings)
                        .backward(converted(grad, DType::float32), node, {});
  for (Tensor& each : grads) each = each.defined() ? converted(each, grad.dtype()) : each;
  return grads;
}

// Undefined if the device has no fused kernel for these tensors.
Tensor attend_fused(const Op& op, const Tensor& q, const Tensor& k, const Tensor& v, const Settings& settings) {
  const bool needed = should_record(std::initializer_list<Tensor>{q, k, v});
  const auto by_head = [](const Tensor& x) { return constant_of(x).flatten(1, 2); };
  const std::optional<AttentionPass> done =
      fused_attention(by_head(q), by_head(k), by_head(v), settings.scale, settings.causal, needed);
  if (!done) return {};
  const std::array saved{Saved(done->query, needed), Saved(done->key, needed), Saved(done->value, needed),
                         Saved(done->out, needed), Saved(done->stats, needed)};
  return op.record(done->out.reshape(with_size(q.shape(), outer_dims, v.size(-1))), {q, k, v, Tensor()},
                   [saved, scale = done->scale, settings](const Tensor& grad, const Node& node) {
                     const AttentionPass pass{*saved[0], *saved[1], *saved[2],      *saved[3],
                                              *saved[4], scale,     settings.causal};
                     Gradients grads = fused_attention_gradients(grad.flatten(1, 2), pass);
                     if (grads.empty()) return unfused_gradients(grad, node, pass, settings);
                     grads.resize(node.inputs.size());
                     for (std::size_t i = 0; i < grads.size(); ++i)
                       grads[i] = node.needs(i) ? grads[i].reshape(node.slot_of(i).shape) : Tensor();
                     return grads;
                   });
}

Tensor attend(const Op& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
              const AttentionOptions& options) {
  const Settings settings{options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(-1)))), options.dropout,
                          options.causal, options.dropout > 0 ? generator() : Generator()};
  if (is_bfloat16(q)) {
    // cuDNN has random numbers of its own, and promises no zeros for a query whose keys are all masked.
    const bool may_fuse = op->fused() != nullptr && !mask.defined() && options.dropout == 0;
    if (Tensor out = may_fuse ? attend_fused(op, q, k, v, settings) : Tensor(); out.defined()) return out;
    return attend(op, widened(q), widened(k), widened(v), mask, options).to(DType::bfloat16);
  }
  Attention attention(constant_of(q), constant_of(k), constant_of(v), mask.defined() ? constant_of(mask) : mask,
                      settings);
  const Tensor out = attention.forward();
  if (options.dropout > 0) generator() = attention.generator();
  const bool needed = should_record(std::initializer_list<Tensor>{q, k, v, mask});
  return op.record(out, {q, k, v, mask},
                   [q = Saved(q, needed), k = Saved(k, needed), v = Saved(v, needed), mask = Saved(mask, needed),
                    kept = Saved(attention.kept(), needed), settings](const Tensor& grad, const Node& node) {
                     return Attention(*q, *k, *v, *mask, settings).backward(grad, node, *kept);
                   });
}

// What comes before [heads, time, width].
Shape batch_of(const Tensor& x) {
  Shape batch;
  for (int dim = 0; dim < x.dim() - 3; ++dim) batch.push_back(x.size(dim));
  return batch;
}

Shape joined(Shape front, const Shape& back) {
  for (const std::int64_t size : back) front.push_back(size);
  return front;
}

std::int64_t size_or_one(const Tensor& x, int from_end) { return x.dim() < -from_end ? 1 : x.size(from_end); }

// With five dimensions: the batch in one, and the heads in two.
Tensor grouped(const Tensor& x, const Shape& batch, std::int64_t key_heads) {
  const std::int64_t heads = size_or_one(x, -3), first = heads == 1 ? 1 : key_heads;
  const Shape rest{heads, size_or_one(x, -2), size_or_one(x, -1)};
  const Shape ones(std::vector<std::int64_t>(batch.size() - batch_of(x).size(), 1));
  const Tensor spread = x.reshape(joined(joined(ones, batch_of(x)), rest)).expand(joined(batch, rest));
  return spread.reshape({count_elements(batch), first, first == 0 ? 1 : heads / first, rest[1], rest[2]});
}

}  // namespace

template <class>
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    AttentionOptions options) {
  const Op op("scaled_dot_product_attention", query, key, value, options.mask);
  op.require(key.defined() && value.defined(), "the key or the value is undefined.");
  op.require_floating({query, key, value});
  op.require(std::min({query.dim(), key.dim(), value.dim()}) >= 2 && query.size(-1) == key.size(-1) &&
                 query.size(-1) > 0 && key.size(-2) == value.size(-2),
             "query {}, key {} and value {} must be [batch, heads, time, width], with one width for query and key and "
             "one time for key and value.",
             query.shape(), key.shape(), value.shape());
  const std::int64_t heads = size_or_one(query, -3), key_heads = size_or_one(key, -3);
  op.require(key_heads == size_or_one(value, -3) && (heads == key_heads || (key_heads > 0 && heads % key_heads == 0)),
             "key {} and value {} must have one number of heads, which divides that of the query {}. If they are "
             "[batch, time, heads, width], transpose(1, 2) them.",
             key.shape(), value.shape(), query.shape());
  op.require(options.dropout >= 0 && options.dropout <= 1, "the dropout is {}, but must be from 0 to 1.",
             options.dropout);

  const Shape batch = broadcast(op, batch_of(query), broadcast(op, batch_of(key), batch_of(value)));
  const bool has_heads = std::max({query.dim(), key.dim(), value.dim()}) > 2;
  const Shape rows = joined(batch, has_heads ? Shape{heads, query.size(-2)} : Shape{query.size(-2)});
  Tensor mask = options.mask;
  if (mask.defined()) {
    const Shape scores = joined(rows, {key.size(-2)});
    bool fits = mask.dim() <= std::ssize(scores);
    for (int dim = -mask.dim(); fits && dim < 0; ++dim) fits = mask.size(dim) == 1 || mask.size(dim) == scores[dim];
    op.require(fits, "the mask {} does not broadcast to the scores {}.", mask.shape(), scores);
    op.require(mask.dtype() == DType::boolean || is_floating(mask.dtype()),
               "the mask is {}, but must be boolean or floating. Write mask != 0.", mask.dtype());
    if (is_floating(mask.dtype())) mask = mask.to(wide(query.dtype()));
    mask = grouped(mask, count_elements(batch_of(mask)) == 1 ? batch_of(mask) : batch, key_heads);
  }
  const auto prepared = [&](const Tensor& x) { return grouped(autocast(x), batch, key_heads); };
  Tensor out = attend(op, prepared(query), prepared(key), prepared(value), mask, options)
                   .reshape(joined(rows, {value.size(-1)}));
  for (const Tensor& x : {query, key}) {  // the reshapes may have hidden that the batch is first
    if (x.dim() == out.dim() && impl(x).batch.place == BatchMark::first) impl(out).batch = impl(x).batch;
  }
  if (!mask.defined() && !options.causal) mark_padding(out, padding_along(key, key.dim() - 2, Padding::in_attention));
  mark_if_across_rows(out, key, key.dim() - 2, op.name());
  return out;
}
SHOAL_INSTANTIATE(scaled_dot_product_attention)

}  // namespace shoal
