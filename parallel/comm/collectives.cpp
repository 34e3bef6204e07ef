// The collectives on tensors: check the arguments, bring the tensor into the flat form that a communicator takes, agree
// on the call, move the payload, and attach the gradient.
#include "parallel/process_group.h"

#include <algorithm>
#include <array>

#include "engine/autograd/formula.h"
#include "engine/autograd/graph.h"
#include "engine/copy.h"
#include "engine/runtime/recorder.h"
#include "parallel/comm/group.h"
#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

using SharedGroup = std::shared_ptr<Group>;

const char* name_of(ReduceOp op) { return std::array{"sum", "mean", "max", "min"}.at(static_cast<std::size_t>(op)); }

void require_rank(const char* operation, const char* role, int rank, const Group& group) {
  require(rank >= 0 && rank < group.size(), "{}: `{}` is {}, but the ranks are 0 to {}.", operation, role, rank,
          group.size() - 1);
}

void require_peer(const char* operation, const char* role, int rank, const Group& group) {
  require_rank(operation, role, rank, group);
  require(rank != group.rank(), "{}: `{}` is {}, this rank itself, which would wait for ever.", operation, role, rank);
}

void require_writable(const char* operation, const Tensor& tensor) {
  require(!is_expanded(tensor), "{}: the tensor {} is expanded, so its elements share memory. Pass a clone().",
          operation, tensor.shape());
}

void require_rows(const char* operation, const Tensor& tensor) {
  require(tensor.dim() > 0, "{}: the tensor is a scalar, and has no rows. Give it one with unsqueeze(0).", operation);
}

Shape with_rows(Shape shape, std::int64_t rows) {
  shape.set(0, rows);
  return shape;
}

// Masks are reduced as bytes, whose maximum is their "or". A sum of bfloat16 is rounded once, not at every rank.
DType reduced_as(DType dtype) { return dtype == DType::boolean ? DType::uint8 : wide(dtype); }
ReduceOp reduced_by(DType dtype, ReduceOp op) {
  if (op != ReduceOp::sum && op != ReduceOp::mean) return op;
  return dtype == DType::boolean ? ReduceOp::max : ReduceOp::sum;
}

Tensor row_major_copy(const Tensor& tensor, DType dtype, Device device) {
  Tensor copy = empty(tensor.shape(), dtype, device);
  copy_into(copy, tensor);
  return copy;
}

// The tensor itself if it is row-major with this dtype and device, else a copy that is.
Tensor staged(const Tensor& tensor, DType dtype, Device device) {
  const bool fits = tensor.dtype() == dtype && tensor.device() == device && is_contiguous(tensor);
  return fits ? tensor : row_major_copy(tensor, dtype, device);
}

void write_back(const Tensor& tensor, const Tensor& stage) {
  if (&impl(stage) != &impl(tensor)) copy_into(tensor, stage);
  mark_changed(tensor);
}

// All ranks now hold the same values, as when the user has summed a gradient by hand.
void mark_whole(const Tensor& tensor) {
  impl(tensor).storage->is_partial = false;
  impl(tensor).reduced_rows = 0;
  forget_writes(*impl(tensor).storage);
}

class AllReduce {
 public:
  AllReduce(Group& group, const Tensor& tensor, ReduceOp op) : group_(&group), op_(op) {
    require(!should_record({&tensor, 1}),
            "all_reduce: the tensor {} requires a gradient, and all_reduce works in place and records none. Use "
            "all_sum, which is differentiable, or reduce a detach().clone() of it.",
            tensor.shape());
    require_writable("all_reduce", tensor);
    require(op != ReduceOp::mean || is_floating(tensor.dtype()),
            "all_reduce: the mean of {} tensors would be rounded. Convert with to(DType::float32), or take the sum.",
            tensor.dtype());
    given_ = tensor;
    tensor_ = constant_of(tensor);
    stage_ = group.size() == 1 ? tensor_ : staged(tensor_, reduced_as(tensor.dtype()), group.device());
  }

