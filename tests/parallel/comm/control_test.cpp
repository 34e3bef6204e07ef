// The control channel between threads and over sockets, and the rendezvous that connects the sockets.
#include "parallel/comm/control.h"

#include <doctest/doctest.h>

#include <thread>

#include "parallel/comm/bootstrap/rendezvous.h"
#include "parallel/comm/bootstrap/store.h"
#include "parallel/comm/group.h"
#include "parallel/comm/transport/socket_control.h"
#include "tests/check.h"

using namespace shoal::detail;
using namespace std::chrono_literals;

namespace {

using Controls = std::vector<std::shared_ptr<Control>>;

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

// Stands in for a launcher that serves the store.
struct Launcher {
  explicit Launcher(Socket listener = Socket::listen({loopback, 0}))
      : address(listener.local_address()), server(std::move(listener)) {}
  Placement place(int rank, int size) const {
    return {.rank = rank, .world_size = size, .store = address, .launcher_serves = true};
  }
  Address address;
  StoreServer server;
};

void for_both_channels(int size, std::chrono::milliseconds timeout, const std::function<void(Controls&)>& test) {
  Controls controls = thread_controls(size, timeout);
  test(controls);
  // Connected by hand, so that a short time-out does not apply to the connecting.
  std::vector<std::vector<Link>> links(size);
  for (auto& own : links) own.resize(size);
  const Socket listener = Socket::listen({loopback, 0});
  for (int from = 0; from < size; ++from) {
    for (const int to : controls[from]->others()) {
      if (to > from) continue;
      links[from][to].socket = Socket::connect(listener.local_address(), after(20s), false);
      listener.wait_readable(after(20s));
      links[to][from].socket = listener.accept();
    }
  }
  for (int rank = 0; rank < size; ++rank) controls[rank] = socket_control(rank, std::move(links[rank]), timeout);
  test(controls);
}

}  // namespace

TEST_CASE("control: every rank gets every rank's bytes, round after round") {
  for_both_channels(3, 60s, [](Controls& controls) {
    on_threads(3, [&](int rank) {
      for (std::size_t size : {0, 1, 70000, 5, 5, 5}) {
        const std::vector<std::string> expected{std::string(size, 'a'), std::string(size, 'b'), std::string(size, 'c')};
        CHECK((controls[rank]->exchange(expected[rank]) == expected));
      }
    });
  });
}

TEST_CASE("control: an exchange takes messages in proportion to the ranks") {
  class Counting final : public Mailbox {
   public:
    Counting(int rank, int size, const std::vector<std::shared_ptr<Counting>>& all)
        : Mailbox(rank, size, 60s), all_(&all) {}
    void post(int to, Message message) override {
      ++posted;
      (*all_)[to]->deliver(rank(), std::move(message));
    }
    int posted = 0;

   private:
    const std::vector<std::shared_ptr<Counting>>* all_;
  };
  for (const int size : {5, 21, 100}) {
    std::vector<std::shared_ptr<Counting>> mailboxes;
    std::vector<std::string> expected;
    for (int rank = 0; rank < size; ++rank) {
      mailboxes.push_back(std::make_shared<Counting>(rank, size, mailboxes));
      expected.push_back(std::to_string(rank / 3));
    }
    const std::vector<shoal::Device> devices(size, "cpu");
    std::vector<std::unique_ptr<Group>> groups(size);
    on_threads(size, [&](int rank) {
      groups[rank] = std::make_unique<Group>(std::make_shared<Control>(mailboxes[rank]), devices, thread_communicator);
      CHECK((groups[rank]->exchange("a call", "a call", expected[rank]) == expected));
    });
    int total = 0;
    for (const auto& mailbox : mailboxes) {
      total += mailbox->posted;
      CHECK(mailbox->posted <= 8);
    }
    CHECK(total <= 3 * size);
  }
}

TEST_CASE("control: what a rank sent before it left still arrives, and then it is named") {
  for_both_channels(2, 60s, [](Controls& controls) {
    controls[1]->post(0, {Message::Type::setup, "last words"});
    controls[1]->leave();
    CHECK(controls[0]->receive(1, Message::Type::setup).bytes == "last words");
    CHECK(!controls[0]->fault());
    CHECK_ERROR(controls[0]->exchange(""), "rank 1 has left");
  });
}

TEST_CASE("control: the first cause passes along a chain of waiting ranks") {
  for_both_channels(4, 60s, [](Controls& controls) {
    controls[3]->leave();
    on_threads(
        3, [&](int rank) { CHECK_ERROR(controls[rank]->receive(rank + 1, Message::Type::setup), "rank 3 has left"); });
  });
}

TEST_CASE("control: a failure reaches a rank that waits for a healthy one") {
  for_both_channels(3, 60s, [](Controls& controls) {
    controls[2]->give_up("rank 2 is on fire", 2);
    CHECK_ERROR(controls[0]->receive(1, Message::Type::setup), "rank 2 is on fire");
  });
}

TEST_CASE("control: a time-out blames the rank that is not waiting, not the one waited for") {
  for_both_channels(3, 30ms, [](Controls& controls) {
    controls[1]->set_activity("recv");
    CHECK_ERROR(controls[0]->receive(1, Message::Type::setup), "after 0.03 s", "rank 2 did not make");
  });
}

TEST_CASE("rendezvous: ranks meet, and can meet again") {
  const Launcher launcher;
  on_threads(3, [&](int rank) {
    for (int round = 0; round < 2; ++round) {
      const Meeting meeting = rendezvous(launcher.place(rank, 3), 60s);
      CHECK(meeting.host == "127.0.0.1");
      CHECK((meeting.control->exchange(std::to_string(rank)) == std::vector<std::string>{"0", "1", "2"}));
    }
  });
}

TEST_CASE("ranks that disagree on the world's size all say so") {
  const Launcher launcher;
  on_threads(2, [&](int rank) { CHECK_ERROR(rendezvous(launcher.place(rank, 2 + rank), 60s), "WORLD_SIZE is"); });
}

TEST_CASE("a rank that never comes is named at the time-out") {
  const Launcher launcher;
  CHECK_ERROR(rendezvous(launcher.place(1, 3), 500ms), "rank 0 of 3 did not arrive");
  CHECK_ERROR(rendezvous(launcher.place(0, 3), 500ms), "ranks 1, 2 of 3 did not arrive");
}

TEST_CASE("rendezvous: ranks that are restarted meet on the store of their failed attempt, in any order") {
  for (const int late : {0, 2}) {
    const Launcher launcher;
    on_threads(2, [&](int rank) { CHECK_ERROR(rendezvous(launcher.place(rank, 3), 300ms), "did not arrive"); });
    on_threads(3, [&](int rank) {
      if (rank == late) std::this_thread::sleep_for(150ms);
      CHECK(rendezvous(launcher.place(rank, 3), 60s).control->exchange(std::to_string(rank)).back() == "2");
    });
  }
}

TEST_CASE("two processes that are both rank 0 of a launcher say so") {
  const Launcher launcher;
  on_threads(2, [&](int /*which*/) { CHECK_ERROR(rendezvous(launcher.place(0, 2), 60s), "claim to be rank 0"); });
}
