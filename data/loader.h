// Batches from any data set, shuffled, dealt to ranks and made ahead by worker threads. See docs/loading.md.
#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "collate.h"

namespace shoal::data {

struct Batch {
  Tensor input, target;
};

struct LoaderOptions {
  std::int64_t batch_size = 1;
  bool shuffle = false;
  std::uint64_t seed = 0;  // with the epoch, all that the order and the samples' random numbers depend on
  bool drop_last = false;
  // Gives this rank's rows of each batch. batch_size stays the size over all ranks, every rank sees
  // the same number of batches (its part of one may be empty), and no row is repeated or lost.
  int rank = 0;
  int world_size = 1;
  int workers = 0;                 // threads that make batches ahead of their use
  std::optional<Device> device{};  // where batches arrive
  // Every rank shows a collate function the whole batch, so that its result does not depend on the number of ranks.
  // With this, a rank reads and collates only its own samples, as it always does under Stack.
  bool collate_parts = false;
};

}  // namespace shoal::data

namespace shoal::detail {

// Which batch a loader that deals to ranks has last given this thread. The ranks compare it.
struct BatchPlace {
  std::uint64_t is_set = 0, seed = 0;
  std::int64_t epoch = 0, batch = 0;
  bool operator==(const BatchPlace&) const = default;
};
struct LatestBatch {
  BatchPlace place;
  int part = 0;  // the loader's rank
  std::int64_t rows = 0;
  std::weak_ptr<const TensorImpl> input;  // of a DataLoader
};
LatestBatch& latest_batch();

struct BatchRequest;
class Epoch;

// What a loader is, whatever the type of its batches.
struct LoaderPlan {
  const char* name;
  std::int64_t samples;
  data::LoaderOptions options;
  std::function<std::any(const BatchRequest&)> make;
  bool lists_order = false;  // however many samples there are

  std::int64_t batches() const;
};
std::shared_ptr<const LoaderPlan> checked(LoaderPlan plan);
void require_place(const LoaderPlan& plan, std::int64_t epoch, std::int64_t batch);
std::shared_ptr<Epoch> start_epoch(std::shared_ptr<const LoaderPlan> plan, std::int64_t epoch, std::int64_t batch);
std::any take_batch(Epoch* epoch, std::int64_t batch);

// Calls read(index) for each sample that is needed, and then collate(), whose tensors become this rank's rows.
void make_batch(const BatchRequest& request, const std::function<void(std::int64_t)>& read,
                const std::function<void(std::vector<Tensor*>&)>& collate);

template <class Read>
using SampleOf = std::remove_cvref_t<std::invoke_result_t<const Read&, std::int64_t>>;

}  // namespace shoal::detail

namespace shoal::data {

// for (auto batch : loader) is one epoch.
template <class Result>
class Loader {
 public:
  // read(index) gives a sample. It runs with cpu:0 current, no gradients and a random stream of that sample's own, and
  // with workers on several threads at once. collate(std::vector<Sample>) gives a batch, with its rows in dimension 0.
  // Batches arrive on the device that is current now, unless the options name one.
  template <class Read, class Collate = Stack>
  Loader(std::int64_t size, Read read, LoaderOptions options = {}, Collate collate = {}) {
    if (!options.device) options.device = current_device();
    if (std::same_as<Collate, Stack>) options.collate_parts = true;
    auto shared = std::make_shared<const std::pair<Read, Collate>>(std::move(read), std::move(collate));
    const auto make = [shared](const detail::BatchRequest& request) {
      std::vector<detail::SampleOf<Read>> samples;
      std::any batch;
      detail::make_batch(
          request, [&](std::int64_t index) { samples.push_back(shared->first(index)); },
          [&](std::vector<Tensor*>& tensors) {
            detail::list_tensors(batch.emplace<Result>(shared->second(std::move(samples))), tensors);
          });
      return batch;
    };
    plan_ = detail::checked({"Loader", size, options, make});
  }

  // For resuming: the next pass is this epoch, from this batch on. Each pass moves to the next epoch by itself.
  void set_epoch(std::int64_t epoch, std::int64_t first_batch = 0) {
    detail::require_place(*plan_, epoch, first_batch);
    epoch_ = epoch;
    first_batch_ = first_batch;
  }
  // Batches in a whole epoch.
  std::int64_t size() const { return plan_->batches(); }

  // A place in one pass. The pass's workers end with its last iterator.
  class Iterator {
   public:
    Result operator*() const { return std::any_cast<Result>(detail::take_batch(epoch_.get(), batch_)); }
    Iterator& operator++() {
      ++batch_;
      return *this;
    }
    bool operator==(const Iterator& other) const { return batch_ == other.batch_; }

   private:
    friend Loader;
    std::shared_ptr<detail::Epoch> epoch_;
    std::int64_t batch_ = 0;
  };
  // Starts a pass.
  Iterator begin() {
    Iterator first;
    first.batch_ = std::exchange(first_batch_, 0);
    first.epoch_ = detail::start_epoch(plan_, epoch_++, first.batch_);
    return first;
  }
  Iterator end() const {
    Iterator last;
    last.batch_ = size();
    return last;
  }

 protected:
  explicit Loader(detail::LoaderPlan plan) : plan_(detail::checked(std::move(plan))) {}

 private:
  std::shared_ptr<const detail::LoaderPlan> plan_;
  std::int64_t epoch_ = 0, first_batch_ = 0;
};

template <class Read, class Collate = Stack>
Loader(std::int64_t, Read, LoaderOptions = {}, Collate = {})
    -> Loader<std::invoke_result_t<const Collate&, std::vector<detail::SampleOf<Read>>>>;

// The loader of two tensors in memory. A batch is a copy of some rows, on the devices of the tensors that they come
// from unless the options name one.
class DataLoader : public Loader<Batch> {
 public:
  DataLoader(Tensor inputs, Tensor targets, LoaderOptions options = {});
};

}  // namespace shoal::data
