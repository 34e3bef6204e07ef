// Finding the table in a CSV file: its separator, its header, and where its rows start.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/files.h"

namespace shoal::detail::csv {

struct Layout {
  char separator = ',';
  bool has_header = false;
  bool has_index = false;          // the first column holds row labels
  std::vector<std::string> names;  // one for each cell of a row
  std::string_view body;           // from the first row of data to the end of the text
};

Layout find_layout(std::string_view text, const data::CsvOptions& options);

}  // namespace shoal::detail::csv
