// libFuzzer's entry to the reader that $READER names. Any bytes must give an Error, or a result whose
// size is in line with theirs.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "data/images/codecs.h"
#include "data/parse.h"
#include "data/safetensors_parse.h"
#include "parallel/trace/files.h"
#include "parallel/trace/profile.h"

namespace {

void expect(bool condition) {
  if (!condition) std::abort();
}

// As shoal-trace does, from a file in memory.
std::int64_t intervals_read(std::string_view bytes) {
  static const int file = memfd_create("trace", 0);
  expect(ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  const auto whole = shoal::detail::merge({shoal::detail::read_trace("/proc/self/fd/" + std::to_string(file))});
  expect(!shoal::detail::summary_of(whole).empty());
  return std::ssize(whole.intervals);
}

// A few bytes can hold many pixels, so an image is held to its limit instead.
void read_image(std::string_view bytes) {
  const shoal::data::ImageOptions options{static_cast<shoal::data::ImageChannels>(bytes.size() % 3), 1 << 16};
  const shoal::Tensor image = shoal::detail::parse_image(bytes, options);
  expect(image.numel() > 0 && image.size(0) <= 4 && image.size(1) * image.size(2) <= options.max_pixels);
}

std::int64_t elements_read(std::string_view reader, std::string_view bytes) {
  using namespace shoal::detail;
  if (reader == "idx") return parse_idx(bytes).numel() / (bytes.starts_with('\x1F') ? 1032 : 1);  // deflate's limit
  if (reader == "image") {
    read_image(bytes);
    return 0;
  }
  if (reader == "trace") return intervals_read(bytes);
  if (reader == "npy") return parse_npy(bytes).numel() / (bytes.starts_with('\x93') ? 1 : 1032);
  if (reader == "safetensors") {
    std::int64_t count = 0;
    for (const auto& named : parse_safetensors(bytes)) count += named.second.numel();
    return count;
  }
  expect(reader == "csv");
  // The length picks the options, so that every input is also a file that can be read by hand.
  shoal::data::CsvOptions options;
  if (bytes.size() % 4 == 1) options.columns = {"b"};
  if (bytes.size() % 8 == 2) options = {.separator = ' ', .decimal = ',', .header = bytes.size() % 16 == 2};
  shoal::data::Categories categories;
  if (bytes.size() % 3 == 1) options.categories = &categories;
  if (bytes.size() % 5 < 2) options.dtype = shoal::DType::float64;
  options.keep_missing = bytes.size() % 7 < 3;
  const shoal::data::Table table = parse_csv(std::string(bytes), options);
  expect(table.values.size(0) > 0 && table.values.size(1) == std::ssize(table.columns));
  return table.values.numel();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const char* const reader = std::getenv("READER");
  expect(reader != nullptr);
  try {
    expect(elements_read(reader, {data, size}) <= static_cast<std::int64_t>(size));
  } catch (const shoal::Error& error) {
    expect(*error.what() != '\0');
  }
  return 0;
}
