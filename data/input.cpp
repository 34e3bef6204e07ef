// Partial reads on pread, and unpacking on zlib.
#include "data/input.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace shoal::detail {
namespace {

constexpr std::size_t step = 1 << 16;

bool is_gzipped(const Input& input) { return input.text(0, 2) == "\x1F\x8B"; }

}  // namespace

Input Input::open(const std::filesystem::path& path) {
  std::error_code no_size;
  if (std::filesystem::file_size(path, no_size) == 0 || no_size) return Input(read_file(path));
  Input input("");
  input.file_.reset(std::fopen(path.c_str(), "rbe"));
  check_call(input.file_ != nullptr, "open the file");
  // By now the name may belong to a newer file.
  const off_t size = lseek(fileno(input.file_.get()), 0, SEEK_END);
  check_call(size >= 0, "read the file");
  input.size_ = static_cast<std::size_t>(size);
  return input;
}

void Input::read(std::size_t offset, std::span<char> to) const {
  require(offset <= size_ && to.size() <= size_ - offset, "the file is cut short or damaged");
  if (!file_) return static_cast<void>(bytes_.copy(to.data(), to.size(), offset));
  while (!to.empty()) {
    const ssize_t count = pread(fileno(file_.get()), to.data(), to.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    check_call(count >= 0, "read the file");
    require(count > 0, "the file was cut short after it was opened");
    offset += static_cast<std::size_t>(count);
    to = to.subspan(static_cast<std::size_t>(count));
  }
}

std::string Input::text(std::size_t offset, std::size_t count) const {
  offset = std::min(offset, size_);
  std::string bytes(std::min(count, size_ - offset), '\0');
  read(offset, bytes);
  return bytes;
}

void Reader::EndInflate::operator()(z_stream* stream) const { inflateEnd(std::unique_ptr<z_stream>(stream).get()); }

Reader::Reader(const Input& input)
    : Reader(input, 0, input.size(), is_gzipped(input) ? Packing::gzip : Packing::none) {}

Reader::Reader(const Input& input, std::size_t offset, std::size_t count, Packing packing)
    : input_(&input), offset_(offset), left_(count), packing_(packing) {
  require(offset <= input.size() && count <= input.size() - offset, "the file is cut short or damaged");
  if (!is_packed()) return;
  stream_.reset(new z_stream{});
  require(inflateInit2(stream_.get(), packing == Packing::gzip ? 16 + MAX_WBITS : -MAX_WBITS) == Z_OK,
          "zlib cannot start");
}

std::size_t Reader::most_left() const {
  constexpr std::size_t best_ratio = 1032;  // of deflate; zlib itself may hold a few bytes more
  return is_packed() ? (left_ + stream_->avail_in + 16) * best_ratio : left_;
}

std::size_t Reader::read(std::span<char> to) {
  const std::size_t count = is_packed() ? unpack(to) : std::min(to.size(), left_);
  if (!is_packed()) {
    input_->read(offset_, to.first(count));
    offset_ += count;
    left_ -= count;
  }
  if (checksum_ && count > 0) checksum_ = crc32_z(*checksum_, reinterpret_cast<const Bytef*>(to.data()), count);
  return count;
}

std::size_t Reader::unpack(std::span<char> to) {
  std::size_t done = 0;
  while (done < to.size() && !ended_) {
    if (stream_->avail_in == 0) {
      fetched_.resize(std::min(step, left_));
      input_->read(offset_, fetched_);
      offset_ += fetched_.size();
      left_ -= fetched_.size();
      stream_->next_in = reinterpret_cast<Bytef*>(fetched_.data());
      stream_->avail_in = static_cast<uInt>(fetched_.size());
    }
    const std::size_t room = std::min(to.size() - done, std::size_t{1} << 30);
    stream_->next_out = reinterpret_cast<Bytef*>(&to[done]);
    stream_->avail_out = static_cast<uInt>(room);
    const int status = inflate(stream_.get(), Z_NO_FLUSH);
    require(status == Z_OK || status == Z_STREAM_END, "the compressed data is {}. Fetch the file again.",
            status == Z_BUF_ERROR ? "cut short" : "damaged");
    done += room - stream_->avail_out;
    if (status != Z_STREAM_END) continue;
    ended_ = packing_ != Packing::gzip || left_ + stream_->avail_in == 0;  // a gzip file may have several members
    inflateReset(stream_.get());
  }
  return done;
}

std::string Reader::text(std::size_t count) {
  std::string bytes;
  for (bool more = true; more && bytes.size() < count;) {
    const std::size_t used = bytes.size(), wanted = std::min(count - used, step);
    bytes.resize(used + wanted);
    bytes.resize(used + read(std::span(bytes).subspan(used)));
    more = bytes.size() == used + wanted;
  }
  return bytes;
}

std::string read_unpacked(const std::filesystem::path& path) {
  std::string bytes = read_file(path);
  if (!bytes.starts_with("\x1F\x8B")) return bytes;
  const Input packed(std::move(bytes));
  return Reader(packed).text(std::string::npos);
}

}  // namespace shoal::detail
