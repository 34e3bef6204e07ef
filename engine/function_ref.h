// A reference to a callable, for callbacks that end before the call does: it neither copies nor allocates.
#pragma once

#include <utility>

namespace shoal::detail {

template <class Signature>
class FunctionRef;

template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class F>
  FunctionRef(const F& callable) : callable_(&callable), call_(&call<F>) {}
  Result operator()(Args... args) const { return call_(callable_, std::forward<Args>(args)...); }

 private:
  template <class F>
  static Result call(const void* callable, Args... args) {
    return (*static_cast<const F*>(callable))(std::forward<Args>(args)...);
  }

  const void* callable_;
  Result (*call_)(const void*, Args...);
};

}  // namespace shoal::detail