  Pending issue() const {
    const Span span({Activity::collective, "all_reduce", group_->device(), {}, byte_size(stage_)});
    group_->agree(fmt::format("all_reduce ({}) of {} {}", name_of(op_), tensor_.dtype(), tensor_.shape()));
    if (group_->size() == 1 || stage_.numel() == 0) return {};
    return group_->communicator().all_reduce(flat_view(stage_), reduced_by(tensor_.dtype(), op_));
  }

  void finish() {
    const bool adds = op_ == ReduceOp::sum || op_ == ReduceOp::mean;
    const Formula* own = adds && group_->size() > 1 ? formula_of(given_) : nullptr;
    if (op_ == ReduceOp::mean) stage_ /= group_->size();
    write_back(tensor_, stage_);
    mark_whole(given_);
    mark_joined(given_, own, op_ == ReduceOp::mean);
  }

 private:
  Group* group_;
  ReduceOp op_;
  Tensor given_, tensor_, stage_;
};

// Whether any rank's note says that it records a gradient.
bool any_records(const std::vector<std::string>& notes) { return std::ranges::count(notes, pack(true)) != 0; }

// The sum is its own gradient. Also gives whether any rank records one.
std::pair<Tensor, bool> sum_all(Group& group, const char* operation, const Tensor& term) {
  const Tensor stage = row_major_copy(term, reduced_as(term.dtype()), group.device());
  const std::string note = pack(should_record({&term, 1}));
  bool any_tracked = false;
  group.run(operation, [&]() -> Pending {
    const Span span({Activity::collective, "all_reduce", group.device(), {}, byte_size(stage)});
    any_tracked = any_records(group.agree(fmt::format("{} of {} {}", operation, term.dtype(), term.shape()), note));
    if (group.size() == 1 || stage.numel() == 0) return {};
    return group.communicator().all_reduce(flat_view(stage), reduced_by(term.dtype(), ReduceOp::sum));
  });
  return {staged(stage, term.dtype(), term.device()), any_tracked};
}

// These two are each other's gradient. `rows` says which rows of the whole belong to which rank.
using RowBounds = std::vector<std::int64_t>;

std::vector<std::int64_t> in_elements(RowBounds rows, const Shape& shape) {
  const std::int64_t width = count_elements(with_rows(shape, 1));
  for (std::int64_t& bound : rows) bound *= width;
  return rows;
}

struct Gathered {
  Tensor whole;
  RowBounds rows{0};
  bool any_tracked = false;  // whether any rank records a gradient for its part
};

Gathered gather_rows(Group& group, const char* operation, const Tensor& part, std::string_view purpose = {}) {
  Gathered result;
  const std::string note = pack(part.size(0), should_record({&part, 1}));
  group.run(operation, [&]() -> Pending {
    const Span span({Activity::collective, "all_gather", group.device(), {}, byte_size(part)});
    const Shape row(std::vector(part.shape().begin() + 1, part.shape().end()));
    const std::string call = fmt::format("{} of {} rows {}{}", operation, part.dtype(), row, purpose);
    for (const std::string& other : group.agree(call, note)) {
      Unpacker fields(other);
      result.rows.push_back(result.rows.back() + fields.read<std::int64_t>());
      result.any_tracked = fields.read<bool>() || result.any_tracked;
    }
    result.whole = empty(with_rows(part.shape(), result.rows.back()), part.dtype(), group.device());
    const std::vector<std::int64_t> bounds = in_elements(result.rows, part.shape());
    copy_into(view(result.whole, part.shape(), row_major(part.shape()), bounds[group.rank()]), part);
    if (group.size() == 1 || result.whole.numel() == 0) return {};
    return group.communicator().all_gather(flat_view(result.whole), bounds);
  });
  result.whole = staged(result.whole, part.dtype(), part.device());
  return result;
}

