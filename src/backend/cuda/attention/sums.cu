// A warp takes one row at a time, so that each lane keeps the sums of its own few channels.
#include "backend/cuda/attention/sums.h"

#include <cuda_fp16.h>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/reduce.cuh"

namespace aegis::gpu {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

constexpr int kWarps = kThreads / kWarp;

struct SumParams {
  Problem problem;
  Rounding rounding;
  SliceSums table;
  /// Whether every lane's channels can be read as one aligned vector.
  bool vectors;
  const Draw* draw;
};

/// A CTA's share of one group.
struct Slice {
  Group group;
  int64_t index;
  int64_t count;
  int warp;
  int lane;

  /// Visits this warp's rows of every head.
  template <typename Visit>
  __device__ __forceinline__ void for_each_row(const Matrices& shape, Visit visit) const {
    const int64_t end = shape.rows * (index + 1) / count;
    for (int64_t head = 0; head < shape.batch; ++head) {
#pragma unroll 2
      for (int64_t row = shape.rows * index / count + warp; row < end; row += kWarps)
        visit(head, row);
    }
  }
};

/// One lane's channels of one row, or zeros past its end.
template <DType kType, int kCount>
struct Channels {
  using Stored = std::conditional_t<kType == DType::kFloat32, float, uint16_t>;
  struct alignas(sizeof(Stored) * kCount) Vector {
    Stored of[kCount];
  };

  __device__ __forceinline__ Channels(const Matrices& view, int64_t head, int64_t row, int lane) {
    Vector vector{};
    if (lane * kCount < view.cols) {
      vector = *reinterpret_cast<const Vector*>(static_cast<const Stored*>(view.data) +
                                                head * view.batch_stride + row * view.row_stride +
                                                lane * kCount);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kType == DType::kBFloat16) {
        of[i] = bf16_to_float(vector.of[i]);
      } else if constexpr (kType == DType::kFloat16) {
        of[i] = __half2float(__half(__half_raw{vector.of[i]}));
      } else {
        of[i] = vector.of[i];
      }
    }
  }

  float of[kCount];
};

/// Adds the warps' sums to the CTA's, in a fixed order.
template <int kCount, typename Real>
__device__ __forceinline__ void gather(const Real* sums, int first_channel, int warp,
                                       double* total) {
  for (int turn = 0; turn < kWarps; ++turn) {
    if (turn == warp) {
#pragma unroll
      for (int i = 0; i < kSums * kCount; ++i)
        total[i / kCount * kMostChannels + first_channel + i % kCount] += sums[i];
    }
    __syncthreads();
  }
}

/// Returns false, and adds nothing, if the slice is out of the range of fp32.
template <DType kType, int kCount>
__device__ __forceinline__ bool sum_in_fp32(const SumParams& p, const Slice& slice, double* total,
                                            uint32_t& notes) {
  using Row = Channels<kType, kCount>;
  const auto view = [&](int part) { return p.problem.view(part, slice.group); };
  const Weights<float> weights(p.problem, slice.group, p.rounding);
  const int lane = slice.lane;
  float sums[kSums * kCount] = {};

  const Matrices queries[] = {view(kQ), view(kDQ), view(kO), view(kDO), view(kLse)};
  slice.for_each_row(queries[0], [&](int64_t head, int64_t row) {
    const Row q(queries[0], head, row, lane), dq(queries[1], head, row, lane);
    const Row o(queries[2], head, row, lane), grad_o(queries[3], head, row, lane);
    const float lse = *static_cast<const float*>(queries[4].address({head, row, 0}));
    float dot = 0;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float product = o.of[i] * grad_o.of[i];
      dot += product;
      squares += product * product;
    }
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      dot += __shfl_xor_sync(kAllLanes, dot, distance);
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    const QueryRow<float> shared(weights, lse, dot, squares);
    notes |= shared.notes;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      add_query(sums + i, kCount, weights, shared, q.of[i], dq.of[i], o.of[i], grad_o.of[i]);
  });

  const Matrices keys[] = {view(kK), view(kDK), view(kV), view(kDV)};
  slice.for_each_row(keys[0], [&](int64_t head, int64_t row) {
    const Row k(keys[0], head, row, lane), dk(keys[1], head, row, lane);
    const Row v(keys[2], head, row, lane), dv(keys[3], head, row, lane);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      add_key(sums + i, kCount, weights, k.of[i], dk.of[i], v.of[i], dv.of[i]);
  });

  bool out = false;
#pragma unroll
  for (int i = 0; i < kCount; ++i) out |= out_of_range(sums + i, kCount);
  if (__syncthreads_or(out) != 0) return false;
  gather<kCount>(sums, lane * kCount, slice.warp, total);
  return true;
}

