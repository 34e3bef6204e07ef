// Reading and writing PNG and JPEG files.
#include <future>

#include "tests/images/recorded.h"
#include "tests/scratch.h"

using namespace shoal;
using namespace shoal::data;
using namespace shoal::test;
using namespace std::string_literals;
namespace fs = std::filesystem;

namespace {

// Versions of the JPEG decoder may round in other ways.
double tolerance_for(const std::string& name) { return name.ends_with(".jpg") ? 1 : 0; }

}  // namespace

TEST_CASE("every kind of PNG and JPEG is read as Pillow reads it") {
  using enum ImageChannels;
  for (const auto& [prefix, channels] : {std::pair{"rgb/", rgb}, {"gray/", gray}, {"stored/", stored}}) {
    const StateDict expected = from_pillow(prefix);
    REQUIRE(expected.size() == 26);
    for (const auto& file : expected) {
      const std::string name = prefix + file.first;
      CAPTURE(name);
      CHECK(levels_apart(read_image(image_file(file.first), {.channels = channels}), file.second) <=
            tolerance_for(name));
    }
  }
}

TEST_CASE("the bytes tell the format, and the image comes as RGB on the current device") {
  const Scratch folder;
  fs::copy(image_file("grey_alpha.png"), folder / "photo.jpg");
  const DeviceGuard guard(devices(2)[1]);
  const Tensor image = read_image(folder / "photo.jpg");
  CHECK(image.device() == devices(2)[1]);
  CHECK(levels_apart(image, from_pillow("rgb/").at("grey_alpha.png")) == 0);
}

TEST_CASE("threads read images at once, and each gets its own errors") {
  const StateDict expected = from_pillow("rgb/");
  const auto read_all = [&](int limit) {
    const DeviceGuard guard(device());
    int right = 0;
    for (const auto& file : expected) {
      const fs::path path = image_file(file.first);
      right +=
          levels_apart(read_image(path), file.second) <= 1 &&
          lacking(error_of([&] { read_image(path, {.max_pixels = limit}); }), {"is " + std::to_string(limit)}).empty();
    }
    return right;
  };
  std::vector<std::future<int>> threads;
  for (int i = 1; i <= 4; ++i) threads.push_back(std::async(std::launch::async, read_all, i));
  for (auto& thread : threads) CHECK(thread.get() == std::ssize(expected));
}

TEST_CASE("an image that is cut short at any byte is an Error that names it") {
  const Scratch folder;
  for (const char* name : {"turned7.png", "turned6.jpg", "progressive.jpg"}) {
    const std::string bytes = bytes_of(image_file(name));
    for (std::size_t size = 4; size < bytes.size(); ++size) {
      const fs::path path = folder.holding(bytes.substr(0, size));
      CHECK_ERROR(read_image(path), "read_image", path, "cut short");
    }
  }
}

TEST_CASE("a damaged image is an Error") {
  const Scratch folder;
  const std::string png = bytes_of(image_file("palette4_transparent.png"));
  for (const char* chunk : {"PLTE", "tRNS", "IDAT"}) {
    std::string bytes = png;
    bytes[bytes.find(chunk) + 10] ^= 1;
    CHECK_ERROR(read_image(folder.holding(bytes)), "PNG", "damaged", chunk);
  }
  const std::string jpeg = bytes_of(image_file("rgb.jpg"));
  const std::string with_a_hole = std::string(jpeg).erase(jpeg.size() - 42, 40);
  CHECK_ERROR(read_image(folder.holding(with_a_hole)), "JPEG", "damaged");
  CHECK_ERROR(read_image(folder.holding(std::string(with_a_hole).insert(20, "stray"))), "JPEG", "damaged");
  CHECK_ERROR(read_image(folder.holding(std::string(jpeg).insert(jpeg.size() - 2, "more data than the pixels need"))),
              "JPEG", "damaged");
  CHECK_ERROR(read_image(folder.holding("\xFF\xD8\xFF\xD9")), "JPEG", "no size");
}

TEST_CASE("the harmless faults in JPEG files from cameras are passed over") {
  const Scratch folder;
  const std::string jpeg = bytes_of(image_file("rgb.jpg"));
  const auto changed = [&](std::size_t at, std::size_t count, const std::string& text) {
    return std::string(jpeg).replace(at, count, text);
  };
  for (const std::string& bytes : {
           changed(20, 0, "stray"),                                       // between two segments
           changed(jpeg.size() - 2, 0, std::string(40, '\0')),            // before the end
           changed(11, 1, "\2"),                                          // an unknown JFIF version
           changed(jpeg.find("\xFF\xDA") + 11, 3, "\0\0\0"s),             // blank fields in the start of the scan
           changed(2, 0, "\xFF\xE1\0\20Exif\0\0MM\0*\xFF\xFF\xFF\xFF"s),  // EXIF data that points outside itself
           jpeg + bytes_of(image_file("turned6.jpg")).substr(0, 200),     // something behind the end
       }) {
    CHECK(levels_apart(read_image(folder.holding(bytes)), from_pillow("rgb/").at("rgb.jpg")) <= 1);
  }
}

