// A CTA takes the dot products of a patch of 8 x 8 blocks over one chunk of K. Its warps share the
// bands through L1, which leaves an eighth of the traffic from L2, and the chunks fill the chip
// even with few patches. A patch's last CTA scores it, and the job's last CTA reports.
#include "backend/cuda/matmul/judge.h"

#include <new>

#include "backend/cuda/reduce.cuh"
#include "backend/cuda/runs.cuh"

namespace aegis::gpu {
namespace {

/// A team of two warps takes a quarter of the patch.
constexpr int kQuarterSide = 4;
constexpr int kQuarterBlocks = kQuarterSide * kQuarterSide;
constexpr int kPatchSide = 2 * kQuarterSide;
constexpr int kTeam = kThreads / 4;
static_assert(2 * kQuarterBlocks == kWarp, "a lane ends up with one value or one energy");
static_assert(kTeam == 2 * kWarp);

struct JudgeParams {
  Ticket ticket;
  Operands operands;
  Position origin;
  Workspace workspace;
  Outbox outbox;
  /// No device has the memory for a workspace of 2^32 chunks of patches.
  uint32_t patch_rows;
  uint32_t patch_cols;
  uint32_t first_patch;
  uint32_t end_patch;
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

/// True in the last of `ctas` to get here, which then sees what all the others wrote.
__device__ __forceinline__ bool finishes_last(uint32_t& finished, int64_t ctas) {
  __syncthreads();
  if (ctas == 1) return true;
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(&finished, 1U) == ctas - 1;
    __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

/// The first block of a quarter of a patch, counted in blocks.
__device__ __forceinline__ Position corner_of(const JudgeParams& p, uint32_t patch, int quarter) {
  return {patch / (p.patch_rows * p.patch_cols),
          patch / p.patch_cols % p.patch_rows * kPatchSide + quarter / 2 * kQuarterSide,
          patch % p.patch_cols * kPatchSide + quarter % 2 * kQuarterSide};
}

/// Leaves each warp's totals in shared memory.
__device__ __forceinline__ void multiply_bands(const Workspace& workspace, Position corner,
                                               uint32_t chunk, JudgeShared& shared) {
  const int rows = least(kQuarterSide, workspace.block_rows - corner.row);
  const int cols = least(kQuarterSide, workspace.block_cols - corner.col);
  const int64_t k = chunk * Workspace::kChunk;
  const auto* a_bands =
      reinterpret_cast<const double2*>(workspace.a_band(corner.batch, corner.row) + k);
  const auto* b_bands =
      reinterpret_cast<const double2*>(workspace.b_band(corner.batch, corner.col) + k);
  const int64_t pitch = workspace.depth / 2;
  const int pairs = rows > 0 && cols > 0 ? least(Workspace::kChunk, workspace.depth - k) / 2 : 0;

  double sums[2 * kQuarterBlocks] = {};  // Each block's value, then its energy.
#pragma unroll 1
  for (int pair = threadIdx.x % kTeam; pair < pairs; pair += kTeam) {
    double2 a[kQuarterSide];
    double2 b[kQuarterSide];
#pragma unroll
    for (int i = 0; i < kQuarterSide; ++i) {
      a[i] = i < rows ? a_bands[i * pitch + pair] : double2{};
      b[i] = i < cols ? b_bands[i * pitch + pair] : double2{};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kQuarterBlocks; ++i) {
        const double left = half == 0 ? a[i / kQuarterSide].x : a[i / kQuarterSide].y;
        const double right = half == 0 ? b[i % kQuarterSide].x : b[i % kQuarterSide].y;
        const double term = left * right;
        sums[2 * i] += term;
        sums[2 * i + 1] = fma(term, term, sums[2 * i + 1]);
      }
    }
  }
  const int lane = threadIdx.x % kWarp;
  fold_lanes<kWarp / 2, 1, kWarp>(sums, lane);
  shared.totals[threadIdx.x / kWarp][lane] = sums[0];
}

/// The chunks are added in order, so the bits do not depend on which CTA finishes last.
__device__ __forceinline__ void score_block(const JudgeParams& p, const Sum* chunk_sums,
                                            BlockRecord& record) {
  const Workspace& workspace = p.workspace;
  Sum product;
#pragma unroll 4
  for (int64_t chunk = 0; chunk < workspace.chunks(); ++chunk) {
    product.value += chunk_sums[chunk].value;
    product.energy += chunk_sums[chunk].energy;
  }
  record.sums.product = product;
  Tolerance tolerance = p.ticket.tolerance;
  if (workspace.draw != nullptr) tolerance.widen(workspace.draw->widening);
  const double result = score(record.sums, tolerance, record.store_differs);
  record.score = result;
  if (result > 1) atomicAdd(&workspace.counters->flagged_blocks, 1U);
  if (result == kNotJudged) atomicAdd(&workspace.counters->unjudged_blocks, 1ULL);
}

/// Says whether this chunk completed the patch.
__device__ __forceinline__ bool take_chunk(const JudgeParams& p, uint32_t patch, uint32_t chunk,
                                           JudgeShared& shared) {
  const Workspace& workspace = p.workspace;
  const int team = threadIdx.x / kTeam;
  const Position corner = corner_of(p, patch, team);
  multiply_bands(workspace, corner, chunk, shared);
  __syncthreads();

  const int block = threadIdx.x % kTeam;
  const int64_t row = corner.row + block / kQuarterSide;
  const int64_t col = corner.col + block % kQuarterSide;
  const bool has_block =
      block < kQuarterBlocks && row < workspace.block_rows && col < workspace.block_cols;
  const int64_t index =
      has_block ? &workspace.record(corner.batch, row, col) - workspace.records : 0;
  Sum* chunk_sums = workspace.chunk_sums + index * workspace.chunks();
  if (has_block) {
    const auto total = [&](int i) {
      return shared.totals[2 * team][i] + shared.totals[2 * team + 1][i];
    };
    chunk_sums[chunk] = {total(2 * block), total(2 * block + 1)};
  }
  // Thread 0 does the counting, and has the patch's first block.
  if (!finishes_last(workspace.records[index].finished_chunks, workspace.chunks())) return false;
  if (has_block) score_block(p, chunk_sums, workspace.records[index]);
  return true;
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
    if (p.workspace.draw != nullptr) flag.ticket.take(*p.workspace.draw);
    flag.block = {p.origin.batch + at.batch, p.origin.row + at.row, p.origin.col + at.col};
    flag.sums = record.sums;
    flag.score = record.score;
    flag.flagged_blocks = p.workspace.counters->flagged_blocks;
    flag.sm = record.sm;
    flag.store_differs = record.store_differs;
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
  __syncthreads();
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
  await_previous_kernel();
  Draw* draw = p.workspace.draw;
  if (!is_drawn(draw)) {
    if (thread_in_grid() == 0) draw->stop_clock();
    return;
  }
  const auto chunks = static_cast<uint32_t>(p.workspace.chunks());
  for (uint32_t item = p.first_patch * chunks + blockIdx.x; item < p.end_patch * chunks;
       item += gridDim.x) {
    if (take_chunk(p, item / chunks, item % chunks, shared) && p.inspection != nullptr) inspect(p);
  }
  if (p.inspection != nullptr) return;

  JudgeCounters& counters = *p.workspace.counters;
  if (!finishes_last(counters.finished_ctas, gridDim.x)) return;
  if (threadIdx.x == 0 && draw != nullptr) draw->stop_clock();
  if (threadIdx.x == 0 && counters.unjudged_blocks != 0) {
    p.outbox.count(SensorId::kMatmul, Tally::kNonFinite, counters.unjudged_blocks);
  }
  if (counters.flagged_blocks == 0 && p.peak == nullptr) return;
  const int64_t worst = worst_block(p, shared);
  if (threadIdx.x == 0 && p.peak != nullptr)
    p.peak->raise(p.workspace.records[worst].score, p.ticket.widening);
  if (counters.flagged_blocks != 0) post_block(p, worst, shared);
}

const KernelLoader kLoader([] { preload(judge_kernel); });

}  // namespace

bool judge_can_start_early() { return preload(judge_kernel).ptxVersion >= kHopper; }

void launch_judge(const Job& job, const Workspace& workspace, const Outbox& outbox,
                  bool starts_early, Stream stream) {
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
  const int64_t items = (p.end_patch - p.first_patch) * workspace.chunks();
  const int64_t most = job.draw != nullptr ? kEnoughCapturedCtas : kEnoughCtas;
  launch_grid(judge_kernel, least(items, most), stream, p, starts_early);
}

}  // namespace aegis::gpu
