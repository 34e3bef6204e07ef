// Finds a layer that its module holds but does not list. C++ cannot enumerate a struct's members, so every module
// registers its address, and one that lies within another's bytes is a member of it.
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "engine/runtime/warn.h"
#include "engine/tensor_impl.h"
#include "nn/layers.h"
#include "nn/sequential.h"
#include "nn/tree.h"

namespace shoal {

using namespace detail;

namespace {

struct LiveModules {
  std::mutex mutex;
  std::set<const void*> addresses;
};

LiveModules& live() {
  static LiveModules& modules = *[] {  // outlives main
    const auto unlock = [] { live().mutex.unlock(); };
    pthread_atfork([] { live().mutex.lock(); }, unlock, unlock);
    return new LiveModules;
  }();
  return modules;
}

std::vector<const nn::Module*> modules_within(std::span<const std::byte> bytes) {
  const std::lock_guard lock(live().mutex);
  std::vector<const nn::Module*> found;
  const auto end = live().addresses.lower_bound(bytes.data() + bytes.size());
  for (auto each = live().addresses.lower_bound(bytes.data()); each != end; ++each)
    found.push_back(static_cast<const nn::Module*>(*each));
  return found;
}

}  // namespace

nn::Module::Module() : identity_(0) {
  ModuleTree::renew_identity(*this);
  const std::lock_guard lock(live().mutex);
  live().addresses.insert(this);
}

nn::Module::Module(const Module& other) : Module() { *this = other; }

nn::Module::~Module() {
  const std::lock_guard lock(live().mutex);
  live().addresses.erase(this);
}

void ModuleTree::warn_of_unlisted() const {
  if (is_allowed(Warning::unlisted_layer)) return;
  const std::set<const nn::Module*> listed(modules.begin(), modules.end());
  const auto is_left_out = [&](const Tensor* tensor) {  // and is not tied to one that is listed
    const auto same = [&](const Member& member) { return Access::pointer(*member.tensor) == Access::pointer(*tensor); };
    return tensor->defined() && std::ranges::none_of(tensors, same);
  };
  for (nn::Module* holder : modules) {
    nn::Visitor visitor;
    holder->visit(visitor);
    for (const nn::Module* layer : modules_within(visitor.bytes_)) {
      if (listed.contains(layer)) continue;
      const bool drops = dynamic_cast<const nn::Dropout*>(layer) || dynamic_cast<const nn::Dropout2d*>(layer);
      if (!drops && std::ranges::none_of(tensors_of(*layer), is_left_out)) continue;
      warn(Warning::unlisted_layer,
           "Module: {} holds a {} that its SHOAL_MODULE does not list, so that layer is not trained, saved, moved or "
           "switched by eval(). {}",
           type_name(typeid(*holder)), type_name(typeid(*layer)),
           dynamic_cast<const Lambda*>(holder) ? "A lambda lists nothing: write a module." : "List it.");
    }
  }
}

}  // namespace shoal
