// Making sure that the points and commas in a table's numbers are decimal marks.
#pragma once

#include <optional>
#include <string_view>

#include "data/csv/cells.h"
#include "data/file.h"

namespace shoal::detail::csv {

// The first cell seen with one decimal mark, and whether any cell rules out that it marks thousands.
struct Mark {
  std::string_view first;
  bool surely_decimal = false;

  void note(std::string_view cell, char mark) {
    if (!surely_decimal) examine(cell, mark);
  }
  void examine(std::string_view cell, char mark) {
    const std::size_t at = cell.find(mark);
    if (at == std::string_view::npos) return;
    if (first.empty()) first = cell;
    const std::size_t start = cell.find_first_of("0123456789");
    const bool like_thousands = start < at && at - start <= 3 && cell[start] != '0' && cell.size() == at + 4 &&
                                std::ranges::all_of(cell.substr(at + 1), is_digit);
    surely_decimal = !like_thousands;
  }
  void add(const Mark& later) {
    if (first.empty()) first = later.first;
    surely_decimal = surely_decimal || later.surely_decimal;
  }
};

// 1,234 is a thousand times more in one country than in another, so the file has to settle which it is.
inline void check_marks(const Mark& point, const Mark& comma, std::optional<char> decimal, char separator,
                        std::string_view text) {
  const auto place = [&](std::string_view cell) {
    return fmt::format("{} on line {}", excerpt(cell), line_of(text, cell));
  };
  if (decimal) {
    const Mark& other = *decimal == '.' ? comma : point;
    if (other.first.empty()) return;
    fail("the decimal mark is given as '{}' but there is {}. Save the file without thousands separators.", *decimal,
         place(other.first));
  }
  if (!point.first.empty() && !comma.first.empty()) {
    fail("{} has a point but {} has a comma. Save the file with one decimal mark and no thousands separators.",
         place(point.first), place(comma.first));
  }
  // Semicolons are what spreadsheets write where the comma is the decimal mark.
  const Mark& unexpected = separator == ';' ? point : comma;
  if (!unexpected.first.empty() && !unexpected.surely_decimal) {
    fail(
        "{} may have a decimal mark or a thousands separator, and no other cell tells. Set the decimal option to '{}' "
        "if it is a decimal mark. If it is not, save the file without thousands separators.",
        place(unexpected.first), separator == ';' ? '.' : ',');
  }
}

}  // namespace shoal::detail::csv
