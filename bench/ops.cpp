// Times every op, forward and backward, on [n, n] inputs at three sizes. bench/peer_ops.py does the same in PyTorch.
#include <fmt/core.h>
#include <shoal.h>

#include "bench/timing.h"

using namespace shoal;

namespace {

struct Inputs {
  Tensor a, b, row, image, filter, mask, index, classes, lines, heads, channels, chance, target, weights;
  nn::LSTM lstm{16, 64};
  nn::GRU gru{16, 64};
};
using In = Inputs&;

struct Case {
  const char* name;
  Tensor (*op)(In);
};

constexpr Case cases[] = {
    {"add", [](In x) { return x.a + x.b; }},
    {"add_row", [](In x) { return x.a + x.row; }},
    {"subtract", [](In x) { return x.a - x.b; }},
    {"multiply", [](In x) { return x.a * x.b; }},
    {"scale", [](In x) { return x.a * 0.5; }},
    {"divide", [](In x) { return x.a / x.b; }},
    {"negate", [](In x) { return -x.a; }},
    {"less", [](In x) { return x.a < x.b; }},
    {"and", [](In x) { return x.mask & x.mask; }},
    {"exp", [](In x) { return exp(x.a); }},
    {"log", [](In x) { return log(x.b); }},
    {"sqrt", [](In x) { return sqrt(x.b); }},
    {"abs", [](In x) { return abs(x.a); }},
    {"sin", [](In x) { return sin(x.a); }},
    {"cos", [](In x) { return cos(x.a); }},
    {"tanh", [](In x) { return tanh(x.a); }},
    {"sigmoid", [](In x) { return sigmoid(x.a); }},
    {"relu", [](In x) { return relu(x.a); }},
    {"gelu", [](In x) { return gelu(x.a); }},
    {"gelu_tanh", [](In x) { return gelu(x.a, Gelu::tanh); }},
    {"leaky_relu", [](In x) { return leaky_relu(x.a); }},
    {"square", [](In x) { return pow(x.a, 2); }},
    {"cube", [](In x) { return pow(x.a, 3); }},
    {"pow", [](In x) { return pow(x.b, 1.7); }},
    {"clamp", [](In x) { return clamp(x.a, -1, 1); }},
    {"maximum", [](In x) { return maximum(x.a, x.b); }},
    {"where", [](In x) { return where(x.mask, x.a, x.b); }},
    {"masked_fill", [](In x) { return masked_fill(x.a, x.mask, 0); }},
    {"tril", [](In x) { return tril(x.a); }},
    {"sum", [](In x) { return sum(x.a); }},
    {"sum_rows", [](In x) { return sum(x.a, 0); }},
    {"mean_columns", [](In x) { return mean(x.a, 1); }},
    {"var", [](In x) { return var(x.a, 1); }},
    {"amax", [](In x) { return amax(x.a, 1); }},
    {"argmax", [](In x) { return argmax(x.a, 1); }},
    {"softmax", [](In x) { return softmax(x.a, 1); }},
    {"softmax_rows", [](In x) { return softmax(x.a, 0); }},
    {"log_softmax", [](In x) { return log_softmax(x.a, 1); }},
    {"transpose_copy", [](In x) { return x.a.transpose(0, 1).contiguous(); }},
    {"cast", [](In x) { return x.a.to(DType::float64); }},
    {"narrow", [](In x) { return x.a.narrow(1, 1, x.a.size(1) / 2); }},
    {"cat",
     [](In x) {
       return cat({x.a, x.b}, 1);
     }},
    {"stack",
     [](In x) {
       return stack({x.a, x.b});
     }},
    {"pad",
     [](In x) {
       return pad(x.a, {1, 1, 2, 2});
     }},
    {"flip", [](In x) { return flip(x.a, 1); }},
    {"index_select", [](In x) { return index_select(x.a, 1, x.classes); }},
    {"take_along_dim", [](In x) { return take_along_dim(x.a, x.index, 1); }},
    {"embedding", [](In x) { return embedding(x.classes, x.a); }},
    {"matmul", [](In x) { return matmul(x.a, x.b); }},
    {"matmul_vector", [](In x) { return matmul(x.a, x.row); }},
    {"matmul_batch", [](In x) { return matmul(x.image, x.image); }},
    {"linear", [](In x) { return linear(x.a, x.b, x.row); }},
    {"conv2d", [](In x) { return conv2d(x.image, x.filter, {}, {.padding = 1}); }},
    {"max_pool2d", [](In x) { return max_pool2d(x.image, 2); }},
    {"avg_pool2d", [](In x) { return avg_pool2d(x.image, 2); }},
    {"batch_norm", [](In x) { return batch_norm(x.a, {}, {}, x.row, x.row, {.training = true}); }},
    {"layer_norm", [](In x) { return layer_norm(x.a, x.row, x.row); }},
    {"dropout", [](In x) { return dropout(x.a); }},
    {"mse_loss", [](In x) { return mse_loss(x.a, x.b); }},
    {"smooth_l1_loss", [](In x) { return smooth_l1_loss(x.a, x.b); }},
    {"logistic_loss", [](In x) { return binary_cross_entropy_with_logits(x.a, x.b); }},
    {"cross_entropy", [](In x) { return cross_entropy(x.a, x.classes); }},
    {"zeros", [](In x) { return zeros(x.a.shape()); }},
    {"rand", [](In x) { return rand(x.a.shape()); }},
    {"randn", [](In x) { return randn(x.a.shape()); }},
    {"randint", [](In x) { return randint(0, 1000, x.a.shape()); }},
    {"randperm", [](In x) { return randperm(x.a.numel()); }},
    {"multinomial", [](In x) { return multinomial(x.b, 8); }},
    {"silu", [](In x) { return silu(x.a); }},
    {"softplus", [](In x) { return softplus(x.a); }},
    {"elu", [](In x) { return elu(x.a); }},
    {"log1p", [](In x) { return log1p(x.b); }},
    {"rsqrt", [](In x) { return rsqrt(x.b); }},
    {"floor", [](In x) { return floor(x.a); }},
    {"round", [](In x) { return round(x.a); }},
    {"sign", [](In x) { return sign(x.a); }},
    {"isnan", [](In x) { return isnan(x.a); }},
    {"isfinite", [](In x) { return isfinite(x.a); }},
    {"pow_tensor", [](In x) { return pow(x.b, x.a); }},
    {"pow_of_number", [](In x) { return pow(2.5, x.a); }},
    {"clamp_min", [](In x) { return clamp_min(x.a, 0); }},
    {"where_number", [](In x) { return where(x.mask, x.a, 0); }},
    {"triu", [](In x) { return triu(x.a, 1); }},
    {"argmin", [](In x) { return argmin(x.a, 1); }},
    {"any", [](In x) { return any(x.mask, 1); }},
    {"all", [](In x) { return all(x.mask); }},
    {"logsumexp", [](In x) { return logsumexp(x.a, 1); }},
    {"stddev", [](In x) { return stddev(x.a, 1); }},
    {"norm", [](In x) { return norm(x.a, 2, 1); }},
    {"norm_1", [](In x) { return norm(x.a, 1); }},
    {"normalize", [](In x) { return normalize(x.a); }},
    {"cumsum", [](In x) { return cumsum(x.a, 1); }},
    {"cumsum_rows", [](In x) { return cumsum(x.a, 0); }},
    {"cumprod", [](In x) { return cumprod(x.b, 1); }},
    {"sort", [](In x) { return sort(x.a).values; }},
    {"topk", [](In x) { return topk(x.a, 5).values; }},
    {"slice", [](In x) { return x.a.slice(1, 0, INT64_MAX, 2); }},
    {"chunk", [](In x) { return chunk(x.a, 4, 1)[1]; }},
    {"repeat",
     [](In x) {
       return repeat(x.a, {2, 2});
     }},
    {"roll", [](In x) { return roll(x.a, 3, 1); }},
    {"diagonal", [](In x) { return diagonal(x.a); }},
    {"diag", [](In x) { return diag(x.row); }},
    {"pad_reflect",
     [](In x) {
       return pad(x.image, {1, 1, 1, 1}, PadMode::reflect);
     }},
    {"gather", [](In x) { return gather(x.a, 1, x.index); }},
    {"scatter_add", [](In x) { return scatter_add(x.a, 1, x.index, x.b); }},
    {"index_add", [](In x) { return index_add(x.a, 0, x.classes, x.b); }},
    {"masked_select", [](In x) { return x.a[x.mask]; }},
    {"embedding_padded", [](In x) { return embedding(x.classes, x.a, 0); }},
    {"conv_transpose2d", [](In x) { return conv_transpose2d(x.image, x.filter, {}, {.stride = 2, .padding = 1}); }},
    {"conv1d", [](In x) { return conv1d(x.lines, x.filter.flatten(2)); }},
    {"max_pool1d", [](In x) { return max_pool1d(x.lines, 2); }},
    {"avg_pool1d", [](In x) { return avg_pool1d(x.lines, 2); }},
    {"max_pool2d_ceil", [](In x) { return max_pool2d(x.image, 3, {.stride = 2, .ceil_mode = true}); }},
    {"adaptive_avg_pool2d", [](In x) { return adaptive_avg_pool2d(x.image, 3); }},
    {"global_avg_pool2d", [](In x) { return adaptive_avg_pool2d(x.image, 1); }},
    {"nearest", [](In x) { return interpolate(x.image, {.scale_factor = 2}); }},
    {"bilinear", [](In x) { return interpolate(x.image, {.scale_factor = 2, .mode = Interpolation::bilinear}); }},
    {"group_norm", [](In x) { return group_norm(x.image, 4, x.channels, x.channels); }},
    {"rms_norm", [](In x) { return rms_norm(x.a, x.row); }},
    {"dropout2d", [](In x) { return dropout2d(x.image); }},
    {"attention", [](In x) { return scaled_dot_product_attention(x.heads, x.heads, x.heads); }},
    {"causal_attention",
     [](In x) { return scaled_dot_product_attention(x.heads, x.heads, x.heads, {.causal = true}); }},
    {"lstm", [](In x) { return x.lstm(x.lines.transpose(0, 2)).first; }},
    {"gru", [](In x) { return x.gru(x.lines.transpose(0, 2)).first; }},
    {"l1_loss", [](In x) { return l1_loss(x.a, x.b); }},
    {"binary_cross_entropy", [](In x) { return binary_cross_entropy(x.chance, x.target); }},
    {"pos_weight", [](In x) { return binary_cross_entropy_with_logits(x.a, x.target, {.pos_weight = x.weights}); }},
    {"nll_loss", [](In x) { return nll_loss(x.a, x.classes); }},
    {"kl_div", [](In x) { return kl_div(x.a, x.target, {.reduction = Reduction::batchmean}); }},
    {"class_weights", [](In x) { return cross_entropy(x.a, x.classes, {.weight = x.weights}); }},
    {"label_smoothing", [](In x) { return cross_entropy(x.a, x.classes, {.label_smoothing = 0.1}); }},
    {"soft_targets", [](In x) { return cross_entropy(x.a, x.target); }},
    {"arange", [](In x) { return arange(1, 2 * x.a.numel(), 2); }},
    {"linspace", [](In x) { return linspace(0, 1, x.a.numel()); }},
    {"eye", [](In x) { return eye(x.a.size(0)); }},
    {"one_hot", [](In x) { return one_hot(x.classes, x.a.size(0)); }},
    {"multinomial_once", [](In x) { return multinomial(x.b, 8, false); }},
};

}  // namespace

