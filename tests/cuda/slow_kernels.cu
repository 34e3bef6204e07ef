// Kernels for sass_test.py. Each breaks the one rule that it is named for, and `sound` breaks none.

// Float64 and a division are allowed outside the inner loop.
template <class T>
__global__ void sound(float4* out, const float4* in, int count, int parts, double factor) {
  const auto scale = static_cast<T>(factor * factor);
  for (int i = count / parts; i < count; ++i) {
    const float4 x = in[i];
    __stwb(out + i, float4{x.x * scale, x.y, x.z, x.w});
  }
}

template <class T>
__global__ void wide_load(float4* out, const T* in, int count) {
  for (int i = 0; i < count; ++i) __stwb(out + i, float4{in[i], 0, 0, 0});
}

template <class T>
__global__ void wide_store(T* out, const float4* in, int count) {
  for (int i = 0; i < count; ++i) {
    const float4 x = in[i];
    out[i] = x.x + x.y + x.z + x.w;
  }
}

// In 64 bits, nvcc makes it a subroutine.
template <class T, class Index>
__global__ void division(float4* out, const float4* in, Index count) {
  for (Index i = 1; i < count; ++i) out[i] = in[count / i];
}

template <class T>
__global__ void float64(float4* out, const float4* in, int count, double factor) {
  for (int i = 0; i < count; ++i) {
    const float4 x = in[i];
    __stwb(out + i, float4{static_cast<T>(x.x * factor), x.y, x.z, x.w});
  }
}

namespace test {
struct BFloat16;
}

template <class T>
__global__ void conversion(uint4* out, const uint4* in, int count) {
  for (int i = 0; i < count; ++i) {
    const uint4 x = in[i];
    __stwb(out + i, uint4{(x.x + 0x7FFF + (x.x >> 16 & 1)) >> 16, x.y, x.z, x.w});
  }
}

template <class T>
__global__ void spills(float4* out, const float4* in, int count) {
  float4 kept[64];
  for (int i = 0; i < count; ++i) kept[i] = in[i];
  for (int i = 0; i < count; ++i) out[i] = kept[count - 1 - i];
}

template __global__ void sound<float>(float4*, const float4*, int, int, double);
template __global__ void wide_load(float4*, const float*, int);
template __global__ void wide_store(float*, const float4*, int);
template __global__ void division<float>(float4*, const float4*, int);
template __global__ void division<float>(float4*, const float4*, long);
template __global__ void float64<float>(float4*, const float4*, int, double);
template __global__ void conversion<test::BFloat16>(uint4*, const uint4*, int);
template __global__ void spills<float>(float4*, const float4*, int);