/// Slow, and for any type, strides and range.
__device__ __forceinline__ void sum_in_fp64(const SumParams& p, const Slice& slice, double* total,
                                            uint32_t& notes) {
  const Weights<double> weights(p.problem, slice.group, p.rounding);
  const auto load = [&](int part, int64_t head, int64_t row, int64_t channel) {
    const Matrices view = p.problem.view(part, slice.group);
    const double value = channel < view.cols ? view.value({head, row, channel}) : 0;
    if (part != kLse) notes |= note_if_bad(part, value);
    return value;
  };
  for (int first = 0; first < p.table.channels; first += kWarp) {
    const int c = first + slice.lane;
    double sums[kSums] = {};
    slice.for_each_row(p.problem.view(kQ, slice.group), [&](int64_t head, int64_t row) {
      double dot = 0;
      double squares = 0;
      for (int other = slice.lane; other < p.problem.value_width; other += kWarp) {
        const double product = load(kO, head, row, other) * load(kDO, head, row, other);
        dot += product;
        squares += product * product;
      }
      const QueryRow<double> shared(weights, load(kLse, head, row, 0), warp_sum(dot),
                                    warp_sum(squares));
      notes |= shared.notes;
      add_query(sums, 1, weights, shared, load(kQ, head, row, c), load(kDQ, head, row, c),
                load(kO, head, row, c), load(kDO, head, row, c));
    });
    slice.for_each_row(p.problem.view(kK, slice.group), [&](int64_t head, int64_t row) {
      add_key(sums, 1, weights, load(kK, head, row, c), load(kDK, head, row, c),
              load(kV, head, row, c), load(kDV, head, row, c));
    });
    gather<1>(sums, c, slice.warp, total);
  }
}

template <DType kType, int kCount>
__global__ void __launch_bounds__(kThreads, 1) sums_kernel(const __grid_constant__ SumParams p) {
  __shared__ double total[kSums * kMostChannels];
  if (!is_drawn(p.draw)) return;
  const SliceSums& table = p.table;
  const int64_t slot = blockIdx.x;
  const auto thread = static_cast<int>(threadIdx.x);
  const Group group = p.problem.group(table.range.first + slot / table.slices);
  const Slice slice{group, slot % table.slices,
                    table.slices_for(p.problem, group.queries, group.keys), thread / kWarp,
                    thread % kWarp};
  if (slice.index >= slice.count) return;
  for (int i = thread; i < kSums * kMostChannels; i += kThreads) total[i] = 0;
  __syncthreads();

  uint32_t notes = 0;
  if (!p.vectors || !sum_in_fp32<kType, kCount>(p, slice, total, notes))
    sum_in_fp64(p, slice, total, notes);

  for (int i = thread; i < kSums * table.channels; i += kThreads)
    table.sums_of(slot)[i] = total[i / table.channels * kMostChannels + i % table.channels];
  uint32_t all = 0;
  for (uint32_t note = 1; note <= kBadBackward; note *= 2)
    all |= __syncthreads_or((notes & note) != 0) != 0 ? note : 0;
  if (thread == 0) table.notes[slot] = all;
}

using SumsKernel = void (*)(SumParams);

/// By type, and by 2, 4 or 8 channels to a lane. Eight of fp32 do not fit the registers, so heads
/// that wide take the slow path of another kernel.
template <DType kType>
constexpr SumsKernel kKernelsOf[] = {sums_kernel<kType, 2>, sums_kernel<kType, 4>,
                                     sums_kernel < kType, kType == DType::kFloat32 ? 4 : 8 > };
constexpr const SumsKernel* kKernels[] = {kKernelsOf<DType::kBFloat16>, kKernelsOf<DType::kFloat16>,
                                          kKernelsOf<DType::kFloat32>};

bool has_vectors(const Problem& problem, int count) {
  bool all = problem.dtype() != DType::kFloat64 && problem.parts[kLse].dtype == DType::kFloat32;
  all &= count * size_of(problem.dtype()) <= 16;
  for (const Part part : {kQ, kK, kV, kDO, kO, kDQ, kDK, kDV}) {
    const auto& [data, dtype, strides] = problem.parts[part];
    all &= strides[3] == 1 && reinterpret_cast<uintptr_t>(data) % (count * size_of(dtype)) == 0 &&
           (problem.columns(part) | strides[0] | strides[1] | strides[2]) % count == 0;
  }
  return all;
}

const KernelLoader kLoader([] {
  for (const SumsKernel* kernels : kKernels) {
    for (int size = 0; size < 3; ++size) preload(kernels[size]);
  }
});

}  // namespace

void launch_attention_sums(const Ticket& ticket, const SliceSums& table, Stream stream) {
  const Problem& problem = ticket.problem;
  const int size = table.channels <= 2 * kWarp ? 0 : table.channels <= 4 * kWarp ? 1 : 2;
  const SumsKernel kernel = kKernels[least(static_cast<int>(problem.dtype()), 2)][size];
  launch_grid(kernel, table.range.count * table.slices, stream,
              {problem, ticket.rounding, table, has_vectors(problem, 2 << size), ticket.draw});
}

}  // namespace aegis::gpu
