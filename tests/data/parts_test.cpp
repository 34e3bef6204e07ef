// Files that are read in parts: rows of an array, chosen keys, a model in several files, and anything large.
#include <fstream>

#include "tests/check.h"
#include "tests/golden/folder.h"
#include "tests/scratch.h"

namespace shoal::data {
namespace {

// From numpy.savez(a=uint16 0 to 5 as [2, 3], b=float32 [1.5]), and savez_compressed of the same `a` as float64 in
// Fortran order.
constexpr const char *plain = GOLDEN_DIR "/../data/plain.npz", *packed = GOLDEN_DIR "/../data/packed.npz";

Tensor six() { return arange(6).reshape({2, 3}); }

TEST_CASE("an .npz gives all its arrays, the chosen ones, or its only one") {
  const auto arrays = read_npz(plain);
  CHECK(arrays.size() == 2);
  CHECK_CLOSE(arrays.at("a"), six(), 0);
  CHECK_CLOSE(arrays.at("b"), tensor({1.5}), 0);
  CHECK(read_npz(plain, {"b"}).size() == 1);
  CHECK_CLOSE(read_npy(packed), six(), 0);
  CHECK_ERROR(read_npz(plain, {"c"}), "plain.npz", "no key \"c\"", "\"a\", \"b\"");
  CHECK_ERROR(read_npy(plain), "2 arrays", "read_npz");
  CHECK_ERROR(NpyFile(packed), "Unpack it");
}

TEST_CASE("an .npz that is cut anywhere, or has a changed value, is an Error") {
  const Scratch folder;
  for (const char* file : {plain, packed}) {
    const std::string whole = bytes_of(file);
    for (std::size_t size = 0; size + 2 < whole.size(); size += 7) {
      CHECK_THROWS_AS(read_npz(folder.holding(whole.substr(0, size))), Error);
    }
  }
  std::string changed = bytes_of(plain);
  changed.at(changed.find(std::string("\4\0\5\0", 4))) = 9;
  CHECK_ERROR(read_npz(folder.holding(changed)), "\"a\"", "checksum");
}

TEST_CASE("NpyFile reads the rows that are asked for, in either order of storage") {
  const Scratch folder;
  const Tensor all = arange(60).reshape({5, 4, 3});
  write_npy(all, folder / "c.npy");
  write_npy(all.permute({2, 1, 0}), folder / "reversed.npy");
  std::string fortran = bytes_of(folder / "reversed.npy");
  fortran.replace(fortran.find("False"), 5, "True ").replace(fortran.find("3, 4, 5"), 7, "5, 4, 3");
  for (const auto& path : {folder / "c.npy", folder.holding(fortran)}) {
    const NpyFile file(path);
    CHECK(file.shape() == all.shape());
    CHECK(file.rows(0, 1).device() == current_device());
    for (int first = 0; first <= 5; ++first) {
      for (int count = 0; first + count <= 5; ++count)
        CHECK_CLOSE(file.rows(first, count), all.narrow(0, first, count), 0);
    }
    CHECK_ERROR(file.rows(4, 2), path.string(), "2 rows from row 4", "its 5");
    CHECK_ERROR(file.rows(-1, 1), "row -1");
  }
}

TEST_CASE("NpyFile keeps a file that is replaced, and notices one that is cut") {
  const Scratch folder;
  write_npy(six(), folder / "a.npy");
  const NpyFile old(folder / "a.npy");
  write_npy(six() + 1, folder / "a.npy");
  const NpyFile cut(folder / "a.npy");
  resize_file(folder / "a.npy", 140);
  CHECK_CLOSE(old.rows(0, 2), six(), 0);
  CHECK_ERROR(cut.rows(0, 2), "a.npy", "cut short");
  CHECK_ERROR(NpyFile(folder / "a.npy"), "a.npy", "cut short");
}

TEST_CASE("tensors of several pieces come back whole, from any layout") {
  const Scratch folder;
  for (const Shape& shape : {Shape{2, 270'001}, Shape{700, 401}}) {
    const Tensor values = arange(shape[0] * shape[1]).reshape(shape);
    save({{"plain", values}, {"turned", values.transpose(0, 1)}}, folder / "large");
    const StateDict state = load(folder / "large");
    CHECK(all(state.at("plain") == values).item<bool>());
    CHECK(all(state.at("turned") == values.transpose(0, 1)).item<bool>());
  }
}

TEST_CASE("a file that does not fit is an OutOfMemory that names it, and a part of it can be read") {
  const Scratch folder;
  write_npy(ones({1000, 10}), folder / "large.npy");
  save({{"large", ones({1000, 10})}, {"small", ones({10})}}, folder / "large.safetensors");
  const DeviceGuard guard("cpu:12");
  set_memory_limit("cpu:12", 4000);
  CHECK_THROWS_WITH_AS(read_npy(folder / "large.npy"), doctest::Contains("large.npy"), OutOfMemory);
  CHECK_THROWS_WITH_AS(load(folder / "large.safetensors"), doctest::Contains("large.safetensors"), OutOfMemory);
  CHECK_CLOSE(NpyFile(folder / "large.npy").rows(990, 10), ones({10, 10}));
  CHECK_CLOSE(load_file(folder / "large.safetensors", {.keys = {"small"}}).at("small"), ones({10}));
  set_memory_limit("cpu:12", 0);
}

TEST_CASE("a model in several files loads by its index or its folder, and only the files needed are opened") {
  const Scratch folder;
  const auto index = folder / "model.safetensors.index.json";
  CHECK_ERROR(load(folder / ""), "neither model.safetensors nor");
  save({{"a", six()}, {"b", six() + 1}}, folder / "1.safetensors");
  save({{"c", six() + 2}}, folder / "2.safetensors");
  std::ofstream(index) << R"({"weight_map": {"a": "1.safetensors", "b": "1.safetensors", "c": "2.safetensors"}})";
  CHECK(load(index).size() == 3);
  CHECK_CLOSE(load(folder / "").at("c"), six() + 2, 0);
  remove(folder / "2.safetensors");
  CHECK_CLOSE(load_file(index, {.keys = {"b"}}).at("b"), six() + 1, 0);
  CHECK_ERROR(load(index), "2.safetensors", "No such file");
  CHECK_ERROR(load_file(index, {.keys = {"d"}}), "no key \"d\"");
  std::ofstream(index) << R"({"weight_map": {"a": "../1.safetensors"}})";
  CHECK_ERROR(load(index), "beside the index");
  std::ofstream(index) << "[]";
  CHECK_ERROR(load(index), "weight_map");
}

}  // namespace
}  // namespace shoal::data
