// Launching kernels. Each takes one struct of parameters, and the device's context must be current.
#pragma once

#include <cuda_runtime.h>

#include "aegis/tensor.h"
#include "backend/cuda/context.h"
#include "backend/cuda/loader.h"
#include "core/portable.h"

namespace aegis::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
/// Threads per CTA in every kernel that has no reason for another number.
inline constexpr int kThreads = 256;
inline constexpr int64_t kLongestGrid = 0x7FFFFFFF;
inline constexpr int64_t kEnoughCtas = 4096;
/// The same for a check in a CUDA graph, where every CTA must start even if it is not drawn.
inline constexpr int64_t kEnoughCapturedCtas = 512;

inline constexpr int kHopper = 90;

/// For a `KernelLoader`. Later calls only return the attributes.
template <typename Params>
cudaFuncAttributes preload(void (*kernel)(Params)) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading a kernel");
  return attributes;
}

/// Lets a kernel start while the one before it in the stream ends. It must then call
/// `await_previous_kernel` before it touches global memory, and be built for Hopper or later.
inline cudaLaunchAttribute early_start() {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Once all CTAs have called this, a kernel with an `early_start` may take what they leave free.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <typename Params>
void launch_grid(void (*kernel)(Params), int64_t ctas, Stream stream, const Params& params,
                 bool starts_early = false) {
  if (ctas == 0) return;
  cudaLaunchAttribute attribute = early_start();
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(ctas));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &attribute;
  config.numAttrs = starts_early ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

/// For a kernel that strides over its work, and so does it all with fewer than `ctas` too.
template <typename Params>
void launch(void (*kernel)(Params), int64_t ctas, Stream stream, const Params& params) {
  launch_grid(kernel, least(ctas, kEnoughCtas), stream, params);
}

__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t threads_in_grid() { return int64_t{gridDim.x} * kThreads; }

}  // namespace aegis::gpu
