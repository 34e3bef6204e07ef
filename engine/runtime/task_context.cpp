// The public ways to read and change a thread's state.
#include "engine/runtime/task_context.h"

#include <array>

#include "engine/autograd.h"
#include "engine/backend.h"
#include "engine/copy.h"
#include "engine/random.h"
#include "engine/require.h"

namespace shoal {

using detail::task_context;

detail::TaskContext& detail::task_context() {
  thread_local TaskContext state;
  return state;
}

detail::Generator& detail::generator() { return task_context().generator; }

Device current_device() { return task_context().device; }

DeviceGuard::DeviceGuard(Device device) : previous_(current_device()) {
  detail::backend(device);  // a missing GPU is an Error here, not at some later op
  task_context().device = device;
}
DeviceGuard::~DeviceGuard() { task_context().device = previous_; }

NoGrad::NoGrad() : previous_(std::exchange(task_context().recording, false)) {}
NoGrad::~NoGrad() { task_context().recording = previous_; }

void manual_seed(std::uint64_t seed) { task_context().generator = {.key = seed}; }

constexpr std::uint64_t rng_format = 1;

Tensor get_rng_state() {
  const detail::Generator& generator = detail::generator();
  const std::array words{rng_format, generator.key, generator.offset, generator.forks};
  return detail::from_host(words.data(), {4}, DType::int64, "cpu");
}

void set_rng_state(const Tensor& state) {
  detail::require(state.dtype() == DType::int64 && state.shape() == Shape{4},
                  "set_rng_state: got {} {}, but get_rng_state() gives int64 [4].", state.dtype(), state.shape());
  const auto words = state.to_vector<std::uint64_t>();
  detail::require(words[0] == rng_format, "set_rng_state: the state has format {}, and this shoal reads format {}.",
                  words[0], rng_format);
  task_context().generator = {words[1], words[2], words[3]};
}

}  // namespace shoal
