// The simulated machine: guarded memory, lazy streams, and the check of each access against the clocks.
#include "tests/cuda/stand_in/machine.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace stand_in {
namespace {

constexpr std::size_t alignment = 256;     // cudaMalloc's
constexpr std::size_t queue_depth = 1024;  // a real queue is finite too
constexpr std::size_t poisoned = 1 << 18;  // of a new block; pages that were touched are slow to protect
const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));

thread_local const Operation* running = nullptr;
Block* open_blocks = nullptr;
struct sigaction previous_handler;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

// The first fault on a block makes it readable; only a write can then cause a second.
void on_page_fault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  Block* block = machine().block_at(info->si_addr);
  if (block == nullptr || running == nullptr) {
    constexpr std::string_view message = "CUDA stand-in: the host touched device memory\n";
    if (block != nullptr && write(STDERR_FILENO, message.data(), message.size()) < 0) std::abort();
    sigaction(SIGSEGV, &previous_handler, nullptr);  // the instruction runs again, and crashes where it stands
    return;
  }
  if (block->open == Block::Open::no) block->next_open = std::exchange(open_blocks, block);
  block->open = block->open == Block::Open::no ? Block::Open::to_read : Block::Open::to_write;
  block->opened_by = running->name;
  block->overrun |= info->si_addr >= block->pages + block->mapped;
  mprotect(block->pages, block->mapped + (block->overrun ? page : 0),
           block->open == Block::Open::to_read ? PROT_READ : PROT_READ | PROT_WRITE);
}

// Called again and again, since doctest puts its own handler in place for every test.
void catch_page_faults() {
  struct sigaction ours = {};
  struct sigaction old = {};
  ours.sa_sigaction = on_page_fault;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &ours, &old);
  if (old.sa_sigaction != on_page_fault) previous_handler = old;
}

bool is_over(const Block::Access& access, const Clock& clock) {
  const auto known = clock.find(access.stream);
  return access.stream < 0 || (known != clock.end() && known->second >= access.epoch);
}

// An earlier access that may still be going on at `clock`, and that this one must not overlap.
const Block::Access* conflict(const Block& block, bool writing, const Clock& clock) {
  if (!is_over(block.write, clock)) return &block.write;
  for (const auto& [stream, read] : block.reads) {
    if (writing && !is_over(read, clock)) return &read;
  }
  return nullptr;
}

int device_count() {
  const char* count = std::getenv("SHOAL_SIMULATED_DEVICES");
  return count != nullptr ? std::stoi(count) : 4;
}

}  // namespace

void join(Clock& into, const Clock& other) {
  for (const auto& [stream, epoch] : other) into[stream] = std::max(into[stream], epoch);
}

float to_tf32(float value) { return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & ~0x1FFFU); }

int& current_device() {
  thread_local int device = 0;
  return device;
}

Machine& machine() {
  static Machine& instance = *new Machine;  // never destroyed: static objects call CUDA from their destructors
  return instance;
}

Machine::Machine() : devices(device_count()), contexts(devices), used_(devices) {
  std::atexit([] {
    if (!take_fault().empty()) std::_Exit(EXIT_FAILURE);
  });
}

void Machine::report(const std::string& what) {
  if (!fault.empty()) return;
  fault = what;
  fmt::print(stderr, "CUDA stand-in: {}\n", what);
}

