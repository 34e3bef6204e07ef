// ScalarLog's records, byte by byte, and who writes them.
#include "tests/check.h"
#include "tests/scratch.h"

namespace shoal::data {
namespace {

using namespace std::string_literals;

// The events of the folder's only file, each without its time.
std::vector<std::string> events_in(const std::filesystem::path& folder) {
  const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(folder), {});
  REQUIRE(files.size() == 1);
  CHECK(files[0].filename().string().starts_with("events.out.tfevents."));
  const std::string bytes = bytes_of(files[0]);
  CHECK(bytes.starts_with("\x18\0\0\0\0\0\0\0\xA3\x7F\x4B\x22"s));  // a length of 24, and TensorBoard's checksum of it
  std::vector<std::string> events;
  for (std::size_t at = 0; at < bytes.size(); at += 16 + bytes[at])
    events.push_back(bytes.substr(at + 21, bytes[at] - 9));
  return events;
}

TEST_CASE("a value is in the file as soon as it is added") {
  const Scratch folder;
  const ScalarLog log(folder / "runs/first");
  log.add("loss", 1.5, 300);
  log.add("é", tensor({-2}), 1);
  CHECK(events_in(folder / "runs/first") == std::vector{"\x1A\15brain.Event:2"s,
                                                        "\x10\xAC\2\x2A\15\n\13\n\4loss\x15\0\0\xC0\x3F"s,
                                                        "\x10\1\x2A\13\n\11\n\2é\x15\0\0\0\xC0"s});
}

TEST_CASE("only rank 0 writes, whether the ranks share a log or each makes one") {
  const Scratch folder;
  const ScalarLog shared(folder / "shared");
  parallel::spawn(cpu_devices(3), [&](const parallel::ProcessGroup& group) {
    shared.add("rank", group.rank(), 1);
    ScalarLog(folder / "own").add("rank", group.rank(), 1);
  });
  for (const char* name : {"shared", "own"}) {
    const std::vector<std::string> events = events_in(folder / name);
    CHECK(events.size() == 2);
    CHECK(events.back().ends_with("rank\x15\0\0\0\0"s));
  }
}

TEST_CASE("a log says at once what it cannot write") {
  const Scratch folder;
  CHECK_ERROR(ScalarLog(folder.holding("") / "runs"), "file/runs", "cannot make the folder");
  CHECK_ERROR(ScalarLog(folder / "runs").add("loss", ones({2}), 1), "\"loss\" is a tensor [2]");
  CHECK_ERROR(ScalarLog(folder / "runs").add("\xE9", 1, 1), "UTF-8");
  CHECK_NOTHROW(ScalarLog("").add("loss", 1, 1));
}

}  // namespace
}  // namespace shoal::data
