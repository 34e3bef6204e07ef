// The safetensors format: a 64-bit length, that many bytes of JSON on each tensor's dtype, shape and
// place, then the values with no gap between tensors.
#include "nn/safetensors.h"

#include <nlohmann/json.hpp>
#include <tuple>

#include "data/safetensors_parse.h"
#include "data/stored_array.h"

namespace shoal::detail {
namespace {

using Json = nlohmann::json;

constexpr const char* metadata_key = "__metadata__";
// Goes up when the meaning of what shoal saves (optimizer or RNG state) changes.
constexpr const char* version_key = "shoal_format";
constexpr const char* version = "1";
constexpr std::size_t longest_header = 100'000'000;  // the format's own limit

struct Named {
  std::string_view name;
  StoredType type;
};
constexpr std::array types{
    Named{"F32", {StoredType::floating, 4}},         Named{"F64", {StoredType::floating, 8}},
    Named{"F16", {StoredType::floating, 2}},         Named{"BF16", {StoredType::bfloat, 2}},
    Named{"I64", {StoredType::signed_integer, 8}},   Named{"I32", {StoredType::signed_integer, 4}},
    Named{"I16", {StoredType::signed_integer, 2}},   Named{"I8", {StoredType::signed_integer, 1}},
    Named{"U64", {StoredType::unsigned_integer, 8}}, Named{"U32", {StoredType::unsigned_integer, 4}},
    Named{"U16", {StoredType::unsigned_integer, 2}}, Named{"U8", {StoredType::unsigned_integer, 1}},
    Named{"BOOL", {StoredType::boolean, 1}}};

struct Entry {
  std::string name;
  StoredArray array;
  std::size_t begin, end;  // bytes from the end of the header
};

std::vector<std::int64_t> counts(const Json& tensor, const char* key) {
  const auto is_count = [](const Json& item) { return item.is_number_unsigned() && item.get<std::int64_t>() >= 0; };
  const auto list = tensor.find(key);
  require(list != tensor.end() && list->is_array() && std::all_of(list->begin(), list->end(), is_count),
          "its {} is not a list of counts", key);
  return list->get<std::vector<std::int64_t>>();
}

Entry parse_entry(const std::string& name, const Json& tensor) try {
  const auto dtype = tensor.find("dtype");
  require(dtype != tensor.end() && dtype->is_string(), "it has no dtype");
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* known = std::ranges::find(types, type_name, &Named::name);
  require(known != types.end(), "the dtype {} is not supported. Save it as float32.", excerpt(type_name));
  const std::vector<std::int64_t> offsets = counts(tensor, "data_offsets");
  require(offsets.size() == 2 && offsets[0] <= offsets[1], "its data_offsets are not a start and an end");
  Entry entry{name,
              {known->type, counts(tensor, "shape")},
              static_cast<std::size_t>(offsets[0]),
              static_cast<std::size_t>(offsets[1])};
  require(entry.array.bytes() == entry.end - entry.begin, "its shape needs {} bytes but its data_offsets span {}",
          entry.array.bytes(), entry.end - entry.begin);
  return entry;
} catch (const Error& error) {
  fail("tensor {}: {}", excerpt(name), error.what());
}

std::vector<Entry> parse_header(std::string_view text) {
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  require(header.is_object(), "the header is not valid JSON. The file is damaged.");
  std::vector<Entry> entries;
  for (const auto& [name, value] : header.items()) {
    if (name != metadata_key) {
      entries.push_back(parse_entry(name, value));
    } else if (value.contains(version_key)) {
      require(value.at(version_key) == version, "a newer shoal wrote this file; this one reads format {}. Upgrade it.",
              version);
    }
  }
  return entries;
}

std::string header_for(const std::vector<const StateDict::value_type*>& tensors) {
  // Hugging Face's loaders ask for "format": "pt", which says that shapes follow PyTorch's conventions.
  Json header{{metadata_key, {{"format", "pt"}, {version_key, version}}}};
  std::size_t offset = 0;
  for (const auto* named : tensors) {
    const auto& [name, tensor] = *named;
    const StoredArray array{stored_type(tensor.dtype()), {tensor.shape().begin(), tensor.shape().end()}};
    header[name] = {{"dtype", std::ranges::find(types, array.type, &Named::type)->name},
                    {"shape", array.sizes},
                    {"data_offsets", {offset, offset + array.bytes()}}};
    offset += array.bytes();
  }
  try {
    std::string text = header.dump();
    text.append((8 - (text.size() % 8)) % 8, ' ');
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{text.size()});
    return text.insert(0, length.data(), length.size());
  } catch (const Json::type_error&) {
    fail("a tensor's name is not UTF-8");
  }
}

}  // namespace

