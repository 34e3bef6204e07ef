// Ring all-reduce. The N ranks stand in a circle, and the buffer is cut into N pieces. In each step every rank sends
// one piece to the next rank and receives one from the previous, so all links are busy all the time.
//
//   reduce-scatter, N - 1 steps: each piece travels once round, and every rank on the way adds its own to it.
//   all-gather,     N - 1 steps: each finished piece travels once round again, and every rank keeps a copy.
//
// A rank sends 2 (N - 1) / N of the buffer, under twice its size however many ranks there are. Each sum is made once
// and then copied, so all ranks end with the same bits.
#include "parallel/comm/ring.h"

#include <algorithm>

#include "engine/copy.h"
#include "engine/runtime/recorder.h"
#include "engine/tensor_impl.h"
#include "ops/math.h"

namespace shoal::detail {
namespace {

// Between threads, to send is to lend the tensor: the receiver copies it, on whatever devices, and says when it has.
class ThreadRing final : public Ring {
 public:
  using Ring::Ring;
  const char* name() const override { return "threads"; }

  Pending send_recv(const Tensor& outgoing, int to, const Tensor& incoming, int from) override {
    using Type = Message::Type;
    if (outgoing.defined())
      control().post(to, {.type = Type::payload, .attachment = std::make_shared<Tensor>(outgoing)});
    if (incoming.defined()) {
      copy_into(incoming, *static_cast<const Tensor*>(control().receive(from, Type::payload).attachment.get()));
      control().post(from, {Type::receipt});
    }
    if (outgoing.defined()) control().receive(to, Type::receipt);
    return {};
  }
};

}  // namespace

Ring::Ring(Control& control, std::vector<Device> devices)
    : control_(&control), devices_(std::move(devices)), rank_(control.rank()), size_(control.size()) {}

Pending Ring::all_reduce(const Tensor& buffer, ReduceOp op) {
  const std::vector<std::int64_t> bounds = even_bounds(buffer.numel(), size_);
  reduce_scatter(buffer, bounds, op);
  return all_gather(buffer, bounds);
}

// Piece r starts at rank r + 1, so that its last stop is rank r.
Pending Ring::reduce_scatter(const Tensor& buffer, Bounds bounds, ReduceOp op) {
  for (int step = 0; step < size_ - 1; ++step) {
    const Tensor own = piece(buffer, bounds, neighbour(-step - 2));
    const Tensor arrived = empty_like(own);
    pass_on("reduce-scatter step", step, piece(buffer, bounds, neighbour(-step - 1)), arrived);
    reduce_into(own, arrived, op);
  }
  return {};
}

// A rank sends its own piece first, and then always the one that has just arrived.
Pending Ring::all_gather(const Tensor& buffer, Bounds bounds) {
  for (int step = 0; step < size_ - 1; ++step) {
    pass_on("all-gather step", step, piece(buffer, bounds, neighbour(-step)),
            piece(buffer, bounds, neighbour(-step - 1)));
  }
  return {};
}

// Not a ring but a tree: each round doubles the number of ranks that have the data.
Pending Ring::broadcast(const Tensor& buffer, int root) {
  const int place = neighbour(-root);  // counted from the root
  for (int reach = 1; reach < size_; reach *= 2) {
    if (place < reach && place + reach < size_) send_recv(buffer, neighbour(reach), {}, -1);
    if (place >= reach && place < 2 * reach) send_recv({}, -1, buffer, neighbour(-reach));
  }
  return {};
}

void Ring::pass_on(const char* phase, int step, const Tensor& outgoing, const Tensor& incoming) {
  const Span span({Activity::collective, phase, devices_[rank_], devices_[neighbour(1)], byte_size(outgoing), step});
  const auto unless_empty = [](const Tensor& tensor) { return tensor.numel() == 0 ? Tensor() : tensor; };
  send_recv(unless_empty(outgoing), neighbour(1), unless_empty(incoming), neighbour(-1));
}

void reduce_into(const Tensor& own, const Tensor& arrived, ReduceOp op) {
  if (op == ReduceOp::max) {
    copy_into(own, maximum(own, arrived));
  } else if (op == ReduceOp::min) {
    copy_into(own, minimum(own, arrived));
  } else if (is_floating(own.dtype())) {
    add_into(own, arrived);
  } else {
    copy_into(own, own + arrived);
  }
}

std::vector<std::int64_t> even_bounds(std::int64_t count, int parts) {
  std::vector<std::int64_t> bounds(parts + 1);
  for (int i = 0; i <= parts; ++i) bounds[i] = items_before(i, count, parts);
  return bounds;
}

Tensor piece(const Tensor& buffer, Bounds bounds, int rank) {
  return view(buffer, {bounds[rank + 1] - bounds[rank]}, {1}, bounds[rank]);
}

std::unique_ptr<Communicator> thread_communicator(Control& control, std::vector<Device> devices) {
  return std::make_unique<ThreadRing>(control, std::move(devices));
}

}  // namespace shoal::detail
