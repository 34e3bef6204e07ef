// The devices that tests run on. SHOAL_TEST_DEVICES lists them ("cuda:0,cuda:1"); without it they are CPU devices.
#pragma once

#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

#include "engine/device.h"
#include "engine/gpu_modes.h"

namespace shoal::test {

// `count` devices. A list that is too short repeats.
inline std::vector<Device> devices(int count) {
  const char* chosen = std::getenv("SHOAL_TEST_DEVICES");
  if (!chosen) return cpu_devices(count);
  std::vector<Device> listed, result;
  std::istringstream names(chosen);
  for (std::string name; std::getline(names, name, ',');) listed.emplace_back(name);
  for (std::size_t i = 0; std::ssize(result) < count; ++i) result.push_back(listed.at(i % listed.size()));
  return result;
}

// The first. main() makes it current.
inline Device device() { return devices(1)[0]; }

// Whether devices(count) has no device twice, as a test of memory accounts needs.
inline bool distinct(int count) {
  const std::vector<Device> list = devices(count);
  for (std::size_t i = 0; i < list.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (list[i] == list[j]) return false;
    }
  }
  return true;
}

// Whether the GPUs are the stand-in's.
inline bool simulated() { return device().is_cuda() && std::getenv("SHOAL_SIMULATED_DEVICES") != nullptr; }

// For a test that expects the same bits from two runs of a convolution's gradient.
class Deterministic {
 public:
  [[nodiscard]] Deterministic() { set_deterministic(true); }
  Deterministic(const Deterministic&) = delete;
  Deterministic& operator=(const Deterministic&) = delete;
  ~Deterministic() { set_deterministic(before_); }

 private:
  bool before_ = get_deterministic();
};

}  // namespace shoal::test
