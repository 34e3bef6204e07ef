// A build without libpng and TurboJPEG.
#include "tests/images/recorded.h"

TEST_CASE("a build without the image libraries says how to get them") {
  CHECK_ERROR(shoal::data::read_image(shoal::test::image_file("rgb.png")), "rgb.png", "libpng-dev", "-Dimages=enabled");
}
