// Attention, the recurrent layers, the norms within a sample and resizing, against their definitions.
#include <algorithm>

#include "engine/tensor_impl.h"
#include "tests/check.h"

using namespace shoal;
using Tensors = std::vector<Tensor>;

namespace {

using Function = std::function<Tensor(const Tensors&)>;

Tensor leaf(const Shape& shape, DType dtype = DType::float64) {
  return randn(shape, {.dtype = dtype, .requires_grad = true});
}

Tensor as_nhwc(const Tensor& x) { return x.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2}); }
bool is_nhwc(const Tensor& x) { return detail::is_contiguous(x.permute({0, 2, 3, 1})); }

// Compares the results of two functions, and the gradients of `leaves`.
void check_same(const Function& actual, const Function& expected, const Tensors& leaves, double tolerance = 1e-9) {
  const Tensor a = actual(leaves), b = expected(leaves), grad = randn(b.shape(), {.dtype = b.dtype()});
  CHECK_CLOSE(a, b, tolerance);
  const Tensors ours = autograd::grad(a, leaves, {.grad = grad}), theirs = autograd::grad(b, leaves, {.grad = grad});
  for (std::size_t i = 0; i < leaves.size(); ++i) CHECK_CLOSE(ours[i], theirs[i], tolerance);
}

// The gradient is the same when it is recorded, and has the right gradient itself.
void check_twice(const Function& f, const Tensors& leaves) {
  autograd::gradcheck(f, leaves);
  const auto gradients = [&](const Tensors& in, bool create_graph) {
    Tensors grads = autograd::grad(sum(sin(f(in))), in, {.create_graph = create_graph});
    for (Tensor& grad : grads) grad = grad.flatten();
    return cat(grads);
  };
  const Tensor first = gradients(leaves, true), probe = randn(first.shape(), {.dtype = first.dtype()});
  CHECK_CLOSE(first, gradients(leaves, false), 1e-9);
  const Tensors second = autograd::grad(first, leaves, {.grad = probe});
  // The Hessian is symmetric, so this is also how the gradient changes along the probe.
  const auto moved = [&](double step) {
    Tensors in;
    std::int64_t at = 0;
    for (const Tensor& x : leaves) {
      in.push_back((x + step * probe.narrow(0, at, x.numel()).reshape(x.shape())).detach().requires_grad_());
      at += x.numel();
    }
    return gradients(in, false);
  };
  Tensors flat;
  for (const Tensor& grad : second) flat.push_back(grad.flatten());
  CHECK_CLOSE(cat(flat), (moved(1e-6) - moved(-1e-6)) / 2e-6, 1e-5);
}

Tensor plain_attention(const Tensor& q, Tensor k, Tensor v, const AttentionOptions& options) {
  if (k.dim() == 4 && q.dim() == 4) {
    const Tensor heads = (arange(q.size(1)) * k.size(1) / q.size(1)).to(DType::int64);
    k = index_select(k, 1, heads);
    v = index_select(v, 1, heads);
  }
  Tensor scores = matmul(q, k.transpose(-1, -2)) * options.scale.value_or(1 / std::sqrt(double(q.size(-1))));
  if (const Tensor& mask = options.mask; mask.defined())
    scores = mask.dtype() == DType::boolean ? masked_fill(scores, ~mask, -INFINITY) : scores + mask;
  if (options.causal) scores = masked_fill(scores, arange(k.size(-2)) > arange(q.size(-2)).unsqueeze(1), -INFINITY);
  return matmul(softmax(scores, -1), v);
}

// With a fourth input, that is the mask.
void check_attention(const Tensors& leaves, const AttentionOptions& options, double tolerance = 1e-9) {
  AttentionOptions all = options;
  if (leaves.size() == 4) all.mask = leaves[3];
  check_same([&](const Tensors& in) { return scaled_dot_product_attention(in[0], in[1], in[2], all); },
             [&](const Tensors& in) { return plain_attention(in[0], in[1], in[2], all); }, leaves, tolerance);
}

