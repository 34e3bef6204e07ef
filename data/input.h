// Reading a file a part at a time, so that it need not fit in memory beside what is made from it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/file.h"

struct z_stream_s;

namespace shoal::detail {

// Bytes that any thread may read at any place.
class Input {
 public:
  // A pipe can be read only once, so its bytes are kept in memory.
  static Input open(const std::filesystem::path& path);
  explicit Input(std::string bytes) : bytes_(std::move(bytes)), size_(bytes_.size()) {}

  std::size_t size() const { return size_; }
  // An Error if the bytes are not all there.
  void read(std::size_t offset, std::span<char> to) const;
  // Up to `count` bytes.
  std::string text(std::size_t offset, std::size_t count) const;

 private:
  File file_;
  std::string bytes_;
  std::size_t size_;
};

enum class Packing { none, gzip, deflate };

// Reads a stretch of an Input in order, and unpacks it on the way.
class Reader {
 public:
  // All of it, gzipped or not.
  explicit Reader(const Input& input);
  Reader(const Input& input, std::size_t offset, std::size_t count, Packing packing = Packing::none);

  // Fills `to`, unless the bytes end first. Returns how many there were.
  std::size_t read(std::span<char> to);
  // Up to `count` bytes. Memory follows what is really there.
  std::string text(std::size_t count);
  // No more bytes than these are left. Without packing, exactly these.
  std::size_t most_left() const;
  bool is_packed() const { return packing_ != Packing::none; }

  // Keeps the CRC-32 of all that is read from here on.
  void start_checksum() { checksum_ = 0; }
  std::optional<std::uint32_t> checksum() const { return checksum_; }

 private:
  std::size_t unpack(std::span<char> to);

  struct EndInflate {
    void operator()(z_stream_s* stream) const;
  };
  const Input* input_;
  std::size_t offset_, left_;  // of the bytes that have not been fetched
  Packing packing_;
  std::unique_ptr<z_stream_s, EndInflate> stream_;
  std::vector<char> fetched_;
  bool ended_ = false;
  std::optional<std::uint32_t> checksum_;
};

// All the bytes of a file or a pipe, gzipped or not.
std::string read_unpacked(const std::filesystem::path& path);

}  // namespace shoal::detail