StateDict parse_safetensors(std::string_view bytes) {
  require(!bytes.empty(), "the file is empty");
  if (bytes.size() < 9 || bytes[8] != '{') {
    require(!bytes.starts_with("PK") && !bytes.starts_with("\x80\x02"),
            "this looks like a file from torch.save. Write it with safetensors.torch.save_file instead.");
    fail("this is not a safetensors file: it starts with {}", excerpt(bytes));
  }
  const auto length = read_number<std::uint64_t>(&bytes.front());
  require(length <= std::min(bytes.size() - 8, longest_header),
          "the header claims {} bytes in a file of {}. The file is cut short or damaged.", length, bytes.size());
  std::vector<Entry> entries = parse_header(bytes.substr(8, length));
  const std::string_view values = bytes.substr(8 + length);

  // Tensors that tile the file exactly cannot take more memory than its size warrants.
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::tuple(entry.begin, entry.end); });
  std::size_t end = 0;
  for (const Entry& entry : entries) {
    require(entry.begin == end, "tensor {} starts at byte {} but the one before ends at {}. The file is damaged.",
            excerpt(entry.name), entry.begin, end);
    end = entry.end;
  }
  require(end == values.size(), "the tensors need {} bytes but the file has {} for them. It is {}.", end, values.size(),
          end > values.size() ? "cut short" : "damaged");

  StateDict state;
  for (const Entry& entry : entries) {
    state.emplace(entry.name, entry.array.decode(values.substr(entry.begin, entry.end - entry.begin)));
  }
  return state;
}

}  // namespace shoal::detail

namespace shoal {

void save(const StateDict& state, const std::filesystem::path& path) {
  detail::naming_file("save", path, [&] {
    std::vector<const StateDict::value_type*> tensors;
    for (const auto& named : state) {
      detail::require(named.second.defined(), "the tensor \"{}\" is undefined", named.first);
      detail::require(named.first != detail::metadata_key, "the format reserves the name {}", named.first);
      tensors.push_back(&named);
    }
    // Widest first leaves every tensor aligned, for readers that map the file.
    std::ranges::sort(tensors, {}, [](const auto* named) {
      return std::pair(8 - detail::stored_type(named->second.dtype()).size, std::string_view(named->first));
    });
    detail::AtomicFile file(path);
    file.write(detail::header_for(tensors));
    for (const auto* named : tensors) detail::write_values(named->second, file);
    file.commit();
  });
}

StateDict load(const std::filesystem::path& path) {
  return detail::naming_file("load", path, [&] { return detail::parse_safetensors(detail::read_file(path)); });
}

StateDict add_prefix(const std::string& prefix, const StateDict& state) {
  StateDict result;
  for (const auto& [name, tensor] : state) result.emplace(prefix + name, tensor);
  return result;
}

StateDict under_prefix(const std::string& prefix, const StateDict& state) {
  StateDict result;
  for (const auto& [name, tensor] : state) {
    if (name.starts_with(prefix)) result.emplace(name.substr(prefix.size()), tensor);
  }
  return result;
}

}  // namespace shoal
