// Layers in a row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "module.h"

namespace shoal {

namespace nn {
struct Sequential;
}

namespace detail {

using Further = std::span<const Tensor>;

// For a pipeline, which runs the model's own layers a few at a time: those from `first` up to `end`.
struct SequentialAccess {
  static Tensor run(const nn::Sequential& model, std::size_t first, std::size_t end, Tensor x, Further further);
  // Whether any takes this many further inputs.
  static bool takes(const nn::Sequential& model, std::size_t first, std::size_t end, std::size_t further);
  static void require_takes(const char* operation, const nn::Sequential& model, std::size_t further);
  [[noreturn]] static void lacks_inputs(const nn::Module& layer, std::size_t further);
};

// A function as a layer. It is held in place, so that a layer which it has captured is found, and warned of.
struct Lambda : nn::Module {};
template <class Function>
struct LambdaOf : Lambda {
  explicit LambdaOf(Function body) : function(std::move(body)) {}
  Function function;
  SHOAL_MODULE()

  template <class... Tensors>
  auto forward(const Tensors&... inputs) -> std::invoke_result_t<Function&, const Tensors&...> {
    return function(inputs...);
  }
};

template <class T>
concept ModuleOrFunction = std::derived_from<T, nn::Module> || std::invocable<T&, const Tensor&> ||
    std::invocable<T&, const Tensor&, const Tensor&> ||
    std::invocable<T&, const Tensor&, const Tensor&, const Tensor&> ||
    std::invocable<T&, const Tensor&, const Tensor&, const Tensor&, const Tensor&>;

// Any module with forward(Tensor), or with up to three further tensors, held by value.
class AnyLayer {
 public:
  template <std::derived_from<nn::Module> Layer>
  explicit AnyLayer(Layer layer)
      : module_(std::make_unique<Layer>(std::move(layer))),
        forward_(&forward_as<Layer>),
        takes_(&takes_as<Layer>),
        copy_([](const nn::Module& self) { return AnyLayer(static_cast<const Layer&>(self)); }) {}
  AnyLayer(const AnyLayer& other) : AnyLayer(other.copy_(*other.module_)) {}
  AnyLayer(AnyLayer&&) noexcept = default;
  AnyLayer& operator=(const AnyLayer& other) { return *this = AnyLayer(other); }
  AnyLayer& operator=(AnyLayer&&) noexcept = default;
  ~AnyLayer() = default;

  nn::Module& module() const { return *module_; }
  // Passes the further inputs on only if the layer takes them.
  Tensor forward(const Tensor& x, Further further = {}) const { return forward_(*module_, x, further); }
  bool takes(std::size_t further) const { return takes_(*module_, further); }

 private:
  template <class Layer, class... More>
  static constexpr bool has_forward = requires(Layer& layer, const Tensor& x, const More&... more) {
    { layer.forward(x, more...) } -> std::convertible_to<Tensor>;
  };

  template <class Layer>
  static bool takes_as(const nn::Module& self, std::size_t further) {
    if constexpr (std::same_as<Layer, nn::Sequential>)
      return SequentialAccess::takes(static_cast<const Layer&>(self), 0, SIZE_MAX, further);
    return (further == 1 && has_forward<Layer, Tensor>) || (further == 2 && has_forward<Layer, Tensor, Tensor>) ||
           (further == 3 && has_forward<Layer, Tensor, Tensor, Tensor>);
  }

  template <class Layer>
  static Tensor forward_as(nn::Module& self, const Tensor& x, Further more) {
    auto& layer = static_cast<Layer&>(self);
    if constexpr (std::same_as<Layer, nn::Sequential>) return SequentialAccess::run(layer, 0, SIZE_MAX, x, more);
    if constexpr (has_forward<Layer, Tensor>) {
      if (more.size() == 1) return layer.forward(x, more[0]);
    }
    if constexpr (has_forward<Layer, Tensor, Tensor>) {
      if (more.size() == 2) return layer.forward(x, more[0], more[1]);
    }
    if constexpr (has_forward<Layer, Tensor, Tensor, Tensor>) {
      if (more.size() == 3) return layer.forward(x, more[0], more[1], more[2]);
    }
    if constexpr (has_forward<Layer>) return layer.forward(x);
    static_assert(has_forward<Layer> || has_forward<Layer, Tensor> || has_forward<Layer, Tensor, Tensor> ||
                      has_forward<Layer, Tensor, Tensor, Tensor>,
                  "a layer of a Sequential needs a forward from tensors to a Tensor");
    SequentialAccess::lacks_inputs(self, more.size());
  }

  std::unique_ptr<nn::Module> module_;
  Tensor (*forward_)(nn::Module&, const Tensor&, Further);
  bool (*takes_)(const nn::Module&, std::size_t);
  AnyLayer (*copy_)(const nn::Module&);
};

}  // namespace detail

namespace nn {

// Holds copies of any modules with forward(Tensor), a user's own and other Sequentials too, and of functions such as
// lambdas. A lone Sequential as the argument is copied; push_back nests it.
struct Sequential : Module {
  template <detail::ModuleOrFunction... Layers>
  explicit Sequential(Layers... layers) {
    (push_back(std::move(layers)), ...);
  }

  template <class Layer>
  void push_back(Layer layer) {
    if constexpr (std::derived_from<Layer, Module>) {
      layers_.emplace_back(std::move(layer));
    } else {
      layers_.emplace_back(detail::LambdaOf<Layer>(std::move(layer)));
    }
  }
  std::size_t size() const { return layers_.size(); }
  Module& operator[](std::size_t index);
  // Copies of `count` layers, which share their tensors with these.
  Sequential slice(std::size_t first, std::size_t count) const;

  Tensor forward(const Tensor& x);
  Tensor operator()(const Tensor& x) { return forward(x); }
  // Further inputs, such as a mask, go to each layer whose forward takes them.
  template <std::convertible_to<Tensor> Second, std::convertible_to<Tensor>... More>
  Tensor forward(const Tensor& x, const Second& second, const More&... more) {
    const std::vector<Tensor> further{second, more...};
    detail::SequentialAccess::require_takes("Sequential", *this, further.size());
    return detail::SequentialAccess::run(*this, 0, size(), x, further);
  }
  void visit(Visitor& visitor) override;

 private:
  friend struct detail::SequentialAccess;
  std::vector<detail::AnyLayer> layers_;
};

}  // namespace nn

}  // namespace shoal
