// Sorts a module's tensors into buckets, and gives each replica its copies of them.
#include "parallel/bucketed/replicate.h"

#include <algorithm>

#include "engine/runtime/recorder.h"
#include "engine/tensor_impl.h"
#include "nn/tree.h"
#include "parallel/bucketed/bucket.h"

namespace shoal::detail {
namespace {

// Every bucket costs the host a dozen calls for each GPU, so a large model has larger buckets and not more of them.
std::size_t usual_bucket_bytes(const ModuleTree& module, const std::vector<std::size_t>& distinct) {
  std::size_t total = 0;
  for (const std::size_t place : distinct) total += byte_size(*module.tensors[place].tensor);
  return std::max(total / 4, std::size_t{25} << 20);
}

struct Contents {
  std::vector<std::size_t> places;  // in the module's tree
  std::size_t bytes;
};

bool travel_together(const Member& a, const Member& b) {
  return a.is_parameter == b.is_parameter && a.tensor->device() == b.tensor->device() &&
         a.tensor->dtype() == b.tensor->dtype() && a.tensor->requires_grad() == b.tensor->requires_grad();
}

// Filled from the last tensor to the first, which is about the order in which backward completes their gradients. A
// tensor that fills a bucket has one of its own, and so needs no packing.
std::vector<Contents> fill_buckets(const ModuleTree& module, const std::vector<std::size_t>& distinct,
                                   std::size_t bucket_bytes) {
  std::vector<Contents> buckets;
  for (auto place = distinct.rbegin(); place != distinct.rend(); ++place) {
    const Member& member = module.tensors[*place];
    const std::size_t bytes = byte_size(*member.tensor);
    auto open = std::ranges::find_if(buckets, [&](const Contents& bucket) {
      return std::max(bucket.bytes, bytes) < bucket_bytes && travel_together(module.tensors[bucket.places[0]], member);
    });
    if (open == buckets.end()) open = buckets.insert(open, {{}, 0});
    open->places.push_back(*place);
    open->bytes += bytes;
  }
  return buckets;
}

}  // namespace

void place_replicas_in_buckets_of(std::size_t bucket_bytes, const nn::Module& module,
                                  const std::vector<nn::Module*>& copies, const std::vector<Device>& devices) {
  if (devices.empty()) return;
  const Span span({Activity::phase, "replicate", devices[0]});
  const ModuleTree source(module);
  std::vector<ModuleTree> replicas;
  replicas.reserve(copies.size());
  for (const nn::Module* copy : copies) replicas.push_back(source.of_copy("replicate", *copy));

  const std::vector<std::size_t> firsts = source.first_of_each();
  std::vector<std::size_t> distinct, tied;
  for (std::size_t place = 0; place < firsts.size(); ++place) {
    if (source.tensors[place].tensor->defined()) (firsts[place] == place ? distinct : tied).push_back(place);
  }
  if (bucket_bytes == 0) bucket_bytes = usual_bucket_bytes(source, distinct);

  Broadcast broadcast(std::min(2 * bucket_bytes, std::size_t{64} << 20));
  for (const Contents& bucket : fill_buckets(source, distinct, bucket_bytes)) {
    std::vector<Tensor> originals;
    originals.reserve(bucket.places.size());
    for (const std::size_t place : bucket.places) originals.push_back(*source.tensors[place].tensor);
    const bool parameters = source.tensors[bucket.places[0]].is_parameter;
    std::vector<Tensor> placed = replicate_bucket(originals, devices, parameters, broadcast);
    auto next = placed.begin();
    for (const ModuleTree& replica : replicas) {
      for (const std::size_t place : bucket.places) *replica.tensors[place].tensor = std::move(*next++);
    }
  }
  broadcast.send();
  for (const ModuleTree& replica : replicas) {
    for (const std::size_t place : tied) *replica.tensors[place].tensor = *replica.tensors[firsts[place]].tensor;
  }
}

void place_replicas_in_buckets(const nn::Module& module, const std::vector<nn::Module*>& copies,
                               const std::vector<Device>& devices) {
  place_replicas_in_buckets_of(0, module, copies, devices);
}

}  // namespace shoal::detail
