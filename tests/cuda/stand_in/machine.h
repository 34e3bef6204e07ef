// The simulated machine under the four libraries.
//
// Streams are queues that run only when the host waits. Streams, events and the host carry vector clocks. Device
// memory is kept unreadable, and the page faults of a running operation say which blocks it read and wrote. An access
// that the clocks do not order after a conflicting one is a fault, even when the values came out right.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "tests/cuda/stand_in/stand_in.h"

namespace stand_in {

// For each stream, the last epoch that is known to be over. An epoch ends when something can start to wait for it.
using Clock = std::map<int, std::uint64_t>;
void join(Clock& into, const Clock& other);

struct Operation {
  const char* name = "";
  std::function<void()> run{};
  std::function<bool()> ready{};  // holds up the stream while false
  bool crosses_devices = false;
  std::shared_ptr<const Clock> clock{};
};

struct Stream {
  int id = 0;
  int device = 0;
  Clock clock{};
  std::shared_ptr<const Clock> shared_clock{};  // `clock`, shared by the operations queued while it stays the same
  std::deque<Operation> queue{};
  std::uint64_t queued = 0;
  std::uint64_t finished = 0;
  double slow_milliseconds = 0;  // that slow algorithms have added, between two events of this stream only
};

// The work that a stream had been given at some moment. The default is nothing.
struct Mark {
  std::shared_ptr<Stream> stream;
  std::uint64_t queued = 0;
  Clock clock;
  bool reached() const { return !stream || stream->finished >= queued; }
};

struct Block {
  enum class Open { no, to_read, to_write };
  struct Access {
    int stream = -1;
    std::uint64_t epoch = 0;
    const char* name = "";
  };
  char* pages = nullptr;
  std::size_t mapped = 0;  // a guard page follows
  char* data = nullptr;
  std::size_t size = 0;
  int device = 0;
  bool freed = false;
  Access write{};
  std::map<int, Access> reads{};  // since `write`, by stream
  // Set by the signal handler, which cannot allocate.
  Open open = Open::no;
  bool overrun = false;
  const char* opened_by = "";
  Block* next_open = nullptr;
};

// Every member needs `mutex`.
class Machine {
 public:
  std::mutex mutex;
  const int devices;
  Settings settings;
  Counts counts;
  std::string fault;
  std::string ranges;
  std::vector<bool> contexts;
  int half_launched = 0;  // collectives that only some ranks have called
  Clock host;             // one for all threads: that can hide a fault, but not invent one

  Machine();
  void report(const std::string& what);

  void* allocate(int device, std::size_t size);  // null when the device is full
  bool release(void* data);
  // Whether the range lies inside one live allocation of the device.
  bool owns(int device, const void* data, std::size_t size);
  Block* block_at(const void* address);

  cudaStream_t create_stream(int device);
  void destroy_stream(cudaStream_t handle);
  std::shared_ptr<Stream> stream(cudaStream_t handle) const;  // null for the default stream, which shoal never uses
  void enqueue(Stream& stream, Operation operation);
  Mark mark(const std::shared_ptr<Stream>& stream) const;
  void drain();  // runs whatever can run, and tells the host nothing
  void wait(std::unique_lock<std::mutex>& lock, const Mark& mark);
  // Reports a deadlock if `done` stays false.
  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done, const std::string& what);
  void wake() { progress_.notify_all(); }

 private:
  void close_blocks(const Stream& stream, const Operation& operation);

  std::map<const char*, Block> blocks_;  // by the end of the guard page; addresses are never reused
  std::vector<std::size_t> used_;
  std::vector<std::shared_ptr<Stream>> streams_;  // destroyed ones too, until they are empty
  std::map<cudaStream_t, std::shared_ptr<Stream>> handles_;
  int next_stream_ = 0;
  std::condition_variable progress_;
};

Machine& machine();
int& current_device();  // of this thread

// Reports arguments that a library's documentation forbids, and gives `status` back.
template <class Status>
Status refuse(Status status, std::string_view call, std::string_view why) {
  machine().report(std::string(call) + ": " + std::string(why));
  return status;
}

void run_threads(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// What a tensor core keeps of a float: ten bits of the mantissa.
float to_tf32(float value);

}  // namespace stand_in