std::pair<Tensor, bool> sum_rows(Group& group, const char* operation, const Tensor& whole, const RowBounds& rows) {
  const Tensor stage = row_major_copy(whole, reduced_as(whole.dtype()), group.device());
  const std::vector<std::int64_t> bounds = in_elements(rows, whole.shape());
  const std::string note = pack(should_record({&whole, 1}));
  bool any_tracked = false;
  group.run(operation, [&]() -> Pending {
    const Span span({Activity::collective, "reduce_scatter", group.device(), {}, byte_size(stage)});
    any_tracked = any_records(group.agree(fmt::format("{} of {} {}", operation, whole.dtype(), whole.shape()), note));
    if (group.size() == 1 || stage.numel() == 0) return {};
    return group.communicator().reduce_scatter(flat_view(stage), bounds, reduced_by(whole.dtype(), ReduceOp::sum));
  });
  const Shape shape = with_rows(whole.shape(), rows[group.rank() + 1] - rows[group.rank()]);
  const Tensor own = view(stage, shape, row_major(shape), bounds[group.rank()]);
  return {row_major_copy(own, whole.dtype(), whole.device()), any_tracked};
}

// A collective's gradient is a collective too. So if one rank records it, all must, even one whose own part is a
// constant, such as an empty shard made with zeros().
Tensor joining_backward(const Tensor& input, bool any_tracked) {
  if (!any_tracked || input.requires_grad()) return input;
  return input.detach().requires_grad_();
}

Tensor recorded_scatter(const SharedGroup& group, const char* operation, const Tensor& whole, const RowBounds& rows);

Tensor recorded_gather(const SharedGroup& group, const char* operation, const Tensor& part,
                       std::string_view purpose = {}) {
  Gathered gathered = gather_rows(*group, operation, part, purpose);
  return differentiable(record(
      "all_gather", gathered.whole, {joining_backward(part, gathered.any_tracked)},
      [group, rows = std::move(gathered.rows)](const Tensor& grad) {
        return Gradients{recorded_scatter(group, "all_gather's gradient", grad, rows)};
      },
      NodeKind::collective));
}

Tensor recorded_scatter(const SharedGroup& group, const char* operation, const Tensor& whole, const RowBounds& rows) {
  const auto [own, any_tracked] = sum_rows(*group, operation, whole, rows);
  return differentiable(record(
      "reduce_scatter", own, {joining_backward(whole, any_tracked)},
      [group](const Tensor& grad) { return Gradients{recorded_gather(group, "reduce_scatter's gradient", grad)}; },
      NodeKind::collective));
}

Tensor recorded_all_sum(const SharedGroup& group, const char* operation, const Tensor& term) {
  const auto [total, any_tracked] = sum_all(*group, operation, term);
  return differentiable(record(
      "all_sum", total, {joining_backward(term, any_tracked)},
      [group](const Tensor& grad) { return Gradients{recorded_all_sum(group, "all_sum's gradient", grad)}; },
      NodeKind::collective));
}

Tensor transfer(Group& group, const char* operation, const Tensor& outgoing, int to, int from) {
  const Tensor stage = to < 0 ? Tensor() : staged(outgoing, outgoing.dtype(), group.device());
  Tensor arrived;
  group.run(operation, [&] {
    const Span span({Activity::collective, operation, group.device(), {}, to < 0 ? 0 : byte_size(stage)});
    arrived = group.send_recv(stage, to, from);
    return Pending();
  });
  return arrived;
}

}  // namespace

Tensor all_gather(const SharedGroup& group, const Tensor& part, std::string_view purpose) {
  return recorded_gather(group, "all_gather", part, purpose);
}

class AsyncCall {
 public:
  AsyncCall(SharedGroup group, const AllReduce& call)
      : group_(std::move(group)), call_(call), issued_(group_->start("all_reduce", [call] { return call.issue(); })) {}
  AsyncCall(const AsyncCall&) = delete;
  AsyncCall& operator=(const AsyncCall&) = delete;
  ~AsyncCall() { complete(); }  // a failure is the group's too, so the next call reports it

