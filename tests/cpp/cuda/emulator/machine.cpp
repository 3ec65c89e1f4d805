#include "emulator/machine.h"

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "backend/cuda/driver.h"
#include "emulator/fibres.h"

namespace aegis::emulator {

Machine machine;

namespace {

CUcontext context_of(int device) {
  static char contexts[kDevices];
  return reinterpret_cast<CUcontext>(&contexts[device]);
}

cudaError_t fail(cudaError_t error) { return machine.last_error = error; }

cudaError_t in_context() {
  const bool right =
      !machine.context_stack.empty() && machine.context_stack.back() == context_of(kDevice);
  return right ? cudaSuccess : fail(cudaErrorDeviceUninitialized);
}

cudaError_t relaxed() {
  return machine.capture_mode == cudaStreamCaptureModeRelaxed
             ? in_context()
             : fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t allocate(void** data, size_t bytes) {
  if (const cudaError_t status = relaxed()) return status;
  if (machine.out_of_memory || posix_memalign(data, 256, bytes) != 0) {
    return fail(cudaErrorMemoryAllocation);
  }
  machine.allocations.insert(std::memset(*data, 0xFF, bytes));
  return cudaSuccess;
}

cudaError_t deallocate(void* data) {
  if (const cudaError_t status = relaxed()) return status;
  if (machine.allocations.erase(data) == 0) return fail(cudaErrorInvalidValue);
  std::free(data);
  return cudaSuccess;
}

/// Keeps the documented rules for the one form of map that is emulated.
CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                CUtensorMapFloatOOBfill /*fill*/) {
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || (rank != 3 && rank != 4) ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B || reinterpret_cast<uintptr_t>(map) % 64 != 0 ||
      (reinterpret_cast<uintptr_t>(data) | strides[0] | strides[1]) % 16 != 0 || box[0] != 64 ||
      box[1] > 256 || box[2] != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    if (extents[axis] - 1 >= uint64_t{1} << 32 || (axis > 2 && box[axis] != 1) ||
        (axis > 0 && (strides[axis - 1] % 16 != 0 || strides[axis - 1] >= uint64_t{1} << 40))) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  TensorMap plain{};
  plain.extents[3] = 1;
  plain.data = static_cast<std::byte*>(data);
  std::memcpy(plain.extents, extents, rank * sizeof *extents);
  std::memcpy(plain.strides, strides, (rank - 1) * sizeof *strides);
  plain.box_cols = static_cast<int>(box[0]);
  plain.box_rows = static_cast<int>(box[1]);
  std::memcpy(map, &plain, sizeof plain);
  return CUDA_SUCCESS;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread) {
  if (const cudaError_t status = in_context()) return status;
  if (!machine.loaded_kernels.contains(kernel)) return fail(cudaErrorInvalidDeviceFunction);
  const bool clustered =
      config.numAttrs > 0 && config.attrs[0].id == cudaLaunchAttributeClusterDimension;
  const unsigned cluster = clustered ? config.attrs[0].val.clusterDim.x : 1;
  const auto run = [=] {
    ++machine.launches;
    run_grid(static_cast<int>(config.gridDim.x), static_cast<int>(cluster),
             static_cast<int>(config.blockDim.x), config.dynamicSmemBytes, thread);
  };
  if (!machine.capturing) {
    run();
  } else if (config.numAttrs > (clustered ? 1 : 0)) {
    return fail(cudaErrorStreamCaptureUnsupported);
  } else {
    machine.captured.launches.emplace_back(run);
  }
  return cudaSuccess;
}

Graph capture(const std::function<void()>& work) {
  machine.capturing = true;
  ++machine.captures;
  work();
  machine.capturing = false;
  return std::exchange(machine.captured, {});
}

void Graph::replay() const {
  for (const auto& [data, bytes] : scratch) std::memset(data, 0xFF, bytes);
  for (const auto& run : launches) run();
}

}  // namespace aegis::emulator

using namespace aegis::emulator;

const aegis::gpu::Driver& aegis::gpu::driver() {
  static const Driver emulated{
      .error_string = [](CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; },
      .init = [](unsigned) { return CUDA_SUCCESS; },
      .device =
          [](CUdevice* device, int index) {
            *device = index;
            return index < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
          },
      .retain_primary_context =
          [](CUcontext* context, CUdevice device) {
            *context = context_of(device);
            return device == kDevice ? CUDA_SUCCESS : CUDA_ERROR_NOT_PERMITTED;
          },
      .current_context =
          [](CUcontext* context) {
            *context = machine.context_stack.empty() ? nullptr : machine.context_stack.back();
            return CUDA_SUCCESS;
          },
      .push_context =
          [](CUcontext context) {
            machine.context_stack.push_back(context);
            return CUDA_SUCCESS;
          },
      .pop_context =
          [](CUcontext*) {
            machine.context_stack.pop_back();
            return CUDA_SUCCESS;
          },
      .encode_tensor_map = encode,
  };
  return emulated;
}

cudaError_t cudaGetLastError() { return std::exchange(machine.last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "a rule for guests was broken";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 12040;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  std::strcpy(properties->name, "Emulated GPU");
  for (int i = 0; i < 16; ++i) properties->uuid.bytes[i] = static_cast<char>(0x11 * i);
  properties->pciDomainID = 0xABC;
  properties->pciBusID = 0x1B;
  properties->major = machine.compute_capability / 10;
  properties->minor = machine.compute_capability % 10;
  properties->multiProcessorCount = 2 * machine.clusters;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, machine.capture_mode);
  return in_context();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = machine.capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return in_context();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  *id = machine.captures;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaMalloc(void** data, size_t bytes) { return allocate(data, bytes); }
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) { return allocate(data, bytes); }
cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t) {
  const cudaError_t status = allocate(data, bytes);
  if (status == cudaSuccess && machine.capturing)
    machine.captured.scratch.emplace_back(*data, bytes);
  return status;
}
cudaError_t cudaFree(void* data) { return deallocate(data); }
cudaError_t cudaFreeHost(void* data) { return deallocate(data); }
cudaError_t cudaFreeAsync(void* data, cudaStream_t) {
  return machine.capturing ? relaxed() : deallocate(data);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memcpy(to, from, bytes);
  return in_context();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  static char side_stream;
  *stream = reinterpret_cast<cudaStream_t>(&side_stream);
  return relaxed();
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return relaxed(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream == nullptr && machine.capturing) throw std::logic_error("a wait under capture");
  return relaxed();
}
cudaError_t cudaDeviceSynchronize() { return cudaStreamSynchronize(nullptr); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  attributes->ptxVersion = machine.compute_capability;
  machine.loaded_kernels.insert(kernel);
  return relaxed();
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return relaxed(); }
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void*, const cudaLaunchConfig_t*) {
  *clusters = machine.clusters;
  return relaxed();
}
