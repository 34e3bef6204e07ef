// Times every op, forward and backward, on [n, n] inputs at three sizes. bench/peer_ops.py does the same in PyTorch.
#include <fmt/core.h>
#include <shoal.h>

#include "bench/timing.h"

using namespace shoal;

namespace {

struct Inputs {
  Tensor a, b, row, image, filter, mask, index, classes;
};
using In = const Inputs&;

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
};

}  // namespace

// Arguments name the ops to time; none means all.
int main(int argc, char** argv) {
  const std::vector<std::string> chosen(argv + 1, argv + argc);
  for (const std::int64_t n : {16, 128, 1024}) {
    const auto leaf = [](const Tensor& values) { return values.detach().requires_grad_(); };
    const Inputs x{leaf(randn({n, n})),
                   leaf(rand({n, n}) + 0.5),
                   leaf(randn({n})),
                   leaf(randn({1, n / 4, n / 4, 16}).permute({0, 3, 1, 2})),
                   leaf(randn({16, 16, 3, 3})),
                   rand({n, n}) < 0.5,
                   randint(0, n, {n, n}),
                   randint(0, n, {n})};
    for (const Case& c : cases) {
      if (!chosen.empty() && std::find(chosen.begin(), chosen.end(), c.name) == chosen.end()) continue;
      const Tensor grad = ones_like(c.op(x));
      const double microseconds = bench::Timer{.seconds = 0.04}.microseconds([&] {
        for (const Tensor* input : {&x.a, &x.b, &x.row, &x.image, &x.filter}) input->set_grad({});
        if (const Tensor y = c.op(x); y.requires_grad()) y.backward(grad);
      });
      fmt::print("{} {} {:.2f}\n", c.name, n, microseconds);
    }
  }
}
