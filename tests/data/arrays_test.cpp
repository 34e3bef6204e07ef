// read_idx, read_npy and write_npy on files spelled out byte by byte.
#include <doctest/doctest.h>

#include <cmath>
#include <string>
#include <vector>

#include "shoal.h"
#include "tests/scratch.h"

namespace shoal::data {
namespace {

using Values = std::vector<double>;
using doctest::Contains;
using namespace std::string_literals;

Tensor idx(std::string_view bytes) { return read_idx(Scratch().holding(bytes)); }
Tensor npy(std::string_view bytes) { return read_npy(Scratch().holding(bytes)); }

// As numpy.save pads it.
std::string npy_header(const std::string& type, const std::string& shape, const std::string& fortran = "False") {
  std::string dict = "{'descr': '" + type + "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }";
  dict.resize(117, ' ');
  return "\x93NUMPY\1\0\x76\0"s + dict + "\n";
}

void check_tensor(const Tensor& tensor, DType dtype, const Shape& shape, const Values& values) {
  CHECK(tensor.dtype() == dtype);
  CHECK(tensor.shape() == shape);
  CHECK(tensor.to_vector<double>() == values);
}

std::string plain_idx() { return "\0\0\x08\2\0\0\0\2\0\0\0\3\1\2\3\4\5\xFF"s; }
// plain_idx() through gzip -n.
std::string gzipped_idx() {
  return "\x1F\x8B\x08\x00\x00\x00\x00\x00\x00\x03\x63\x60\xE0\x60\x62\x60\x60\x00"
         "\x61\x66\x46\x26\x66\x16\xD6\xFF\x00\xF0\xDE\x5F\x21\x12\x00\x00\x00"s;
}

TEST_CASE("IDX files read, gzipped or not") {
  check_tensor(idx(plain_idx()), DType::uint8, {2, 3}, {1, 2, 3, 4, 5, 255});
  check_tensor(idx(gzipped_idx()), DType::uint8, {2, 3}, {1, 2, 3, 4, 5, 255});
  check_tensor(idx("\0\0\x0B\1\0\0\0\2\1\0\xFF\xFE"s), DType::int64, {2}, {256, -2});
  check_tensor(idx("\0\0\x0D\1\0\0\0\1\x3F\xC0\0\0"s), DType::float32, {1}, {1.5});
  check_tensor(idx("\0\0\x08\1\0\0\0\0"s), DType::uint8, {0}, {});
}

TEST_CASE("a file that is cut anywhere, or too long, is an Error") {
  const std::string array = npy_header("|u1", "(2,)") + "ab";
  for (const auto& [reader, bytes] : {std::pair(&idx, plain_idx()), {&idx, gzipped_idx()}, {&npy, array}}) {
    const auto read = reader;
    const std::string whole = bytes;
    for (std::size_t size = 0; size < whole.size(); ++size) CHECK_THROWS_AS(read(whole.substr(0, size)), Error);
    CHECK_THROWS_AS(read(whole + whole), Error);
  }
  std::string flipped = gzipped_idx();
  flipped[flipped.size() - 6] ^= 1;  // in the checksum
  CHECK_THROWS_WITH_AS(idx(flipped), Contains("damaged"), Error);
}

TEST_CASE("a header that claims more than the file holds is refused before anything is allocated") {
  CHECK_THROWS_WITH_AS(idx("\0\0\x08\2\x7F\0\0\0\0\0\1\0"s), Contains("needs 545460846592 bytes"), Error);
  CHECK_THROWS_WITH_AS(npy(npy_header("<f4", "(1000000, 1000000)")), Contains("cut short"), Error);
  for (const char* shape : {"(4294967296, 4294967296)", "(0, 4294967296, 4294967296)", "(-1,)"}) {
    CHECK_THROWS_WITH_AS(npy(npy_header("<f4", shape)), Contains("impossible shape"), Error);
  }
  CHECK_THROWS_WITH_AS(npy(npy_header("|u1", "(1,1,1,1,1,1,1,1,1)") + "a"), Contains("at most 8"), Error);
}

TEST_CASE("a file of another kind is named as such") {
  CHECK_THROWS_WITH_AS(idx("<!DOCTYPE html>"), Contains("not an IDX file"), Error);
  CHECK_THROWS_WITH_AS(npy("PK\3\4"), Contains(".npz"), Error);
  for (const char* type : {"<c8", "|O", "<U3", "<f16", "<M8[ns]"}) {
    CHECK_THROWS_WITH_AS(npy(npy_header(type, "(0,)")), Contains("astype"), Error);
  }
}

TEST_CASE("npy files read in the common dtypes, either byte order and Fortran order") {
  const auto pair_of = [](const char* type, const std::string& bytes) { return npy(npy_header(type, "(2,)") + bytes); };
  check_tensor(pair_of("|b1", "\0\2"s), DType::boolean, {2}, {0, 1});
  check_tensor(pair_of("|i1", "\x7F\x80"), DType::int64, {2}, {127, -128});
  check_tensor(pair_of("<u2", "\1\0\0\xFF"s), DType::int64, {2}, {1, 65280});
  check_tensor(pair_of(">i4", "\0\0\1\0\xFF\xFF\xFF\xFF"s), DType::int64, {2}, {256, -1});
  check_tensor(pair_of("<f2", "\0\xBE\1\0"s), DType::float32, {2}, {-1.5, 0x1p-24});
  check_tensor(pair_of(">f2", "\x7B\xFF\xFC\0"s), DType::float32, {2}, {65504, -HUGE_VAL});
  check_tensor(npy(npy_header(">f8", "()") + "\x40\4\0\0\0\0\0\0"s), DType::float64, {}, {2.5});
  check_tensor(npy(npy_header("|u1", "(2L, 3L)", "True") + "\1\4\2\5\3\6"), DType::uint8, {2, 3}, {1, 2, 3, 4, 5, 6});
  check_tensor(npy("\x93NUMPY\2\0\x76\0\0\0"s + npy_header("|u1", "(1,)").substr(10) + "\7"), DType::uint8, {1}, {7});
  CHECK_THROWS_WITH_AS(pair_of("<u8", std::string(16, '\xFF')), Contains("does not fit int64"), Error);
}

TEST_CASE("write_npy writes NumPy's bytes, from any device and layout") {
  const Scratch folder;
  const auto written = [&](const Tensor& tensor) {
    write_npy(tensor, folder / "a.npy");
    return bytes_of(folder / "a.npy");
  };
  const Tensor bytes = arange(6).to(DType::uint8).reshape({2, 3});
  CHECK(written(bytes.transpose(0, 1)) == npy_header("|u1", "(3, 2)") + "\0\3\1\4\2\5"s);
  CHECK(read_npy(folder / "a.npy").device() == current_device());
  CHECK(written(tensor({1.5}, {.requires_grad = true})) == npy_header("<f4", "(1,)") + "\0\0\xC0\x3F"s);
  CHECK(written(tensor({true, false})) == npy_header("|b1", "(2,)") + "\1\0"s);
  CHECK(written(arange(3)[2]) == npy_header("<i8", "()") + "\2\0\0\0\0\0\0\0"s);
  CHECK(written(zeros({0, 2}, {.dtype = DType::float64})) == npy_header("<f8", "(0, 2)"));
}

}  // namespace
}  // namespace shoal::data
