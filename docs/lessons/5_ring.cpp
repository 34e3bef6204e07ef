// Lesson 5: a ring all-reduce, from sends and receives alone.
#include "lesson.h"

using namespace shoal;
using parallel::ProcessGroup;

namespace {

constexpr int ranks = 4, elements = 120'000;
constexpr std::size_t buffer_bytes = elements * sizeof(float);

// Sums `buffer` over the ranks, in place. Their number must divide its size.
void ring_all_reduce(const ProcessGroup& group, Tensor buffer) {
  const int n = group.size(), rank = group.rank(), next = (rank + 1) % n, previous = (rank + n - 1) % n;
  const Tensor pieces = buffer.reshape({n, -1});
  const auto piece = [&](int number) { return pieces[(number + 2 * n) % n]; };
  for (int step = 0; step < n - 1; ++step) {  // reduce-scatter
    piece(rank - step - 2) += group.send_recv(piece(rank - step - 1), next, previous);
  }
  for (int step = 0; step < n - 1; ++step) {  // all-gather
    piece(rank - step - 1).copy_(group.send_recv(piece(rank - step), next, previous));
  }
}

// Rank r starts with r + 1 times 0, 1, 2, ..., so all should end with 1 + 2 + 3 + 4 = 10 times that.
void sum_with(const std::function<void(const ProcessGroup&, Tensor)>& all_reduce) {
  std::vector<Tensor> buffers(ranks);
  parallel::spawn(cpu_devices(ranks), [&](ProcessGroup& group) {
    buffers[group.rank()] = arange(elements) * (group.rank() + 1.0);
    all_reduce(group, buffers[group.rank()]);
  });
  const Tensor expected = arange(elements) * 10.0;
  lesson::check(allclose(parallel::gather(buffers, "cpu:0"), cat(std::vector(ranks, expected))), "all have the sum");
}

void program() {
  const parallel::SlowLink ethernet(std::chrono::microseconds(100), 125e6);
  const parallel::Trace own;
  sum_with(ring_all_reduce);
  const std::size_t sent = own.bytes_moved("cpu:0", "cpu:1");
  lesson::check(sent == buffer_bytes * 2 * (ranks - 1) / ranks, "rank 0 sent 2 (N - 1) / N of the buffer");

  parallel::Trace library;
  parallel::spawn(cpu_devices(ranks), [](ProcessGroup& group) { group.all_reduce(ones({elements})); });
  lesson::finish(library);
  lesson::check(library.bytes_moved("cpu:0", "cpu:1") == sent, "shoal's own all_reduce sends as much");
}

// The answer to the exercise.
void star_all_reduce(const ProcessGroup& group, Tensor buffer) {
  if (group.rank() == 0) {
    for (int rank = 1; rank < group.size(); ++rank) buffer += group.recv(rank);
    for (int rank = 1; rank < group.size(); ++rank) group.send(buffer, rank);
  } else {
    group.send(buffer, 0);
    buffer.copy_(group.recv(0));
  }
}

void check_answer() {
  const parallel::Trace trace;
  sum_with(star_all_reduce);
  std::size_t sent = 0;
  for (const Device device : cpu_devices(ranks)) sent += trace.bytes_moved("cpu:0", device);
  lesson::check(sent == (ranks - 1) * buffer_bytes, "rank 0 sent N - 1 whole buffers");
}

}  // namespace

int main(int argc, char** argv) { return lesson::run(argc, argv, program, check_answer); }
