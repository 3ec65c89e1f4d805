// Each kernel has a CTA for each tile, and is bound by memory.
#include "backend/cuda/runs.cuh"
#include "backend/cuda/scores/rows.h"
#include "backend/cuda/scores/totals.cuh"

namespace aegis::gpu::flash {
namespace {

/// A CTA's tile, and what one thread works out about it for all.
struct Task : Tile {
  bool drawn;
  attention::Weights<float> weights;
};

/// Called by the whole CTA, before it touches global memory.
__device__ __forceinline__ const Task& find_task(const QueryParams& p) {
  alignas(Task) __shared__ std::byte memory[sizeof(Task)];
  Task& task = *reinterpret_cast<Task*>(memory);
  await_previous_kernel();
  if (threadIdx.x == 0) {
    const Tile tile = p.schedule.tile(p.call.problem, static_cast<int>(blockIdx.x));
    static_cast<Tile&>(task) = tile;
    task.drawn = p.call.draw.picks(tile.group_index);
    if (task.drawn) task.weights = scores::weights_of(p.call.problem, tile.group);
  }
  __syncthreads();
  return task;
}

/// A thread takes the same run of channels in each of its rows.
template <int kWidth>
struct Share {
  static constexpr int kLanes = kWidth / kRun;
  static constexpr int kStep = kThreads / kLanes;
  static constexpr int kRows = kTile / kStep;

  int first_row = static_cast<int>(threadIdx.x / kLanes);
  int channel = static_cast<int>(threadIdx.x % kLanes * kRun);

  [[nodiscard]] __device__ __forceinline__ int row(int i) const { return first_row + i * kStep; }
};

/// A thread's runs of one tensor's tile. Rows past its end read as zero, and are not written.
template <DType kType, int kWidth>
class Runs {
 public:
  __device__ __forceinline__ Runs(const Problem& problem, int part, const Tile& tile)
      : first_(static_cast<uint16_t*>(problem.parts[part].data) + tile.offset(problem, part) +
               Share<kWidth>{}.channel),
        stride_(problem.parts[part].strides[2]),
        rows_(tile.rows),
        part_(part) {}

  [[nodiscard]] __device__ __forceinline__ Run<kType> load(int row) const {
    return row < rows_ ? Run<kType>::load(first_ + row * stride_) : Run<kType>{};
  }

  __device__ __forceinline__ void store(int row, const Run<kType>& run) const {
    if (row < rows_) run.store(first_ + row * stride_);
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t notes(int row) const {
    const Run<kType> run = load(row);
    uint32_t notes = 0;
#pragma unroll
    for (int j = 0; j < kRun; ++j) notes |= attention::note_if_bad(part_, run[j]);
    return notes;
  }

 private:
  uint16_t* first_;
  int64_t stride_;
  int rows_;
  int part_;
};

__device__ __forceinline__ float lse_of(const Problem& problem, const Tile& tile, int row) {
  const auto* lse = static_cast<const float*>(problem.parts[attention::kLse].data);
  return row < tile.rows ? lse[tile.offset(problem, attention::kLse) + row] : 0;
}

/// A thread's sums over queries for two identities. Those of the other two are never read, so the
/// compiler drops their arithmetic, and zeros may stand for the tensors that only they need.
template <int kWidth, attention::Identity kFirst, attention::Identity kSecond>
class QuerySums {
 public:
  __device__ __forceinline__ void add(const attention::Weights<float>& weights,
                                      const attention::QueryRow<float>& row, int channel, float q,
                                      float dq, float o, float grad_o) {
    attention::add_query(sums_ + channel, kRun, weights, row, q, dq, o, grad_o);
  }

  /// Called by the whole CTA. Returns false if a value that the thread added was not finite.
  __device__ __forceinline__ bool add_up(const scores::Backward& call, int group) const {
    __shared__ float4 parts[kKinds][kThreads * kRun / 4];
    const bool first = add_up<kFirst>(call, group, parts);
    __syncthreads();
    return add_up<kSecond>(call, group, parts) && first;
  }

 private:
  static constexpr int kKinds = attention::kSums / attention::kIdentities;

