// The backward pass. A CTA keeps one tile of K and V, and walks over the queries of all the heads
// that share them, or its part of those, so dK and dV need no atomics. dQ is added to a workspace
// in fp32.
//
// A step works on transposed scores, whose rows are keys. P^T and dS^T are then left operands for
// dV and dK as they lie in the registers, and only dQ needs dS in shared memory. The products are
// ordered so that one is running during each stretch of arithmetic.
#pragma once

#include "backend/cuda/scores/backward_keys.cuh"

namespace aegis::gpu::flash::backward {

template <DType kType, int kWidth, bool kDrill>
class Computer {
 public:
  __device__ __forceinline__ Computer(const BackwardParams& p, Shared<kWidth>& shared,
                                      Thread thread)
      : p_(p), shared_(shared), thread_(thread) {}

  __device__ __forceinline__ void run() {
    const Work& work = shared_.work;
    if (work.drawn) {
      shared_.row_weights[thread_.index()] = {
          Print<Axis::kQuery>::row_weight(work.first_key + thread_.row(0), thread_),
          Print<Axis::kQuery>::row_weight(work.first_key + thread_.row(1), thread_)};
    }
    const bool drawn = uniform_of(work.drawn ? 1 : 0) != 0;
    int steps = uniform_of(work.steps);
    Gradient grad_k = {};
    Gradient grad_v = {};
    shared_.keys_loaded.wait_unwatched(0);
    const Rows k(shared_.k, thread_);
    const Rows v(shared_.v, thread_);
#pragma unroll 1
    do {
      take_step(k, v, grad_k, grad_v, drawn);
      cursor_.advance();
    } while (--steps > 0);
    finish_keys<kType, kWidth, kDrill>(p_, shared_, grad_k, grad_v, cursor_.stage, thread_);
    Thread::wait_for_stores();
    thread_.arrive(shared_.finished);
  }

 private:
  static constexpr int kQueries = step_queries(kWidth);
  /// The registers hold the scores of this many queries at a time.
  static constexpr int kPart = scores::kSpan;

  using Rows =
      std::conditional_t<kWidth == 64, RowsInRegisters<kType, kWidth>, RowsInShared<kType, kWidth>>;
  using Gradient = float[kWidth / 2];
  using Scores = float[kPart / 2];
  using Rounded = uint32_t[kPart / 4];
  using Piece = float[kPieceFloats / kWarp];

  [[nodiscard]] __device__ __forceinline__ const Step& step() const {
    return shared_.steps[cursor_.stage];
  }

  /// Of the query of the thread's `index`th score, in the part that starts at `first` of the step.
  [[nodiscard]] __device__ __forceinline__ float statistic(Statistic which, int first,
                                                           int index) const {
    const int at = statistic_index(first + accumulator_col(0, index), which);
    const float4 four = shared_.statistics[cursor_.stage][at / 4 + thread_.lane % 4];
    return at % 4 == 0 ? four.x : at % 4 == 1 ? four.y : at % 4 == 2 ? four.z : four.w;
  }

  [[nodiscard]] __device__ __forceinline__ Mask mask(int first) const {
    const Work& work = shared_.work;
    const int query = step().query + first;
    const uint32_t present = Mask::before(static_cast<int>(work.group.queries) - query, thread_);
    Mask mask{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = thread_.row(half);
      const int earlier = p_.call.causal() ? work.first_key + row - query : 0;
      mask.rows[half] = present & ~Mask::before(row < work.rows ? earlier : kTile, thread_);
    }
    return mask;
  }

  /// Turns a part's scores into P.
  __device__ __forceinline__ void weigh(Scores& scores, int first, bool masked, bool drawn,
                                        Print<Axis::kQuery>& print) const {
    if constexpr (kDrill) {
      const Work& work = shared_.work;
      const int matrix = work.group_index * work.heads + step().head;
      apply(p_.call.strike, Target::kScores, scores,
            {matrix, step().query + first, work.first_key, true}, thread_);
    }
    const auto minus_lse = [&](int i) { return statistic(kMinusLse, first, i); };
    const auto print_and_exponentiate = [&] {
      print.add(scores);
      exponentiate(scores, p_.scale_log2, minus_lse);
    };
    // Each branch has the exponentials. The fingerprint then issues among them, and no branch
    // joins while the scores are in place, which would cost a move for each.
    if (masked) {
      const Mask visible = mask(first);
      visible.hide(scores, 0);
      print_and_exponentiate();
      visible.hide(scores, 0);
    } else if (drawn) {
      print_and_exponentiate();
    } else {
      exponentiate(scores, p_.scale_log2, minus_lse);
    }
  }

  /// The warp's part of the fingerprint, in a step whose first query has this row in the workspace.
  [[nodiscard]] __device__ __forceinline__ uint64_t total_of(const Print<Axis::kQuery>& print,
                                                             uint32_t row) const {
    const ulonglong2 weights = shared_.row_weights[thread_.index()];
    const uint64_t total = sum_prints(print.total(weights.x, weights.y));
    return kQueries < kTile && row % kTile != 0 ? total * scores::kSpanStep<Axis::kQuery> : total;
  }

