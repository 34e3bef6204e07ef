// Every rank computes the same order of rows from the seed and the epoch, and takes its part of each batch.
#include "data/loader.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "engine/require.h"
#include "engine/runtime/warn.h"
#include "engine/tensor_impl.h"
#include "ops/create.h"
#include "ops/index.h"

shoal::detail::BatchPlace& shoal::detail::latest_batch() {
  thread_local BatchPlace place;
  return place;
}

namespace shoal::data {
namespace {

using detail::require;

// The loader has its own generator, so that it neither disturbs dropout's nor differs between ranks.
// The standard fixes mt19937_64 and seed_seq but not std::shuffle, and a resumed run needs the same order.
void shuffle(std::vector<std::int64_t>& rows, std::uint64_t seed, std::uint64_t epoch) {
  std::seed_seq words{seed, seed >> 32U, epoch, epoch >> 32U};
  std::mt19937_64 generator(words);
  for (std::size_t left = rows.size(); left > 1; --left) std::swap(rows[left - 1], rows[generator() % left]);
}

}  // namespace

DataLoader::DataLoader(Tensor inputs, Tensor targets, LoaderOptions options)
    : inputs_(std::move(inputs)), targets_(std::move(targets)), options_(options) {
  require(inputs_.defined() && targets_.defined(), "DataLoader: the inputs or the targets are undefined");
  require(inputs_.dim() > 0 && targets_.dim() > 0 && inputs_.size(0) == targets_.size(0),
          "DataLoader: inputs {} and targets {} need the same number of rows in dimension 0", inputs_.shape(),
          targets_.shape());
  require(options.batch_size > 0, "DataLoader: batch_size is {}; it must be at least 1", options.batch_size);
  require(options.rank >= 0 && options.rank < options.world_size,
          "DataLoader: rank {} is not in a world of size {}. Pass group.rank() and group.size().", options.rank,
          options.world_size);
  if (options.drop_last && size() == 0) {
    detail::warn(
        detail::Warning::no_batches,
        "DataLoader: the {} rows do not fill one batch of {}, so with drop_last an epoch has no batches. Lower "
        "batch_size, or leave drop_last off.",
        inputs_.size(0), options.batch_size);
  }
}

void DataLoader::set_epoch(std::int64_t epoch, std::int64_t first_batch) {
  require(epoch >= 0, "DataLoader::set_epoch: epoch {} is negative", epoch);
  require(first_batch >= 0 && first_batch <= size(), "DataLoader::set_epoch: batch {} is not in an epoch of {} batches",
          first_batch, size());
  epoch_ = epoch;
  first_batch_ = first_batch;
}

std::int64_t DataLoader::size() const {
  const bool short_batch = !options_.drop_last && inputs_.size(0) % options_.batch_size != 0;
  return (inputs_.size(0) / options_.batch_size) + (short_batch ? 1 : 0);
}

DataLoader::Iterator DataLoader::begin() {
  std::vector<std::int64_t> rows(static_cast<std::size_t>(inputs_.size(0)));
  std::iota(rows.begin(), rows.end(), 0);
  if (options_.shuffle) shuffle(rows, options_.seed, static_cast<std::uint64_t>(epoch_));
  Iterator first;
  first.loader_ = this;
  first.order_ = tensor(rows, {inputs_.size(0)}, {.device = inputs_.device()});
  first.batch_ = std::exchange(first_batch_, 0);
  first.epoch_ = epoch_++;
  return first;
}

DataLoader::Iterator DataLoader::end() const {
  Iterator last;
  last.loader_ = this;
  last.batch_ = size();
  return last;
}

Batch DataLoader::Iterator::operator*() const {
  require(loader_ != nullptr && batch_ < loader_->size(), "DataLoader: the pass has no more batches");
  const LoaderOptions& options = loader_->options_;
  if (options.world_size > 1) {  // without shuffling, neither the seed nor the epoch changes a batch
    detail::latest_batch() = {1, options.shuffle ? options.seed : 0, options.shuffle ? epoch_ : 0, batch_};
  }
  const std::int64_t start = batch_ * options.batch_size;
  const std::int64_t count = std::min(options.batch_size, order_.size(0) - start);
  const std::int64_t first = detail::items_before(options.rank, count, options.world_size);
  const std::int64_t end = detail::items_before(options.rank + 1, count, options.world_size);
  const Tensor rows = order_.narrow(0, start + first, end - first);
  return {index_select(loader_->inputs_, 0, rows),
          index_select(loader_->targets_, 0, rows.to(loader_->targets_.device()))};
}

DataLoader::Iterator& DataLoader::Iterator::operator++() {
  ++batch_;
  return *this;
}

}  // namespace shoal::data
