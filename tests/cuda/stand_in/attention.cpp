// cuDNN's fused attention on the simulated machine, in the place of ops/cuda/cudnn_frontend.cpp. As the real kernels
// do, the backward pass trusts the forward pass's output and statistics.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "engine/bfloat16.h"
#include "ops/cuda/attention_graph.h"
#include "tests/cuda/stand_in/machine.h"

namespace shoal::detail {
namespace {

using stand_in::machine;
using Role = AttentionProblem::Role;
using enum AttentionProblem::Role;

constexpr std::size_t workspace_bytes = 512;

// What an sm_89 has no kernel for.
const char* refusal(const AttentionProblem& problem) {
  const auto &q = problem.operands[query].sizes, &v = problem.operands[value].sizes;
  if (q[3] % 8 != 0 || v[3] % 8 != 0) return "The width is no multiple of 8.";
  if (std::max(q[3], v[3]) > (problem.is_backward() ? 128 : 256)) return "The heads are too wide.";
  return problem.is_backward() && q[2] == 1 && v[2] == 1 ? "There is no backward pass at length 1." : nullptr;
}

// The kernels check none of this, and would compute nonsense.
const char* objection(const AttentionProblem& problem, std::span<void* const> data, int device) {
  if (device == machine().settings.old_device) return "bfloat16 before sm_80";
  if (data.size() != problem.operands.size()) return "an operand has no address";
  for (std::size_t role = 0; role < data.size(); ++role) {
    const auto& [sizes, strides] = problem.operands[role];
    std::int64_t span = 1;
    for (std::size_t dim = 0; dim < 4; ++dim) {
      span += (sizes.at(dim) - 1) * strides.at(dim);
      if (dim == 3 ? strides[3] != 1 : strides.at(dim) <= 0 || (role != stats && strides.at(dim) % 8 != 0))
        return "a row is not dense, or does not start at a multiple of 16 bytes";
    }
    if (reinterpret_cast<std::uintptr_t>(data[role]) % 16 != 0) return "an address is no multiple of 16";
    if (!machine().owns(device, data[role], static_cast<std::size_t>(span) * (role == stats ? 4 : 2)))
      return "a tensor is not inside memory of the handle's device";
  }
  const bool same = !problem.is_backward() || problem.operands[output] == problem.operands[output_grad];
  return same ? nullptr : "the output and its gradient lie differently";
}

// The work on one head of keys and values.
class Head {
 public:
  Head(const AttentionProblem& problem, std::span<void* const> data, std::int64_t batch, std::int64_t key_head)
      : problem_(problem), data_(data), batch_(batch), key_head_(key_head) {}

  void run() {
    const std::int64_t group = size(query, 1) / size(key, 1);
    for (head_ = key_head_ * group; head_ < (key_head_ + 1) * group; ++head_) {
      for (std::int64_t i = 0; i < size(query, 2); ++i) problem_.is_backward() ? backward(i) : forward(i);
    }
    for (std::int64_t j = 0; problem_.is_backward() && j < size(key, 2); ++j) {
      store(key_grad, j, key_sums_[j]);
      store(value_grad, j, value_sums_[j]);
    }
  }

 private:
  using Sum = std::vector<double>;

  void forward(std::int64_t i) {
    double log_sum = -HUGE_VAL;
    for (std::int64_t j = 0; j < visible(i); ++j) {
      const double next = score(i, j);
      log_sum = std::max(log_sum, next) + std::log1p(std::exp(-std::abs(log_sum - next)));
    }
    Sum sum;
    for (std::int64_t j = 0; j < visible(i); ++j) add(sum, std::exp(score(i, j) - log_sum), value, j);
    store(output, i, sum);
    if (data_.size() > stats) *row<float>(stats, i) = static_cast<float>(log_sum);
  }

