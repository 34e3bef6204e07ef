#include "nn/tree.h"

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <memory_resource>
#include <unordered_map>

#include "engine/autograd/graph.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {

std::string next_name(std::string_view& names) {
  const std::size_t comma = std::min(names.find(','), names.size());
  std::string_view name = names.substr(0, comma);
  names.remove_prefix(std::min(comma + 1, names.size()));
  name = name.substr(0, name.find_last_not_of(' ') + 1);
  return std::string(name.substr(name.find_last_of(" >:*") + 1));  // of this->weight and Base::weight, too
}

std::string keyed_name(const std::string& map, std::string_view key) {
  require(
      !key.empty() && key.find('.') == std::string_view::npos,
      "SHOAL_MODULE: {} has the key \"{}\". A key becomes a name in the state dict, so it cannot be empty or have a "
      "dot.",
      map, key);
  return fmt::format("{}.{}", map, key);
}

ModuleTree::ModuleTree(const nn::Module& root) {
  modules.reserve(8);
  tensors.reserve(8);
  add(const_cast<nn::Module&>(root), "");  // visit() is not const, but only lists
  const std::vector<std::size_t> firsts = first_of_each();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Member &first = tensors[firsts[i]], &again = tensors[i];
    require(first.module == again.module || first.module->identity_ != again.module->identity_,
            "Module: \"{}\" and \"{}\" belong to copies of one layer, which share their tensors. Construct each layer, "
            "or use nn::clone(layer). To tie weights on purpose, assign one Parameter to another.",
            first.name, again.name);
  }
  if (listening()) name_parameters();
}

void ModuleTree::name_parameters() const {
  const auto depth = [](const std::string& name) { return name.empty() ? -1 : std::ranges::count(name, '.'); };
  for (const Member& member : tensors) {
    Node* const node = member.is_parameter && member.tensor->defined() ? impl(*member.tensor).edge.node.get() : nullptr;
    Leaf* const leaf = node != nullptr ? node->as_leaf() : nullptr;
    if (leaf == nullptr) continue;
    const std::lock_guard lock(leaf->mutex);
    if (depth(member.name) > depth(leaf->parameter)) leaf->parameter = member.name;
  }
}

void ModuleTree::add(nn::Module& module, const std::string& prefix) {
  modules.push_back(&module);
  for (Member& member : members_of(module)) {
    if (member.module) {
      add(*member.module, prefix + member.name + ".");
    } else {
      tensors.push_back({prefix + member.name, &module, member.tensor, member.is_parameter});
    }
  }
}

std::vector<Member> ModuleTree::members_of(const nn::Module& module) {
  nn::Visitor visitor;
  visitor.found_.reserve(8);
  const_cast<nn::Module&>(module).visit(visitor);
  return std::move(visitor.found_);
}

std::vector<Tensor*> ModuleTree::tensors_of(const nn::Module& module) {
  std::vector<Tensor*> tensors;
  tensors.reserve(8);
  const auto add = [&](const nn::Module& each, const auto& self) -> void {
    for (const Member& member : members_of(each))
      member.module ? self(*member.module, self) : tensors.push_back(member.tensor);
  };
  add(module, add);
  return tensors;
}

ModuleTree ModuleTree::of_copy(const char* op, const nn::Module& copy) const {
  ModuleTree tree(copy);
  require(tree.tensors.size() == tensors.size(), "{}: a copy of the module lists {} tensors, but the module lists {}.",
          op, tree.tensors.size(), tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    require(tree.tensors[i].tensor != tensors[i].tensor,
            "{}: \"{}\" is reached through a reference or a pointer, so a copy of the module has none of its own. Hold "
            "it by value.",
            op, tensors[i].name);
  }
  return tree;
}

std::vector<std::size_t> ModuleTree::first_of_each() const {
  std::array<std::byte, 1024> room;  // so that a small module's map allocates nothing
  std::pmr::monotonic_buffer_resource arena(room.data(), room.size());
  std::pmr::unordered_map<const TensorImpl*, std::size_t> seen(&arena);
  std::vector<std::size_t> firsts;
  firsts.reserve(tensors.size());
  for (const Member& member : tensors) {
    const std::size_t own = firsts.size();
    firsts.push_back(member.tensor->defined() ? seen.try_emplace(&impl(*member.tensor), own).first->second : own);
  }
  return firsts;
}

void ModuleTree::renew_identity(nn::Module& module) {
  static std::atomic<std::uint64_t> next = 0;
  module.identity_ = next++;
}

std::string type_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> full(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                    std::free);
  std::string name = full ? full.get() : type.name();
  if (name.starts_with("shoal::detail::LambdaOf<")) return "Lambda";
  int depth = 0;  // of brackets, inside which "::" does not end a scope
  for (std::size_t i = name.size(); i > 0; --i) {
    depth += name[i - 1] == '>' ? 1 : name[i - 1] == '<' ? -1 : 0;
    if (depth == 0 && name[i - 1] == ':') return name.substr(i);
  }
  return name;
}

void require_exact_type(const char* op, const nn::Module& module, const std::type_info& type) {
  if (typeid(module) == type) return;
  fail("{}: the module is a {} but was passed as a {}, so a copy would lose a part of it. Pass it as its own type.", op,
       type_name(typeid(module)), type_name(type));
}

}  // namespace shoal::detail
