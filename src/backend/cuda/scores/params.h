// What the attention kernels' launcher and their instantiations share.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include <type_traits>

#include "backend/cuda/scores/schedule.h"

namespace aegis::gpu::flash {

inline constexpr int kSharedBytes = 226 * 1024;
inline constexpr double kLog2E = 1.4426950408889634;

/// Tensor cores cut toward zero, which takes about 2^-26 of an accumulator in each step.
inline constexpr scores::Arithmetic kArithmetic{.unit = 0x1p-20, .drift = 0x1p-25};

/// Where a sequence starts in a tensor map, whose axes are channel, row, head and `outer`.
///
/// For a dense call `outer` is the batch. For a packed one it is the row at which the sequence
/// ends, and the row axis stops there. So the copy engine clips every box to the sequence: it
/// neither writes a neighbour's rows, nor reads a NaN from them that a zero in P would not stop.
struct Origin {
  int row = 0;
  int outer = 0;

  AEGIS_HD static Origin of(const Problem& problem, const Group& group, bool by_key) {
    if (!problem.packed()) return {0, static_cast<int>(group.sequence)};
    const int64_t length = by_key ? group.keys : group.queries;
    return {static_cast<int>((by_key ? problem.keys : problem.queries) - length),
            static_cast<int>((by_key ? group.first_key : group.first_query) + length)};
  }
};

/// The backward pass's memory, with `kTile` queries for each slot of the ledger.
struct Workspace {
  float* grad_q = nullptr;      ///< Before the scale; see `grad_q_index`.
  float* statistics = nullptr;  ///< See `statistic_index`.
  float* squares = nullptr;     ///< The sum over channels of the square of dO O.

  /// These two only if several CTAs share a tile of keys.
  float4* shares = nullptr;  ///< By CTA: its dK and dV.
  int* arrivals = nullptr;   ///< By tile: the CTAs that have stored their share. Starts at zero.
};

struct ForwardParams {
  CUtensorMap q, k, v, out;
  scores::Forward call;
  Schedule schedule;
  Schedule key_schedule;  ///< For the fingerprint of K.
  float scale_log2;
  int* turns_taken;  ///< Beyond each CTA's first. Starts at zero.
};

struct BackwardParams {
  CUtensorMap q, k, v, grad_out, grad_k, grad_v;
  scores::Backward call;
  Schedule schedule;
  Workspace workspace;
  float scale_log2;
  float scale;
  int slots_per_head;
  int ways;  ///< See `ways_for`.
};

using ForwardKernel = void (*)(ForwardParams);
using BackwardKernel = void (*)(BackwardParams);

struct Variant {
  DType dtype;
  int64_t width;

  static Variant of(const Problem& problem) { return {problem.dtype(), problem.width}; }

  /// Returns `pick(type, width)`, with both as integral constants.
  template <typename Pick>
  [[nodiscard]] auto select(Pick pick) const {
    const auto with = [&](auto type) {
      return width == 64 ? pick(type, std::integral_constant<int, 64>{})
                         : pick(type, std::integral_constant<int, 128>{});
    };
    return dtype == DType::kBFloat16 ? with(std::integral_constant<DType, DType::kBFloat16>{})
                                     : with(std::integral_constant<DType, DType::kFloat16>{});
  }
};

inline constexpr Variant kVariants[] = {
    {DType::kBFloat16, 64}, {DType::kBFloat16, 128}, {DType::kFloat16, 64}, {DType::kFloat16, 128}};

ForwardKernel forward_kernel(Variant variant);
BackwardKernel backward_kernel(Variant variant);
/// These have the same arithmetic, and also apply the call's strike.
ForwardKernel forward_drill_kernel(Variant variant);
BackwardKernel backward_drill_kernel(Variant variant);

}  // namespace aegis::gpu::flash
