// read_csv: one quick pass finds the rows, then blocks of them are converted side by side.
#include <fmt/ranges.h>
#include <iconv.h>
#include <strings.h>

#include <cmath>
#include <exception>
#include <memory>
#include <span>

#include "data/csv/cells.h"
#include "data/csv/layout.h"
#include "data/file.h"
#include "data/parse.h"
#include "engine/cpu/threads.h"
#include "engine/tensor_impl.h"

namespace shoal::detail::csv {
namespace {

using Cells = std::vector<std::string_view>;
constexpr auto npos = std::string_view::npos;

std::string from_utf16(std::string& bytes) {
  iconv_t opened = iconv_open("UTF-8", "UTF-16");
  require(reinterpret_cast<std::intptr_t>(opened) != -1, "this system cannot convert UTF-16. Save the file as UTF-8.");
  const std::unique_ptr<void, decltype(&iconv_close)> converter(opened, iconv_close);
  std::string text(bytes.size() / 2 * 3, '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = text.size();
  iconv(opened, &in, &in_left, &out, &out_left);
  require(in_left == 0, "the UTF-16 text is cut short or damaged at byte {}", bytes.size() - in_left);
  text.resize(text.size() - out_left);
  return text;
}

// Text with no byte-order mark, in which every line ends in \n or \r\n.
std::string_view as_text(std::string& bytes) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) bytes = from_utf16(bytes);
  require(std::string_view(bytes).substr(0, 4096).find('\0') == npos,
          "this is not text. Unpack it if it is compressed; export a workbook as CSV in UTF-8.");
  for (std::size_t at = bytes.find('\r'); at != npos; at = bytes.find('\r', at + 1)) {
    if (bytes[at + 1] != '\n') bytes[at] = '\n';
  }
  return std::string_view(bytes).substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

// An exact match, or else one that differs in case only.
std::size_t find_column(const std::vector<std::string>& names, const std::string& wanted) {
  const bool exact = std::ranges::count(names, wanted) > 0;
  const auto matches = [&](const std::string& name) {
    return exact ? name == wanted : strcasecmp(name.c_str(), wanted.c_str()) == 0;
  };
  const auto count = std::ranges::count_if(names, matches);
  if (count == 1) return static_cast<std::size_t>(std::ranges::find_if(names, matches) - names.begin());
  std::vector<std::string> shown;
  for (const std::string& name : std::span(names).first(std::min<std::size_t>(names.size(), 40))) {
    shown.push_back(excerpt(name));
  }
  fail("{} columns are named \"{}\". The columns are {}{}", count == 0 ? "no" : "several", wanted,
       fmt::to_string(fmt::join(shown, ", ")), shown.size() < names.size() ? ", ..." : ".");
}

// The first cell seen with one decimal mark, and whether any cell rules out that it marks thousands.
struct Mark {
  std::string_view first;
  bool surely_decimal = false;

