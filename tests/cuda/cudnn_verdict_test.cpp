// The real cuDNN's verdict on the attention graphs that shoal builds, without a GPU. cuDNN is given a description of
// one instead, and goes as far as choosing an engine.
#include <dlfcn.h>
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "ops/cuda/attention_graph.h"

using shoal::detail::AttentionProblem;

namespace {

struct Gpu {
  int capability, processors, threads_per_processor, shared_kibibytes;
};
constexpr Gpu t4{75, 40, 1024, 64}, a100{80, 108, 2048, 163}, rtx4090{89, 128, 1536, 99}, h100{90, 132, 2048, 227};

// NVIDIA means this to be exported from a device, and does not document the format.
std::string description(const Gpu& gpu) {
  return fmt::format(
      R"({{"deviceName": "described", "deviceVer": {0}, "driverVer": 13000, "multiProcessorCount": {1}, "warpSize": 32,
      "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "regsPerBlock": 65536,
      "maxRegistersPerSM": 65536, "maxCtasPerSM": 16, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": {2},
      "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": {3}, "reservedSharedMemoryPerBlock": 1024,
      "totalGlobalMem": 17179869184, "l2CacheSize": 41943040, "smClockRateKHz": 1500000, "memClockRateKHz": 1500000,
      "pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1}})",
      gpu.capability * 10, gpu.processors, gpu.threads_per_processor, gpu.shared_kibibytes * 1024);
}

const char* setting(const char* name) {
  const char* value = std::getenv(name);
  REQUIRE_MESSAGE(value != nullptr, std::string(name), " is not set. Run this by meson test.");
  return value;
}

std::string refusal(const AttentionProblem& problem, const Gpu& gpu) {
  // cuDNN opens the driver to see that there is one. The toolkit's stub will do.
  static const void* const driver = dlopen(setting("SHOAL_DRIVER_STUB"), RTLD_NOW | RTLD_GLOBAL);
  REQUIRE(driver != nullptr);
  return shoal::detail::attention_refusal(problem, gpu.capability, description(gpu));
}

AttentionProblem parsed(const std::string& line) {
  std::istringstream words(line);
  AttentionProblem problem{};
  words >> problem.scale >> problem.causal >> problem.deterministic;
  for (AttentionProblem::Operand operand{};; problem.operands.push_back(operand)) {
    for (std::int64_t& size : operand.sizes) words >> size;
    for (std::int64_t& stride : operand.strides) words >> stride;
    if (!words) return problem;
  }
}

// From another process, since the logging runtime defines some of cuDNN's functions.
std::vector<std::string> problems_of_programs() {
  static_cast<void>(setting("SHOAL_ATTENTION_PROBLEMS"));
  std::FILE* program = popen("\"$SHOAL_ATTENTION_PROBLEMS\"", "r");
  REQUIRE(program != nullptr);
  std::vector<std::string> lines;
  for (std::array<char, 4096> line{}; std::fgets(line.data(), line.size(), program) != nullptr;)
    lines.emplace_back(line.data());
  REQUIRE(pclose(program) == 0);
  return lines;
}

AttentionProblem backward_pass(std::int64_t width) {
  const AttentionProblem::Operand operand{{2, 4, 64, width}, {256 * width, 64 * width, width, 1}};
  AttentionProblem problem{std::vector(9, operand), 0.125F, true, false};
  problem.operands[AttentionProblem::stats] = {{2, 4, 64, 1}, {256, 64, 1, 1}};
  return problem;
}

}  // namespace

TEST_CASE("cuDNN has an engine for each graph that shoal's attention builds") {
  const std::vector<std::string> lines = problems_of_programs();
  CHECK(lines.size() == 19);  // fewer, and a case is no longer fused
  for (const std::string& line : lines) {
    for (const Gpu& gpu : {a100, rtx4090, h100}) {
      INFO("sm_", gpu.capability, ": ", line);
      CHECK(refusal(parsed(line), gpu) == "");
    }
  }
}

TEST_CASE("cuDNN refuses a graph that is invalid, or too much for the GPU") {
  REQUIRE(refusal(backward_pass(64), rtx4090) == "");
  CHECK(refusal(backward_pass(64), t4) != "");
  CHECK(refusal(backward_pass(60), rtx4090) != "");
  CHECK(refusal(backward_pass(256), rtx4090) != "");
  CHECK(refusal(backward_pass(256), h100) == "");

  AttentionProblem transposed = backward_pass(64), mismatched = transposed;
  transposed.operands[AttentionProblem::key].strides = {16'384, 4096, 1, 64};
  CHECK(refusal(transposed, rtx4090) != "");
  mismatched.operands[AttentionProblem::value].sizes[2] = 32;
  CHECK(refusal(mismatched, rtx4090) != "");
}
