// Giving a warning. engine/warning.h has the user's side.
#pragma once

#include <string>
#include <string_view>

#include "engine/device.h"
#include "engine/require.h"
#include "engine/runtime/slow_bfloat16.h"

namespace shoal::detail {

// docs/warnings.md explains each.
#define SHOAL_WARNINGS(X) \
  X(unlisted_layer)       \
  X(unwrapped_parameter)  \
  X(partial_gradient)     \
  X(bare_module)          \
  X(nonlinear_mean)       \
  X(unknown_count)        \
  X(replica_state)        \
  X(ranks_differ)         \
  X(same_data)            \
  X(reshape_copied)       \
  X(no_batches)           \
  X(rounded_integer)      \
  X(slow_convolution)     \
  X(slow_bfloat16)

#define SHOAL_NAME(name) name,
enum class Warning { SHOAL_WARNINGS(SHOAL_NAME) };
#undef SHOAL_NAME

// Whether allow() has silenced it, so that a costly check can be skipped.
bool is_allowed(Warning warning);

// Warnings that have the same name and `cause` are printed once.
void give_warning(Warning warning, std::string_view cause, const std::string& message);

// An Error when strict. Each wording counts as a cause of its own.
template <class... Args>
void warn(Warning warning, fmt::format_string<const Args&...> message, const Args&... args) {
  if (is_allowed(warning)) return;
  const fmt::string_view wording = message;
  give_warning(warning, {wording.data(), wording.size()}, fmt::format(message, args...));
}

}  // namespace shoal::detail
