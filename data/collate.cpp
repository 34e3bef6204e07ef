// Each tensor of a batch is allocated once, and every sample is copied into its row.
#include "data/collate.h"

#include <cmath>

#include "engine/copy.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"
#include "ops/create.h"

namespace shoal::detail {
namespace {

std::string described(const Tensor& tensor) {
  return tensor.defined() ? fmt::format("{} {}", tensor.dtype(), tensor.shape()) : "undefined";
}

// Tensor `which` of every sample.
Tensor join(const std::vector<std::vector<Tensor*>>& samples, std::size_t which, std::optional<Scalar> padding) {
  const Tensor& first = *samples[0][which];
  std::vector<std::int64_t> sizes{std::ssize(samples)};
  if (first.defined()) sizes.insert(sizes.end(), first.shape().begin(), first.shape().end());
  for (std::size_t row = 1; row < samples.size(); ++row) {
    const Tensor& tensor = *samples[row][which];
    if (!first.defined() && !tensor.defined()) continue;
    const bool alike =
        first.defined() && tensor.defined() && tensor.dtype() == first.dtype() && tensor.dim() == first.dim();
    if (!alike || (!padding && tensor.shape() != first.shape())) {
      throw SamplesDiffer(
          fmt::format("tensor {} is {} in one sample and {} in another. {}", which, described(first), described(tensor),
                      alike ? "Resize or crop them to one shape, or collate with data::Pad{}."
                            : "Give them one dtype and one number of dimensions."),
          row);
    }
    for (int dim = 0; dim < tensor.dim(); ++dim) sizes[dim + 1] = std::max(sizes[dim + 1], tensor.size(dim));
  }
  if (!first.defined()) return {};

  if (padding && !is_floating(first.dtype())) {
    const auto value = padding->as<double>();
    require(first.dtype() == DType::boolean ? value == 0 || value == 1 : value == std::trunc(value),
            "tensor {} is {}, which cannot hold the padding {}. Give Pad a value for each tensor.", which,
            first.dtype(), value);
  }
  Tensor batch = padding ? full(sizes, *padding, {first.dtype(), first.device()}) : empty(sizes, first);
  const Shape row_strides = row_major(std::vector(sizes.begin() + 1, sizes.end()));
  for (std::int64_t row = 0; row < std::ssize(samples); ++row) {
    const Tensor& tensor = *samples[row][which];
    copy_into(view(batch, tensor.shape(), row_strides, row * strides(batch)[0]), tensor);
  }
  return batch;
}

}  // namespace

void join_samples(const std::vector<std::vector<Tensor*>>& samples, const std::vector<Scalar>* padding) {
  require(!samples.empty(), "there are no samples to collate.");
  const std::size_t count = samples[0].size();
  for (std::size_t row = 1; row < samples.size(); ++row) {
    if (samples[row].size() == count) continue;
    throw SamplesDiffer(fmt::format("one sample has {} tensors and another has {}.", count, samples[row].size()), row);
  }
  if (padding) {
    require(padding->size() == 1 || padding->size() == count,
            "Pad has {} values, and a sample has {} tensors. Give one for each, or one for all.", padding->size(),
            count);
  }
  for (std::size_t which = 0; which < count; ++which) {
    *samples[0][which] =
        join(samples, which, padding ? std::optional((*padding)[which % padding->size()]) : std::nullopt);
  }
}

}  // namespace shoal::detail
