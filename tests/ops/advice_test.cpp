// The advice of each Error works when it is followed.
#include "tests/check.h"
#include "tests/scratch.h"

using namespace shoal;

// A row of the table: what goes wrong, words of its advice, the advice followed, and what that must give.
#define ADVICE(wrong, words, followed, ...) \
  CHECK_ERROR(wrong, words);                \
  CHECK_CLOSE(followed, __VA_ARGS__)

namespace {

const TensorOptions wide{.dtype = DType::float64}, bytes{.dtype = DType::uint8}, learned{.requires_grad = true};

Tensor grid(const Shape& shape) { return arange(ones(shape).numel()).reshape(shape).to(DType::float32); }
Tensor number(double value) { return full({}, value, wide); }

Tensor gradient_of(const Tensor& leaf, const Tensor& loss) {
  leaf.set_grad({});
  loss.backward();
  return leaf.grad();
}

struct Unlisted : nn::Module {
  nn::Parameter shift = ones({1});
  Tensor buffer = ones({1});
  SHOAL_MODULE(buffer)
};
struct Listed : nn::Module {
  nn::Parameter shift = ones({1});
  SHOAL_MODULE(shift)
};

}  // namespace

TEST_CASE("advice on shapes") {
  const Tensor x = grid({2, 3}), image = grid({1, 2, 2, 3});
  ADVICE(x.item(), "Reduce it", sum(x), number(15));
  ADVICE(matmul(x, x), "Transpose", matmul(x, x.transpose(0, 1)).flatten(), tensor({5, 14, 14, 50}));
  ADVICE(matmul(x[0], full({}, 2.0)), "Use *", x[0] * full({}, 2.0), tensor({0, 2, 4}));
  ADVICE(linear(image, ones({1, 12})), "flatten(1)", linear(image.flatten(1), ones({1, 12})), full({1, 1}, 66));
  ADVICE(conv2d(image, ones({1, 3, 2, 2})), "{0, 3, 1, 2}", conv2d(image.permute({0, 3, 1, 2}), ones({1, 3, 2, 2})),
         full({1, 1, 1, 1}, 66));
  ADVICE(conv2d(image, ones({1, 2, 4, 5})), "Pad more", conv2d(image, ones({1, 2, 4, 5}), {}, {.padding = 1}),
         full({1, 1, 1, 1}, 66));
  ADVICE(zeros({0, 3}).reshape({0, -1}), "Give it", zeros({0, 3}).reshape({0, 3}), zeros({0, 3}));
  ADVICE(take_along_dim(x, tensor({2, 0}), 1), "unsqueeze()", take_along_dim(x, tensor({2, 0}).unsqueeze(1), 1),
         tensor({2, 3}).unsqueeze(1));
  const Tensor rows = tensor({1, 0}).unsqueeze(0);
  ADVICE(index_select(x, 0, rows), "embedding()", embedding(rows, x), flip(x, 0).unsqueeze(0));
  ADVICE(x + x.to("cpu:9"), "move one with to()", x + x.to("cpu:9").to(x.device()), x * 2);
  ADVICE(zeros({1}, {.device = "cuda:999"}), "cpu:1", zeros({1}, {.device = "cpu:1"}), zeros({1}));
}

TEST_CASE("advice on dtypes") {
  const Tensor x = tensor({-3.0, 300.0, NAN}), ids = tensor({2, 0}), pixels = tensor({200}, bytes);
  ADVICE(mean(ids), "to(DType::float32)", mean(ids.to(DType::float32)), number(1));
  ADVICE(linear(ones({2}, wide), ones({1, 2})), "to(DType)", linear(ones({2}, wide).to(DType::float32), ones({1, 2})),
         tensor({2}));
  ADVICE(matmul(ids, ones({2})), "to(DType)", matmul(ids.to(DType::float32), ones({2})), number(2));
  ADVICE(index_select(x, 0, tensor({1.0})), "to(DType::int64)", index_select(x, 0, tensor({1.0}).to(DType::int64)),
         tensor({300}));
  ADVICE(rand({2}, {.dtype = DType::int64}), "randint", randint(4, 5, {2}), tensor({4, 4}));
  ADVICE(full({}, 300, bytes), "a dtype that can", full({}, 300, {.dtype = DType::int64}), number(300));
  ADVICE(pixels + 300, "to(DType::int64)", pixels.to(DType::int64) + 300, tensor({500}));
  ADVICE(x.to(DType::uint8), "clamp() the tensor first, and replace any NaN with where()",
         where(x == x, clamp(x, 0, 255), zeros({})).to(DType::uint8), tensor({0, 255, 0}));
  ADVICE(x[1].item<std::uint8_t>(), "as double", number(x[1].item<double>()), number(300));
  ADVICE(x[1].item<std::int8_t>(), "as std::int64_t", full({}, x[1].item<std::int64_t>()), number(300));
  ADVICE(pixels.clone() /= 400, "x = x / 400", pixels / 400, tensor({0.5}));
  ADVICE(pixels.clone() += tensor({0.5}), "x = x + y", pixels + tensor({0.5}), tensor({200.5}));
  const Tensor logits = tensor({-200.0, 5.0});
  ADVICE(multinomial(logits, 1), "softmax", multinomial(softmax(logits, 0), 1), tensor({1}));
}

