// One backward pass of DistributedDataParallel.
//
// At its start the ranks exchange their row counts, and which parameters their graphs hold. Rank r scales the gradient
// of its loss by its share of the rows, so the true gradient is the plain sum over the ranks, even where BatchNorm or
// all_gather has mixed them. The gradients are packed into buckets, last layer first, and each bucket is all-reduced as
// soon as it is complete, while the pass goes on.
#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "engine/copy.h"
#include "engine/runtime/recorder.h"
#include "ops/math.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed/reducer.h"

namespace shoal::detail {
namespace {

template <class T>
std::shared_ptr<T> require_wrapper(const std::weak_ptr<T>& part) {
  std::shared_ptr<T> alive = part.lock();
  require(alive != nullptr,
          "backward: the DistributedDataParallel that computed this loss has been destroyed, so the gradients would "
          "not be synchronized. Keep it until backward() returns.");
  return alive;
}

// What a rank tells the others at the start of a pass.
struct Report {
  std::vector<std::int64_t> rows;  // of each forward call that needs weighting
  std::int64_t joined_rows = 0;    // of the calls that reach the root only through the result of loss()
  bool earlier_gradients = false;  // whether a fresh parameter has a gradient
  std::string contributes;         // by parameter: whether the rank has, or is about to get, a gradient to sum
  Reducer::Changes changes;

  std::string encode() const {
    std::string bytes =
        pack(changes.written, changes.suspect, changes.midway, joined_rows, earlier_gradients, contributes);
    for (const std::int64_t count : rows) bytes += pack(count);
    return bytes;
  }
  static Report decode(const std::string& bytes) {
    Unpacker fields(bytes);
    Report report;
    report.changes = {fields.read<std::uint64_t>(), fields.read<bool>(), fields.read<bool>()};
    report.joined_rows = fields.read<std::int64_t>();
    report.earlier_gradients = fields.read<bool>();
    report.contributes = fields.string();
    while (fields.complete() && !fields.rest().empty()) report.rows.push_back(fields.read<std::int64_t>());
    return report;
  }
  std::int64_t total_rows() const { return std::accumulate(rows.begin(), rows.end(), std::int64_t{0}); }
};

// This rank's share of the rows. The shares of all ranks add up to 1.
double share_of_rows(const std::vector<Report>& reports, int rank) {
  std::int64_t total = 0, joined = 0;
  for (const Report& report : reports) {
    total += report.total_rows();
    joined += report.joined_rows;
  }
  if (total + joined == 0) return 1.0 / static_cast<double>(reports.size());
  // loss() is exact under any shares. These are right for a mean over the same rows that is added to it.
  if (total == 0) return static_cast<double>(reports[rank].joined_rows) / static_cast<double>(joined);

  // One weight serves the whole loss. With several calls it is right for a sum of means and for one mean over all the
  // rows alike only if every call's rows are dealt in the same proportions.
  const Report& some = *std::ranges::max_element(reports, {}, &Report::total_rows);
  for (const Report& other : reports) {
    if (other.rows.size() != some.rows.size()) continue;
    for (std::size_t call = 0; call < some.rows.size(); ++call) {
      if (other.rows[call] * some.total_rows() == some.rows[call] * other.total_rows()) continue;
      fail(
          "backward: the loss comes from {} calls of DistributedDataParallel whose rows are dealt in different "
          "proportions (rank {} has {}, rank {} has {}), so no one weight gives their mean. Compute each term with "
          "loss(), or call backward() on each.",
          some.rows.size(), &some - reports.data(), listed(some.rows, " and "), &other - reports.data(),
          listed(other.rows, " and "));
    }
  }
  return static_cast<double>(reports[rank].total_rows()) / static_cast<double>(total);
}

// The calls of loss() that also reach the root by another way than its result, as when a criterion keeps the output.
std::unordered_set<const ForwardCall*> escaping_calls(std::span<Node* const> order) {
  std::unordered_set<const ForwardCall*> calls;
  std::unordered_set<const Node*> reached{order.front()};
  for (const Node* node : order) {
    if (!reached.contains(node)) continue;
    const auto* mark = dynamic_cast<const Mark*>(node->observer.get());
    if (mark != nullptr && mark->call && mark->call->from_loss) calls.insert(&*mark->call);
    if (node->name == joined_loss) continue;
    for (const Edge& edge : node->inputs) reached.insert(edge.node.get());
  }
  return calls;
}

// The nodes that other ranks' gradients can reach: through a collective, and from there through no empty tensor.
std::unordered_set<const Node*> reached_by_peers(std::span<Node* const> order) {
  std::unordered_set<const Node*> reached;
  for (const Node* node : order) {
    if (!is_collective(*node) && !reached.contains(node)) continue;
    for (const Edge& edge : node->inputs) {
      if (edge.node && count_elements(edge.node->outputs[edge.slot].shape) != 0) reached.insert(edge.node.get());
    }
  }
  return reached;
}

class GradientSync final : public PassObserver {
 public:
  GradientSync(std::shared_ptr<Reducer> reducer, std::span<Node* const> order, Tensor& root_grad)
      : reducer_(std::move(reducer)),
        group_(reducer_->group()),
        parameters_(reducer_->parameters()),
        in_graph_(parameters_.size()),
        bucket_of_(parameters_.size()) {
    const std::vector<const ForwardCall*> calls = survey(order);
    const bool sums = check_calls(calls);
    const std::vector<Report> reports = exchange_reports(count_rows(order, calls), sums);
    compare_ranks(reports);
    const double share = sums ? 1 : share_of_rows(reports, group_.rank());
    fill_buckets(reports);
    if (!sums) weigh(order, root_grad, share);
  }
  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;
  // After a failure, nothing may go on writing to gradients that the user can see.
  ~GradientSync() override { wait_for_buckets(); }

