// The accumulators and scores of a bf16 matmul without a guard, for studies of its round-off.
#pragma once

#include <vector>

#include "aegis/tensor.h"

namespace aegis {

enum class MatrixUnit : uint8_t {
  kCpu,     ///< A processor's BLAS, which rounds to nearest.
  kHopper,  ///< That GPU's tensor core, with one accumulator over all of K.
};

/// accumulator = a * b, on a bit-exact model of the tensor core. All lie in host memory. Throws
/// `std::invalid_argument`.
AEGIS_API void accumulate_as_hopper(const TensorView& a, const TensorView& b,
                                    const TensorView& accumulator);

/// For each block of the accumulator, its residual over its tolerance. `draw` picks the weights.
AEGIS_API std::vector<double> block_scores(MatrixUnit unit, const TensorView& a,
                                           const TensorView& b, const TensorView& accumulator,
                                           uint32_t draw);

/// The factor by which a site's tolerance grows once a flag with this score proves to be round-off.
AEGIS_API float widening_after(double score);

}  // namespace aegis