// Arguments name the ops to time; none means all.
int main(int argc, char** argv) {
  const std::vector<std::string> chosen(argv + 1, argv + argc);
  for (const std::int64_t n : {16, 128, 1024}) {
    const auto leaf = [](const Tensor& values) { return values.detach().requires_grad_(); };
    Inputs x{leaf(randn({n, n})),
             leaf(rand({n, n}) + 0.5),
             leaf(randn({n})),
             leaf(randn({1, n / 4, n / 4, 16}).permute({0, 3, 1, 2})),
             leaf(randn({16, 16, 3, 3})),
             rand({n, n}) < 0.5,
             randint(0, n, {n, n}),
             randint(0, n, {n}),
             leaf(randn({16, 16, n})),
             leaf(randn({1, 4, n, 32})),
             leaf(randn({16})),
             leaf(rand({n, n}) * 0.9 + 0.05),
             rand({n, n}),
             rand({n}) + 0.5};
    for (const Case& c : cases) {
      if (!chosen.empty() && std::find(chosen.begin(), chosen.end(), c.name) == chosen.end()) continue;
      const Tensor grad = ones_like(c.op(x));
      const double microseconds = bench::Timer{.seconds = 0.04}.microseconds([&] {
        for (const Tensor* input :
             {&x.a, &x.b, &x.row, &x.image, &x.filter, &x.lines, &x.heads, &x.channels, &x.chance})
          input->set_grad({});
        if (const Tensor y = c.op(x); y.requires_grad()) y.backward(grad);
      });
      fmt::print("{} {} {:.2f}\n", c.name, n, microseconds);
    }
  }
}
