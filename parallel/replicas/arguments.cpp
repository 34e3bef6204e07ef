// Scatter and gather for all the tensors in a call's arguments and result.
#include "engine/autograd/formula.h"
#include "engine/runtime/warn.h"
#include "parallel/distributed/shares.h"
#include "parallel/replicas/call.h"
#include "parallel/steps.h"

namespace shoal::detail {

BatchLayout layout_of(const char* operation, const std::vector<TensorArgument>& tensors, int dim, std::size_t targets) {
  BatchLayout layout;
  const TensorArgument* lead = nullptr;
  for (const TensorArgument& argument : tensors) {
    const Tensor& tensor = *argument.tensor;
    std::optional<int>& along = layout.dims.emplace_back();
    if (argument.whole || !tensor.defined()) continue;
    const bool is_target = argument.argument == targets;
    if (!lead && is_target) break;
    if (!lead) lead = &argument;
    const auto fits = [&](int d) {
      return d >= -tensor.dim() && d < tensor.dim() && tensor.size(d) == lead->tensor->size(dim);
    };
    if (is_target) {
      // A target for each sequence of [time, batch, ...] has the batch first.
      const int input_dim = wrap_dim(operation, dim, lead->tensor->shape());
      along = fits(input_dim) ? input_dim : 0;
      require(fits(*along),
              "{}: the input {} and the target {} must have the same number of rows, along the batch dimension {}. If "
              "the target has none, pass parallel::whole(tensor).",
              operation, lead->tensor->shape(), tensor.shape(), dim);
    } else {
      along = dim;
      require(fits(dim),
              "{}: argument {} has shape {}, which cannot be cut along dimension {} with argument {}, {}. If it has no "
              "batch dimension, pass parallel::whole(tensor).",
              operation, argument.argument, tensor.shape(), dim, lead->argument, lead->tensor->shape());
    }
  }
  if (!lead) {
    fail(
        "{}: no argument is a tensor to scatter. They are found in a pair, tuple, vector or optional, but not in a "
        "struct.",
        operation);
  }
  layout.rows = lead->tensor->size(dim);
  return layout;
}

std::vector<std::vector<Tensor>> scatter_tensors(const std::vector<TensorArgument>& tensors, std::size_t targets,
                                                 const std::vector<Device>& devices, int dim) {
  const BatchLayout layout = layout_of(targets == 0 ? "DataParallel" : "DataParallel::loss", tensors, dim, targets);
  const std::vector<Device> busy(devices.begin(),
                                 devices.begin() + std::clamp<std::int64_t>(layout.rows, 1, std::ssize(devices)));
  std::vector<std::vector<Tensor>> shards(busy.size());
  for (std::size_t k = 0; k < tensors.size(); ++k) {
    const Tensor& tensor = *tensors[k].tensor;
    const std::optional<int> along = layout.dims[k];
    const std::vector<Tensor> parts = along ? parallel::scatter(tensor, busy, *along)
                                      : tensor.defined()
                                          ? copies_on(tensor.requires_grad() ? tensor : constant_of(tensor), busy)
                                          : std::vector<Tensor>(busy.size());
    for (std::size_t i = 0; i < parts.size(); ++i)
      shards[i].push_back(along && busy.size() > 1 ? as_shard(parts[i], *along, true) : parts[i]);
  }
  return shards;
}

void warn_if_list_of_rows(std::size_t length, const std::vector<TensorArgument>& tensors, int dim) {
  // A short one is more likely a shape.
  if (length <= 4 || !std::cmp_equal(length, layout_of("DataParallel", tensors, dim, 0).rows)) return;
  warn(Warning::replica_state,
       "DataParallel: an argument is a list of {} numbers, as many as there are rows, and each replica gets all of it. "
       "To have it cut with the rows, pass it as a tensor.",
       length);
}

void warn_of_numbers() {
  warn(Warning::replica_state,
       "DataParallel: forward returns a number that differs between the replicas, and only the first one's is kept. "
       "Return a tensor with a value for each row.");
}

void warn_if_nonlinear(const char* operation, const Tensor& output) {
  const Formula* formula = formula_of(output);
  if (formula == nullptr || (formula->nonlinear.empty() && formula->spoiled_by.empty())) return;
  warn(Warning::nonlinear_mean,
       "{}: the output {} of forward comes, by {}, from a mean, a sum or an extreme of one shard's rows, which is not "
       "that of the whole batch. Compute it from the joined output instead; for a loss, use loss().",
       operation, output.shape(), formula->nonlinear + formula->spoiled_by);
}

namespace {

// `part` is the result of the first shard, which has `rows` rows.
void warn_unless_rows(const Tensor& part, std::int64_t rows, int dim) {
  const BatchMark::Place place = impl(part).batch.place;
  const bool in_place =
      place == BatchMark::row || (place == BatchMark::first && wrap_dim("gather", dim, part.shape()) == 0);
  const bool elsewhere = (place == BatchMark::unknown && is_of_weights_alone(part)) ||
                         (!in_place && part.size(dim) != rows && (place != BatchMark::unknown || part.requires_grad()));
  const int known = impl(part).batch.dim();  // the sizes may agree by chance
  if (!elsewhere && (rows <= 1 || known <= 0 || known == wrap_dim("gather", dim, part.shape()))) return;
  warn(Warning::replica_state,
       "gather: the output {} of forward does not have the batch along dimension {}, so joining the shards' there is "
       "not one device's result. Return it with the batch in that place, or use it in the criterion of loss().",
       part.shape(), dim);
}

}  // namespace

void gather_tensors(const std::vector<std::vector<TensorArgument>>& results,
                    const std::vector<TensorArgument>& arguments, Device output_device, int dim) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    require(results[i].size() == results[0].size(),
            "DataParallel: replica {} returned {} tensors, but replica 0 returned {}.", i, results[i].size(),
            results[0].size());
  }
  // The joined rows may themselves be a shard, as inside DistributedDataParallel.
  BatchMark outer;
  for (const TensorArgument& argument : arguments) {
    if (argument.tensor->defined() && impl(*argument.tensor).batch.place > outer.place)
      outer = impl(*argument.tensor).batch;
  }
  const std::int64_t first_rows = items_before(1, layout_of("gather", arguments, dim, 0).rows, std::ssize(results));
  for (std::size_t k = 0; k < results[0].size(); ++k) {
    std::vector<Tensor> parts;
    for (const std::vector<TensorArgument>& result : results) {
      if (result[k].tensor->defined()) parts.push_back(*result[k].tensor);
    }
    require(parts.empty() || parts.size() == results.size(),
            "DataParallel: tensor {} of the result is undefined on some replicas only.", k);
    if (parts.empty()) continue;
    const Tensor& joined = *results[0][k].tensor = parallel::gather(parts, output_device, dim);
    if (parts.size() == 1) continue;
    warn_if_nonlinear("gather", joined);
    compare_padding("gather", parts);
    warn_unless_rows(parts[0], first_rows, dim);
    set_batch(joined, outer);
  }
}

}  // namespace shoal::detail
