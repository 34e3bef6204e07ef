// How a warning reaches the user.
#include <unistd.h>

#include <array>

#include "tests/check.h"

using namespace shoal;

namespace {

void make_empty_loader() { data::DataLoader(ones({3}), ones({3}), {.batch_size = 4, .drop_last = true}); }

std::string standard_error_of(const std::function<void()>& body) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const int original = dup(STDERR_FILENO);
  dup2(ends[1], STDERR_FILENO);
  body();
  dup2(original, STDERR_FILENO);
  close(original);
  close(ends[1]);
  std::string text(4096, '\0');
  text.resize(read(ends[0], text.data(), text.size()));
  close(ends[0]);
  return text;
}

}  // namespace

TEST_CASE("a warning is printed once, is an Error when strict, and is silent when allowed") {
  set_strict(false);
  const std::string first = standard_error_of(make_empty_loader), second = standard_error_of(make_empty_loader);
  set_strict(true);
  CHECK(test::lacking(first, {"shoal: warning: DataLoader:", "shoal::allow(\"no_batches\").\n"}) == "");
  CHECK(second == "");
  CHECK_ERROR(make_empty_loader(), "DataLoader:", "no_batches");
  const test::Allow meant("no_batches");
  CHECK(standard_error_of(make_empty_loader) == "");
  CHECK_ERROR(allow("no_batch"), "no_batch", "no_batches");
}
