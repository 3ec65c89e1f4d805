// The emulated machine behind the runtime and driver calls. Its calls fail if they break a rule
// that a guest must keep: the device's context is current, and whatever does more than enqueue
// work runs in relaxed capture mode.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <set>
#include <utility>
#include <vector>

namespace aegis::emulator {

inline constexpr int kDevices = 2;
/// The only device that may be used. It is not 0, so that a call on the default device shows.
inline constexpr int kDevice = 1;

struct Graph {
  std::vector<std::function<void()>> launches;
  /// Stream-ordered memory that was freed under capture, which stays the graph's.
  std::vector<std::pair<void*, size_t>> scratch;

  /// The scratch memory starts out as NaNs every time.
  void replay() const;
};

struct Machine {
  int compute_capability = 90;
  int clusters = 2;
  bool capturing = false;
  bool out_of_memory = false;

  std::vector<CUcontext> context_stack;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  cudaError_t last_error = cudaSuccess;
  std::set<void*> allocations;
  std::set<const void*> loaded_kernels;
  int launches = 0;

  Graph captured;
  unsigned long long captures = 0;
};
extern Machine machine;

/// Records what `work` enqueues, and runs none of it. Waiting for the stream meanwhile fails.
Graph capture(const std::function<void()>& work);

/// What an emulated `CUtensorMap` holds. Elements have two bytes, and boxes one matrix.
struct TensorMap {
  std::byte* data;
  int64_t extents[4];
  int64_t strides[3];  ///< In bytes.
  int box_cols;
  int box_rows;
};

/// Runs the grid at once, unless it is captured. The kernel must have been loaded ahead of time.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);

}  // namespace aegis::emulator