  void ran(Node& node) override {
    if (const auto kept = unchanged_.find(&node); kept != unchanged_.end()) {
      const auto& [weight, before] = kept->second;
      if (const Tensor grad = weight.grad(); grad.defined()) before.defined() ? copy_into(grad, before) : fill(grad, 0);
    }
    if (buckets_.size() < 2) return;
    const std::lock_guard lock(mutex_);
    if (is_collective(node)) --collectives_left_;
    if (const auto index = reducer_->index_of(node); index && bucket_of_[*index] != nullptr)
      --bucket_of_[*index]->missing;
    // All ranks must make their calls in one order, whatever their graphs: first the collective nodes, then the
    // buckets by index. The last has nothing to overlap with, so finish() reduces it without a change of thread.
    while (collectives_left_ == 0 && next_ + 1 < buckets_.size() && buckets_[next_].missing == 0) {
      Bucket& bucket = buckets_[next_];
      bucket.issued = group_.start("backward", pack_next());
    }
  }

  void finish() override {
    while (next_ < buckets_.size()) group_.run("backward", pack_next());
    wait_for_buckets().rethrow();
  }

 private:
  struct Bucket {
    std::vector<std::size_t> parameters;
    std::size_t bytes = 0;
    int missing = 0;  // gradients that the pass has yet to complete
    Tensor flat{};    // held until the transfer is over
    std::future<Pending> issued{};
  };

  // Finds the pass's parameters, collective nodes and forward calls.
  std::vector<const ForwardCall*> survey(std::span<Node* const> order) {
    std::vector<const ForwardCall*> calls;
    for (const Node* node : order) {
      if (is_collective(*node)) ++collectives_left_;
      const auto* mark = dynamic_cast<const Mark*>(node->observer.get());
      if (mark == nullptr) continue;
      require(mark->reducer.lock() == reducer_,
              "backward: the loss comes from modules wrapped for different groups or ranks. Use one group for all.");
      if (const auto index = reducer_->index_of(*node)) in_graph_[*index] = true;
      if (mark->call && std::ranges::count(calls, &*mark->call) == 0) calls.push_back(&*mark->call);
    }
    std::ranges::reverse(calls);
    return calls;
  }

