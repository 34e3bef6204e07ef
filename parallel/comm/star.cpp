// Small collectives between processes, by way of rank 0.
#include "parallel/comm/star.h"

#include "engine/copy.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

// In the ring, piece p starts at rank p + 1, goes on to the last rank, and then from rank 0 to rank p.
void reduce_in_ring_order(const Tensor& total, const std::vector<Tensor>& terms, Bounds bounds, ReduceOp op) {
  const int size = static_cast<int>(terms.size());
  const auto join = [&](int rank, int first_piece, int end_piece) {
    const std::int64_t first = bounds[first_piece], count = bounds[end_piece] - first;
    if (count > 0) reduce_into(view(total, {count}, {1}, first), view(terms[rank], {count}, {1}, first), op);
  };
  for (int p = 0; p < size; ++p) copy_into(piece(total, bounds, p), piece(terms[(p + 1) % size], bounds, p));
  for (int rank = 2; rank < size; ++rank) join(rank, 0, rank - 1);
  for (int rank = 0; rank < size; ++rank) join(rank, rank, rank == 0 ? size - 1 : size);
}

}  // namespace

bool is_small(const Tensor& buffer) { return byte_size(buffer) <= 32 << 10; }

Pending Star::all_reduce(const Tensor& buffer, ReduceOp op) {
  if (!is_small(buffer)) return Ring::all_reduce(buffer, op);
  return reduce_scatter(buffer, even_bounds(buffer.numel(), control().size()), op);
}

// A small buffer comes out whole on every rank. Two ranks swap theirs and both add, which saves the way back.
Pending Star::reduce_scatter(const Tensor& buffer, Bounds bounds, ReduceOp op) {
  if (!is_small(buffer)) return Ring::reduce_scatter(buffer, bounds, op);
  const bool swap = control().size() == 2;
  if (swap || control().rank() == 0) {
    std::vector<Tensor> terms(control().size());
    terms[control().rank()] = copy_of(buffer, buffer.device());
    for (const int peer : control().others()) {
      terms[peer] = empty_like(buffer);
      send_recv(swap ? buffer : Tensor(), peer, terms[peer], peer);
    }
    reduce_in_ring_order(buffer, terms, bounds, op);
  } else {
    send_recv(buffer, 0, {}, -1);
  }
  return swap ? Pending() : broadcast(buffer, 0);
}

Pending Star::all_gather(const Tensor& buffer, Bounds bounds) {
  if (!is_small(buffer) || control().size() == 2) return Ring::all_gather(buffer, bounds);
  for (int rank = 1; rank < control().size(); ++rank) {
    if (bounds[rank] == bounds[rank + 1]) continue;
    if (control().rank() == rank) send_recv(piece(buffer, bounds, rank), 0, {}, -1);
    if (control().rank() == 0) send_recv({}, -1, piece(buffer, bounds, rank), rank);
  }
  return broadcast(buffer, 0);
}

}  // namespace shoal::detail
