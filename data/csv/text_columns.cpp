// A row of the wrong length is passed over here. The reader refuses it, in its turn among the file's errors.
#include "data/csv/text_columns.h"

#include <cmath>

#include "data/csv/cells.h"

namespace shoal::detail::csv {
namespace {

// The lengths of the runs of digits: {2, 2, 4} for 31.01.2024.
std::vector<int> digit_runs(std::string_view cell) {
  std::vector<int> runs;
  for (std::size_t i = 0; i < cell.size(); ++i) {
    if (!is_digit(cell[i])) continue;
    if (i == 0 || !is_digit(cell[i - 1])) runs.push_back(0);
    ++runs.back();
  }
  return runs;
}

}  // namespace

bool is_missing(std::string_view cell) {
  if (cell.empty() || cell == "?" || cell == "null" || is_missing_mark(cell)) return true;
  const std::optional<double> value = parse_plain_number(cell);
  return value && std::isnan(*value);
}

bool has_thousands_separators(std::string_view cell) {
  if (cell.find_first_not_of("+-0123456789.,' \u00A0\u202F") != cell.npos || cell.find('-', 1) != cell.npos)
    return false;
  const std::vector<int> runs = digit_runs(cell);
  return runs.size() > 1 && std::count(runs.begin() + 1, runs.end(), 3) > 0;
}

bool is_date(std::string_view cell) {
  const std::string_view day = cell.substr(0, cell.find_first_of(" T"));  // a time may follow
  const std::vector<int> runs = digit_runs(day);
  return day.find_first_not_of("0123456789.-/") == day.npos && runs.size() == 3 && runs[1] <= 2 &&
         !has_thousands_separators(cell);
}

std::vector<bool> find_text_columns(std::span<const std::string_view> rows, const Layout& layout) {
  std::vector<std::int64_t> lead(layout.names.size());  // of text over numbers
  std::vector<std::string_view> cells;
  std::vector<double> plain;
  for (const std::string_view row : rows) {
    Rows(row, layout.separator).next(cells, &plain);
    for (std::size_t i = 0; i < lead.size() && cells.size() >= lead.size(); ++i) {
      if (!std::isnan(plain[i])) {
        --lead[i];
      } else if (!is_missing(cells[i])) {
        lead[i] += parse_number(cells[i]) || has_thousands_separators(cells[i]) ? -1 : 1;
      }
    }
  }
  std::vector<bool> text;
  for (const std::int64_t each : lead) text.push_back(each > 0);
  return text;
}

Codes number_categories(std::span<const std::string_view> rows, const Layout& layout, std::size_t column,
                        std::vector<std::string>& values) {
  Codes codes;
  for (const std::string& value : values) codes.try_emplace(value);
  const std::ptrdiff_t known = std::ssize(values);
  std::vector<std::string_view> cells;
  for (const std::string_view row : rows) {
    Rows(row, layout.separator).next(cells);
    if (cells.size() < layout.names.size() || is_missing(cells[column])) continue;
    if (const auto [entry, added] = codes.try_emplace(unescaped(cells[column])); added) values.push_back(entry->first);
  }
  std::sort(values.begin() + known, values.end());
  for (std::size_t i = 0; i < values.size(); ++i) codes[values[i]] = i;
  return codes;
}

}  // namespace shoal::detail::csv