  // Gives whether the ranks' losses add unweighted.
  bool check_calls(const std::vector<const ForwardCall*>& calls) const {
    if (calls.empty()) {
      fail(
          "backward: the loss uses {}, which is wrapped in DistributedDataParallel, but comes from no call of the "
          "wrapper, so the ranks' shares of it are unknown. Call the wrapper and not the bare module, and add a "
          "penalty on the weights to that loss.",
          parameters_[std::ranges::find(in_graph_, true) - in_graph_.begin()].name);
    }
    std::size_t sums = 0;
    for (const ForwardCall* call : calls) sums += require_wrapper(call->wrapping)->sums ? 1 : 0;
    require(sums == 0 || sums == calls.size(),
            "backward: the loss comes from wrappers with both Reduction::mean and Reduction::sum. Give all the same.");
    return sums != 0;
  }

  static Report count_rows(std::span<Node* const> order, const std::vector<const ForwardCall*>& calls) {
    const auto escaping = escaping_calls(order);
    const auto joined = [&](const ForwardCall* call) { return call->from_loss && !escaping.contains(call); };
    // The rows are those of the data. A wrapper that is fed by another, perhaps with gathered rows, adds none.
    const bool any_fed_with_data =
        std::ranges::any_of(calls, [&](auto* call) { return !call->chained && !joined(call); });
    Report own;
    for (const ForwardCall* call : calls) {
      if (joined(call)) {
        own.joined_rows += call->rows;
      } else if (!call->chained || !any_fed_with_data) {
        own.rows.push_back(call->rows);
      }
    }
    return own;
  }

  std::vector<Report> exchange_reports(Report own, bool sums) {
    std::size_t deferred = 0;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      const Tracked& parameter = parameters_[i];
      own.contributes.push_back(in_graph_[i] || (parameter.partial && parameter.tensor.grad().defined()) ? 1 : 0);
      if (parameter.fresh && parameter.tensor.grad().defined()) own.earlier_gradients = true;
      deferred += parameter.wrapping->no_sync > 0 ? 1 : 0;
    }
    own.changes = reducer_->take_changes();

    const std::string call = fmt::format("the start of backward() for {} parameters, {} of them under no_sync{}",
                                         parameters_.size(), deferred, sums ? ", with Reduction::sum" : "");
    std::vector<Report> reports;
    for (const std::string& note : group_.exchange("backward", call, own.encode()))
      reports.push_back(Report::decode(note));
    return reports;
  }

  // Compares the ranks' weights and gradients, if the reports give a reason to.
  void compare_ranks(const std::vector<Report>& reports) const {
    const auto doubtful = [&](const Report& report) {
      return report.changes.suspect || report.changes.written != reports[0].changes.written;
    };
    // A step on partial gradients may part the ranks by less than a loose comparison sees.
    const bool midway = std::ranges::any_of(reports, [](const Report& report) { return report.changes.midway; });
    if (midway || std::ranges::any_of(reports, doubtful)) {
      std::vector<std::pair<std::string, Tensor>> weights;
      for (const Tracked& parameter : parameters_) weights.emplace_back(parameter.name, parameter.tensor);
      compare_weights(group_, "backward", weights, midway);
    }
    if (std::ranges::any_of(reports, &Report::earlier_gradients)) compare_earlier_gradients(group_, parameters_);
  }

  void weigh(std::span<Node* const> order, Tensor& root_grad, double share) {
    // The mean of no rows is NaN, and so is zero times that. With no gradient at all, nothing is computed.
    root_grad = share == 0 && collectives_left_ == 0 ? Tensor() : root_grad * share;
    if (share != 0 || collectives_left_ == 0) return;
    // The collectives need the pass to run. What it adds where no peer's gradient arrives is zero or NaN: undo that.
    const auto reached = reached_by_peers(order);
    for (const Node* node : order) {
      const auto index = reducer_->index_of(*node);
      if (!index || reached.contains(node)) continue;
      const Tensor& weight = parameters_[*index].tensor;
      unchanged_.emplace(node, std::pair(weight, weight.grad().defined() ? copy_of(weight.grad()) : Tensor()));
    }
  }

