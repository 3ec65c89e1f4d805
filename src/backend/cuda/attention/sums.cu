// A team of lanes takes one row at a time, so that each keeps the sums of its own few channels.
#include "backend/cuda/attention/sums.h"

#include <algorithm>
#include <new>

#include "backend/cuda/fetch.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/reduce.cuh"
#include "backend/cuda/runs.cuh"

namespace aegis::gpu {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

constexpr int kWarps = kThreads / kWarp;
/// Bytes of each tensor that a lane has in flight, which is what keeps the memory busy.
constexpr int kBytesAhead = 32;
/// The fast path's strides and row numbers have 32 bits.
constexpr int64_t kLongestStride = int64_t{1} << 29;

struct SumParams {
  Problem problem;
  Rounding rounding;
  SliceSums table;
  /// Whether every lane's channels can be read as one aligned vector.
  bool vectors;
  /// If so, the bytes from head to head and from row to row.
  uint32_t head_bytes[kParts];
  uint32_t row_bytes[kParts];
  const Draw* draw;
};

/// A CTA's share of one group.
struct Slice {
  Group group;
  int64_t index;
  int64_t count;

  [[nodiscard]] __device__ __forceinline__ int64_t first(int64_t rows) const {
    return rows * index / count;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t end(int64_t rows) const {
    return rows * (index + 1) / count;
  }

  /// Visits this warp's rows of every head.
  template <typename Visit>
  __device__ __forceinline__ void for_each_row(const Matrices& shape, Visit visit) const {
    for (int64_t head = 0; head < shape.batch; ++head) {
#pragma unroll 1
      for (int64_t row = first(shape.rows) + threadIdx.x / kWarp; row < end(shape.rows);
           row += kWarps)
        visit(head, row);
    }
  }
};

/// What all threads need, and would otherwise keep in registers.
struct Common {
  Slice slice;
  Weights<float> weights;
};

struct SumShared {
  /// First the rows in flight, and then the threads' sums, four at a time.
  alignas(16) std::byte room[kThreads * (4 * kBytesAhead + 16)];
  alignas(Common) std::byte common[sizeof(Common)];
  const void* starts[kParts];  ///< Of the group's tensors.
  uint32_t notes;
};

/// Adds the teams' sums in a fixed order, for the table's channels from `first_channel` on.
template <int kLanes, int kCount, typename Real>
__device__ __forceinline__ void gather(const Real* sums, int first_channel, const SliceSums& table,
                                       SumShared& shared) {
  constexpr int kWidth = kLanes * kCount;
  static_assert(kIdentities * kThreads * kCount * sizeof(Real) <= sizeof(shared.room));
  auto* shares = reinterpret_cast<Real(*)[kThreads * kCount]>(shared.room);
#pragma unroll
  for (int first = 0; first < kSums; first += kIdentities) {
#pragma unroll
    for (int i = 0; i < kIdentities * kCount; ++i)
      shares[i / kCount][threadIdx.x * kCount + i % kCount] = sums[first * kCount + i];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kIdentities * kWidth; i += kThreads) {
      double total = 0;
#pragma unroll
      for (int team = 0; team < kThreads / kLanes; ++team)
        total += shares[i / kWidth][team * kWidth + i % kWidth];
      const int channel = first_channel + i % kWidth;
      if (channel < table.channels)
        table.sums_of(blockIdx.x)[(first + i / kWidth) * table.channels + channel] = total;
    }
    __syncthreads();
  }
}

/// One lane's channels of one row.
template <DType kType, int kCount>
struct alignas(size_of(kType) * kCount) Channels {
  uint32_t words[size_of(kType) * kCount / 4];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kType == DType::kFloat32) {
      return bits_as<float>(words[i]);
    } else {
      return unpack<kType>(words[i / 2], i % 2);
    }
  }
};

