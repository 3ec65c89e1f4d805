// Each kernel has a CTA for each tile, and is bound by memory.
#include "backend/cuda/runs.cuh"
#include "backend/cuda/scores/rows.h"
#include "backend/cuda/scores/totals.cuh"

namespace aegis::gpu::flash {
namespace {

using scores::Axis;

/// Called by the whole CTA.
__device__ __forceinline__ const Tile& find_tile(const Schedule& schedule, const Problem& problem,
                                                 int turn) {
  alignas(Tile) __shared__ std::byte memory[sizeof(Tile)];
  Tile& tile = *reinterpret_cast<Tile*>(memory);
  if (threadIdx.x == 0) tile = schedule.tile(problem, turn);
  __syncthreads();
  return tile;
}

/// One tensor's rows of a tile.
template <typename Element>
class Rows {
 public:
  __device__ __forceinline__ Rows(const Problem& problem, int part, const Tile& tile)
      : first_(static_cast<Element*>(problem.parts[part].data) + tile.offset(problem, part)),
        stride_(problem.parts[part].strides[2]) {}

  __device__ __forceinline__ Element* operator[](int row) const { return first_ + row * stride_; }

 private:
  Element* first_;
  int64_t stride_;
};

/// The same channels of every `kStep`th row, for a thread that takes `kChannels` of them.
template <int kWidth, int kChannels>
struct Share {
  static constexpr int kLanes = kWidth / kChannels;
  static constexpr int kStep = kThreads / kLanes;
  static constexpr int kRows = kTile / kStep;

  int first_row = static_cast<int>(threadIdx.x / kLanes);
  int channel = static_cast<int>(threadIdx.x % kLanes * kChannels);

  [[nodiscard]] __device__ __forceinline__ int row(int i) const { return first_row + i * kStep; }
};

/// Issues all of a thread's loads before any is used. Rows past the tile's end are zero.
template <DType kType, int kWidth>
struct Runs {
  using Layout = Share<kWidth, kRun>;

  Run<kType> of[Layout::kRows];

  __device__ __forceinline__ Runs(const Problem& problem, int part, const Tile& tile) {
    const Rows<uint16_t> rows(problem, part, tile);
    const Layout share;
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      of[i] = share.row(i) < tile.rows ? Run<kType>::load(rows[share.row(i)] + share.channel)
                                       : Run<kType>{};
    }
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads) input_kernel(const __grid_constant__ InputParams p) {
  __shared__ uint64_t row_weights[kTile];
  __shared__ uint64_t pair_weights[kWidth / 2];
  const int key_turn = static_cast<int>(blockIdx.x) - p.queries.turns();
  const bool keys = key_turn >= 0;
  const Tile& tile = find_tile(keys ? p.keys : p.queries, p.call.problem,
                               keys ? key_turn : static_cast<int>(blockIdx.x));
  if (tile.rows == 0 || !p.call.draw.picks(tile.group_index)) return;
  const Runs<DType::kFloat16, kWidth> runs(p.call.problem, keys ? attention::kK : attention::kQ,
                                           tile);
  // A term is a product of three factors, and the first pair and the first row have a weight of 1.
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread < kTile) {
    row_weights[thread] = scores::input_term(1, 0, tile.first + thread);
  } else if (thread - kTile < kWidth / 2) {
    pair_weights[thread - kTile] = scores::input_term(1, thread - kTile, 0);
  }
  __syncthreads();

