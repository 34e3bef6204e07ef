// JPEG, by the functions that TurboJPEG 2 and 3 share. A file is a row of segments: the byte FF, a byte called the
// marker, a length and a body. The compressed pixels follow each start-of-scan segment.
#include <turbojpeg.h>

#include <cstdio>
#include <memory>

#include "data/images/codecs.h"
#include "data/stored_array.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

using namespace std::string_view_literals;
using Handle = std::unique_ptr<void, decltype(&tjDestroy)>;

enum Marker { baseline = 0xC0, extended = 0xC1, end_of_image = 0xD9, start_of_scan = 0xDA, app0 = 0xE0, app1 = 0xE1 };

// The low bits of such a marker tell how the pixels are compressed.
bool starts_frame(int marker) { return marker >> 4 == 0xC && marker != 0xC4 && marker != 0xC8 && marker != 0xCC; }

void require_whole(bool whole) { require(whole, "the JPEG data is cut short. Fetch the file again, or remove it."); }

int number16(std::string_view bytes, std::size_t at) {
  return read_number<std::uint16_t>(&bytes[at], std::endian::big);
}

// Where the next segment starts. Among compressed pixels, FF may be followed by 00 or by a restart marker, D0 to D7.
std::size_t next_segment(std::string_view bytes) {
  for (std::size_t at = bytes.find('\xFF');; at = bytes.find('\xFF', at + 1)) {
    require_whole(at < bytes.size() && at + 1 < bytes.size());
    const auto marker = static_cast<std::uint8_t>(bytes[at + 1]);
    if (marker > 0x01 && marker != 0xFF && (marker < 0xD0 || marker > 0xD7)) return at;
  }
}

struct Jpeg {
  int height = 0, width = 0, components = 0, bits = 0;
  std::string_view exif;
  // The file without the harmless faults that cameras and editors leave. The decoder warns of these as it does of
  // damage, and reports only its first warning.
  std::string tidied = "\xFF\xD8";
};

// TurboJPEG's own reader of headers gives no EXIF data, and refuses some subsamplings that its decoder takes.
Jpeg read_segments(std::string_view bytes) {
  Jpeg jpeg;
  jpeg.tidied.reserve(bytes.size());
  bytes.remove_prefix(2);
  for (int marker = 0, frame = 0;;) {
    const std::size_t skipped = next_segment(bytes);
    if (marker == start_of_scan) jpeg.tidied += bytes.substr(0, skipped);  // elsewhere they are stray bytes
    bytes.remove_prefix(skipped);
    marker = static_cast<std::uint8_t>(bytes[1]);
    if (marker == end_of_image) break;  // a phone may put a second picture or a video behind it
    require_whole(bytes.size() >= 4 && std::ssize(bytes) >= 2 + number16(bytes, 2));
    const std::string_view segment = bytes.substr(0, 2 + std::max(2, number16(bytes, 2))), body = segment.substr(4);
    bytes.remove_prefix(segment.size());
    jpeg.tidied += segment;
    if (starts_frame(marker) && frame == 0 && body.size() >= 6) {
      frame = marker;
      require((frame & 7) < 3, "this JPEG is lossless or hierarchical, and those are not read. Convert it to PNG.");
      jpeg.bits = static_cast<std::uint8_t>(body[0]);
      jpeg.height = number16(body, 1);
      jpeg.width = number16(body, 3);
      jpeg.components = static_cast<std::uint8_t>(body[5]);
    } else if (marker == app1 && body.starts_with("Exif\0"sv) && jpeg.exif.empty()) {
      jpeg.exif = body;
    } else if (marker == app0 && body.starts_with("JFIF\0"sv) && body.size() > 5) {
      jpeg.tidied[jpeg.tidied.size() - body.size() + 5] = 1;  // the version
    } else if (marker == start_of_scan && (frame == baseline || frame == extended) && body.size() > 3) {
      jpeg.tidied.replace(jpeg.tidied.size() - 3, 3, "\0\x3F\0"sv);  // fields that only a progressive file needs
    }
  }
  jpeg.tidied += "\xFF\xD9";
  return jpeg;
}

