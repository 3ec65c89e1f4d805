#include "backend/backend.h"

#include <algorithm>
#include <stdexcept>

#include "aegis/guard.h"
#include "backend/cuda/context.h"
#include "backend/cuda/elementwise.h"
#include "backend/cuda/identity.h"
#include "backend/cuda/loader.h"
#include "backend/cuda/memory.h"

namespace aegis {
namespace gpu {
namespace {

constexpr int kLeastComputeCapability = 80;

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, size_t arena_bytes)
      : device_{DeviceKind::kCuda, static_cast<int16_t>(index)},
        context_(index),
        memory_(context_) {
    const RelaxedScope scope(context_);
    identity_ = identify(index);
    if (identity_.compute_capability < kLeastComputeCapability) {
      throw std::runtime_error("cuda:" + std::to_string(index) + " (" + identity_.model +
                               ") is too old: checks need compute capability 8.0 or later");
    }
    KernelLoader::load_all(identity_.compute_capability);
    outbox_.words = reinterpret_cast<OutboxWords*>(memory_.on_device(sizeof(OutboxWords)));
    outbox_.memory = reinterpret_cast<MailboxMemory*>(memory_.pinned(sizeof(MailboxMemory)));
    outbox_.arena = memory_.pinned(arena_bytes);
    outbox_.arena_pages = arena_bytes / kArenaPage;
  }

  [[nodiscard]] Device device() const override { return device_; }
  [[nodiscard]] const DeviceIdentity& identity() const override { return identity_; }
  [[nodiscard]] Outbox outbox() const override { return outbox_; }
  std::pmr::memory_resource& shared_memory() override { return memory_; }

  bool capturing(Stream stream) override {
    const ContextScope scope(context_);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const cudaError_t status = cudaStreamIsCapturing(native(stream), &capture);
    // The legacy stream must not be touched while a stream that it would wait for is recorded.
    if (status == cudaErrorStreamCaptureImplicit) {
      cudaGetLastError();
      return true;
    }
    check(status, "asking whether a stream is captured");
    if (capture == cudaStreamCaptureStatusNone) return false;
    memory_.keep_forever();
    return true;
  }

  void fill(void* data, uint8_t byte, size_t bytes, Stream stream) override {
    const ContextScope scope(context_);
    launch_fill(data, byte, bytes, stream);
  }

  void copy(const Matrices& to, const Matrices& from, Stream stream) override {
    const ContextScope scope(context_);
    launch_copy(to, from, stream);
  }

  void compare(const Matrices& a, const Matrices& b, uint32_t* differ, Stream stream) override {
    const ContextScope scope(context_);
    launch_compare(a, b, differ, stream);
  }

  void spoil(const Matrices& target, const Fault& fault, Stream stream) override {
    const ContextScope scope(context_);
    launch_spoil(target, {}, fault, stream);
  }

  void signal(uint32_t* done, Stream stream) override {
    const ContextScope scope(context_);
    launch_signal(done, stream);
  }

  void stamp(uint64_t* nanoseconds, Stream stream) override {
    const ContextScope scope(context_);
    launch_stamp(nanoseconds, stream);
  }

  void download(void* to, const void* from, size_t bytes, Stream stream) override {
    const RelaxedScope scope(context_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "a download");
    check(cudaStreamSynchronize(native(stream)), "a download");
  }

  void synchronize() override {
    const RelaxedScope scope(context_);
    check(cudaDeviceSynchronize(), "waiting for the device");
  }

 private:
  Device device_;
  Context context_;
  Memory memory_;
  DeviceIdentity identity_;
  Outbox outbox_;
};

}  // namespace
}  // namespace gpu

bool built_with_cuda() { return true; }

std::unique_ptr<Backend> make_cuda_backend(int index, size_t arena_bytes) {
  return std::make_unique<gpu::CudaBackend>(index, arena_bytes);
}

std::shared_ptr<void> allocate_cuda(int index, size_t bytes, Stream stream) {
  const gpu::Context context(index);
  const gpu::RelaxedScope scope(context);
  void* data = nullptr;
  gpu::check(cudaMallocAsync(&data, std::max<size_t>(bytes, 1), gpu::native(stream)),
             "allocating device memory");
  return {data, [context, stream](void* block) {
            gpu::release(context, [&] { return cudaFreeAsync(block, gpu::native(stream)); });
          }};
}

}  // namespace aegis
