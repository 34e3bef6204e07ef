// TensorBoard's event file is a row of records, each a length, a protocol buffer and a checksum of both. The few fields
// that a scalar needs are spelled out here, by their numbers in TensorFlow's event.proto and summary.proto.
#include "data/scalar_log.h"

#include <unistd.h>

#include <array>
#include <bit>
#include <chrono>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>

#include "data/file.h"
#include "engine/runtime/task_context.h"

namespace shoal::detail {
namespace {

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

// CRC-32C, rotated and offset as the format asks.
std::string checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
  }
  return bytes_of(std::rotr(~crc, 15) + 0xA282EAD8U);
}

// Seven bits to a byte, the lowest first.
std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

// A field starts with its number, and three bits that tell how its value is stored.
std::string field(unsigned number, std::int64_t value) { return varint(number << 3U) + varint(value); }
std::string field(unsigned number, double value) { return varint(number << 3U | 1U) + bytes_of(value); }
std::string field(unsigned number, float value) { return varint(number << 3U | 5U) + bytes_of(value); }
std::string field(unsigned number, const std::string& bytes) {
  return varint(number << 3U | 2U) + varint(bytes.size()) + bytes;
}

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

std::string record(const std::string& fields) {
  const std::string event = field(1, now()) + fields, length = bytes_of(std::uint64_t{event.size()});
  return length + checksum(length) + event + checksum(event);
}

}  // namespace

struct EventFile {
  std::filesystem::path folder;
  std::mutex mutex;
  File file;  // opened by the first value, when it is known which rank this is

  void append(std::string records) {
    const std::lock_guard lock(mutex);
    if (!file) {
      // TensorBoard reads a folder's files in the order of their names.
      const auto name = fmt::format("events.out.tfevents.{:.6f}.{:08x}", now(), std::random_device()());
      file.reset(std::fopen((folder / name).c_str(), "wbxe"));
      check_call(file != nullptr, "create a file in the folder");
      records.insert(0, record(field(3, "brain.Event:2")));
    }
    if (std::fwrite(records.data(), 1, records.size(), file.get()) == records.size() && std::fflush(file.get()) == 0)
      return;
    const File broken = std::move(file);  // half a record would hide all that follow it, so they go to a new file
    check_call(false, "write the log");
  }
};

}  // namespace shoal::detail

namespace shoal::data {

using detail::field;

ScalarLog::ScalarLog(const std::filesystem::path& folder) {
  if (folder.empty()) return;
  file_ = std::make_shared<detail::EventFile>();
  file_->folder = absolute(folder);
  if (!detail::is_rank_zero()) return;
  detail::naming_file("ScalarLog", folder, [&] {
    std::error_code error;
    create_directories(folder, error);
    detail::require(!error, "cannot make the folder: {}", error.message());
    detail::check_call(access(folder.c_str(), W_OK) == 0, "write to the folder");
  });
}

void ScalarLog::add(const std::string& name, double value, std::int64_t step) const {
  if (!file_ || !detail::is_rank_zero()) return;
  detail::naming_file("ScalarLog::add", file_->folder, [&] {
    try {
      std::ignore = nlohmann::json(name).dump();
    } catch (const nlohmann::json::type_error&) {
      detail::fail("the name is not UTF-8, so TensorBoard could not read the log.");
    }
    const std::string scalar = field(1, name) + field(2, static_cast<float>(value));
    file_->append(detail::record(field(2, step) + field(5, field(1, scalar))));
  });
}

void ScalarLog::add(const std::string& name, const Tensor& value, std::int64_t step) const {
  detail::require(value.numel() == 1, "ScalarLog::add: \"{}\" is a tensor {}, and not one number.", name,
                  value.shape());
  if (file_ && detail::is_rank_zero()) add(name, value.item(), step);
}

}  // namespace shoal::data
