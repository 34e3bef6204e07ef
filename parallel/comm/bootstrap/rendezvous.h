// How the processes of a job meet: each leaves its address in the store, and dials the others.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "parallel/comm/bootstrap/environment.h"
#include "parallel/comm/control.h"

namespace shoal::detail {

struct Meeting {
  std::shared_ptr<Control> control;
  std::string host;  // an address at which the peers reach this rank
};

// Returns once all ranks are connected. A process may meet again, to make a further group.
Meeting rendezvous(const Placement& placement, std::chrono::milliseconds timeout);

// Keys that ranks and shoal-run share. The launcher sets the first when a rank's process ends, so that
// nobody waits for it to arrive. A rank sets the second, to the number of the rank at fault, when its group fails.
std::string ended_key(int rank);
std::string blame_key(int rank);

}  // namespace shoal::detail