  void wait() {
    complete();
    failure_.rethrow();
  }

 private:
  void complete() noexcept {
    if (!issued_.valid()) return;
    const Span span({Activity::wait, "all_reduce_async", group_->device()});
    failure_.guard([&] {
      if (const Pending pending = issued_.get()) pending();
      call_.finish();
    });
  }

  SharedGroup group_;
  AllReduce call_;
  std::future<Pending> issued_;
  FirstFailure failure_;
};

}  // namespace shoal::detail

namespace shoal::parallel {

using namespace detail;

void Work::wait() {
  if (call_) call_->wait();
}

int ProcessGroup::rank() const { return group_->rank(); }
int ProcessGroup::size() const { return group_->size(); }
Device ProcessGroup::device() const { return group_->device(); }

void ProcessGroup::all_reduce(Tensor tensor, ReduceOp op) const {
  AllReduce call(*group_, tensor, op);
  group_->run("all_reduce", [&] { return call.issue(); });
  call.finish();
}

Work ProcessGroup::all_reduce_async(Tensor tensor, ReduceOp op) const {
  Work work;
  work.call_ = std::make_shared<AsyncCall>(group_, AllReduce(*group_, tensor, op));
  return work;
}

Tensor ProcessGroup::all_sum(const Tensor& tensor) const {
  Tensor out = recorded_all_sum(group_, "all_sum", tensor);
  if (size() > 1) mark_joined(out, formula_of(tensor));
  return out;
}

void ProcessGroup::broadcast(Tensor tensor, int root) const {
  require_rank("broadcast", "root", root, *group_);
  if (rank() != root) require_writable("broadcast", tensor);
  require(
      rank() == root || !should_record({&tensor, 1}) || impl(tensor).edge.node->as_leaf() != nullptr,
      "broadcast: the tensor {} is the result of an op, whose gradient would be wrong once its values are replaced. "
      "Pass a detach().clone() of it.",
      tensor.shape());
  const Tensor stage = staged(tensor, tensor.dtype(), device());
  group_->run("broadcast", [&]() -> Pending {
    const Span span({Activity::collective, "broadcast", device(), {}, byte_size(stage)});
    group_->agree(fmt::format("broadcast from rank {} of {} {}", root, tensor.dtype(), tensor.shape()));
    if (size() == 1 || stage.numel() == 0) return {};
    return group_->communicator().broadcast(flat_view(stage), root);
  });
  if (rank() != root) write_back(tensor, stage);
  mark_whole(tensor);
}

Tensor ProcessGroup::all_gather(const Tensor& tensor) const {
  require_rows("all_gather", tensor);
  return detail::all_gather(group_, tensor, "");
}

Tensor ProcessGroup::reduce_scatter(const Tensor& tensor) const {
  require_rows("reduce_scatter", tensor);
  return recorded_scatter(group_, "reduce_scatter", tensor, even_bounds(tensor.size(0), size()));
}

void ProcessGroup::send(const Tensor& tensor, int to) const {
  require_peer("send", "to", to, *group_);
  transfer(*group_, "send", tensor, to, -1);
}

Tensor ProcessGroup::recv(int from) const {
  require_peer("recv", "from", from, *group_);
  return transfer(*group_, "recv", {}, -1, from);
}

Tensor ProcessGroup::send_recv(const Tensor& tensor, int to, int from) const {
  if (to == rank() && from == rank()) return row_major_copy(tensor, tensor.dtype(), device());
  require_peer("send_recv", "to", to, *group_);
  require_peer("send_recv", "from", from, *group_);
  return transfer(*group_, "send_recv", tensor, to, from);
}

void ProcessGroup::barrier() const {
  const Span span({Activity::collective, "barrier", device()});
  group_->exchange("barrier", "barrier");
}

ProcessGroup ProcessGroup::split(int color, int key) const { return ProcessGroup(group_->split(color, key)); }

}  // namespace shoal::parallel