  const Share<kWidth, kRun> share;
  uint64_t total = 0;
#pragma unroll
  for (int pair = 0; pair < kRun / 2; ++pair) {
    uint64_t column = 0;
#pragma unroll
    for (int i = 0; i < share.kRows; ++i)
      column += runs.of[i].words[pair] * row_weights[share.row(i)];
    total += column * pair_weights[share.channel / 2 + pair];
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    total += __shfl_xor_sync(kAllLanes, total, distance);
  const scores::Ledger& ledger = p.call.ledger;
  if (thread % kWarp == 0)
    add_print(keys ? ledger.keys + tile.group_index : ledger.queries + tile.slot, total);
}

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ QueryParams p) {
  const Problem& problem = p.call.problem;
  const Tile& tile = find_tile(p.schedule, problem, static_cast<int>(blockIdx.x));
  if (tile.rows == 0) return;
  const Runs<kType, kWidth> out(problem, attention::kO, tile);
  const Runs<kType, kWidth> grad_out(problem, attention::kDO, tile);
  const size_t first = static_cast<size_t>(tile.slot) * kTile;
  float* statistics = p.workspace.statistics + first * kStatistics;
  if (const auto row = static_cast<int>(threadIdx.x); row < kTile) {
    const float lse = row < tile.rows ? *Rows<float>(problem, attention::kLse, tile)[row] : 0;
    statistics[statistic_index(row, kMinusLse)] = static_cast<float>(-kLog2E * lse);
  }
  auto* grad_q = reinterpret_cast<float4*>(p.workspace.grad_q + first * kWidth);
#pragma unroll
  for (int i = 0; i < kTile * kWidth / 4; i += kThreads) grad_q[i + threadIdx.x] = {};

  const Share<kWidth, kRun> share;
#pragma unroll
  for (int i = 0; i < share.kRows; ++i) {
    float dot = 0;
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const float term = out.of[i][j] * grad_out.of[i][j];
      dot += term;
      squares = fmaf(term, term, squares);
    }
#pragma unroll
    for (int distance = share.kLanes / 2; distance > 0; distance /= 2) {
      dot += __shfl_xor_sync(kAllLanes, dot, distance);
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    if (share.channel != 0) continue;
    statistics[statistic_index(share.row(i), kDot)] = dot;
    p.workspace.squares[first + share.row(i)] = squares;
  }
}

/// The sums of a tile of queries, in which a thread takes two channels.
template <DType kType, int kWidth>
class QuerySums {
 public:
  __device__ __forceinline__ QuerySums(const QueryParams& p, const Tile& tile)
      : p_(p),
        tile_(tile),
        q_(p.call.problem, attention::kQ, tile),
        out_(p.call.problem, attention::kO, tile),
        grad_out_(p.call.problem, attention::kDO, tile) {}

  /// `grad_q` is the scaled tile. Called by the whole CTA.
  __device__ __forceinline__ void take(const float* grad_q) const {
    const attention::Weights<float> weights = scores::weights_of(p_.call.problem, tile_.group);
    const scores::QueryRow* rows = describe_rows(weights);
    float sums[2 * attention::kSums] = {};
    for_each<8>(grad_q, [&](int row, int half, float q, float dq, float o, float grad_o) {
      scores::add_query(sums + half, 2, weights, rows[row], q, dq, o, grad_o);
    });
    if (!all_finite(sums)) {
      uint32_t notes = 0;
      for_each<1>(grad_q, [&](int, int, float q, float dq, float o, float grad_o) {
        using attention::note_if_bad;
        notes |= note_if_bad(attention::kQ, q) | note_if_bad(attention::kDQ, dq) |
                 note_if_bad(attention::kO, o) | note_if_bad(attention::kDO, grad_o);
      });
      add_notes(p_.call, tile_.group_index, notes);
    }
    add_up(sums);
  }

 private:
  using Layout = Share<kWidth, 2>;

  __device__ __forceinline__ const scores::QueryRow* describe_rows(
      const attention::Weights<float>& weights) const {
    alignas(16) __shared__ std::byte memory[kTile * sizeof(scores::QueryRow)];
    auto* rows = reinterpret_cast<scores::QueryRow*>(memory);
    if (const auto row = static_cast<int>(threadIdx.x); row < tile_.rows) {
      const size_t first = static_cast<size_t>(tile_.slot) * kTile;
      rows[row] = scores::query_row(
          weights, *Rows<float>(p_.call.problem, attention::kLse, tile_)[row],
          p_.workspace.statistics[first * kStatistics + statistic_index(row, kDot)],
          p_.workspace.squares[first + row]);
      add_notes(p_.call, tile_.group_index, rows[row].shared.notes);
    }
    __syncthreads();
    return rows;
  }

