// Everyday losses whose shards do not count alike. Each must give one device's loss and gradient, with no warning.
#include "tests/parallel/comm/groups.h"

using namespace shoal;
using parallel::DataParallel;
using parallel::DistributedDataParallel;
using parallel::Pipeline;
using parallel::ProcessGroup;

namespace {

constexpr TensorOptions f64{.dtype = DType::float64};

nn::Sequential make_model() {
  manual_seed(1);
  nn::Sequential model(nn::Linear(3, 4), nn::Tanh(), nn::Linear(4, 3));
  model.to(DType::float64);
  return model;
}

void check_gradients(const nn::Module& model, const nn::Module& plain) {
  for (std::size_t i = 0; i < plain.parameters().size(); ++i)
    CHECK_CLOSE(model.parameters()[i].grad(), plain.parameters()[i].grad(), 1e-9);
}

// Rank 0 has the first `rows`, rank 1 the rest, and any other none.
Tensor own(const ProcessGroup& group, const Tensor& all, std::int64_t rows) {
  if (group.size() == 1) return all;
  return group.rank() == 0 ? all.narrow(0, 0, rows) : all.narrow(0, rows, group.rank() == 1 ? all.size(0) - rows : 0);
}

// Four sentences of five tokens, with the loss under every strategy.
void check_everywhere(const std::vector<std::int64_t>& lengths, std::int64_t padding, const Criterion& criterion) {
  const auto check = [&](const auto& step) {
    nn::Sequential plain = make_model(), model = make_model();
    const Tensor x = randn({4, 5, 3}, f64);
    const Tensor y = masked_fill(randint(1, 3, {4, 5}), arange(5) >= tensor(lengths, {4, 1}), padding);
    const Tensor expected = criterion(plain.forward(x), y);
    expected.backward();
    const Tensor loss = step(model, x, y);
    if (loss.defined()) CHECK_CLOSE(loss, expected, 1e-9);
    if (loss.defined() && loss.requires_grad()) loss.backward();
    check_gradients(model, plain);
  };
  using In = const Tensor&;
  const std::vector<Device> two = test::devices(2);
  if (!launched()) {
    check([&](auto& model, In x, In y) { return DataParallel(model, two).loss(criterion, x, y); });
    check([&](auto& model, In x, In y) { return DataParallel(model, two).forward_backward(criterion, x, y, 2); });
    check([&](auto& model, In x, In y) { return Pipeline(model, two, {2}).forward_backward(criterion, x, y); });
  }
  on_every_group([&](ProcessGroup& group) {
    for (int way = 0; way < 3; ++way) {
      check([&](auto& model, In all_x, In all_y) {
        DistributedDataParallel ddp(model, group);
        const Tensor x = own(group, all_x, 2), y = own(group, all_y, 2);
        if (way == 0) return ddp.forward_backward(criterion, x, y, 2);
        (way == 1 ? criterion(ddp(x), y) : ddp.loss(criterion, x, y)).backward();
        const NoGrad no_grad;
        return ddp.loss(criterion, x, y);
      });
    }
  });
}

struct Scaled : nn::Module {
  nn::Parameter weight = ones({}, f64);
  SHOAL_MODULE(weight)
  Tensor forward(const Tensor& x) const { return x * weight; }
};

}  // namespace

TEST_CASE("padded sentences, with cross_entropy inside a lambda") {
  check_everywhere({5, 5, 1, 2}, -100, [](const Tensor& logits, const Tensor& y) {
    return cross_entropy(logits.flatten(0, 1), y.flatten());
  });
}

TEST_CASE("a shard that is all padding, by ignore_index or by a mask") {
  check_everywhere({5, 2, 0, 0}, 0, [](const Tensor& logits, const Tensor& y) {
    return cross_entropy(logits.flatten(0, 1), y.flatten(), {.ignore_index = 0});
  });
  check_everywhere({0, 0, 1, 4}, 0, [](const Tensor& logits, const Tensor& y) {
    const Tensor mask = (y != 0).to(DType::float64);
    return sum(cross_entropy(logits.transpose(1, 2), y, {Reduction::none}) * mask) / sum(mask);
  });
}

TEST_CASE("a library loss with Reduction::sum, as it is or divided by its rows") {
  const auto summed = [](const Tensor& logits, const Tensor& y) {
    return cross_entropy(logits.transpose(1, 2), y, {Reduction::sum});
  };
  check_everywhere({5, 5, 1, 2}, -100, summed);
  check_everywhere({5, 5, 1, 2}, -100,
                   [&](const Tensor& logits, const Tensor& y) { return summed(logits, y) / y.size(0); });
}

