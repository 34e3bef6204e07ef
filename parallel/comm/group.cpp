// Putting a rank's calls in one order, and agreeing on each with the other ranks.
#include "parallel/comm/group.h"

#include <algorithm>

#include "engine/copy.h"
#include "engine/meta/meta.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/task_context.h"
#include "engine/tensor_impl.h"
#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

using Type = Message::Type;

// All ranks have seen the same calls and moved nothing, so the group can go on.
struct Disagreement : Error {
  using Error::Error;
};

constexpr const char* advice = "Every rank must make the same calls in the same order, on tensors of the same kind.";

// How an offer or a request starts. An offer goes on with the tensor's dtype and shape.
struct Transfer {
  explicit Transfer(const Message& message) : rest(message.bytes) {}
  Unpacker rest;
  bool half = rest.read<bool>();                           // of a send_recv
  std::uint64_t collectives = rest.read<std::uint64_t>();  // that its sender had made before it
  std::string_view call = rest.string();
};

bool is_transfer(const Message& message) { return message.type == Type::offer || message.type == Type::request; }

std::string describe_sides(const Control& control, const std::vector<std::string>& calls) {
  std::vector<std::string> sides;
  for (auto call = calls.begin(); call != calls.end(); ++call) {
    if (std::find(calls.begin(), call, *call) != call) continue;
    std::vector<int> ranks;
    for (int rank = 0; rank < control.size(); ++rank) {
      if (calls[rank] == *call) ranks.push_back(control.root_rank(rank));
    }
    sides.push_back(fmt::format("{}: {}", name_ranks(ranks), *call));
  }
  return listed(sides, "; ");
}

std::string describe_transfer(const Control& control, int to, int from) {
  if (from < 0) return fmt::format("send to rank {}", control.root_rank(to));
  if (to < 0) return fmt::format("recv from rank {}", control.root_rank(from));
  return fmt::format("send_recv to rank {} from rank {}", control.root_rank(to), control.root_rank(from));
}

std::string pack_kind(const Tensor& tensor) {
  std::string bytes = pack(tensor.dtype(), tensor.dim());
  for (const std::int64_t size : tensor.shape()) bytes += pack(size);
  return bytes;
}

Tensor room_for(const Message& offer, Device device) {
  Unpacker fields = Transfer(offer).rest;
  const auto dtype = fields.read<DType>();
  Shape shape;
  for (int dims = fields.read<int>(); dims > 0; --dims) shape.push_back(fields.read<std::int64_t>());
  return empty(shape, dtype, device);
}

Tensor payload_of(const Tensor& tensor) { return tensor.numel() == 0 ? Tensor() : flat_view(tensor); }

}  // namespace

Group::Group(std::shared_ptr<Control> control, std::vector<Device> devices, Connect connect,
             std::shared_ptr<Group> root)
    : root_(std::move(root)), control_(std::move(control)), devices_(std::move(devices)), connect_(std::move(connect)) {
  if (size() == 1) return;
  run("joining the group", [&] {
    communicator_ = connect_(*control_, devices_);
    return Pending();
  });
}

std::shared_ptr<Group> Group::make(std::shared_ptr<Control> control, std::vector<Device> devices, Connect connect,
                                   std::shared_ptr<Group> root) {
  return {new Group(std::move(control), std::move(devices), std::move(connect), std::move(root)), [](Group* group) {
            if (group->fork_generation_ == fork_generation()) delete group;
          }};
}

// The exception may be caught where the root is still in use, so a subgroup fails only those who wait in it.
Group::~Group() {
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  const std::string reason =
      unwinding ? fmt::format("rank {} has thrown an exception, and left the group. See its output.", root_rank(rank()))
                : "";
  if (!root_) {
    leave(reason);
    return;
  }
  stop();
  control_->leave(reason);
}

