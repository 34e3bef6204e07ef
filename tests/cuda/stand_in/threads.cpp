// The threads of a kernel, as fibers. Each warp runs as far ahead as its barriers allow, so that a missing barrier
// gives a wrong value. Blocks go from last to first, so that a kernel that counts on their order does too.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned warp_size = 32;
constexpr std::size_t stack_bytes = std::size_t{256} << 10;  // the page-fault handler runs on it too

struct Barrier {
  unsigned arrived = 0;
  unsigned generation = 0;
};

struct Fiber {
  ucontext_t context{};
  std::unique_ptr<std::array<char, stack_bytes>> stack;
  bool finished = false;
  const Barrier* barrier = nullptr;  // where it waits, while the barrier's generation is `generation`
  unsigned generation = 0;
  std::array<unsigned, 2>
      offered{};  // to a shuffle; two, since a lane may reach the next before all have read this one
};

struct Scheduler {
  const std::function<void()>* kernel = nullptr;
  bool met_barrier = false;  // in this block
  ucontext_t context{};
  std::array<Fiber, 1024> fibers;
  Barrier block;
  std::array<Barrier, 1024> shuffles;  // by the first thread that takes part
};
Scheduler& scheduler = *new Scheduler;  // lives as long as the machine

void start(Fiber& fiber) {
  if (!fiber.stack) fiber.stack = std::make_unique_for_overwrite<std::array<char, stack_bytes>>();
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack->data(), .ss_flags = 0, .ss_size = stack_bytes};
  fiber.context.uc_link = &scheduler.context;
  fiber.finished = false;
  fiber.barrier = nullptr;
  const auto body = [] {
    do {  // until one meets a barrier, the threads need no fibers of their own
      (*scheduler.kernel)();
      scheduler.fibers[threadIdx.x].finished = true;
    } while (!scheduler.met_barrier && ++threadIdx.x < blockDim.x);
  };
  makecontext(&fiber.context, body, 0);
}

// Whether the thread could go on.
bool resume(unsigned thread) {
  Fiber& fiber = scheduler.fibers[thread];
  if (fiber.finished || (fiber.barrier != nullptr && fiber.barrier->generation == fiber.generation)) return false;
  threadIdx.x = thread;
  swapcontext(&scheduler.context, &fiber.context);
  return true;
}

void arrive(Barrier& barrier, unsigned threads) {
  scheduler.met_barrier = true;
  Fiber& fiber = scheduler.fibers[threadIdx.x];
  fiber.finished = false;
  fiber.barrier = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1};
  swapcontext(&fiber.context, &scheduler.context);
}

bool resume_warp(unsigned first) {
  bool moved = false;
  for (unsigned thread = first; thread < std::min(first + warp_size, blockDim.x); ++thread) moved |= resume(thread);
  return moved;
}

void run_block() {
  scheduler.met_barrier = false;
  start(scheduler.fibers[0]);
  resume(0);
  if (!scheduler.met_barrier) return;
  for (unsigned thread = threadIdx.x + 1; thread < blockDim.x; ++thread) start(scheduler.fibers[thread]);
  for (bool moved = true; std::exchange(moved, false);) {
    for (unsigned first = 0; first < blockDim.x; first += warp_size) {
      while (resume_warp(first)) moved = true;
    }
  }
  if (!std::ranges::all_of(scheduler.fibers.begin(), scheduler.fibers.begin() + blockDim.x, &Fiber::finished)) {
    machine().report("a barrier that not every thread reaches");
    scheduler.block = {};
    scheduler.shuffles = {};
  }
}

}  // namespace

void run_threads(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  scheduler.kernel = &kernel;
  gridDim = {blocks, 1, 1};
  blockDim = {threads, 1, 1};
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
}

void sync_block() { arrive(scheduler.block, blockDim.x); }

unsigned shuffle(unsigned members, unsigned value, unsigned lane_mask) {
  const unsigned self = threadIdx.x, other = self ^ (lane_mask % warp_size);
  if ((members >> self % warp_size & members >> other % warp_size & 1) == 0) {
    machine().report("a shuffle with a lane that does not take part");
    return value;
  }
  Barrier& barrier = scheduler.shuffles[self - self % warp_size + std::countr_zero(members)];
  const unsigned turn = barrier.generation % 2;
  scheduler.fibers[self].offered[turn] = value;
  arrive(barrier, std::popcount(members));
  return scheduler.fibers[other].offered[turn];
}

}  // namespace stand_in
