// Modules: plain copyable structs that list their members.
#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

#include "state_dict.h"

namespace shoal {

namespace nn {
class Module;
}

namespace detail {

struct ModuleTree;

// One thing that a module lists: a module or a tensor.
struct Member {
  std::string name;
  nn::Module* module = nullptr;
  Tensor* tensor = nullptr;
  bool is_parameter = false;
};

// Takes the first name off "a, b, c".
std::string next_name(std::string_view& names);
// "map.key"
std::string keyed_name(const std::string& map, std::string_view key);
inline std::string keyed_name(const std::string& map, std::integral auto key) {
  return keyed_name(map, std::to_string(key));
}
// An Error that names `op` if copying `module` as a `type` would cut off a part of it.
void require_exact_type(const char* op, const nn::Module& module, const std::type_info& type);
void give_own_tensors(nn::Module& copy, const nn::Module& original);

}  // namespace detail

namespace nn {

// A tensor that a module trains. A plain Tensor member that SHOAL_MODULE lists is a buffer. Assigning one Parameter to
// another ties them, and they stay tied through to(), clone() and replicate().
class Parameter : public Tensor {
 public:
  Parameter() = default;
  Parameter(const Tensor& initial);
  Parameter(const Parameter&) = default;
  Parameter& operator=(const Parameter&) & = default;
  Parameter& operator=(const Tensor&) = delete;  // would leave an optimizer with the old tensor: use copy_
  ~Parameter() = default;
};

// Collects what SHOAL_MODULE lists.
class Visitor {
 public:
  // `names` has one comma-separated name per member.
  template <class... Members>
  void members(const char* names, Members&... listed) {
    [[maybe_unused]] std::string_view rest = names;
    (add(detail::next_name(rest), listed), ...);
  }

  // The struct that holds them, in which a layer that is left out can then be found.
  template <class Holder>
  void holder(const Holder& object) {
    bytes_ = {reinterpret_cast<const std::byte*>(&object), sizeof object};
  }

 private:
  friend struct detail::ModuleTree;

  template <class T>
  void add(const std::string& name, T& member) {
    static_assert(!std::is_const_v<T>, "SHOAL_MODULE cannot list a const member: to() and replicate() change it");
    if constexpr (std::derived_from<T, Module>) {
      found_.push_back({.name = name, .module = &member});
    } else if constexpr (std::derived_from<T, Tensor>) {
      found_.push_back({.name = name, .tensor = &member, .is_parameter = std::derived_from<T, Parameter>});
    } else if constexpr (requires { member.has_value(); }) {
      if (member) add(name, *member);
    } else if constexpr (requires { member.key_comp(), member.at(member.begin()->first); }) {
      for (auto& entry : member) add(detail::keyed_name(name, entry.first), entry.second);
    } else {
      static_assert(
          requires {
            member[0];
            member.size();
          },
          "SHOAL_MODULE lists modules, Parameters, Tensors, and std::vector, std::map or std::optional of them");
      for (std::size_t i = 0; i < member.size(); ++i) add(name + "." + std::to_string(i), member[i]);
    }
  }

  std::vector<detail::Member> found_;
  std::span<const std::byte> bytes_;
};

// Without `strict`, keys that are missing or unexpected are returned instead of being an Error.
struct LoadOptions {
  bool strict = true;
};
struct LoadResult {
  std::vector<std::string> missing, unexpected;
};

// A copy shares its tensors, as a copy of a Tensor does. A module that lists two copies of one layer, as
// std::vector<Block>(4, Block()) makes, is an Error that points to clone().
class Module {
 public:
  Module();
  Module(const Module& other);
  Module& operator=(const Module&) = default;
  virtual ~Module();

  // Written by SHOAL_MODULE.
  virtual void visit(Visitor& visitor) = 0;

  // Each once, in the order listed.
  std::vector<Tensor> parameters() const;
  std::vector<std::pair<std::string, Tensor>> named_parameters() const;
  // This one and all below it.
  std::vector<Module*> modules();
  // The tensors themselves: "conv.weight", "blocks.0.fc.bias". A tied one is under each of its names.
  StateDict state_dict() const;
  // Copies into the tensors in place, all or nothing. Accepts a "module." prefix on every key, and any of a tied
  // tensor's names.
  LoadResult load_state_dict(const StateDict& state, LoadOptions options = {});
  // In place: handles taken earlier (an optimizer's) stay good. A dtype applies to the floating tensors.
  void to(Device device);
  void to(DType dtype);
  // Switches this module and all below it between training and evaluation.
  void train(bool on = true);
  void eval() { train(false); }
  bool training() const { return training_; }
  // Gradients become undefined.
  void zero_grad();

 private:
  friend struct detail::ModuleTree;
  bool training_ = true;
  std::uint64_t identity_;  // shared by copies, not by clones
};
// Prints the tree of modules with their tensors' shapes, and the number of parameters.
std::ostream& operator<<(std::ostream& stream, const Module& module);

// Lists a module's members: modules, Parameters, Tensors, and std::vector, std::map or std::optional of them. Works in
// a struct declared inside a function, too. A derived module lists its base's members again.
#define SHOAL_MODULE(...)                                           \
  void visit(::shoal::nn::Visitor& shoal_visitor) override {        \
    shoal_visitor.holder(*this);                                    \
    shoal_visitor.members(#__VA_ARGS__ __VA_OPT__(, ) __VA_ARGS__); \
  }

// A copy with tensors of its own; an Error if it would slice.
template <class M>
M clone(const M& module) {
  detail::require_exact_type("clone", module, typeid(M));
  M copy = module;
  detail::give_own_tensors(copy, module);
  return copy;
}

}  // namespace nn
}  // namespace shoal