std::shared_ptr<Group> Group::split(int color, int key) {
  std::shared_ptr<Control> control;
  run("split", [&] {
    agree("split");
    control = control_->split(color, key);
    return Pending();
  });
  Group& whole = root();
  std::vector<Device> devices;
  devices.reserve(control->size());
  for (int rank = 0; rank < control->size(); ++rank) devices.push_back(whole.devices_[control->root_rank(rank)]);
  auto group = make(std::move(control), std::move(devices), connect_, whole.shared_from_this());
  const std::lock_guard lock(whole.subgroups_mutex_);
  std::erase_if(whole.subgroups_, [](const auto& subgroup) { return subgroup.expired(); });
  whole.subgroups_.push_back(group);
  return group;
}

void Group::leave(const std::string& reason) {
  if (!reason.empty()) control_->give_up(reason, rank());
  {
    const std::lock_guard lock(subgroups_mutex_);
    for (const std::weak_ptr<Group>& each : subgroups_) {
      if (const std::shared_ptr<Group> subgroup = each.lock()) subgroup->leave();
    }
  }
  stop();
  control_->leave();
}

// Comes before the goodbye, which says that all transfers are over.
void Group::stop() {
  const std::lock_guard caller(caller_mutex_);
  {
    const std::lock_guard lock(queue_mutex_);
    stopping_ = true;
  }
  queue_changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  communicator_.reset();
}

// A group of one works in a forked child too, unless it needs its thread.
void Group::require_own_process(const char* operation) const {
  require(fork_generation_ == fork_generation() || (size() == 1 && !thread_.joinable()),
          "{}: this process was forked from rank {}, and is no member of its group. Make the call before fork().",
          operation, root_rank(rank()));
}

std::string Group::title(const char* operation) const {
  if (!root_) return operation;
  return fmt::format("{} among the job's {}", operation, name_ranks(control_->root_ranks()));
}

Pending Group::execute(const char* operation, FunctionRef<Pending()> body, bool in_background) {
  const Scoped no_grad(task_context().recording, false);
  control_->set_activity(operation);
  const auto idle = [](Control* control) { control->set_activity(nullptr); };
  const std::unique_ptr<Control, decltype(idle)> active(control_.get(), idle);
  try {
    control_->require_working();
    return body();
  } catch (const GroupFailure& failure) {
    throw GroupFailure(fmt::format("{}: {}", title(operation), failure.what()));
  } catch (const Disagreement& error) {
    // Later calls are already queued, and nobody may ever wait for this one.
    if (in_background) control_->give_up(error.what(), rank());
    fail("{}: {}", title(operation), error.what());
  } catch (const std::exception& error) {
    control_->give_up(fmt::format("rank {} failed in {}: {}", root_rank(rank()), operation, error.what()), rank());
    throw;
  }
}

void Group::run(const char* operation, FunctionRef<Pending()> body) {
  require_own_process(operation);
  const std::lock_guard caller(caller_mutex_);
  if (thread_.joinable()) {
    std::unique_lock lock(queue_mutex_);
    queue_changed_.wait(lock, [&] { return queue_.empty(); });
    meta::follow(queue_stamp_);
  }
  if (const Pending pending = execute(operation, body, false)) pending();
}

std::future<Pending> Group::start(const char* operation, std::function<Pending()> body) {
  require_own_process(operation);
  const std::lock_guard caller(caller_mutex_);
  std::packaged_task<Pending()> task([this, operation, body = std::move(body), issued = meta::stamp()]() -> Pending {
    meta::follow(issued);
    meta::count_waking(device());
    Pending pending = execute(operation, body, true);
    if (!device().is_meta()) return pending;
    return [pending, done = meta::stamp()] {
      meta::follow(done);
      if (pending) pending();
    };
  });
  std::future<Pending> result = task.get_future();
  if (stopping_) {
    task();  // fails, and says why
    return result;
  }
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(task));
  }
  queue_changed_.notify_all();
  return result;
}

void Group::serve() {
  task_context().device = device();
  task_context().threads = 1;  // the rank's share of the cores is busy with the work that this overlaps
  std::unique_lock lock(queue_mutex_);
  for (;;) {
    queue_changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    std::packaged_task<Pending()>& task = queue_.front();
    lock.unlock();
    task();
    lock.lock();
    queue_stamp_ = meta::stamp();
    queue_.pop_front();
    queue_changed_.notify_all();
  }
}