  void backward(std::int64_t i) {
    const double mean = dot(output_grad, i, output, i);
    Sum sum;
    for (std::int64_t j = 0; j < visible(i); ++j) {
      const double weight = std::exp(score(i, j) - *row<float>(stats, i));
      const double slope = weight * (dot(output_grad, i, value, j) - mean) * problem_.scale;
      add(sum, slope, key, j);
      add(key_sums_[j], slope, query, i);
      add(value_sums_[j], weight, output_grad, i);
    }
    store(query_grad, i, sum);
  }

  std::int64_t size(Role role, std::size_t dim) const { return problem_.operands[role].sizes.at(dim); }
  std::int64_t visible(std::int64_t i) const { return problem_.causal ? std::min(i + 1, size(key, 2)) : size(key, 2); }
  double score(std::int64_t i, std::int64_t j) const { return problem_.scale * dot(query, i, key, j); }

  template <class T = BFloat16>
  T* row(Role role, std::int64_t time) const {
    const bool shared = role == key || role == value || role == key_grad || role == value_grad;
    const auto& strides = problem_.operands[role].strides;
    return static_cast<T*>(data_[role]) + batch_ * strides[0] + (shared ? key_head_ : head_) * strides[1] +
           time * strides[2];
  }
  double dot(Role a, std::int64_t i, Role b, std::int64_t j) const {
    double sum = 0;
    for (std::int64_t k = 0; k < size(a, 3); ++k) sum += double{row(a, i)[k]} * row(b, j)[k];
    return sum;
  }
  void add(Sum& sum, double factor, Role role, std::int64_t time) const {
    sum.resize(size(role, 3));
    for (std::size_t k = 0; k < sum.size(); ++k) sum[k] += factor * row(role, time)[k];
  }
  void store(Role role, std::int64_t time, Sum& sum) const {
    sum.resize(size(role, 3));
    for (std::size_t k = 0; k < sum.size(); ++k) row(role, time)[k] = BFloat16(static_cast<float>(sum[k]));
  }

  const AttentionProblem& problem_;
  std::span<void* const> data_;
  std::int64_t batch_, key_head_, head_ = 0;
  std::map<std::int64_t, Sum> key_sums_, value_sums_;  // by time
};

std::string submit(cudnnHandle_t handle, const AttentionProblem& problem, std::span<void* const> data,
                   void* workspace) {
  cudaStream_t own = nullptr;
  cudnnGetStream(handle, &own);
  const std::lock_guard lock(machine().mutex);
  const auto invalid = [](const char* why) { return stand_in::refuse(why, "cuDNN's attention", why); };
  const auto stream = machine().stream(own);
  if (!stream || stream->device != stand_in::current_device())
    return invalid("the handle is not of the current device");
  if (const char* why = objection(problem, data, stream->device)) return invalid(why);
  if (!machine().owns(stream->device, workspace, workspace_bytes)) return invalid("too little workspace");
  if (machine().settings.attention_fails) return "It is simulated to fail.";
  ++machine().counts.attention_passes;
  if (problem.is_backward() && !problem.deterministic) ++machine().counts.unrepeatable_attention_passes;
  const auto run = [problem, workspace, data = std::vector(data.begin(), data.end())] {
    std::memset(workspace, 0xFF, workspace_bytes);
    const auto& sizes = problem.operands[key].sizes;
    for (std::int64_t i = 0; i < sizes[0] * sizes[1]; ++i) Head(problem, data, i / sizes[1], i % sizes[1]).run();
  };
  machine().enqueue(*stream, {.name = "cuDNN's attention", .run = run});
  return "";
}

}  // namespace

AttentionGraph build_attention_graph(cudnnHandle_t handle, const AttentionProblem& problem) {
  const std::lock_guard lock(machine().mutex);
  ++machine().counts.attention_graphs;
  if (const char* why = refusal(problem)) return {.refusal = why};
  return {.workspace = workspace_bytes, .run = [=](std::span<void* const> data, void* workspace) {
            return submit(handle, problem, data, workspace);
          }};
}

}  // namespace shoal::detail
