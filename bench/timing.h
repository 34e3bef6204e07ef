// How every benchmark times a step. It needs only the standard library, so that the libtorch peer can share it.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <string>

namespace bench {

struct Timer {
  double seconds = 1;
  std::function<void()> wait = [] {};  // for the device to finish
  std::function<std::int64_t(std::int64_t)> agree = [](std::int64_t count) { return count; };  // among ranks
  bool leads = true;  // the rank whose count the others take

  double seconds_per_step(const std::function<void()>& step, std::int64_t count) const {
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t i = 0; i < count; ++i) step();
    wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(count);
  }

  static std::int64_t steps_in(double time, double per_step) {
    return std::max<std::int64_t>(1, static_cast<std::int64_t>(time / per_step));
  }

  // For each line read from the pipe, runs for about `seconds` and prints "turn" and the microseconds of a step. So
  // scripts/bench can let programs take many short turns, and each starts up only once.
  double take_turns(const char* pipe, const std::function<void()>& step) const {
    double per_step = seconds_per_step(step, 1);
    std::ifstream turns;
    if (leads) turns.open(pipe);
    for (std::string line;;) {
      const std::int64_t count = agree(leads && std::getline(turns, line) ? steps_in(seconds, per_step) : 0);
      if (count == 0) return per_step * 1e6;
      if (count > 1) seconds_per_step(step, count / 8 + 1);  // the last turn was another program's
      per_step = seconds_per_step(step, count);
      if (leads) std::printf("turn %.3f\n", per_step * 1e6);
      std::fflush(stdout);
    }
  }

  // The median of seven rounds that together take about `seconds`, after a warm-up.
  double microseconds(const std::function<void()>& step) const {
    if (const char* pipe = std::getenv("BENCH_TURNS")) return take_turns(pipe, step);
    seconds_per_step(step, 2);
    const std::int64_t count = agree(steps_in(seconds / 7, seconds_per_step(step, 2)));
    std::array<double, 7> rounds{};
    for (double& round : rounds) round = seconds_per_step(step, count);
    std::sort(rounds.begin(), rounds.end());
    return rounds[3] * 1e6;
  }
};

// Now, or with "VmHWM:" at its peak.
inline long resident_kib(const std::string& field = "VmRSS:") {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != field;) continue;
  long kib = 0;
  status >> kib;
  return kib;
}

}  // namespace bench
