// The ring between processes, over Gloo's TCP transport. It uses Gloo's sends and receives, not its collectives: a
// wait on one's own buffer can be ended when the control channel loses a rank, and a wait inside a collective cannot.
// Small tensors go over the control channel instead, and two ranks connect when they first have a large one.
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <future>
#include <thread>

#include "engine/backend.h"
#include "engine/copy.h"
#include "engine/link.h"
#include "engine/runtime/recorder.h"
#include "engine/tensor_impl.h"
#include "parallel/comm/bootstrap/environment.h"
#include "parallel/comm/star.h"
#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Type = Message::Type;
using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;

// Gloo writes to its sockets with writev, so a dead peer raises SIGPIPE, on its I/O thread or on the caller's.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &previous_);
  }
  NoSigpipe(const NoSigpipe&) = delete;
  NoSigpipe& operator=(const NoSigpipe&) = delete;
  ~NoSigpipe() {
    const timespec now{};
    sigtimedwait(&pipe_, nullptr, &now);
    pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
  }

 private:
  sigset_t pipe_{}, previous_{};
};

// The I/O thread inherits the signal mask and the scheduling policy of the thread that makes the device. Without
// SCHED_BATCH it preempts a sender that holds a pair's lock, and spins on that lock for a scheduler tick.
std::shared_ptr<gloo::transport::Device> open_device(const std::string& host) {
  gloo::transport::tcp::attr attributes;
  attributes.hostname = host;
  if (host != loopback) attributes.iface = process_variable("GLOO_SOCKET_IFNAME").value_or("");
  const auto open = [&] {
    const NoSigpipe no_sigpipe;
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    return gloo::transport::tcp::CreateDevice(attributes);
  };
  return std::async(std::launch::async, open).get();
}

class GlooRing final : public Star {
 public:
  GlooRing(Control& control, std::vector<Device> devices, const std::string& host) : Star(control, std::move(devices)) {
    guarded([&] {
      context_ = open_device(host)->createContext(control.rank(), control.size());
      context_->setTimeout(std::min<std::chrono::milliseconds>(control.timeout(), 24h));
    });
    watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }

  const char* name() const override { return "gloo"; }

  Pending send_recv(const Tensor& outgoing, int to, const Tensor& incoming, int from) override {
    const auto on_host = [](const Tensor& tensor) { return !tensor.defined() || backend(tensor.device()).on_host(); };
    const Tensor source = on_host(outgoing) ? outgoing : copy_of(outgoing, "cpu");
    const Tensor target = on_host(incoming) ? incoming : empty(incoming.shape(), incoming.dtype(), "cpu");
    std::optional<Span> span;
    if (source.defined()) {
      span.emplace(Event{Activity::copy, "copy", device_of(control().rank()), device_of(to), byte_size(source), to});
      over_link(byte_size(source), [] {});
    }
    const auto small = [](const Tensor& tensor) { return tensor.defined() && is_small(tensor); };
    const auto large = [](const Tensor& tensor) { return tensor.defined() && !is_small(tensor); };
    if (small(source))
      control().post(to, {Type::payload, {reinterpret_cast<const char*>(data(source)), byte_size(source)}});
    if (large(source) || large(target)) {
      guarded([&] { transfer(large(source) ? source : Tensor(), to, large(target) ? target : Tensor(), from); });
    }
    if (small(target))
      control().receive(from, Type::payload).bytes.copy(reinterpret_cast<char*>(data(target)), byte_size(target));
    if (!on_host(incoming)) copy_into(incoming, target);
    return {};
  }

 private:
  void connect(int peer) {
    std::unique_lock lock(mutex_);
    if (context_->getPair(peer)) return;
    gloo::transport::Pair& pair = *context_->createPair(peer);
    const std::vector<char> own = pair.address().bytes();
    lock.unlock();
    control().post(peer, {Type::setup, std::string(own.begin(), own.end())});
    const std::string address = control().receive(peer, Type::setup).bytes;
    pair.connect({address.begin(), address.end()});
  }

  void transfer(const Tensor& source, int to, const Tensor& target, int from) {
    {
      const std::lock_guard lock(mutex_);
      if (target.defined()) receiving_ = context_->createUnboundBuffer(data(target), byte_size(target));
      if (source.defined()) sending_ = context_->createUnboundBuffer(data(source), byte_size(source));
      deadline_ = after(control().timeout());
    }
    // Transfers between two ranks are made in one order, so one slot serves them all. Only the watchdog keeps time:
    // Gloo's own time-out would close the connections, and the peers would blame this rank.
    constexpr std::uint64_t slot = 0;
    constexpr std::chrono::milliseconds never = std::chrono::years(2);
    const auto start_sending = [&] {
      connect(to);
      sending_->send(to, slot);
    };
    // Connecting waits for the peer, who may be waiting for the other half.
    const bool apart = receiving_ && sending_ && to != from && !(context_->getPair(to) && context_->getPair(from));
    std::future<void> started = apart ? std::async(std::launch::async, start_sending) : std::future<void>();
    if (receiving_) {
      connect(from);
      receiving_->recv(from, slot);
    }
    if (sending_) apart ? started.get() : start_sending();
    const bool done = (!receiving_ || receiving_->waitRecv(never)) && (!sending_ || sending_->waitSend(never));
    if (!done) throw control().fault() ? control().transport_failed("aborted") : control().time_out();
    drop_buffers();
  }

  // Once a buffer is destroyed, Gloo no longer touches its memory.
  void drop_buffers() {
    const std::lock_guard lock(mutex_);
    receiving_.reset();
    sending_.reset();
    deadline_ = Deadline::max();
  }

  // Turns Gloo's exceptions, which name no rank, into the group's.
  void guarded(FunctionRef<void()> body) {
    const NoSigpipe no_sigpipe;
    try {
      body();
    } catch (const GroupFailure&) {
      drop_buffers();
      throw;
    } catch (const std::exception& error) {
      const bool late = passed(deadline_);  // Gloo keeps its own time while it waits for a connection
      drop_buffers();
      throw late && !control().fault() ? control().time_out() : control().transport_failed(error.what());
    }
  }

  void watch(const std::stop_token& stop) {
    std::condition_variable_any tick;
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      tick.wait_for(lock, stop, 100ms, [] { return false; });
      const bool broken = control().fault().has_value();
      if (broken || passed(deadline_)) {
        if (receiving_) receiving_->abortWaitRecv();
        if (sending_) sending_->abortWaitSend();
      }
      // Closing ends a wait for a connection, and stops the I/O thread from spinning on data that nobody will take.
      if (broken) close_pairs();
    }
  }

  void close_pairs() {
    for (const int peer : control().others()) {
      if (const auto& pair = context_->getPair(peer)) pair->close();
    }
  }

  std::shared_ptr<gloo::transport::Context> context_;
  std::mutex mutex_;  // guards the pairs and the next three against the watchdog
  Buffer sending_, receiving_;
  Deadline deadline_ = Deadline::max();
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Communicator> gloo_communicator(Control& control, std::vector<Device> devices,
                                                const std::string& host) {
  return std::make_unique<GlooRing>(control, std::move(devices), host);
}

}  // namespace shoal::detail
