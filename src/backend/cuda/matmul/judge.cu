// A CTA takes the dot products of 4 x 4 blocks at a time, which quarters the traffic from L2, and
// scores them. The CTA that finishes last reports for the whole job.
#include "backend/cuda/matmul/judge.h"

#include <new>

#include "backend/cuda/reduce.cuh"
#include "backend/cuda/runs.cuh"

namespace aegis::gpu {
namespace {

constexpr int kPatchSide = 4;
constexpr int kPatchBlocks = kPatchSide * kPatchSide;
static_assert(2 * kPatchBlocks == kWarp, "a lane ends up with one value or one energy");

struct JudgeParams {
  Ticket ticket;
  Operands operands;
  Position origin;
  Workspace workspace;
  Outbox outbox;
  int64_t patch_rows;
  int64_t patch_cols;
  int64_t first_patch;
  int64_t end_patch;
  Position inspected;  ///< In the panel.
  Inspection* inspection;
  ResidualPeak* peak;
};

/// Large, so it lies in shared memory: a deep stack would make the driver grow every thread's.
struct Report {
  Flag flag;
  Operands block;
  PackedBlock packed;
  Outbox::Claim claim;
};

struct JudgeShared {
  double totals[kThreads / kWarp][kWarp];
  double scores[kThreads];
  int64_t blocks[kThreads];
  alignas(Report) std::byte report[sizeof(Report)];
};

__device__ __forceinline__ void score_patch(const JudgeParams& p, int64_t patch,
                                            JudgeShared& shared) {
  const Workspace& workspace = p.workspace;
  const int64_t batch = patch / (p.patch_rows * p.patch_cols);
  const int64_t first_row = patch / p.patch_cols % p.patch_rows * kPatchSide;
  const int64_t first_col = patch % p.patch_cols * kPatchSide;
  const int rows = least(kPatchSide, workspace.block_rows - first_row);
  const int cols = least(kPatchSide, workspace.block_cols - first_col);
  const auto* a_bands = reinterpret_cast<const double2*>(workspace.a_band(batch, first_row));
  const auto* b_bands = reinterpret_cast<const double2*>(workspace.b_band(batch, first_col));
  const int64_t pairs = workspace.depth / 2;

  double sums[2 * kPatchBlocks] = {};  // Each block's value, then its energy.
#pragma unroll 1
  for (int64_t pair = threadIdx.x; pair < pairs; pair += kThreads) {
    double2 a[kPatchSide];
    double2 b[kPatchSide];
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i) {
      a[i] = i < rows ? a_bands[i * pairs + pair] : double2{};
      b[i] = i < cols ? b_bands[i * pairs + pair] : double2{};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kPatchBlocks; ++i) {
        const double left = half == 0 ? a[i / kPatchSide].x : a[i / kPatchSide].y;
        const double right = half == 0 ? b[i % kPatchSide].x : b[i % kPatchSide].y;
        const double term = left * right;
        sums[2 * i] += term;
        sums[2 * i + 1] = fma(term, term, sums[2 * i + 1]);
      }
    }
  }
  const int lane = threadIdx.x % kWarp;
  fold_lanes<kWarp / 2, 1, kWarp>(sums, lane);
  shared.totals[threadIdx.x / kWarp][lane] = sums[0];
  __syncthreads();

  const int row = threadIdx.x / kPatchSide;
  const int col = threadIdx.x % kPatchSide;
  if (row < rows && col < cols) {
    Sum product;
    for (const auto& totals : shared.totals) {
      product.value += totals[2 * threadIdx.x];
      product.energy += totals[2 * threadIdx.x + 1];
    }
    BlockRecord& record = workspace.record(batch, first_row + row, first_col + col);
    record.sums.product = product;
    const double result = score(record.sums, p.ticket.tolerance);
    record.score = result;
    if (result > 1) atomicAdd(&workspace.counters->flagged_blocks, 1U);
    if (result == kNotJudged) atomicAdd(&workspace.counters->unjudged_blocks, 1ULL);
  }
  __syncthreads();
}