/// Streams a slice of four tensors, and for queries of the log-sum-exp, through a ring in which
/// each thread has places of its own. Calls `use(rows, lse, inside)` equally often in all threads,
/// with zeros past the edges.
template <DType kType, int kLanes, int kCount, Part... kTensors, typename Use>
__device__ __forceinline__ void stream_rows(const SumParams& p, const Slice& slice,
                                            SumShared& shared, Use use) {
  using Row = Channels<kType, kCount>;
  constexpr Part kFour[] = {kTensors...};
  constexpr bool kOfQueries = kFour[0] == kQ;
  constexpr uint32_t kTeams = kThreads / kLanes;
  constexpr uint32_t kAhead = kBytesAhead / sizeof(Row);
  struct Ring {
    Row rows[kAhead][4][kThreads];
    float lse[kAhead][kThreads];
  };
  static_assert(sizeof(Ring) <= sizeof(shared.room));
  Ring& ring = *reinterpret_cast<Ring*>(shared.room);

  // Teams take the heads of a row and then the next row, which for most models is memory's order.
  const int64_t length = kOfQueries ? slice.group.queries : slice.group.keys;
  const auto heads = static_cast<uint32_t>(kOfQueries ? p.problem.heads / p.problem.kv_heads : 1);
  const auto first = static_cast<uint32_t>(slice.first(length));
  const auto end = static_cast<uint32_t>(slice.end(length));
  uint32_t head = threadIdx.x / kLanes % heads;
  uint32_t row = first + threadIdx.x / kLanes / heads;
  const uint32_t channel = threadIdx.x % kLanes * kCount;
  const bool in_keys = channel < static_cast<uint32_t>(p.problem.width);
  const bool in_values = channel < static_cast<uint32_t>(p.problem.value_width);
  const auto fetch_next = [&](uint32_t place) {
    const auto address = [&](Part part) {
      return static_cast<const std::byte*>(shared.starts[part]) +
             uint64_t{head} * p.head_bytes[part] + uint64_t{row} * p.row_bytes[part];
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fetch(ring.rows[place][i][threadIdx.x], address(kFour[i]) + channel * size_of(kType),
            row < end && (i < 2 ? in_keys : in_values));
    }
    if constexpr (kOfQueries) fetch(ring.lse[place][threadIdx.x], address(kLse), row < end);
    group_fetches();
    head += kTeams % heads;
    row += kTeams / heads + (head >= heads ? 1 : 0);
    head -= head >= heads ? heads : 0;
  };

#pragma unroll 1
  for (uint32_t place = 0; place < kAhead; ++place) fetch_next(place);
  const auto count = static_cast<uint32_t>(end - first) * heads;
#pragma unroll 1
  for (uint32_t done = 0; done < count; done += kTeams) {
    const uint32_t place = done / kTeams % kAhead;
    await_fetches<kAhead - 1>();
    Row rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = ring.rows[place][i][threadIdx.x];
    use(rows, kOfQueries ? ring.lse[place][threadIdx.x] : 0, done + threadIdx.x / kLanes < count);
    fetch_next(place);
  }
  await_fetches<0>();
}

/// Returns false, and writes nothing, if the slice is out of the range of fp32.
template <DType kType, int kLanes, int kCount>
__device__ __forceinline__ bool sum_in_fp32(const SumParams& p, const Common& common,
                                            SumShared& shared, uint32_t& notes) {
  using Rows = Channels<kType, kCount>[4];
  const Weights<float> weights = common.weights;
  float sums[kSums * kCount] = {};

  // A query of zeros adds nothing.
  stream_rows<kType, kLanes, kCount, kQ, kDQ, kO, kDO>(
      p, common.slice, shared, [&](const Rows& rows, float lse, bool /*inside*/) {
        const auto& [q, dq, o, grad_o] = rows;
        float dot = 0;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const float product = o[i] * grad_o[i];
          dot += product;
          squares = fmaf(product, product, squares);
        }
#pragma unroll
        for (int distance = kLanes / 2; distance > 0; distance /= 2) {
          dot += __shfl_xor_sync(kAllLanes, dot, distance);
          squares += __shfl_xor_sync(kAllLanes, squares, distance);
        }
        const QueryRow<float> row(weights, lse, dot, squares);
        notes |= row.notes;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          add_query(sums + i, kCount, weights, row, q[i], dq[i], o[i], grad_o[i]);
      });
  stream_rows<kType, kLanes, kCount, kK, kDK, kV, kDV>(
      p, common.slice, shared, [&](const Rows& rows, float /*lse*/, bool inside) {
        if (!inside) return;
        const auto& [k, dk, v, dv] = rows;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          add_key(sums + i, kCount, weights, k[i], dk[i], v[i], dv[i]);
      });

  bool out = false;
#pragma unroll
  for (int i = 0; i < kCount; ++i) out |= out_of_range(sums + i, kCount);
  if (__syncthreads_or(out) != 0) return false;
  gather<kLanes, kCount>(sums, 0, p.table, shared);
  return true;
}

