// DataParallel gives the answer of one device.
#include <barrier>

#include "tests/check.h"
#include "tests/parallel/random_model.h"

using namespace shoal;
using parallel::DataParallel;

namespace {

// Every weight, buffer and gradient.
std::string difference(const nn::Module& actual, const nn::Module& expected, double tolerance = 1e-5) {
  std::string found;
  const StateDict other = expected.state_dict();
  for (const auto& [name, tensor] : actual.state_dict()) {
    const std::string own = test::difference(tensor, other.at(name), tolerance) +
                            test::gradient_difference(tensor, other.at(name), tolerance);
    if (!own.empty()) found.append(name).append(": ").append(own).append("; ");
  }
  return found;
}

// Runs `model` on the devices and a clone of it plainly, forward and backward.
template <class M, class... Args>
void check_like_one_device(M model, const std::vector<Device>& devices, parallel::DataParallelOptions options,
                           const Tensor& x, const Args&... args) {
  M plain = nn::clone(model);
  const Tensor a = x.detach().requires_grad_(), b = x.detach().requires_grad_();
  const Tensor actual = DataParallel(model, devices, options)(a, args...), expected = plain.forward(b, args...);
  CHECK(actual.device() == options.output_device.value_or(devices[0]));
  CHECK_CLOSE(actual, expected, 1e-4);
  const Tensor grad = randn_like(expected);
  actual.backward(grad);
  expected.backward(grad);
  CHECK_CLOSE(a.grad(), b.grad(), 1e-4);
  CHECK(difference(model, plain, 1e-4) == "");
}

// A module whose forward is a lambda of itself and the input.
struct Custom : nn::Module {
  using Forward = std::function<Tensor(Custom&, const Tensor&)>;
  explicit Custom(Forward function) : body(std::move(function)) {}
  std::vector<nn::Linear> layers{nn::Linear(3, 3), nn::Linear(3, 3)};
  nn::BatchNorm1d norm{3}, other_norm{3};
  Tensor buffer = zeros({}), unlisted = ones({3});
  int calls = 0;
  Forward body;
  SHOAL_MODULE(layers, norm, other_norm, buffer)
  Tensor forward(const Tensor& x) { return body(*this, x); }
};

// Row i holds the number i, so a replica can tell where its shard starts.
Tensor numbered_rows(std::int64_t rows) {
  return arange(rows, {.dtype = DType::float32}).unsqueeze(1).expand({rows, 3});
}
int first_row(const Tensor& x) { return x[0][0].item<int>(); }

nn::Sequential normalized() {
  return nn::Sequential(nn::Linear(3, 4), nn::BatchNorm1d(4), nn::Tanh(), nn::Linear(4, 2));
}

}  // namespace

TEST_CASE("random models train as on one device, on 1, 2, 3, 4 and 7") {
  for (unsigned seed = 0; seed < 12; ++seed) {
    for (const int count : {1, 2, 3, 4, 7}) {
      INFO("seed ", seed, " on ", count);
      test::Problem one = test::random_problem(seed), many = test::random_problem(seed);
      optim::SGD one_sgd(one.model.parameters(), {0.05, 0.9}), many_sgd(many.model.parameters(), {0.05, 0.9});
      DataParallel dp(many.model, test::devices(count));
      for (int step = 0; step < 3; ++step) {
        one_sgd.zero_grad();
        many_sgd.zero_grad();
        const Tensor output = one.model(one.input), expected = one.criterion(output, one.target);
        Tensor loss;
        if (step == 1) {
          loss = dp.loss(many.criterion, many.input, many.target);
        } else {
          const Tensor gathered =
              step == 0 ? dp(many.input) : parallel::data_parallel(many.model, many.input, test::devices(count));
          CHECK_CLOSE(gathered, output, 1e-9);
          loss = many.criterion(gathered, many.target);
        }
        CHECK_CLOSE(loss, expected, 1e-9);
        expected.backward();
        loss.backward();
        one_sgd.step();
        many_sgd.step();
        CHECK(difference(many.model, one.model, 1e-8) == "");
      }
    }
  }
}

