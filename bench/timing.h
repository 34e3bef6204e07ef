// How every benchmark times a step. It needs only the standard library, so that the libtorch peer can share it.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <functional>
#include <string>

namespace bench {

struct Timer {
  double seconds = 1;
  std::function<void()> wait = [] {};  // for the device to finish
  std::function<std::int64_t(std::int64_t)> agree = [](std::int64_t count) { return count; };  // among ranks

  double seconds_per_step(const std::function<void()>& step, std::int64_t count) const {
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t i = 0; i < count; ++i) step();
    wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(count);
  }

  // The median of seven rounds that together take about `seconds`, after a warm-up.
  double microseconds(const std::function<void()>& step) const {
    seconds_per_step(step, 2);
    const std::int64_t count =
        agree(std::max<std::int64_t>(1, static_cast<std::int64_t>(seconds / 7 / seconds_per_step(step, 2))));
    std::array<double, 7> rounds{};
    for (double& round : rounds) round = seconds_per_step(step, count);
    std::sort(rounds.begin(), rounds.end());
    return rounds[3] * 1e6;
  }
};

inline long resident_kib() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmRSS:";) continue;
  long kib = 0;
  status >> kib;
  return kib;
}

}  // namespace bench
