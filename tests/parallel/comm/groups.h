// Runs one test body on every kind of group. By itself a test program spawns threads on the test devices, which may be
// simulated GPUs; started by shoal-run it is one rank, and the body runs on the group of processes.
#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <functional>

#include "tests/check.h"

using Body = std::function<void(shoal::parallel::ProcessGroup&)>;

inline bool launched() { return std::getenv("RANK") != nullptr; }

// How many programs a property test draws. SHOAL_TEST_PROGRAMS=5000 makes a long search of it.
inline unsigned programs(unsigned usual, unsigned on_simulated_gpus) {
  if (const char* wanted = std::getenv("SHOAL_TEST_PROGRAMS")) return std::stoul(wanted);
  return shoal::test::simulated() ? on_simulated_gpus : usual;
}

// Does nothing under a launcher. For tests that need a certain size, or that break their group.
inline void on_threads(int size, const Body& body, std::chrono::milliseconds timeout = std::chrono::seconds(100)) {
  if (!launched()) shoal::parallel::spawn(shoal::test::devices(size), body, {.timeout = timeout});
}

inline void on_every_group(const Body& body) {
  for (const int size : {1, 2, 3, 4, 7}) on_threads(size, body);
  if (!launched()) return;
  static shoal::parallel::ProcessGroup group = [] {
    const int rank = std::atoi(std::getenv("RANK"));
    return shoal::parallel::init_process_group({shoal::test::devices(rank + 1).back(), std::chrono::seconds(100)});
  }();
  body(group);
}