/// Slow, and for any type, strides and range.
__device__ __forceinline__ void sum_in_fp64(const SumParams& p, const Slice& slice,
                                            SumShared& shared, uint32_t& notes) {
  const int lane = threadIdx.x % kWarp;
  const Weights<double> weights(p.problem, slice.group, p.rounding);
  const auto load = [&](int part, int64_t head, int64_t row, int64_t channel) {
    const Matrices view = p.problem.view(part, slice.group);
    const double value = channel < view.cols ? view.value({head, row, channel}) : 0;
    if (part != kLse) notes |= note_if_bad(part, value) | note_if_huge(part, value);
    return value;
  };
  for (int first = 0; first < p.table.channels; first += kWarp) {
    const int c = first + lane;
    double sums[kSums] = {};
    slice.for_each_row(p.problem.view(kQ, slice.group), [&](int64_t head, int64_t row) {
      double dot = 0;
      double squares = 0;
      for (int other = lane; other < p.problem.value_width; other += kWarp) {
        const double product = load(kO, head, row, other) * load(kDO, head, row, other);
        dot += product;
        squares += product * product;
      }
      const QueryRow<double> query(weights, load(kLse, head, row, 0), warp_sum(dot),
                                   warp_sum(squares));
      notes |= query.notes;
      add_query(sums, 1, weights, query, load(kQ, head, row, c), load(kDQ, head, row, c),
                load(kO, head, row, c), load(kDO, head, row, c));
    });
    slice.for_each_row(p.problem.view(kK, slice.group), [&](int64_t head, int64_t row) {
      add_key(sums, 1, weights, load(kK, head, row, c), load(kDK, head, row, c),
              load(kV, head, row, c), load(kDV, head, row, c));
    });
    gather<kWarp, 1>(sums, first, p.table, shared);
  }
}

template <DType kType, int kLanes, int kCount>
__global__ void __launch_bounds__(kThreads, kCount > 4 ? 1 : 2)
    sums_kernel(const __grid_constant__ SumParams p) {
  __shared__ SumShared shared;
  if (!is_drawn(p.draw)) return;
  const SliceSums& table = p.table;
  if (threadIdx.x < kParts) {
    const auto slices = static_cast<uint32_t>(table.slices);
    const Group group = p.problem.group(table.range.first + blockIdx.x / slices);
    shared.starts[threadIdx.x] = p.problem.view(static_cast<int>(threadIdx.x), group).data;
    if (threadIdx.x == 0) {
      new (shared.common) Common{
          {group, blockIdx.x % slices, table.slices_for(p.problem, group.queries, group.keys)},
          {p.problem, group, p.rounding}};
      shared.notes = 0;
    }
  }
  __syncthreads();
  const Common& common = *reinterpret_cast<const Common*>(shared.common);
  if (common.slice.index >= common.slice.count) return;

  uint32_t notes = 0;
  if (!p.vectors || !sum_in_fp32<kType, kLanes, kCount>(p, common, shared, notes))
    sum_in_fp64(p, common.slice, shared, notes);
  if (notes != 0) atomicOr(&shared.notes, notes);
  __syncthreads();
  if (threadIdx.x == 0) table.notes[blockIdx.x] = shared.notes;
}

using SumsKernel = void (*)(SumParams);

/// By type, and for up to 64, 128 or 256 channels. Eight of fp32 to a lane do not fit the
/// registers, so heads that wide take the slow path of another kernel.
template <DType kType>
constexpr SumsKernel kKernelsOf[] = {sums_kernel<kType, kWarp / 2, 4>, sums_kernel<kType, kWarp, 4>,
                                     sums_kernel < kType, kWarp,
                                     kType == DType::kFloat32 ? 4 : 8 > };
constexpr const SumsKernel* kKernels[] = {kKernelsOf<DType::kBFloat16>, kKernelsOf<DType::kFloat16>,
                                          kKernelsOf<DType::kFloat32>};

bool has_vectors(const Problem& problem, int count) {
  bool all = problem.dtype() != DType::kFloat64 && problem.parts[kLse].dtype == DType::kFloat32;
  all &= count * size_of(problem.dtype()) <= 16;
  all &= std::max(problem.heads * problem.queries, problem.keys) < kLongestStride;
  for (const Part part : {kQ, kK, kV, kDO, kO, kLse, kDQ, kDK, kDV}) {
    const int64_t* strides = problem.parts[part].strides;
    all &=
        std::min(strides[1], strides[2]) >= 0 && std::max(strides[1], strides[2]) < kLongestStride;
  }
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
  const bool vectors = has_vectors(problem, size < 2 ? 4 : 8);
  SumParams p{problem, ticket.rounding, table, vectors, {}, {}, ticket.draw};
  for (int part = 0; part < kParts; ++part) {
    const auto& [data, dtype, strides] = problem.parts[part];
    p.head_bytes[part] = static_cast<uint32_t>(strides[1] * size_of(dtype));
    p.row_bytes[part] = static_cast<uint32_t>(strides[2] * size_of(dtype));
  }
  launch_grid(kernel, table.range.count * table.slices, stream, p);
}

}  // namespace aegis::gpu