  template <int kIdentity>
  __device__ __forceinline__ bool add_up(const scores::Backward& call, int group,
                                         float4 (*parts)[kThreads * kRun / 4]) const {
    float own[kKinds * kRun];
#pragma unroll
    for (int i = 0; i < kKinds * kRun; ++i)
      own[i] = sums_[(i / kRun * attention::kIdentities + kIdentity) * kRun + i % kRun];
#pragma unroll
    for (int i = 0; i < kKinds * kRun; i += 4) {
      parts[i / kRun][(threadIdx.x * kRun + i % kRun) / 4] = {own[i], own[i + 1], own[i + 2],
                                                              own[i + 3]};
    }
    __syncthreads();
    for (auto i = static_cast<int>(threadIdx.x); i < kKinds * kWidth; i += kThreads) {
      const float* column = reinterpret_cast<const float*>(parts[i / kWidth]) + i % kWidth;
      float total = 0;
#pragma unroll
      for (int row = 0; row < Share<kWidth>::kStep; ++row) total += column[row * kWidth];
      add_sum(call, group, (i / kWidth * attention::kIdentities + kIdentity) * kWidth + i % kWidth,
              total);
    }
    return all_finite(own);
  }

  float sums_[attention::kSums * kRun] = {};
};

/// The rows that a thread loads before it uses any.
constexpr int kBatch = 4;

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    prepare_kernel(const __grid_constant__ QueryParams p) {
  const Problem& problem = p.call.problem;
  const Task& tile = find_task(p);
  if (tile.rows == 0) return;
  const size_t first = static_cast<size_t>(tile.slot) * kTile;
  auto* grad_q = reinterpret_cast<float4*>(p.workspace.grad_q + first * kWidth);
#pragma unroll
  for (int i = 0; i < kTile * kWidth / 4; i += kThreads) grad_q[i + threadIdx.x] = {};

  const Runs<kType, kWidth> outs(problem, attention::kO, tile);
  const Runs<kType, kWidth> grad_outs(problem, attention::kDO, tile);
  const Share<kWidth> share;
  const bool drawn = tile.drawn;
  const attention::Weights<float>& weights = tile.weights;
  float* statistics = p.workspace.statistics + first * kStatistics;
  QuerySums<kWidth, attention::kValues, attention::kOutputs> sums;
  uint32_t notes = 0;
#pragma unroll 1
  for (int batch = 0; batch < share.kRows; batch += kBatch) {
    Run<kType> out[kBatch], grad_out[kBatch];
    float lse[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      out[i] = outs.load(share.row(batch + i));
      grad_out[i] = grad_outs.load(share.row(batch + i));
      lse[i] = lse_of(problem, tile, share.row(batch + i));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = share.row(batch + i);
      float dot = 0;
      float squares = 0;
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const float term = out[i][j] * grad_out[i][j];
        dot += term;
        squares = fmaf(term, term, squares);
      }
#pragma unroll
      for (int distance = share.kLanes / 2; distance > 0; distance /= 2) {
        dot += __shfl_xor_sync(kAllLanes, dot, distance);
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      }
      if (share.channel == 0) {
        statistics[statistic_index(row, kMinusLse)] = static_cast<float>(-kLog2E * lse[i]);
        statistics[statistic_index(row, kDot)] = dot;
        p.workspace.squares[first + row] = squares;
      }
      if (!drawn) continue;
      // Rows past the end are zero, and add nothing.
      const auto terms = scores::query_row(weights, lse[i], dot, squares).shared;
      notes |= terms.notes;
#pragma unroll
      for (int j = 0; j < kRun; ++j) sums.add(weights, terms, j, 0, 0, out[i][j], grad_out[i][j]);
    }
  }
  if (!drawn) return;
  if (!sums.add_up(p.call, tile.group_index)) {
#pragma unroll 1
    for (int i = 0; i < share.kRows; ++i)
      notes |= outs.notes(share.row(i)) | grad_outs.notes(share.row(i));
  }
  add_notes(p.call, tile.group_index, notes);
}

/// Four vectors in a row of dQ are a run of each of two queries, which are eight apart.
__device__ __forceinline__ int paired_row(int pair, int half) {
  return pair / 8 * 16 + pair % 8 + half * 8;
}

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    finish_kernel(const __grid_constant__ QueryParams p) {
  using QueryRow = attention::QueryRow<float>;
  alignas(QueryRow) __shared__ std::byte memory[kTile * sizeof(QueryRow)];
  auto* terms = reinterpret_cast<QueryRow*>(memory);
  const Problem& problem = p.call.problem;
  const Task& tile = find_task(p);
  if (tile.rows == 0) return;
  const size_t first = static_cast<size_t>(tile.slot) * kTile;
  const float* grad_q = p.workspace.grad_q + first * kWidth;
  const Runs<kType, kWidth> queries(problem, attention::kQ, tile);
  const Runs<kType, kWidth> results(problem, attention::kDQ, tile);
  const Share<kWidth> share;
  const bool drawn = tile.drawn;
  const attention::Weights<float>& weights = tile.weights;
  QuerySums<kWidth, attention::kKeys, attention::kQueries> sums;
#pragma unroll 1
  for (int batch = 0; batch < share.kRows / 2; batch += kBatch / 2) {
    const auto row_of = [&](int i) { return paired_row(share.row(batch + i / 2), i % 2); };
    float4 vectors[kBatch / 2][kRun / 2];
    Run<kType> q[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) q[i] = queries.load(drawn ? row_of(i) : kTile);
#pragma unroll
    for (int i = 0; i < kBatch; i += 2) {
      const float* run = grad_q + grad_q_index(kWidth, row_of(i), share.channel);
#pragma unroll
      for (int j = 0; j < kRun / 2; ++j)
        vectors[i / 2][j] = reinterpret_cast<const float4*>(run)[j];
    }
    // Here, so that these loads are in flight with those.
    if (drawn && batch == 0) {
      if (const auto row = static_cast<int>(threadIdx.x); row < kTile) {
        const float dot = p.workspace.statistics[first * kStatistics + statistic_index(row, kDot)];
        terms[row] = {weights, lse_of(problem, tile, row), dot, p.workspace.squares[first + row]};
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float dq[kRun];
      Run<kType> rounded;
#pragma unroll
      for (int j = 0; j < kRun; j += 2) {
        const float4 vector = vectors[i / 2][j / 2];
        dq[j] = p.scale * (i % 2 == 0 ? vector.x : vector.z);
        dq[j + 1] = p.scale * (i % 2 == 0 ? vector.y : vector.w);
        rounded.words[j / 2] = pack<kType>(dq[j], dq[j + 1]);
      }
      results.store(row_of(i), rounded);
      if (!drawn || row_of(i) >= tile.rows) continue;
#pragma unroll
      for (int j = 0; j < kRun; ++j) sums.add(weights, terms[row_of(i)], j, q[i][j], dq[j], 0, 0);
    }
  }
  if (!drawn || sums.add_up(p.call, tile.group_index)) return;
  uint32_t notes = 0;
#pragma unroll 1
  for (int i = 0; i < share.kRows; ++i) {
    const int row = paired_row(share.row(i / 2), i % 2);
    if (row >= tile.rows) continue;
    notes |= queries.notes(row);
#pragma unroll 1
    for (int channel = share.channel; channel < share.channel + kRun; ++channel) {
      const float dq = p.scale * grad_q[grad_q_index(kWidth, row, channel)];
      notes |= attention::note_if_bad(attention::kDQ, dq);
    }
  }
  add_notes(p.call, tile.group_index, notes);
}

auto prepare_kernel_for(Variant variant) {
  return variant.select([](auto type, auto width) { return prepare_kernel<type(), width()>; });
}

auto finish_kernel_for(Variant variant) {
  return variant.select([](auto type, auto width) { return finish_kernel<type(), width()>; });
}

}  // namespace

void load_row_kernels() {
  for (const Variant variant : kVariants) {
    preload(prepare_kernel_for(variant));
    preload(finish_kernel_for(variant));
  }
}

void launch_prepare(const QueryParams& p, Stream stream, bool starts_early) {
  launch_grid(prepare_kernel_for(Variant::of(p.call.problem)), p.schedule.turns(), stream, p,
              starts_early);
}

void launch_finish(const QueryParams& p, Stream stream, bool starts_early) {
  launch_grid(finish_kernel_for(Variant::of(p.call.problem)), p.schedule.turns(), stream, p,
              starts_early);
}

}  // namespace aegis::gpu::flash
