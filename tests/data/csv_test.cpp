// read_csv on one table as many programs save it, and on files that it must refuse rather than misread.
#include <doctest/doctest.h>

#include <limits>
#include <random>
#include <string>
#include <vector>

#include "shoal.h"
#include "tests/check.h"
#include "tests/scratch.h"

namespace shoal::data {
namespace {

using Names = std::vector<std::string>;
using Values = std::vector<float>;
using namespace std::string_literals;
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

Table read(std::string_view text, const CsvOptions& options = {}) { return read_csv(Scratch().holding(text), options); }

void check_table(const std::string& text, const Names& names, const Values& values, const CsvOptions& options = {}) {
  CAPTURE(text);
  Table table;
  REQUIRE_NOTHROW(table = read(text, options));
  CHECK(table.columns == names);
  CHECK(table.values.dtype() == DType::float32);
  CHECK(table.values.size(1) == std::ssize(names));
  CHECK(table.values.to_vector() == values);
}

void check_refused(const std::string& text, const char* message, const CsvOptions& options = {}) {
  CAPTURE(text);
  CHECK_THROWS_WITH_AS(read(text, options), doctest::Contains(message), Error);
}

TEST_CASE("re-saved variants of a table give the clean file's result") {
  for (const char* text : {
           "a,b,c\n1,2.5,-3\n4,0.125,6000\n",
           "a,b,c\r\n1,2.5,-3\r\n4,0.125,6000",
           "a,b,c\r1,2.5,-3\r4,0.125,6000\r",
           "a,b,c\r\r\n1,2.5,-3\r\r\n4,0.125,6000\r\r\n",
           "\uFEFFa,b,c\n1,2.5,-3\n4,0.125,6000\n",
           "a;b;c\n1;2.5;-3\n4;0.125;6000\n",
           "a;b;c\n1;2,5;-3\n4;0,125;6000\n",
           "a\tb\tc\n1\t2,5\t-3\n4\t0,125\t6000\n",
           "a|b|c\n1|2.5|-3\n4|0.125|6000\n",
           "  a     b     c\n  1   2.5    -3 \n  4 0.125\t6000\n",
           "a b c\n1 2,5 -3\n4 0,125 6000\n",
           "a , b , c \n1, 2.5, -3\n4, 0.125, 6000\n",
           "\"a\",\"b\",\"c\"\n\"1\",\"2.5\",\"-3\"\n\"4\", \"0.125\" ,\"6000\"\n",
           "a,b,c\n1,\"2,5\",-3\n4,\"0,125\",6000\n",
           "a,b,c\n+1.0,25e-1,\u22123\n4.,.125,6E+03\n",
           "\n\na,b,c\n\n1,2.5,-3\n   \n,,\n4,0.125,6000\n\"\",\"\",\"\"\n\n",
           "a,b,c,\n1,2.5,-3,\n4,0.125,6000,\n",
           "a,b,c\n1,2.5,-3,\n4,0.125,6000,\n",
           "Sales; by region, 2024\na,b,c\n1,2.5,-3\n4,0.125,6000\n",
           "Sales,,\n,,\na,b,c\n1,2.5,-3\n4,0.125,6000\n",
           "Exported,today\nRows,2\nBy,the,office\n\na,b,c\n1,2.5,-3\n4,0.125,6000\n",
           "Sales by region\na b c\n1 2.5 -3\n4 0.125 6000\n",
           "sep=;\na;b;c\n1;2.5;-3\n4;0.125;6000\n",
           "# one, two, three\na,b,c\n1,2.5,-3\n# a note\n4,0.125,6000\n",
           "# made by savetxt\n# a b c\n1 2.5 -3\n4 0.125 6000\n",
           ",a,b,c\n0,1,2.5,-3\n1,4,0.125,6000\n",
           "\"\",\"a\",\"b\",\"c\"\n\"first\",1,2.5,-3\n\"second\",4,0.125,6000\n",
           "Unnamed: 0,a,b,c\n0,1,2.5,-3\n1,4,0.125,6000\n",
           "   a      b     c\n0  1  2.500    -3\n1  4  0.125  6000\n",
       }) {
    check_table(text, {"a", "b", "c"}, {1, 2.5, -3, 4, 0.125, 6000});
  }
}

TEST_CASE("numbers of any length are those of strtod") {
  const test::Allow long_numbers("rounded_integer");
  std::mt19937 random(1);
  std::string text = "a,b\n";
  Values values;
  for (int i = 0; i < 4000; ++i) {
    std::string cell(1 + random() % 24, '0');
    for (char& digit : cell) digit = static_cast<char>('0' + random() % 10);
    if (random() % 4 > 0) cell.insert(random() % (cell.size() + 1), ".");
    if (random() % 2 > 0) cell.insert(0, "-");
    if (random() % 8 == 0) cell += "e-3";
    values.push_back(static_cast<float>(std::stod(cell)));
    text += cell + (i % 2 == 0 ? ',' : '\n');
  }
  CHECK((read(text).values.to_vector() == values));
}

TEST_CASE("UTF-16 reads in either byte order") {
  std::string little;
  std::string big;
  for (const char16_t unit : std::u16string(u"\uFEFFgr\u00F6\u00DFe\tb\r\n1\t2\r\n")) {
    little += {static_cast<char>(unit % 256), static_cast<char>(unit / 256)};
    big += {static_cast<char>(unit / 256), static_cast<char>(unit % 256)};
  }
  check_table(little, {"gr\u00F6\u00DFe", "b"}, {1, 2});
  check_table(big, {"gr\u00F6\u00DFe", "b"}, {1, 2});
  check_refused(little + "3", "UTF-16 text is cut short");
}

TEST_CASE("a table without a header keeps its first row") {
  for (const char* text : {"1,2.5\n3,4\n", "1;2,5\n3;4\n", "Title\n1 2.5\n3 4\n", "A long title\n\n1\t2.5\n3\t4\n"}) {
    check_table(text, {"0", "1"}, {1, 2.5, 3, 4});
  }
  check_table("0,1\n3,4\n", {"0", "1"}, {0, 1, 3, 4});
  check_table("4;5,25;6\n1,5;2;3\n", {"0", "1", "2"}, {4, 5.25, 6, 1.5, 2, 3});
  check_table("New York\t1\nSan Jose\t2\n", {"1"}, {1, 2}, {.columns = {"1"}});
  check_table("Sales, final\n1\t2,5\n3\t4\n", {"0", "1"}, {1, 2.5, 3, 4});
  check_table("Two words\n1 2 3\n4 5 6\n", {"0", "1", "2"}, {1, 2, 3, 4, 5, 6});
  check_table("7\n", {"0"}, {7});
  check_table("x,1\ny,2\n", {"1"}, {1, 2}, {.columns = {"1"}});
}

TEST_CASE("headers with numbers, quotes or one name") {
  check_table(",0,1\n0,3,4\n", {"0", "1"}, {3, 4});
  check_table("0,1\n3.5,4.0\n", {"0", "1"}, {3.5, 4});
  check_table("2019,2020\n3,4\n", {"2019", "2020"}, {3, 4}, {.header = true});
  check_table("a,b,2020\n1,2,3\n", {"a", "b", "2020"}, {1, 2, 3});
  check_table("\"a, \"\"b\"\"\",\"c\nd\"\n3,4\n", {"a, \"b\"", "c\nd"}, {3, 4});
  check_table("body mass\n3\n4\n", {"body mass"}, {3, 4});
  check_table("Report 2024\nx\n3\n4\n", {"x"}, {3, 4});
  check_table(",x\n0,3\n1,4\n", {"x"}, {3, 4});
}

TEST_CASE("columns are picked by name, and the others may hold anything") {
  const std::string text =
      "name,Age,note,height\n\"Doe, J\",31,\"two\nlines, \"\"quoted\"\"\",1.5\n# 7,45,5\" 6 7 8 9; x,2\n\"Roe,28,,3\n";
  check_table(text, {"height", "Age"}, {1.5, 31, 2, 45, 3, 28}, {.columns = {"height", "age"}});
  check_refused(text, R"(line 2, column 1 ("name"): "Doe, J" is not a number)");
  check_refused(text, R"(no columns are named "weight". The columns are "name", "Age")", {.columns = {"weight"}});
  check_refused("a,a\n1,2\n", "several columns are named", {.columns = {"a"}});
  check_table("a,b,note\n1,2,\n3,4,\n5,6,late\n", {"b"}, {2, 4, 6}, {.columns = {"b"}});
}

TEST_CASE("a cell that is not a number is an Error with its line and column") {
  for (const char* cell : {"n/a", "nan", "#DIV/0!", "12 kg", "(3)", "3-", "0x10", "1e", "--1", "+-1", "2024-01-02"}) {
    check_refused("a,b\r\n1,2\r\n\r\n3,"s + cell + "\r\n", R"(line 4, column 2 ("b"): ")");
    check_refused("a,b\n"s + cell + ",2\n3,4\n", "line 2, column 1");
    check_refused(cell + ",2\n3,4\n5,6\n"s, "line 1, column 1");
  }
  check_refused("a,b\n1,\n3,4\n", R"(line 2, column 2 ("b"): the cell is empty)");
  check_refused("a,b\nNA,NA\n3,4\n", "line 2, column 1");
  check_refused("a,b\n1,2\ninf,4\n", "beyond the range of float32");
  check_refused("a,b\n1,2\n1e39,4\n", "beyond the range of float32");
  check_refused("a,b\ncm,kg\n1,2\n", "line 2, column 1");
}

TEST_CASE("missing cells are kept as NaN on request") {
  const auto kept = [](const std::string& text) { return read(text, {.keep_missing = true}).values.flatten(); };
  for (const char* cell : {"", "\"\"", " ", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "?"}) {
    CAPTURE(cell);
    CHECK_CLOSE(kept("a,b\n1,"s + cell + "\n" + cell + ",4\n5,6\n"), tensor({1., nan, nan, 4., 5., 6.}));
    check_refused("a,b\n1,2\n3,"s + cell + "\n", "set the keep_missing option");
  }
  CHECK_CLOSE(kept("a;b\n1,5;2\n\n;\n3;4\n"), tensor({1.5, 2., nan, nan, 3., 4.}));
  check_refused("a,b\n1,2\n3,x\n", "line 3, column 2", {.keep_missing = true});
  check_refused("a,b\n1,2\n3,inf\n", "beyond the range", {.keep_missing = true});
  check_refused("a,b\n1,2\n3,4\n5\n", "line 4 has 1 cell", {.keep_missing = true});

  SUBCASE("a pair of quotes in a single column is one, and a blank line is not") {
    CHECK_CLOSE(kept("x\n1\n\"\"\n\n3\n"), tensor({1., nan, 3.}));
    CHECK_CLOSE(kept("x\r\n\"\"\r\n2\r\n\"\""), tensor({nan, 2., nan}));
    CHECK_CLOSE(kept("\"\"\n2\n3\n"), tensor({nan, 2., 3.}));
    check_refused("x\n1\n\"\"\n3\n", R"(line 3, column 1 ("x"): the cell is empty)");
  }
}

TEST_CASE("float64 keeps what float32 rounds, and a changed whole number is a warning") {
  const CsvOptions wide{.dtype = DType::float64};
  const Table table = read("a,b\n20240101,0.1\n-1700000001,1e39\n", wide);
  CHECK(table.values.dtype() == DType::float64);
  CHECK(table.values.to_vector<double>() == std::vector{20240101., 0.1, -1700000001., 1e39});
  check_refused("a\n1\n", "float32 or float64, not int64", {.dtype = DType::int64});

  CHECK_ERROR(read("a,day\n1,2\n3,20240101\n"), "read_csv: ", R"(line 3, column 2 ("day"))", "into 20240100", "float64",
              "rounded_integer");
  for (const char* cell : {"16777217", "-16777217.0", "1.700000001e+09", "1700000000000000001"}) {
    check_refused("a\n"s + cell, "rounded_integer");
  }
  check_refused("a\n9007199254740993\n", "into 9007199254740992", wide);
  CHECK_NOTHROW(read("a\n16777216\n16777218\n18014398509481984\n6.02e23\n20240101.5\n"));
  const test::Allow meant("rounded_integer");
  check_table("a\n20240101\n", {"a"}, {20240100});
}

TEST_CASE("a text column is read as indices into its sorted values") {
  Categories categories;
  const CsvOptions options{.keep_missing = true, .categories = &categories};
  const Table first = read("town;n;size\nRome;1,5;S\n\"Le \"\"Mans\"\"\";2;7\nRome;3;L\nNA;;\n", options);
  CHECK(categories == Categories{{"town", {"Le \"Mans\"", "Rome"}}, {"size", {"7", "L", "S"}}});
  CHECK_CLOSE(first.values.flatten(), tensor({1., 1.5, 2., 0., 2., 0., 1., 3., 1., nan, nan, nan}));

  SUBCASE("a second file keeps the indices of the first") {
    check_table("town,n\nRome,1\nOslo,2\nBern,3\n", {"town", "n"}, {1, 1, 3, 2, 2, 3}, options);
    CHECK(categories["town"] == Names{"Le \"Mans\"", "Rome", "Bern", "Oslo"});
  }
  SUBCASE("a column of mostly numbers is text only if it is listed") {
    const std::string text = "town,rooms\nOslo,2\nOslo,3+\nOslo,1\n";
    check_refused(text, R"(line 3, column 2 ("rooms"): "3+" is not a number, though most)", options);
    CHECK(categories["town"].size() == 2);
    categories = {{"rooms", {}}};
    check_table(text, {"town", "rooms"}, {0, 1, 0, 2, 0, 0}, options);
  }
  SUBCASE("faults are not taken for categories") {
    check_refused("a,b\n\"1,234.5\",5\n\"2,345.5\",6\n", "without thousands separators", options);
    check_refused("a,b\nx,1\ny,2\nz\n", "line 4 has 1 cell", options);
    check_refused("a,a,b\nx,1,2\n", "several columns are named", options);
    check_refused("a,b\nx,1\n,2\n", "the cell is empty", {.categories = &categories});
    categories = {{"zip", {}}};
    check_refused("a,b\n1,2\n", R"(no columns are named "zip")", options);
    check_refused("Zip,b\n1,2\n", R"(is spelled "Zip")", options);
  }
}

TEST_CASE("an Error names all text columns at once, and calls a date a date") {
  const std::string text = "a,b,c,d\nx,1,,u\ny,2,v,w\n";
  check_refused(text, R"(There is text in "a", "c", "d":)");
  check_refused(text, R"(There is text in "d":)", {.columns = {"b", "d"}});
  for (const char* date : {"31.01.2024", "1.2.24", "2024-01-31", "01/31/2024", "31.01.2024 12:30"}) {
    check_refused("day;x\n"s + date + ";1,5\n" + date + ";2\n", "is a date, not a number");
  }
  check_refused("a;b\n1.234.567;5\n", "without thousands separators");
}

TEST_CASE("a row of the wrong length is never skipped") {
  check_refused("a,b,c\n1,2\n3,4,5\n6,7,8\n", "line 2 has 2 cells but the table has 3 columns");
  check_refused("1,2\n3,4,5\n6,7,8\n", "line 1 has 2 cells");
  check_refused("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cells");
  check_refused("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells");
  check_refused("a,b\n1,2,5\n3,4,5\n", "line 1 has 2 names but line 2 has 3 cells");
  check_refused("a,b\n1,2\n3,4\n#N/A\n", "line 4 has 1 cell");
}

TEST_CASE("a mark that may separate thousands is not guessed at") {
  check_refused("a\tb\n1,234\t5\n", "Set the decimal option to ',' if it is a decimal mark");
  check_refused("a;b\n1.234;5\n", "Set the decimal option to '.' if");
  check_table("a\tb\n1,250\t5\n", {"a", "b"}, {1.25, 5}, {.decimal = ','});
  check_table("a;b\n1,250;5\n", {"a", "b"}, {1.25, 5});
  check_refused("a;b\n1.234;5\n2;0,5\n", R"("1.234" on line 2 has a point but "0,5" on line 3 has a comma)");
  check_refused("a;b\n1.234;5\n", "decimal mark is given as ','", {.decimal = ','});
  check_refused("a,b\n\"1,234.5\",5\n", "without thousands separators");
  check_refused("a;b\n1 234,5;2 345,5\n", "without thousands separators");
  check_refused("x\n1,5\n2,25\n", "Give the separator");
  check_table("x\n1,5\n2,25\n", {"x"}, {1.5, 2.25}, {.separator = ';'});
  check_table("x\n1,5\n2,25\n", {"0", "1"}, {1, 5, 2, 25}, {.separator = ','});
}

TEST_CASE("a file that holds no table says what it is") {
  check_refused("", "the file is empty");
  check_refused(" \n\n", "the file is empty");
  check_refused("a,b\n", "no row of numbers");
  check_refused("PK\3\4\0\0"s, "not text");
  CHECK_THROWS_WITH_AS(read_csv(Scratch() / "absent.csv"), doctest::Contains("absent.csv: cannot open"), Error);
  CHECK_THROWS_WITH_AS(read_csv(Scratch() / ""), doctest::Contains("directory"), Error);
}

TEST_CASE("many short rows under wide ones are refused at the first") {
  const auto times = [](int count, const std::string& part) {
    std::string text;
    for (int i = 0; i < count; ++i) text += part;
    return text;
  };
  const std::string head = times(300, times(300, "1,") + "\n");
  const std::string rows = times(100'000, "1\n");
  CHECK_THROWS_WITH_AS(read(head + rows), doctest::Contains("line 301 has 1 cell"), Error);
}

TEST_CASE("a long file gives the same values, and the same first error, at any thread count") {
  std::string text = "i,half\n";
  Values values;
  for (int i = 0; i < 40'000; ++i) {
    text += std::to_string(i) + "," + std::to_string(i) + ".5\n";
    values.insert(values.end(), {static_cast<float>(i), static_cast<float>(i) + 0.5F});
  }
  std::string damaged = text;
  damaged[damaged.find("\n15000,") + 1] = damaged[damaged.find("\n35000,") + 1] = 'x';
  const int before = get_num_threads();
  for (const int threads : {1, 3}) {
    set_num_threads(threads);
    CHECK((read(text).values.to_vector() == values));
    CHECK_THROWS_WITH_AS(read(damaged), doctest::Contains("line 15002, column 1"), Error);
  }
  set_num_threads(before);
}

}  // namespace
}  // namespace shoal::data
