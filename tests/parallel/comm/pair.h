// A wrapped model beside a plain one that is given the whole batch, and the shards to compare them on.
#pragma once

#include <array>
#include <numeric>

#include "tests/parallel/comm/groups.h"

namespace shoal::test::wrapped {

inline constexpr TensorOptions f64{.dtype = DType::float64};

struct Net : nn::Module {
  nn::Conv2d conv{1, 2, 2};
  nn::BatchNorm2d norm{2};
  nn::Linear hidden{8, 8}, extra{8, 8}, never{8, 8}, out{8, 3};
  bool normalize = false, checkpointed = false;
  SHOAL_MODULE(conv, norm, hidden, extra, never, out)

  // `hidden` is used twice. `extra` adds to the rows that `gate` selects, and is left out if there is no gate.
  Tensor forward(const Tensor& x, const std::optional<Tensor>& gate = {}) {
    const auto body = [this](const Tensor& image) {
      return hidden(tanh(hidden((normalize ? norm(conv(image)) : conv(image)).flatten(1))));
    };
    const Tensor h = checkpointed ? autograd::checkpoint(body, x) : body(x);
    return out(gate ? h + extra(h) * *gate : h);
  }
};

inline Net make_net(std::uint64_t seed, bool normalize) {
  manual_seed(seed);
  Net net;
  net.normalize = normalize;
  net.to(DType::float64);
  return net;
}

// The same batch on every rank, and this rank's rows of it.
struct Data {
  Data(const parallel::ProcessGroup& group, const std::vector<std::int64_t>& rows, std::uint64_t seed = 99)
      : first(std::accumulate(rows.begin(), rows.begin() + group.rank(), std::int64_t{0})), count(rows[group.rank()]) {
    const std::int64_t total = std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
    manual_seed(seed);
    x = randn({total, 1, 3, 3}, f64);
    y = randn({total, 3}, f64);
  }
  Tensor own(const Tensor& all) const { return all.narrow(0, first, count); }
  std::int64_t first, count;
  Tensor x, y;
};

// 4, 3, 0, 4, 3, 0, ...
inline std::vector<std::int64_t> uneven(const parallel::ProcessGroup& group, int shift = 0) {
  std::vector<std::int64_t> rows(group.size());
  for (int rank = 0; rank < group.size(); ++rank) rows[rank] = std::array{4, 3, 0}.at((rank + shift) % 3);
  return rows;
}

// A wrapped model, built from a seed of this rank's own, beside a plain one with rank 0's.
struct Pair {
  explicit Pair(const parallel::ProcessGroup& group, bool normalize = false, parallel::DistributedOptions options = {})
      : plain(make_net(0, normalize)), net(make_net(group.rank(), normalize)), ddp(net, group, options) {}

  void check() {
    const StateDict expected = plain.state_dict();
    for (const auto& entry : net.state_dict()) {
      INFO(entry.first);
      const Tensor &own = entry.second, &reference = expected.at(entry.first);
      CHECK(allclose(own, reference, 1e-8, 1e-10));
      CHECK(own.grad().defined() == reference.grad().defined());
      if (own.grad().defined() && reference.grad().defined())
        CHECK(allclose(own.grad(), reference.grad(), 1e-8, 1e-10));
    }
  }
  void backward(const Data& data) {
    mse_loss(plain.forward(data.x), data.y).backward();
    mse_loss(ddp(data.own(data.x)), data.own(data.y)).backward();
  }

  Net plain, net;
  parallel::DistributedDataParallel<Net> ddp;
};

}  // namespace shoal::test::wrapped
