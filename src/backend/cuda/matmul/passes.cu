// One launch reads every operand once. Its work items are squares of 128 x 128 elements, of the
// output, of A and of B. A CTA covers one square with 16 x 16 strips, each of 8 lines.
#include "backend/cuda/matmul/passes.h"

#include "backend/cuda/matmul/strip_sum.cuh"

namespace aegis::gpu {
namespace {

constexpr int kSide = kBlock / kRun;
constexpr int kLines = kBlock / kSide;
static_assert(kSide * kSide == kThreads && kLines == kRun);

struct PassParams {
  Operands operands;
  Matrices b_transposed;
  Workspace workspace;
  OperandRounding rounding;
  float alpha;
  float beta;
  bool round;
  int64_t out_items;
  int64_t a_items;
  int64_t items;
  Weights row_weights;
  Weights col_weights;
};

/// One gap per run and an odd pitch keep both ways of writing `partials` free of bank conflicts.
__device__ int slot_of(int k) { return k + k / kRun; }

struct PassShared {
  alignas(16) float row_weights[kBlock];
  float col_weights[kBlock];
  double partials[kSide][kBlock + kSide + 1];
};

__device__ int first_row() { return threadIdx.x / kSide; }
__device__ int first_col() { return threadIdx.x % kSide * kRun; }

template <DType kType>
__device__ __forceinline__ Strip<kType> strip_of(const Matrices& square) {
  return Strip<kType>(square, {0, first_row(), first_col()}, kSide, kLines);
}

__device__ StripWeights weights_of(const float* rows, const float* cols) {
  return {rows + first_row(), kSide, cols + first_col()};
}

template <DType kType>
__device__ __forceinline__ auto operand_value(const Run<kType>& run, int i,
                                              const OperandRounding& rounding) {
  if constexpr (kType == DType::kFloat32) {
    const float value = run[i];
    return value != value ? value : bits_as<float>(rounding(run.words[i]));
  } else {
    return run[i];
  }
}

/// Leaves 16 partial sums for each k. The square's runs lie along K, or else across it.
template <DType kType, bool kAlongK>
__device__ __forceinline__ void operand_partials(const Matrices& square, const float* weights,
                                                 const OperandRounding& rounding,
                                                 PassShared& shared) {
  constexpr int kAhead = lines_ahead(kType);
  constexpr bool kNarrow = Run<kType>::kElementBytes == 2;
  using Real = std::conditional_t<kNarrow, float, double>;
  constexpr Real kScale = kNarrow ? kHeadroom : 1;

  const Strip<kType> strip = strip_of<kType>(square);
  Real sums[kRun] = {};
#pragma unroll 1
  for (int first = 0; first < kLines; first += kAhead) {
    Run<kType> runs[kAhead];
    strip.load(first, runs);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int row = first_row() + (first + i) * kSide;
      Real across = 0;
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const Real value = operand_value(runs[i], j, rounding);
        const Real weight = kScale * weights[kAlongK ? row : first_col() + j];
        Real& sum = kAlongK ? sums[j] : across;
        sum = fma(value, weight, sum);
      }
      if (!kAlongK) shared.partials[first_col() / kRun][slot_of(row)] = double{across} / kScale;
    }
  }
  if constexpr (kAlongK) {
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      shared.partials[first_row()][slot_of(first_col() + j)] = double{sums[j]} / kScale;
    }
  }
}

/// `operand` is A or the transpose of B, so that its columns are K.
__device__ __forceinline__ void sum_operand(const Matrices& operand, int64_t item,
                                            const float* weights, double* bands,
                                            const PassParams& p, PassShared& shared) {
  const Position at = operand.block_position(item);
  const Matrices square = operand.block(at);
  with_type(operand.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    if (column_major(square)) {
      operand_partials<kType, false>(square.transposed(), weights, p.rounding, shared);
    } else {
      operand_partials<kType, true>(square, weights, p.rounding, shared);
    }
  });
  __syncthreads();
  const int64_t k = at.col + threadIdx.x;
  if (threadIdx.x < kBlock && k < p.workspace.depth) {
    double sum = 0;
#pragma unroll
    for (const auto& partials : shared.partials) sum += partials[slot_of(threadIdx.x)];
    bands[(at.batch * operand.block_rows() + at.row / kBlock) * p.workspace.depth + k] = sum;
  }
}

/// Adds up the CTA's shares. Its barriers also order the CTA's accesses to the output.
__device__ __forceinline__ void record_sum(Sum share, Sum& total, PassShared& shared) {
  share = warp_sum(share);
  if (threadIdx.x % kWarp == 0) {
    shared.partials[0][threadIdx.x / kWarp] = share.value;
    shared.partials[1][threadIdx.x / kWarp] = share.energy;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    Sum sum;
    for (int warp = 0; warp < kThreads / kWarp; ++warp) {
      sum.value += shared.partials[0][warp];
      sum.energy += shared.partials[1][warp];
    }
    total = sum;
  }
  __syncthreads();
}

__device__ __forceinline__ Sum block_share(Matrices block, const PassShared& shared) {
  StripWeights weights = weights_of(shared.row_weights, shared.col_weights);
  if (column_major(block)) {
    block = block.transposed();
    weights = weights_of(shared.col_weights, shared.row_weights);
  }
  return with_type(block.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    return strip_sum<kType, kLines>(strip_of<kType>(block), weights);
  });
}