/// True in the one CTA that finishes last, which then sees what all the others wrote.
__device__ __forceinline__ bool finishes_last(JudgeCounters& counters) {
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(&counters.finished_ctas, 1U) == gridDim.x - 1;
    __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

/// For thread 0, the first of the blocks with the highest score.
__device__ __forceinline__ int64_t worst_block(const JudgeParams& p, JudgeShared& shared) {
  double worst = 0;
  int64_t block = 0;
  for (int64_t i = threadIdx.x; i < p.operands.out.blocks(); i += kThreads) {
    if (p.workspace.records[i].score > worst) {
      worst = p.workspace.records[i].score;
      block = i;
    }
  }
  shared.scores[threadIdx.x] = worst;
  shared.blocks[threadIdx.x] = block;
  __syncthreads();
  if (threadIdx.x != 0) return 0;
#pragma unroll 1
  for (int i = 1; i < kThreads; ++i) {
    if (shared.scores[i] > worst || (shared.scores[i] == worst && shared.blocks[i] < block)) {
      worst = shared.scores[i];
      block = shared.blocks[i];
    }
  }
  return block;
}

__device__ __forceinline__ void post_block(const JudgeParams& p, int64_t index,
                                           JudgeShared& shared) {
  Report& report = *reinterpret_cast<Report*>(shared.report);
  if (threadIdx.x == 0) {
    const BlockRecord& record = p.workspace.records[index];
    const Position at = p.operands.out.block_position(index);
    Flag& flag = report.flag;
    memcpy(&flag.ticket, &p.ticket, sizeof(Ticket));
    flag.block = {p.origin.batch + at.batch, p.origin.row + at.row, p.origin.col + at.col};
    flag.sums = record.sums;
    flag.score = record.score;
    flag.flagged_blocks = p.workspace.counters->flagged_blocks;
    flag.sm = record.sm;
    report.block = block_of(p.operands, at);
    new (&report.packed) PackedBlock(report.block, nullptr);
    report.claim = p.outbox.claim(SensorId::kMatmul, report.packed.bytes);
    new (&report.packed) PackedBlock(report.block, report.claim.evidence);
  }
  __syncthreads();
  if (report.claim.evidence != nullptr) {
#pragma unroll 1
    for (int i = 0; i < 5; ++i) {
      const auto part = [i](const Operands& all) -> const Matrices& {
        return i == 0   ? all.a
               : i == 1 ? all.b
               : i == 2 ? all.addend
               : i == 3 ? all.out
                        : all.accumulator;
      };
      if (!part(report.block).present()) continue;
      copy_share(part(report.packed.parts), part(report.block), threadIdx.x, kThreads);
    }
    __threadfence_system();
  }
  __syncthreads();
  if (threadIdx.x == 0 && report.claim.letter != nullptr) Outbox::post(report.claim, report.flag);
}

__device__ __forceinline__ void inspect(const JudgeParams& p) {
  const Position at = p.inspected;
  if (threadIdx.x == 0) {
    const BlockRecord& record = p.workspace.record(at.batch, at.row / kBlock, at.col / kBlock);
    p.inspection->sums = record.sums;
    p.inspection->sm = record.sm;
  }
  // The fused kernel has written its accumulators itself.
  if (!p.operands.accumulator.present()) return;
  const Matrices block = p.operands.accumulator.block(at);
  for (int i = threadIdx.x; i < kBlock * kBlock; i += kThreads) {
    const Position element{0, i / kBlock, i % kBlock};
    if (element.row < block.rows && element.col < block.cols) {
      p.inspection->accumulator[i] = *static_cast<const float*>(block.address(element));
    }
  }
}

__global__ __launch_bounds__(kThreads, 2) void judge_kernel(const __grid_constant__ JudgeParams p) {
  __shared__ JudgeShared shared;
  for (int64_t patch = p.first_patch + blockIdx.x; patch < p.end_patch; patch += gridDim.x) {
    score_patch(p, patch, shared);
  }
  if (p.inspection != nullptr) return inspect(p);

  JudgeCounters& counters = *p.workspace.counters;
  if (!finishes_last(counters)) return;
  if (threadIdx.x == 0 && counters.unjudged_blocks != 0) {
    p.outbox.count(SensorId::kMatmul, Tally::kNonFinite, counters.unjudged_blocks);
  }
  if (counters.flagged_blocks == 0 && p.peak == nullptr) return;
  const int64_t worst = worst_block(p, shared);
  if (threadIdx.x == 0 && p.peak != nullptr)
    p.peak->raise(p.workspace.records[worst].score, p.ticket.widening);
  if (counters.flagged_blocks != 0) post_block(p, worst, shared);
}

}  // namespace

void load_judge_kernel() { preload(judge_kernel); }

void launch_judge(const Job& job, const Workspace& workspace, const Outbox& outbox, Stream stream) {
  JudgeParams p{};
  p.ticket = job.ticket;
  p.operands = job.operands;
  p.origin = job.origin;
  p.workspace = workspace;
  p.outbox = outbox;
  p.peak = job.peak;
  p.patch_rows = ceil_div(workspace.block_rows, kPatchSide);
  p.patch_cols = ceil_div(workspace.block_cols, kPatchSide);
  p.end_patch = job.operands.out.batch * p.patch_rows * p.patch_cols;
  if (job.goal == Job::Goal::kInspect) {
    constexpr int kSpan = kPatchSide * kBlock;
    const Position at{job.inspected.batch - job.origin.batch, job.inspected.row - job.origin.row,
                      job.inspected.col - job.origin.col};
    p.inspected = at;
    p.inspection = job.inspection;
    p.first_patch = (at.batch * p.patch_rows + at.row / kSpan) * p.patch_cols + at.col / kSpan;
    p.end_patch = p.first_patch + 1;
  }
  launch(judge_kernel, p.end_patch - p.first_patch, stream, p);
}

}  // namespace aegis::gpu
