// Layers in a row.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "module.h"

namespace shoal {

namespace detail {

// Any module with forward(Tensor), held by value.
class AnyLayer {
 public:
  template <std::derived_from<nn::Module> Layer>
  explicit AnyLayer(Layer layer)
      : module_(std::make_unique<Layer>(std::move(layer))),
        forward_([](nn::Module& self, const Tensor& x) -> Tensor { return static_cast<Layer&>(self).forward(x); }),
        copy_([](const nn::Module& self) { return AnyLayer(static_cast<const Layer&>(self)); }) {}
  AnyLayer(const AnyLayer& other) : AnyLayer(other.copy_(*other.module_)) {}
  AnyLayer(AnyLayer&&) noexcept = default;
  AnyLayer& operator=(const AnyLayer& other) { return *this = AnyLayer(other); }
  AnyLayer& operator=(AnyLayer&&) noexcept = default;
  ~AnyLayer() = default;

  nn::Module& module() const { return *module_; }
  Tensor forward(const Tensor& x) const { return forward_(*module_, x); }

 private:
  std::unique_ptr<nn::Module> module_;
  Tensor (*forward_)(nn::Module&, const Tensor&);
  AnyLayer (*copy_)(const nn::Module&);
};

struct SequentialAccess;

}  // namespace detail

namespace nn {

// Holds copies of any modules with forward(Tensor), a user's own and other Sequentials too. A lone Sequential as the
// argument is copied; push_back nests it.
struct Sequential : Module {
  template <std::derived_from<Module>... Layers>
  explicit Sequential(Layers... layers) {
    (push_back(std::move(layers)), ...);
  }

  template <class Layer>
  void push_back(Layer layer) {
    layers_.emplace_back(std::move(layer));
  }
  std::size_t size() const { return layers_.size(); }
  Module& operator[](std::size_t index);
  // Copies of `count` layers, which share their tensors with these.
  Sequential slice(std::size_t first, std::size_t count) const;

  Tensor forward(const Tensor& x);
  Tensor operator()(const Tensor& x) { return forward(x); }
  void visit(Visitor& visitor) override;

 private:
  friend struct detail::SequentialAccess;
  std::vector<detail::AnyLayer> layers_;
};

}  // namespace nn

// For a pipeline, which runs the model's own layers a few at a time.
struct detail::SequentialAccess {
  static const std::vector<AnyLayer>& layers(const nn::Sequential& model) { return model.layers_; }
};

}  // namespace shoal
