// Tables from CSV and similar files. docs/tables.md describes what is accepted.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "../../engine/tensor.h"

namespace shoal::data {

// A numeric table. Without a header the columns are named "0", "1" and so on.
struct Table {
  std::vector<std::string> columns;
  Tensor values;  // float32, rows x columns
};
// What is not given is found from the file.
struct CsvOptions {
  std::vector<std::string> columns{};  // the ones to read, in this order; the others may hold text
  std::optional<char> separator{};     // ' ' stands for any run of spaces and tabs
  std::optional<char> decimal{};       // '.' or ','
  std::optional<bool> header{};        // whether the table's first row names the columns
};
// A cell that is not a finite number is an Error with its line and column.
Table read_csv(const std::filesystem::path& path, const CsvOptions& options = {});

}  // namespace shoal::data
