// The control channel between processes. A closed socket is a lost rank.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "parallel/comm/control.h"
#include "parallel/comm/transport/socket.h"

namespace shoal::detail {

// The connection with one peer.
struct Link {
  Socket socket;
  std::string received{};  // and not yet delivered
};

// `links` is by rank. `blame` is told the rank at fault if the group fails.
std::shared_ptr<Control> socket_control(int rank, std::vector<Link> links, std::chrono::milliseconds timeout,
                                        std::function<void(int culprit)> blame = {});

}  // namespace shoal::detail
