// Tables from CSV and similar files. docs/tables.md describes what is accepted.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "../../engine/tensor.h"

namespace shoal::data {

// A numeric table. Without a header the columns are named "0", "1" and so on.
struct Table {
  std::vector<std::string> columns;
  Tensor values;  // rows x columns
};
// The values of each text column, under its name. A cell is read as its index among them.
using Categories = std::map<std::string, std::vector<std::string>>;
// What is not given of the layout is found from the file.
struct CsvOptions {
  std::vector<std::string> columns{};  // the ones to read, in this order; the others may hold text
  std::optional<char> separator{};     // ' ' stands for any run of spaces and tabs
  std::optional<char> decimal{};       // '.' or ','
  std::optional<bool> header{};        // whether the table's first row names the columns
  DType dtype = DType::float32;        // or float64
  bool keep_missing = false;           // an empty cell, NA and the like are read as NaN
  Categories* categories = nullptr;    // gets the text columns' values, sorted, after any that it holds already
};
// Any other cell that is not a finite number is an Error with its line and column.
Table read_csv(const std::filesystem::path& path, const CsvOptions& options = {});

}  // namespace shoal::data