TEST_CASE("a run repeats bit for bit") {
  const auto run = [] {
    manual_seed(2);
    nn::Sequential model = normalized();
    model.push_back(nn::Dropout());
    DataParallel(model, test::devices(4)).loss(mse_loss, randn({23, 3}), randn({23, 2})).backward();
    return model;
  };
  const nn::Sequential first = run();
  for (int again = 0; again < 10; ++again) CHECK(difference(run(), first, 0) == "");
}

TEST_CASE("replicas run at the same time, forward and backward") {
  std::barrier all(3);  // a serial run would never pass it
  Custom model([&](Custom& self, const Tensor& x) {
    all.arrive_and_wait();
    const Tensor y = self.layers[0](x);
    return autograd::function(
        "meet", {y}, [&] { return y.detach(); },
        [&](const Tensor& grad, auto&, auto&) {
          all.arrive_and_wait();
          return std::vector{grad};
        });
  });
  sum(parallel::data_parallel(model, ones({3, 3}), test::devices(3))).backward();
  CHECK_CLOSE(model.layers[0].bias.grad(), full({3}, 3.0));
}

TEST_CASE("any number of rows, with spare devices idle") {
  for (const std::int64_t rows : {10, 2, 1, 0})
    check_like_one_device(nn::Linear(3, 2), test::devices(4), {}, randn({rows, 3}));
  std::vector<std::int64_t> sizes;
  for (const Tensor& shard : parallel::scatter(ones({10}), test::devices(4))) sizes.push_back(shard.size(0));
  CHECK(sizes == std::vector<std::int64_t>{3, 3, 2, 2});
  CHECK(parallel::scatter(ones({2}), test::devices(4)).size() == 2);
}

TEST_CASE("other arguments are copied, whole() is not cut, and a misfit is named") {
  struct Model : nn::Module {
    nn::Linear fc{3, 3};
    SHOAL_MODULE(fc)
    Tensor forward(const Tensor& x, int times, const std::string& word, const Tensor& table) {
      return fc(x) * times * static_cast<int>(word.size()) + table;
    }
  };
  const Tensor table = randn({3}, {.requires_grad = true});
  check_like_one_device(Model(), test::devices(4), {}, randn({2, 3}), 3, "four", parallel::whole(table));
  Model model;
  DataParallel dp(model, test::devices(4));
  table.set_grad({});
  sum(dp(ones({5, 3}), 1, "a", parallel::whole(table))).backward();
  CHECK_CLOSE(table.grad(), full({3}, 5.0));
  CHECK_ERROR(dp(ones({8, 3}), 1, "a", table), "argument 4", "[3]", "[8, 3]", "whole");
}

TEST_CASE("tensors are scattered and gathered inside pairs, tuples, vectors and optionals") {
  struct Model : nn::Module {
    SHOAL_MODULE()
    std::tuple<Tensor, std::vector<Tensor>, std::optional<Tensor>, int> forward(const std::pair<Tensor, int>& pair,
                                                                                const std::vector<Tensor>& list,
                                                                                const std::optional<Tensor>& maybe) {
      return {pair.first * pair.second, {list[1], list[0]}, maybe, pair.second};
    }
  } model;
  const Tensor x = randn({5, 2});
  const auto [scaled, swapped, maybe, number] =
      DataParallel(model, test::devices(3))(std::pair(x, 2), std::vector{x, -x}, std::optional(x + 1));
  CHECK_CLOSE(scaled, x * 2);
  CHECK_CLOSE(swapped[0], -x);
  CHECK_CLOSE(maybe.value(), x + 1);
  CHECK(number == 2);
}

