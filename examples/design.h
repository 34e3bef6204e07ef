// From a table to the numbers that a linear model is fitted to, by the rules of R's lm.
#pragma once

#include <fmt/ranges.h>
#include <shoal.h>
#include <strings.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace example {

struct Design {
  std::vector<std::string> features;
  std::string target;
  shoal::Tensor x, y;  // float64: [rows, features] and [rows, 1]
};

inline std::string on_one_line(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' '; }, '?');
  return text;
}

// Where the target is among the columns: under its exact name, or else in another case.
inline std::int64_t find_target(const std::vector<std::string>& columns, const std::string& target) {
  const bool exact = std::ranges::count(columns, target) > 0;
  const auto matches = [&](const std::string& name) {
    return exact ? name == target : strcasecmp(name.c_str(), target.c_str()) == 0;
  };
  if (std::ranges::count_if(columns, matches) == 1) return std::ranges::find_if(columns, matches) - columns.begin();
  throw shoal::Error(fmt::format("--target must name one column, and \"{}\" does not. The columns are: {}", target,
                                 fmt::join(columns, ", ")));
}

// The columns to predict from: all but the target, empty ones, and text with many values.
inline std::vector<std::int64_t> usable_columns(const shoal::data::Table& table,
                                                const shoal::data::Categories& categories, std::int64_t target) {
  constexpr std::size_t most_values = 20;
  std::vector<std::int64_t> usable;
  for (std::int64_t column = 0; column < std::ssize(table.columns); ++column) {
    const std::string& name = table.columns[column];
    if (name == table.columns[target]) continue;
    if (const auto text = categories.find(name); text != categories.end() && text->second.size() > most_values) {
      fmt::print("Left out {}: it is text with {} values, such as \"{:.40}\", and the limit is {}.\n", name,
                 text->second.size(), on_one_line(text->second[0]), most_values);
    } else if (all(isnan(table.values.narrow(1, column, 1))).item<bool>()) {
      fmt::print("Left out {}: it is empty.\n", name);
    } else {
      usable.push_back(column);
    }
  }
  return usable;
}

// The rows that have a value in each of `columns`.
inline shoal::Tensor complete_rows(const shoal::data::Table& table, const std::vector<std::int64_t>& columns) {
  const shoal::Tensor missing = isnan(index_select(table.values, 1, shoal::tensor(columns, {std::ssize(columns)})));
  const std::vector<std::int64_t> counts = sum(missing, 0).to_vector<std::int64_t>();
  std::vector<std::string> gaps;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (counts[i] > 0) gaps.push_back(fmt::format("{} in {}", counts[i], table.columns[columns[i]]));
  }
  shoal::Tensor rows = table.values[~any(missing, 1)];
  if (!gaps.empty()) {
    fmt::print("Left out {} of {} rows for missing values: {}.\n", missing.size(0) - rows.size(0), missing.size(0),
               fmt::join(gaps, ", "));
  }
  if (2 * rows.size(0) < missing.size(0))
    fmt::print("To keep more rows, give --columns without those that have many gaps.\n");
  return rows;
}

// Spreadsheets often end in a row of totals, which would outweigh all the others.
inline bool ends_in_total(const shoal::Tensor& column) {
  const std::vector<double> values = column[~isnan(column)].to_vector<double>();
  if (values.size() < 5) return false;
  const double others = std::accumulate(values.begin(), values.end() - 1, 0.0);
  return std::abs(values.back() - others) < 1e-4 * std::abs(others);
}

// Reads the table, and prints what it leaves out or turns into indicators. `as_text` names columns of numbers that
// stand for categories.
inline Design read_design(const std::string& path, shoal::data::CsvOptions csv, const std::string& target_name,
                          const std::vector<std::string>& as_text) {
  shoal::data::Categories categories;
  for (const std::string& name : as_text) categories.try_emplace(name);
  csv.categories = &categories;
  csv.keep_missing = true;
  csv.dtype = shoal::DType::float64;
  if (!csv.columns.empty()) csv.columns.push_back(target_name);
  const shoal::data::Table table = shoal::data::read_csv(path, csv);

  const std::int64_t target =
      csv.columns.empty() ? find_target(table.columns, target_name) : std::ssize(table.columns) - 1;
  Design design{.features = {}, .target = table.columns[target], .x = {}, .y = {}};
  if (const auto text = categories.find(design.target); text != categories.end() && !text->second.empty()) {
    throw shoal::Error(fmt::format("--target must name a column of numbers, but {} has text such as \"{:.40}\"",
                                   design.target, text->second[0]));
  }
  const std::vector<std::int64_t> usable = usable_columns(table, categories, target);
  std::vector<std::int64_t> needed = usable;
  needed.push_back(target);
  const shoal::Tensor rows = complete_rows(table, needed);
  if (rows.size(0) < 2 || usable.empty()) {
    throw shoal::Error("a fit needs two rows with no missing value, and a column beside the target");
  }

  std::vector<shoal::Tensor> features;
  for (const std::int64_t column : usable) {
    const std::string& name = table.columns[column];
    const shoal::Tensor values = rows.narrow(1, column, 1);
    std::map<std::int64_t, std::int64_t> counts;  // of each category in the rows that are left
    if (categories.contains(name)) {
      for (const std::int64_t code : values.to_vector<std::int64_t>()) ++counts[code];
    }
    if (counts.size() < 2) {  // numbers, or a constant
      features.push_back(values);
      design.features.push_back(name);
      continue;
    }
    std::vector<std::string> listed;  // with their counts, by which a misspelled value stands out
    for (const auto& [code, count] : counts) {
      const std::string value = on_one_line(categories[name][code]);
      listed.push_back(fmt::format("{} ({})", value, count));
      if (code == counts.begin()->first) continue;
      features.push_back((values == code).to(shoal::DType::float64));
      design.features.push_back(fmt::format("{}={}", name, value));
    }
    fmt::print("Turned {} into indicators, with the first value as the baseline: {}.\n", name, fmt::join(listed, ", "));
  }
  design.x = cat(features, 1);
  design.y = rows.narrow(1, target, 1);
  if (const shoal::Tensor given = table.values.narrow(1, target, 1);
      ends_in_total(given.flatten()) && given[-1].item() == design.y[-1].item()) {
    fmt::print("The last row's {} is the sum of those above it. If that row holds totals, remove it.\n", design.target);
  }
  return design;
}

}  // namespace example
