// From all shards' counts to each one's shares.
#include "parallel/distributed/shares.h"

#include "engine/autograd.h"
#include "engine/copy.h"
#include "engine/runtime/warn.h"
#include "ops/index.h"
#include "ops/math.h"
#include "ops/reduce.h"
#include "parallel/bucketed/all_gather.h"
#include "parallel/comm/group.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed/totals.h"

namespace shoal::detail {
namespace {

using Rule = Tally::Rule;
using Term = Tally::Term;

void decode_into(std::vector<Tally>& all, std::string_view note) {
  for (Unpacker fields(note); !fields.rest().empty();) {
    Tally& tally = all.emplace_back();
    tally.nonlinear = fields.string();
    tally.terms.resize(fields.read<std::size_t>());
    for (Term& term : tally.terms) term = {fields.read<Tally::Facts>()};
  }
}

bool same_terms(const Tally& a, const Tally& b) {
  // Both are means. One shard may only know better than another where its batch is.
  const auto kind = [](const Term& term) { return term.rule == Rule::if_unequal ? Rule::by_count : term.rule; };
  return std::ranges::equal(a.terms, b.terms, {}, kind, kind);
}

Share share_of(const Term& term, const Total& total, std::size_t shards) {
  if (total.rule == Rule::unweighted || total.on_gpu) return {1};
  const bool by_count = total.rule == Rule::by_count;
  const double own = by_count ? term.count : static_cast<double>(term.rows), all = !by_count ? total.rows
                                                                                   : total.guarded
                                                                                       ? std::max(total.count, own)
                                                                                       : total.count;
  return {all == 0 ? 1 / static_cast<double>(shards) : own / all};  // with no items at all, NaN as on one device
}

// The same for the terms whose counts are on GPUs, with no wait.
void share_on_gpus(std::span<const Tally> own, const std::vector<Total>& totals, Group* group, std::size_t shards,
                   std::vector<Shares>& shares) {
  std::vector<std::size_t> terms;
  for (std::size_t k = 0; k < totals.size(); ++k) {
    if (totals[k].on_gpu) terms.push_back(k);
  }
  if (terms.empty()) return;
  const NoGrad no_grad;
  const auto table_of = [&](const auto& entry_of) {  // a row for each shard
    std::vector<Tensor> rows;
    for (std::size_t i = 0; i < own.size(); ++i) {
      std::vector<Tensor> row;
      for (const std::size_t k : terms) {
        const auto [tensor, number] = entry_of(shares[i].terms.empty() ? Term{} : own[i].terms[k]);
        row.push_back(tensor.defined() ? tensor.to(own[i].device)
                                       : filled({1, 1}, number, DType::float64, own[i].device));
      }
      rows.push_back(row.size() == 1 ? row[0] : cat(row, 1));
    }
    return gather_rows(rows, own[0].device);
  };
  const auto is_guarded = [](const Term& term) { return term.excess != 0 || term.gpu_excess.defined(); };
  const bool guarded =
      std::ranges::any_of(own, [&](const Tally& tally) { return std::ranges::any_of(tally.terms, is_guarded); });
  const Tensor table = table_of([](const Term& term) { return std::pair(term.gpu_count, term.count); });
  const auto excess_of = [&](const Term& term) {
    return std::pair(term.gpu_excess, term.excess - term.added / static_cast<double>(shards));
  };
  Tensor all = sum(guarded ? table - table_of(excess_of) : table, 0);
  if (group != nullptr) GroupAccess::handle(group->shared_from_this()).all_reduce(all);
  if (guarded) all = maximum(all, table);
  const Tensor parts = as_contiguous(masked_fill(table / all, all == 0, 1 / static_cast<double>(shards)));
  for (std::size_t i = 0; i < own.size(); ++i) {
    for (std::size_t j = 0; j < terms.size() && !shares[i].terms.empty(); ++j)
      shares[i].terms[terms[j]].tensor = view(parts, {}, {}, static_cast<std::int64_t>(i * terms.size() + j));
  }
}

// For losses whose terms do not match: each counts as one mean over its rows.
std::vector<Shares> by_rows_alone(std::span<const Tally> own, std::span<const Tally> all) {
  double total = 0;
  for (const Tally& tally : all) total += static_cast<double>(rows_of(tally));
  std::vector<Shares> shares;
  for (const Tally& tally : own) shares.push_back({{}, static_cast<double>(rows_of(tally)) / total});
  return shares;
}

}  // namespace

std::string encode(std::span<const Tally> own) {
  std::string note;
  for (const Tally& tally : own) {
    note += pack(tally.nonlinear, tally.terms.size());
    for (const Tally::Facts& facts : tally.terms) note.append(reinterpret_cast<const char*>(&facts), sizeof facts);
  }
  return note;
}

std::vector<Shares> shares_of(const char* operation, std::span<const Tally> own, Group* group,
                              std::span<const std::string_view> notes) {
  std::vector<Tally> decoded;
  decoded.reserve(notes.size());
  for (const std::string_view note : notes) decode_into(decoded, note);
  const std::span<const Tally> all = notes.empty() ? own : decoded;
  if (all.size() == 1) return {Shares{}};

  // A shard with no rows may have any loss, such as sum(output) * 0. It then counts for nothing.
  const Tally& lead = *std::ranges::max_element(all, {}, rows_of);
  std::vector<const Tally*> shards;
  shards.reserve(all.size());
  shards.push_back(&lead);
  for (const Tally& tally : all) {
    if (rows_of(tally) != 0) warn_if_nonlinear(operation, tally);
    if (&tally != &lead && same_terms(tally, lead)) shards.push_back(&tally);
    if (same_terms(tally, lead) || rows_of(tally) == 0) continue;
    warn(Warning::unknown_count,
         "{}: the loss has {}, so the counts cannot be matched and each shard is weighted by its rows. Compute the "
         "same terms everywhere, with a mask where one does not apply.",
         operation,
         lead.terms.size() == tally.terms.size()
             ? "a term that is a mean on one shard and not on another"
             : fmt::format("{} terms on one shard, and {} on another", lead.terms.size(), tally.terms.size()));
    return by_rows_alone(own, all);
  }

  std::vector<Total> totals;
  for (std::size_t k = 0; k < lead.terms.size(); ++k) totals.push_back(total_of(operation, shards, k, group));
  std::vector<Shares> shares;
  for (const Tally& tally : own) {
    Shares& mine = shares.emplace_back(Shares{{}, 0});
    if (!same_terms(tally, lead)) continue;
    mine.rest = 1 / static_cast<double>(shards.size());
    for (std::size_t k = 0; k < totals.size(); ++k)
      mine.terms.push_back(share_of(tally.terms[k], totals[k], shards.size()));
  }
  share_on_gpus(own, totals, group, shards.size(), shares);
  return shares;
}

}  // namespace shoal::detail
