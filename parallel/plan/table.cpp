#include "parallel/plan/table.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "engine/allocator.h"
#include "engine/require.h"

namespace shoal {

const char* detail::name_of(parallel::Strategy strategy) {
  constexpr std::array names{
      "one device", "DataParallel", "DistributedDataParallel", "ShardedOptimizer", "FullyShardedDataParallel",
      "Pipeline"};
  return names.at(static_cast<std::size_t>(strategy));
}

namespace parallel {
namespace {

using detail::bytes_text;
using detail::name_of;

// A gain that is smaller than this is within an estimate's error, and not worth more devices.
constexpr double worthwhile = 1.1;

std::string seconds_text(double seconds) {
  if (seconds >= 100) return fmt::format("{:.0f} s", seconds);
  if (seconds >= 0.9995) return fmt::format("{:.3g} s", seconds);
  return seconds >= 0.9995e-3 ? fmt::format("{:.3g} ms", seconds * 1e3) : fmt::format("{:.3g} us", seconds * 1e6);
}

std::string rate_text(double per_second, const char* unit) {
  if (per_second >= 0.9995e12) return fmt::format("{:.3g} T{}/s", per_second / 1e12, unit);
  if (per_second >= 0.9995e9) return fmt::format("{:.3g} G{}/s", per_second / 1e9, unit);
  return fmt::format("{:.3g} M{}/s", per_second / 1e6, unit);
}

std::string setting_text(const Estimate& estimate) {
  std::string text = name_of(estimate.strategy);
  if (estimate.micro_batches > 1) text += fmt::format(" with {} micro-batches", estimate.micro_batches);
  if (estimate.checkpoint) text += estimate.micro_batches > 1 ? " and checkpoints" : " with checkpoints";
  return text;
}

std::string advice(const std::vector<Estimate>& estimates) {
  const Estimate& best = estimates.front();
  if (!best.fits) {
    return fmt::format(
        "Nothing fits in {}: the least is {}, for {}. Try more devices, autocast, a smaller batch, or an optimizer "
        "with less state.",
        bytes_text(best.machine.memory), bytes_text(best.peak_bytes), setting_text(best));
  }
  const auto use = [](const Estimate& estimate) {
    return fmt::format("Use {}: a step takes about {} and {}", setting_text(estimate), seconds_text(estimate.seconds),
                       bytes_text(estimate.peak_bytes));
  };
  const auto alone = std::ranges::find(estimates, Strategy::one_device, &Estimate::strategy);
  if (alone == estimates.end() || (alone == estimates.begin() && best.machine.devices == 1)) return use(best) + ".";
  if (!alone->fits) {
    // Those that do not fit are in the order of their peaks, so the plain step is the last.
    const auto plain =
        std::ranges::find(estimates.rbegin(), estimates.rend(), Strategy::one_device, &Estimate::strategy);
    return fmt::format("{} a device, where one device would need {}.", use(best), bytes_text(plain->peak_bytes));
  }
  if (alone == estimates.begin()) return use(best) + ", and nothing else here is faster.";
  const double gain = alone->seconds / best.seconds;
  if (gain < worthwhile)
    return fmt::format("{}, and {} would gain only {:.0f}%.", use(*alone), name_of(best.strategy), 100 * (gain - 1));
  return fmt::format("{} a device, {:.1f} times as fast as {}.", use(best), gain, setting_text(*alone));
}

// A GPU also holds CUDA itself, the libraries' workspaces and the allocator's cache.
bool is_tight(const Estimate& estimate) {
  return !estimate.machine.cpu && estimate.machine.memory != 0 &&
         estimate.peak_bytes > estimate.machine.memory / 10 * 9;
}

std::string remark_on_room(const std::vector<Estimate>& estimates) {
  if (!estimates.front().fits || !is_tight(estimates.front())) return "";
  const std::string remark = "That leaves CUDA under a tenth of the memory, which may not be enough";
  const auto roomy = std::ranges::find_if_not(estimates, is_tight);
  if (roomy == estimates.end()) return remark + ".\n";
  return fmt::format("{}; {} needs {}.\n", remark, setting_text(*roomy), bytes_text(roomy->peak_bytes));
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, Strategy strategy) { return stream << name_of(strategy); }

std::ostream& operator<<(std::ostream& stream, const Machine& machine) {
  stream << fmt::format("{} {}{} of {}{} and {}", machine.devices, machine.cpu ? "CPU device" : "GPU",
                        machine.devices == 1 ? "" : "s", machine.memory == 0 ? "" : bytes_text(machine.memory) + ", ",
                        rate_text(machine.flops, "FLOP"), rate_text(machine.memory_bandwidth, "B"));
  if (machine.devices == 1) return stream;
  return stream << fmt::format(", linked by {} and {}", rate_text(machine.link_bandwidth, "B"),
                               seconds_text(machine.link_latency));
}

std::ostream& operator<<(std::ostream& stream, const std::vector<Estimate>& estimates) {
  if (estimates.empty()) return stream << "There are no estimates.\n";
  constexpr const char* row = "{:<24}  {:>13}  {:<11}  {:>10}  {:<4}  {:>8}  {}\n";
  stream << fmt::format(row, "strategy", "micro-batches", "checkpoints", "peak", "fits", "step", "bound by");
  for (const Estimate& each : estimates) {
    stream << fmt::format(row, name_of(each.strategy), each.micro_batches, each.checkpoint ? "yes" : "no",
                          bytes_text(each.peak_bytes), each.fits ? "yes" : "no", seconds_text(each.seconds),
                          each.bound_by);
  }
  stream << (estimates.front().machine.cpu
                 ? "Times are estimates, from counted work and the machine's rates.\n"
                 : "A GPU's time is an estimate, from counted work at the machine's full rates: a real step takes "
                   "longer.\n");
  return stream << advice(estimates) << '\n' << remark_on_room(estimates);
}

}  // namespace parallel
}  // namespace shoal
