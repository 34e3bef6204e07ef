// What the lessons share. Each runs in one of three ways:
//
//   5_ring            the lesson's program
//   5_ring ring.html  the same, and saves its trace
//   5_ring --answer   the answer to its exercise, and the checks on that
#pragma once

#include <fmt/core.h>
#include <shoal.h>

#include <string>

namespace lesson {

inline std::string trace_file;

inline void check(bool holds, const std::string& claim) {
  if (!holds) throw shoal::Error(fmt::format("not so: {}", claim));
  fmt::print("checked: {}\n", claim);
}

inline void finish(shoal::parallel::Trace& trace) {
  trace.stop();
  if (!trace_file.empty()) trace.save(trace_file);
}

// `layers` times Linear(width, width) and Tanh.
inline shoal::nn::Sequential network(int layers, int width) {
  shoal::nn::Sequential model;
  for (int i = 0; i < layers; ++i) {
    model.push_back(shoal::nn::Linear(width, width));
    model.push_back(shoal::nn::Tanh());
  }
  return model;
}

// Whether each gradient agrees with the other model's, to a thousandth of its largest element.
inline bool same_gradients(const shoal::nn::Module& model, const shoal::nn::Module& expected) {
  const auto ours = model.parameters(), theirs = expected.parameters();
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const double scale = amax(abs(theirs[i].grad())).item();
    if (!ours[i].grad().defined() || !allclose(ours[i].grad(), theirs[i].grad(), 0, 1e-3 * scale)) return false;
  }
  return true;
}

inline int run(int argc, char** argv, void (*program)(), void (*answer)()) {
  const std::string argument = argc > 1 ? argv[1] : "";
  try {
    shoal::manual_seed(0);
    if (argument != "--answer") trace_file = argument;
    argument == "--answer" ? answer() : program();
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}

}  // namespace lesson