// One direction of one layer, from ordinary ops. It is a GRU if `c` is undefined.
Tensor plain_pass(const Tensor& x, const detail::Recurrent::Weights& w, Tensor& h, Tensor& c) {
  Tensors outputs;
  for (std::int64_t t = 0; t < x.size(0); ++t) {
    const Tensors a = split(linear(x[t], w.weight_ih, w.bias_ih), h.size(1), 1);
    const Tensors b = split(linear(h, w.weight_hh, w.bias_hh), h.size(1), 1);
    const Tensor first = sigmoid(a[0] + b[0]), second = sigmoid(a[1] + b[1]);
    if (c.defined()) c = second * c + first * tanh(a[2] + b[2]);
    h = c.defined() ? sigmoid(a[3] + b[3]) * tanh(c) : (1 - second) * tanh(a[2] + first * b[2]) + second * h;
    outputs.push_back(h);
  }
  return stack(outputs);
}

// Everything that a recurrent layer returns, in one row. `in` begins with x, h and for an LSTM c.
Tensor plain_recurrent(const detail::Recurrent& layer, const Tensors& in, bool lstm, bool bidirectional) {
  Tensor x = in[0];
  Tensors sides, last_h, last_c;
  for (std::int64_t i = 0; i < std::ssize(layer.all_weights); ++i) {
    Tensor h = in[1][i], c = lstm ? in[2][i] : Tensor();
    const auto turned = [&](const Tensor& t) { return sides.empty() ? t : flip(t, 0); };
    sides.push_back(turned(plain_pass(turned(x), layer.all_weights[i], h, c)));
    if (sides.size() == (bidirectional ? 2 : 1)) x = cat(std::exchange(sides, {}), 2);
    last_h.push_back(h.flatten());
    if (lstm) last_c.push_back(c.flatten());
  }
  return cat({x.flatten(), cat(last_h), lstm ? cat(last_c) : zeros({0})});
}

Tensors with_parameters(Tensors leaves, const nn::Module& module) {
  for (const Tensor& parameter : module.parameters()) leaves.push_back(parameter);
  return leaves;
}

std::vector<std::string> names_in(const nn::Module& module) {
  std::vector<std::string> names;
  for (const auto& [name, parameter] : module.named_parameters()) names.push_back(name);
  return names;
}

}  // namespace

TEST_CASE("attention is its definition, however the scores are cut into blocks") {
  manual_seed(1);
  // Batch, heads, key heads, queries and keys: one block, and then cuts through each of the first four.
  for (const Shape& s : {Shape{2, 4, 2, 3, 5}, Shape{2, 1, 1, 1, 1}, Shape{5, 2, 2, 70, 64}, Shape{1, 3, 3, 100, 130},
                         Shape{1, 3, 1, 130, 100}, Shape{2, 1, 1, 200, 190}}) {
    CAPTURE(s);
    const Tensors qkv{leaf({s[0], s[1], s[3], 2}), leaf({s[0], s[2], s[4], 2}), leaf({s[0], s[2], s[4], 3})};
    check_attention(qkv, {.mask = (rand({s[0], 1, s[3], s[4]}) > 0.3) | (arange(s[4]) == 0), .scale = 0.3});
    check_attention({qkv[0], qkv[1], qkv[2], leaf({s[1], 1, s[4]})}, {.causal = true});
  }
}

TEST_CASE("short attention, whose weights are kept, is its definition in a checkpoint and in a second pass") {
  manual_seed(5);
  const Tensors in{leaf({2, 4, 5, 8}), leaf({2, 2, 6, 8}), leaf({2, 2, 6, 3}), leaf({4, 1, 6})};
  check_attention(in, {.causal = true});
  const auto attend = [](const Tensor& x) { return scaled_dot_product_attention(x, x, x); };
  check_same([&](const Tensors& x) { return autograd::checkpoint(attend, x[0]); },
             [](const Tensors& x) { return plain_attention(x[0], x[0], x[0], {}); }, {in[0]});
  const Tensor loss = sum(sin(attend(in[0])));
  const Tensor first = autograd::grad(loss, {in[0]}, {.retain_graph = true})[0];
  CHECK_CLOSE(autograd::grad(loss, {in[0]})[0], first, 1e-12);
}

