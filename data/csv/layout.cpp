// The layout is judged from the first rows. A row that may be data is never passed over as a title:
// in doubt it goes to the body, where a wrong cell is an error that names it.
#include "data/csv/layout.h"

#include <compare>
#include <map>
#include <span>
#include <utility>

#include "data/csv/cells.h"
#include "data/file.h"

namespace shoal::detail::csv {
namespace {

constexpr std::size_t sample_size = 200;  // rows

struct Row {
  std::string_view from;                // the text from this row on
  std::string_view after;               // and from the next
  std::vector<std::string_view> cells;  // without the empty ones at the end
  std::size_t padded_width = 0;         // with them
  std::size_t numbers = 0;
  bool after_blank = false;
  bool comment = false;

  std::size_t width() const { return cells.size(); }
};

// How surely a row is one of data. In both scores, a later member only breaks a tie.
struct RowScore {
  std::size_t rows_as_wide = 0;
  std::size_t numbers = 0;

  auto operator<=>(const RowScore&) const = default;
};

// How well a separator cuts the text.
struct SeparatorScore {
  bool only_numbers = false;  // in the typical row and in the last
  bool header_fits = false;   // a row of names is as wide as the data
  std::size_t numbers = 0;    // in the rows of the table's width

  auto operator<=>(const SeparatorScore&) const = default;
};

// A missing value counts, so that a row of them is not taken for a header.
bool stands_for_number(std::string_view cell) { return parse_number(cell) || is_missing_mark(cell); }

// The first rows as one separator cuts them.
struct Sample {
  Sample(std::string_view text, char separator) : separator(separator) {
    Rows reader(text, separator);
    for (bool after_blank = false; !reader.done() && rows.size() < sample_size;) {
      Row row;
      row.from = reader.rest();
      row.comment = row.from.starts_with("# ");  // numpy.savetxt writes its header so
      if (row.comment) reader = Rows(row.from.substr(2), separator);
      reader.next(row.cells);
      row.after = reader.rest();
      row.padded_width = row.width();
      while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
      row.after_blank = std::exchange(after_blank, row.cells.empty());
      row.numbers = row.comment ? 0 : static_cast<std::size_t>(std::ranges::count_if(row.cells, stands_for_number));
      numbers += row.numbers;
      if (!row.cells.empty()) rows.push_back(std::move(row));
    }
    find_typical();
  }

  // The first row with the commonest width and, at that width, the most numbers: surely a row of data.
  void find_typical() {
    std::map<std::size_t, std::size_t> votes;
    for (const Row& row : rows) votes[row.width()] += row.numbers > 0 || numbers == 0 ? 1 : 0;
    const auto score = [&](const Row& row) {
      return RowScore{.rows_as_wide = votes[row.width()], .numbers = row.numbers};
    };
    typical = static_cast<std::size_t>(std::ranges::max_element(rows, {}, score) - rows.begin());
  }

  bool fits(const Row& row) const {
    return row.width() >= rows[typical].width() && row.width() <= rows[typical].padded_width;
  }

  // If no cell reads as a number, a row of bare words is the header, so that the error can name the first bad cell.
  SeparatorScore score() const {
    if (rows.empty()) return {};
    if (width() > 1 && rows[typical].numbers == width() && rows.back().numbers == width())
      return {.only_numbers = true};
    const std::string_view foreign = numbers > 0 ? ";\t" : ";\t0123456789";
    const auto is_name = [&](std::string_view cell) { return cell.find_first_of(foreign) == std::string_view::npos; };
    const auto is_header = [&](const Row& row) {
      return row.width() > 1 && row.numbers == 0 && fits(row) && std::ranges::all_of(row.cells, is_name) &&
             (numbers > 0 || fits(rows.back()));
    };
    std::size_t in_table = 0;
    for (const Row& row : rows) in_table += row.width() == width() ? row.numbers : 0;
    return {.header_fits = std::ranges::any_of(rows, is_header), .numbers = in_table};
  }
  std::size_t width() const { return rows[typical].width(); }

  // The table's first row, header or not. What is above it is a title.
  std::size_t first_row() const {
    std::size_t first = typical;
    for (std::size_t i = 0; i < typical; ++i) {
      const Row& row = rows[i];
      // The words of a title can be as many as the columns, and so can the cells of a block of details.
      const bool after_title = row.after_blank || separator == ' ' || row.width() == 1 || rows[first].comment;
      const bool header = fits(row) && row.numbers == 0 && after_title && (!row.comment || rows[first].comment);
      if (header || (first == typical && (fits(row) || 2 * row.numbers > row.width()))) first = i;
    }
    return first;
  }

