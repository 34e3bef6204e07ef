// A log of numbers, such as the loss at each step, that TensorBoard opens.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "../engine/tensor.h"

namespace shoal::detail {
struct EventFile;
}

namespace shoal::data {

// Every rank may make one and add to it, and only rank 0's values are written. A value is in the file when add()
// returns, so a killed run loses none. Copies share the file, and threads may share one.
class ScalarLog {
 public:
  // Makes the folder. With an empty path the log does nothing.
  explicit ScalarLog(const std::filesystem::path& folder);

  void add(const std::string& name, double value, std::int64_t step) const;
  // A tensor of one element. It is read, which waits for its device, only if it will be written.
  void add(const std::string& name, const Tensor& value, std::int64_t step) const;

 private:
  std::shared_ptr<detail::EventFile> file_;
};

}  // namespace shoal::data