TEST_CASE("attention takes float32, any strides, and batches that broadcast") {
  manual_seed(2);
  const auto heads_first = [] { return leaf({2, 37, 3, 8}, DType::float32).transpose(1, 2); };
  check_attention({heads_first(), heads_first(), heads_first()}, {.causal = true}, 1e-4);
  check_attention({leaf({4, 3}).transpose(0, 1), leaf({4, 5}).transpose(0, 1), leaf({1, 2}).expand({5, 2}),
                   leaf({5, 3}).transpose(0, 1)},
                  {});
  check_attention({leaf({3, 4, 2}), leaf({2, 3, 5, 2}), leaf({2, 3, 5, 2}), leaf({4, 1})}, {});
  check_attention({leaf({2, 3, 2, 4, 2}), leaf({3, 2, 5, 2}), leaf({2, 1, 2, 5, 2}), leaf({3, 1, 4, 5})}, {});
}

TEST_CASE("a query with nothing to attend to gives zeros and no gradient, but NaN stays NaN") {
  const Tensor allowed = tensor({1, 0, 1}).unsqueeze(1) != 0;
  for (const Tensor& mask : {allowed, log(allowed.to(DType::float32))}) {
    const Tensor q = leaf({3, 2}), k = leaf({4, 2}), out = scaled_dot_product_attention(q, k, k, {.mask = mask});
    CHECK_CLOSE(out, plain_attention(q, k, k, {}) * allowed);
    const Tensors grads = autograd::grad(sum(out), {q, k});
    const Tensors expected = autograd::grad(sum(plain_attention(q, k, k, {}) * allowed), {q, k});
    for (const int i : {0, 1}) CHECK_CLOSE(grads[i], expected[i]);
  }
  CHECK_CLOSE(scaled_dot_product_attention(ones({3, 2}), ones({0, 2}), ones({0, 4})), zeros({3, 4}));
  CHECK(std::isnan(scaled_dot_product_attention(full({1, 1}, NAN), ones({3, 1}), ones({3, 1})).item()));
}

TEST_CASE("attention's dropout drops its share of the weights, and the same ones in the gradient") {
  manual_seed(3);
  const Tensor q = leaf({2, 190, 2}), k = leaf({2, 180, 2}), v = leaf({2, 180, 3});
  const auto attend = [&](const Tensor& value) {
    return scaled_dot_product_attention(q, k, value, {.causal = true, .dropout = 0.25});
  };
  manual_seed(4);
  Tensor ours = attend(v);
  CHECK(test::difference(attend(v), ours) != "");
  manual_seed(4);
  const Tensor identity = (arange(180) == arange(180).unsqueeze(1)).to(DType::float64).expand({2, 180, 180});
  const Tensor kept = attend(identity) > 0, weights = plain_attention(q, k, identity, {.causal = true});
  CHECK(sum(kept).item() / sum(weights > 0).item() == doctest::Approx(0.75).epsilon(0.01));
  check_same([&](const Tensors&) { return ours; }, [&](const Tensors&) { return matmul(weights * kept / 0.75, v); },
             {q, k, v});
  CHECK_CLOSE(scaled_dot_product_attention(q, k, v, {.dropout = 1}), zeros({2, 190, 3}));
}

TEST_CASE("attention over 4,096 steps peaks within 1.5 times its inputs, its output and their gradients" *
          doctest::skip(test::simulated())) {
  const Shape shape{1, 1, 4096, 16};
  const std::size_t before = memory_stats(current_device()).allocated;
  const Tensor q = leaf(shape, DType::float32), k = leaf(shape, DType::float32), v = leaf(shape, DType::float32);
  reset_peak_memory(current_device());
  const Tensor out = scaled_dot_product_attention(q, k, v, {.causal = true, .dropout = 0.1});
  out.backward(ones(shape));
  CHECK(double(memory_stats(current_device()).peak - before) <= 1.5 * 8 * double(q.numel()) * sizeof(float));
}

