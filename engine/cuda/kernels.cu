// The three kernels that the engine needs itself: a strided copy with a cast, fill and add.
#include "engine/cuda/map.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

template <class To, class From>
void copy_as(const Tensor& to, const Tensor& from) {
  map_on_gpu<To, From>([] __device__(From value) { return convert<To>(value); }, to, from);
}

template <class T>
void fill_as(const Tensor& to, T value) {
  map_on_gpu<T>([=] __device__() { return value; }, to);
}

template <class T>
void add_as(const Tensor& to, const Tensor& a, const Tensor& b) {
  map_on_gpu<T, T, T>([] __device__(T x, T y) { return T(x + y); }, to, a, b);
}

}  // namespace

void Gpu::copy(const Tensor& to, const Tensor& from) {
  dispatch(to.dtype(),
           [&]<class To>(To) { dispatch(from.dtype(), [&]<class From>(From) { copy_as<To, From>(to, from); }); });
}

void Gpu::fill(const Tensor& to, Scalar value) {
  dispatch(to.dtype(), [&]<class T>(T) { fill_as(to, value.as<T>()); });
}

void Gpu::add(const Tensor& to, const Tensor& a, const Tensor& b) {
  dispatch_any_floating(to.dtype(), [&]<class T>(T) { add_as<T>(to, a, b); });
}

}  // namespace shoal::detail
