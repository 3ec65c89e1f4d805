// The forward pass: a persistent kernel in which one thread takes tiles of queries and loads their
// operands, and two warpgroups compute.
//
// A warpgroup starts Q K^T of one tile of keys together with P V of the one before, and takes the
// softmax while P V runs. The two take turns at that, so that the tensor cores always have work.
// Keys go from last to first, which leaves the first step as the only one with a mask.
#pragma once

#include "backend/cuda/scores/input_prints.cuh"
#include "backend/cuda/scores/softmax.cuh"

namespace aegis::gpu::flash::forward {

/// K and V share one ring, in the order of their use.
inline constexpr int kStages = 5;

/// What the computing warps know of a tile.
struct Work {
  int steps;  ///< Zero when there are no more tiles.
  int first_query;
  int rows;
  int keys;
  int head;
  int matrix;
  Origin origin;
  float* lse;
  uint64_t* print;  ///< Null if the group is not drawn.
};

template <int kWidth>
struct Shared {
  using Operand = Matrix<kTile, kWidth>;

  Operand q;
  Operand stages[kStages];
  Operand out;
  /// By the parity of `q_loaded`, since a tile's end overlaps the next tile's loads.
  Work work[2];
  InputWeights<kWidth> input_weights;

  hopper::Barrier q_loaded;
  hopper::Barrier q_used;
  hopper::Barrier loaded[kStages];
  hopper::Barrier used[kStages];
  hopper::Barrier turn[2];  ///< From the other warpgroup, once it has started its products.
  hopper::Barrier finished;

  __device__ __forceinline__ void init() {
    q_loaded.init(1);
    q_used.init(kComputeWarps);
    for (hopper::Barrier& barrier : loaded) barrier.init(1);
    for (hopper::Barrier& barrier : used) barrier.init(kComputeWarps);
    for (hopper::Barrier& barrier : turn) barrier.init(kComputeWarps / 2);
    finished.init(kComputeWarps);
    hopper::fence_for_copies();
  }
};
static_assert(sizeof(Shared<128>) <= kSharedBytes);

__device__ __forceinline__ Work work_for(const scores::Forward& call, const Tile& tile) {
  const Problem& problem = call.problem;
  const Group& group = tile.group;
  const int64_t seen = call.causal() ? least(group.keys, tile.first + kTile) : group.keys;
  return {static_cast<int>(ceil_div(seen, kTile)),
          tile.first,
          tile.rows,
          static_cast<int>(group.keys),
          tile.head,
          static_cast<int>(group.sequence * problem.heads) + tile.head,
          Origin::of(problem, group, false),
          static_cast<float*>(problem.parts[attention::kLse].data) +
              tile.offset(problem, attention::kLse),
          call.draw.picks(tile.group_index) ? call.ledger.scores + tile.slot : nullptr};
}

template <int kWidth>
__device__ __forceinline__ void load(const ForwardParams& p, Shared<kWidth>& shared) {
  constexpr int kBytes = Shared<kWidth>::Operand::kBytes;
  Cursor<kStages> cursor;
  uint32_t parity = 0;
  for (auto turn = static_cast<int>(blockIdx.x); turn < p.schedule.turns();
       turn = static_cast<int>(gridDim.x) + atomicAdd(p.turns_taken, 1)) {
    const Tile tile = p.schedule.tile(p.call.problem, turn);
    if (tile.rows == 0) continue;
    const Work work = work_for(p.call, tile);
    const Origin keys = Origin::of(p.call.problem, tile.group, true);
    const auto load_stage = [&](const CUtensorMap& map, int step) {
      const auto [stage, phase] = cursor.advance();
      shared.used[stage].wait(phase ^ 1);
      shared.loaded[stage].arrive_expecting(kBytes);
      shared.stages[stage].load(map, keys, static_cast<int>(tile.group.kv_head), step * kTile,
                                shared.loaded[stage]);
    };
    load_stage(p.k, work.steps - 1);
    shared.q_used.wait(parity ^ 1);
    shared.work[parity] = work;
    shared.q_loaded.arrive_expecting(kBytes);
    shared.q.load(p.q, work.origin, work.head, work.first_query, shared.q_loaded);
    parity ^= 1;
#pragma unroll 1
    for (int step = work.steps - 1; step >= 0; --step) {
      if (step > 0) load_stage(p.k, step - 1);
      load_stage(p.v, step);
    }
  }
  shared.q_used.wait(parity ^ 1);
  shared.work[parity].steps = 0;
  shared.q_loaded.arrive();
  shared.finished.wait(0);
}

/// A computing thread's state across tiles.
template <DType kType, int kWidth, bool kDrill>
class Computer {
 public:
  __device__ __forceinline__ Computer(const ForwardParams& p, Shared<kWidth>& shared, Thread thread)
      : p_(p), shared_(shared), thread_(thread), turn_parity_(thread.warpgroup() ^ 1) {}

  __device__ __forceinline__ void run() {
    const uint64_t weights[] = {Print<Axis::kKey>::row_weight(thread_.row(0), thread_),
                                Print<Axis::kKey>::row_weight(thread_.row(1), thread_)};
    for (uint32_t parity = 0;; parity ^= 1) {
      shared_.q_loaded.wait_unwatched(parity);
      const Work& work = shared_.work[parity];
      if (work.steps == 0) break;
      float out[kWidth / 2] = {};
      Softmax softmax;
      attend(work, out, softmax);
      finish(work, out, softmax);
      if (work.print == nullptr) continue;
      const uint64_t total =
          sum_prints(softmax.print.total(thread_.row(0) < work.rows ? weights[0] : 0,
                                         thread_.row(1) < work.rows ? weights[1] : 0));
      if (thread_.lane == 0) hopper::add_word(work.print, total);
    }
    Thread::wait_for_stores();
    thread_.arrive(shared_.finished);
  }

