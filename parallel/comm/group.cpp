// Putting a rank's calls in one order, and agreeing on each with the other ranks.
#include "parallel/comm/group.h"

#include <algorithm>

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

bool is_transfer(const Message& message) { return message.type == Type::offer || message.type == Type::request; }
// An offer or a request starts with a flag: whether it is one half of a send_recv.
bool is_half(const Message& message) { return Unpacker(message.bytes).read<bool>(); }

std::string describe_sides(const std::vector<std::string>& calls) {
  std::vector<std::string> sides;
  for (auto call = calls.begin(); call != calls.end(); ++call) {
    if (std::find(calls.begin(), call, *call) != call) continue;
    std::vector<int> ranks;
    for (std::size_t rank = 0; rank < calls.size(); ++rank) {
      if (calls[rank] == *call) ranks.push_back(static_cast<int>(rank));
    }
    sides.push_back(fmt::format("{}: {}", name_ranks(ranks), *call));
  }
  return listed(sides, "; ");
}

std::string describe_transfer(int to, int from) {
  if (from < 0) return fmt::format("send to rank {}", to);
  if (to < 0) return fmt::format("recv from rank {}", from);
  return fmt::format("send_recv to rank {} from rank {}", to, from);
}

std::string pack_offer(bool half, const std::string& call, const Tensor& tensor) {
  std::string bytes = pack(half, call, tensor.dtype(), tensor.dim());
  for (const std::int64_t size : tensor.shape()) bytes += pack(size);
  return bytes;
}

Tensor room_for(const Message& offer, Device device) {
  Unpacker fields(offer.bytes);
  fields.read<bool>();
  fields.string();
  const auto dtype = fields.read<DType>();
  Shape shape;
  for (int dims = fields.read<int>(); dims > 0; --dims) shape.push_back(fields.read<std::int64_t>());
  return empty(shape, dtype, device);
}

Tensor payload_of(const Tensor& tensor) { return tensor.numel() == 0 ? Tensor() : flat_view(tensor); }

}  // namespace

Group::Group(std::shared_ptr<Control> control, Device device, FunctionRef<std::unique_ptr<Communicator>()> connect)
    : control_(std::move(control)), device_(device) {
  if (size() == 1) return;
  run("joining the group", [&] {
    communicator_ = connect();
    return Pending();
  });
}

Group::~Group() {
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  leave(unwinding ? fmt::format("rank {} has thrown an exception, and left the group. See its output.", rank()) : "");
}

void Group::leave(const std::string& reason) {
  if (!reason.empty()) control_->give_up(reason, rank());
  const std::lock_guard caller(caller_mutex_);
  {
    const std::lock_guard lock(queue_mutex_);
    stopping_ = true;
  }
  queue_changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  communicator_.reset();  // first, since a goodbye says that all transfers are over
  control_->leave();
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
    throw GroupFailure(fmt::format("{}: {}", operation, failure.what()));
  } catch (const Disagreement& error) {
    // Later calls are already queued, and nobody may ever wait for this one.
    if (in_background) control_->give_up(error.what(), rank());
    fail("{}: {}", operation, error.what());
  } catch (const std::exception& error) {
    control_->give_up(fmt::format("rank {} failed in {}: {}", rank(), operation, error.what()), rank());
    throw;
  }
}

void Group::run(const char* operation, FunctionRef<Pending()> body) {
  const std::lock_guard caller(caller_mutex_);
  if (thread_.joinable()) {
    std::unique_lock lock(queue_mutex_);
    queue_changed_.wait(lock, [&] { return queue_.empty(); });
  }
  if (const Pending pending = execute(operation, body, false)) pending();
}

std::future<Pending> Group::start(const char* operation, std::function<Pending()> body) {
  const std::lock_guard caller(caller_mutex_);
  std::packaged_task<Pending()> task(
      [this, operation, body = std::move(body)] { return execute(operation, body, true); });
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
  task_context().device = device_;
  task_context().threads = 1;  // the rank's share of the cores is busy with the work that this overlaps
  std::unique_lock lock(queue_mutex_);
  for (;;) {
    queue_changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    std::packaged_task<Pending()>& task = queue_.front();
    lock.unlock();
    task();
    lock.lock();
    queue_.pop_front();
    queue_changed_.notify_all();
  }
}

// Messages arrive in order and each rank takes one from every other, so a call's sequence number is its place in line.
std::vector<std::string> Group::agree(const std::string& call, const std::string& note) {
  const Span span({Activity::wait, "other ranks", device_});
  ++calls_;
  for (const int peer : control_->others()) control_->post(peer, {Type::call, pack(false, call, note)});
  std::vector<std::string> calls(size(), call), notes(size());
  notes[rank()] = note;
  for (std::vector<int> missing = control_->others(); !missing.empty();) {
    const Message message =
        control_->receive(missing, [](const Message& any) { return any.type == Type::call || is_transfer(any); });
    if (message.type != Type::call) out_of_step(call, message);
    Unpacker fields(message.bytes);
    fields.read<bool>();
    calls[message.from] = fields.string();
    notes[message.from] = fields.string();
    std::erase(missing, message.from);
  }
  if (std::ranges::count(calls, call) == size()) return notes;
  throw Disagreement(
      fmt::format("the ranks disagree on collective {} ({}). {}", calls_, describe_sides(calls), advice));
}

std::vector<std::string> Group::exchange(const char* operation, const std::string& call, const std::string& note) {
  std::vector<std::string> notes;
  run(operation, [&] {
    notes = agree(call, note);
    return Pending();
  });
  return notes;
}

// Each of the two ranks waits for something that the other will not do before it has finished.
void Group::out_of_step(const std::string& own, const Message& other) {
  Unpacker fields(other.bytes);
  fields.read<bool>();
  throw control_->give_up(fmt::format("two ranks wait for each other (rank {}: {}; rank {}: {}). A send needs a recv "
                                      "at the same point, and ranks that swap tensors need send_recv.",
                                      rank(), own, other.from, fields.string()),
                          rank());
}

// The halves of a send_recv move together, which a ring of them needs. But a peer's plain send or recv is served as
// soon as it is known, because that peer may have to finish before the other half can start.
Tensor Group::send_recv(const Tensor& outgoing, int to, int from) {
  const std::string call = describe_transfer(to, from);
  const bool half = to >= 0 && from >= 0;
  if (to >= 0) control_->post(to, {Type::offer, pack_offer(half, call, outgoing)});
  if (from >= 0) control_->post(from, {Type::request, pack(half, call)});

  std::vector<int> missing;
  bool need_request = to >= 0, need_offer = from >= 0;
  const auto expected = [&](const Message& message) {
    return (need_request && message.type == Type::request && message.from == to) ||
           (need_offer && message.type == Type::offer && message.from == from);
  };
  Tensor arrived, sending, receiving;
  while (need_request || need_offer) {
    missing.assign({need_request ? to : from, need_offer ? from : to});
    const Message message = control_->receive(missing, [&](const Message& any) {
      return expected(any) || any.type == Type::call || (is_transfer(any) && !is_half(any));
    });
    if (!expected(message)) out_of_step(call, message);
    if (message.type == Type::request) {
      need_request = false;
      sending = payload_of(outgoing);
    } else {
      need_offer = false;
      arrived = room_for(message, device_);
      receiving = payload_of(arrived);
    }
    if (is_half(message) && (need_request || need_offer)) continue;
    if (!sending.defined() && !receiving.defined()) continue;
    if (const Pending pending = communicator_->send_recv(sending, to, receiving, from)) pending();
    sending = receiving = Tensor();
  }
  return arrived;
}

}  // namespace shoal::detail
