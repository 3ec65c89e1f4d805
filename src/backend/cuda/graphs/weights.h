// The checksum's weights for every draw, since a check in a CUDA graph picks its own.
#pragma once

#include <mutex>

#include "backend/cuda/context.h"
#include "sensors/matmul/checksum.h"

namespace aegis::gpu {

class DeviceWeights {
 public:
  /// `kWeightDraws` of them, in device memory that is never freed, since a graph may outlive us.
  const Weights* get(Context context);

 private:
  std::once_flag once_;
  const Weights* all_ = nullptr;
};

}  // namespace aegis::gpu
