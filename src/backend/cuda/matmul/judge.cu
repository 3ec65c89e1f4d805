// An item of work is the dot products of a patch of 8 x 8 blocks over one chunk of K. A CTA's warps
// share the bands through L1, which leaves an eighth of the traffic from L2. CTAs claim items as
// they go, so those that start beside the fused kernel's last tiles may take them all. Then the
// first few CTAs score the blocks, and the last of those to finish reports.
#include "backend/cuda/matmul/judge.h"

#include <algorithm>
#include <new>

#include "backend/cuda/reduce.cuh"
#include "backend/cuda/runs.cuh"
#include "sensors/matmul/drift.h"

namespace aegis::gpu {
namespace {

/// A team of two warps takes a quarter of the patch.
constexpr int kQuarterSide = 4;
constexpr int kQuarterBlocks = kQuarterSide * kQuarterSide;
constexpr int kPatchSide = Workspace::kPatchSide;
static_assert(kPatchSide == 2 * kQuarterSide);
constexpr int kTeam = kThreads / 4;
static_assert(2 * kQuarterBlocks == kWarp, "a lane ends up with one value or one energy");
static_assert(kTeam == 2 * kWarp);
static_assert(Workspace::kMostStamps <= kThreads);

/// About as many as a large GPU runs at once.
constexpr int64_t kMostJudgeCtas = 264;
/// These wait for the items of others, but only for those that a running CTA has claimed.
constexpr int64_t kMostScoringCtas = 64;
constexpr unsigned kPollNanoseconds = 100;

struct JudgeParams {
  Ticket ticket;
  Operands operands;
  Position origin;
  Workspace workspace;
  Outbox outbox;
  Drift drift;
  /// No device has the memory for a workspace of 2^32 chunks of patches.
  uint32_t patch_rows;
  uint32_t patch_cols;
  uint32_t first_patch;
  uint32_t chunks;
  uint32_t items;
  uint32_t scoring_ctas;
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
  uint32_t item;
  alignas(Report) std::byte report[sizeof(Report)];
};

/// Returns once the word has this value, and then sees what its writer had written.
template <typename Word>
__device__ __forceinline__ void await_value(const Word* word, Word value) {
  while (*static_cast<const volatile Word*>(word) != value) __nanosleep(kPollNanoseconds);
  __threadfence();
}

__device__ __forceinline__ void await_operand_sums(const Workspace& workspace) {
  if (workspace.stamp == 0) return await_previous_kernel();
  if (static_cast<int>(threadIdx.x) < workspace.stamping_ctas)
    await_value(workspace.stamps + threadIdx.x, workspace.stamp);
  __syncthreads();
}

/// The first block of a quarter of a patch, counted in blocks.
__device__ __forceinline__ Position corner_of(const JudgeParams& p, uint32_t patch, int quarter) {
  return {patch / (p.patch_rows * p.patch_cols),
          patch / p.patch_cols % p.patch_rows * kPatchSide + quarter / 2 * kQuarterSide,
          patch % p.patch_cols * kPatchSide + quarter % 2 * kQuarterSide};
}

/// Leaves each warp's totals in shared memory.
__device__ __forceinline__ void multiply_bands(const Workspace& workspace, const Drift& drift,
                                               Position corner, uint32_t chunk,
                                               JudgeShared& shared) {
  const int rows = least(kQuarterSide, workspace.block_rows - corner.row);
  const int cols = least(kQuarterSide, workspace.block_cols - corner.col);
  const int64_t k = chunk * workspace.chunk;
  const auto* a_bands =
      reinterpret_cast<const double2*>(workspace.a_band(corner.batch, corner.row) + k);
  const auto* b_bands =
      reinterpret_cast<const double2*>(workspace.b_band(corner.batch, corner.col) + k);
  const int64_t pitch = workspace.depth / 2;
  const int pairs = rows > 0 && cols > 0 ? least(workspace.chunk, workspace.depth - k) / 2 : 0;

  double sums[2 * kQuarterBlocks] = {};  // Each block's value, then its energy.
#pragma unroll 1
  for (int pair = threadIdx.x % kTeam; pair < pairs; pair += kTeam) {
    const double gain = drift.gain(static_cast<double>(k + 2 * pair));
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
        sums[2 * i] = fma(term, gain, sums[2 * i]);
        sums[2 * i + 1] = fma(term, term, sums[2 * i + 1]);
      }
    }
  }
  const int lane = threadIdx.x % kWarp;
  fold_lanes<kWarp / 2, 1, kWarp>(sums, lane);
  shared.totals[threadIdx.x / kWarp][lane] = sums[0];
}

