// A zip archive ends with a record that says where its table of contents is. A size or an offset that needs more than
// 32 bits is all ones in its usual place, and stands in a "zip64" record instead.
#include "data/zip.h"

#include "data/stored_array.h"

namespace shoal::detail {
namespace {

constexpr const char* damaged = "the .npz (a zip archive) is cut short or damaged.";

template <class T>
std::uint64_t field(std::string_view record, std::size_t offset) {
  require(offset + sizeof(T) <= record.size(), damaged);
  return read_number<T>(&record[offset]);
}

std::string table_of_contents(const Input& archive) {
  constexpr std::size_t longest_end = 20 + 22 + 0xFFFF;  // the zip64 locator, the record and a comment
  const std::string tail = archive.text(archive.size() - std::min(archive.size(), longest_end), longest_end);
  const std::size_t end = tail.rfind("PK\5\6");
  require(end != std::string::npos, damaged);
  std::uint64_t size = field<std::uint32_t>(tail, end + 12), offset = field<std::uint32_t>(tail, end + 16);
  if (end >= 20 && tail.compare(end - 20, 4, "PK\6\7") == 0) {
    const std::string wide = archive.text(field<std::uint64_t>(tail, end - 12), 56);
    size = field<std::uint64_t>(wide, 40);
    offset = field<std::uint64_t>(wide, 48);
  }
  std::string table = archive.text(offset, size);
  require(table.size() == size, damaged);
  return table;
}

// From a member's list of extra records, the contents of the zip64 one and what follows.
std::string_view wide_fields(std::string_view extras) {
  while (extras.size() >= 4) {
    if (field<std::uint16_t>(extras, 0) == 1) return extras.substr(4);
    extras.remove_prefix(std::min(extras.size(), 4 + field<std::uint16_t>(extras, 2)));
  }
  return {};
}

}  // namespace

std::vector<ZipMember> zip_members(const Input& archive) {
  const std::string table = table_of_contents(archive);
  std::vector<ZipMember> members;
  std::uint64_t total = 0;
  for (std::string_view entry = table; !entry.empty();) {
    const auto flags = field<std::uint16_t>(entry, 8), method = field<std::uint16_t>(entry, 10);
    const auto name_size = field<std::uint16_t>(entry, 28), extras_size = field<std::uint16_t>(entry, 30);
    const auto entry_size = 46 + name_size + extras_size + field<std::uint16_t>(entry, 32);
    require(entry.starts_with("PK\1\2") && entry_size <= entry.size(), damaged);
    require(flags % 2 == 0 && (method == 0 || method == 8),
            "the zip archive is encrypted, or packed by another method than deflate. Write it with numpy.savez.");
    const std::string_view wide = wide_fields(entry.substr(46 + name_size, extras_size));
    std::size_t wide_used = 0;
    const auto number_at = [&](std::size_t offset) {
      const std::uint64_t narrow = field<std::uint32_t>(entry, offset);
      return narrow == 0xFFFFFFFF ? field<std::uint64_t>(wide, 8 * wide_used++) : narrow;
    };
    number_at(24);  // the unpacked size comes first among the wide fields
    members.push_back({std::string(entry.substr(46, name_size)), method == 0 ? Packing::none : Packing::deflate,
                       static_cast<std::uint32_t>(field<std::uint32_t>(entry, 16)), number_at(20), number_at(42)});
    // Members that overlap could take far more memory than the file's size warrants.
    require(members.back().packed_size <= archive.size() - total, damaged);
    total += members.back().packed_size;
    entry.remove_prefix(entry_size);
  }
  return members;
}

Reader ZipMember::open(const Input& archive) const {
  const std::string header = archive.text(offset, 30);
  require(header.starts_with("PK\3\4"), damaged);
  const std::size_t start = offset + 30 + field<std::uint16_t>(header, 26) + field<std::uint16_t>(header, 28);
  Reader reader(archive, start, packed_size, packing);
  reader.start_checksum();
  return reader;
}

}  // namespace shoal::detail
