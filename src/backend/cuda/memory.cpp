#include "backend/cuda/memory.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <new>

namespace aegis::gpu {
namespace {

constexpr size_t kSlabBytes = size_t{4} << 20;

}  // namespace

Memory::~Memory() {
  if (forever_) return;
  // cudaFree waits for the device, so no kernel still writes to the pinned memory.
  for (void* data : on_device_) release(context_, [&] { return cudaFree(data); });
  for (void* data : pinned_) release(context_, [&] { return cudaFreeHost(data); });
}

std::byte* Memory::pinned(size_t bytes) {
  void* data = nullptr;
  {
    const RelaxedScope scope(context_);
    check(cudaHostAlloc(&data, std::max<size_t>(bytes, 1), cudaHostAllocMapped),
          "allocating pinned memory");
  }
  std::memset(data, 0, bytes);
  const std::lock_guard lock(mutex_);
  pinned_.push_back(data);
  return static_cast<std::byte*>(data);
}

std::byte* Memory::on_device(size_t bytes, const void* contents) {
  const RelaxedScope scope(context_);
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating device memory");
  {
    const std::lock_guard lock(mutex_);
    on_device_.push_back(data);
  }
  // A copy needs no free SM, unlike a memset, and this stream waits for none of the program's.
  void* source = std::memset(allocate(bytes), 0, bytes);
  if (contents != nullptr) std::memcpy(source, contents, bytes);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  cudaError_t status = cudaMemcpyAsync(data, source, bytes, cudaMemcpyHostToDevice, stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  check(status, "filling device memory");
  deallocate(source, bytes);
  return static_cast<std::byte*>(data);
}

int Memory::shift_of(size_t bytes, size_t alignment) {
  return std::max<int>(kLeastShift, std::bit_width(std::max(bytes, alignment) - 1));
}

void* Memory::take(int shift) {
  if (FreeBlock* block = free_[shift]) {
    free_[shift] = block->next;
    return block;
  }
  const size_t bytes = size_t{1} << shift;
  void* block = std::align(bytes, bytes, slab_, slab_bytes_);
  if (block != nullptr) {
    slab_ = static_cast<std::byte*>(block) + bytes;
    slab_bytes_ -= bytes;
  }
  return block;
}

void* Memory::do_allocate(size_t bytes, size_t alignment) {
  const int shift = shift_of(bytes, alignment);
  if (shift > kMostShift) throw std::bad_alloc();
  std::unique_lock lock(mutex_);
  if (void* block = take(shift)) return block;
  lock.unlock();
  std::byte* slab = pinned(kSlabBytes);
  lock.lock();
  slab_ = slab;
  slab_bytes_ = kSlabBytes;
  return take(shift);
}

void Memory::do_deallocate(void* block, size_t bytes, size_t alignment) {
  const std::lock_guard lock(mutex_);
  FreeBlock*& head = free_[shift_of(bytes, alignment)];
  head = new (block) FreeBlock{head};
}

}  // namespace aegis::gpu
