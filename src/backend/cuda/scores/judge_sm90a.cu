#include "backend/cuda/launch.cuh"
#include "backend/cuda/runs.cuh"
#include "backend/cuda/scores/judge.h"

namespace aegis::gpu::flash {
namespace {

using scores::Assessment;
using scores::Judgement;

/// A CTA for each group.
__global__ void __launch_bounds__(kThreads, 1) assess_kernel(const __grid_constant__ Judgement p) {
  alignas(Assessment) __shared__ std::byte memory[kThreads * sizeof(Assessment)];
  auto* parts = reinterpret_cast<Assessment*>(memory);
  const auto thread = static_cast<int>(threadIdx.x);
  await_previous_kernel();
  admit_next_kernel();
  parts[thread] = scores::assess(p, blockIdx.x, thread, kThreads);
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) parts[thread].merge(parts[thread + half]);
  }
  if (thread == 0) p.assessments[blockIdx.x] = scores::qualify(p, blockIdx.x, parts[0]);
}

/// One CTA, which leaves at once if no group is flagged.
__global__ void __launch_bounds__(kThreads, 1) flag_kernel(const __grid_constant__ Judgement p) {
  alignas(scores::Flag) __shared__ std::byte memory[sizeof(scores::Flag)];
  __shared__ std::byte* evidence;
  await_previous_kernel();
  bool any = false;
  for (int64_t i = threadIdx.x; i < p.ticket.problem.groups(); i += kThreads)
    any |= scores::flagged(p, i);
  if (__syncthreads_or(any) == 0) return;

  auto& flag = *reinterpret_cast<scores::Flag*>(memory);
  Outbox::Claim claim;
  if (threadIdx.x == 0) {
    flag = scores::choose(p);
    claim = p.outbox.claim(SensorId::kScores, scores::evidence_bytes(flag));
    evidence = claim.evidence;
  }
  __syncthreads();
  if (evidence != nullptr) {
    const attention::GroupViews source = scores::evidence_of(flag);
    attention::GroupViews copy = source;
    copy.move_to(evidence);
#pragma unroll 1
    for (int part = 0; part < attention::kParts; ++part) {
      if (source[part].present()) copy_share(copy[part], source[part], threadIdx.x, kThreads);
    }
  }
  __threadfence_system();
  __syncthreads();
  if (claim.letter != nullptr) Outbox::post(claim, flag);
}

}  // namespace

void load_judge_kernels() {
  preload(assess_kernel);
  preload(flag_kernel);
}

void launch_judge(const Judgement& judgement, Stream stream) {
  launch_grid(assess_kernel, judgement.ticket.problem.groups(), stream, judgement, true);
  launch_grid(flag_kernel, 1, stream, judgement, true);
}

}  // namespace aegis::gpu::flash
