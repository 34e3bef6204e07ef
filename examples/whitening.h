// Whitening replaces a linear model's features by combinations of them that are uncorrelated and of variance 1.
// Gradient descent then converges equally fast in every direction, however the features move together.
#pragma once

#include <shoal.h>

#include <cmath>
#include <limits>
#include <map>
#include <vector>

namespace example {

inline double root_mean_square(const shoal::Tensor& x) { return std::sqrt(mean(x * x).item()); }

// Columns moved to start at 0 and scaled into [-1, 1], so that large values such as times keep their small differences.
struct Scaled {
  explicit Scaled(const shoal::Tensor& columns) : origin(columns[0]), unit(amax(abs(columns - origin), 0)) {
    const shoal::Tensor constant = unit == 0;
    unit = masked_fill(unit, constant, 1);
    values = (columns - origin) / unit;
    // Whole numbers were read exactly; others were rounded in proportion to their size before the move.
    const shoal::Tensor exact = constant | all((columns == round(columns)) & (abs(columns) < 0x1p53), 0);
    const shoal::Tensor size = masked_fill(amax(abs(columns), 0) / unit, exact, 0);
    noise = (size + 8) * std::numeric_limits<double>::epsilon();  // the 8 allows for the arithmetic of the fit
  }

  shoal::Tensor origin, unit, values;
  shoal::Tensor noise;  // for each column, how far rounding may have moved its values
};

// A value for the intercept and then one for each feature, in the table's units.
struct Coefficients {
  std::vector<double> values;
  std::vector<double> errors;  // how far from exact least squares rounding may have moved each
};

class Whitening {
 public:
  // Gram-Schmidt on a column of ones and then the features.
  explicit Whitening(const shoal::Tensor& x) {
    constexpr shoal::TensorOptions float64{.dtype = shoal::DType::float64};
    const Scaled scaled(x);
    const std::int64_t rows = x.size(0), terms = x.size(1) + 1;
    white_ = shoal::cat({shoal::ones({1, rows}, float64), scaled.values.transpose(0, 1)});
    noise_ = pad(scaled.noise, {1, 0});
    mix_ = shoal::eye(terms, float64);
    to_units_ = diag(pad(1 / scaled.unit, {1, 0}, 1));
    to_units_[0].narrow(0, 1, terms - 1).copy_(-scaled.origin / scaled.unit);

    for (std::int64_t term = 1; term < terms; ++term) {
      shoal::Tensor column = white_[term], mix = mix_[term];
      for (int pass = 0; pass < 2; ++pass) {  // the second removes what rounding left in the first
        const shoal::Tensor shares = matmul(white_.narrow(0, 0, term), column) / rows;
        column -= matmul(shares, white_.narrow(0, 0, term));
        mix -= matmul(shares, mix_.narrow(0, 0, term));
      }
      const double left = root_mean_square(column);
      const bool redundant = left <= 10 * matmul(abs(mix), noise_).item();
      if (redundant) sources_[term] = terms_in(mix, term);
      column *= redundant ? 0 : 1 / left;
      mix *= redundant ? 0 : 1 / left;
    }
  }

  // [rows, features]. A feature that follows from earlier ones is all zeros, and so gets no coefficient.
  shoal::Tensor features() const { return white_.slice(0, 1).transpose(0, 1).contiguous(); }
  // For each such term, the terms that it follows from. Term 0 is the intercept, and term i + 1 is feature i.
  const std::map<std::int64_t, std::vector<std::int64_t>>& sources() const { return sources_; }

  // From the bias and weights that fit features() to `y` and leave `residual`, a root mean square. The errors are the
  // first-order bound for least squares whose columns are each off by their noise.
  Coefficients coefficients(const shoal::Tensor& fitted, const Scaled& y, double residual) const {
    const shoal::Tensor scaled = matmul(fitted, mix_);
    const shoal::Tensor reach = linear(to_units_, mix_);  // how far each weight moves each coefficient
    const shoal::Tensor errors = (sum(abs(reach), 1) * (y.noise + matmul(abs(scaled), noise_))) +
                                 (matmul(abs(matmul(reach, mix_)), noise_) * residual);
    const shoal::Tensor values = (matmul(to_units_, scaled) * y.unit) + pad(y.origin, {0, fitted.size(0) - 1});
    return {values.to_vector<double>(), (errors * y.unit).to_vector<double>()};
  }

 private:
  // The terms before `end` that have a part in a combination.
  std::vector<std::int64_t> terms_in(const shoal::Tensor& mix, std::int64_t end) const {
    const shoal::Tensor doubt = 1000 * matmul(abs(mix), noise_) * sum(abs(to_units_), 1);
    return shoal::arange(end)[(abs(matmul(to_units_, mix)) > doubt).narrow(0, 0, end)].to_vector<std::int64_t>();
  }

  shoal::Tensor white_;     // [terms, rows]
  shoal::Tensor mix_;       // row i is white_[i] as a combination of the scaled terms
  shoal::Tensor to_units_;  // from coefficients of the scaled terms to those of the table's columns
  shoal::Tensor noise_;
  std::map<std::int64_t, std::vector<std::int64_t>> sources_;
};

}  // namespace example
