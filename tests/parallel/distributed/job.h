// A small training job on two ranks, and checks of a loss on it against one device.
#pragma once

#include "tests/parallel/comm/groups.h"

namespace shoal::test::habits {

using parallel::DataParallel;
using parallel::DistributedDataParallel;
using parallel::ProcessGroup;

using In = const Tensor&;
using Loss = Tensor (*)(In out, In y);
inline constexpr TensorOptions f64{.dtype = DType::float64};

// Rank 0 has the first eight rows. Each row has four tokens of three classes, and both ranks have 19 that count.
struct Job {
  explicit Job(const ProcessGroup& of, std::int64_t count = 16, parallel::DistributedOptions options = {})
      : group(of), rows(count), ddp(model, of, options) {}
  static nn::Linear make_model() {
    manual_seed(1);
    nn::Linear layer(3, 12);
    layer.to(DType::float64);
    return layer;
  }
  Tensor own(In all) const { return group.rank() == 0 ? all.narrow(0, 0, 8) : all.narrow(0, 8, rows - 8); }
  Tensor output() { return ddp(own(x)); }
  Tensor lengths() const { return tensor({1, 4, 2, 3, 1, 4, 2, 2, 4, 4, 3, 1, 2, 4, 1, 0}).narrow(0, 0, rows); }
  void check(In expected) {
    expected.backward();
    CHECK_CLOSE(model.weight.grad(), plain.weight.grad(), 1e-9);
    model.zero_grad();
    plain.zero_grad();
  }

  ProcessGroup group;
  std::int64_t rows;
  nn::Linear plain = make_model(), model = make_model();
  Tensor x = randn({rows, 3}, f64),
         y = masked_fill(randint(0, 3, {rows, 4}), arange(4) >= lengths().unsqueeze(1), -100);
  DistributedDataParallel<nn::Linear> ddp;
};

inline Tensor logits(In out) { return out.reshape({-1, 3}); }
inline Tensor mask_of(In y) { return (y >= 0).to(DType::float64); }
inline Tensor errors(In out) { return sum(pow(out.reshape({-1, 4, 3}), 2), 2); }
inline Tensor scores(In out) { return sum(out, 1); }
// A value for each row that is known from the targets alone, and is unlike on the two ranks.
inline Tensor reward(In y) { return sum(exp(y.to(DType::float64)), 1); }
inline Tensor zero(In out) { return zeros({}, {out.dtype(), out.device()}); }

enum Way { outside, inside, replicas };

// Calls `check` for each way to run the loss, with a function that computes the gradient in that way.
inline void for_each_way(Loss loss, const std::function<void(Job&, Way, const std::function<void()>&)>& check) {
  on_threads(2, [&](ProcessGroup& group) {
    for (const std::int64_t rows : {16, 15}) {
      for (const Way way : {outside, inside, replicas}) {
        CAPTURE(rows);
        CAPTURE(way);
        Job job(group, rows);
        nn::Linear local = nn::clone(job.plain);
        check(job, way, [&] {
          if (way == outside) return loss(job.output(), job.own(job.y)).backward();
          if (way == inside) return job.ddp.loss(loss, job.own(job.x), job.own(job.y)).backward();
          DataParallel(local, {group.device(), group.device()}).loss(loss, job.x, job.y).backward();
          job.model.weight.set_grad(local.weight.grad());
        });
      }
    }
  });
}

inline void check_exact(const std::string& name, Loss loss) {
  for_each_way(loss, [&](Job& job, Way /*way*/, const std::function<void()>& step) {
    INFO(name);
    CHECK(test::error_of(step) == "(no Error)");
    job.check(loss(job.plain(job.x), job.y));
  });
}

inline void check_told(const std::string& name, const char* words, Loss loss) {
  for_each_way(loss, [&](Job& /*job*/, Way /*way*/, const std::function<void()>& step) {
    INFO(name);
    CHECK_ERROR(step(), words, "shoal::allow");
  });
}

}  // namespace shoal::test::habits
