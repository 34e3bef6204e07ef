// Stands in for gloo.cpp in a build without Gloo.
#include "engine/require.h"
#include "parallel/comm/communicator.h"

namespace shoal::detail {

std::unique_ptr<Communicator> gloo_communicator(Control& control, std::vector<Device> /*devices*/,
                                                const std::string& /*host*/) {
  fail(
      "{} processes need Gloo to talk to each other, and this shoal was built without it. Install it (libgloo-dev on "
      "Debian) and build again, or run the ranks as threads with parallel::spawn.",
      control.size());
}

}  // namespace shoal::detail
