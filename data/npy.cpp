// NumPy's .npy format: a magic string, a version, a Python dict that describes the array, then its values.
#include <charconv>

#include "data/parse.h"
#include "data/stored_array.h"
#include "data/zip.h"
#include "engine/dtype_table.h"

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
  const StoredType type = stored_type(wide(tensor.dtype()));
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

StoredArray read_header(Reader& reader) {
  const std::string start = reader.text(magic.size() + 2);
  require(!start.empty(), "the file is empty");
  if (!start.starts_with(magic)) fail("this is not an .npy file: it starts with {}", excerpt(start + reader.text(8)));
  const auto next = [&](std::size_t count) {
    std::string bytes = reader.text(count);
    require(start.size() == 8 && bytes.size() == count, "the file is cut short inside its header");
    return bytes;
  };
  std::string length = next(2);
  const int version = read_number<std::uint8_t>(&start[6]);
  require(version >= 1 && version <= 3, "version {} of the format is unknown; 1 to 3 can be read", version);
  length += version == 1 ? std::string(2, '\0') : next(2);
  const std::string header = next(read_number<std::uint32_t>(length.data()));

  StoredArray array = parse_type(value_of(header, "descr"));
  array.sizes = parse_shape(value_of(header, "shape"));
  const std::string_view fortran_order = value_of(header, "fortran_order");
  array.column_major = fortran_order.starts_with("True");
  require(array.column_major || fortran_order.starts_with("False"),
          "'fortran_order' is neither True nor False. The file is damaged.");
  return array;
}

bool is_zip(const Input& input) { return input.text(0, 2) == "PK"; }

// An .npz is a zip archive of .npy files.
std::string key_of(const ZipMember& member) {
  require(member.name.ends_with(".npy"), "this zip archive is not an .npz: it holds {}", excerpt(member.name));
  return member.name.substr(0, member.name.size() - 4);
}

Tensor read_member(const Input& input, const ZipMember& member) {
  return naming_file("array", excerpt(key_of(member)), [&] {
    Reader reader = member.open(input);
    Tensor array = read_header(reader).decode(reader);
    require(reader.checksum() == member.checksum, "its checksum is wrong. The file is damaged.");
    return array;
  });
}

Tensor read_only_array(const Input& input) {
  if (!is_zip(input)) {
    Reader reader(input);
    return read_header(reader).decode(reader);
  }
  const std::vector<ZipMember> members = zip_members(input);
  if (members.size() == 1) return read_member(input, members[0]);
  for (const ZipMember& member : members) key_of(member);
  fail("this .npz holds {} arrays. Read it with read_npz, which gives them by name.", members.size());
}

}  // namespace

Tensor parse_npy(std::string_view bytes) { return read_only_array(Input(std::string(bytes))); }

struct OpenNpy {
  std::filesystem::path path;
  Input input;
  StoredArray array;
  std::size_t start;  // of the values
};

}  // namespace shoal::detail

namespace shoal::data {

using detail::Input;
using detail::naming_file;
using detail::require;

Tensor read_npy(const std::filesystem::path& path) {
  return naming_file("read_npy", path, [&] { return detail::read_only_array(Input::open(path)); });
}

std::map<std::string, Tensor> read_npz(const std::filesystem::path& path, const std::vector<std::string>& keys) {
  return naming_file("read_npz", path, [&] {
    const Input input = Input::open(path);
    require(detail::is_zip(input), "this is not an .npz file: it starts with {}", detail::excerpt(input.text(0, 16)));
    std::map<std::string, detail::ZipMember> members;
    for (const detail::ZipMember& member : zip_members(input)) members.insert_or_assign(detail::key_of(member), member);
    std::map<std::string, Tensor> arrays;
    for (const auto& [key, member] : detail::chosen(members, keys))
      arrays.emplace(key, detail::read_member(input, member));
    return arrays;
  });
}

NpyFile::NpyFile(const std::filesystem::path& path) {
  naming_file("NpyFile", path, [&] {
    Input input = Input::open(path);
    detail::Reader reader(input);
    require(!detail::is_zip(input) && !reader.is_packed(),
            "rows cannot be picked from an .npz or a gzipped file. Unpack it, or write it with numpy.save.");
    const detail::StoredArray array = detail::read_header(reader);
    array.require_bytes(reader.most_left());
    require(!array.sizes.empty(), "it holds one number, and no rows. Read it with read_npy.");
    const std::size_t start = input.size() - reader.most_left();
    file_ = std::make_shared<const detail::OpenNpy>(detail::OpenNpy{path, std::move(input), array, start});
  });
}

Shape NpyFile::shape() const { return file_->array.sizes; }

Tensor NpyFile::rows(std::int64_t first, std::int64_t count) const {
  return naming_file("NpyFile::rows", file_->path, [&] {
    const auto& [path, input, whole, start] = *file_;
    const std::int64_t all = whole.sizes[0];
    require(first >= 0 && count >= 0 && count <= all - first, "{} rows from row {} on are not among its {}.", count,
            first, all);
    detail::StoredArray part = whole;
    part.sizes[0] = 1;
    const std::size_t row_bytes = part.bytes(), size = part.type.size;
    part.sizes[0] = count;
    if (!part.column_major) {
      detail::Reader reader(input, start + (first * row_bytes), part.bytes());
      return part.decode(reader);
    }
    std::string bytes;  // each column holds a stretch of the rows
    for (std::size_t column = 0; bytes.size() < part.bytes(); ++column) {
      bytes += input.text(start + (((column * all) + first) * size), count * size);
    }
    const Input gathered(std::move(bytes));
    detail::Reader reader(gathered, 0, gathered.size());
    return part.decode(reader);
  });
}

void write_npy(const Tensor& tensor, const std::filesystem::path& path) {
  naming_file("write_npy", path, [&] {
    require(tensor.defined(), "the tensor is undefined");
    detail::AtomicFile file(path);
    file.write(detail::header_for(tensor));
    detail::write_values(tensor, detail::wide(tensor.dtype()), file);
    file.commit();
  });
}

}  // namespace shoal::data
