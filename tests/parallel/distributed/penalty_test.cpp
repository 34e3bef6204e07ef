// Gradient penalties, and the losses with weights, under the strategies and on uneven shards.
#include "tests/parallel/comm/groups.h"

using namespace shoal;
using parallel::DataParallel;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;

namespace {

using In = const Tensor&;
constexpr TensorOptions f64{.dtype = DType::float64};

nn::Sequential make_critic() {
  manual_seed(2);
  nn::Sequential critic(nn::Conv2d(1, 2, 2), nn::GELU(), nn::MaxPool2d(2), nn::Flatten(), nn::Linear(2, 3),
                        nn::LayerNorm(3), nn::Linear(3, 1));
  critic.to(DType::float64);
  return critic;
}

template <class Critic>
Tensor penalized(Critic&& critic, In rows) {
  const Tensor x = rows.detach().requires_grad_(), scores = critic(x);
  const Tensor slope = autograd::grad(sum(scores), {x}, {.create_graph = true})[0];
  return mean(scores) + 10 * mean(pow(norm(slope, 2, {1, 2, 3}) - 1, 2));
}

void check_gradients(const nn::Module& model, const nn::Module& plain) {
  for (std::size_t i = 0; i < plain.parameters().size(); ++i)
    CHECK(test::gradient_difference(model.parameters()[i], plain.parameters()[i], 1e-9) == "");
}

// Rank 0 has five rows, rank 1 the rest, and any other none.
Tensor own(const ProcessGroup& group, In all) {
  if (group.size() == 1) return all;
  return group.rank() == 0 ? all.slice(0, 0, 5) : all.slice(0, group.rank() == 1 ? 5 : all.size(0));
}

}  // namespace

TEST_CASE("a gradient penalty under DataParallel, by the input and by the weights" * doctest::skip(launched())) {
  nn::Sequential plain = make_critic(), model = make_critic();
  const Tensor x = randn({7, 1, 3, 3}, f64);
  DataParallel dp(model, test::devices(3));
  penalized(plain, x).backward();
  penalized(dp, x).backward();
  check_gradients(model, plain);

  const auto by_weights = [&](In loss, nn::Module& of) {
    for (In grad : autograd::grad(loss, {of.parameters()[0]}, {.create_graph = true})) sum(grad * grad).backward();
  };
  for (int way = 0; way < 2; ++way) {
    by_weights(mse_loss(plain(x), ones({7, 1}, f64)), plain);
    by_weights(way == 0 ? dp.loss(mse_loss, x, ones({7, 1}, f64))
                        : mse_loss(parallel::data_parallel(model, x, test::devices(2)), ones({7, 1}, f64)),
               model);
    check_gradients(model, plain);
  }
}

TEST_CASE("a gradient penalty under DistributedDataParallel, also through collectives") {
  on_every_group([](ProcessGroup& group) {
    nn::Sequential plain = make_critic(), model = make_critic();
    const Tensor x = randn({7, 1, 3, 3}, f64);
    DistributedDataParallel ddp(model, group);
    penalized(plain, x).backward();
    penalized(ddp, own(group, x)).backward();
    check_gradients(model, plain);

    const auto mixed = [](In scores, In all) { return scores * sum(tanh(all)); };
    penalized([&](In rows) { return mixed(plain(rows), plain(rows)); }, x).backward();
    penalized(
        [&](In rows) {
          const Tensor scores = ddp(rows);
          return mixed(scores, group.all_gather(scores));
        },
        own(group, x))
        .backward();
    check_gradients(model, plain);

    const Tensor rows = own(group, x).detach().requires_grad_();
    if (group.size() > 1) CHECK_ERROR(autograd::grad(mean(ddp(rows)), {rows}), "mean over one shard", "unknown_count");
  });
}

TEST_CASE("a penalty on a gradient by a parameter needs the sum over the ranks") {
  on_every_group([](ProcessGroup& group) {
    nn::Sequential plain = make_critic(), model = make_critic();
    const Tensor x = randn({7, 1, 3, 3}, f64);
    DistributedDataParallel ddp(model, group);
    const auto slope = [](In scores, nn::Module& of) {
      return autograd::grad(sum(scores * scores), {of.parameters()[0]}, {.create_graph = true})[0];
    };
    sum(pow(slope(plain(x), plain), 2)).backward();
    sum(pow(group.all_sum(slope(ddp(own(group, x)), model)), 2)).backward();
    check_gradients(model, plain);
    if (group.size() == 1) return;
    const Tensor scores = ddp(own(group, x));
    CHECK_ERROR((mean(scores) + sum(pow(slope(scores, model), 2))).backward(), "by a parameter");
  });
}