  /// Starts dS K, of which each warpgroup makes 64 queries by 64 channels.
  __device__ __forceinline__ void start_grad_q(Piece& piece) const {
    const int col = thread_.warpgroup() * kLine;
    const uint32_t a = shared_.buffers.grad_scores[cursor_.stage].address(0, col % kQueries);
    const uint32_t b = shared_.k.address(0, col % kWidth);
    hopper::begin_mmas();
#pragma unroll
    for (int slice = 0; slice < kTile / kMmaDepth; ++slice) {
      hopper::mma_from_shared<kType, true>(piece, descriptor(a, kTile, true, slice),
                                           descriptor(b, kTile, true, slice), slice > 0);
    }
    hopper::commit_mmas();
  }

  __device__ __forceinline__ void add_grad_q(const Piece& piece, uint32_t row) const {
    float4* staged = shared_.buffers.grad_q[thread_.warp];
    Thread::wait_for_stores();
#pragma unroll
    for (int i = 0; i < kPieceFloats / kWarp; i += 4)
      staged[i / 4 * kWarp + thread_.lane] = {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]};
    Thread::publish();
    if (hopper::elected()) {
      hopper::add_floats(p_.workspace.grad_q + size_t{row} * kWidth + thread_.warp * kPieceFloats,
                         staged, sizeof shared_.buffers.grad_q[0]);
    }
  }

  __device__ __forceinline__ void take_step(const Rows& k, const Rows& v, Gradient& grad_k,
                                            Gradient& grad_v, bool drawn) {
    const int stage = cursor_.stage;
    const auto& q = shared_.buffers.q[stage];
    const auto& grad_out = shared_.buffers.grad_out[stage];
    Print<Axis::kQuery> print;
    Rounded weights;
    Rounded rounded;
    hopper::pin(grad_k);
    hopper::pin(grad_v);
    shared_.loaded[stage].wait_unwatched(cursor_.parity);
    const bool masked = uniform_of(step().masked) != 0;

#pragma unroll
    for (int first = kQueries - kPart; first >= 0; first -= kPart) {
      Scores scores;
      Scores grad_scores;
      start_dot_products(scores, k, q, first);
      start_dot_products(grad_scores, v, grad_out, first);
      hopper::wait_for_mmas<1>();
      hopper::pin(scores);
      weigh(scores, first, masked, drawn, print);
      round_all<kType>(scores, weights);
      hopper::pin(weights);
      start_adding<kType, kPart>(grad_v, weights, grad_out, first);

      hopper::wait_for_mmas<1>();
      hopper::pin(grad_scores);
#pragma unroll
      for (int i = 0; i < kPart / 2; ++i)
        grad_scores[i] = scores[i] * (grad_scores[i] - statistic(kDot, first, i));
      round_all<kType>(grad_scores, rounded);
      hopper::pin(rounded);
      shared_.buffers.grad_scores[stage].write(rounded, thread_, first);
      if (first > 0) start_adding<kType, kPart>(grad_k, rounded, q, first);
    }
    Thread::publish();
    thread_.arrive(shared_.meeting);

    // Half of dK runs during the wait for the other warps' dS, and half while dQ is stored.
    start_adding<kType, kPart / 2>(grad_k, rounded, q);
    shared_.meeting.wait_unwatched(stage);
    Piece piece;
    start_grad_q(piece);
    start_adding<kType, kPart / 2>(grad_k, rounded + kPart / 8, q, kPart / 2);
    const auto row = static_cast<uint32_t>(uniform_of(step().row));
    const uint64_t total = drawn ? total_of(print, row) : 0;
    hopper::wait_for_mmas<1>();
    hopper::pin(piece);
    add_grad_q(piece, row);
    // After the step's fences, which might wait for the atomic.
    if (drawn && hopper::elected()) hopper::add_word(p_.call.scores + row / kTile, total);
    hopper::wait_for_mmas<0>();
    hopper::pin(grad_k);
    hopper::pin(grad_v);
    thread_.arrive(shared_.used[stage]);
  }

  const BackwardParams& p_;
  Shared<kWidth>& shared_;
  Thread thread_;
  /// With two stages, `stage` is also the parity of the step's meeting.
  Cursor<kStages> cursor_;
  static_assert(kStages == 2);
};

template <DType kType, int kWidth, bool kDrill>
__global__ __launch_bounds__(kCtaThreads, 1) void kernel(const __grid_constant__ BackwardParams p) {
  auto& shared = *static_cast<Shared<kWidth>*>(hopper::shared_memory());
  const Thread thread = this_thread();
  await_previous_kernel();
  if (threadIdx.x == kWarp) shared.init();
  if (threadIdx.x == 0) {
    const auto cta = static_cast<int>(blockIdx.x);
    shared.work = Work(p.call, p.schedule.tile(p.call.problem, cta / p.ways), step_queries(kWidth),
                       cta % p.ways, p.ways);
  }
  __syncthreads();
  if (shared.work.rows == 0) return;
  if (thread.warp < 0) {
    hopper::lower_registers<24>();
    if (thread.warp == -1 && hopper::elected()) load(p, shared);
  } else {
    hopper::raise_registers<240>();
    Computer<kType, kWidth, kDrill>(p, shared, thread).run();
  }
}

template <bool kDrill>
BackwardKernel kernel_for(Variant variant) {
  return variant.select(
      [](auto type, auto width) -> BackwardKernel { return kernel<type(), width(), kDrill>; });
}

}  // namespace aegis::gpu::flash::backward