TEST_CASE("loss() is the mean over all counted items, even when a shard has none") {
  const auto counted = [](const Tensor& target) { return sum(target >= 0); };
  const Criterion masked(
      [&](const Tensor& output, const Tensor& target) {
        return sum(sum(output * output, 1) * (target >= 0)) / counted(target);
      },
      counted);
  const Tensor x = randn({7, 3}), classes = tensor({1, -100, 0, -100, -100, 1, 1});
  for (const auto& [criterion, target] : std::vector<std::pair<Criterion, Tensor>>{
           {mse_loss, randn({7, 2})}, {cross_entropy, classes}, {masked, classes}}) {
    nn::Linear model(3, 2), plain = nn::clone(model);
    const Tensor loss = DataParallel(model, test::devices(3)).loss(criterion, x, target),
                 expected = criterion(plain(x), target);
    CHECK_CLOSE(loss, expected);
    loss.backward();
    expected.backward();
    CHECK(difference(model, plain) == "");
  }
}

TEST_CASE("outputs that cannot be joined are explained") {
  const auto devices = test::devices(2);
  Custom scalar([](Custom&, const Tensor& x) { return sum(x); });
  CHECK_ERROR(DataParallel(scalar, devices)(ones({4, 3})), "scalar", "dp.loss");
  Custom ragged([](Custom&, const Tensor& x) { return x.narrow(1, 0, x.size(0)); });
  CHECK_ERROR(DataParallel(ragged, devices)(ones({3, 3})), devices[0].str() + " has float32 [2, 2]",
              devices[1].str() + " has float32 [1, 1]");
}

TEST_CASE("BatchNorm is exact on any list of devices") {
  const auto d = test::devices(16);
  check_like_one_device(normalized(), test::devices(4), {}, randn({5, 3}));
  check_like_one_device(normalized(), {d[0], d[1]}, {.output_device = d[3]}, randn({5, 3}));
  check_like_one_device(normalized(), {d[2], d[1]}, {}, randn({5, 3}));
  check_like_one_device(normalized(), {d[1], d[1], d[0], d[0]}, {}, randn({5, 3}));
  check_like_one_device(normalized(), {d[0], "cpu:2"}, {}, randn({5, 3}));
  check_like_one_device(normalized(), d, {}, randn({20, 3}));
}

TEST_CASE("without sync_batch_norm each replica normalizes its own shard") {
  nn::BatchNorm1d norm(3);
  const Tensor x = randn({6, 3});
  const Tensor y = DataParallel(norm, test::devices(2), {.sync_batch_norm = false})(x);
  CHECK_CLOSE(y.narrow(0, 3, 3), nn::BatchNorm1d(3)(x.narrow(0, 3, 3)));
  CHECK_CLOSE(norm.running_mean, 0.1 * mean(x.narrow(0, 0, 3), 0));
}

TEST_CASE("the first replica's buffers are kept, and plain members are not") {
  for (const bool in_place : {true, false}) {
    Custom model([in_place](Custom& self, const Tensor& x) {
      ++self.calls;
      in_place ? self.buffer += x.size(0) : self.buffer = self.buffer + x.size(0);
      return x;
    });
    DataParallel dp(model, test::devices(2));
    dp(ones({5, 3}));
    dp(ones({5, 3}));
    CHECK(model.buffer.item() == 6);
    CHECK(model.calls == 0);
  }
}

TEST_CASE("a tensor that SHOAL_MODULE lacks is named as the likely cause") {
  Custom model([](Custom& self, const Tensor& x) { return x * self.unlisted; });
  CHECK_ERROR(DataParallel(model, {current_device(), "cpu:1"})(ones({2, 3})), "replica 1", "cpu:1", "SHOAL_MODULE");
}

TEST_CASE("a replica lists its own parameters") {
  const Custom model([](Custom& self, const Tensor& x) { return self.layers[1](x) * sum(self.parameters()[0]); });
  check_like_one_device(model, test::devices(3), {}, randn({4, 3}));
}

TEST_CASE("the batch may be dimension 1") {
  check_like_one_device(nn::Linear(3, 2), test::devices(3), {.dim = 1}, randn({2, 7, 3}));
  nn::Linear model(3, 2);
  const Tensor x = randn({2, 7, 3}), y = randn({2, 7, 2});
  CHECK_CLOSE(DataParallel(model, test::devices(3), {.dim = 1}).loss(mse_loss, x, y), mse_loss(model(x), y));
}