TEST_CASE("attention names what is wrong") {
  const Tensor x = ones({2, 4, 3, 5});
  const auto attend = [&](const Tensor& k, const AttentionOptions& options = {}) {
    return scaled_dot_product_attention(x, k, k, options);
  };
  CHECK_ERROR(attend({}), "undefined");
  CHECK_ERROR(attend(ones({2, 4, 3, 6})), "scaled_dot_product_attention", "[2, 4, 3, 6]", "width");
  CHECK_ERROR(attend(ones({2, 3, 3, 5})), "heads", "divides");
  CHECK_ERROR(attend(ones({3, 4, 3, 5})), "broadcast");
  CHECK_ERROR(attend(x.to(DType::float64)), "float64");
  CHECK_ERROR(attend(x, {.mask = ones({2, 3})}), "mask [2, 3]", "[2, 4, 3, 3]");
  CHECK_ERROR(attend(x, {.mask = arange(3)}), "int64", "boolean");
  CHECK_ERROR(attend(x, {.dropout = 2}), "dropout is 2");
  const Tensor k = leaf(x.shape(), DType::float32);
  CHECK_ERROR(sum(autograd::grad(sum(attend(k)), {k}, {.create_graph = true})[0]).backward(),
              "scaled_dot_product_attention");
}

TEST_CASE("MultiheadAttention projects, attends with each head, and leaves out what its masks set") {
  manual_seed(5);
  nn::MultiheadAttention time_first(6, 2), layer(6, 2, {.dropout = 0.5, .batch_first = true});
  layer.eval();
  layer.to(DType::float64);
  time_first.to(DType::float64);
  nn::init::normal_(layer.in_proj_bias);
  time_first.load_state_dict(layer.state_dict());
  const Tensor x = leaf({3, 4, 6}), other = leaf({3, 4, 6}), added = leaf({6, 4, 4});
  const Tensor padding = arange(4) >= tensor({4, 2, 1}).unsqueeze(1);
  const nn::AttentionMasks masks{.attn_mask = added, .key_padding_mask = padding, .is_causal = true};
  const auto heads = [&](const Tensor& t, int i) {
    return linear(t, layer.in_proj_weight, layer.in_proj_bias)
        .narrow(2, 6 * i, 6)
        .reshape({3, 4, 2, 3})
        .transpose(1, 2);
  };
  for (const Tensor& key : {x, other}) {
    const auto plain = [&](const Tensors&) {
      const Tensor mask = masked_fill(added.reshape({3, 2, 4, 4}), padding.reshape({3, 1, 1, 4}), -INFINITY);
      const Tensor out = plain_attention(heads(x, 0), heads(key, 1), heads(key, 2), {.mask = mask, .causal = true});
      CHECK_CLOSE(matmul(layer.weights(x, key, masks), heads(key, 2)), out);
      return layer.out_proj(out.transpose(1, 2).flatten(2));
    };
    check_same([&](const Tensors&) { return layer(x, key, key, masks); }, plain,
               with_parameters({x, key, added}, layer));
  }
  const Tensor out = layer(x, other, other, {.key_padding_mask = padding}), turned = other.transpose(0, 1);
  CHECK_CLOSE(time_first(x.transpose(0, 1), turned, turned, {.key_padding_mask = padding}), out.transpose(0, 1));
  for (nn::MultiheadAttention* each : {&layer, &time_first})
    CHECK_CLOSE((*each)(x[1], other[1].narrow(0, 0, 2), other[1].narrow(0, 0, 2)), out[1]);
  layer.train();
  CHECK(test::difference(layer(x, other, other, {.key_padding_mask = padding}), out) != "");

  CHECK_ERROR(nn::MultiheadAttention(6, 4), "6 features", "4 heads");
  CHECK_ERROR(layer(x, turned, turned), "[4, 3, 6]", "[batch, time, 6]");
  CHECK_ERROR(layer(x, x, x, {.attn_mask = padding}), "attn_mask", "[4, 4] or [6, 4, 4]");
  CHECK_ERROR(layer(x, x, x, {.key_padding_mask = padding[0]}), "key_padding_mask", "[3, 4]");
}