  void fill_buckets(const std::vector<Report>& reports) {
    for (std::size_t i = parameters_.size(); i-- > 0;) {
      Tracked& parameter = parameters_[i];
      const bool used = std::ranges::any_of(reports, [&](const Report& report) { return report.contributes[i] != 0; });
      // A gradient from an earlier pass is whole on every rank. The coming sum must count it once.
      if (used && !parameter.partial && group_.rank() != 0) parameter.tensor.set_grad({});
      parameter.partial = used;
      parameter.fresh = false;
      if (!used || parameter.wrapping->no_sync > 0) continue;

      const std::size_t bytes = byte_size(parameter.tensor);
      const bool fits = !buckets_.empty() && buckets_.back().bytes + bytes <= parameter.wrapping->bucket_bytes &&
                        parameters_[buckets_.back().parameters.back()].tensor.dtype() == parameter.tensor.dtype();
      Bucket& bucket = fits ? buckets_.back() : buckets_.emplace_back();
      bucket.parameters.push_back(i);
      bucket.bytes += bytes;
      bucket.missing += in_graph_[i] ? 1 : 0;
      bucket_of_[i] = &bucket;
    }
  }

  // Moves the next bucket's gradients into one flat tensor, of which they become views. Gives the collective.
  std::function<Pending()> pack_next() {
    const std::size_t index = next_++;
    Bucket& bucket = buckets_[index];
    const DType dtype = parameters_[bucket.parameters.front()].tensor.dtype();
    const Tensor flat = empty({static_cast<std::int64_t>(bucket.bytes / size_of(dtype))}, dtype, group_.device());
    bucket.flat = flat;
    std::int64_t offset = 0;
    std::string names;  // for a trace
    for (const std::size_t i : bucket.parameters) {
      const Tensor& weight = parameters_[i].tensor;
      const Tensor place = view(flat, weight.shape(), dense_strides(weight), offset);
      const Tensor grad = weight.grad();
      grad.defined() ? copy_into(place, grad) : fill(place, 0);
      weight.set_grad(place);
      parameters_[i].partial = false;
      offset += weight.numel();
      if (listening()) names.append(names.empty() ? "" : ", ").append(parameters_[i].name);
    }
    return [&group = group_, flat, index, names]() -> Pending {
      const Span span({Activity::bucket, names, group.device(), {}, byte_size(flat), std::int64_t(index)});
      const Span inner({Activity::collective, "all_reduce", group.device(), {}, byte_size(flat)});
      group.agree(fmt::format("all_reduce of gradient bucket {}, {} {}", index, flat.dtype(), flat.shape()));
      return flat.numel() == 0 ? Pending() : group.communicator().all_reduce(flat, ReduceOp::sum);
    };
  }

  const FirstFailure& wait_for_buckets() noexcept {
    for (Bucket& bucket : buckets_) {
      if (!bucket.issued.valid()) continue;
      failure_.guard([&] {
        if (const Pending pending = bucket.issued.get()) pending();
      });
    }
    return failure_;
  }

  std::shared_ptr<Reducer> reducer_;
  Group& group_;
  std::span<Tracked> parameters_;
  std::vector<bool> in_graph_;
  // By leaf: a parameter to which this rank must add nothing, and its gradient before the pass.
  std::unordered_map<const Node*, std::pair<Tensor, Tensor>> unchanged_;
  std::deque<Bucket> buckets_;
  std::vector<Bucket*> bucket_of_;  // by parameter; null if it is in none
  std::mutex mutex_;                // a DataParallel inside the module runs its nodes on several threads
  int collectives_left_ = 0;
  std::size_t next_ = 0;
  FirstFailure failure_;
};

}  // namespace

std::unique_ptr<PassObserver> Mark::begin(std::span<Node* const> order, std::span<Root> roots) {
  return std::make_unique<GradientSync>(require_wrapper(reducer), order, roots[0].grad);
}

}  // namespace shoal::detail
