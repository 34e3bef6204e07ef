// The real plug-in and NVIDIA's own libraries, where they can see no GPU.
#include <fstream>
#include <iterator>

#include "tests/check.h"

using namespace shoal;

namespace {

bool cublas_is_loaded() {
  std::ifstream maps("/proc/self/maps");
  return std::string(std::istreambuf_iterator(maps), {}).find("libcublas") != std::string::npos;
}

}  // namespace

TEST_CASE("work on the CPU loads no CUDA library") {
  set_tf32(true);
  CHECK(sum(matmul(ones({2, 3}), ones({3, 2}))).item() == 12);
  CHECK(!cublas_is_loaded());
}

TEST_CASE("without a GPU the list is empty, and asking for one says why") {
  CHECK(cuda_devices().empty());
  CHECK(cublas_is_loaded());
  const std::string message = test::error_of([] { ones({1}, {.device = "cuda:0"}); });
  CAPTURE(message);
  CHECK(message.starts_with("cuda:0 is not available"));
  CHECK((message.find("NVIDIA driver") != std::string::npos ||
         message.find("cudaGetDeviceCount failed") != std::string::npos));
}
