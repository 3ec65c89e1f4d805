// The backward kernel's shared memory, the walk over queries, and the thread that loads them.
#pragma once

#include "backend/cuda/scores/scores.cuh"

namespace aegis::gpu::flash::backward {

inline constexpr int kStages = 2;

/// What a CTA knows of its tile of keys.
struct Work {
  Group group;
  int group_index;
  int first_key;
  int rows;
  int heads;       ///< Query heads in the group.
  int first_head;  ///< This CTA takes those from here to `end_head`.
  int end_head;
  int first_slot;
  int last_query;  ///< Where the first step's queries start.
  int steps;
  Origin query_origin;
  Origin key_origin;
  bool drawn;

  __device__ __forceinline__ Work(const scores::Backward& call, const Tile& tile, int step, int way,
                                  int ways)
      : group(tile.group),
        group_index(tile.group_index),
        first_key(tile.first),
        rows(tile.rows),
        heads(static_cast<int>(call.problem.heads) / static_cast<int>(call.problem.kv_heads)),
        first_head(heads * way / ways),
        end_head(heads * (way + 1) / ways),
        first_slot(tile.slot),
        last_query(static_cast<int>(group.queries - 1) / step * step),
        // Keys that no query sees take masked steps, which make their gradients zero.
        steps((end_head - first_head) *
              (std::max(last_query - (call.causal() ? first_key : 0), 0) / step + 1)),
        query_origin(Origin::of(call.problem, group, false)),
        key_origin(Origin::of(call.problem, group, true)),
        drawn(call.draw.picks(group_index)) {}
};

/// Comes with each stage, so that the computing warps keep no position in their registers.
struct Step {
  int query;  ///< The first.
  int head;   ///< In the group.
  int row;    ///< That query's in the workspace.
  int masked;
};

template <int kWidth>
struct Shared {
  static constexpr int kQueries = step_queries(kWidth);

  struct Buffers {
    Matrix<kQueries, kWidth> q[kStages];
    Matrix<kQueries, kWidth> grad_out[kStages];
    /// dS^T. A warp may write the next step's while the other warpgroup still reads this one's.
    Matrix<kTile, kQueries> grad_scores[kStages];
    float4 grad_q[kComputeWarps][kPieceFloats / 4];
  };
  /// For the sums over keys, which the accumulators hold across warps.
  struct Results {
    float grad_k[kTile * kWidth];
    float grad_v[kTile * kWidth];
  };

  /// In the end, the rounded dK and dV.
  Matrix<kTile, kWidth> k;
  Matrix<kTile, kWidth> v;
  union {
    Buffers buffers;
    Results results;
  };
  float4 statistics[kStages][kStatistics * kQueries / 4];
  ulonglong2 row_weights[kComputeThreads];  ///< Of the fingerprint. The registers have no room.
  Step steps[kStages];
  Work work;
  int earlier_arrivals;  ///< Of the CTAs that share the tile.

  hopper::Barrier keys_loaded;
  hopper::Barrier loaded[kStages];
  hopper::Barrier used[kStages];
  hopper::Barrier meeting;  ///< Of the computing warps: once in each step, and then for the end.
  hopper::Barrier finished;

  __device__ __forceinline__ void init() {
    keys_loaded.init(1);
    for (hopper::Barrier& barrier : loaded) barrier.init(1);
    for (hopper::Barrier& barrier : used) barrier.init(kComputeWarps);
    meeting.init(kComputeWarps);
    finished.init(kComputeWarps);
    hopper::fence_for_copies();
  }
};
static_assert(sizeof(Shared<64>) <= kSharedBytes && sizeof(Shared<128>) <= kSharedBytes);

/// Steps go through the CTA's heads, and from the last queries to the first. CTAs that start
/// together thus read the same Q and dO, and add to the same dQ, at about the same time.
template <int kWidth>
__device__ __forceinline__ void load(const BackwardParams& p, Shared<kWidth>& shared) {
  constexpr int kQueries = Shared<kWidth>::kQueries;
  const Work& work = shared.work;
  const auto kv_head = static_cast<int>(work.group.kv_head);
  shared.keys_loaded.arrive_expecting(sizeof shared.k + sizeof shared.v);
  shared.k.load(p.k, work.key_origin, kv_head, work.first_key, shared.keys_loaded);
  shared.v.load(p.v, work.key_origin, kv_head, work.first_key, shared.keys_loaded);

  Cursor<kStages> cursor;
  Step step{work.last_query, work.first_head, 0, 0};
#pragma unroll 1
  for (int left = work.steps; left > 0; --left) {
    const auto [stage, parity] = cursor.advance();
    step.row = (work.first_slot + step.head * p.slots_per_head) * kTile + step.query;
    step.masked = work.rows < kTile || step.query + kQueries > work.group.queries ||
                  (p.call.causal() && step.query < work.first_key + kTile);
    shared.used[stage].wait(parity ^ 1);
    shared.steps[stage] = step;

    hopper::Barrier& loaded = shared.loaded[stage];
    const int head = kv_head * work.heads + step.head;
    loaded.arrive_expecting(2 * sizeof shared.buffers.q[0] + sizeof shared.statistics[0]);
    shared.buffers.q[stage].load(p.q, work.query_origin, head, step.query, loaded);
    shared.buffers.grad_out[stage].load(p.grad_out, work.query_origin, head, step.query, loaded);
    hopper::load_bytes(shared.statistics[stage],
                       p.workspace.statistics + int64_t{step.row} * kStatistics,
                       sizeof shared.statistics[0], loaded);
    if (++step.head == work.end_head) step = {step.query - kQueries, work.first_head, 0, 0};
  }
  shared.finished.wait(0);
}

}  // namespace aegis::gpu::flash::backward
