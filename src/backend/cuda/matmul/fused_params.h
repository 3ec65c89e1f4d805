// What the fused kernel's launcher and its instantiations share.
#pragma once

#include <cuda.h>

#include "backend/cuda/matmul/fused_layout.h"
#include "backend/cuda/matmul/workspace.h"

namespace aegis::gpu::fused {

inline constexpr int kCtaThreads = 128 + kMultipliers;
inline constexpr int kSharedBytes = 227 * 1024;

enum class Addend : uint8_t { kNone, kRow, kMatrix };

/// A view for the copy engine. A batch that repeats one matrix is mapped as that one matrix.
struct MappedView {
  CUtensorMap map;
  int batch_step;  ///< 0 or 1.
};

struct Params {
  MappedView a;
  MappedView b;
  MappedView out;
  MappedView addend;  ///< For `Addend::kMatrix`.
  Matrices out_view;
  Matrices addend_view;
  Addend addend_kind;
  float alpha;
  float beta;
  Schedule schedule;
  Workspace workspace;
  Weights row_weights;
  Weights col_weights;

  /// Only the drill instantiations read the rest.
  Fault fault;
  const Fault* armed;
  Position inspected;
  Inspection* inspection;
};

using Kernel = void (*)(Params);

struct Variant {
  DType dtype;
  bool a_mn_major;
  bool b_mn_major;
};

Kernel plain_kernel(Variant variant);
/// Has the plain kernel's arithmetic, and can also apply a fault and copy out accumulators.
Kernel drill_kernel(Variant variant);

}  // namespace aegis::gpu::fused