TEST_CASE("NoGrad and eval() reach the replicas") {
  Custom model([](Custom& self, const Tensor& x) {
    const bool records = exp(ones({1}, {.requires_grad = true})).requires_grad();
    return x * 0 + int{records} + 2 * int{self.norm.training()};
  });
  DataParallel dp(model, test::devices(2));
  CHECK_CLOSE(dp(ones({2, 3})), full({2, 3}, 3.0));
  model.eval();
  const NoGrad no_grad;
  CHECK_CLOSE(dp(ones({2, 3})), zeros({2, 3}));
}

TEST_CASE("a tied weight stays one tensor, with both gradients") {
  Custom model([](Custom& self, const Tensor& x) { return self.layers[1](tanh(self.layers[0](x))); });
  model.layers[1].weight = model.layers[0].weight;
  model.to(DType::float64);
  CHECK(model.parameters().size() == 7);
  CHECK(nn::clone(model).parameters().size() == 7);
  CHECK(parallel::replicate(model, test::devices(2))[1].parameters().size() == 7);
  check_like_one_device(model, test::devices(3), {}, randn({5, 3}, {.dtype = DType::float64}));
}

TEST_CASE("a frozen layer gets no gradient, and one that some replicas use gets theirs") {
  Custom model([](Custom& self, const Tensor& x) { return first_row(x) == 2 ? self.layers[1](x) : self.layers[0](x); });
  for (Tensor parameter : model.layers[0].parameters()) parameter.requires_grad_(false);
  sum(DataParallel(model, test::devices(3))(numbered_rows(6))).backward();
  CHECK_FALSE(model.layers[0].weight.grad().defined());
  CHECK_CLOSE(model.layers[1].weight.grad(), full({3, 3}, 2.0 + 3.0));
  CHECK_FALSE(model.norm.weight.grad().defined());
}

TEST_CASE("a replica that throws, ends early or takes another layer is one Error, and the next call works") {
  enum class Fault { throws, ends, strays, none } fault = Fault::throws;
  Custom model([&](Custom& self, const Tensor& x) {
    if (first_row(x) != 4 || fault == Fault::none) return self.norm(x);
    if (fault == Fault::throws) throw std::runtime_error("bad row");
    return fault == Fault::ends ? x : self.other_norm(x);
  });
  const auto devices = test::devices(4);
  DataParallel dp(model, devices);
  CHECK_ERROR(dp(numbered_rows(8)), "replica 2 on " + devices[2].str(), "bad row");
  fault = Fault::ends;
  CHECK_ERROR(dp(numbered_rows(8)), "replica 2 ended");
  fault = Fault::strays;
  CHECK_ERROR(dp(numbered_rows(8)), "replica 2 has reached another");
  fault = Fault::none;
  CHECK_CLOSE(dp(numbered_rows(8)), nn::BatchNorm1d(3)(numbered_rows(8)));
  CHECK(model.norm.num_batches_tracked.item() == 1);
}