TEST_CASE("TransformerEncoderLayer normalizes after each part, or before") {
  manual_seed(6);
  const Tensor x = randn({3, 2, 4});
  nn::TransformerEncoderLayer after(4, 2, {.dim_feedforward = 5});
  after.eval();
  Tensor y = after.norm1(x + after.self_attn(x, x, x));
  CHECK_CLOSE(after(x), after.norm2(y + after.linear2(relu(after.linear1(y)))));

  nn::TransformerEncoderLayer before(
      4, 2,
      {.dim_feedforward = 5, .dropout = 0, .activation = nn::Activation::gelu, .norm_first = true, .bias = false});
  const Tensor normed = before.norm1(x);
  y = x + before.self_attn(normed, normed, normed, {.is_causal = true});
  CHECK_CLOSE(before(x, {.is_causal = true}), y + before.linear2(gelu(before.linear1(before.norm2(y)))));
  CHECK(names_in(before) == std::vector<std::string>{"self_attn.in_proj_weight", "self_attn.out_proj.weight",
                                                     "linear1.weight", "linear2.weight", "norm1.weight",
                                                     "norm2.weight"});
}

TEST_CASE("LSTM and GRU follow their equations") {
  manual_seed(7);
  for (const nn::RecurrentOptions& options :
       {nn::RecurrentOptions{.bias = false}, nn::RecurrentOptions{.num_layers = 2, .bidirectional = true}}) {
    for (const auto& [dtype, time, hidden] : {std::tuple(DType::float64, 2, 3), std::tuple(DType::float32, 5, 19)}) {
      nn::LSTM lstm(4, hidden, options);
      nn::GRU gru(4, hidden, options);
      lstm.to(dtype);
      gru.to(dtype);
      const Shape state{std::ssize(lstm.all_weights), 2, hidden};
      const Tensor x = leaf({time, 2, 4}, dtype), h = leaf(state, dtype), c = leaf(state, dtype);
      const double tolerance = dtype == DType::float64 ? 1e-9 : 1e-4;
      const auto of_lstm = [&](const Tensors&) {
        const auto [output, last] = lstm(x, {h, c});
        return cat({output.flatten(), last.first.flatten(), last.second.flatten()});
      };
      const auto of_gru = [&](const Tensors&) {
        const auto [output, last] = gru(x, h);
        return cat({output.flatten(), last.flatten()});
      };
      check_same(
          of_lstm, [&](const Tensors& in) { return plain_recurrent(lstm, in, true, options.bidirectional); },
          with_parameters({x, h, c}, lstm), tolerance);
      check_same(
          of_gru, [&](const Tensors& in) { return plain_recurrent(gru, in, false, options.bidirectional); },
          with_parameters({x, h}, gru), tolerance);
      if (dtype == DType::float64) autograd::gradcheck([&](const Tensors& in) { return gru(in[0]).second; }, {x});
    }
  }
}

TEST_CASE("a recurrent layer takes the batch first or none, goes on from a state, and drops between layers") {
  manual_seed(8);
  nn::LSTM lstm(3, 4, {.num_layers = 2}), other(3, 4, {.num_layers = 2, .batch_first = true, .dropout = 1});
  other.load_state_dict(lstm.state_dict());
  const Tensor x = randn({5, 2, 3}), out = lstm(x).first;
  const NoGrad no_grad;
  CHECK_CLOSE(lstm(x.narrow(0, 2, 3), lstm(x.narrow(0, 0, 2)).second).first, out.narrow(0, 2, 3));
  const auto [dropped, state] = other(x.transpose(0, 1));
  CHECK_CLOSE(state.first[0], lstm(x).second.first[0]);
  CHECK_CLOSE(dropped[0], dropped[1]);  // the second layer saw zeros
  CHECK(sum(dropped == 0).item() == 0);
  other.eval();
  CHECK_CLOSE(other(x.transpose(0, 1)).first, out.transpose(0, 1));
  CHECK_CLOSE(other(x.transpose(0, 1)[1], {zeros({2, 4}), zeros({2, 4})}).first, out.transpose(0, 1)[1]);
  CHECK(names_in(nn::GRU(1, 1, {.bias = false, .bidirectional = true})) ==
        std::vector<std::string>{"weight_ih_l0", "weight_hh_l0", "weight_ih_l0_reverse", "weight_hh_l0_reverse"});

  CHECK_ERROR(nn::GRU(3, 0), "GRU", "hidden_size 0");
  CHECK_ERROR(lstm(ones({5, 2, 4})), "LSTM", "[5, 2, 4]", "[time, batch, 3]");
  CHECK_ERROR(lstm(ones({0, 2, 3})), "time of at least 1");
  CHECK_ERROR(lstm(x, {state.first, {}}), "both h and c");
  CHECK_ERROR(other(x, state), "[2, 2, 4]", "[2, 5, 4]");
}