TEST_CASE("a file of another kind is an Error that says what it is") {
  const Scratch folder;
  CHECK_ERROR(read_image(folder / "none.png"), "none.png", "No such file");
  CHECK_ERROR(read_image(folder.holding("")), "empty");
  CHECK_ERROR(read_image(folder.holding("<html>Not found")), "not a PNG or JPEG", "<html>");
  CHECK_ERROR(read_image(folder.holding("\0\0\0\30ftypheic"s)), "HEIC", "Convert");
  CHECK_ERROR(read_image(folder.holding("RIFF....WEBPVP8")), "WebP");
  CHECK_ERROR(read_image(folder.holding("GIF89a")), "GIF");
  std::string deep = bytes_of(image_file("grey.jpg"));
  deep[deep.find("\xFF\xC0") + 4] = 12;
  CHECK_ERROR(read_image(folder.holding(deep)), "12 bits");
  deep[deep.find("\xFF\xC0") + 1] = '\xC3';
  CHECK_ERROR(read_image(folder.holding(deep)), "lossless");
}

TEST_CASE("an image past the limit is refused before memory is taken for it") {
  for (const char* name : {"rgb.png", "rgb.jpg"}) {
    CHECK(read_image(image_file(name), {.max_pixels = 99}).numel() == 3 * 99);
    CHECK_ERROR(read_image(image_file(name), {.max_pixels = 98}), name, "9 high and 11 wide", "98", ".max_pixels");
  }
  const Scratch folder;
  std::string huge = bytes_of(image_file("rgb.jpg"));
  huge.replace(huge.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60");
  reset_peak_memory("cpu");
  CHECK_ERROR(read_image(folder.holding(huge)), "60000 high", "120000000");
  CHECK(memory_stats("cpu").peak == memory_stats("cpu").allocated);
}

TEST_CASE("a written PNG reads back exactly, and a JPEG nearly") {
  const Scratch folder;
  manual_seed(0);
  for (std::int64_t channels = 1; channels <= 4; ++channels) {
    const Tensor image = randint(0, 256, {channels, 7, 5}, {.dtype = DType::uint8}).transpose(1, 2);
    write_image(image, folder / "a.png");
    CHECK(bytes_of(folder / "a.png").starts_with("\x89PNG"));
    CHECK(levels_apart(read_image(folder / "a.png", {.channels = ImageChannels::stored}), image) == 0);
  }
  for (const std::int64_t channels : {1, 3}) {
    const Tensor ramp = arange(channels * 80).reshape({channels, 8, 10}).to(DType::uint8);
    write_image(ramp, folder / "a.JPG");
    CHECK(bytes_of(folder / "a.JPG").starts_with("\xFF\xD8"));
    CHECK(levels_apart(read_image(folder / "a.JPG", {.channels = ImageChannels::stored}), ramp) <= 3);
  }
}

TEST_CASE("an image that cannot be written is an Error, and leaves the old file") {
  const Scratch folder;
  const fs::path path = folder / "a.jpg";
  fs::rename(folder.holding("old"), path);
  const auto blank = [](const Shape& shape) { return zeros(shape, {.dtype = DType::uint8}); };
  CHECK_ERROR(write_image(zeros({3, 2, 2}), path), "write_image", "a.jpg", "float32", "255");
  CHECK_ERROR(write_image(blank({4, 2, 2}), path), "alpha", ".png");
  CHECK_ERROR(write_image(blank({8, 8, 3}), path), "[8, 8, 3]", "permute({2, 0, 1})");
  CHECK_ERROR(write_image(blank({2, 3, 2, 2}), path), "make_grid");
  CHECK_ERROR(write_image(blank({3, 0, 2}), path), "empty");
  CHECK_ERROR(write_image(blank({1, 1, 70000}), path), "65500");
  CHECK_ERROR(write_image(blank({3, 2, 2}), folder / "a.gif"), "a.gif", ".png, .jpg or .jpeg");
  CHECK(bytes_of(path) == "old");
}

TEST_CASE("an ImageFolder gives a sample as its image and a scalar label") {
  const Scratch folder;
  for (const char* name : {"a", "b"}) fs::create_directory(folder / name);
  fs::copy(image_file("rgb.png"), folder / "b/1.png");
  fs::create_symlink("gone.jpg", folder / "a/1.jpg");
  const ImageFolder images(folder / "", {.image = {.channels = ImageChannels::gray}});
  const auto [image, label] = images(1);
  CHECK(levels_apart(image, from_pillow("gray/").at("rgb.png")) == 0);
  CHECK((label.dim() == 0 && label.dtype() == DType::int64 && label.device() == device() && label.item() == 1));
  CHECK_ERROR(images(0), "a/1.jpg", "No such file");
}