TEST_CASE("a replica that runs out of memory throws OutOfMemory, and a failed gradient does not hang the others") {
  nn::Linear wide(3, 1000);
  set_memory_limit("cpu:11", 20'000);
  CHECK_THROWS_AS(DataParallel(wide, {current_device(), "cpu:11"})(ones({100, 3})), OutOfMemory);
  set_memory_limit("cpu:11", 0);

  Custom model([](Custom& self, const Tensor& x) {
    const Tensor y = self.norm(self.layers[0](x));
    if (first_row(x) == 2) y.register_hook([](const Tensor&) -> Tensor { throw Error("bad gradient"); });
    return y;
  });
  CHECK_ERROR(sum(DataParallel(model, test::devices(3))(numbered_rows(6))).backward(), "bad gradient");
}

TEST_CASE("dropout masks differ between replicas and between calls, and repeat under one seed") {
  nn::Dropout model;
  DataParallel dp(model, test::devices(2));
  manual_seed(4);
  const Tensor first = dp(ones({2, 64})), second = dp(ones({2, 64}));
  CHECK_FALSE(allclose(first[0], first[1]));
  CHECK_FALSE(allclose(first, second));
  manual_seed(4);
  CHECK_CLOSE(dp(ones({2, 64})), first);
}

TEST_CASE("with loss(), the first device peaks within 1.1 times the others") {
  if (!test::distinct(3)) return;
  const auto devices = test::devices(3);
  for (const std::int64_t width : {4, 96}) {
    nn::Sequential model(nn::Linear(8, width), nn::ReLU(), nn::Linear(width, 20'000));
    const Tensor x = randn({256, 8}), y = randint(0, 20'000, {256});
    for (const Device device : devices) reset_peak_memory(device);
    DataParallel(model, devices).loss(cross_entropy, x, y).backward();
    CHECK(memory_stats(devices[0]).peak <= memory_stats(devices[1]).peak * 11 / 10);
  }
}

TEST_CASE("parallel_apply runs different modules, and calls nest") {
  const auto devices = test::devices(2);
  std::vector<nn::Linear> models{nn::Linear(3, 2), nn::Linear(3, 2)};
  const Tensor x = randn({4, 3});
  const auto outputs = parallel::parallel_apply(models, {x, x});
  CHECK_CLOSE(outputs[1], models[1](x));
  CHECK_ERROR(parallel::parallel_apply(models, {x}), "2 modules but 1 inputs");

  const auto nested =
      parallel::parallel_apply(devices, [&](std::size_t i) { return parallel::data_parallel(models[i], x, devices); });
  sum(nested[0] + 2 * nested[1]).backward();
  CHECK_CLOSE(models[1].bias.grad(), full({2}, 8.0));
}

TEST_CASE("BatchNorm is exact when a replica ignores its output, and an error inside a second parallel call") {
  const auto devices = test::devices(2);
  Custom model([](Custom& self, const Tensor& x) {
    const Tensor h = self.layers[0](x), y = self.norm(h);
    return x.size(0) == 5 ? cat({y.narrow(0, 0, 3), h.narrow(0, 3, 2)}) : x.size(0) == 3 ? y : h;
  });
  check_like_one_device(model, devices, {}, randn({5, 3}));
  Custom nested([&](Custom& self, const Tensor& x) { return parallel::data_parallel(self.norm, x, devices); });
  CHECK_ERROR(DataParallel(nested, devices)(ones({8, 3})), "inside another", "sync_batch_norm");
}

TEST_CASE("a checkpoint may refer to a replica's arguments") {
  struct Model : nn::Module {
    nn::Linear fc{3, 3};
    SHOAL_MODULE(fc)
    Tensor forward(const Tensor& x, const Tensor& mask) {
      return autograd::checkpoint([&](const Tensor& t) { return tanh(fc(t) + mask); }, x);
    }
  };
  check_like_one_device(Model(), test::devices(2), {}, randn({5, 3}), randn({5, 3}));
}

TEST_CASE("a const result is gathered, a number is refused, and a buffer that forward clears is cleared") {
  struct Model : nn::Module {
    Tensor cache = ones({1});
    SHOAL_MODULE(cache)
    const Tensor forward(const Tensor& x) { return cache = Tensor(), x; }
    double forward(const Tensor& x, int /*tag*/) { return mean(x).item(); }
  } model;
  DataParallel dp(model, test::devices(2));
  CHECK(dp(ones({4})).numel() == 4);
  CHECK_FALSE(model.cache.defined());
  CHECK_ERROR(dp(ones({4}), 0), "a number", "dp.loss");
}

TEST_CASE("with time first, a target for each sequence is cut along its own batch dimension") {
  Custom model([](Custom& self, const Tensor& x) { return self.layers[0](sum(x, 0)); });
  const Tensor x = randn({5, 4, 3}), y = randn({4, 3});
  CHECK_CLOSE(DataParallel(model, test::devices(3), {.dim = 1}).loss(mse_loss, x, y), mse_loss(model.forward(x), y));
}