  char separator;
  std::vector<Row> rows;
  std::size_t numbers = 0;
  std::size_t typical = 0;
};

Sample best_sample(std::string_view text, std::optional<char> separator) {
  if (separator) return {text, *separator};
  Sample best(text, '\t');
  for (const char other : {';', ',', '|', ' '}) {
    if (Sample sample(text, other); sample.score() > best.score()) best = std::move(sample);
  }
  return best;
}

// pandas names the columns of a bare array 0, 1, 2, and so on. Above whole numbers that could be data.
bool is_numbered_header(const Row& row, const Row& below) {
  const std::size_t first = row.cells[0].empty() ? 1 : 0;
  for (std::size_t i = first; i < row.width(); ++i) {
    if (row.cells[i] != std::to_string(i - first)) return false;
  }
  const auto has_fraction = [](std::string_view cell) { return cell.find_first_of(".,") != std::string_view::npos; };
  return first == 1 || (row.width() > 1 && std::ranges::all_of(below.cells, has_fraction));
}

bool is_header(const Sample& sample, std::size_t index) {
  const Row& row = sample.rows[index];
  if (row.numbers == 0 || (row.numbers < row.width() && 2 * row.numbers < sample.rows[sample.typical].numbers)) {
    return true;
  }
  return index + 1 < sample.rows.size() && is_numbered_header(row, sample.rows[index + 1]);
}

std::vector<std::string> names_in(const Row& row) {
  std::vector<std::string> names;
  for (const std::string_view cell : row.cells) names.push_back(unescaped(cell));
  return names;
}

// Whether the first cells from row `first` on are words, or count up from 0 or 1.
bool starts_with_labels(const Sample& sample, std::size_t first) {
  const std::size_t base = sample.rows[first].cells[0] == "1" ? 1 : 0;
  for (std::size_t i = first; i < std::min(sample.rows.size(), first + 5); ++i) {
    const std::string_view cell = sample.rows[i].cells[0];
    if (parse_number(cell) && cell != std::to_string(base + i - first)) return false;
  }
  return true;
}

// The table has no header of its own width. Is the line right above it a header of all columns but an
// index, as R and pandas print one? If not it must be a title.
bool has_header_without_index(std::string_view text, const Sample& sample, std::size_t first, bool separator_given) {
  const Row& row = sample.rows[first];
  const Row& above = sample.rows[first - 1];
  if (above.width() == 1) {
    const auto whole = [](std::string_view cell) { return cell.find_first_not_of("-0123456789") == cell.npos; };
    const auto like_fraction = [&](const Row& other) {
      return other.width() <= 2 && std::ranges::all_of(other.cells, whole);
    };
    require(separator_given || sample.separator != ',' || row.width() != 2 ||
                !std::ranges::all_of(std::span(sample.rows).subspan(first), like_fraction),
            "line {} could be two columns under a title, or one with a decimal comma. Give the separator: ',' for two "
            "columns, ';' for one.",
            line_of(text, row.from));
    return false;
  }
  const bool one_short = above.width() + 1 == row.width() && above.numbers == 0;
  if (one_short && sample.separator != ',' && starts_with_labels(sample, first)) return true;
  require(
      sample.separator == ' ',
      "line {} has {} names but line {} has {} cells. Quote a name that holds the separator; if the line is a title, "
      "put a blank line under it.",
      line_of(text, above.from), above.width(), line_of(text, row.from), row.width());
  return false;
}

}  // namespace

Layout find_layout(std::string_view text, const data::CsvOptions& options) {
  const Sample sample = best_sample(text, options.separator);
  require(!sample.rows.empty(), "the file is empty");
  const std::size_t first = sample.first_row();
  const Row& row = sample.rows[first];
  Layout layout{sample.separator, options.header.value_or(is_header(sample, first)), false, {}, row.from};
  if (layout.has_header) {
    layout.names = names_in(row);
    layout.body = row.after;
  } else if (first > 0 && !row.after_blank && !sample.rows[first - 1].comment && !options.header &&
             has_header_without_index(text, sample, first, options.separator.has_value())) {
    layout.has_header = true;
    layout.names = names_in(sample.rows[first - 1]);
    layout.names.emplace(layout.names.begin());
  }
  if (!layout.has_header) layout.names.resize(sample.width());
  if (!layout.has_header && first == 0) layout.body = text;  // the empty rows above may be missing values
  // "Unnamed: 0" is what an index is called once pandas has read the file and saved it again.
  layout.has_index =
      layout.has_header && layout.names.size() > 1 && (layout.names[0].empty() || layout.names[0] == "Unnamed: 0");
  for (std::size_t i = layout.has_index ? 1 : 0; i < layout.names.size(); ++i) {
    if (layout.names[i].empty()) layout.names[i] = std::to_string(i);
  }
  return layout;
}

}  // namespace shoal::detail::csv
