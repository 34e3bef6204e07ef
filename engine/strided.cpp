#include "engine/strided.h"

#include <array>

#include "engine/tensor_impl.h"

namespace shoal::detail {

StridedLoops::StridedLoops(std::initializer_list<const Tensor*> tensors) {
  const TensorImpl& lead = impl(**tensors.begin());
  numel = lead.numel;
  std::array<const std::int64_t*, max_operands> steps{};
  for (const Tensor* tensor : tensors) {
    steps[operands] = detail::strides(*tensor).begin();
    first[operands] = data(*tensor);
    widths[operands] = static_cast<std::int64_t>(size_of(impl(*tensor).dtype));
    strides[operands][0] = widths[operands];
    ++operands;
  }

  // The dimensions that need a loop, by rising stride.
  std::array<int, Shape::max_size> order{};
  int count = 0;
  for (int dim = static_cast<int>(lead.shape.size()) - 1; dim >= 0; --dim) {
    if (lead.shape[dim] == 1) continue;
    int at = count++;
    for (; at > 0 && steps[0][order[at - 1]] > steps[0][dim]; --at) order[at] = order[at - 1];
    order[at] = dim;
  }

  for (int i = 0; i < count; ++i) {
    const int dim = order[i];
    bool continues = rank > 0;  // the previous loop, in every operand
    for (int k = 0; k < operands && continues; ++k) {
      continues = steps[k][dim] * widths[k] == strides[k][rank - 1] * sizes[rank - 1];
    }
    if (continues) {
      sizes[rank - 1] *= lead.shape[dim];
      continue;
    }
    for (int k = 0; k < operands; ++k) strides[k][rank] = steps[k][dim] * widths[k];
    sizes[rank++] = lead.shape[dim];
  }
  if (rank == 0) sizes[rank++] = 1;
}

}  // namespace shoal::detail
