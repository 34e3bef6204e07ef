#include "parallel/sharded/each.h"

#include <map>

#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/tensor_impl.h"
#include "ops/multi_tensor.h"
#include "parallel/distributed/digest.h"

namespace shoal::detail {
namespace {

constexpr std::size_t large_bytes = 256 << 10;  // beside which a message's latency is small

enum class Direction { gather, scatter };

Tensor piece_of(const Tensor& dense, int rank, int ranks) {
  const std::int64_t first = items_before(rank, dense.numel(), ranks);
  return view(dense, {items_before(rank + 1, dense.numel(), ranks) - first}, {1}, first);
}

Pending move(Group& group, Direction direction, const Tensor& flat, Bounds bounds) {
  return direction == Direction::gather ? group.communicator().all_gather(flat, bounds)
                                        : group.communicator().reduce_scatter(flat, bounds, ReduceOp::sum);
}

// The buffer has rank 0's pieces of all the tensors, then rank 1's, and so on.
Pending move_together(Group& group, Direction direction, const std::vector<Tensor>& tensors) {
  std::int64_t elements = 0;
  for (const Tensor& tensor : tensors) elements += tensor.numel();
  if (tensors.size() == 1) return move(group, direction, flat_view(tensors[0]), even_bounds(elements, group.size()));

  struct Pairs {
    std::vector<Tensor> packed, loose;
  } before, after;
  const Tensor buffer = empty({elements}, tensors[0]);
  std::vector<std::int64_t> bounds{0};
  for (int rank = 0; rank < group.size(); ++rank) {
    bounds.push_back(bounds.back());
    for (const Tensor& tensor : tensors) {
      const Tensor loose = piece_of(tensor, rank, group.size());
      const Tensor packed = view(buffer, loose.shape(), {1}, bounds.back());
      bounds.back() += loose.numel();
      const auto add_to = [&](Pairs& pairs) { pairs.packed.push_back(packed), pairs.loose.push_back(loose); };
      const bool own = rank == group.rank();
      if (own || direction == Direction::scatter) add_to(before);
      if (own == (direction == Direction::scatter)) add_to(after);
    }
  }
  copy_each(before.packed, before.loose);
  return followed_by(move(group, direction, buffer, bounds), [after] { copy_each(after.loose, after.packed); });
}

Pending move_each(Group& group, Direction direction, const std::vector<Tensor>& tensors) {
  std::vector<std::vector<Tensor>> messages;
  std::map<DType, std::vector<Tensor>> small;
  std::size_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    bytes += byte_size(tensor);
    if (tensor.numel() == 0) continue;
    (byte_size(tensor) >= large_bytes ? messages.emplace_back() : small[tensor.dtype()]).push_back(tensor);
  }
  for (auto& entry : small) messages.push_back(std::move(entry.second));

  const char* name = direction == Direction::gather ? "all_gather" : "reduce_scatter";
  const Span span({Activity::collective, name, group.device(), {}, bytes});
  std::vector<Pending> rest;
  for (const std::vector<Tensor>& message : messages) {
    if (Pending pending = move_together(group, direction, message)) rest.push_back(std::move(pending));
  }
  if (rest.empty()) return {};
  return [rest, tensors] {
    for (const Pending& pending : rest) pending();
  };
}

}  // namespace

Tensor own_piece(const Group& group, const Tensor& dense) {
  const Tensor flat = piece_of(dense, group.rank(), group.size());
  Shape shape = flat.shape();
  while (std::ssize(shape) < dense.dim()) shape.push_back(1);
  return view(flat, shape, row_major(shape));
}

void require_alike(Group& group, const char* operation, const NamedTensors& samples) {
  const std::string unlike = first_unlike(group, operation, samples, false);
  require(unlike.empty(),
          "{}: a sample of {}, and each rank keeps a piece of it. Load or write the same values on every rank, and "
          "draw them under one seed.",
          operation, unlike);
}

Pending all_gather_each(Group& group, const std::vector<Tensor>& tensors) {
  return move_each(group, Direction::gather, tensors);
}

Pending reduce_scatter_each(Group& group, const std::vector<Tensor>& tensors) {
  return move_each(group, Direction::scatter, tensors);
}

Pending followed_by(Pending transfer, std::function<void()> next) {
  if (!transfer) return next(), Pending();
  return [transfer = std::move(transfer), next = std::move(next)] { transfer(), next(); };
}

}  // namespace shoal::detail