TEST_CASE("group_norm is layer_norm of each group, in either order in memory") {
  manual_seed(9);
  const Tensor w = leaf({6}), b = leaf({6});
  const auto ours = [](const Tensors& in) { return group_norm(in[0], 2, in[1], in[2], 0.01); };
  const auto plain = [](const Tensors& in) {
    const Tensor normalized = layer_norm(in[0].reshape({4, -1}), {}, {}, 0.01).reshape({2, 6, -1});
    return (normalized * in[1].unsqueeze(1) + in[2].unsqueeze(1)).reshape(in[0].shape());
  };
  for (const Tensor& x : {leaf({2, 6}), leaf({2, 6, 5}), leaf({2, 6, 5, 7}), as_nhwc(leaf({2, 6, 5, 7})),
                          as_nhwc(leaf({2, 9, 2, 3})).narrow(1, 1, 6), as_nhwc(leaf({2, 6, 60, 50}))})
    check_same(ours, plain, {x, w, b});
  check_twice(ours, {leaf({2, 6, 2}), w, b});
  check_twice([](const Tensors& in) { return group_norm(as_nhwc(in[0]), 3); }, {leaf({1, 6, 2, 2})});

  const Tensor far = as_nhwc(randn({2, 6, 9, 9}) + 1000);
  CHECK(is_nhwc(group_norm(far, 3)));
  CHECK_CLOSE(group_norm(far, 3), group_norm(far.to(DType::float64), 3), 1e-4);
  CHECK_ERROR(group_norm(far, 4), "group_norm", "6 channels", "4 groups");
  CHECK_ERROR(group_norm(far, 3, ones({3})), "6 features", "[3]");
}

TEST_CASE("rms_norm divides by the root of the mean square") {
  CHECK_CLOSE(rms_norm(tensor({1.0, 7.0}), tensor({5.0, 10.0}), 0), tensor({1.0, 14.0}));
  CHECK_CLOSE(rms_norm(zeros({2, 3})), zeros({2, 3}));
  check_twice([](const Tensors& in) { return rms_norm(in[0], in[1], 0.1); }, {leaf({2, 3}), leaf({3})});
  CHECK_ERROR(rms_norm(ones({2, 3}), ones({1})), "rms_norm", "3 features", "[1]");
}

TEST_CASE("interpolate and adaptive_avg_pool2d weigh the pixels that they should") {
  const Tensor line = tensor({0.0, 4.0, 12.0}), image = (line + 100 * line.unsqueeze(1)).reshape({1, 1, 3, 3});
  const auto check = [&](const auto& resize, const Tensor& expected) {
    const Tensor channels = tensor({0.0, 1.0}).reshape({2, 1, 1}), x = as_nhwc(image + channels).requires_grad_();
    const Tensor wanted = (expected + 100 * expected.unsqueeze(1) + channels).unsqueeze(0);
    CHECK_CLOSE(resize(x), wanted);
    CHECK_CLOSE(resize(x.contiguous()), wanted);
    CHECK(is_nhwc(resize(x)));
    CHECK(is_nhwc(autograd::grad(sum(resize(x)), {x})[0]));
    check_twice([&](const Tensors& in) { return resize(in[0]); }, {leaf({1, 2, 3, 4})});
    check_twice([&](const Tensors& in) { return resize(as_nhwc(in[0])); }, {leaf({2, 2, 4, 2})});
  };
  const auto by = [](const InterpolateOptions& options) {
    return [=](const Tensor& x) { return interpolate(x, options); };
  };
  constexpr auto bilinear = Interpolation::bilinear;
  check(by({.size = 5}), tensor({0.0, 0.0, 4.0, 4.0, 12.0}));
  check(by({.scale_factor = 0.9}), tensor({0.0, 4.0}));
  check(by({.scale_factor = 2, .mode = bilinear}), tensor({0.0, 1.0, 3.0, 6.0, 10.0, 12.0}));
  check(by({.size = 5, .mode = bilinear, .align_corners = true}), tensor({0.0, 2.0, 4.0, 8.0, 12.0}));
  check(by({.scale_factor = 0.5, .mode = bilinear}), tensor({2.0}));  // the factor counts, not the ratio of sizes
  check([](const Tensor& x) { return adaptive_avg_pool2d(x, 2); }, tensor({2.0, 8.0}));
  check([](const Tensor& x) { return adaptive_avg_pool2d(x, 4); }, tensor({0.0, 2.0, 8.0, 12.0}));
  check([](const Tensor& x) { return adaptive_avg_pool2d(x, 1); }, tensor({16.0 / 3}));
  CHECK_CLOSE(adaptive_avg_pool2d(image[0], {1, 3}), mean(image[0], 1, true));

  CHECK_ERROR(interpolate(image, {}), "interpolate", "size or scale_factor");
  CHECK_ERROR(interpolate(image[0], {.size = 2}), "[1, 3, 3]", "[N, C, H, W]");
  CHECK_ERROR(interpolate(image, {.scale_factor = 0.1}), "0 by 0");
  CHECK_ERROR(interpolate(image, {.scale_factor = NAN}), "scale_factor");
  CHECK_ERROR(interpolate(image, {.size = 2, .align_corners = true}), "bilinear");
  CHECK_ERROR(adaptive_avg_pool2d(image, -1), "adaptive_avg_pool2d", "at least 1");
}

