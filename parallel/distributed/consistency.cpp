#include "parallel/distributed/consistency.h"

#include <algorithm>

#include "data/loader.h"
#include "engine/backend.h"
#include "engine/runtime/warn.h"
#include "parallel/comm/group.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed/registry.h"

namespace shoal::detail {
namespace {

constexpr std::uint64_t passes_that_hash_input = 2;  // few, since it waits for a GPU

constexpr std::int64_t sample_length = 16;

// A few neighbouring elements, at a place that moves with `turn`.
std::function<std::optional<std::vector<double>>()> start_sample(const Tensor& tensor, std::uint64_t turn) {
  if (!tensor.defined() || tensor.numel() == 0 || !is_dense(tensor) || tensor.device().is_meta()) return {};
  const std::int64_t length = std::min(sample_length, tensor.numel());
  const auto first = static_cast<std::int64_t>(turn * 7919 % (tensor.numel() - length + 1));
  const auto download = backend(tensor.device()).download_later(view(tensor, {length}, {1}, first));
  return [download, dtype = tensor.dtype()]() -> std::optional<std::vector<double>> {
    const std::optional<std::string> bytes = download();
    if (!bytes) return {};
    std::vector<double> values;
    values.reserve(sample_length);
    dispatch(dtype, [&]<class T>(T) {
      for (Unpacker fields(*bytes); !fields.rest().empty();) values.push_back(static_cast<double>(fields.read<T>()));
    });
    return values;
  };
}

// Constant inputs, such as ones() in a warm-up, are rightly the same everywhere.
bool is_data(const Tensor& input) {
  if (input.numel() == 0 || input.device().is_meta()) return false;
  if (input.size(0) > 1) return digest_of(input.detach()[0]).hash != digest_of(input.detach()[-1]).hash;
  const std::vector<double> values = input.to_vector<double>();
  return std::ranges::count(values, values[0]) != std::ssize(values);
}

}  // namespace

// Sent as it lies in memory.
struct Consistency::Fingerprint {
  double highest_lr, lowest_lr;
  std::int64_t steps;
  std::uint64_t written;            // how many parameters have been
  std::uint64_t oddly_written;      // something new has written to one, such as load_state_dict
  std::uint64_t earlier_gradients;  // a newly wrapped parameter has a gradient
  Digest sample;
  BatchPlace batch;
  std::uint64_t inputs;  // a hash
  std::uint64_t sample_is_late = 0, training = 0;
  std::uint64_t part = 0;   // tells apart the rows that the ranks' loaders gave; 0 if that is not known
  std::uint64_t noise = 0;  // a hash of the generator, as it drew for this rank's rows
};

void Consistency::stepping(std::size_t parameter, double lr) {
  highest_lr_ = steps_ == 0 ? lr : std::max(highest_lr_, lr);
  lowest_lr_ = steps_ == 0 ? lr : std::min(lowest_lr_, lr);
  steps_ = std::max(steps_, ++registry_.parameters()[parameter].steps);
}

std::uint64_t Consistency::hash_input(std::span<const Tensor> inputs) const {
  if (passes_ >= passes_that_hash_input || is_allowed(Warning::same_data) || std::ranges::none_of(inputs, is_data))
    return 0;
  std::uint64_t hash = 0;
  for (const Tensor& input : inputs) hash = hash * 31 + digest_of(input).hash;
  return hash;
}

void Consistency::note_writes(Fingerprint& own) {
  for (WrappedParameter& parameter : registry_.parameters()) {
    const std::uint64_t version = impl(parameter.tensor).storage->version;
    const std::uint64_t change = version - std::exchange(parameter.version, version);
    parameter.steps = 0;
    if (parameter.is_sharded()) continue;  // the ranks have no copies that could differ
    const Tensor grad = parameter.is_new ? parameter.tensor.grad() : Tensor();
    own.earlier_gradients += grad.defined() && !is_partial(grad) ? 1 : 0;
    own.written += change != 0 ? 1 : 0;
    if (!parameter.is_new && (change == 0 || change == parameter.usual_change)) continue;
    // The first pass sees the change that wrapping made, which says nothing about the optimizer's.
    parameter.usual_change = parameter.is_new ? 0 : change;
    own.oddly_written = 1;
  }
}

void Consistency::note_data(Fingerprint& own, const Calls& calls) const {
  const LatestBatch latest = std::exchange(latest_batch(), {});
  own.batch = latest.place;
  if (latest.rows == calls.rows && calls.rows != 0) {  // if not, the program may have dealt them itself
    own.part = latest.place.is_set != 0 ? latest.part + 1 : 0;
    // Before any augmentation. Each rank may have a file of its own.
    const std::shared_ptr<const TensorImpl> input = latest.input.lock();
    if (own.part == 0 && input) own.part = hash_input({{Access::make<const Layout&>(*input)}});
  }
  // A shape alone says less. One such draw may be a new weight, and with one for each rank, each may have kept its own.
  const Noise noise = task_context().noise;
  const bool drew = noise.by_shape.rows == calls.rows && noise.draws > 0 && noise.draws < registry_.group().size();
  if (drew && noise.drew_before) own.noise = noise.by_shape.generator;
  if (noise.like.rows == calls.rows) own.noise = noise.like.generator;
  task_context().noise = {.by_shape = {calls.rows}, .drew_before = drew};
}

// The tensors take turns, and parameters and buffers alternate.
void Consistency::take_sample() {
  std::size_t buffers = 0;
  for (const Wrapping* wrapping : registry_.wrappings()) buffers += buffers_differ_ ? 0 : wrapping->buffers.size();
  const std::uint64_t turn = buffers == 0 ? samples_ : samples_ / 2;
  Tensor chosen;
  if (buffers != 0 && samples_ % 2 == 1) {
    std::size_t place = turn % buffers;
    for (const Wrapping* wrapping : registry_.wrappings()) {
      if (place < wrapping->buffers.size()) chosen = wrapping->buffers[place].second;
      place -= wrapping->buffers.size();  // wraps round once it is found
    }
  } else if (!registry_.parameters().empty()) {
    const WrappedParameter& parameter = registry_.parameters()[turn % registry_.parameters().size()];
    if (!parameter.is_sharded()) chosen = parameter.tensor;
  }
  sample_ = start_sample(chosen, samples_++);
}

std::string Consistency::fingerprint(const Calls& calls) {
  Fingerprint own{highest_lr_, lowest_lr_, std::exchange(steps_, 0), 0, 0, 0, {}, {}, calls.input_hash};
  own.training = calls.training ? 1 : 0;
  note_data(own, calls);
  note_writes(own);
  if (sample_) {
    const std::optional<std::vector<double>> values = sample_();
    if (values) own.sample.add(*values);
    own.sample_is_late = values ? 0 : 1;
  }
  ++passes_;
  return {reinterpret_cast<const char*>(&own), sizeof own};
}

void Consistency::compare(std::span<const std::string_view> fingerprints) {
  std::vector<Fingerprint> all;
  all.reserve(fingerprints.size());
  for (const std::string_view bytes : fingerprints) all.push_back(Unpacker(bytes).read<Fingerprint>());
  const Fingerprint& first = all[0];
  const auto name = [&](const Fingerprint& rank) {
    return registry_.group().root_rank(static_cast<int>(&rank - &first));
  };

  // No GPU is waited for: the samples are compared at the first pass at which every rank has its own.
  const bool sampled = std::ranges::none_of(all, &Fingerprint::sample_is_late);
  if (sampled) take_sample();

  bool doubtful = false;
  for (const Fingerprint& other : all) {
    const bool both_stepped = first.steps != 0 && other.steps != 0, same_highest = other.highest_lr == first.highest_lr;
    if (both_stepped && (!same_highest || other.lowest_lr != first.lowest_lr)) {
      warn(Warning::ranks_differ,
           "backward: the learning rate of the last step was {} on rank {} but {} on rank {}, so their weights drift "
           "apart. Call set_lr() alike on every rank; if it follows a loss, take that from loss().",
           same_highest ? first.lowest_lr : first.highest_lr, name(first),
           same_highest ? other.lowest_lr : other.highest_lr, name(other));
    }
    if (first.batch.is_set && other.batch.is_set && other.batch != first.batch) {
      warn(Warning::ranks_differ,
           "backward: rank {} has batch {} of epoch {} with seed {}, but rank {} has batch {} of epoch {} with seed "
           "{}, so some rows are trained on twice and others never. Give every rank's DataLoader the same seed, and "
           "call set_epoch() after begin() on one rank alone.",
           name(first), first.batch.batch, first.batch.epoch, first.batch.seed, name(other), other.batch.batch,
           other.batch.epoch, other.batch.seed);
    }
    doubtful = doubtful || other.oddly_written != 0 || other.written != first.written ||
               (sampled && !first.sample.matches(other.sample, false));
  }
  if (doubtful) compare_all("backward", false);
  if (std::ranges::any_of(all, &Fingerprint::earlier_gradients)) compare_earlier_gradients();

  if (const auto other = std::ranges::find_if(all, [&](auto& rank) { return rank.steps != first.steps; });
      other != all.end()) {
    warn(Warning::ranks_differ,
         "backward: since the last pass, rank {} has taken {} optimizer steps and rank {} has taken {}. Step alike on "
         "every rank.",
         name(first), first.steps, name(*other), other->steps);
  }
  if (const auto other = std::ranges::find(all, 1 - first.training, &Fingerprint::training); other != all.end()) {
    warn(
        Warning::ranks_differ,
        "backward: the module is in train() on rank {} but in eval() on rank {}. Call train() again after a validation "
        "on one rank.",
        name(first.training != 0 ? first : *other), name(first.training != 0 ? *other : first));
  }
  compare_data(all);
}

void Consistency::compare_data(std::span<const Fingerprint> all) const {
  const Fingerprint& first = all[0];
  // One of several calls may rightly have a shared input, such as the prompts of the classes.
  if (first.inputs != 0 && std::ranges::count(all, first.inputs, &Fingerprint::inputs) == std::ssize(all)) {
    warn(Warning::same_data,
         "backward: all {} ranks gave DistributedDataParallel the same input, and so do the work of one. Give the "
         "DataLoader .rank and .world_size, and draw noise after manual_seed(seed + group.rank()).",
         all.size());
  }
  if (first.noise != 0 && std::ranges::count(all, first.noise, &Fingerprint::noise) == std::ssize(all)) {
    warn(Warning::same_data,
         "backward: all {} ranks drew the same noise for their rows, where one device would draw it for each row anew. "
         "Call manual_seed(seed + group.rank()) first.",
         all.size());
  }
  const auto other = std::ranges::find(all.subspan(1), first.part, &Fingerprint::part);
  if (first.part != 0 && other != all.end()) {
    warn(Warning::same_data,
         "backward: the loaders of rank {} and rank {} give the same rows, so some are trained on twice. Give each "
         "loader .rank = group.rank() and .world_size = group.size().",
         registry_.group().root_rank(0), registry_.group().root_rank(static_cast<int>(other - all.begin())));
  }
}

void Consistency::compare_all(const char* operation, bool exactly) {
  NamedTensors parameters, buffers;
  for (const WrappedParameter& parameter : registry_.parameters()) {
    if (!parameter.is_sharded()) parameters.emplace_back(parameter.name, parameter.tensor);
  }
  const std::string parameter = first_unlike(registry_.group(), operation, parameters, exactly);
  require(parameter.empty(),
          "{}: the parameter {}. Load, change and optimize the weights alike on every rank, or broadcast them "
          "afterwards. Step only after a backward() outside no_sync.",
          operation, parameter);

  for (const Wrapping* wrapping : registry_.wrappings())
    buffers.insert(buffers.end(), wrapping->buffers.begin(), wrapping->buffers.end());
  if (buffers.empty() || (buffers_differ_ && !exactly)) return;
  // Each rank computes its own, and a CPU and a GPU round differently.
  const std::string buffer = first_unlike(registry_.group(), operation, buffers, false);
  if (buffer.empty()) return;
  buffers_differ_ = true;
  warn(Warning::ranks_differ,
       "{}: the buffer {}, so the ranks no longer have one model. If forward updates it from its rows, join them "
       "first, with all_gather() or all_sum(). If it is no part of the model, leave it out of SHOAL_MODULE.",
       operation, buffer);
}

void Consistency::compare_earlier_gradients() {
  NamedTensors gradients;
  for (const WrappedParameter& parameter : registry_.parameters()) {
    if (parameter.is_sharded()) continue;
    const Tensor grad = parameter.tensor.grad();
    if (parameter.is_new) gradients.emplace_back(parameter.name, is_partial(grad) ? Tensor() : grad);
  }
  const std::string gradient = first_unlike(registry_.group(), "backward", gradients, false);
  require(gradient.empty(),
          "backward: the earlier gradient of {}. It is from before the module was wrapped, so how to join the ranks' "
          "values is unknown. Call zero_grad().",
          gradient);
}

}  // namespace shoal::detail
