// The simulated slow link between CPU devices, with which a laptop shows what PCIe or Ethernet does to a run.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "engine/function_ref.h"

namespace shoal::detail {

struct LinkSpeed {
  double latency;  // seconds
  double bytes_per_second;
};

// "pcie", "ethernet", or a latency and a bandwidth as in "50us,125MB/s".
LinkSpeed parse_link(std::string_view text);

// The link of the whole process, which SHOAL_SLOW_LINK sets at first. None: copies go at the speed of memory.
std::optional<LinkSpeed> slow_link();
void set_slow_link(std::optional<LinkSpeed> speed);

// Runs `move`, and then sleeps until the link would have carried that many bytes. Transfers do not queue for it.
void over_link(std::size_t bytes, FunctionRef<void()> move);

}  // namespace shoal::detail
