// shoal's side of the cases in shapes.py.
#include "tests/golden/golden.h"

namespace shoal::golden {
namespace {

// The arguments after keepdim.
Dims dims(In in, std::size_t first = 1) {
  Dims chosen;
  chosen.list = in.from(first);
  return chosen;
}

}  // namespace

Ops shape_ops() {
  return {
      {"sum", [](In in) { return sum(in[0], dims(in), in.flag(0)); }},
      {"mean", [](In in) { return mean(in[0], dims(in), in.flag(0)); }},
      {"amax", [](In in) { return amax(in[0], dims(in), in.flag(0)); }},
      {"amin", [](In in) { return amin(in[0], dims(in), in.flag(0)); }},
      {"var", [](In in) { return var(in[0], dims(in), {.keepdim = in.flag(0)}); }},
      {"var_biased", [](In in) { return var(in[0], dims(in), {.correction = 0, .keepdim = in.flag(0)}); }},
      {"argmax", [](In in) { return argmax(in[0], in.whole(0), in.flag(1)); }},
      {"softmax", [](In in) { return softmax(in[0], in.whole(0)); }},
      {"log_softmax", [](In in) { return log_softmax(in[0], in.whole(0)); }},
      {"reshape", [](In in) { return in[0].reshape(in.from(0)); }},
      {"flatten", [](In in) { return in[0].flatten(in.whole(0), in.whole(1)); }},
      {"permute", [](In in) { return in[0].permute(in.from(0)); }},
      {"transpose", [](In in) { return in[0].transpose(in.whole(0), in.whole(1)); }},
      {"narrow", [](In in) { return in[0].narrow(in.whole(0), in.whole(1), in.whole(2)); }},
      {"row", [](In in) { return in[0][in.whole(0)]; }},
      {"squeeze", [](In in) { return in[0].squeeze(in.whole(0)); }},
      {"unsqueeze", [](In in) { return in[0].unsqueeze(in.whole(0)); }},
      {"expand", [](In in) { return in[0].expand(in.from(0)); }},
      {"clone", [](In in) { return in[0].clone(); }},
      {"flip", [](In in) { return flip(in[0], in.whole(0)); }},
      {"split", [](In in) { return split(in[0], in.whole(0), in.whole(1)).at(in.whole(2)); }},
      {"pad", [](In in) { return pad(in[0], in.from(1), in.real(0)); }},
      {"to_int64", [](In in) { return in[0].to(DType::int64); }},
      {"to_bool", [](In in) { return in[0].to(DType::boolean); }},
      {"to_float64", [](In in) { return in[0].to(DType::float64); }},
      {"cat",
       [](In in) {
         return cat({in[0], in[1], in[0]}, in.whole(0));
       }},
      {"stack",
       [](In in) {
         return stack({in[0], in[1]}, in.whole(0));
       }},
      {"index_select", [](In in) { return index_select(in[0], in.whole(0), in[1]); }},
      {"take_along_dim", [](In in) { return take_along_dim(in[0], in[1], in.whole(0)); }},
      {"any", [](In in) { return any(in[0], dims(in), in.flag(0)); }},
      {"all", [](In in) { return all(in[0], dims(in), in.flag(0)); }},
      {"logsumexp", [](In in) { return logsumexp(in[0], dims(in), in.flag(0)); }},
      {"stddev", [](In in) { return stddev(in[0], dims(in), {.keepdim = in.flag(0)}); }},
      {"norm", [](In in) { return norm(in[0], in.real(0), dims(in, 2), in.flag(1)); }},
      {"normalize",
       [](In in) { return in.has(0) ? normalize(in[0], in.real(0), in.whole(1), in.real(2)) : normalize(in[0]); }},
      {"argmin", [](In in) { return argmin(in[0], in.whole(0), in.flag(1)); }},
      {"cumsum", [](In in) { return cumsum(in[0], in.whole(0)); }},
      {"cumprod", [](In in) { return cumprod(in[0], in.whole(0)); }},
      {"sort", [](In in) { return sort(in[0], in.whole(0), in.flag(1)).values; }},
      {"sort_indices", [](In in) { return sort(in[0], in.whole(0), in.flag(1)).indices; }},
      {"topk", [](In in) { return topk(in[0], in.whole(0), in.whole(1), in.flag(2)).values; }},
      {"topk_indices", [](In in) { return topk(in[0], in.whole(0), in.whole(1), in.flag(2)).indices; }},
      {"slice", [](In in) { return in[0].slice(in.whole(0), in.whole(1), in.whole(2), in.whole(3)); }},
      {"view", [](In in) { return in[0].contiguous().view(in.from(0)); }},
      {"chunk", [](In in) { return chunk(in[0], in.whole(0), in.whole(1)).at(in.whole(2)); }},
      {"repeat", [](In in) { return repeat(in[0], in.from(0)); }},
      {"roll", [](In in) { return roll(in[0], in.whole(0), in.optional(1, &Given::whole)); }},
      {"diagonal",
       [](In in) { return in.has(0) ? diagonal(in[0], in.whole(0), in.whole(1), in.whole(2)) : diagonal(in[0]); }},
      {"diag", [](In in) { return diag(in[0], in.whole(0)); }},
      {"pad_mode", [](In in) { return pad(in[0], in.from(1), static_cast<PadMode>(in.whole(0))); }},
      {"gather", [](In in) { return in[0].gather(in.whole(0), in[1]); }},
      {"scatter_add", [](In in) { return scatter_add(in[0], in.whole(0), in[1], in[2]); }},
      {"index_add", [](In in) { return index_add(in[0], in.whole(0), in[1], in[2]); }},
      {"masked_select", [](In in) { return masked_select(in[0], in[1]); }},
      {"subscript", [](In in) { return in[0][in[1]]; }},
      {"embedding", [](In in) { return in.has(0) ? embedding(in[0], in[1], in.whole(0)) : embedding(in[0], in[1]); }},
      {"arange", [](In in) { return arange(in.number(0), in.number(1), in.number(2)); }},
      {"linspace", [](In in) { return linspace(in.real(0), in.real(1), in.whole(2)); }},
      {"eye", [](In in) { return in.has(1) ? eye(in.whole(0), in.whole(1)) : eye(in.whole(0)); }},
      {"one_hot", [](In in) { return one_hot(in[0], in.whole(0)); }},
      {"multinomial_sorted", [](In in) { return sort(multinomial(in[0], in.whole(0), false)).values; }},
  };
}

}  // namespace shoal::golden
