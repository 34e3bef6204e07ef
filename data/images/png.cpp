// PNG, by libpng.
#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>

#include "data/images/codecs.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

// Owns libpng's state for one file, and turns its errors into Errors.
class PngReader {
 public:
  explicit PngReader(std::string_view bytes) : unread_(bytes) {
    if (info == nullptr) {
      png_destroy_read_struct(&png, nullptr, nullptr);
      fail("libpng cannot start");
    }
    png_set_read_fn(png, this, read);
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  // libpng leaves `calls` by longjmp, so nothing in it may have a destructor.
  template <class Calls>
  void run(const Calls& calls) {
    if (setjmp(png_jmpbuf(png)) != 0) fail("the PNG data is {}. Fetch the file again, or remove it.", fault_.data());
    calls();
  }

 private:
  static void read(png_structp png, png_bytep to, std::size_t count) {
    auto& self = *static_cast<PngReader*>(png_get_io_ptr(png));
    if (count > self.unread_.size()) {
      self.fault_ = {"cut short"};
      png_longjmp(png, 1);
    }
    self.unread_.remove_prefix(self.unread_.copy(reinterpret_cast<char*>(to), count));
  }
  static void on_error(png_structp png, png_const_charp message) {
    auto& fault = static_cast<PngReader*>(png_get_error_ptr(png))->fault_;
    static_cast<void>(std::snprintf(fault.data(), fault.size(), "damaged (%s)", message));
    png_longjmp(png, 1);
  }

  std::string_view unread_;
  std::array<char, 256> fault_{};

 public:
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(png);
};

}  // namespace

Decoded decode_png(std::string_view bytes, std::int64_t max_pixels) {
  PngReader reader(bytes);
  png_structp png = reader.png;
  png_infop info = reader.info;
  reader.run([&] {
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // max_pixels is the limit
    png_set_crc_action(png, PNG_CRC_ERROR_QUIT, PNG_CRC_ERROR_QUIT);
    // Text and colour profiles are not unpacked, and EXIF data is kept as it is.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_ALWAYS, reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(png, info);
  });
  const int type = png_get_color_type(png, info);
  const bool alpha = (type & PNG_COLOR_MASK_ALPHA) != 0 || png_get_valid(png, info, PNG_INFO_tRNS) != 0;
  const int channels = ((type & PNG_COLOR_MASK_COLOR) != 0 ? 3 : 1) + (alpha ? 1 : 0);
  const std::int64_t height = png_get_image_height(png, info), width = png_get_image_width(png, info);
  Decoded decoded{allocate_pixels(height, width, channels, max_pixels), {}};
  auto* const pixels = data<png_byte>(decoded.pixels);
  reader.run([&] {
    png_set_expand(png);  // a palette to RGB, 1, 2 or 4 bits to 8, and a transparent colour to alpha
    png_set_strip_16(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    if (png_get_channels(png, info) != channels) png_error(png, "its chunks disagree on the channels");
    for (int pass = 0; pass < passes; ++pass) {
      for (std::int64_t y = 0; y < height; ++y) png_read_row(png, pixels + (y * width * channels), nullptr);
    }
    png_read_end(png, info);
  });
  png_unknown_chunkp exif = nullptr;
  if (png_get_unknown_chunks(png, info, &exif) > 0) decoded.exif.assign(exif->data, exif->data + exif->size);
  return decoded;
}

std::string encode_png(const Tensor& pixels) {
  constexpr std::array<png_uint_32, 4> formats{PNG_FORMAT_GRAY, PNG_FORMAT_GA, PNG_FORMAT_RGB, PNG_FORMAT_RGBA};
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.height = static_cast<png_uint_32>(pixels.size(0));
  image.width = static_cast<png_uint_32>(pixels.size(1));
  image.format = formats.at(pixels.size(2) - 1);
  std::size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  const int written = png_image_write_to_memory(&image, bytes.data(), &size, 0, data(pixels), 0, nullptr);
  require(written != 0, "libpng cannot write it: {}", static_cast<const char*>(image.message));
  bytes.resize(size);
  return bytes;
}

}  // namespace shoal::detail
