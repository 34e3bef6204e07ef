// Cutting CSV text into rows and cells, and reading a cell as a number.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::detail::csv {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

// std::from_chars, with a short cut for what most cells are. Up to 15 digits and a power of ten are both exact doubles,
// so their quotient is rounded correctly.
inline std::from_chars_result scan_number(const char* first, const char* last, double& value) {
  static constexpr std::array powers{1e0, 1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                     1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};
  const bool negative = first != last && *first == '-';
  const char* at = first + (negative ? 1 : 0);
  std::uint64_t digits = 0;
  const auto take_digits = [&] {
    const char* start = at;
    for (; at != last && is_digit(*at); ++at) digits = 10 * digits + static_cast<std::uint64_t>(*at - '0');
    return static_cast<std::size_t>(at - start);
  };
  const std::size_t whole = take_digits();
  if (at != last && *at == '.') ++at;
  const std::size_t decimals = take_digits();
  if (whole == 0 || whole + decimals > 15 || (at != last && (*at == 'e' || *at == 'E'))) {
    return std::from_chars(first, last, value);
  }
  value = static_cast<double>(digits) / powers[decimals] * (1 - 2 * static_cast<int>(negative));
  return {at, std::errc()};
}

// Reads rows from text whose lines end in \n or \r\n. Cells are views of the text, without the quotes
// and blanks around them. The separator ' ' stands for any run of blanks.
class Rows {
 public:
  Rows(std::string_view text, char separator)
      : at_(text.data()), end_(text.data() + text.size()), separator_(separator) {}

  bool done() const { return at_ == end_; }
  std::string_view rest() const { return {at_, end_}; }

  // `values`, if given, gets each cell's value where it is a plain number such as -1.5e3, and NaN elsewhere. Reading
  // such a number finds the cell's end too, which saves a pass over its characters.
  void next(std::vector<std::string_view>& cells, std::vector<double>* values = nullptr) {
    cells.clear();
    if (values != nullptr) values->clear();
    for (bool more = true; more;) {
      at_ = after_blanks(at_);
      if (const char* first = at_; values != nullptr && pass_number(values->emplace_back())) {
        cells.emplace_back(first, at_);
      } else {
        cells.push_back(at_ != end_ && *at_ == '"' ? quoted_cell() : plain_cell());
      }
      if (separator_ == ' ') at_ = after_blanks(at_);
      more = at_ != end_ && *at_ != '\n';
      if (at_ != end_ && (!more || separator_ != ' ')) ++at_;
    }
  }

  // Passes over a row and returns its text. Only a row with a quote has to be cut up to find its end.
  std::string_view skip(std::vector<std::string_view>& scratch) {
    const char* start = at_;
    const std::string_view line = rest().substr(0, rest().find('\n'));
    if (line.find('"') == std::string_view::npos) {
      at_ += std::min(line.size() + 1, rest().size());
    } else {
      next(scratch);
    }
    return {start, at_};
  }

 private:
  bool is_blank(char c) const { return c == ' ' || c == '\r' || (c == '\t' && separator_ != '\t'); }
  const char* after_blanks(const char* from) const {
    while (from != end_ && is_blank(*from)) ++from;
    return from;
  }
  bool ends_cell(const char* at) const {
    return at == end_ || *at == separator_ || *at == '\n' || (separator_ == ' ' && is_blank(*at));
  }
  std::string_view trimmed(const char* first, const char* last) const {
    while (first != last && is_blank(*first)) ++first;
    while (first != last && is_blank(last[-1])) --last;
    return {first, last};
  }

  bool pass_number(double& value) {
    const auto [last, error] = scan_number(at_, end_, value);
    const bool whole_cell = error == std::errc() && ends_cell(last);
    if (whole_cell) at_ = last;
    if (!whole_cell) value = std::numeric_limits<double>::quiet_NaN();
    return whole_cell;
  }

  std::string_view plain_cell() {
    const char* first = at_;
    const char* last = first;
    while (!ends_cell(last)) ++last;
    at_ = last;
    return trimmed(first, last);
  }

  // A quote that does not close at the end of a cell is an ordinary character, and swallows no rows.
  std::string_view quoted_cell() {
    const char* close = std::find(at_ + 1, end_, '"');
    while (end_ - close > 1 && close[1] == '"') close = std::find(close + 2, end_, '"');
    if (close == end_) return plain_cell();
    const char* after = separator_ == ' ' ? close + 1 : after_blanks(close + 1);
    if (!ends_cell(after)) return plain_cell();
    const std::string_view cell = trimmed(at_ + 1, close);
    at_ = after;
    return cell;
  }

  const char* at_;
  const char* end_;
  char separator_;
};

struct Number {
  double value;
  bool decimal_comma;
};

inline std::optional<double> parse_plain_number(std::string_view text) {
  double value = 0;
  const auto [end, error] = scan_number(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// Takes a decimal point or comma, and a plus or a typographic minus in front.
inline std::optional<Number> parse_number(std::string_view cell) {
  if (const auto value = parse_plain_number(cell)) return Number{*value, false};
  constexpr std::string_view minus = "\u2212";
  const bool negative = cell.starts_with(minus);
  if (negative || cell.starts_with('+')) {
    cell.remove_prefix(negative ? minus.size() : 1);
    if (cell.starts_with('-')) return std::nullopt;
  }
  std::array<char, 64> respelled;
  const std::size_t comma = cell.find(',');
  if (comma != std::string_view::npos) {
    if (cell.size() > respelled.size() || comma + 1 == cell.size() || !is_digit(cell[comma + 1])) return std::nullopt;
    std::ranges::copy(cell, respelled.begin());
    respelled[comma] = '.';
    cell = {respelled.data(), cell.size()};
  }
  const auto value = parse_plain_number(cell);
  if (!value) return std::nullopt;
  return Number{negative ? -*value : *value, comma != std::string_view::npos};
}

inline bool is_missing_mark(std::string_view cell) {
  constexpr std::array<std::string_view, 5> marks{"NA", "N/A", "n/a", "#N/A", "NULL"};
  return std::ranges::count(marks, cell) > 0;
}

// A cell's text, with each doubled quote made single.
inline std::string unescaped(std::string_view cell) {
  std::string text;
  for (std::size_t i = 0; i < cell.size(); i += cell.substr(i).starts_with("\"\"") ? 2 : 1) text += cell[i];
  return text;
}

// The line, from 1, on which `part` of `text` starts.
inline std::ptrdiff_t line_of(std::string_view text, std::string_view part) {
  return 1 + std::ranges::count(text.substr(0, static_cast<std::size_t>(part.data() - text.data())), '\n');
}

}  // namespace shoal::detail::csv