__device__ __forceinline__ void take_item(const JudgeParams& p, uint32_t item,
                                          JudgeShared& shared) {
  const Workspace& workspace = p.workspace;
  const uint32_t chunk = item % p.chunks;
  const int team = threadIdx.x / kTeam;
  const Position corner = corner_of(p, p.first_patch + item / p.chunks, team);
  multiply_bands(workspace, p.drift, corner, chunk, shared);
  __syncthreads();

  const int block = threadIdx.x % kTeam;
  const int64_t row = corner.row + block / kQuarterSide;
  const int64_t col = corner.col + block % kQuarterSide;
  if (block >= kQuarterBlocks || row >= workspace.block_rows || col >= workspace.block_cols) return;
  const auto total = [&](int i) {
    return shared.totals[2 * team][i] + shared.totals[2 * team + 1][i];
  };
  const int64_t index = workspace.index_of(corner.batch, row, col);
  workspace.chunk_sums[chunk * p.operands.out.blocks() + index] = {total(2 * block),
                                                                   total(2 * block + 1)};
}

/// Returns once every item is claimed and, in a scoring CTA, finished.
__device__ __forceinline__ void take_items(const JudgeParams& p, JudgeShared& shared) {
  JudgeCounters& counters = *p.workspace.counters;
  uint32_t taken = 0;
  for (;; ++taken) {
    if (threadIdx.x == 0) shared.item = atomicAdd(&counters.claimed_items, 1U);
    __syncthreads();
    const uint32_t item = shared.item;
    if (item >= p.items) break;
    take_item(p, item, shared);
  }
  if (threadIdx.x == 0 && taken != 0) {
    __threadfence();
    atomicAdd(&counters.finished_items, taken);
  }
  if (threadIdx.x == 0 && blockIdx.x < p.scoring_ctas)
    await_value(&counters.finished_items, p.items);
  __syncthreads();
}

/// The chunks are added in order, so the bits do not depend on which CTA took which.
__device__ __forceinline__ Sum product_of(const JudgeParams& p, int64_t block) {
  Sum product;
#pragma unroll 8
  for (uint32_t chunk = 0; chunk < p.chunks; ++chunk) {
    const Sum part = p.workspace.chunk_sums[chunk * p.operands.out.blocks() + block];
    product.value += part.value;
    product.energy += part.energy;
  }
  return product;
}

/// Highest for the first of the blocks with the highest score.
__device__ __forceinline__ unsigned long long rank_of(double score, int64_t block) {
  const uint32_t bits = bits_as<uint32_t>(static_cast<float>(fmax(score, 0.0)));
  return uint64_t{bits} << 32 | ~static_cast<uint32_t>(block);
}

