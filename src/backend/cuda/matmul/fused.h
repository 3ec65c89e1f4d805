// The host's side of the fused route, for Hopper. The device's context must be current.
#pragma once

#include "backend/cuda/matmul/workspace.h"

namespace aegis::gpu {

/// Takes operands that are all bf16 or all fp16.
class FusedMatmul {
 public:
  /// Asks how many clusters the device runs at once.
  FusedMatmul();

  /// Whether the copy engine can address the operands.
  static bool can_run(const Operands& operands);
  /// Whether the shape keeps enough of the tensor cores busy to be near the vendor's speed.
  [[nodiscard]] bool pays(const Operands& operands) const;

  /// Computes the output and, if there is a workspace, fills it for the judge. The job is a whole
  /// call and not a panel, so its origin is zero. Sets the workspace's stamp if the judge may start
  /// early.
  void launch(const Job& job, Workspace& workspace, Stream stream) const;

 private:
  int clusters_ = 0;
};

}  // namespace aegis::gpu