void* Machine::allocate(int device, std::size_t size) {
  if (size > settings.capacity || used_[device] + size > settings.capacity) return nullptr;
  const std::size_t mapped = round_up(size, page);
  void* memory = mmap(nullptr, mapped + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  char* pages = static_cast<char*>(memory);
  std::memset(pages, 0xFF, std::min(mapped, poisoned));  // NaN, or -1
  mprotect(pages, mapped + page, PROT_NONE);
  catch_page_faults();
  used_[device] += size;
  char* data = pages + mapped - round_up(size, alignment);
  blocks_[pages + mapped + page] = {.pages = pages, .mapped = mapped, .data = data, .size = size, .device = device};
  return data;
}

bool Machine::release(void* data) {
  Block* block = block_at(data);
  if (block == nullptr || block->freed || block->data != data) return false;
  if (const auto* other = conflict(*block, true, host)) {
    report(fmt::format("cudaFree of a block that {} may still be using", other->name));
  }
  block->freed = true;
  used_[block->device] -= block->size;
  madvise(block->pages, block->mapped, MADV_DONTNEED);
  return true;
}

Block* Machine::block_at(const void* address) {
  const auto found = blocks_.upper_bound(static_cast<const char*>(address));
  return found != blocks_.end() && found->second.pages <= address ? &found->second : nullptr;
}

bool Machine::owns(int device, const void* data, std::size_t size) {
  const Block* block = block_at(data);
  return block != nullptr && !block->freed && block->device == device && data >= block->data &&
         static_cast<const char*>(data) + size <= block->data + block->size;
}

cudaStream_t Machine::create_stream(int device) {
  const int id = next_stream_++;
  streams_.push_back(std::make_shared<Stream>(Stream{.id = id, .device = device, .clock = {{id, 1}}}));
  auto* handle = reinterpret_cast<cudaStream_t>(streams_.back().get());
  handles_[handle] = streams_.back();
  return handle;
}

void Machine::destroy_stream(cudaStream_t handle) {
  handles_.erase(handle);
  std::erase_if(streams_, [](const auto& stream) { return stream.use_count() == 1 && stream->queue.empty(); });
}

std::shared_ptr<Stream> Machine::stream(cudaStream_t handle) const {
  const auto found = handles_.find(handle);
  return found != handles_.end() ? found->second : nullptr;
}

void Machine::enqueue(Stream& stream, Operation operation) {
  join(stream.clock, host);
  if (!stream.shared_clock || *stream.shared_clock != stream.clock) {
    stream.shared_clock = std::make_shared<const Clock>(stream.clock);
  }
  operation.clock = stream.shared_clock;
  stream.queue.push_back(std::move(operation));
  if (++stream.queued % queue_depth == 0) drain();
  wake();
}

Mark Machine::mark(const std::shared_ptr<Stream>& stream) const {
  join(stream->clock, host);
  Mark mark{stream, stream->queued, stream->clock};
  ++stream->clock[stream->id];
  return mark;
}

void Machine::drain() {
  catch_page_faults();
  for (bool progress = true; std::exchange(progress, false);) {
    for (const auto& stream : streams_) {
      if (stream == this->stream(settings.stalled)) continue;
      const auto runnable = [&] {
        return !stream->queue.empty() && (!stream->queue[0].ready || stream->queue[0].ready());
      };
      while (runnable()) {
        const Operation operation = std::move(stream->queue.front());
        stream->queue.pop_front();
        running = &operation;
        if (operation.run) operation.run();
        running = nullptr;
        ++stream->finished;
        progress = true;
        // Operations at one clock are ordered alike, so they are checked as one, which saves most page faults.
        const bool more = runnable() && stream->queue[0].clock == operation.clock &&
                          stream->queue[0].crosses_devices == operation.crosses_devices;
        if (!more) close_blocks(*stream, operation);
      }
    }
  }
}

void Machine::close_blocks(const Stream& stream, const Operation& operation) {
  while (open_blocks != nullptr) {
    Block& block = *std::exchange(open_blocks, open_blocks->next_open);
    const bool wrote = std::exchange(block.open, Block::Open::no) == Block::Open::to_write;
    mprotect(block.pages, block.mapped + page, PROT_NONE);
    const auto blame = [&](const std::string& what) {
      report(fmt::format("{} on stream {} of cuda:{} {} {}", block.opened_by, stream.id, stream.device,
                         wrote ? "wrote" : "read", what));
    };
    if (block.freed) blame("a block after cudaFree");
    if (std::exchange(block.overrun, false)) blame(fmt::format("past the end of a block of {} bytes", block.size));
    if (block.device != stream.device && !operation.crosses_devices) {
      blame(fmt::format("memory of cuda:{}", block.device));
    }
    if (const auto* other = conflict(block, wrote, *operation.clock)) {
      blame(fmt::format("a block that {} on stream {} may still be {}: a wait is missing", other->name, other->stream,
                        other == &block.write ? "writing" : "reading"));
    }
    if (wrote) block.reads.clear();
    (wrote ? block.write : block.reads[stream.id]) = {stream.id, operation.clock->at(stream.id), block.opened_by};
  }
}

void Machine::wait(std::unique_lock<std::mutex>& lock, const Mark& mark) {
  ++counts.host_waits;
  const auto reached = [&] {
    drain();
    return mark.reached();
  };
  wait_until(lock, reached, "the host waits for an NCCL call that another rank never matches");
  join(host, mark.clock);
}

void Machine::wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done,
                         const std::string& what) {
  if (!progress_.wait_for(lock, settings.patience, [&] { return done() || !fault.empty(); }))
    report("deadlock: " + what);
}

std::string take_fault() {
  const std::lock_guard lock(machine().mutex);
  machine().drain();
  return std::exchange(machine().fault, {});
}

Counts counts() {
  const std::lock_guard lock(machine().mutex);
  return machine().counts;
}

bool has_context(int device) {
  const std::lock_guard lock(machine().mutex);
  return machine().contexts.at(device);
}

void configure(const Settings& settings) {
  const std::lock_guard lock(machine().mutex);
  machine().settings = settings;
  machine().wake();
}

}  // namespace stand_in
