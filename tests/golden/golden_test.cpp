// Runs every case of pytorch.txt on the device under test: as recorded, on strided inputs, in float64 and in bfloat16.
#include "tests/golden/golden.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>
#include <sstream>

#include "tests/golden/folder.h"

namespace shoal::golden {
namespace {

struct Recorded {
  std::string role, name;
  DType dtype = DType::float32;
  Shape shape;
  std::vector<double> values;
};

struct Case {
  int line = 0;
  std::string name;
  std::vector<Scalar> arguments;
  std::vector<Recorded> inputs, outputs;
  std::string text;
  bool refused = false, twice = false;
};

// std::stod reads nan and inf, which >> does not.
std::vector<double> numbers_in(std::istream& words) {
  std::vector<double> numbers;
  for (std::string word; words >> word && word != ":";) numbers.push_back(std::stod(word));
  return numbers;
}

Recorded read_tensor(const std::string& role, std::istream& words) {
  static const std::map<std::string, DType> dtypes{{"float32", DType::float32},
                                                   {"float64", DType::float64},
                                                   {"int64", DType::int64},
                                                   {"uint8", DType::uint8},
                                                   {"bool", DType::boolean}};
  std::string name;
  std::string dtype;
  words >> name >> dtype;
  Shape shape;
  for (const double size : numbers_in(words)) shape.push_back(static_cast<std::int64_t>(size));
  return {role, name, dtypes.at(dtype), shape, numbers_in(words)};
}

std::vector<Case> read_cases() {
  std::ifstream file(GOLDEN_DIR "/pytorch.txt");
  std::vector<Case> cases;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    std::istringstream words(line);
    std::string role;
    words >> role;
    if (role == "case") {
      Case& next = cases.emplace_back();
      next.line = number;
      words >> next.name;
      for (std::string word; words >> word;) {
        const bool whole = word.find_first_not_of("-0123456789") == std::string::npos;
        next.arguments.push_back(whole ? Scalar(std::stoll(word)) : Scalar(std::stod(word)));
      }
    }
    if (role == "in" || role == "leaf") cases.back().inputs.push_back(read_tensor(role, words));
    if (role == "out") cases.back().outputs.push_back(read_tensor(role, words));
    if (role == "text") cases.back().text += line.substr(std::min<std::size_t>(5, line.size())) + '\n';
    if (role == "error") cases.back().refused = true;
    if (role == "twice") cases.back().twice = true;
  }
  REQUIRE(cases.size() > 1200);
  return cases;
}

enum class Form { recorded, strided, wide };

DType in_form(DType dtype, Form form) { return form == Form::wide && dtype == DType::float32 ? DType::float64 : dtype; }

// The same values, column-major and with a gap after each.
Tensor strided(const Tensor& dense) {
  std::vector<std::int64_t> reversed(dense.shape().size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const Tensor transposed = dense.permute(reversed);
  return stack({transposed, transposed}, -1).contiguous().narrow(-1, 1, 1).squeeze(-1).permute(reversed);
}

Given given_for(const Case& test, Form form) {
  Given given{test.arguments, {}, test.twice};
  for (const Recorded& input : test.inputs) {
    Tensor value = tensor(input.values, input.shape, {.dtype = in_form(input.dtype, form)});
    if (form == Form::strided) value = strided(value);
    given.tensors.emplace(input.name, value.requires_grad_(input.role == "leaf"));
  }
  return given;
}

bool agree(double ours, double theirs) {
  if (!std::isfinite(theirs)) return std::isnan(theirs) ? std::isnan(ours) : ours == theirs;
  return std::abs(ours - theirs) <= 2e-6 + (1e-5 * std::abs(theirs));
}

// Empty if there is none.
std::string difference(const Tensor& ours, const Recorded& theirs, Form form) {
  std::ostringstream text;
  if (ours.shape() != theirs.shape || ours.dtype() != in_form(theirs.dtype, form)) {
    text << theirs.name << " is " << ours.dtype() << ours.shape() << ", not " << theirs.dtype << theirs.shape << "; ";
    return text.str();
  }
  const std::vector<double> values = ours.to_vector<double>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (agree(values[i], theirs.values[i])) continue;
    text << theirs.name << '[' << i << "] is " << values[i] << ", not " << theirs.values[i] << "; ";
  }
  return text.str();
}

std::string differences(const Case& test, const Runner& run, Form form) {
  const Given given = given_for(test, form);
  StateDict results;
  try {
    results = run(given);
    synchronize(current_device());
  } catch (const Error& error) {
    return test.refused ? "" : error.what();
  }
  if (test.refused) return "PyTorch refuses this";
  std::string text;
  for (const Recorded& output : test.outputs) {
    const auto result = results.extract(output.name);
    text += result ? difference(result.mapped(), output, form) : output.name + " is missing; ";
  }
  for (const auto& extra : results) text += "PyTorch has no " + extra.first + "; ";
  return text;
}

void check_all(Form form) {
  const auto all = runners();
  const auto is_float32 = [](const Recorded& input) { return input.dtype == DType::float32; };
  const std::vector<Case> cases = read_cases();
  for (const Case& test : cases) {
    if (test.name == "print" || (form == Form::wide && std::ranges::none_of(test.inputs, is_float32))) continue;
    const std::string found = differences(test, all.at(test.name), form);
    CHECK_MESSAGE(found.empty(), "pytorch.txt:", test.line, ": ", test.name, ": ", found);
  }
}

TEST_CASE("outputs, gradients and refusals are PyTorch's") { check_all(Form::recorded); }
TEST_CASE("strided inputs give PyTorch's results too") { check_all(Form::strided); }
TEST_CASE("float64 gives PyTorch's float32 results") { check_all(Form::wide); }

// As bfloat16.py computes it.
double squared_error_in_bfloat16(const Case& test, const Runner& run) {
  const auto results_in = [&](DType dtype) {
    Given given = given_for(test, Form::recorded);
    for (auto& [name, x] : given.tensors) {
      if (x.dtype() != DType::float32 && x.dtype() != DType::float64) continue;
      x = (x.detach().to(DType::float32) * 0.937).to(DType::bfloat16).to(dtype).requires_grad_(x.requires_grad());
    }
    return run(given);
  };
  const StateDict rounded = results_in(DType::bfloat16);
  double total = 0;
  for (const auto& [name, result] : results_in(DType::float64)) {
    const std::vector<double> exact = result.to_vector<double>(), ours = rounded.at(name).to_vector<double>();
    for (std::size_t i = 0; i < exact.size(); ++i) {
      if (std::abs(exact[i]) < 1e30) total += std::pow((ours.at(i) - exact[i]) / std::max(std::abs(exact[i]), 1.0), 2);
    }
  }
  return total;
}

TEST_CASE("in bfloat16, no op is more than twice as far from float64 as PyTorch's") {
  const auto all = runners();
  std::map<std::string, std::vector<Case>> cases;
  for (const Case& test : read_cases()) {
    if (!test.twice) cases[test.name].push_back(test);
  }
  std::ifstream file(GOLDEN_DIR "/bfloat16.txt");
  int ops = 0;
  for (std::string line, name; std::getline(file, line);) {
    std::istringstream words(line);
    if (words >> name; name == "#") continue;
    INFO(name);
    const std::vector<double> errors = numbers_in(words);
    REQUIRE(errors.size() == cases.at(name).size());
    double ours = 0, theirs = 0;
    for (std::size_t i = 0; i < errors.size(); ++i) {
      if (std::isnan(errors[i])) continue;
      CHECK_NOTHROW(ours += squared_error_in_bfloat16(cases.at(name)[i], all.at(name)));
      theirs += errors[i];
    }
    CHECK(std::sqrt(ours) <= 2 * std::sqrt(theirs));
    ++ops;
  }
  CHECK(ops > 150);
}

TEST_CASE("tensors print as PyTorch's do") {
  for (const Case& test : read_cases()) {
    if (test.name != "print") continue;
    const DeviceGuard unnamed("cpu");
    for (const Form form : {Form::recorded, Form::strided}) {
      std::ostringstream text;
      text << given_for(test, form)[0] << '\n';
      CHECK(text.str() == test.text);
    }
  }
}

TEST_CASE("a printed tensor names its device and the op that made it") {
  std::ostringstream text;
  text << exp(zeros({2}, {.device = "cpu:1", .requires_grad = true})) << ' ' << Tensor();
  CHECK(text.str() == "tensor([1., 1.], device='cpu:1', grad_fn=<exp>) tensor(undefined)");
}

}  // namespace
}  // namespace shoal::golden