namespace {

struct Everything : nn::Module {
  nn::TransformerEncoderLayer encoder{4, 2, {.dim_feedforward = 5, .dropout = 0, .batch_first = true}};
  nn::MultiheadAttention attention{4, 2};
  nn::LSTM lstm{4, 2, {.batch_first = true, .bidirectional = true}};
  nn::GRU gru{4, 4};
  nn::Parameter scale = rand({2});
  SHOAL_MODULE(encoder, attention, lstm, gru, scale)

  Tensor forward(const Tensor& image) {
    const Tensor larger = interpolate(group_norm(image, 1, scale, scale), {.size = 5, .mode = Interpolation::bilinear});
    const Tensor x = rms_norm(adaptive_avg_pool2d(larger, {2, 4}).flatten(1, 2));
    const Tensor y = lstm(encoder(x, {.key_padding_mask = (sum(x, 2) > 0) & (arange(4) > 0)})).first;
    const Tensor steps = gru(x.transpose(0, 1)).first;
    return scaled_dot_product_attention(y, x, x) + attention(steps, steps, steps, {.is_causal = true}).transpose(0, 1);
  }
};

}  // namespace

TEST_CASE("shards of any size give one device's loss and gradients") {
  manual_seed(10);
  Everything model;
  model.to(DType::float64);
  parallel::DataParallel replicas(model, test::devices(3));
  // The second term is a mean over the batch only if the layers have left the batch first.
  const auto criterion = [](const Tensor& out, const Tensor& target) {
    return mse_loss(out, target) + sum(mean(out * out, 0));
  };
  for (const std::int64_t rows : {2, 7}) {
    const Tensor x = leaf({rows, 2, 3, 3}), target = randn({rows, 4, 4}, {.dtype = DType::float64});
    check_same([&](const Tensors&) { return replicas.loss(criterion, x, target); },
               [&](const Tensors&) { return criterion(model.forward(x), target); }, with_parameters({x}, model));
  }
  const Tensor none = replicas(leaf({0, 2, 3, 3}));
  CHECK(none.shape() == Shape{0, 4, 4});
  for (const Tensor& grad : autograd::grad(sum(none), model.parameters())) CHECK_CLOSE(grad, zeros(grad.shape()));
}

TEST_CASE("DataParallel cuts and joins a recurrent layer's state with its input") {
  manual_seed(11);
  nn::LSTM lstm(3, 4, {.num_layers = 2});
  parallel::DataParallel replicas(lstm, test::devices(3), {.dim = 1});
  const Tensor x = randn({2, 5, 3});
  const nn::LSTM::State state{randn({2, 5, 4}), randn({2, 5, 4})};
  const auto joined = [](const nn::LSTM::Result& r) { return cat({r.first, r.second.first, r.second.second}); };
  check_same([&](const Tensors&) { return joined(replicas(x, state)); },
             [&](const Tensors&) { return joined(lstm(x, state)); }, lstm.parameters(), 1e-5);
}