/// The share of the accumulators' sum. On the way, rounds them, takes the fingerprint of that from
/// `print`, and stores it if the pass is to.
template <DType kType>
__device__ __forceinline__ Sum accumulator_share(const PassParams& p, Position at,
                                                 const PassShared& shared, uint32_t& print) {
  constexpr DType kWide = DType::kFloat32;
  const Strip<kType> out = strip_of<kType>(p.operands.out.block(at));
  const Strip<kType> addends = strip_of<kType>(p.operands.addend.block(at));
  const auto round = [&](int line, const Run<kWide>& accumulators) {
    float values[kRun];
    if (p.operands.addend.present()) {
      const Run<kType> addend = addends.load(line);
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        values[j] = epilogue(accumulators[j], p.alpha, p.beta, addend[j]);
      }
    } else {
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[j] = p.alpha * accumulators[j];
    }
    Run<kType> rounded;
#pragma unroll
    for (int j = 0; j < kRun; j += 2) rounded.words[j / 2] = pack<kType>(values[j], values[j + 1]);
    print -= print_of(out.clipped(line, rounded), shared.row_weights[first_row() + line * kSide]);
    if (p.round) out.store(line, rounded);
  };
  return guarded_sum<kWide, kLines, lines_ahead(kWide)>(
      strip_of<kWide>(p.operands.accumulator.block(at)),
      weights_of(shared.row_weights, shared.col_weights), round);
}

template <DType kType>
__device__ __forceinline__ void pass_wide_block(const PassParams& p, Position at,
                                                BlockRecord* record, PassShared& shared) {
  uint32_t print = 0;
  const Sum share = accumulator_share<kType>(p, at, shared, print);
  if (record == nullptr) return;
  record_sum(share, record->sums.accumulator, shared);
  // The output is read back, from the cache, so that its sum is of what memory really holds.
  record_sum(
      printed_sum<kType, kLines, kLines>(strip_of<kType>(p.operands.out.block(at)),
                                         weights_of(shared.row_weights, shared.col_weights), print),
      record->sums.stored, shared);
  if (print != 0) record->store_differs = true;
}

__device__ __forceinline__ void pass_block(const PassParams& p, int64_t item, bool sums,
                                           PassShared& shared) {
  const Operands& operands = p.operands;
  const Position at = operands.out.block_position(item);
  BlockRecord* record = sums ? &p.workspace.records[item] : nullptr;
  if (sums && threadIdx.x == 0) *record = {{}, 0, -1, false};
  const bool wide = operands.accumulator.present();
  if (wide && operands.out.dtype == DType::kBFloat16) {
    pass_wide_block<DType::kBFloat16>(p, at, record, shared);
  } else if (wide) {
    pass_wide_block<DType::kFloat16>(p, at, record, shared);
  }
  if (!sums) return;
#pragma unroll 1
  for (int part = wide ? 1 : 0; part < (operands.addend.present() ? 2 : 1); ++part) {
    const Matrices& view = part == 0 ? operands.out : operands.addend;
    record_sum(block_share(view.block(at), shared),
               part == 0 ? record->sums.stored : record->sums.addend, shared);
  }
}

__device__ __forceinline__ void pass_operand(const PassParams& p, int64_t item,
                                             PassShared& shared) {
  const bool left = item < p.a_items;
  sum_operand(left ? p.operands.a : p.b_transposed, item - (left ? 0 : p.a_items),
              left ? shared.row_weights : shared.col_weights,
              left ? p.workspace.a_sums : p.workspace.b_sums, p, shared);
  __syncthreads();
}

__global__ __launch_bounds__(kThreads, 2) void pass_kernel(const __grid_constant__ PassParams p) {
  __shared__ PassShared shared;
  const Workspace& workspace = p.workspace;
  const bool sums = workspace.wanted();
  if (thread_in_grid() == 0 && workspace.draw != nullptr) workspace.draw->restart_clock();
  if (!sums && !p.round) return;
  admit_next_kernel();
  // Parameters are read one address at a time, so the weights move to shared memory, four at once.
  if (threadIdx.x < 2 * kWarp) {
    const bool rows = threadIdx.x < kWarp;
    const Weights& weights =
        rows ? workspace.row_weights(p.row_weights) : workspace.col_weights(p.col_weights);
    reinterpret_cast<float4*>(rows ? shared.row_weights : shared.col_weights)[threadIdx.x % kWarp] =
        reinterpret_cast<const float4*>(weights.values)[threadIdx.x % kWarp];
  }
  if (thread_in_grid() == 0 && sums) *workspace.counters = {};
  __syncthreads();

  // The output comes first, while much of it is still in L2.
#pragma unroll 1
  for (int64_t item = blockIdx.x; item < p.items; item += gridDim.x) {
    if (item < p.out_items) {
      pass_block(p, item, sums, shared);
    } else if (sums) {
      pass_operand(p, item - p.out_items, shared);
    }
  }
}

const KernelLoader kLoader([] { preload(pass_kernel); });

}  // namespace

void launch_pass(const Job& job, bool round, const Workspace& workspace, Stream stream) {
  const Operands& operands = job.operands;
  const int64_t a_items = workspace.present() ? operands.a.blocks() : 0;
  const int64_t b_items = workspace.present() ? operands.b.blocks() : 0;
  const PassParams params{
      .operands = operands,
      .b_transposed = operands.b.transposed(),
      .workspace = workspace,
      .rounding = job.ticket.arithmetic.rounding,
      .alpha = static_cast<float>(job.ticket.call.alpha),
      .beta = static_cast<float>(job.ticket.call.beta),
      .round = round,
      .out_items = operands.out.blocks(),
      .a_items = a_items,
      .items = operands.out.blocks() + a_items + b_items,
      .row_weights = weights_for(job.ticket.row_weights),
      .col_weights = weights_for(job.ticket.col_weights),
  };
  const int64_t most = job.draw != nullptr ? kEnoughCapturedCtas : kLongestGrid;
  launch_grid(pass_kernel, least(params.items, most), stream, params);
}

}  // namespace aegis::gpu