TEST_CASE("a loss that mixes a shard's rows, or divides a sum by no items, is told" * doctest::skip(launched())) {
  nn::Linear layer(2, 3);
  DataParallel dp(layer, test::devices(2));
  const auto loss = [&](const Criterion& criterion) { return dp.loss(criterion, randn({4, 2}), tensor({1, 2, 0, 0})); };
  CHECK_ERROR(loss([](In o, In y) { return mean(pow(index_add(zeros({3, 3}), 0, y, o), 2)); }), "index_add");
  CHECK_ERROR(loss([](In o, In y) { return cross_entropy(flip(o, 0), y); }), "flip");
  CHECK_ERROR(loss([](In o, In) { return mean(gather(o, 0, argmin(o, 0, true))); }), "argmin");
  CHECK_ERROR(loss([](In o, In) { return mean(exp(layer_norm(o.transpose(0, 1)))); }), "layer_norm");
  if (!current_device().is_cuda()) CHECK_ERROR(loss([](In o, In y) { return sum(o) / sum(y > 0); }), "count of 0");

  nn::GRU gru(2, 3, {.num_layers = 2, .batch_first = true});  // as many layers as a shard has rows
  CHECK_ERROR(DataParallel(gru, test::devices(2))(randn({4, 5, 2})), "does not have the batch");
}

TEST_CASE("every loss with its weights is exact under every strategy") {
  const Tensor weight = tensor({0.5, 0.0, 3.0}, {DType::float64, "cpu"});
  const auto logits = [](In out) { return out.reshape({out.size(0), 4, 3}).transpose(1, 2); };
  const auto soft = [](In y) { return softmax(one_hot(clamp_min(y, 0), 3).to(DType::float64), 2).transpose(1, 2); };
  const std::vector<Criterion> criteria{
      [&](In out, In y) { return cross_entropy(logits(out), y, {.weight = weight, .label_smoothing = 0.1}); },
      [&](In out, In y) { return cross_entropy(logits(out), y, {.reduction = Reduction::sum, .weight = weight}); },
      [&](In out, In y) {  // all classes of the last rows weigh 0
        const Tensor classes = where(y.narrow(1, 3, 1) < 0, 1, y);
        return cross_entropy(logits(out), classes, {.weight = weight, .label_smoothing = 0.1});
      },
      [&](In out, In y) { return cross_entropy(logits(out), soft(y), {.weight = weight}); },
      [&](In out, In y) { return nll_loss(log_softmax(logits(out), 1), y, {.weight = weight + 1}); },
      [&](In out, In y) { return kl_div(log_softmax(logits(out), 1), soft(y), {Reduction::batchmean}); },
      [&](In out, In y) { return l1_loss(logits(out), soft(y)) + binary_cross_entropy(sigmoid(logits(out)), soft(y)); },
      [&](In out, In y) {
        return binary_cross_entropy_with_logits(logits(out), soft(y), {.pos_weight = weight.unsqueeze(1)});
      },
      [&](In out, In y) { return mean(logits(out).transpose(1, 2)[y >= 0]); },
  };
  on_every_group([&](ProcessGroup& group) {
    if (group.size() > 3) return;
    manual_seed(4);
    nn::Sequential start(nn::Linear(2, 3), nn::Linear(3, 12));
    start.to(DType::float64);
    const Tensor x = randn({7, 2}, f64),
                 y = masked_fill(randint(0, 3, {7, 4}), arange(4) >= tensor({4, 1, 2, 0, 3, 0, 0}).unsqueeze(1), -100);
    for (const Criterion& criterion : criteria) {
      CAPTURE(&criterion - criteria.data());
      nn::Sequential plain = nn::clone(start);
      const Tensor expected = criterion(plain(x), y);
      expected.backward();
      const auto check = [&](const auto& step) {
        nn::Sequential model = nn::clone(start);
        CHECK_CLOSE(step(model), expected, 1e-9);
        check_gradients(model, plain);
      };
      check([&](auto& model) {
        return DistributedDataParallel(model, group).forward_backward(criterion, own(group, x), own(group, y), 2);
      });
      if (group.size() > 1 || launched()) continue;
      check([&](auto& model) { return DataParallel(model, test::devices(3)).forward_backward(criterion, x, y, 1); });
      check([&](auto& model) { return parallel::Pipeline(model, test::devices(2)).forward_backward(criterion, x, y); });
    }
  });
}

TEST_CASE("a loss that is a template can be passed by its name") {
  nn::Linear layer(2, 2);
  const Tensor x = randn({3, 2});
  CHECK_CLOSE(DataParallel(layer, test::devices(2)).loss(l1_loss, x, x), mean(abs(layer(x) - x)));
}
