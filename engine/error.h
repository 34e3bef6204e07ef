// The exceptions that shoal throws.
#pragma once

#include <stdexcept>

namespace shoal {

// Every failure. Its text names the operation, the values at fault and the way out.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A device is full. Nothing is left half done: the program can go on with a smaller batch.
struct OutOfMemory : Error {
  using Error::Error;
};

}  // namespace shoal
