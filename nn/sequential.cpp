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

Tensor Sequential::forward(const Tensor& x) { return detail::SequentialAccess::run(*this, 0, size(), x, {}); }

void Sequential::visit(Visitor& visitor) {
  for (std::size_t i = 0; i < size(); ++i) visitor.members(std::to_string(i).c_str(), layers_[i].module());
}

}  // namespace shoal::nn

namespace shoal::detail {

Tensor SequentialAccess::run(const nn::Sequential& model, std::size_t first, std::size_t end, Tensor x,
                             Further further) {
  for (std::size_t i = first; i < std::min(end, model.size()); ++i) x = model.layers_[i].forward(x, further);
  return x;
}

bool SequentialAccess::takes(const nn::Sequential& model, std::size_t first, std::size_t end, std::size_t further) {
  for (std::size_t i = first; i < std::min(end, model.size()); ++i) {
    if (model.layers_[i].takes(further)) return true;
  }
  return false;
}

void SequentialAccess::require_takes(const char* operation, const nn::Sequential& model, std::size_t further) {
  require(further == 0 || takes(model, 0, model.size(), further),
          "{}: there are {} inputs, but no layer's forward takes {} tensors. A layer can take up to four.", operation,
          further + 1, further + 1);
}

void SequentialAccess::lacks_inputs(const nn::Module& layer, std::size_t further) {
  fail("Sequential: the layer {} has no forward that takes {} tensors. Pass the model all that it needs.",
       type_name(typeid(layer)), further + 1);
}

}  // namespace shoal::detail
