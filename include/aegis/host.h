// What the library asks of the program that it protects.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "aegis/tensor.h"

namespace aegis {

/// The program's settings that may change a kernel's bits.
struct Mode {
  /// Equal digests promise the same kernel for the same call. A route is admitted per digest, and
  /// a replay waits until the original's digest is in force again: settings are never changed.
  uint64_t digest = 0;
  /// Fraction bits of an fp32 operand that the program allows a matmul to keep: 10 with TF32.
  uint8_t fp32_fraction_bits = 23;
  /// Whether partial sums of a 16-bit matmul may be rounded to 16 bits, as split-K does.
  bool narrow_partial_sums = false;
  /// Whether fp16 products may be added in fp16, which is too coarse to check.
  bool fp16_accumulation = false;
};

/// The defaults suit a program that uses the default stream and has no allocator of its own. Only
/// the program's own threads call these, and never with a lock of the library held.
class AEGIS_API Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  virtual ~Host() = default;

  /// Memory for use on `stream(device)`; throws if there is none. It is released once the work is
  /// enqueued, so reuse must be in stream order, and under capture only by that CUDA graph's work.
  virtual std::shared_ptr<void> allocate(Device device, size_t bytes);

  /// The calling thread's current stream.
  virtual Stream stream(Device /*device*/) { return nullptr; }

  virtual Mode mode(Device /*device*/) { return {}; }
};

}  // namespace aegis
