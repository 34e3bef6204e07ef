// Only the thread that calls fork() lives on in the child. So its idle helpers are ended first, to be started again by
// whichever process needs them, and no other thread may be in the middle of changing what the child will use.
#include "engine/runtime/lifetime.h"

namespace shoal::detail {
namespace {

unsigned generation = 0;

void before_fork() {
  stop_idle_workers();  // before the locks, since a thread that ends frees memory
  stop_idle_team();
  lock_allocators(true);
  lock_listeners(true);
}

void in_parent() {
  lock_listeners(false);
  lock_allocators(false);
}

void in_child() {
  ++generation;
  in_parent();
}

[[gnu::constructor]] void prepare_for_forks() { pthread_atfork(before_fork, in_parent, in_child); }

}  // namespace

unsigned fork_generation() { return generation; }

}  // namespace shoal::detail
