// A batch depends on the seed, the epoch and its number alone. So any thread can make any batch: a worker ahead of
// time, or the caller when there are no workers.
#include "data/loader.h"

#include <algorithm>
#include <exception>
#include <tuple>

#include "data/order.h"
#include "data/prefetch.h"
#include "engine/backend.h"
#include "engine/require.h"
#include "engine/runtime/lifetime.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/task_context.h"
#include "engine/runtime/warn.h"
#include "engine/tensor_impl.h"
#include "ops/create.h"
#include "ops/index.h"

namespace shoal::detail {

struct BatchRequest {
  const LoaderPlan& plan;
  const Order& order;
  std::int64_t batch;
  const std::atomic<bool>& stopping;
  // The batch's places in the order, and which of its rows are this rank's.
  std::int64_t start = batch * plan.options.batch_size;
  std::int64_t rows = std::min(plan.options.batch_size, plan.samples - start);
  std::int64_t first_own = items_before(plan.options.rank, rows, plan.options.world_size);
  std::int64_t own = items_before(plan.options.rank + 1, rows, plan.options.world_size) - first_own;

  std::vector<std::int64_t> indices(std::int64_t first_row, std::int64_t count) const {
    std::vector<std::int64_t> result(count);
    for (std::int64_t i = 0; i < count; ++i) result[i] = order[start + first_row + i];
    return result;
  }
};

class Epoch {
 public:
  Epoch(std::shared_ptr<const LoaderPlan> plan, std::int64_t number, std::int64_t first_batch)
      : plan_(std::move(plan)), number_(number), order_(*plan_, number) {
    if (plan_->options.workers == 0) return;
    ahead_ = std::make_unique<Prefetcher>(plan_->options.workers, first_batch, plan_->batches(),
                                          [this](std::int64_t batch, const std::atomic<bool>& stopping) {
                                            const Span span({Activity::input, "prefetch", "cpu"});
                                            return plan_->make({*plan_, order_, batch, stopping});
                                          });
  }
  Epoch(const Epoch&) = delete;
  Epoch& operator=(const Epoch&) = delete;
  ~Epoch() {
    if (!has_workers()) std::ignore = ahead_.release();  // its threads cannot be joined
  }

  std::any take(std::int64_t batch) {
    require(batch < plan_->batches(), "{}: the pass has no more batches", plan_->name);
    const data::LoaderOptions& options = plan_->options;
    const std::atomic<bool> never = false;
    const Span span(
        {.activity = Activity::input, .name = "batch", .device = current_device(), .index = options.workers});
    LatestBatch& latest = latest_batch();
    const BatchRequest request{*plan_, order_, batch, never};
    if (options.world_size > 1) {  // without shuffling, neither the seed nor the epoch changes which rows come
      latest = {
          {1, options.shuffle ? options.seed : 0, options.shuffle ? number_ : 0, batch}, options.rank, request.own, {}};
    }
    std::future<std::any> made = has_workers() ? ahead_->take(batch) : std::future<std::any>();
    std::any result = made.valid() ? made.get() : plan_->make(request);
    if (const auto* pair = std::any_cast<data::Batch>(&result); pair != nullptr && latest.place.is_set == 0)
      latest = {{}, 0, request.own, Access::pointer(pair->input)};
    return result;
  }

 private:
  // The child of a fork() has none.
  bool has_workers() const { return ahead_ && generation_ == fork_generation(); }

  std::shared_ptr<const LoaderPlan> plan_;
  std::int64_t number_;
  Order order_;
  unsigned generation_ = fork_generation();
  std::unique_ptr<Prefetcher> ahead_;
};

namespace {

// Throws the exception in flight again, as an Error that says where it happened and has the original nested in it.
[[noreturn]] void rethrow_from(const std::string& where) {
  try {
    throw;
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("Loader: {}: {}", where, error.what()));
  } catch (const std::exception& error) {
    std::throw_with_nested(Error(fmt::format("Loader: {}: {}", where, error.what())));
  } catch (...) {
    std::throw_with_nested(Error(fmt::format("Loader: {}: threw something that is not a std::exception.", where)));
  }
}

// `tensor` was collated from `collated` samples.
Tensor own_rows(const Tensor& tensor, const BatchRequest& request, std::int64_t collated) {
  if (collated == request.own) return tensor;
  if (request.plan.options.collate_parts) {
    require(tensor.dim() > 0, "this rank has no samples, so the collate function's tensors need a dimension of rows.");
    return tensor.narrow(0, 0, 0);
  }
  require(tensor.dim() > 0 && tensor.size(0) == request.rows,
          "the collate function made a tensor {} of {} samples, so its rows cannot be dealt to the ranks. Put the "
          "samples in dimension 0, or set collate_parts.",
          tensor.shape(), request.rows);
  return tensor.narrow(0, request.first_own, request.own);
}

}  // namespace

LatestBatch& latest_batch() { return per_thread<LatestBatch>(); }

std::int64_t LoaderPlan::batches() const {
  const bool short_batch = !options.drop_last && samples % options.batch_size != 0;
  return (samples / options.batch_size) + (short_batch ? 1 : 0);
}