 private:
  using Scores = float[kTile / 2];
  using Out = float[kWidth / 2];

  /// Waits for the next tile of K or V.
  __device__ __forceinline__ int next_stage() {
    const auto [stage, parity] = cursor_.advance();
    shared_.loaded[stage].wait_unwatched(parity);
    return stage;
  }

  [[nodiscard]] __device__ __forceinline__ Mask mask_of(const Work& work, int step) const {
    Mask mask{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = work.first_query + thread_.row(half);
      const int end = p_.call.causal() && own < work.keys ? own + 1 : work.keys;
      mask.rows[half] = Mask::before(end - step * kTile, thread_);
    }
    return mask;
  }

  /// For once Q K^T has been waited for.
  __device__ __forceinline__ void take_scores(Scores& scores, const Work& work, int step,
                                              int stage) {
    hopper::pin(scores);
    thread_.arrive(shared_.used[stage]);
    if (step == 0) thread_.arrive(shared_.q_used);
    if constexpr (kDrill) {
      apply(p_.call.strike, Target::kScores, scores, {work.matrix, work.first_query, step * kTile},
            thread_);
    }
  }

  __device__ __forceinline__ void attend(const Work& work, Out& out, Softmax& softmax) {
    const bool printed = uniform_of(work.print != nullptr ? 1 : 0) != 0;
    int step = uniform_of(work.steps) - 1;
    const RowsInShared<kType, kWidth> q(shared_.q, thread_);
    Scores scores;
    uint32_t weights[kTile / 4];

    int k = next_stage();
    start_dot_products(scores, q, shared_.stages[k]);
    hopper::wait_for_mmas<0>();
    take_scores(scores, work, step, k);
    const Mask mask = mask_of(work, step);
    if (printed) {
      mask.hide(scores, 0);
      softmax.print.add(scores);
    }
    mask.hide(scores, -INFINITY);
    softmax.add<false>(scores, p_.scale_log2);
    round_all<kType>(scores, weights);

#pragma unroll 1
    while (--step >= 0) {
      hopper::pin(out);
      hopper::pin(weights);
      k = next_stage();
      shared_.turn[thread_.warpgroup()].wait_unwatched(turn_parity_);
      turn_parity_ ^= 1;
      start_dot_products(scores, q, shared_.stages[k]);
      const int v = next_stage();
      start_adding<kType, kTile>(out, weights, shared_.stages[v]);
      thread_.arrive(shared_.turn[thread_.warpgroup() ^ 1]);

      hopper::wait_for_mmas<1>();
      take_scores(scores, work, step, k);
      if (printed) {
        softmax.add<true>(scores, p_.scale_log2);
      } else {
        softmax.add<false>(scores, p_.scale_log2);
      }
      hopper::pin(scores);

      hopper::wait_for_mmas<0>();
      hopper::pin(out);
      thread_.arrive(shared_.used[v]);
      round_all<kType>(scores, weights);
      softmax.rescale(out);
    }

    hopper::pin(out);
    hopper::pin(weights);
    const int v = next_stage();
    start_adding<kType, kTile>(out, weights, shared_.stages[v]);
    softmax.close();
    hopper::wait_for_mmas<0>();
    hopper::pin(out);
    thread_.arrive(shared_.used[v]);
  }

  /// Each warp stores its own rows, so none waits for another.
  __device__ __forceinline__ void finish(const Work& work, Out& out, const Softmax& softmax) {
    softmax.rescale(out);
    if constexpr (kDrill)
      apply(p_.call.strike, Target::kO, out, {work.matrix, work.first_query, 0}, thread_);
    uint32_t words[kWidth / 4];
    round_all<kType>(out, words);
    Thread::wait_for_stores();
    shared_.out.write(words, thread_);
    Thread::publish();
    if (thread_.warp * kWarpRows < work.rows && hopper::elected())
      shared_.out.store(p_.out, work.origin, work.head, work.first_query, thread_.warp);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (thread_.first_col() == 0 && thread_.row(half) < work.rows)
        work.lse[thread_.row(half)] = softmax.lse(half);
    }
  }

  const ForwardParams& p_;
  Shared<kWidth>& shared_;
  Thread thread_;
  Cursor<kStages> cursor_;
  uint32_t turn_parity_;
};

template <DType kType, int kWidth, bool kDrill>
__global__ __launch_bounds__(kCtaThreads, 1) void kernel(const __grid_constant__ ForwardParams p) {
  auto& shared = *static_cast<Shared<kWidth>*>(hopper::shared_memory());
  const Thread thread = this_thread();
  if (threadIdx.x == kCtaThreads - 1) shared.init();
  shared.input_weights.init();
  await_previous_kernel();
  __syncthreads();
  if (thread.warp < 0) {
    hopper::lower_registers<56>();
    if (thread.warp == -1) {
      if (hopper::elected()) load(p, shared);
    } else if (p.call.draw.any()) {
      print_inputs(p, shared.input_weights, thread.warp + 1 + kSpareWarps, thread.lane);
    }
  } else {
    hopper::raise_registers<224>();
    Computer<kType, kWidth, kDrill>(p, shared, thread).run();
  }
}

template <bool kDrill>
ForwardKernel kernel_for(Variant variant) {
  return variant.select(
      [](auto type, auto width) -> ForwardKernel { return kernel<type(), width(), kDrill>; });
}

}  // namespace aegis::gpu::flash::forward
