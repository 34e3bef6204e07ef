// The reduce has two nodes. One starts it as soon as the bucket's gradients are complete; the other, at the end of the
// pass, makes the GPUs wait for it and hands the sums on.
#include "parallel/bucketed/by_collectives.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "engine/autograd/graph.h"
#include "engine/copy.h"
#include "engine/runtime/recorder.h"
#include "ops/multi_tensor.h"

namespace shoal::detail {
namespace {

// Where tensors lie in a flat bucket: one after another, each in its own order in memory.
class Packing {
 public:
  void add(const Tensor& like) {
    parts_.push_back({like.shape(), dense_strides(like), numel_});
    numel_ += like.numel();
    dtype_ = like.dtype();
  }
  std::int64_t numel() const { return numel_; }
  Tensor allocate(Device device) const { return empty({numel_}, dtype_, device); }

  std::vector<Tensor> views_of(const Tensor& flat) const {
    std::vector<Tensor> views;
    views.reserve(parts_.size());
    for (const Part& part : parts_) views.push_back(view(flat, part.shape, part.strides, part.offset));
    return views;
  }

  // Whether these are one tensor that already lies as the bucket does.
  bool is_flat(std::span<const Tensor> tensors) const {
    return tensors.size() == 1 && tensors[0].defined() && has_strides(tensors[0], parts_[0].strides);
  }

  // An undefined tensor gives zeros.
  Tensor packed(std::span<const Tensor> tensors, Device device) const {
    Tensor flat = allocate(device);
    copy_each(views_of(flat), tensors);
    return flat;
  }

 private:
  struct Part {
    Shape shape, strides;
    std::int64_t offset;
  };
  std::vector<Part> parts_;
  std::int64_t numel_ = 0;
  DType dtype_ = DType::float32;
};

// A dense tensor's memory as a row of 4-byte words, so that tensors of several dtypes can share a launch.
Tensor as_words(const Tensor& dense) {
  Tensor words = flat_view(dense);
  if (const auto each = static_cast<std::int64_t>(size_of(dense.dtype()) / 4); each != 0) {
    TensorImpl& self = impl(words);
    self.shape = {self.numel *= each};
    self.offset *= each;
    self.dtype = DType::float32;
  }
  return words;
}

// The reduces that a bucket has started, and the buffers that they use.
class InFlight {
 public:
  InFlight() = default;
  InFlight(const InFlight&) = delete;
  InFlight& operator=(const InFlight&) = delete;
  ~InFlight() {
    try {
      join();                 // there are some only if a pass has failed
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the GPU's next use throws it again
    }
  }

  void start(GpuCollectives& collectives, std::vector<Tensor> buffers) {
    const std::lock_guard lock(mutex_);
    std::function<void()> join = collectives.reduce(buffers);
    reduces_.push_back({std::move(join), std::move(buffers)});
  }

  void join() {
    const std::lock_guard lock(mutex_);
    for (; !reduces_.empty(); reduces_.pop_front()) {
      if (const auto join = std::exchange(reduces_.front().join, nullptr)) join();
    }
  }

 private:
  struct Reduce {
    std::function<void()> join;
    std::vector<Tensor> buffers;
  };
  std::mutex mutex_;  // passes on several threads may share a graph
  std::list<Reduce> reduces_;
};

// Gives views of the sums, which may not be read until FinishReduce has run.
class StartReduce final : public Node {
 public:
  StartReduce(GpuRanks ranks, std::shared_ptr<InFlight> in_flight)
      : ranks_(std::move(ranks)), in_flight_(std::move(in_flight)) {
    is_differentiable = true;
  }

  Gradients backward(Gradients& grads) override {
    if (creating_graph()) return recorded_sums(grads, *this);
    const std::size_t count = inputs.size();
    Packing packing;
    std::vector<std::size_t> used;  // by any replica. The others keep an undefined gradient.
    for (std::size_t k = 0; k < count; ++k) {
      std::size_t slot = k;
      while (slot < grads.size() && !grads[slot].defined()) slot += count;
      if (slot >= grads.size()) continue;
      used.push_back(k);
      packing.add(grads[slot]);
    }

    std::vector<Tensor> buffers;
    for (std::size_t rank = 0; rank < ranks_.devices.size(); ++rank) {
      std::vector<Tensor> own(used.size());
      if (const std::optional<std::size_t> replica = ranks_.replicas[rank]) {
        std::ranges::transform(used, own.begin(),
                               [&](std::size_t k) { return std::move(grads[*replica * count + k]); });
      }
      const Device device = ranks_.devices[rank];
      const auto pack = [&] {
        const bool in_place = packing.is_flat(own) && is_sole_owner(own[0]);
        report_role(buffers.emplace_back(in_place ? flat_view(own[0]) : packing.packed(own, device)), Role::gradient);
      };
      rank == 0 ? pack() : between_devices(ranks_.devices[0], device, byte_size(buffers[0]), pack);
    }

    Gradients sums(count);
    std::vector<Tensor> views = packing.views_of(buffers[0]);
    for (std::size_t i = 0; i < used.size(); ++i) sums[used[i]] = std::move(views[i]);
    if (packing.numel() != 0) in_flight_->start(*ranks_.collectives, std::move(buffers));
    return sums;
  }