std::shared_ptr<const LoaderPlan> checked(LoaderPlan plan) {
  const data::LoaderOptions& options = plan.options;
  require(plan.samples >= 0, "{}: the number of samples is {}", plan.name, plan.samples);
  require(options.batch_size > 0, "{}: batch_size is {}; it must be at least 1", plan.name, options.batch_size);
  require(options.rank >= 0 && options.rank < options.world_size,
          "{}: rank {} is not in a world of size {}. Pass group.rank() and group.size().", plan.name, options.rank,
          options.world_size);
  require(options.workers >= 0 && options.workers <= 1024, "{}: workers is {}; it must be from 0 to 1024", plan.name,
          options.workers);
  if (options.device) backend(*options.device);  // a missing GPU is an Error here
  if (options.drop_last && plan.batches() == 0) {
    warn(Warning::no_batches,
         "{}: the {} rows do not fill one batch of {}, so with drop_last an epoch has no batches. Lower "
         "batch_size, or leave drop_last off.",
         plan.name, plan.samples, options.batch_size);
  }
  return std::make_shared<const LoaderPlan>(std::move(plan));
}

void require_place(const LoaderPlan& plan, std::int64_t epoch, std::int64_t batch) {
  require(epoch >= 0, "{}::set_epoch: epoch {} is negative", plan.name, epoch);
  require(batch >= 0 && batch <= plan.batches(), "{}::set_epoch: batch {} is not in an epoch of {} batches", plan.name,
          batch, plan.batches());
}

std::shared_ptr<Epoch> start_epoch(std::shared_ptr<const LoaderPlan> plan, std::int64_t epoch, std::int64_t batch) {
  return std::make_shared<Epoch>(std::move(plan), epoch, batch);
}

std::any take_batch(Epoch* epoch, std::int64_t batch) {
  require(epoch != nullptr, "a loader's end() is not a batch: the pass has no more batches");
  return epoch->take(batch);
}

void make_batch(const BatchRequest& request, const std::function<void(std::int64_t)>& read,
                const std::function<void(std::vector<Tensor*>&)>& collate) {
  const data::LoaderOptions& options = request.plan.options;
  // A rank with no rows reads one sample all the same, to learn the shapes and dtypes of its empty tensors.
  const std::vector<std::int64_t> indices = !options.collate_parts ? request.indices(0, request.rows)
                                            : request.own > 0      ? request.indices(request.first_own, request.own)
                                                                   : request.indices(0, 1);
  // The caller's thread works as a worker's does: not even the number of threads can change a sample's bits.
  const Scoped as_worker(task_context(), {.recording = false, .threads = 1, .task_depth = 1});
  for (const std::int64_t index : indices) {
    if (request.stopping) return;
    task_context().generator = request.order.sample_stream(index);
    try {
      read(index);
    } catch (...) {
      rethrow_from(fmt::format("sample {}", index));
    }
  }
  task_context().generator = request.order.batch_stream(request.batch).child(options.collate_parts ? options.rank : 0);
  try {
    std::vector<Tensor*> tensors;
    collate(tensors);
    for (Tensor* tensor : tensors) {
      if (!tensor->defined()) continue;
      *tensor = own_rows(*tensor, request, std::ssize(indices)).to(options.device.value_or("cpu"));
      report_role(*tensor, Role::data);
    }
  } catch (const SamplesDiffer& error) {
    rethrow_from(error.position < indices.size() ? fmt::format("samples {} and {}", indices[0], indices[error.position])
                                                 : fmt::format("batch {}", request.batch));
  } catch (...) {
    rethrow_from(fmt::format("batch {}", request.batch));
  }
}

namespace {

// Rows of tensors in memory are picked a batch at a time, which is faster than a sample at a time.
LoaderPlan plan_for(Tensor inputs, Tensor targets, data::LoaderOptions options) {
  require(inputs.defined() && targets.defined(), "DataLoader: the inputs or the targets are undefined");
  require(inputs.dim() > 0 && targets.dim() > 0 && inputs.size(0) == targets.size(0),
          "DataLoader: inputs {} and targets {} need the same number of rows in dimension 0", inputs.shape(),
          targets.shape());
  require(options.workers == 0 || (!inputs.requires_grad() && !targets.requires_grad()),
          "DataLoader: workers record no gradients, and the inputs or the targets require one. Leave workers at 0.");
  const std::int64_t rows = inputs.size(0);
  const auto make = [inputs = std::move(inputs), targets = std::move(targets)](const BatchRequest& request) {
    const Tensor indices =
        tensor(request.indices(request.first_own, request.own), {request.own}, {.device = inputs.device()});
    const auto pick = [&](const Tensor& all) {
      return index_select(all, 0, indices.to(all.device())).to(request.plan.options.device.value_or(all.device()));
    };
    return data::Batch{pick(inputs), pick(targets)};
  };
  return {"DataLoader", rows, options, make, /*lists_order=*/true};
}

}  // namespace
}  // namespace shoal::detail

shoal::data::DataLoader::DataLoader(Tensor inputs, Tensor targets, LoaderOptions options)
    : Loader(detail::plan_for(std::move(inputs), std::move(targets), options)) {}
