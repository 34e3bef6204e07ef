// The control channel between processes. A closed socket is a lost rank.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "parallel/comm/control.h"
#include "parallel/comm/transport/socket.h"

namespace shoal::detail {

// The connections with one peer. Each rank dials every other, so that while they meet, each has a socket
// on which to see the other die.
struct Link {
  Socket outgoing, incoming;
  std::string received;  // from `incoming`, and not yet delivered
};

// `links` is by rank. `blame` is told the rank at fault if the group fails.
std::shared_ptr<Control> socket_control(int rank, std::vector<Link> links, std::chrono::milliseconds timeout,
                                        std::function<void(int culprit)> blame = {});

}  // namespace shoal::detail
