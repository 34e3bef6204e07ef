#include "nn/sequential.h"

#include "engine/require.h"
#include "nn/tree.h"

namespace shoal::nn {

Module& Sequential::operator[](std::size_t index) {
  detail::require(index < size(), "Sequential: there is no layer {} among {}.", index, size());
  return layers_[index].module();
}

Sequential Sequential::slice(std::size_t first, std::size_t count) const {
  detail::require(first <= size() && count <= size() - first, "slice: {} layers from {} do not fit in {}.", count,
                  first, size());
  Sequential part;
  for (std::size_t i = first; i < first + count; ++i) part.layers_.push_back(layers_[i]);
  detail::ModuleTree::set_training(part, training());
  return part;
}

Tensor Sequential::forward(const Tensor& x) {
  Tensor y = x;
  for (const detail::AnyLayer& layer : layers_) y = layer.forward(y);
  return y;
}

void Sequential::visit(Visitor& visitor) {
  for (std::size_t i = 0; i < size(); ++i) visitor.members(std::to_string(i).c_str(), layers_[i].module());
}

}  // namespace shoal::nn
