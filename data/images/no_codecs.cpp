// Stands in for png.cpp and jpeg.cpp in a build without their libraries.
#include "data/images/codecs.h"
#include "engine/require.h"

namespace shoal::detail {
namespace {

[[noreturn]] void unavailable() {
  fail(
      "this shoal was built without libpng and TurboJPEG. Install both (on Debian libpng-dev and libturbojpeg0-dev), "
      "run `meson configure build -Dimages=enabled` and build again.");
}

}  // namespace

Decoded decode_png(std::string_view, std::int64_t) { unavailable(); }
Decoded decode_jpeg(std::string_view, std::int64_t) { unavailable(); }
std::string encode_png(const Tensor&) { unavailable(); }
std::string encode_jpeg(const Tensor&) { unavailable(); }

}  // namespace shoal::detail