/// Says whether any of this warp's blocks calls for a report.
__device__ __forceinline__ bool score_blocks(const JudgeParams& p) {
  const Workspace& workspace = p.workspace;
  JudgeCounters& counters = *workspace.counters;
  Tolerance tolerance = p.ticket.tolerance;
  if (workspace.draw != nullptr) tolerance.widen(workspace.draw->widening);
  bool notable = p.peak != nullptr;
  unsigned long long worst = 0;
  for (int64_t block = thread_in_grid(); block < p.operands.out.blocks();
       block += p.scoring_ctas * kThreads) {
    const Sum product = product_of(p, block);
    await_previous_kernel();
    BlockRecord record = workspace.records[block];
    record.sums.product = product;
    record.score = score(record.sums, tolerance, record.store_differs);
    workspace.records[block] = record;
    if (record.score > 1) atomicAdd(&counters.flagged_blocks, 1U);
    if (record.score == kNotJudged) atomicAdd(&counters.unjudged_blocks, 1ULL);
    notable |= record.score > 1 || record.score == kNotJudged;
    worst = std::max(worst, rank_of(record.score, block));
  }
  await_previous_kernel();
  if (warp_sum(notable ? 1U : 0U) == 0) return false;
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    worst = std::max(worst, __shfl_xor_sync(kAllLanes, worst, distance));
  if (threadIdx.x % kWarp == 0) atomicMax(&counters.worst, worst);
  return true;
}

/// True in the last scoring CTA to get here if any had something to say, which it then sees.
__device__ __forceinline__ bool must_report(const JudgeParams& p, bool notable) {
  constexpr uint32_t kNotable = 1 << 16;
  const uint32_t mine = __syncthreads_or(notable) != 0 ? kNotable + 1 : 1;
  bool must = false;
  if (threadIdx.x == 0) {
    if (mine > kNotable) __threadfence();
    const uint32_t all = atomicAdd(&p.workspace.counters->finished_ctas, mine) + mine;
    const bool last = all % kNotable == p.scoring_ctas;
    if (last && p.workspace.draw != nullptr) p.workspace.draw->stop_clock();
    must = last && all > kNotable;
    if (must) __threadfence();
  }
  return __syncthreads_or(must) != 0;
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
  if (threadIdx.x == 0) {
    const int64_t block = p.workspace.index_of(at.batch, at.row / kBlock, at.col / kBlock);
    const BlockRecord& record = p.workspace.records[block];
    p.inspection->sums = record.sums;
    p.inspection->sums.product = product_of(p, block);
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
  await_operand_sums(p.workspace);
  if (!is_drawn(p.workspace.draw)) {
    if (thread_in_grid() == 0) p.workspace.draw->stop_clock();
    return;
  }
  take_items(p, shared);
  if (blockIdx.x >= p.scoring_ctas) return;
  if (p.inspection != nullptr) return inspect(p);
  if (!must_report(p, score_blocks(p))) return;

  const JudgeCounters& counters = *p.workspace.counters;
  const int64_t worst = ~static_cast<uint32_t>(counters.worst);
  if (threadIdx.x == 0 && counters.unjudged_blocks != 0)
    p.outbox.count(SensorId::kMatmul, Tally::kNonFinite, counters.unjudged_blocks);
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
  p.drift = {job.ticket.arithmetic, job.operands.a.cols};
  p.peak = job.peak;
  p.patch_rows = ceil_div(workspace.block_rows, kPatchSide);
  p.patch_cols = ceil_div(workspace.block_cols, kPatchSide);
  p.chunks = workspace.chunks();
  p.items = job.operands.out.batch * p.patch_rows * p.patch_cols * p.chunks;
  p.scoring_ctas = least(ceil_div(job.operands.out.blocks(), kThreads), kMostScoringCtas);
  if (job.goal == Job::Goal::kInspect) {
    constexpr int kSpan = kPatchSide * kBlock;
    const Position at{job.inspected.batch - job.origin.batch, job.inspected.row - job.origin.row,
                      job.inspected.col - job.origin.col};
    p.inspected = at;
    p.inspection = job.inspection;
    p.first_patch = (at.batch * p.patch_rows + at.row / kSpan) * p.patch_cols + at.col / kSpan;
    p.items = p.chunks;
    p.scoring_ctas = 1;
  }
  launch_grid(judge_kernel, least(p.items, kMostJudgeCtas), stream, p, starts_early);
}

}  // namespace aegis::gpu
