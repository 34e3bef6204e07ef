// shoal-trace: merges saved traces, prints their summary, and turns them into a report.
#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "parallel/trace/files.h"
#include "parallel/trace/profile.h"

using namespace shoal::detail;

int main(int argc, char** argv) {
  CLI::App app("Prints the summary of a .json trace. The traces of a job's several processes are merged first.");
  std::vector<std::string> inputs;
  std::string output;
  app.add_option("traces", inputs, ".json traces, one for each process")->required();
  app.add_option("-o,--output", output, "also save them as one .html report or .json trace");
  CLI11_PARSE(app, argc, argv);
  try {
    std::vector<Recording> parts;
    for (const std::string& input : inputs) parts.push_back(read_trace(input));
    const Recording whole = merge(std::move(parts));
    if (!output.empty()) write_trace(whole, output);
    fmt::print("{}", summary_of(whole));
  } catch (const std::exception& error) {
    fmt::print(stderr, "shoal-trace: {}\n", error.what());
    return 1;
  }
}