TEST_CASE("advice on masks") {
  const Tensor x = tensor({5, 6, 7}), flags = tensor({2, 0, 1});
  const Tensor a = tensor({true, false, true}), b = tensor({true, false, false});
  ADVICE(where(flags, x, -x), "mask != 0", where(flags != 0, x, -x), tensor({5, -6, 7}));
  ADVICE(masked_fill(x, flags, 0), "mask != 0", masked_fill(x, flags != 0, 0), tensor({0, 6, 0}));
  ADVICE(a & flags, "mask != 0", a & (flags != 0), a);
  ADVICE(a - b, "a & ~b", a & ~b, tensor({0, 0, 1}));
  ADVICE(-a, "~mask", ~a, tensor({0, 1, 0}));
  ADVICE(a.clone() += 1, "to(DType::int64)", a.to(DType::int64) += 1, tensor({2, 1, 2}));
  ADVICE(index_select(x, 0, a), "x[mask]", x[a], tensor({5, 7}));
  ADVICE(take_along_dim(x, a, 0), "masked_fill(x, ~mask, 0)", masked_fill(x, ~a, 0), tensor({5, 0, 7}));
}

TEST_CASE("advice on losses") {
  const Tensor logits = log(tensor({1.0, 3.0})).unsqueeze(0), soft = tensor({0.5, 0.5}).unsqueeze(0);
  const double first = std::log(4.0), second = std::log(4 / 3.0);
  CHECK_CLOSE(cross_entropy(logits, soft), number((first + second) / 2));
  const Tensor marked = tensor({0, 1}).unsqueeze(0);
  ADVICE(cross_entropy(logits, marked), "argmax(target, 1)", cross_entropy(logits, argmax(marked, 1)), number(second));
  ADVICE(cross_entropy(logits[0], ones({2})), "binary_cross_entropy_with_logits",
         binary_cross_entropy_with_logits(logits[0], ones({2})), number((std::log(2.0) + second) / 2));
  ADVICE(cross_entropy(logits, ones({1})), "to(DType::int64)", cross_entropy(logits, ones({1}).to(DType::int64)),
         number(second));
  const Tensor tokens = logits.expand({1, 3, 2}), classes = tensor({0, 1, 1}).unsqueeze(0);
  ADVICE(cross_entropy(tokens, classes), "logits.flatten(0, -2), classes.flatten()",
         cross_entropy(tokens.flatten(0, -2), classes.flatten()), number((first + 2 * second) / 3));
  ADVICE(mse_loss(grid({2, 1}), grid({2})), "squeeze()", mse_loss(grid({2, 1}).squeeze(1), grid({2})), number(0));
}

TEST_CASE("advice on changes in place") {
  Tensor w = tensor({1.0, 2.0}, learned);
  const Tensor out = zeros({2, 2}), row = ones({2}).expand({2, 2});
  ADVICE(out[0].copy_(w * 3), "stack() or cat()", gradient_of(w, sum(stack({w * 3, zeros({2})}))), tensor({3, 3}));
  ADVICE(ones({2}) *= w, "x = x * y", gradient_of(w, sum(ones({2}) * w)), tensor({1, 1}));
  ADVICE(ones({2}).copy_(w), "x = y.clone()", gradient_of(w, sum(w.clone())), tensor({1, 1}));
  const auto set_parameter = [&] {
    const NoGrad no_grad;
    return w -= 1;
  };
  ADVICE(w -= 1, "NoGrad", set_parameter(), tensor({0, 1}));
  ADVICE(row[0].expand({2, 2}).fill_(2), "clone() it", row.clone().fill_(2), full({2, 2}, 2));
  ADVICE(ones({1}) += ones({2}), "x = x + y", ones({1}) + ones({2}), tensor({2, 2}));

  Tensor factor = tensor({4.0, 5.0});
  const Tensor stale = sum(w * factor);
  factor += 1;
  const Tensor fresh = sum(w * factor);
  factor.clone() += 1;
  ADVICE(stale.backward(), "Change a clone()", gradient_of(w, fresh), tensor({5, 6}));

  const auto step = [&](bool backward_first) {
    const Tensor loss = sum(autograd::checkpoint([&](const Tensor& x) { return x * exp(factor * 0); }, w));
    if (!backward_first) factor += 1;
    Tensor gradient = gradient_of(w, loss);
    factor += 1;
    return gradient;
  };
  ADVICE(step(false), "Call backward() first", step(true), tensor({1, 1}));
}

