// The accumulators and scores of a bf16 matmul without a guard, for studies of its round-off.
#pragma once

#include <vector>

#include "aegis/tensor.h"

namespace aegis {

enum class MatrixUnit : uint8_t {
  kCpu,     ///< The wide route of this processor.
  kHopper,  ///< The fused route, on a bit-exact model of the tensor core.
};

/// accumulator = a * b, in fp32. All lie in host memory. Throws `std::invalid_argument`.
AEGIS_API void accumulate_on(MatrixUnit unit, const TensorView& a, const TensorView& b,
                             const TensorView& accumulator);

/// For each block of the accumulator, its residual over its tolerance. `draw` picks the weights.
AEGIS_API std::vector<double> block_scores(MatrixUnit unit, const TensorView& a,
                                           const TensorView& b, const TensorView& accumulator,
                                           uint32_t draw);

}  // namespace aegis
