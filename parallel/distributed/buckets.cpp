#include "parallel/distributed/buckets.h"

#include <algorithm>

#include "engine/copy.h"
#include "engine/link.h"
#include "engine/runtime/recorder.h"
#include "engine/tensor_impl.h"
#include "ops/convert.h"
#include "ops/multi_tensor.h"

namespace shoal::detail {
namespace {

// A tiny bucket's time is all in the number of messages. So two CPU ranks send it with the one by which they agree on
// the call, and both add, which gives the ring's bits. A trace shows the ring.
bool agree_and_sum_if_tiny(Group& group, const std::string& call, const Tensor& flat) {
  const std::size_t bytes = byte_size(flat);
  const bool tiny = group.size() == 2 && bytes != 0 && bytes <= 4096 && flat.device().is_cpu() && !listening();
  const std::vector<std::string> notes = group.agree(call, tiny ? std::string(data<char>(flat), bytes) : "");
  if (std::ranges::any_of(notes, &std::string::empty)) return false;
  const std::string& other = notes[1 - group.rank()];
  over_link(bytes, [&] { add_into(flat, from_host(other.data(), flat.shape(), flat.dtype(), flat.device())); });
  return true;
}

}  // namespace

Buckets::Buckets(Group& group, std::vector<Parameter> parameters, std::size_t bucket_bytes)
    : group_(group), parameters_(std::move(parameters)) {
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& tensor = parameters_[i].tensor;
    const bool fits = i > 0 && tensor.dtype() == parameters_[i - 1].tensor.dtype() &&
                      parameters_[i].sent_as == parameters_[i - 1].sent_as &&
                      (buckets_.back().elements + tensor.numel()) * size_of(tensor.dtype()) <= bucket_bytes;
    Bucket& bucket = fits ? buckets_.back() : buckets_.emplace_back(Bucket{i, i});
    ++bucket.end;
    ++bucket.missing;
    bucket.elements += tensor.numel();
    bucket_of_.push_back(buckets_.size() - 1);
  }
}

// All ranks must all-reduce in one order, so a full bucket waits for those before it. The last has nothing left to
// overlap with, and finish() sends it without a change of thread.
void Buckets::gradient_ready(std::size_t parameter) {
  --buckets_[bucket_of_[parameter]].missing;
  for (; next_ + 1 < buckets_.size() && buckets_[next_].missing == 0; ++next_)
    buckets_[next_].sent = group_.start("backward", all_reduce_of(next_));
}

void Buckets::finish() {
  for (; next_ < buckets_.size(); ++next_) group_.run("backward", all_reduce_of(next_));
  wait().rethrow();
}

// Moves a bucket's gradients into one flat tensor, of which they become views. Gives the all-reduce of that tensor.
std::function<Pending()> Buckets::pack(std::size_t index) {
  Bucket& bucket = buckets_[index];
  const Tensor flat = empty({bucket.elements}, parameters_[bucket.first].tensor.dtype(), group_.device());
  std::vector<Tensor> places, gradients;
  std::string names;  // for a trace
  std::int64_t offset = 0;
  for (std::size_t i = bucket.first; i < bucket.end; ++i) {
    const Tensor& weight = parameters_[i].tensor;
    places.push_back(view(flat, weight.shape(), dense_strides(weight), offset));
    gradients.push_back(weight.grad());
    offset += weight.numel();
    if (listening()) names.append(names.empty() ? "" : ", ").append(parameters_[i].name);
  }
  copy_each(places, gradients);
  report_role(flat, Role::gradient);
  for (std::size_t i = bucket.first; i < bucket.end; ++i) {
    const Tensor& weight = parameters_[i].tensor;
    weight.set_grad(weight.device() == flat.device() ? places[i - bucket.first] : Tensor());
  }
  bucket.places = std::move(places);

  return [&group = group_, flat, sent = converted(flat, parameters_[bucket.first].sent_as), index, names]() -> Pending {
    const Span span({Activity::bucket, names, group.device(), {}, byte_size(sent), std::int64_t(index)});
    const Span inner({Activity::collective, "all_reduce", group.device(), {}, byte_size(sent)});
    const std::string call =
        fmt::format("all_reduce of gradient bucket {}, {} [{}]", index, facts_of(sent.dtype()).name, sent.numel());
    const bool done = agree_and_sum_if_tiny(group, call, sent) || sent.numel() == 0;
    Pending summing = done ? Pending() : group.communicator().all_reduce(sent, ReduceOp::sum);
    if (sent.dtype() == flat.dtype()) return summing;
    return [summing, flat, sent] {
      if (summing) summing();
      copy_into(flat, sent);
    };
  };
}

// A Pipeline's parameters are on several devices. Their buckets pass through the group's device, one at a time.
std::function<Pending()> Buckets::all_reduce_of(std::size_t index) {
  Bucket& bucket = buckets_[index];
  const std::span own = std::span(parameters_).subspan(bucket.first, bucket.end - bucket.first);
  if (std::ranges::all_of(own, [&](const Parameter& each) { return each.tensor.device() == group_.device(); }))
    return pack(index);
  return [this, index, own] {
    if (const Pending summing = pack(index)()) summing();
    const std::vector<Tensor> sums = std::move(buckets_[index].places);
    for (std::size_t i = 0; i < own.size(); ++i) own[i].tensor.set_grad(copy_of(sums[i], own[i].tensor.device()));
    return Pending();
  };
}

const FirstFailure& Buckets::wait() noexcept {
  for (Bucket& bucket : buckets_) {
    if (!bucket.sent.valid()) continue;
    failure_.guard([&] {
      if (const Pending pending = bucket.sent.get()) pending();
    });
  }
  return failure_;
}

}  // namespace shoal::detail
