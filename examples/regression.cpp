// Full-batch linear regression, on rows made from known coefficients or on your own table.
//
//   regression --devices 2
//   regression --csv houses.csv --target price
#include <fmt/ranges.h>
#include <shoal.h>
#include <strings.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "examples/example.h"

using namespace shoal;

namespace {

constexpr int most_epochs = 30'000;
constexpr double tolerance = 1e-5;
// Momentum swings the loss, and at the turn of a swing it stands still for an epoch or two.
constexpr int calm_epochs = 10;

// What must fall below the tolerance.
enum class Until { loss_change, gradient };

// Fits y [rows, 1] to x [rows, features].
nn::Linear fit(const Tensor& x, const Tensor& y, const std::vector<Device>& devices, Until until) {
  nn::Linear model(x.size(1), 1);
  // From zero, columns that repeat each other end with equal shares.
  for (const Tensor& parameter : model.parameters()) nn::init::constant_(parameter, 0);
  parallel::DataParallel replicas(model, devices);
  // With over a hundred features that move together, steps of 0.01 would overshoot.
  const double lr = std::min(0.01, 1.0 / static_cast<double>(x.size(1)));
  optim::SGD optimizer(model.parameters(), {.lr = lr, .momentum = 0.95});

  constexpr double infinity = std::numeric_limits<double>::infinity();
  double last_loss = infinity;
  int epochs = 0;
  int calm = 0;
  const example::Stopwatch stopwatch;
  for (; epochs < most_epochs && calm < calm_epochs; ++epochs) {
    optimizer.zero_grad();
    const Tensor loss = replicas.loss(mse_loss, x, y);
    loss.backward();
    optimizer.step();
    const double now = loss.item();
    const double change = std::abs(now - last_loss);
    last_loss = now;
    const double left = until == Until::gradient ? optim::clip_grad_norm_(model.parameters(), infinity) : change;
    calm = left < tolerance ? calm + 1 : 0;
  }
  fmt::print("{} rows, {} features: {} epochs, {:.3f} ms per epoch\n", x.size(0), x.size(1), epochs,
             1000 * stopwatch.seconds() / epochs);
  if (calm < calm_epochs) fmt::print("The fit has not settled. Do some columns nearly repeat others?\n");
  return model;
}

void fit_known_coefficients(std::int64_t rows, const std::vector<Device>& devices) {
  constexpr std::int64_t features = 26;
  constexpr double intercept = 0.5;
  constexpr double noise = 0.1;
  manual_seed(0);
  const Tensor coefficients = randn({1, features});
  const Tensor x = randn({rows, features});
  const Tensor y = linear(x, coefficients) + intercept + (noise * randn({rows, 1}));
  nn::Linear model = fit(x, y, devices, Until::loss_change);
  fmt::print("loss {:.5f} (the noise alone gives {:.5f})\n", mse_loss(model(x), y).item(), noise * noise);
  fmt::print("largest error in a coefficient {:.5f}, in the intercept {:.5f}\n",
             amax(abs(model.weight - coefficients)).item(), std::abs(model.bias.item() - intercept));
}

// Where the target is among the columns: under its exact name, or else in another case.
std::int64_t find_target(const std::vector<std::string>& columns, const std::string& target) {
  const bool exact = std::ranges::count(columns, target) > 0;
  const auto matches = [&](const std::string& name) {
    return exact ? name == target : strcasecmp(name.c_str(), target.c_str()) == 0;
  };
  if (std::ranges::count_if(columns, matches) == 1) return std::ranges::find_if(columns, matches) - columns.begin();
  throw Error(fmt::format("--target must name one column, and \"{}\" does not. The columns are: {}", target,
                          fmt::join(columns, ", ")));
}

void fit_table(const data::Table& table, const std::string& target_name, const std::vector<Device>& devices) {
  const std::int64_t target = find_target(table.columns, target_name);
  if (table.values.size(0) < 2 || table.values.size(1) < 2) {
    throw Error("a fit needs two rows, and a column beside the target");
  }
  std::vector<std::int64_t> others;
  for (std::int64_t column = 0; column < table.values.size(1); ++column) {
    if (column != target) others.push_back(column);
  }

  // With every column at mean 0 and deviation 1, one learning rate suits any units.
  const Tensor values = table.values.to(DType::float64);
  const Tensor centre = mean(values, 0);
  const Tensor constant = amax(values, 0) == amin(values, 0);
  const Tensor spread = masked_fill(sqrt(var(values, 0, {.correction = 0})), constant, 1);
  const Tensor standard = masked_fill((values - centre) / spread, constant, 0).to(DType::float32);
  const Tensor x = index_select(standard, 1, tensor(others, {std::ssize(others)}));
  const Tensor y = standard.narrow(1, target, 1).contiguous();
  // Columns that move together leave the loss flat long before the coefficients are right.
  nn::Linear model = fit(x, y, devices, Until::gradient);

  const double unit = spread[target].item();
  double intercept = centre[target].item() + (unit * model.bias.item());
  for (std::int64_t i = 0; i < std::ssize(others); ++i) {
    const std::int64_t column = others[i];
    const double coefficient = model.weight[0][i].item() * unit / spread[column].item();
    intercept -= coefficient * centre[column].item();
    fmt::print("{:>12.5g}  {}{}\n", coefficient, table.columns[column],
               constant[column].item<bool>() ? " (constant, so it tells nothing)" : "");
  }
  fmt::print("{:>12.5g}  (intercept)\n", intercept);
  const double unexplained = mse_loss(model(x), y).item();
  fmt::print("{}: R squared {:.4f}, root mean squared error {:.4g}\n", table.columns[target], 1 - unexplained,
             unit * std::sqrt(unexplained));
  if (x.size(0) <= x.size(1)) fmt::print("There are too few rows to fix the coefficients: others fit as well.\n");
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Fits a linear model by gradient descent, to made-up rows or to a table.");
  const example::Devices device_flag(app);
  int threads = 0;
  std::int64_t rows = 65'000;
  std::string path, target;
  data::CsvOptions csv;
  app.add_option("--threads", threads, "CPU threads; by default one for each core")->check(CLI::Range(1, 4096));
  auto* table = app.add_option("--csv", path, "A numeric table to fit");
  app.add_option("--rows", rows, "How many rows to make up")
      ->check(CLI::PositiveNumber)
      ->capture_default_str()
      ->excludes(table);
  table->needs(app.add_option("--target", target, "The column to predict")->needs(table));
  app.add_option("--columns", csv.columns, "The columns to predict from, as a,b,c; by default all others")
      ->delimiter(',')
      ->needs(table);
  app.add_option("--separator", csv.separator, "The character between cells, if it is misjudged")->needs(table);
  app.add_option("--decimal", csv.decimal, "The decimal mark, if the file leaves it open")->needs(table);
  app.add_option("--header", csv.header, "yes or no: whether the first row names the columns")->needs(table);

  return example::run(app, argc, argv, [&] {
    if (threads > 0) set_num_threads(threads);
    const std::vector<Device> devices = device_flag.get(1);
    const DeviceGuard guard(devices[0]);
    if (table->count() == 0) return fit_known_coefficients(rows, devices);
    if (!csv.columns.empty() && std::ranges::count(csv.columns, target) == 0) csv.columns.push_back(target);
    fit_table(data::read_csv(path, csv), target, devices);
  });
}
