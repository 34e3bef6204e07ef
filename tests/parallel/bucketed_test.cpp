// The bucketed replicate step against the plain one. On GPUs, with NCCL and without.
#include <functional>
#include <thread>
#include <vector>

#include "engine/runtime/recorder.h"
#include "engine/runtime/task_context.h"
#include "engine/tensor_impl.h"
#include "parallel/bucketed/gpu_collectives.h"
#include "parallel/bucketed/replicate.h"
#include "tests/check.h"

namespace shoal {
namespace {

using Devices = std::vector<Device>;

struct Awkward : nn::Module {
  nn::Conv2d conv{2, 3, 2};
  nn::BatchNorm2d norm{3};
  nn::Linear first{3, 3}, tied{3, 3}, frozen{3, 3}, unused{3, 2}, wide{3, 3}, sometimes{3, 3};
  nn::Parameter nothing = zeros({0});
  Tensor mask = rand({3, 1, 1}), counts = arange(6).reshape({3, 2}).transpose(0, 1)[1], kept = tensor({1, 0, 1}) == 1;
  SHOAL_MODULE(conv, norm, first, tied, frozen, unused, wide, sometimes, nothing, mask, counts, kept)

  Awkward() {
    conv.weight = nn::Parameter(randn({3, 2, 2, 2}).permute({0, 3, 1, 2}));  // channels last
    tied.weight = first.weight;
    frozen.weight.requires_grad_(false);
    wide.to(DType::float64);
  }

  // Backward needs the mask, a buffer, after BatchNorm has written its own. Only the last replica uses `sometimes`.
  Tensor forward(const Tensor& x, bool last) {
    const Tensor rows = norm(conv(x) * mask).permute({0, 2, 3, 1}).flatten(0, 2) + counts * kept;
    const Tensor y = wide(tied(tanh(frozen(first(rows)))).to(DType::float64)).to(DType::float32);
    return sum(sin(last ? sometimes(y) : y)) + sum(nothing);
  }
};

template <class M>
std::vector<M> in_buckets(const M& module, const Devices& devices, std::size_t bucket_bytes = 0) {
  std::vector<M> replicas(devices.size(), module);
  std::vector<nn::Module*> copies;
  copies.reserve(replicas.size());
  for (M& replica : replicas) copies.push_back(&replica);
  detail::place_replicas_in_buckets_of(bucket_bytes, module, copies, devices);
  return replicas;
}

Tensor total_of(std::vector<Awkward>& replicas, const Devices& devices, const Tensor& x) {
  const std::vector<Tensor> shards = parallel::scatter(x, devices);
  const auto task = [&](std::size_t i) { return replicas[i].forward(shards[i], i + 1 == devices.size()).unsqueeze(0); };
  return sum(parallel::gather(parallel::parallel_apply(devices, task), test::device()));
}

void with_and_without_nccl(const std::function<void()>& body) {
  body();
  if (detail::gpu_collectives_maker() == nullptr) return;
  const detail::Scoped without(detail::gpu_collectives_maker(), nullptr);
  body();
}

void check_against_plain(const Devices& devices, std::size_t bucket_bytes) {
  manual_seed(1);
  Awkward model;
  manual_seed(1);
  Awkward plain;
  const Tensor x = randn({4, 2, 3, 3});
  for (const Awkward* each : {&model, &plain}) each->first.bias.register_hook([](const Tensor& g) { return g * g; });

  std::vector<Awkward> replicas = in_buckets(model, devices, bucket_bytes),
                       expected = parallel::replicate(plain, devices);
  const Tensor total = total_of(replicas, devices, x), expected_total = total_of(expected, devices, x);
  CHECK_CLOSE(total, expected_total);
  for (std::size_t r = 0; r < devices.size(); ++r) {
    CHECK(replicas[r].parameters().size() == model.parameters().size());
    CHECK(replicas[r].counts.device() == devices[r]);
    CHECK(detail::strides(replicas[r].conv.weight) == detail::strides(model.conv.weight));
    CHECK((detail::data(replicas[r].wide.bias) == detail::data(model.wide.bias)) == (devices[r] == test::device()));
    CHECK_CLOSE(replicas[r].norm.running_mean, expected[r].norm.running_mean);
  }
  CHECK_CLOSE(model.norm.running_mean, zeros({3}));

  total.backward({}, {.retain_graph = true});
  expected_total.backward();
  const std::vector<Tensor> parameters = model.parameters(), plain_parameters = plain.parameters();
  std::vector<Tensor> once;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    CHECK(test::gradient_difference(parameters[i], plain_parameters[i], 1e-4) == "");
    once.push_back(parameters[i].grad().defined() ? parameters[i].grad().clone() : Tensor());
  }
  CHECK_FALSE(model.unused.weight.grad().defined());
  CHECK_FALSE(model.frozen.weight.grad().defined());
  total.backward();  // adds the same bits again
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (once[i].defined()) CHECK_CLOSE(parameters[i].grad(), once[i] * 2, 0);
  }
}