// Whether the decoder's complaint is of filler before the end of the file. Other bytes left over there mean that it
// lost its place in the data.
bool is_padding(const char* complaint, std::string_view bytes) {
  std::size_t count = 0;
  unsigned marker = 0;
  if (std::sscanf(complaint, "Corrupt JPEG data: %zu extraneous bytes before marker %x", &count, &marker) != 2 ||
      marker != end_of_image)
    return false;
  bytes = bytes.substr(0, bytes.find_last_not_of('\xFF', bytes.size() - 2) + 1);
  return count <= bytes.size() && bytes.find_first_not_of(bytes.back(), bytes.size() - count) == std::string_view::npos;
}

// In place. The files store inks as Adobe's programs do, with 255 for none.
Tensor cmyk_to_rgb(const Tensor& pixels) {
  auto* pixel = data<std::uint8_t>(pixels);
  for (const auto* const end = pixel + pixels.numel(); pixel != end; pixel += 4) {
    for (int c = 0; c < 3; ++c) pixel[c] = static_cast<std::uint8_t>((pixel[c] * pixel[3] + 127) / 255);
  }
  return pixels.narrow(2, 0, 3);
}

}  // namespace

Decoded decode_jpeg(std::string_view bytes, std::int64_t max_pixels) {
  const Jpeg jpeg = read_segments(bytes);
  require(jpeg.height > 0 && jpeg.width > 0,
          "the JPEG data is damaged (it gives no size). Fetch the file again, or remove it.");
  require(jpeg.bits == 8 && (jpeg.components == 1 || jpeg.components == 3 || jpeg.components == 4),
          "this JPEG has {} channels of {} bits, and only grey, colour and CMYK of 8 bits are read. Convert it to PNG.",
          jpeg.components, jpeg.bits);
  const Tensor pixels = allocate_pixels(jpeg.height, jpeg.width, jpeg.components, max_pixels);
  const Handle decoder(tjInitDecompress(), tjDestroy);
  require(decoder != nullptr, "TurboJPEG cannot start");
  const int format = jpeg.components == 1 ? TJPF_GRAY : jpeg.components == 3 ? TJPF_RGB : TJPF_CMYK;
  if (tjDecompress2(decoder.get(), reinterpret_cast<const std::uint8_t*>(jpeg.tidied.data()), jpeg.tidied.size(),
                    data<std::uint8_t>(pixels), jpeg.width, 0, jpeg.height, format,
                    TJFLAG_ACCURATEDCT | TJFLAG_LIMITSCANS) != 0) {
    const char* const complaint = tjGetErrorStr2(decoder.get());
    require(is_padding(complaint, jpeg.tidied), "the JPEG data is damaged ({}). Fetch the file again, or remove it.",
            complaint);
  }
  return {format == TJPF_CMYK ? cmyk_to_rgb(pixels) : pixels, std::string(jpeg.exif)};
}

std::string encode_jpeg(const Tensor& pixels) {
  constexpr int quality = 95, longest_side = 65500;
  const bool grey = pixels.size(2) == 1;
  require(grey || pixels.size(2) == 3, "the image has {} channels, but a JPEG holds no alpha. Write a .png.",
          pixels.size(2));
  require(std::max(pixels.size(0), pixels.size(1)) <= longest_side,
          "the image is {} by {}, but a JPEG has at most {} pixels on a side. Write a .png.", pixels.size(0),
          pixels.size(1), longest_side);
  const Handle encoder(tjInitCompress(), tjDestroy);
  require(encoder != nullptr, "TurboJPEG cannot start");
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  const int status = tjCompress2(encoder.get(), data<std::uint8_t>(pixels), static_cast<int>(pixels.size(1)), 0,
                                 static_cast<int>(pixels.size(0)), grey ? TJPF_GRAY : TJPF_RGB, &bytes, &size,
                                 grey ? TJSAMP_GRAY : TJSAMP_444, quality, TJFLAG_ACCURATEDCT);
  const std::unique_ptr<unsigned char, decltype(&tjFree)> owner(bytes, tjFree);
  if (status != 0) fail("TurboJPEG cannot write it: {}", tjGetErrorStr2(encoder.get()));
  return {bytes, bytes + size};
}

}  // namespace shoal::detail
