// The end of a backward CTA: the identities' sums over its keys, and the stores of dK and dV.
#pragma once

#include "backend/cuda/scores/backward_shared.cuh"
#include "backend/cuda/scores/totals.cuh"

namespace aegis::gpu::flash::backward {

/// Swizzled so that neither the accumulators' rows nor a row's channels meet in a bank.
template <int kWidth>
__device__ __forceinline__ int result_index(int row, int channel) {
  return row * kWidth + (channel ^ row % 4 * 8);
}

template <int kWidth>
__device__ __forceinline__ void spread(float* results, const float (&values)[kWidth / 2],
                                       Thread thread) {
#pragma unroll
  for (int i = 0; i < kWidth / 2; i += 2) {
    const int index = result_index<kWidth>(thread.row(half_of(i)), accumulator_col(thread.lane, i));
    *reinterpret_cast<float2*>(results + index) = {values[i], values[i + 1]};
  }
}

/// A thread takes one channel of a band of the keys.
template <DType kType, int kWidth>
__device__ __forceinline__ void sum_keys(const BackwardParams& p, const Shared<kWidth>& shared,
                                         Thread thread) {
  constexpr int kBand = kTile * kWidth / kComputeThreads;
  const Work& work = shared.work;
  const int channel = thread.index() % kWidth;
  const int first = thread.index() / kWidth * kBand;
  const auto visit_key = [&](int row, auto visit) {
    const auto input = [&](const Matrix<kTile, kWidth>& matrix) {
      const std::byte* element = matrix.bytes + element_offset(kTile, row, channel);
      return unpack<kType>(*reinterpret_cast<const uint16_t*>(element), 0);
    };
    const int index = result_index<kWidth>(row, channel);
    visit(input(shared.k), shared.results.grad_k[index], input(shared.v),
          shared.results.grad_v[index]);
  };

  const attention::Weights<float> weights = scores::weights_of(p.call.problem, work.group);
  float sums[attention::kSums] = {};
  const int end = static_cast<int>(least(first + kBand, work.rows));
#pragma unroll 8
  for (int row = first; row < end; ++row) {
    visit_key(row, [&](float k, float dk, float v, float dv) {
      attention::add_key(sums, 1, weights, k, dk, v, dv);
    });
  }
#pragma unroll
  for (int i = 0; i < attention::kSums; ++i)
    add_sum(p.call, work.group_index, i * kWidth + channel, sums[i]);
  if (all_finite(sums)) return;

  uint32_t notes = 0;
#pragma unroll 1
  for (int row = first; row < end; ++row) {
    visit_key(row, [&](float k, float dk, float v, float dv) {
      using attention::note_if_bad;
      notes |= note_if_bad(attention::kK, k) | note_if_bad(attention::kDK, dk) |
               note_if_bad(attention::kV, v) | note_if_bad(attention::kDV, dv);
    });
  }
  add_notes(p.call, work.group_index, notes);
}

/// For CTAs that share a tile. The last to arrive adds up all their gradients, in an order that
/// does not depend on which one it is. The others return false.
template <int kWidth, typename Meet>
__device__ __forceinline__ bool gather_shares(const BackwardParams& p, Shared<kWidth>& shared,
                                              float (&grad_k)[kWidth / 2],
                                              float (&grad_v)[kWidth / 2], Meet meet,
                                              Thread thread) {
  const auto for_each_vector = [&](int cta, auto visit) {
    float4* share = p.workspace.shares + cta * (kWidth / 4 * kComputeThreads) + thread.index();
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      visit(share + 2 * i * kComputeThreads, grad_k + 4 * i);
      visit(share + (2 * i + 1) * kComputeThreads, grad_v + 4 * i);
    }
  };
  const auto cta = static_cast<int>(blockIdx.x);
  const int tile = cta / p.ways;
  for_each_vector(cta, [](float4* stored, float* own) {
    *stored = {own[0], own[1], own[2], own[3]};
    own[0] = own[1] = own[2] = own[3] = 0;
  });
  __threadfence();
  meet();
  if (thread.index() == 0) {
    __threadfence();
    shared.earlier_arrivals = atomicAdd(p.workspace.arrivals + tile, 1);
    __threadfence();
  }
  meet();
  if (shared.earlier_arrivals < p.ways - 1) return false;
#pragma unroll 1
  for (int way = 0; way < p.ways; ++way) {
    for_each_vector(tile * p.ways + way, [](const float4* stored, float* own) {
      const uint4 words = __ldcg(reinterpret_cast<const uint4*>(stored));
      own[0] += bits_as<float>(words.x);
      own[1] += bits_as<float>(words.y);
      own[2] += bits_as<float>(words.z);
      own[3] += bits_as<float>(words.w);
    });
  }
  return true;
}

/// `parity` is that of the next meeting.
template <DType kType, int kWidth, bool kDrill>
__device__ __forceinline__ void finish_keys(const BackwardParams& p, Shared<kWidth>& shared,
                                            float (&grad_k)[kWidth / 2],
                                            float (&grad_v)[kWidth / 2], uint32_t parity,
                                            Thread thread) {
  const Work& work = shared.work;
  const auto meet = [&] {
    __syncwarp();
    thread.arrive(shared.meeting);
    shared.meeting.wait_unwatched(parity);
    parity ^= 1;
  };
  if (p.ways > 1 && !gather_shares(p, shared, grad_k, grad_v, meet, thread)) return;
#pragma unroll
  for (float& value : grad_k) value *= p.scale;
  if constexpr (kDrill) {
    apply(p.call.strike, Target::kDK, grad_k, {work.group_index, work.first_key, 0}, thread);
    apply(p.call.strike, Target::kDV, grad_v, {work.group_index, work.first_key, 0}, thread);
  }
  uint32_t k_words[kWidth / 4];
  uint32_t v_words[kWidth / 4];
  round_all<kType>(grad_k, k_words);
  round_all<kType>(grad_v, v_words);

  if (work.drawn) Thread::wait_for_stores();
  meet();
  if (work.drawn) {
    spread<kWidth>(shared.results.grad_k, grad_k, thread);
    spread<kWidth>(shared.results.grad_v, grad_v, thread);
    meet();
    sum_keys<kType>(p, shared, thread);
    meet();
  }
  shared.k.write(k_words, thread);
  shared.v.write(v_words, thread);
  Thread::publish();
  if (thread.warp * kWarpRows < work.rows && hopper::elected()) {
    const auto head = static_cast<int>(work.group.kv_head);
    shared.k.store(p.grad_k, work.key_origin, head, work.first_key, thread.warp);
    shared.v.store(p.grad_v, work.key_origin, head, work.first_key, thread.warp);
  }
}

}  // namespace aegis::gpu::flash::backward
