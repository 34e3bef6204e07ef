// shoal's side of the cases in elementwise.py.
#include "tests/golden/golden.h"

namespace shoal::golden {
namespace {

template <class Operator>
void add_operator(Ops& ops, const std::string& name, Operator apply) {
  ops[name] = [=](In in) { return apply(in[0], in[1]); };
  ops[name + "_scalar"] = [=](In in) { return apply(in[0], in.real(0)); };
  ops["scalar_" + name] = [=](In in) { return apply(in.real(0), in[0]); };
  ops[name + "_int"] = [=](In in) { return apply(in[0], in.whole(0)); };
}

}  // namespace

Ops elementwise_ops() {
  Ops ops{
      {"neg", [](In in) { return -in[0]; }},
      {"exp", [](In in) { return exp(in[0]); }},
      {"log", [](In in) { return log(in[0]); }},
      {"sqrt", [](In in) { return sqrt(in[0]); }},
      {"abs", [](In in) { return abs(in[0]); }},
      {"sin", [](In in) { return sin(in[0]); }},
      {"cos", [](In in) { return cos(in[0]); }},
      {"tanh", [](In in) { return tanh(in[0]); }},
      {"sigmoid", [](In in) { return sigmoid(in[0]); }},
      {"relu", [](In in) { return relu(in[0]); }},
      {"gelu", [](In in) { return gelu(in[0]); }},
      {"gelu_tanh", [](In in) { return gelu(in[0], Gelu::tanh); }},
      {"leaky_relu", [](In in) { return leaky_relu(in[0], in.real(0)); }},
      {"pow", [](In in) { return pow(in[0], in.real(0)); }},
      {"clamp", [](In in) { return clamp(in[0], in.real(0), in.real(1)); }},
      {"clamp_int", [](In in) { return clamp(in[0], in.whole(0), in.whole(1)); }},
      {"maximum", [](In in) { return maximum(in[0], in[1]); }},
      {"minimum", [](In in) { return minimum(in[0], in[1]); }},
      {"and", [](In in) { return in[0] & in[1]; }},
      {"or", [](In in) { return in[0] | in[1]; }},
      {"not", [](In in) { return ~in[0]; }},
      {"where", [](In in) { return where(in[0], in[1], in[2]); }},
      {"masked_fill", [](In in) { return masked_fill(in[0], in[1], in.real(0)); }},
      {"tril", [](In in) { return tril(in[0]); }},
      {"allclose", [](In in) { return tensor({allclose(in[0], in[1])}).squeeze(0); }},
      {"silu", [](In in) { return silu(in[0]); }},
      {"log1p", [](In in) { return log1p(in[0]); }},
      {"rsqrt", [](In in) { return rsqrt(in[0]); }},
      {"floor", [](In in) { return floor(in[0]); }},
      {"round", [](In in) { return round(in[0]); }},
      {"sign", [](In in) { return sign(in[0]); }},
      {"isnan", [](In in) { return isnan(in[0]); }},
      {"isfinite", [](In in) { return isfinite(in[0]); }},
      {"softplus", [](In in) { return in.has(0) ? softplus(in[0], in.real(0), in.real(1)) : softplus(in[0]); }},
      {"elu", [](In in) { return in.has(0) ? elu(in[0], in.real(0)) : elu(in[0]); }},
      {"pow_tensor", [](In in) { return pow(in[0], in[1]); }},
      {"scalar_pow", [](In in) { return pow(in.number(0), in[0]); }},
      {"clamp_min", [](In in) { return clamp_min(in[0], in.number(0)); }},
      {"clamp_max", [](In in) { return clamp_max(in[0], in.number(0)); }},
      {"clamp_open",
       [](In in) { return clamp(in[0], in.optional(0, &Given::number), in.optional(1, &Given::number)); }},
      {"where_scalar", [](In in) { return where(in[0], in[1], in.number(0)); }},
      {"scalar_where", [](In in) { return where(in[0], in.number(0), in[1]); }},
      {"where_scalars", [](In in) { return where(in[0], in.number(0), in.number(1)); }},
      {"tril_from", [](In in) { return tril(in[0], in.whole(0)); }},
      {"triu", [](In in) { return triu(in[0], in.whole(0)); }},
  };
  add_operator(ops, "add", std::plus());
  add_operator(ops, "sub", std::minus());
  add_operator(ops, "mul", std::multiplies());
  add_operator(ops, "div", std::divides());
  add_operator(ops, "eq", std::equal_to());
  add_operator(ops, "ne", std::not_equal_to());
  add_operator(ops, "lt", std::less());
  add_operator(ops, "le", std::less_equal());
  add_operator(ops, "gt", std::greater());
  add_operator(ops, "ge", std::greater_equal());
  return ops;
}

}  // namespace shoal::golden
