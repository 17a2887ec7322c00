// As much of CUDA as the kernels use, for a host compiler. emulator.cpp runs the threads.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace emulator {

// Ends the running launch, which then returns an error with this text.
[[noreturn]] void fail(const char* what, const char* file, int line);

}  // namespace emulator

#define ASRLOSS_CHECK_INDEX(index, size) \
  if ((index) < 0 || (index) >= (size)) emulator::fail("index out of range", __FILE__, __LINE__)

struct dim3 {
  constexpr explicit dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) noexcept
      : x(x), y(y), z(z) {}
  uint32_t x, y, z;
};

extern dim3 threadIdx, blockIdx, blockDim;

using cudaStream_t = struct Stream*;
enum cudaError_t : uint8_t { cudaSuccess, cudaErrorUnknown };
enum cudaFuncAttribute : uint8_t { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr : uint8_t { cudaDevAttrMaxSharedMemoryPerBlockOptin };
struct cudaFuncAttributes {};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);

namespace emulator {

cudaError_t allow_shared_memory(const void* kernel, int bytes);
cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, const std::function<void()>& thread);

}  // namespace emulator

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, Kernel* /*kernel*/) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute /*attribute*/, int value) {
  return emulator::allow_shared_memory(reinterpret_cast<const void*>(kernel), value);
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  static_assert(sizeof(Arguments) <= 4096, "a kernel's arguments are too large");
  return emulator::launch(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, stream,
                          [&] { kernel(*static_cast<Arguments*>(arguments[0])); });
}

// The caller's line tells one barrier or shuffle from another.
void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE());
unsigned long long __shfl_xor_sync(uint32_t lanes, unsigned long long value, int mask,
                                   const char* file = __builtin_FILE(),
                                   int line = __builtin_LINE());
void* emulated_shared_memory(size_t bytes);

// Only one thread runs at a time.
template <class T>
T atomicMax(T* address, T value) {
  const T old = *address;
  if (value > old) *address = value;
  return old;
}

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

inline uint32_t __float_as_uint(float value) { return same_bits<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return same_bits<float>(bits); }
inline int64_t __double_as_longlong(double value) { return same_bits<int64_t>(value); }
inline double __longlong_as_double(int64_t bits) { return same_bits<double>(bits); }
