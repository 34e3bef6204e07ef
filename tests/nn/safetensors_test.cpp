// save and load: PyTorch's files, the bytes that we write, damaged files, and saves that fail.
#include <doctest/doctest.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <string>
#include <vector>

#include "shoal.h"
#include "tests/golden/folder.h"
#include "tests/scratch.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;
using doctest::Contains;
using namespace std::string_literals;

std::string file_with(const std::string& header, const std::string& values) {
  std::string length{static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)};
  length.resize(8);
  return length + header + values;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& span) {
  return '"' + name + R"(":{"data_offsets":)" + span + R"(,"dtype":")" + dtype + R"(","shape":)" + shape + "}";
}

void check_refused(const std::string& bytes, const char* message) {
  CHECK_THROWS_WITH_AS(load(Scratch().holding(bytes)), Contains(message), Error);
}

TEST_CASE("weights from PyTorch load with or without a module. prefix, agree with it, and go back unchanged") {
  const StateDict file = load(GOLDEN_DIR "/pytorch.safetensors");
  for (const std::size_t cut : {0, 7}) {
    StateDict weights;
    for (const auto& [name, tensor] : file) {
      if (name.starts_with("module.")) weights.emplace(name.substr(cut), tensor);
    }
    nn::Sequential model(nn::Conv2d(1, 2, 2), nn::BatchNorm2d(2), nn::ReLU(), nn::Flatten(), nn::Linear(8, 3));
    model.load_state_dict(weights);
    model.eval();
    CHECK(allclose(model(file.at("x")), file.at("y"), 1e-5, 1e-6));

    const Scratch folder;
    save(model.state_dict(), folder / "back");
    const StateDict back = load(folder / "back");
    CHECK(back.size() == weights.size());
    for (const auto& named : back) {
      const Tensor& theirs = file.at("module." + named.first);
      CHECK(named.second.dtype() == theirs.dtype());
      CHECK(named.second.shape() == theirs.shape());
      CHECK(named.second.to_vector() == theirs.to_vector());
    }
  }
}

TEST_CASE("each dtype that PyTorch saves becomes the nearest that holds it") {
  const StateDict file = load(GOLDEN_DIR "/pytorch.safetensors");
  const auto holds = [&](const char* name, DType dtype) {
    const std::vector<float> values{0, 1, dtype == DType::boolean ? 1.0F : 96.0F};
    return file.at(name).dtype() == dtype && file.at(name).to_vector() == values;
  };
  for (const char* name : {"float16", "bfloat16"}) CHECK(holds(name, DType::float32));
  for (const char* name : {"int8", "int16", "int32"}) CHECK(holds(name, DType::int64));
  CHECK(holds("float64", DType::float64));
  CHECK(holds("uint8", DType::uint8));
  CHECK(holds("bool", DType::boolean));
}

TEST_CASE("save writes the format byte for byte: row-major, aligned and with a version") {
  const Scratch folder;
  save({{"a", arange(4).to(DType::uint8).reshape({2, 2}).transpose(0, 1)}, {"b", full({}, 1.5)}, {"c", arange(0)}},
       folder / "file");
  std::string header = R"({"__metadata__":{"format":"pt","shoal_format":"1"},)" + entry("a", "U8", "[2,2]", "[4,8]") +
                       "," + entry("b", "F32", "[]", "[0,4]") + "," + entry("c", "I64", "[0]", "[0,0]") + "}";
  header.resize((header.size() + 7) / 8 * 8, ' ');
  CHECK(bytes_of(folder / "file") == file_with(header, "\0\0\xC0\x3F\0\2\1\3"s));
  CHECK(load(folder / "file").at("c").shape() == Shape{0});
  save({}, folder / "file");
  CHECK(load(folder / "file").empty());
}

TEST_CASE("a file that is cut anywhere is an Error") {
  const std::string whole = file_with("{" + entry("a", "U8", "[2]", "[0,2]") + "}", "xy");
  CHECK(load(Scratch().holding(whole)).size() == 1);
  for (std::size_t size = 0; size < whole.size(); ++size) check_refused(whole.substr(0, size), "load: ");
}

TEST_CASE("an inconsistent header is refused before anything is allocated") {
  const auto with = [](const std::string& entries) { return file_with("{" + entries + "}", "xy"); };
  check_refused(with(entry("a", "U8", "[1000000000000]", "[0,1000000000000]")), "cut short");
  check_refused(with(entry("a", "F32", "[1000000000000]", "[0,2]")), "data_offsets span 2");
  check_refused(with(entry("a", "U8", "[4294967296,4294967296]", "[0,0]")), "impossible shape");
  check_refused(with(entry("a", "U8", "[2]", "[0,2]") + "," + entry("b", "U8", "[2]", "[0,2]")), "starts at byte 0");
  check_refused(with(entry("a", "U8", "[1]", "[1,2]")), "starts at byte 1");
  check_refused(with(entry("a", "U8", "[2]", "[2,0]")), "not a start and an end");
  check_refused(with(entry("a", "F8_E4M3", "[2]", "[0,2]")), "F8_E4M3");
  for (const char* shape : {"[-2]", "[2.0]", "2", "[[2]]", "[18446744073709551615]"}) {
    check_refused(with(entry("a", "U8", shape, "[0,2]")), "shape is not a list of counts");
  }
  check_refused(with(R"("a":3)"), "no dtype");
  check_refused(with("]"), "not valid JSON");
  check_refused(with(R"("__metadata__":{"shoal_format":"2"})"), "newer shoal");
  check_refused("\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF{}", "the header claims");
  check_refused("PK\3\4", "torch.save");
  check_refused("version https://git-lfs", R"(starts with "version https://git-lfs")");
}

TEST_CASE("a save that fails leaves the old file whole, and nothing beside it") {
  const Scratch folder;
  const fs::path path = folder.holding("old");
  CHECK_THROWS_WITH_AS(save({{"grad", Tensor()}}, path), Contains("\"grad\" is undefined"), Error);
  CHECK_THROWS_WITH_AS(save({{"\xFF", zeros({1})}}, path), Contains("not UTF-8"), Error);
  CHECK_THROWS_WITH_AS(save({}, folder / "absent/file"), Contains("No such file"), Error);
  CHECK_THROWS_WITH_AS(save({}, folder / ""), Contains("it is a folder"), Error);

  // A limit on the size of files stands in for a full disk.
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &before) == 0);
  const rlimit small{1000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  for (const std::int64_t count : {300, 100'000}) {  // the first fails only when it is flushed
    std::string message;
    REQUIRE(setrlimit(RLIMIT_FSIZE, &small) == 0);
    try {
      save({{"a", zeros({count})}}, path);
    } catch (const Error& error) {
      message = error.what();
    }
    REQUIRE(setrlimit(RLIMIT_FSIZE, &before) == 0);
    CHECK(message.ends_with("cannot write the file: File too large"));
  }
  static_cast<void>(std::signal(SIGXFSZ, handler));
  CHECK(bytes_of(path) == "old");
  CHECK(std::distance(fs::directory_iterator(folder / ""), {}) == 1);
}

TEST_CASE("a save keeps the file's permissions, and a link to it") {
  const Scratch folder;
  const fs::path path = folder.holding("old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, folder / "latest");
  save({{"a", ones({1})}}, folder / "latest");
  CHECK(fs::is_symlink(folder / "latest"));
  CHECK(fs::status(path).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(load(path).at("a").item() == 1);
}

}  // namespace
}  // namespace shoal
