// The public ways to read and change a thread's state.
#include "engine/runtime/task_context.h"

#include <unistd.h>

#include <array>
#include <atomic>

#include "engine/autocast.h"
#include "engine/autograd.h"
#include "engine/backend.h"
#include "engine/copy.h"
#include "engine/random.h"
#include "engine/require.h"
#include "engine/runtime/lifetime.h"

namespace shoal {

using detail::task_context;

namespace {

bool on_main_thread() { return gettid() == getpid(); }

struct ThreadContext : detail::TaskContext {
  ThreadContext() { needs_stream = !on_main_thread(); }
};

// The main thread's seed, and how many other threads have derived a stream from it. They count in the order in which
// they first need one, and take nothing from the main thread's generator.
std::atomic<std::uint64_t> main_seed = 0, derived_streams = 0;

std::atomic<int> process_rank = 0;

bool leads_new_threads() { return task_context().task_depth == 0 && on_main_thread(); }

void restart(const detail::Generator& generator, std::uint64_t streams) {
  task_context().generator = generator;
  task_context().needs_stream = false;
  if (!leads_new_threads()) return;
  main_seed = generator.key;
  derived_streams = streams;
}

}  // namespace

detail::TaskContext& detail::task_context() { return per_thread<ThreadContext>(); }

detail::Generator& detail::generator() {
  TaskContext& context = task_context();
  constexpr std::uint64_t no_task = std::uint64_t{1} << 63;  // a child that no parallel call reaches
  if (std::exchange(context.needs_stream, false))
    context.generator = Generator{.key = main_seed, .forks = derived_streams++}.child(no_task);
  return context.generator;
}

void detail::set_process_rank(int rank) { process_rank = rank; }
bool detail::is_rank_zero() { return process_rank == 0 && task_context().rank == 0; }

Device current_device() { return task_context().device; }

DeviceGuard::DeviceGuard(Device device) : previous_(current_device()) {
  detail::backend(device);  // a missing GPU is an Error here, not at some later op
  task_context().device = device;
}
DeviceGuard::~DeviceGuard() { task_context().device = previous_; }

NoGrad::NoGrad() : previous_(std::exchange(task_context().recording, false)) {}
NoGrad::~NoGrad() { task_context().recording = previous_; }

Autocast::Autocast(bool on) : previous_(std::exchange(task_context().autocast, on)) {}
Autocast::~Autocast() { task_context().autocast = previous_; }

void manual_seed(std::uint64_t seed) { restart({.key = seed}, 0); }

// In the low half of the first word. The high half counts the streams of new threads.
constexpr std::uint32_t rng_format = 1;

Tensor get_rng_state() {
  const detail::Generator& generator = detail::generator();
  const std::uint64_t streams = leads_new_threads() ? derived_streams.load() : 0;
  const std::array words{streams << 32 | rng_format, generator.key, generator.offset, generator.forks};
  return detail::from_host(words.data(), {4}, DType::int64, "cpu");
}

void set_rng_state(const Tensor& state) {
  detail::require(state.dtype() == DType::int64 && state.shape() == Shape{4},
                  "set_rng_state: got {} {}, but get_rng_state() gives int64 [4].", state.dtype(), state.shape());
  const auto words = state.to_vector<std::uint64_t>();
  const auto format = static_cast<std::uint32_t>(words[0]);
  detail::require(format == rng_format, "set_rng_state: the state has format {}, and this shoal reads format {}.",
                  format, rng_format);
  restart({words[1], words[2], words[3]}, words[0] >> 32);
}

}  // namespace shoal