TEST_CASE("advice on gradients") {
  const Tensor w = tensor({1.0, 2.0}, learned), ids = tensor({3});
  ADVICE((w * w).backward(), "Reduce it with sum()", gradient_of(w, sum(w * w)), tensor({2, 4}));
  ADVICE((w * w).backward(), "pass its gradient", (w.set_grad({}), (w * w).backward(ones({2})), w.grad()),
         tensor({2, 4}));
  const Tensor freed = sum(w * w), kept = sum(w * w);
  freed.backward();
  kept.backward({}, {.retain_graph = true});
  ADVICE(freed.backward(), "retain_graph = true", gradient_of(w, kept), tensor({2, 4}));
  const Tensor real = ids.to(DType::float32).requires_grad_();
  ADVICE(ids.clone().requires_grad_(), "to(DType::float32)", gradient_of(real, sum(real * real)), tensor({6}));

  const auto trained = [](const Tensor& x) {
    optim::SGD optimizer({x}, {.lr = 1});
    sum(x).backward();
    optimizer.step();
    return x;
  };
  ADVICE(trained(w * 2), "detach()", trained((w * 2).detach().requires_grad_()), tensor({1, 3}));

  const auto square = [](const std::vector<Tensor>& x) { return x[0] * x[0]; };
  CHECK_ERROR(autograd::gradcheck(square, {w}), "to(DType::float64)");
  CHECK_NOTHROW(autograd::gradcheck(square, {w.to(DType::float64)}));
}

TEST_CASE("advice on modules") {
  CHECK_ERROR(optim::SGD(Unlisted().parameters(), {}), "SHOAL_MODULE");
  CHECK_NOTHROW(optim::SGD(Listed().parameters(), {}));

  nn::Linear layer(1, 1, {.bias = false});
  CHECK_ERROR(nn::Sequential(layer, layer).parameters(), "nn::clone(layer)");
  CHECK(nn::Sequential(layer, nn::clone(layer)).parameters().size() == 2);
  const StateDict state{{"weight", full({1, 1}, 7.0)}, {"other", ones({1})}};
  ADVICE(layer.load_state_dict(state), "{.strict = false}",
         (layer.load_state_dict(state, {.strict = false}), layer(ones({1}))), tensor({7}));

  nn::BatchNorm1d norm(1);
  ADVICE(norm(ones({1, 1})), "a larger batch", norm(grid({2, 1})), tensor({-1, 1}).unsqueeze(1), 1e-4);
  ADVICE(norm(ones({1, 1})), "eval()", (norm.eval(), norm(full({1, 1}, 0.05))), zeros({1, 1}));
}

TEST_CASE("advice on files") {
  const auto csv = [](std::string_view text, const data::CsvOptions& options = {}) {
    return data::read_csv(Scratch().holding(text), options).values.flatten();
  };
  ADVICE(csv("a,b\n1,x\n"), "name the columns", csv("a,b\n1,x\n", {.columns = {"a"}}), tensor({1}));
  ADVICE(csv("a,1,2\n3,4,5\n"), "set the header option", csv("a,1,2\n3,4,5\n", {.header = true}), tensor({3, 4, 5}));
  ADVICE(csv("a;b\n1.234;5\n"), "Set the decimal option", csv("a;b\n1.234;5\n", {.decimal = '.'}),
         tensor({1.234, 5.0}));
  ADVICE(csv("a;b\n1.234,5;6\n"), "without thousands separators", csv("a;b\n1234,5;6\n"), tensor({1234.5, 6.0}));
  ADVICE(csv("a;b\n1.5;2,5\n"), "one decimal mark", csv("a;b\n1,5;2,5\n"), tensor({1.5, 2.5}));
  ADVICE(csv("a\n1,5\n2,5\n"), "',' for two columns", csv("a\n1,5\n2,5\n", {.separator = ','}), tensor({1, 5, 2, 5}));
  ADVICE(csv("a\n1,5\n2,5\n"), "';' for one", csv("a\n1,5\n2,5\n", {.separator = ';'}), tensor({1.5, 2.5}));
  ADVICE(csv("My,data\n1,2,3\n"), "put a blank line", csv("My,data\n\n1,2,3\n"), tensor({1, 2, 3}));
  ADVICE(csv("a,b,c\n1,2\n"), "Quote a name", csv("\"a,b\",c\n1,2\n"), tensor({1, 2}));

  const Scratch folder;
  const StateDict state{{"x", ones({1})}};
  ADVICE(save(state, folder / ""), "the name of a file", (save(state, folder / "x"), load(folder / "x").at("x")),
         ones({1}));
}

TEST_CASE("advice on memory") {
  const DeviceGuard guard("cpu:11");
  const auto train = [](std::int64_t batch, bool checkpoints) {
    const auto block = [](Tensor x) {
      for (int i = 0; i < 8; ++i) x = tanh(x);
      return x;
    };
    const Tensor input = zeros({batch, 256}, learned);
    Tensor x = input;
    for (int i = 0; i < 8; ++i) x = checkpoints ? autograd::checkpoint(block, x) : block(x);
    return mean(gradient_of(input, sum(x)));
  };
  set_memory_limit("cpu:11", 40 * 8 * 1024);
  ADVICE(train(8, false), "a smaller batch", train(4, false), number(1));
  ADVICE(train(8, false), "autograd::checkpoint", train(8, true), number(1));
  set_memory_limit("cpu:11", 0);
}
