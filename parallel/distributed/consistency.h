// Checks that the ranks are one job: the same weights, the same steps, and different rows.
//
// Each backward pass begins with a message between the ranks. A small fingerprint rides on it, and only when that
// gives a reason are whole tensors compared.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "parallel/distributed/digest.h"

namespace shoal::detail {

class Registry;

class Consistency {
 public:
  explicit Consistency(Registry& registry) : registry_(registry) {}

  void stepping(std::size_t parameter, double lr);
  // Tells a call's input from another rank's. It is 0 after the first steps, and for an input that is no data.
  std::uint64_t hash_input(std::span<const Tensor> inputs) const;

  // Those of the wrappers, in one pass.
  struct Calls {
    std::uint64_t input_hash = 0;
    std::int64_t rows = 0;  // of the first
    bool training = false;  // whether any module was
  };
  // Once for each pass, and then compare() with those of all ranks. That is a collective.
  std::string fingerprint(const Calls& calls);
  void compare(std::span<const std::string_view> fingerprints);
  // A collective. An Error names the first parameter that differs, and a warning the first buffer: in any bit if
  // `exactly`, and else by more than the rounding of unlike processors can explain.
  void compare_all(const char* operation, bool exactly);

 private:
  struct Fingerprint;
  void note_writes(Fingerprint& own);
  void note_data(Fingerprint& own, const Calls& calls) const;
  void take_sample();
  void compare_data(std::span<const Fingerprint> all) const;
  void compare_earlier_gradients();

  Registry& registry_;
  std::uint64_t passes_ = 0;
  double highest_lr_ = 0, lowest_lr_ = 0;  // since the last pass
  int steps_ = 0;
  std::uint64_t samples_ = 0;
  std::function<std::optional<std::vector<double>>()> sample_;  // gives nothing while it is on its way from a GPU
  bool buffers_differ_ = false;                                 // and the user has been told
};

}  // namespace shoal::detail
