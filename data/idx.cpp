// The IDX format of MNIST: two zero bytes, a type, a rank, then big-endian sizes and values.
#define ZLIB_CONST
#include <zlib.h>

#include <map>
#include <memory>

#include "data/parse.h"
#include "data/stored_array.h"

namespace shoal::detail {
namespace {

constexpr std::size_t longest_header = 4 + (4 * 255);

// The first `limit` bytes of gzipped data. Memory follows what is really there, not what a header claims.
std::string gunzip(std::string_view packed, std::size_t limit) {
  constexpr int gzip_window = 16 + MAX_WBITS;
  constexpr std::size_t step = 1 << 20;
  z_stream stream{};
  require(inflateInit2(&stream, gzip_window) == Z_OK, "zlib cannot start");
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> end(&stream, inflateEnd);
  std::string bytes;
  while (bytes.size() < limit) {
    const std::size_t used = bytes.size();
    const std::size_t offered = std::min(step, packed.size());
    bytes.resize(std::min(limit, used + std::min(step, (4 * offered) + 1024)));
    stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
    stream.avail_in = static_cast<uInt>(offered);
    stream.next_out = reinterpret_cast<Bytef*>(&bytes[used]);
    stream.avail_out = static_cast<uInt>(bytes.size() - used);
    const int status = inflate(&stream, Z_NO_FLUSH);
    require(status == Z_OK || status == Z_STREAM_END, "the gzip data is {}. Fetch the file again.",
            status == Z_BUF_ERROR ? "cut short" : "damaged");
    packed.remove_prefix(offered - stream.avail_in);
    bytes.resize(bytes.size() - stream.avail_out);
    if (status == Z_STREAM_END && packed.empty()) break;
    if (status == Z_STREAM_END) inflateReset(&stream);  // a gzip file may have several members
  }
  return bytes;
}

std::size_t header_size(std::size_t rank) { return 4 + (4 * rank); }

StoredArray parse_header(std::string_view bytes) {
  const std::map<char, StoredType> types{
      {0x08, {StoredType::unsigned_integer, 1}}, {0x09, {StoredType::signed_integer, 1}},
      {0x0B, {StoredType::signed_integer, 2}},   {0x0C, {StoredType::signed_integer, 4}},
      {0x0D, {StoredType::floating, 4}},         {0x0E, {StoredType::floating, 8}}};
  require(!bytes.empty(), "the file is empty");
  require(bytes.size() >= 4 && bytes[0] == 0 && bytes[1] == 0 && types.contains(bytes[2]),
          "this is not an IDX file, such as MNIST's train-images-idx3-ubyte: it starts with {}",
          excerpt(bytes.substr(0, 16)));
  const std::size_t rank = read_number<std::uint8_t>(&bytes[3]);
  require(bytes.size() >= header_size(rank), "the file is cut short inside its header");
  StoredArray array{types.at(bytes[2]), {}, std::endian::big};
  for (std::size_t dim = 0; dim < rank; ++dim) {
    array.sizes.push_back(read_number<std::uint32_t>(&bytes[header_size(dim)], std::endian::big));
  }
  return array;
}

}  // namespace

Tensor parse_idx(std::string_view bytes) {
  const bool gzipped = bytes.starts_with("\x1F\x8B");
  const StoredArray array = gzipped ? parse_header(gunzip(bytes, longest_header)) : parse_header(bytes);
  const std::size_t start = header_size(array.sizes.size());
  if (!gzipped) return array.decode(bytes.substr(start));
  // Asking for one byte more reaches the checksum, and shows a file that is too long.
  const std::string unpacked = gunzip(bytes, start + array.bytes() + 1);
  return array.decode(std::string_view(unpacked).substr(start));
}

}  // namespace shoal::detail

namespace shoal::data {

Tensor read_idx(const std::filesystem::path& path) {
  return detail::naming_file("read_idx", path, [&] { return detail::parse_idx(detail::read_file(path)); });
}

}  // namespace shoal::data