  void note(std::string_view cell, char mark) {
    if (!surely_decimal) examine(cell, mark);
  }
  void examine(std::string_view cell, char mark) {
    const std::size_t at = cell.find(mark);
    if (at == npos) return;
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

// What one block of rows found.
struct Findings {
  Mark point, comma;
  std::exception_ptr error;
};

class Reader {
 public:
  Reader(std::string_view text, const data::CsvOptions& options)
      : text_(text), decimal_(options.decimal), layout_(find_layout(text, options)) {
    for (const std::string& name : options.columns) columns_.push_back(find_column(layout_.names, name));
    for (std::size_t i = layout_.has_index ? 1 : 0; options.columns.empty() && i < width(); ++i) columns_.push_back(i);
    find_rows();
  }

  data::Table read() const {
    const Tensor result = empty({std::ssize(rows_), std::ssize(columns_)}, DType::float32, "cpu");
    auto* const values = detail::data<float>(result);
    const std::size_t block_rows = 1 + (16384 / width());
    std::vector<Findings> blocks((rows_.size() + block_rows - 1) / block_rows);
    parallel_for(std::ssize(blocks), thread_grain, [&](std::int64_t begin, std::int64_t end) {
      for (auto block = static_cast<std::size_t>(begin); block < static_cast<std::size_t>(end); ++block) {
        blocks[block] = convert(block * block_rows, std::min(rows_.size(), (block + 1) * block_rows), values);
        if (blocks[block].error) break;
      }
    });
    Findings all;
    for (const Findings& block : blocks) {
      if (block.error) std::rethrow_exception(block.error);  // the first in the file, at any thread count
      all.point.add(block.point);
      all.comma.add(block.comma);
    }
    check_marks(all.point, all.comma);

    data::Table table{{}, result.to(current_device())};
    for (const std::size_t column : columns_) table.columns.push_back(layout_.names[column]);
    return table;
  }

 private:
  std::size_t width() const { return layout_.names.size(); }
  std::string place(std::string_view cell) const {
    return fmt::format("{} on line {}", excerpt(cell), line_of(text_, cell));
  }

  void find_rows() {
    const std::string filler{' ', '\t', '\r', '\n', '"', layout_.separator};
    Cells cells;
    for (Rows reader(layout_.body, layout_.separator); !reader.done();) {
      const std::string_view row = reader.skip(cells);
      if (row.find_first_not_of(filler) == npos) continue;
      if (row.starts_with("# ")) {  // a comment, unless it has the shape of a row
        Rows(row, layout_.separator).next(cells);
        if (cells.size() != width() || layout_.separator == ' ' || width() == 1) continue;
      }
      // Short rows under a wide header are refused before memory is taken for them.
      if (row.size() < width()) split(row, cells);
      rows_.push_back(row);
    }
    require(!rows_.empty(), "there is no row of numbers under the header, which starts with {}",
            excerpt(layout_.names[0]));
  }

  void split(std::string_view row, Cells& cells, std::vector<double>* plain = nullptr) const {
    Rows(row, layout_.separator).next(cells, plain);
    while (cells.size() > width() && cells.back().empty()) cells.pop_back();
    if (cells.size() == width()) return;
    fail("line {} has {} cell{} but the table has {} columns: {}", line_of(text_, row), cells.size(),
         cells.size() == 1 ? "" : "s", width(), excerpt(row.substr(0, row.find_first_of("\r\n"))));
  }

  Findings convert(std::size_t first, std::size_t last, float* values) const {
    Findings found;
    try {
      Cells cells;
      std::vector<double> plain;
      for (std::size_t row = first, out = first * columns_.size(); row < last; ++row) {
        split(rows_[row], cells, &plain);
        for (const std::size_t column : columns_) {
          const std::optional<Number> number =
              std::isnan(plain[column]) ? parse_number(cells[column]) : Number{plain[column], false};
          if (!number || !std::isfinite(static_cast<float>(number->value))) refuse(cells[column], row, column);
          values[out++] = static_cast<float>(number->value);
          (number->decimal_comma ? found.comma : found.point).note(cells[column], number->decimal_comma ? ',' : '.');
        }
      }
    } catch (...) {
      found.error = std::current_exception();
    }
    return found;
  }

  [[noreturn]] void refuse(std::string_view cell, std::size_t row, std::size_t column) const {
    const std::optional<Number> number = parse_number(cell);
    std::string fault = cell.empty() ? "the cell is empty" : excerpt(cell) + " is not a number";
    if (number && !std::isnan(number->value)) fault = excerpt(cell) + " is beyond the range of float32";
    const bool grouped = !number && std::ranges::count_if(cell, is_digit) > 3 &&
                         cell.find_first_not_of("+-0123456789.,' \u00A0\u202F") == npos && cell.rfind('-') + 1 <= 1;
    fail("line {}, column {} ({}): {}. {}, or name the columns to read and leave this one out.{}", line_of(text_, cell),
         column + 1, excerpt(layout_.names[column]), fault,
         grouped ? "Save the file without thousands separators" : "Correct it",
         row == 0 && !layout_.has_header ? " If this line is the header, set the header option." : "");
  }

  // 1,234 is a thousand times more in one country than in another, so the file has to settle which it is.
  void check_marks(const Mark& point, const Mark& comma) const {
    if (decimal_) {
      const Mark& other = *decimal_ == '.' ? comma : point;
      if (other.first.empty()) return;
      fail("the decimal mark is given as '{}' but there is {}. Save the file without thousands separators.", *decimal_,
           place(other.first));
    }
    if (!point.first.empty() && !comma.first.empty()) {
      fail("{} has a point but {} has a comma. Save the file with one decimal mark and no thousands separators.",
           place(point.first), place(comma.first));
    }
    // Semicolons are what spreadsheets write where the comma is the decimal mark.
    const Mark& unexpected = layout_.separator == ';' ? point : comma;
    if (!unexpected.first.empty() && !unexpected.surely_decimal) {
      fail(
          "{} may have a decimal mark or a thousands separator, and no other cell tells. Set the decimal option, or "
          "save the file without thousands separators.",
          place(unexpected.first));
    }
  }

  std::string_view text_;
  std::optional<char> decimal_;
  Layout layout_;
  std::vector<std::size_t> columns_;  // the cells to read, in the result's order
  std::vector<std::string_view> rows_;
};

}  // namespace
}  // namespace shoal::detail::csv

namespace shoal {

data::Table detail::parse_csv(std::string bytes, const data::CsvOptions& options) {
  const char decimal = options.decimal.value_or('.');
  require(decimal == '.' || decimal == ',', "the decimal mark is '.' or ',', not '{}'", decimal);
  require(std::string_view("\"\r\n0123456789+-.eE").find(options.separator.value_or(',')) == std::string_view::npos,
          "a quote, a line end or a part of a number cannot be the separator");
  return csv::Reader(csv::as_text(bytes), options).read();
}

data::Table data::read_csv(const std::filesystem::path& path, const CsvOptions& options) {
  return detail::naming_file("read_csv", path, [&] { return detail::parse_csv(detail::read_file(path), options); });
}

}  // namespace shoal
