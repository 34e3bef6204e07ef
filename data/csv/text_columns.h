// What a cell is when it is not a number, and reading a column of text as categories.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "data/csv/layout.h"

namespace shoal::detail::csv {

bool is_missing(std::string_view cell);
// These two judge a cell that parse_number refuses.
bool has_thousands_separators(std::string_view cell);
bool is_date(std::string_view cell);

// For each column, whether it has more cells of text than numbers. So a slip in a column of numbers stays an error.
std::vector<bool> find_text_columns(std::span<const std::string_view> rows, const Layout& layout);

// Appends to `values` those of the column that it lacks, sorted. Returns the index of each.
using Codes = std::unordered_map<std::string, std::size_t>;
Codes number_categories(std::span<const std::string_view> rows, const Layout& layout, std::size_t column,
                        std::vector<std::string>& values);

}  // namespace shoal::detail::csv
