// The subset of CUDA that an export uses, implemented on the emulator.
#include "emulator.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __syncthreads gpu_barrier
#define __popcll __builtin_popcountll
#define __cvta_generic_to_shared(pointer) ((char *)(pointer) - gpu_shared(0))
#define blockIdx dim3(gpu_block())
#define threadIdx dim3(gpu_thread())

// Volatile, so that g++ keeps each as one access.
#define VECTORS(name, type)                                     \
  typedef volatile type name##2 __attribute__((vector_size(8))); \
  typedef volatile type name##4 __attribute__((vector_size(16)));
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned)

template <typename T> inline T min(T a, T b) { return b < a ? b : a; }
template <typename T> inline T max(T a, T b) { return a < b ? b : a; }

// <math.h> would double the compile time.
#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos) UNARY(cosh)
UNARY(erf) UNARY(exp) UNARY(exp2) UNARY(fabs) UNARY(floor) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2)
UNARY(nearbyint) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(hypot) BINARY(nextafter) BINARY(pow)
inline float fmaf(float a, float b, float c) { return (double)a * b + c; }
extern "C" double fma(double, double, double);

// PTX

#define PTX static __forceinline__ void
#define COPY(cache)                                                                                     \
  static __attribute__((noinline)) void do_cp_async_##cache##_shared_global(                            \
      uint32_t target, const void *source, unsigned size, int read = -1) {                               \
    gpu_copy_async(target, source, size, read < 0 ? size : read, __builtin_return_address(0));           \
  }
COPY(ca) COPY(cg)
#define do_cp_async_commit_group gpu_commit_copies
#define do_cp_async_wait_group gpu_await_copies
#define do_griddepcontrol_wait gpu_await_last_kernel
#define do_griddepcontrol_launch_dependents()

template <typename T> PTX do_shfl_sync_bfly_b32(T &result, T value, unsigned distance, unsigned, unsigned) {
  result = __builtin_bit_cast(T, gpu_butterfly(__builtin_bit_cast(uint32_t, value), distance));
}
PTX do_cvt_rna_tf32_f32(uint32_t &result, float value) {
  result = __builtin_bit_cast(uint32_t, value);
  if (value == value) result = (result + 0x1000) & ~0x1fffu;
}
PTX do_cvt_rn_f16x2_f32(uint32_t &result, float high, float low) {
  result = __builtin_bit_cast(uint16_t, (_Float16)high) << 16 | __builtin_bit_cast(uint16_t, (_Float16)low);
}
#define MMA(shape, is_half)                                                                                  \
  PTX do_mma_sync_aligned_##shape##_f32(float &d0, float &d1, float &d2, float &d3, uint32_t a0, uint32_t a1, \
      uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1, float c0, float c1, float c2, float c3) {           \
    float accumulators[] = {c0, c1, c2, c3};                                                                       \
    uint32_t a[] = {a0, a1, a2, a3}, b[] = {b0, b1};                                                         \
    gpu_mma(is_half, accumulators, a, b);                                                                          \
    d0 = accumulators[0], d1 = accumulators[1], d2 = accumulators[2], d3 = accumulators[3];                                          \
  }
MMA(m16n8k8_row_col_f32_tf32_tf32, false) MMA(m16n8k16_row_col_f32_f16_f16, true)

// The runtime API

typedef CUstream_st *cudaStream_t;
typedef int cudaError_t;
enum { cudaSuccess, cudaErrorInvalidValue };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaLaunchAttributeProgrammaticStreamSerialization };
enum { cudaMemcpyDeviceToDevice, cudaMemcpyDeviceToHost };

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct cudaLaunchAttribute {
  int id;
  struct { int programmaticStreamSerializationAllowed; } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  unsigned dynamicSmemBytes, numAttrs;
  cudaStream_t stream;
  cudaLaunchAttribute *attrs;
};

#define cudaFuncSetAttribute(kernel, attribute, bytes) gpu_allow_shared((void *)kernel, bytes)
#define cudaMemsetAsync gpu_fill
#define cudaMemcpyAsync gpu_copy
#define cudaStreamSynchronize gpu_synchronize
#define cudaGetErrorString(status) (status == cudaErrorInvalidValue ? "invalid argument" : "another error")

template <typename... Element> struct Caller {
  template <size_t... index>
  __attribute__((no_sanitize("thread"))) static void call(void *kernel, void *const *arguments) {
    ((void (*)(Element *...))kernel)((Element *)arguments[index]...);
  }
};
template <typename... Element>
int cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Element *...), Element *...arguments) {
  GpuLaunch launch = {(void *)kernel, {arguments...}, config->gridDim.x, config->blockDim.x,
                      config->dynamicSmemBytes, config->numAttrs > 0};
  return gpu_launch(&launch, Caller<Element...>::template call<__integer_pack(sizeof...(Element))...>, config->stream);
}