  /// Loads `kBatch` rows at a time.
  template <int kBatch, typename Visit>
  __device__ __forceinline__ void for_each(const float* grad_q, Visit visit) const {
    const Layout share;
    const int count = tile_.rows;
#pragma unroll 1
    for (int first = 0; first < share.kRows && share.row(first) < count; first += kBatch) {
      uint32_t q[kBatch], o[kBatch], grad_o[kBatch];
      float2 dq[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = share.row(first + i) < count ? share.row(first + i) : 0;
        q[i] = *reinterpret_cast<const uint32_t*>(q_[row] + share.channel);
        o[i] = *reinterpret_cast<const uint32_t*>(out_[row] + share.channel);
        grad_o[i] = *reinterpret_cast<const uint32_t*>(grad_out_[row] + share.channel);
        dq[i] = *reinterpret_cast<const float2*>(grad_q + grad_q_index(kWidth, row, share.channel));
      }
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int row = share.row(first + i / 2);
        const int half = i % 2;
        if (row >= count) continue;
        visit(row, half, unpack<kType>(q[i / 2], half),
              p_.scale * (half == 0 ? dq[i / 2].x : dq[i / 2].y), unpack<kType>(o[i / 2], half),
              unpack<kType>(grad_o[i / 2], half));
      }
    }
  }

  __device__ __forceinline__ void add_up(const float (&sums)[2 * attention::kSums]) const {
    __shared__ float parts[Layout::kStep][attention::kSums * kWidth];
    const Layout share;
#pragma unroll
    for (int i = 0; i < 2 * attention::kSums; ++i)
      parts[share.first_row][i / 2 * kWidth + share.channel + i % 2] = sums[i];
    __syncthreads();
    for (auto i = static_cast<int>(threadIdx.x); i < attention::kSums * kWidth; i += kThreads) {
      float total = 0;
#pragma unroll
      for (const auto& part : parts) total += part[i];
      add_sum(p_.call, tile_.group_index, i, total);
    }
  }

  const QueryParams& p_;
  const Tile& tile_;
  Rows<uint16_t> q_, out_, grad_out_;
};

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ QueryParams p) {
  const Tile& tile = find_tile(p.schedule, p.call.problem, static_cast<int>(blockIdx.x));
  if (tile.rows == 0) return;
  const float* grad_q = p.workspace.grad_q + static_cast<size_t>(tile.slot) * kTile * kWidth;
  const Rows<uint16_t> rows(p.call.problem, attention::kDQ, tile);

  // Four vectors in a row are eight channels of two queries, which are eight apart.
  const Share<kWidth, kRun> share;
#pragma unroll
  for (int i = 0; i < share.kRows / 2; ++i) {
    const int upper = share.row(i) / 8 * 16 + share.row(i) % 8;
    const auto* vectors =
        reinterpret_cast<const float4*>(grad_q + grad_q_index(kWidth, upper, share.channel));
    Run<kType> runs[2];
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      const float4 vector = vectors[pair];
      runs[0].words[pair] = pack<kType>(p.scale * vector.x, p.scale * vector.y);
      runs[1].words[pair] = pack<kType>(p.scale * vector.z, p.scale * vector.w);
    }
    if (upper < tile.rows) runs[0].store(rows[upper] + share.channel);
    if (upper + 8 < tile.rows) runs[1].store(rows[upper + 8] + share.channel);
  }
  if (p.call.draw.picks(tile.group_index)) QuerySums<kType, kWidth>(p, tile).take(grad_q);
}

auto input_kernel_for(Variant variant) {
  return variant.width == 64 ? input_kernel<64> : input_kernel<128>;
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
    preload(input_kernel_for(variant));
    preload(prepare_kernel_for(variant));
    preload(finish_kernel_for(variant));
  }
}

void launch_input_prints(const InputParams& p, Stream stream) {
  launch_grid(input_kernel_for(Variant::of(p.call.problem)), p.queries.turns() + p.keys.turns(),
              stream, p);
}

void launch_prepare(const QueryParams& p, Stream stream) {
  launch_grid(prepare_kernel_for(Variant::of(p.call.problem)), p.schedule.turns(), stream, p);
}

void launch_finish(const QueryParams& p, Stream stream) {
  launch_grid(finish_kernel_for(Variant::of(p.call.problem)), p.schedule.turns(), stream, p);
}

}  // namespace aegis::gpu::flash
