// Loads every kernel that training may need when a device's back end starts.
//
// The driver loads a kernel at its first use, and may wait for all running kernels to do so. If one
// of those is a receive whose peer needs this thread's next send, the job hangs. A back end starts
// at the program's first matmul, where the vendor's library loads kernels too.
#pragma once

namespace aegis::gpu {

/// A constant of this type at namespace scope registers a function that calls `preload`.
class KernelLoader {
 public:
  /// With a compute capability, such as 90, only devices of just that one run it.
  explicit KernelLoader(void (*load)(), int compute_capability = 0) noexcept;
  KernelLoader(const KernelLoader&) = delete;
  KernelLoader& operator=(const KernelLoader&) = delete;
  ~KernelLoader() = default;

  /// The device's context must be current, in relaxed mode.
  static void load_all(int compute_capability);

 private:
  void (*load_)();
  int compute_capability_;
  const KernelLoader* next_;
};

}  // namespace aegis::gpu