TEST_CASE("buckets of any size give the plain step's replicas and gradients, wherever the module is") {
  const Devices all = test::devices(3);
  with_and_without_nccl([&] {
    for (const std::size_t bucket_bytes : {0, 1, 60}) check_against_plain(all, bucket_bytes);
    for (const Devices& devices :
         {Devices{all[0]}, Devices{all[1], all[0]}, Devices{all[1], all[2]}, Devices{all[0], all[1], all[0], all[1]}})
      check_against_plain(devices, 60);
  });
}

TEST_CASE("replicas from buckets can go backward one at a time, and have no graph under NoGrad") {
  const Devices devices = test::devices(2);
  with_and_without_nccl([&] {
    const nn::Linear model(2, 3);
    for (const nn::Linear& replica : in_buckets(model, devices)) sum(replica.bias).backward();
    CHECK_CLOSE(model.bias.grad(), ones({3}) * 2);
    CHECK_FALSE(model.weight.grad().defined());

    const NoGrad no_grad;
    const nn::Linear replica = in_buckets(model, devices)[1];
    CHECK_CLOSE(replica.weight, model.weight, 0);
    CHECK_FALSE(replica.weight.requires_grad());
  });
}

TEST_CASE("a pass that fails after a bucket has left keeps no memory, and the next is right") {
  const Devices devices = test::devices(2);
  nn::Sequential model(nn::Linear(2, 2), nn::Linear(2, 2));
  const auto pass = [&](bool fails) {
    std::vector<nn::Sequential> replicas = in_buckets(model, devices, 1);
    const auto task = [&](std::size_t i) {
      const Tensor x = ones({1, 2}, {.requires_grad = true}), hidden = x * 2;
      if (fails) hidden.register_hook([](const Tensor& /*grad*/) -> Tensor { throw Error("planted"); });
      return replicas[i](hidden);
    };
    sum(parallel::gather(parallel::parallel_apply(devices, task), devices[0])).backward();
  };
  const std::size_t before = memory_stats(devices[1]).allocated;
  CHECK_ERROR(pass(true), "planted");
  model.zero_grad();
  CHECK(memory_stats(devices[1]).allocated == before);
  pass(false);
  CHECK_CLOSE(model.parameters().back().grad(), ones({2}) * 2);
}

// The sizes of the copies that `body` makes on this thread.
std::vector<std::size_t> copies_made(const std::function<void(const std::vector<std::size_t>& so_far)>& body) {
  struct Copies : detail::Listener {
    std::thread::id thread = std::this_thread::get_id();
    std::vector<std::size_t> bytes;
    void begin(const detail::Event& event) override {
      if (event.activity == detail::Activity::copy && std::this_thread::get_id() == thread)
        bytes.push_back(event.bytes);
    }
    void end() override {}
  };
  const auto copies = std::make_shared<Copies>();
  detail::add_listener(copies);
  body(copies->bytes);
  detail::remove_listener(copies.get());
  return copies->bytes;
}

TEST_CASE("a bucket is at most one copy each way, and on GPUs it leaves while backward goes on") {
  if (!test::distinct(2)) return;
  const Devices devices = test::devices(2);
  with_and_without_nccl([&] {
    const nn::Sequential model(nn::Linear(2, 2), nn::Linear(2, 2));
    std::size_t when_input_is_reached = 0;
    const auto pass = [&](const std::vector<std::size_t>& so_far) {
      std::vector<nn::Sequential> replicas = in_buckets(model, devices, 24);
      const Tensor x = ones({1, 2}, {.device = devices[1], .requires_grad = true});
      x.register_hook([&](const Tensor& /*grad*/) {
        when_input_is_reached = so_far.size();
        return Tensor();
      });
      sum(replicas[1](x)).backward();
    };
    using Sizes = std::vector<std::size_t>;
    const bool by_nccl = detail::gpu_collectives(devices) != nullptr;  // which broadcasts small buckets together
    const Sizes sizes = copies_made(pass);
    CHECK(sizes == (by_nccl ? Sizes{48, 24, 24} : Sizes{24, 24, 24, 24}));
    CHECK(sizes.size() - when_input_is_reached == (devices[0].is_cuda() ? 1 : 2));
  });
}

}  // namespace
}  // namespace shoal
