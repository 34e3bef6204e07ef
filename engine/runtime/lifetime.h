// Who owns the library's state when a thread ends, when main has returned and when the process forks.
//
// What belongs to the process is made with `new` and never destroyed, and what belongs to a thread is per_thread().
// So an atexit handler or a static destructor finds all of it as main left it.
#pragma once

#include <pthread.h>

#include "engine/error.h"

namespace shoal::detail {

// This thread's T, which is destroyed when the thread ends, after its thread_local objects. exit() leaves it alone,
// whereas it destroys a thread_local before it calls any handler.
template <class T>
T& per_thread() {
  [[gnu::tls_model("initial-exec")]] thread_local T* own = nullptr;  // found with no call
  const auto create = []() __attribute__((noinline, cold)) {
    static const pthread_key_t key = [] {
      const auto destroy = [](void* object) {
        own = nullptr;
        delete static_cast<T*>(object);
      };
      pthread_key_t made{};
      if (pthread_key_create(&made, destroy) != 0) throw Error("the process has no thread-specific key left.");
      return made;
    }();
    own = new T;
    pthread_setspecific(key, own);
    return own;
  };
  return own != nullptr ? *own : *create();
}

// The steps around a fork(), which lifetime.cpp puts in order. Each is defined beside the state that it concerns.
void stop_idle_workers();
void stop_idle_team();
void lock_allocators(bool locked);
void lock_listeners(bool locked);

// Goes up by one in the child of a fork().
unsigned fork_generation();

}  // namespace shoal::detail
