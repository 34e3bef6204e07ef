// A program's Recording, for tests that look past the summary's text.
#pragma once

#include "parallel/trace/collector.h"
#include "parallel/trace/profile.h"
#include "tests/check.h"

namespace shoal::test {

inline detail::Recording recorded(const std::function<void()>& program, std::size_t room = 1'000'000,
                                  std::size_t steps = 0) {
  const auto collector = std::make_shared<detail::Collector>(room, steps);
  detail::add_listener(collector);
  const std::shared_ptr<void> guard(nullptr, [&](void*) { detail::remove_listener(collector.get()); });
  program();
  collector->stop();
  return collector->recording();
}

// 8 * 16 + 16 + 16 * 4 + 4 = 212 parameters.
inline nn::Sequential small_model() { return nn::Sequential(nn::Linear(8, 16), nn::ReLU(), nn::Linear(16, 4)); }
inline constexpr std::size_t small_model_bytes = 212 * sizeof(float);

}  // namespace shoal::test
