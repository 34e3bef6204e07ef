#include "engine/link.h"

#include <atomic>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "engine/require.h"

namespace shoal::detail {
namespace {

class Setting {
 public:
  Setting() {
    const char* text = std::getenv("SHOAL_SLOW_LINK");
    if (text != nullptr && *text != '\0') set(parse_link(text));
  }
  std::optional<LinkSpeed> get() {
    if (!on_) return {};
    const std::lock_guard lock(mutex_);
    return speed_;
  }
  void set(std::optional<LinkSpeed> speed) {
    const std::lock_guard lock(mutex_);
    speed_ = speed;
    on_ = speed.has_value();
  }

 private:
  std::atomic<bool> on_ = false;  // spares every ordinary copy the lock
  std::mutex mutex_;
  std::optional<LinkSpeed> speed_;
};

Setting& setting() {
  static Setting instance;
  return instance;
}

bool plausible(LinkSpeed speed) { return speed.latency >= 0 && speed.latency <= 60 && speed.bytes_per_second >= 1000; }

// Takes a number and its unit off the front of `text`.
bool take(std::string_view& text, double& number, std::string_view unit) {
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(static_cast<std::size_t>(parsed.ptr - text.data()));
  if (parsed.ec != std::errc() || !text.starts_with(unit)) return false;
  text.remove_prefix(unit.size());
  return true;
}

}  // namespace

LinkSpeed parse_link(std::string_view text) {
  if (text == "pcie") return {10e-6, 4e9};         // four lanes of PCIe 3
  if (text == "ethernet") return {100e-6, 125e6};  // 1 Gbit/s
  double microseconds = 0, megabytes = 0;
  std::string_view rest = text;
  const bool parsed = take(rest, microseconds, "us,") && take(rest, megabytes, "MB/s") && rest.empty();
  const LinkSpeed speed{microseconds * 1e-6, megabytes * 1e6};
  require(parsed && plausible(speed),
          "SHOAL_SLOW_LINK: \"{}\" is not a link. Write pcie, ethernet, or a latency and a bandwidth as in "
          "50us,125MB/s.",
          text);
  return speed;
}

std::optional<LinkSpeed> slow_link() { return setting().get(); }

void set_slow_link(std::optional<LinkSpeed> speed) {
  if (speed && !plausible(*speed)) {
    fail("SlowLink: the latency is {} s and the bandwidth {} bytes/s. They must be from 0 to 60 s, and at least 1000.",
         speed->latency, speed->bytes_per_second);
  }
  setting().set(speed);
}

void over_link(std::size_t bytes, FunctionRef<void()> move) {
  using Clock = std::chrono::steady_clock;
  const std::optional<LinkSpeed> link = slow_link();
  if (!link) return move();
  const std::chrono::duration<double> time(link->latency + static_cast<double>(bytes) / link->bytes_per_second);
  const auto arrival = Clock::now() + std::chrono::ceil<Clock::duration>(time);
  move();
  // Sleeping leaves the core to others, as a real link would. A sleep overshoots, so its last part is a spin.
  std::this_thread::sleep_until(arrival - std::chrono::microseconds(80));
  while (Clock::now() < arrival) std::this_thread::yield();
}

}  // namespace shoal::detail