TEST_CASE("accumulation over rows with 1 and 4 counted tokens, also inside no_sync") {
  const auto masked_mean = [](const Tensor& out, const Tensor& mask) { return sum(out * mask) / sum(mask); };
  on_every_group([&](ProcessGroup& group) {
    const Tensor x = tensor({2., 9., 9., 9., 1., 1., 1., 1.}, f64).reshape({2, 4}), mask = (x < 9).to(DType::float64);
    Scaled model;
    CHECK(DataParallel(model, {}).forward_backward(masked_mean, x, mask, 2).item() == doctest::Approx(1.2));
    CHECK(model.weight.grad().item() == doctest::Approx(1.2));
    model.zero_grad();
    DistributedDataParallel ddp(model, group);
    {
      const auto no_sync = ddp.no_sync();
      ddp.forward_backward(masked_mean, own(group, x, 2), own(group, mask, 2), 2);
    }
    ddp.forward_backward(masked_mean, own(group, x, 1), own(group, mask, 1), 3);
    CHECK(model.weight.grad().item() == doctest::Approx(2.4));
  });
}

TEST_CASE("a backward pass in two steps, through two wrapped modules") {
  on_every_group([](ProcessGroup& group) {
    nn::Sequential plain_body = make_model(), plain_head = make_model(), body = make_model(), head = make_model();
    const Tensor x = randn({8, 3}, f64), y = masked_fill(randint(0, 3, {8}), arange(8) < 3, -100);
    cross_entropy(plain_head.forward(plain_body.forward(x)), y).backward();
    DistributedDataParallel wrapped_body(body, group), wrapped_head(head, group);
    const Tensor z = wrapped_body(own(group, x, 6)), cut = z.detach().requires_grad_();
    cross_entropy(wrapped_head(cut), own(group, y, 6)).backward();
    z.backward(cut.grad());
    check_gradients(head, plain_head);
    check_gradients(body, plain_body);
  });
}

TEST_CASE("uneven shards inside a struct, or after a scalar") {
  struct Sample {
    Tensor x;
  };
  struct Net : nn::Module {
    nn::Sequential layers = make_model();
    SHOAL_MODULE(layers)
    Tensor forward(const Sample& sample) { return layers.forward(sample.x); }
    Tensor forward(const Tensor& scale, const Tensor& x) { return layers.forward(x * scale); }
  };
  on_every_group([](ProcessGroup& group) {
    for (const std::int64_t rows : {6, 8}) {
      Net plain, model;
      const Tensor x = randn({8, 3}, f64), y = randn({8, 3}, f64);
      DistributedDataParallel ddp(model, group);
      mse_loss(plain.layers.forward(x), y).backward();
      mse_loss(ddp(Sample{own(group, x, rows)}), own(group, y, rows)).backward();
      check_gradients(model, plain);
      model.zero_grad();
      mse_loss(ddp(ones({}, f64), own(group, x, rows)), own(group, y, rows)).backward();
      check_gradients(model, plain);
    }
  });
}

TEST_CASE("a loss's own parameter, once the wrapper has it") {
  on_every_group([](ProcessGroup& group) {
    Scaled model;
    const nn::Parameter scale = full({}, 1.0 + group.rank(), f64);
    DistributedDataParallel ddp(model, group);
    ddp.add_parameters({scale});
    optim::SGD optimizer({model.weight, scale}, {.lr = 0.1});
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      mean(ddp(own(group, tensor({1., 3.}, f64), 1)) * scale).backward();
      optimizer.step();
    }
    CHECK(scale.item() == doctest::Approx(0.64));
    ddp.check_sync();
  });
}

