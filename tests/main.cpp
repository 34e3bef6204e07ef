// Runs a suite with the first test device current.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include "tests/devices.h"

int main(int argc, char** argv) {
  const shoal::DeviceGuard guard(shoal::test::device());
  return doctest::Context(argc, argv).run();
}
