// Whole-file reads and all-or-nothing writes, on stdio and fsync.
#include "data/file.h"

#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <random>
#include <system_error>

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;

// Faulting a large buffer in page by page takes longer than copying the file into it.
void prefer_huge_pages(void* start, std::size_t size) {
  constexpr std::size_t huge_page = 2 << 20;
  if (std::align(huge_page, huge_page, start, size) != nullptr) madvise(start, size - size % huge_page, MADV_HUGEPAGE);
}

// How the names of this machine's temporary files start.
std::string temporary_prefix() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format(".shoal-{:016x}-", std::hash<std::string_view>()(host.data()));
}

// Removes the temporary files of writers that were killed. A living writer holds a lock on its own. Some shared file
// systems show a lock on one machine only, so another machine's file must also have lain untouched for a while.
void remove_abandoned(const fs::path& folder, const std::string& own_prefix) {
  // Listing a huge folder at every save would make filling it quadratic.
  static std::atomic<std::int64_t> saves_to_skip = 0;
  if (saves_to_skip-- > 0) return;
  std::int64_t entries = 0;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error), ++entries) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(".shoal-") || !name.ends_with(".tmp") || !entry->is_regular_file(ignored)) continue;
    const auto lately = fs::file_time_type::clock::now() - std::chrono::minutes(10);
    if (!name.starts_with(own_prefix) && entry->last_write_time(ignored) > lately) continue;
    const File file(std::fopen(entry->path().c_str(), "re"));
    if (file && flock(fileno(file.get()), LOCK_SH | LOCK_NB) == 0) fs::remove(entry->path(), ignored);
  }
  saves_to_skip = entries / 500;
}

}  // namespace

void check_call(bool succeeded, std::string_view action) {
  if (succeeded) return;
  const int cause = errno;
  fail("cannot {}: {}", action, std::generic_category().message(cause));
}

std::string read_file(const fs::path& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  check_call(file != nullptr, "open the file");
  std::error_code no_size;  // a pipe has none
  const auto size = fs::file_size(path, no_size);
  std::string bytes;
  bytes.reserve(no_size ? 1 << 16 : size + 1);
  prefer_huge_pages(bytes.data(), bytes.capacity());
  bytes.resize(bytes.capacity());
  std::size_t used = 0;
  while ((used += std::fread(&bytes[used], 1, bytes.size() - used, file.get())) == bytes.size()) {
    bytes.resize(2 * used);
  }
  check_call(std::ferror(file.get()) == 0, "read the file");
  bytes.resize(used);
  return bytes;
}

std::string excerpt(std::string_view text) {
  std::size_t length = std::min<std::size_t>(text.size(), 60);
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;  // whole UTF-8 characters
  std::string shown(text.substr(0, length));
  std::ranges::replace_if(
      shown, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return fmt::format("\"{}{}\"", shown, length < text.size() ? "..." : "");
}

AtomicFile::AtomicFile(const fs::path& path) {
  std::error_code error;
  const fs::file_status old = fs::status(path, error);
  require(!fs::exists(old) || fs::is_regular_file(old), "it is a folder or a device. Give the name of a file.");
  // Through a symbolic link it is the file that is replaced, not the link.
  target_ = fs::exists(old) ? fs::canonical(path, error) : fs::absolute(path, error);
  require(!error && target_.has_filename(), "it is not the name of a file");
  const std::string prefix = temporary_prefix();
  remove_abandoned(target_.parent_path(), prefix);
  do {
    temporary_ = target_.parent_path() / fmt::format("{}{}-{:08x}.tmp", prefix, getpid(), std::random_device()());
    file_.reset(std::fopen(temporary_.c_str(), "wbxe"));
    check_call(file_ != nullptr, "create a file in its folder");
    flock(fileno(file_.get()), LOCK_EX);               // where there are no locks, nothing is removed either
  } while (!fs::exists(temporary_, error) && !error);  // another save took it for abandoned before it was locked
  if (fs::exists(old)) fs::permissions(temporary_, old.permissions(), error);
}

AtomicFile::~AtomicFile() {
  std::error_code ignored;
  if (!temporary_.empty()) fs::remove(temporary_, ignored);
}

void AtomicFile::write(std::string_view bytes) {
  check_call(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size(),
             "write the file");
}

void AtomicFile::commit() {
  check_call(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0, "write the file");
  check_call(std::rename(temporary_.c_str(), target_.c_str()) == 0, "replace the file");
  temporary_.clear();
  // The new name survives a power cut once the folder is synced. Not every file system can do that.
  if (const File folder{std::fopen(target_.parent_path().c_str(), "re")}) fsync(fileno(folder.get()));
}

}  // namespace shoal::detail
