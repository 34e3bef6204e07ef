// Mixed precision: the costly ops in bfloat16, and all that must be precise in float32.
#pragma once

namespace shoal {

// While it lives, products, convolutions and attention run in bfloat16, and parameters, statistics and losses stay
// float32. Per thread, and carried into replicas, stages, ranks and a checkpoint's second run. Autocast(false) turns it
// off for a part.
class Autocast {
 public:
  [[nodiscard]] explicit Autocast(bool on = true);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  bool previous_;
};

}  // namespace shoal