 private:
  GpuRanks ranks_;
  std::shared_ptr<InFlight> in_flight_;
};

// Unpacks all sums in one launch, where each leaf would copy its own.
class FinishReduce final : public Node {
 public:
  explicit FinishReduce(std::shared_ptr<InFlight> in_flight) : in_flight_(std::move(in_flight)) {
    is_differentiable = true;
  }

  Gradients backward(Gradients& sums) override {
    if (creating_graph()) return std::move(sums);
    in_flight_->join();
    std::vector<Tensor> to, from;
    for (Tensor& sum : sums) {
      if (!sum.defined() || is_sole_owner(sum)) continue;
      from.push_back(std::exchange(sum, empty_like(sum)));
      to.push_back(sum);
    }
    copy_each(to, from);
    return std::move(sums);
  }

 private:
  std::shared_ptr<InFlight> in_flight_;
};

}  // namespace

std::optional<GpuRanks> gpu_ranks(Device source, const std::vector<Device>& devices) {
  GpuRanks ranks{nullptr, {source}, {std::nullopt}};
  for (std::size_t replica = 0; replica < devices.size(); ++replica) {
    if (devices[replica] == source && !ranks.replicas[0]) {
      ranks.replicas[0] = replica;
    } else {
      ranks.devices.push_back(devices[replica]);
      ranks.replicas.emplace_back(replica);
    }
  }
  ranks.collectives = gpu_collectives(ranks.devices);
  if (ranks.collectives == nullptr) return {};
  return ranks;
}

void Broadcast::add(const GpuRanks& ranks, std::span<const Tensor> originals, std::span<const Tensor> copies) {
  std::size_t bytes = 0;
  for (const Tensor& original : originals) bytes += byte_size(original);
  if (bytes == 0) return;
  if (ranks.collectives != collectives_ || bytes_ + bytes > most_bytes_ ||
      as_words(copies[0]).dtype() != tensors_[0][0].dtype())
    send();
  collectives_ = ranks.collectives;
  bytes_ += bytes;
  tensors_.resize(ranks.devices.size());
  for (const Tensor& original : originals)
    tensors_[0].push_back(as_words(with_strides(original, dense_strides(original))));
  for (std::size_t rank = 1; rank < tensors_.size(); ++rank) {
    for (const Tensor& copy : copies.subspan(ranks.replicas[rank].value_or(0) * originals.size(), originals.size()))
      tensors_[rank].push_back(as_words(copy));
  }
}

void Broadcast::send() {
  if (collectives_ == nullptr) return;
  Packing packing;
  for (const Tensor& original : tensors_[0]) packing.add(original);
  const bool in_place = tensors_[0].size() == 1;
  std::vector<Tensor> buffers;
  for (const std::vector<Tensor>& own : tensors_)
    buffers.push_back(in_place ? own[0] : packing.allocate(own[0].device()));
  if (!in_place) copy_each(packing.views_of(buffers[0]), tensors_[0]);
  collectives_->broadcast(buffers);
  for (std::size_t rank = 1; rank < buffers.size(); ++rank) {
    between_devices(buffers[rank].device(), buffers[0].device(), bytes_, [&] {
      if (!in_place) copy_each(tensors_[rank], packing.views_of(buffers[rank]));
    });
  }
  *this = Broadcast(most_bytes_);
}

void record_reduce(const GpuRanks& ranks, std::span<const Tensor> originals, std::span<const Tensor> copies) {
  const auto in_flight = std::make_shared<InFlight>();
  std::vector<Tensor> between;  // only their edges are used
  between.reserve(originals.size());
  for (const Tensor& original : originals) between.push_back(original.detach());
  connect(std::make_shared<FinishReduce>(in_flight), "replicate", NodeKind::op, originals, between);
  connect(std::make_shared<StartReduce>(ranks, in_flight), "replicate", NodeKind::bucket, between, copies);
}

}  // namespace shoal::detail