TEST_CASE("several inputs, outputs and targets") {
  struct Net : nn::Module {
    nn::Sequential layers = make_model();
    SHOAL_MODULE(layers)
    std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& mask) {
      const Tensor z = layers.forward(x * mask);
      return {z, mean(z * z)};
    }
  };
  const auto criterion = [](const std::pair<Tensor, Tensor>& out, const Tensor& y, const Tensor& mask) {
    return sum(pow(out.first - y, 2) * mask) / sum(mask) + out.second;
  };
  on_every_group([&](ProcessGroup& group) {
    for (int way = 0; way < 4; ++way) {
      Net plain, model;
      const Tensor x = randn({7, 3}, f64), y = randn({7, 3}, f64), mask = (y > 0).to(DType::float64);
      criterion(plain.forward(x, mask), y, mask).backward();
      const auto run = [&](auto&& wrapper, const auto& part) {
        const std::tuple inputs(part(x), part(mask)), targets(part(y), part(mask));
        if (way % 2 == 0) return wrapper.loss(criterion, inputs, targets).backward();
        wrapper.forward_backward(criterion, inputs, targets, 3);
      };
      if (way < 2) {
        run(DataParallel(model, {group.device(), group.device()}), std::identity());
      } else {
        run(DistributedDataParallel(model, group), [&](const Tensor& all) { return own(group, all, 5); });
      }
      check_gradients(model, plain);
    }
  });
}

TEST_CASE("a Pipeline passes a mask to the layers that take one" * doctest::skip(launched())) {
  struct Masking : nn::Module {
    SHOAL_MODULE()
    static Tensor forward(const Tensor& x, const Tensor& mask) { return x * mask; }
  };
  nn::Sequential plain = make_model();
  plain.push_back(Masking());
  nn::Sequential model = nn::clone(plain);
  const Tensor x = randn({7, 3}, f64), y = randn({7, 3}, f64), mask = (y > 0).to(DType::float64);
  const auto criterion = [](const Tensor& out, const Tensor& target, const Tensor& weights) {
    return sum(pow(out - target, 2) * weights) / sum(weights);
  };
  criterion(plain.forward(x, mask), y, mask).backward();
  Pipeline pipeline(model, test::devices(2));
  pipeline.forward_backward(criterion, std::tuple(x, mask), std::tuple(y, mask));
  check_gradients(model, plain);
  CHECK_CLOSE(pipeline.forward(x, mask), plain.forward(x, mask), 1e-9);
  CHECK_ERROR(pipeline.forward(x), "Masking");
}

TEST_CASE("a term of the bare module, dealt unlike the wrapper's") {
  on_every_group([](ProcessGroup& group) {
    nn::Sequential plain = make_model(), model = make_model();
    const Tensor a = randn({8, 3}, f64), b = randn({8, 3}, f64);
    (mean(pow(plain.forward(a), 2)) + mean(plain.forward(b))).backward();
    DistributedDataParallel ddp(model, group);
    (mean(pow(ddp(own(group, a, 2)), 2)) + mean(model.forward(own(group, b, 6)))).backward();
    check_gradients(model, plain);
  });
}

TEST_CASE("the mean of an empty rank, times a mean of gathered rows") {
  on_every_group([](ProcessGroup& group) {
    nn::Sequential plain = make_model(), model = make_model();
    const Tensor x = randn({5, 3}, f64);
    (mean(plain.forward(x)) * mean(pow(plain.forward(x), 2))).backward();
    DistributedDataParallel ddp(model, group);
    const Tensor z = ddp(own(group, x, 0));
    (mean(z) * mean(pow(group.all_gather(z), 2))).backward();
    check_gradients(model, plain);
  });
}

TEST_CASE("Pipeline::forward inside a wrapped module, on ranks with no rows or one") {
  struct Net : nn::Module {
    nn::Sequential layers = make_model();
    SHOAL_MODULE(layers)
    Tensor forward(const Tensor& x) { return Pipeline(layers, {x.device(), x.device()}).forward(x); }
  };
  on_every_group([](ProcessGroup& group) {
    Net plain, model;
    const Tensor x = randn({6, 3}, f64), y = randn({6, 3}, f64);
    mse_loss(plain.layers.forward(x), y).backward();
    DistributedDataParallel ddp(model, group);
    mse_loss(ddp(own(group, x, 5)), own(group, y, 5)).backward();
    check_gradients(model, plain);
  });
}

TEST_CASE("each half of a split group trains a model of its own") {
  on_every_group([](ProcessGroup& group) {
    const ProcessGroup half = group.split(group.rank() % 2);
    nn::Sequential plain = make_model(), model = make_model();
    const Tensor x = randn({7, 3}, f64) + group.rank() % 2;
    mean(plain.forward(x)).backward();
    DistributedDataParallel ddp(model, half);
    mean(ddp(own(half, x, 2))).backward();
    check_gradients(model, plain);
  });
}
