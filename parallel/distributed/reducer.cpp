// Keeping the list of a rank's wrapped parameters, and checking that all ranks hold the same values.
#include "parallel/distributed/reducer.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

constexpr std::uint64_t passes_between_comparisons = 1024;

// Two ranks that are threads may be handed the same module.
std::mutex claims;

Leaf& leaf_of_parameter(const Tensor& parameter) { return leaf_of("DistributedDataParallel", parameter); }

// Enough to tell two tensors apart, without sending them.
struct Digest {
  std::uint64_t hash;
  double sum, magnitude;
};

Digest digest_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  constexpr std::int64_t slice = 1 << 16;  // so that a large weight needs no large copy on the host
  const Tensor flat = tensor.detach().flatten();
  Digest digest{};
  for (std::int64_t first = 0; first < flat.numel(); first += slice) {
    const auto values = flat.narrow(0, first, std::min(slice, flat.numel() - first)).to_vector<double>();
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
    digest.hash = digest.hash * 31 + std::hash<std::string_view>()(bytes);
    for (const double value : values) {
      digest.sum += value;
      digest.magnitude += std::abs(value);
    }
  }
  return digest;
}

Digest read_digest(Unpacker& fields) {
  return {fields.read<std::uint64_t>(), fields.read<double>(), fields.read<double>()};
}

bool close(const Digest& a, const Digest& b) {
  const double tolerance = 1e-4 * a.magnitude;
  return std::abs(a.sum - b.sum) <= tolerance && std::abs(a.magnitude - b.magnitude) <= tolerance;
}

void require_alike(Group& group, const char* operation, std::span<const std::pair<std::string, Tensor>> tensors,
                   bool exactly, const char* subject, const char* advice) {
  std::string own;
  for (const auto& entry : tensors) {
    const Digest digest = digest_of(entry.second);
    own += pack(digest.hash, digest.sum, digest.magnitude);
  }
  const std::vector<std::string> notes =
      group.exchange(operation, fmt::format("a comparison of {} parameters", tensors.size()), own);
  std::vector<Unpacker> ranks(notes.begin(), notes.end());
  for (const auto& entry : tensors) {
    const Digest first = read_digest(ranks[0]);
    for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
      const Digest other = read_digest(ranks[rank]);
      require(other.hash == first.hash || (!exactly && close(first, other)),
              "{}: the {} {} differs between rank 0 and rank {} (its elements sum to {} and {}). {}", operation,
              subject, entry.first, rank, first.sum, other.sum, advice);
    }
  }
}

}  // namespace

std::shared_ptr<Reducer> Reducer::of(const std::shared_ptr<Group>& group) {
  std::shared_ptr<Reducer> reducer = group->reducer.lock();
  if (!reducer) group->reducer = reducer = std::make_shared<Reducer>(group);
  return reducer;
}

void Reducer::add(const Wrapping& wrapping) {
  const std::lock_guard lock(claims);
  for (const auto& [name, parameter] : wrapping.parameters) {
    // The node as it is: leaf_of() would read what its owner may be changing.
    const Node* leaf = impl(parameter).edge.node.get();
    require(leaf == nullptr || !leaf->observer || index_of(*leaf),
            "DistributedDataParallel: the parameter {} is already wrapped by another rank or group. Each rank needs a "
            "module of its own: build it inside the rank's function, or use nn::clone().",
            name);
  }
  wrappings_.push_back(&wrapping);
  list_parameters();
}

void Reducer::remove(const Wrapping& wrapping) {
  const std::lock_guard lock(claims);
  std::erase(wrappings_, &wrapping);
  list_parameters();
}

void Reducer::list_parameters() {
  const std::vector<Tracked> before = std::exchange(parameters_, {});
  const auto indices_before = std::exchange(indices_, {});
  for (const Tracked& parameter : before) leaf_of_parameter(parameter.tensor).observer = nullptr;
  const auto mark = std::make_shared<Mark>(weak_from_this(), std::nullopt);
  for (const Wrapping* wrapping : wrappings_) {
    for (const auto& [name, tensor] : wrapping->parameters) {
      Leaf& leaf = leaf_of_parameter(tensor);
      if (!indices_.emplace(&leaf, parameters_.size()).second) continue;  // tied to one of an earlier module
      leaf.observer = mark;
      const auto known = indices_before.find(&leaf);
      parameters_.push_back(known != indices_before.end() ? before[known->second] : Tracked{name, tensor});
      parameters_.back().wrapping = wrapping;
    }
  }
}

std::optional<std::size_t> Reducer::index_of(const Node& leaf) const {
  const auto found = indices_.find(&leaf);
  if (found == indices_.end()) return {};
  return found->second;
}

Reducer::Changes Reducer::take_changes() {
  Changes changes;
  for (Tracked& parameter : parameters_) {
    const std::uint64_t version = impl(parameter.tensor).storage->version;
    const std::uint64_t change = version - std::exchange(parameter.version, version);
    changes.written += change != 0 ? 1 : 0;
    if (change != 0 && parameter.partial) changes.midway = true;
    if (change == 0 || change == parameter.usual_change) continue;
    // The first pass sees the change that wrapping made, which says nothing about the optimizer's.
    parameter.usual_change = passes_ == 0 ? 0 : change;
    changes.suspect = true;
  }
  if (++passes_ % passes_between_comparisons == 0) changes.suspect = true;
  return changes;
}

void compare_weights(Group& group, const char* operation, std::span<const std::pair<std::string, Tensor>> parameters,
                     bool exactly) {
  require_alike(group, operation, parameters, exactly, "parameter",
                "Load, change and optimize the weights alike on every rank, or broadcast them afterwards. Step only "
                "after a backward() outside no_sync.");
}

void compare_earlier_gradients(Group& group, std::span<const Tracked> parameters) {
  std::vector<std::pair<std::string, Tensor>> gradients;
  for (const Tracked& parameter : parameters) {
    if (parameter.fresh) gradients.emplace_back(parameter.name, parameter.tensor.grad());
  }
  require_alike(group, "backward", gradients, false, "earlier gradient of",
                "It is from before the module was wrapped, so how to join the ranks' values is unknown. Call "
                "zero_grad(), or keep one wrapper from no_sync until the backward() after it.");
}

void compare_partial_gradients(Group& group, const char* operation, std::span<const Tensor> stepped) {
  const std::shared_ptr<Reducer> reducer = group.reducer.lock();
  if (!reducer) return;
  std::vector<std::pair<std::string, Tensor>> gradients;
  for (const Tensor& parameter : stepped) {
    const std::optional<std::size_t> index = reducer->index_of(leaf_of_parameter(parameter));
    if (index && reducer->parameters()[*index].partial)
      gradients.emplace_back(reducer->parameters()[*index].name, parameter.grad());
  }
  if (gradients.empty()) return;
  require_alike(group, operation, gradients, true, "gradient of",
                "It is from a pass under no_sync. Step only after a backward() outside the guard.");
}

}  // namespace shoal::detail
