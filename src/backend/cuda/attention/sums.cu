// A team of lanes takes one row at a time, so that each keeps the sums of its own few channels.
#include "backend/cuda/attention/sums.h"

#include <algorithm>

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

/// What the threads hand over, four sums at a time, and the notes of them all.
struct SumShared {
  alignas(16) std::byte shares[kIdentities * kThreads * kMostChannels / kWarp * sizeof(float)];
  uint32_t notes;
};

/// Adds the teams' sums in a fixed order, for the table's channels from `first_channel` on.
template <int kLanes, int kCount, typename Real>
__device__ __forceinline__ void gather(const Real* sums, int first_channel, const SliceSums& table,
                                       SumShared& shared) {
  constexpr int kWidth = kLanes * kCount;
  static_assert(kIdentities * kThreads * kCount * sizeof(Real) <= sizeof(shared.shares));
  auto* shares = reinterpret_cast<Real(*)[kThreads * kCount]>(shared.shares);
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

/// A team's place in a slice. The teams take the heads of a row and then the next row, which for
/// most models is the order of memory.
template <int kTeams>
struct Walk {
  __device__ __forceinline__ Walk(const Slice& slice, int64_t rows, int shared_heads, int team)
      : heads(shared_heads),
        end(static_cast<int>(slice.end(rows))),
        head(team % heads),
        row(static_cast<int>(slice.first(rows)) + team / heads),
        turns(static_cast<int>(ceil_div((end - slice.first(rows)) * heads, kTeams))),
        head_step(kTeams % heads),
        row_step(kTeams / heads) {}

  [[nodiscard]] __device__ __forceinline__ bool inside() const { return row < end; }
  __device__ __forceinline__ void advance() {
    head += head_step;
    row += row_step + (head >= heads ? 1 : 0);
    head -= head >= heads ? heads : 0;
  }

  int heads, end, head, row, turns, head_step, row_step;
};

/// Where one lane reads a tensor of a group. Past the edges it reads zeros.
template <typename Value, int kElementBytes>
class Reader {
 public:
  __device__ __forceinline__ Reader(const Problem& problem, int part, const Group& group,
                                    int channel)
      : strides_(problem.parts[part].strides),
        data_(static_cast<const std::byte*>(problem.view(part, group).data) +
              channel * kElementBytes),
        present_(channel < problem.columns(part)) {}

  template <typename AnyWalk>
  __device__ __forceinline__ Value operator()(const AnyWalk& at) const {
    const auto bytes = [&](int axis) { return static_cast<int>(strides_[axis]) * kElementBytes; };
    const std::byte* address = data_ + int64_t{at.head} * bytes(1) + int64_t{at.row} * bytes(2);
    return present_ && at.inside() ? *reinterpret_cast<const Value*>(address) : Value{};
  }

 private:
  const int64_t* strides_;
  const std::byte* data_;
  bool present_;
};

/// Calls `use(load(walk))` for every turn, with the loads `kAhead` turns ahead. The last few may
/// lie outside the slice.
template <int kAhead, typename AnyWalk, typename Load, typename Use>
__device__ __forceinline__ void stream_rows(AnyWalk walk, Load load, Use use) {
  decltype(load(walk)) rows[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i, walk.advance()) rows[i] = load(walk);
#pragma unroll 1
  for (int turn = 0; turn < walk.turns; turn += kAhead) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i, walk.advance()) {
      use(rows[i]);
      rows[i] = load(walk);
    }
  }
}

/// Returns false, and writes nothing, if the slice is out of the range of fp32.
template <DType kType, int kLanes, int kCount>
__device__ __forceinline__ bool sum_in_fp32(const SumParams& p, const Slice& slice,
                                            SumShared& shared, uint32_t& notes) {
  using Row = Channels<kType, kCount>;
  using Rows = Walk<kThreads / kLanes>;
  constexpr int kAhead = kBytesAhead / sizeof(Row);
  const Problem& problem = p.problem;
  const int team = threadIdx.x / kLanes;
  const auto reader = [&](int part) {
    return Reader<Row, size_of(kType)>(problem, part, slice.group, threadIdx.x % kLanes * kCount);
  };
  const Weights<float> weights(problem, slice.group, p.rounding);
  float sums[kSums * kCount] = {};

  // A query of zeros adds nothing.
  struct Query {
    Row q, dq, o, grad_o;
    float lse;
  };
  const auto q = reader(kQ), dq = reader(kDQ), o = reader(kO), grad_o = reader(kDO);
  const Reader<float, sizeof(float)> lse(problem, kLse, slice.group, 0);
  stream_rows<kAhead>(
      Rows(slice, slice.group.queries, static_cast<int>(problem.heads / problem.kv_heads), team),
      [&](const Rows& at) { return Query{q(at), dq(at), o(at), grad_o(at), lse(at)}; },
      [&](const Query& query) {
        float dot = 0;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const float product = query.o[i] * query.grad_o[i];
          dot += product;
          squares = fmaf(product, product, squares);
        }
#pragma unroll
        for (int distance = kLanes / 2; distance > 0; distance /= 2) {
          dot += __shfl_xor_sync(kAllLanes, dot, distance);
          squares += __shfl_xor_sync(kAllLanes, squares, distance);
        }
        const QueryRow<float> row(weights, query.lse, dot, squares);
        notes |= row.notes;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          add_query(sums + i, kCount, weights, row, query.q[i], query.dq[i], query.o[i],
                    query.grad_o[i]);
        }
      });

  struct Key {
    Row k, dk, v, dv;
    bool inside;
  };
  const auto k = reader(kK), dk = reader(kDK), v = reader(kV), dv = reader(kDV);
  stream_rows<kAhead>(
      Rows(slice, slice.group.keys, 1, team),
      [&](const Rows& at) { return Key{k(at), dk(at), v(at), dv(at), at.inside()}; },
      [&](const Key& key) {
        if (!key.inside) return;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          add_key(sums + i, kCount, weights, key.k[i], key.dk[i], key.v[i], key.dv[i]);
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
    if (part != kLse) notes |= note_if_bad(part, value);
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
  const auto slices = static_cast<uint32_t>(table.slices);
  const Group group = p.problem.group(table.range.first + blockIdx.x / slices);
  const Slice slice{group, blockIdx.x % slices,
                    table.slices_for(p.problem, group.queries, group.keys)};
  if (slice.index >= slice.count) return;
  if (threadIdx.x == 0) shared.notes = 0;
  __syncthreads();

  uint32_t notes = 0;
  if (!p.vectors || !sum_in_fp32<kType, kLanes, kCount>(p, slice, shared, notes))
    sum_in_fp64(p, slice, shared, notes);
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
  all &= std::max(problem.queries, problem.keys) < kLongestStride;
  for (const Part part : {kQ, kK, kV, kDO, kO, kLse, kDQ, kDK, kDV}) {
    const int64_t* strides = problem.parts[part].strides;
    all &= std::max(std::abs(strides[1]), std::abs(strides[2])) < kLongestStride;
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
  launch_grid(
      kernel, table.range.count * table.slices, stream,
      {problem, ticket.rounding, table, has_vectors(problem, size < 2 ? 4 : 8), ticket.draw});
}

}  // namespace aegis::gpu