std::vector<std::string> Group::agree(const std::string& call, const std::string& note) {
  const Span span({Activity::wait, "other ranks", device()});
  ++calls_;
  // A rank that is through with this collective may already have begun a transfer. One that has not made it may not.
  const auto is_early_transfer = [&](const Message& any) {
    return is_transfer(any) && Transfer(any).collectives < calls_;
  };
  std::vector<std::string> notes;  // each after its rank's call
  try {
    notes = control_->exchange(pack(call) + note, Type::call, is_early_transfer);
  } catch (const Control::Unexpected& unexpected) {
    out_of_step(call, unexpected.message);
  }
  const auto call_of = [](const std::string& bytes) { return Unpacker(bytes).string(); };
  if (std::ranges::count(notes, call, call_of) == size()) {
    for (std::string& bytes : notes) bytes.erase(0, sizeof(std::uint64_t) + call.size());
    return notes;
  }
  std::vector<std::string> calls;
  for (const std::string& bytes : notes) calls.emplace_back(call_of(bytes));
  throw Disagreement(
      fmt::format("the ranks disagree on collective {} ({}). {}", calls_, describe_sides(*control_, calls), advice));
}

std::vector<std::string> Group::exchange(const char* operation, const std::string& call, const std::string& note) {
  std::vector<std::string> notes;
  run(operation, [&] {
    notes = agree(call, note);
    return Pending();
  });
  return notes;
}

void Group::all_gather_in_place(const Tensor& flat, Bounds bounds) const {
  if (size() == 1 || flat.numel() == 0) return;
  const Span span({Activity::collective, "all_gather", device(), {}, byte_size(flat)});
  const Tensor stage = flat.to(device());
  if (const Pending pending = communicator_->all_gather(stage, bounds)) pending();
  if (stage.device() != flat.device()) copy_into(flat, stage);
}

// Each of the two ranks waits for something that the other will not do before it has finished.
void Group::out_of_step(const std::string& own, const Message& other) {
  throw control_->give_up(fmt::format("two ranks wait for each other (rank {}: {}; rank {}: {}). A send needs a recv "
                                      "at the same point, and ranks that swap tensors need send_recv.",
                                      root_rank(rank()), own, root_rank(other.from), Transfer(other).call),
                          rank());
}

// The halves of a send_recv move together, which a ring of them needs. But a peer's plain send or recv is served as
// soon as it is known, because that peer may have to finish before the other half can start.
Tensor Group::send_recv(const Tensor& outgoing, int to, int from) {
  const std::string call = describe_transfer(*control_, to, from);
  const std::string header = pack(to >= 0 && from >= 0, calls_, call);
  if (to >= 0) control_->post(to, {Type::offer, header + pack_kind(outgoing)});
  if (from >= 0) control_->post(from, {Type::request, header});

  std::vector<int> missing;
  bool need_request = to >= 0, need_offer = from >= 0;
  const auto expected = [&](const Message& message) {
    return (need_request && message.type == Type::request && message.from == to) ||
           (need_offer && message.type == Type::offer && message.from == from);
  };
  Tensor arrived, sending, receiving;
  while (need_request || need_offer) {
    missing.assign({need_request ? to : from, need_offer ? from : to});
    const Message message = control_->receive(
        missing, [&](const Message& any) { return expected(any) || (is_transfer(any) && !Transfer(any).half); });
    if (!expected(message)) out_of_step(call, message);
    if (message.type == Type::request) {
      need_request = false;
      sending = payload_of(outgoing);
    } else {
      need_offer = false;
      arrived = room_for(message, device());
      receiving = payload_of(arrived);
    }
    if (Transfer(message).half && (need_request || need_offer)) continue;
    if (!sending.defined() && !receiving.defined()) continue;
    if (const Pending pending = communicator_->send_recv(sending, to, receiving, from)) pending();
    sending = receiving = Tensor();
  }
  return arrived;
}

}  // namespace shoal::detail
