// The IDX format of MNIST: two zero bytes, a type, a rank, then big-endian sizes and values.
#include <map>

#include "data/parse.h"
#include "data/stored_array.h"

namespace shoal::detail {
namespace {

Tensor read_array(const Input& input) {
  const std::map<char, StoredType> types{
      {0x08, {StoredType::unsigned_integer, 1}}, {0x09, {StoredType::signed_integer, 1}},
      {0x0B, {StoredType::signed_integer, 2}},   {0x0C, {StoredType::signed_integer, 4}},
      {0x0D, {StoredType::floating, 4}},         {0x0E, {StoredType::floating, 8}}};
  Reader reader(input);
  const std::string bytes = reader.text(4);
  require(!bytes.empty(), "the file is empty");
  if (bytes.size() < 4 || bytes[0] != 0 || bytes[1] != 0 || !types.contains(bytes[2])) {
    fail("this is not an IDX file, such as MNIST's train-images-idx3-ubyte: it starts with {}",
         excerpt(bytes + reader.text(12)));
  }
  const std::size_t rank = read_number<std::uint8_t>(&bytes[3]);
  const std::string sizes = reader.text(4 * rank);
  require(sizes.size() == 4 * rank, "the file is cut short inside its header");
  StoredArray array{types.at(bytes[2]), {}, std::endian::big};
  for (std::size_t dim = 0; dim < rank; ++dim) {
    array.sizes.push_back(read_number<std::uint32_t>(&sizes[4 * dim], std::endian::big));
  }
  return array.decode(reader);
}

}  // namespace

Tensor parse_idx(std::string_view bytes) { return read_array(Input(std::string(bytes))); }

}  // namespace shoal::detail

namespace shoal::data {

Tensor read_idx(const std::filesystem::path& path) {
  return detail::naming_file("read_idx", path, [&] { return detail::read_array(detail::Input::open(path)); });
}

}  // namespace shoal::data
