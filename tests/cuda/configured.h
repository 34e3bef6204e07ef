// Gives the stand-in other settings for a scope.
#pragma once

#include "tests/cuda/stand_in/stand_in.h"

namespace shoal::test {

struct Configured {
  explicit Configured(const stand_in::Settings& settings) { stand_in::configure(settings); }
  Configured(const Configured&) = delete;
  ~Configured() { stand_in::configure({}); }
};

}  // namespace shoal::test
