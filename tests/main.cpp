// Runs a suite strictly, with the first test device current.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include "engine/warning.h"
#include "tests/devices.h"

int main(int argc, char** argv) {
  shoal::set_strict(true);
  const shoal::DeviceGuard guard(shoal::test::device());
  return doctest::Context(argc, argv).run();
}
