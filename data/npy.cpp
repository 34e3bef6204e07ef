// NumPy's .npy format: a magic string, a version, a Python dict that describes the array, then its values.
#include <charconv>
#include <numeric>

#include "data/parse.h"
#include "data/stored_array.h"

namespace shoal::detail {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

void skip(std::string_view& text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
}

// The header from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const std::size_t at = header.find(key);
  require(at != std::string_view::npos, "the header {} has no '{}'. The file is damaged.", excerpt(header), key);
  header.remove_prefix(at + key.size());
  skip(header, "'\": ");
  return header;
}

// From text such as <f4'.
StoredArray parse_type(std::string_view text) {
  text = text.substr(0, text.find_first_of("'\""));
  require(text.size() == 3 && std::string_view("<>|=").find(text[0]) != std::string_view::npos &&
              std::string_view("biuf").find(text[1]) != std::string_view::npos && text[2] >= '1' && text[2] <= '8',
          "the dtype {} is not a plain real number. Save array.astype('float32').",
          text.starts_with('[') ? "of a record array" : excerpt(text));
  return {{static_cast<StoredType::Kind>(text[1]), static_cast<std::size_t>(text[2] - '0')},
          {},
          text[0] == '>' ? std::endian::big : std::endian::little};
}

// From text such as (3, 4). Python 2 wrote (3L, 4L).
std::vector<std::int64_t> parse_shape(const std::string_view text) {
  std::vector<std::int64_t> sizes;
  std::string_view rest = text;
  for (skip(rest, "( "); !rest.starts_with(')'); skip(rest, "L, ")) {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), sizes.emplace_back());
    if (error != std::errc()) fail("the shape at {} is not a tuple of sizes. The file is damaged.", excerpt(text));
    rest.remove_prefix(static_cast<std::size_t>(end - rest.data()));
  }
  return sizes;
}

std::string header_for(const Tensor& tensor) {
  const StoredType type = stored_type(tensor.dtype());
  const std::string sizes = text(tensor.shape());  // in square brackets
  std::string dict = fmt::format("{{'descr': '{}{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 type.size == 1 ? '|' : '<', static_cast<char>(type.kind), type.size,
                                 sizes.substr(1, sizes.size() - 2), tensor.dim() == 1 ? "," : "");
  // With the 10 bytes before it and its newline, the header fills a multiple of 64 bytes.
  dict.append(63 - ((dict.size() + 10) % 64), ' ').push_back('\n');
  const std::string version_and_length{1, 0, static_cast<char>(dict.size() % 256),
                                       static_cast<char>(dict.size() / 256)};
  return std::string(magic) + version_and_length + dict;
}

}  // namespace

Tensor parse_npy(std::string_view bytes) {
  require(!bytes.empty(), "the file is empty");
  require(!bytes.starts_with("PK"), "this is a zip archive, such as an .npz. Unzip it, and read the .npy files in it.");
  require(bytes.starts_with(magic), "this is not an .npy file: it starts with {}", excerpt(bytes.substr(0, 16)));
  require(bytes.size() >= 12, "the file is cut short inside its header");
  const int version = read_number<std::uint8_t>(&bytes[6]);
  require(version >= 1 && version <= 3, "version {} of the format is unknown; 1 to 3 can be read", version);
  const std::size_t start = version == 1 ? 10 : 12;
  const std::size_t length =
      version == 1 ? read_number<std::uint16_t>(&bytes[8]) : read_number<std::uint32_t>(&bytes[8]);
  require(length <= bytes.size() - start, "the file is cut short inside its header");
  const std::string_view header = bytes.substr(start, length);
  const std::string_view values = bytes.substr(start + length);

  StoredArray array = parse_type(value_of(header, "descr"));
  array.sizes = parse_shape(value_of(header, "shape"));
  const std::string_view fortran_order = value_of(header, "fortran_order");
  if (fortran_order.starts_with("False")) return array.decode(values);
  require(fortran_order.starts_with("True"), "'fortran_order' is neither True nor False. The file is damaged.");
  // A column-major array is the row-major one of the reversed shape, transposed.
  std::ranges::reverse(array.sizes);
  std::vector<std::int64_t> dims(array.sizes.size());
  std::iota(dims.rbegin(), dims.rend(), 0);
  return array.decode(values).permute(dims).contiguous();
}

}  // namespace shoal::detail

namespace shoal::data {

Tensor read_npy(const std::filesystem::path& path) {
  return detail::naming_file("read_npy", path, [&] { return detail::parse_npy(detail::read_file(path)); });
}

void write_npy(const Tensor& tensor, const std::filesystem::path& path) {
  detail::naming_file("write_npy", path, [&] {
    detail::require(tensor.defined(), "the tensor is undefined");
    detail::AtomicFile file(path);
    file.write(detail::header_for(tensor));
    detail::write_values(tensor, file);
    file.commit();
  });
}

}  // namespace shoal::data
