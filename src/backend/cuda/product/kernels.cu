// A check is three launches: a warp for each square of the operands, a warp for each tile, and one
// CTA that picks the worst tile. Each finds the groups in device memory, so the grids depend on the
// shapes alone.
#include <algorithm>

#include "backend/cuda/graphs/weights.h"
#include "backend/cuda/matmul/strip_sum.cuh"
#include "backend/cuda/product/square_sums.cuh"
#include "sensors/product/evidence.h"

namespace aegis {
namespace gpu {
namespace {

constexpr int kWarps = kThreads / kWarp;

struct ProductParams {
  ProductJob job;
  /// In a CUDA graph: the weights for every draw.
  const Weights* all_weights;
  int64_t slices;
  int64_t squares;
  int64_t tiles;

  [[nodiscard]] __device__ float* band_sums(Split side, int64_t band, int64_t slice) const {
    return static_cast<float*>(job.band_sums) +
           (job.ticket.problem.band_index(side, band) * slices + slice) * kBlock;
  }
};

struct FactorPair {
  Factor to;
  Factor from;
};

/// Shared memory cannot have a constructor.
template <typename Value>
struct Uninitialised {
  alignas(Value) std::byte bytes[sizeof(Value)];

  __device__ Value& operator*() { return *reinterpret_cast<Value*>(bytes); }
};

struct BothWeights {
  Weights rows;
  Weights cols;
};

/// Parameters are read one address at a time, so the weights move to shared memory, four at once.
__device__ __forceinline__ void share_weights(const ProductParams& p, BothWeights& shared) {
  if (threadIdx.x < 2 * kWarp) {
    const bool rows = threadIdx.x < kWarp;
    const Weights* weights = rows ? &p.job.row_weights : &p.job.col_weights;
    if (const Draw* draw = p.job.draw)
      weights = p.all_weights + (rows ? row_draw(draw->bits) : col_draw(draw->bits)) % kWeightDraws;
    reinterpret_cast<float4*>((rows ? shared.rows : shared.cols).values)[lane_in_warp()] =
        reinterpret_cast<const float4*>(weights->values)[lane_in_warp()];
  }
  __syncthreads();
}

__device__ int64_t warp_in_grid() { return thread_in_grid() / kWarp; }
__device__ int64_t warps_in_grid() { return threads_in_grid() / kWarp; }

/// With the registers of two CTAs to an SM, the kernel spills on compute capability 12.
#if __CUDA_ARCH__ >= 1200
constexpr int kBandCtasPerSm = 1;
#else
constexpr int kBandCtasPerSm = 2;
#endif

__global__ void __launch_bounds__(kThreads, kBandCtasPerSm)
    product_bands_kernel(const __grid_constant__ ProductParams p) {
  __shared__ BothWeights weights;
  __shared__ float factors[kWarps][kBlock];
  if (!is_drawn(p.job.draw)) return;
  if (thread_in_grid() == 0) *p.job.remarkable = p.job.inspection != nullptr ? 1 : 0;
  share_weights(p, weights);
  const ProductProblem& problem = p.job.ticket.problem;
  const int64_t left_bands = problem.bands(Split::kRows);
#pragma unroll 1
  for (int64_t item = warp_in_grid(); item < p.squares; item += warps_in_grid()) {
    const int64_t index = item / p.slices;
    const int64_t slot = item % p.slices;
    const bool left = index < left_bands;
    const Split side = left ? Split::kRows : Split::kCols;
    const int64_t band = left ? index : index - left_bands;
    const Stretch lines = problem.band(side, band);
    const Stretch depth = problem.slice(slot);
    if (lines.count <= 0 || depth.count <= 0) continue;
    const int64_t group = problem.split == Split::kDepth ? depth.group : lines.group;
    sum_square(
        problem.factor(side).part({group, lines.first, depth.first}, lines.count, depth.count),
        left ? weights.rows : weights.cols, factors[threadIdx.x / kWarp],
        p.band_sums(side, band, slot));
  }
}

/// Of the two bands' products, over the tile's depth.
__device__ __forceinline__ Sum multiply_bands(const ProductParams& p, const Tile& tile) {
  constexpr int kAhead = 4;
  constexpr double kBothHeadrooms = 1 / (double{kBandHeadroom} * kBandHeadroom);
  const int64_t first = p.job.ticket.problem.first_slice(tile);
  const int64_t slices = ceil_div(tile.depth.count, kBlock);
  const auto* a = reinterpret_cast<const float4*>(p.band_sums(Split::kRows, tile.a_band, first));
  const auto* b = reinterpret_cast<const float4*>(p.band_sums(Split::kCols, tile.b_band, first));
  Sum sum;
  const auto add = [&](double left, double right) {
    const double term = left * right;
    sum.value += term;
    sum.energy = fma(term, term, sum.energy);
  };
#pragma unroll 1
  for (int64_t slice = 0; slice < slices; slice += kAhead) {
    float4 left[kAhead] = {};
    float4 right[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (slice + i >= slices) continue;
      left[i] = a[(slice + i) * kWarp + lane_in_warp()];
      right[i] = b[(slice + i) * kWarp + lane_in_warp()];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      add(left[i].x, right[i].x);
      add(left[i].y, right[i].y);
      add(left[i].z, right[i].z);
      add(left[i].w, right[i].w);
    }
  }
  return warp_sum(Sum{sum.value * kBothHeadrooms, sum.energy * kBothHeadrooms * kBothHeadrooms});
}

__device__ __forceinline__ Sum weigh_block(Matrices block, const BothWeights& both) {
  constexpr int kLines = kBlock / kRowsPerWarp;
  const bool turned = column_major(block);
  if (turned) block = block.transposed();
  const StripWeights weights{(turned ? both.cols : both.rows).values + row_of_lane(), kRowsPerWarp,
                             (turned ? both.rows : both.cols).values + col_of_lane()};
  return warp_sum(with_type(block.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    const Strip<kType> strip(block, {0, row_of_lane(), col_of_lane()}, kRowsPerWarp, kLines);
    return strip_sum<kType, kLines>(strip, weights);
  }));
}

__global__ void __launch_bounds__(kThreads, 2)
    product_tiles_kernel(const __grid_constant__ ProductParams p) {
  __shared__ BothWeights weights;
  const ProductJob& job = p.job;
  if (!is_drawn(job.draw)) return;
  share_weights(p, weights);
  const ProductProblem& problem = job.ticket.problem;
#pragma unroll 1
  for (int64_t slot = warp_in_grid(); slot < p.tiles; slot += warps_in_grid()) {
    const Tile tile = problem.tile(slot);
    const bool keeps_record = lane_in_warp() == 0;
    TileRecord& record = job.records[slot];
    if (keeps_record) record = {{}, 0, tile.exists()};
    if (!tile.exists()) continue;
    const Sum product = multiply_bands(p, tile);
    if (keeps_record) record.sums.product = product;
#pragma unroll 1
    for (int part = 0; part < (problem.addend.present() ? 2 : 1); ++part) {
      const Matrices& whole = part == 0 ? problem.out : problem.addend;
      const Sum sum = weigh_block(problem.block_of(whole, tile), weights);
      if (keeps_record) (part == 0 ? record.sums.stored : record.sums.addend) = sum;
    }
    if (!keeps_record) continue;
    Tolerance tolerance = job.ticket.tolerance;
    if (job.draw != nullptr) tolerance.widen(job.draw->widening);
    record.score = score(record.sums, tolerance);
    if (record.score > 1 || record.score == kNotJudged) *job.remarkable = 1;
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    product_judge_kernel(const __grid_constant__ ProductJob job) {
  __shared__ Uninitialised<Standing> standings[kThreads];
  __shared__ Uninitialised<Outbox::Claim> claim;
  if (threadIdx.x == 0 && job.draw != nullptr) job.draw->stop_clock();
  if (!is_drawn(job.draw) || *job.remarkable == 0) return;
  const Share share{threadIdx.x, kThreads};
  *standings[threadIdx.x] = rank_tiles(job, share);
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) (*standings[threadIdx.x]).add(*standings[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) *claim = conclude_job(job, *standings[0]);
  __syncthreads();
  if ((*claim).letter == nullptr) return;
  const ProductProblem& problem = job.ticket.problem;
  if ((*claim).evidence != nullptr)
    copy_evidence(problem, problem.tile((*standings[0]).worst), (*claim).evidence, share);
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) Outbox::post(*claim, flag_for(job, *standings[0]));
}

__global__ void product_copy_kernel(const __grid_constant__ FactorPair pair) {
  copy_factor(pair.to, pair.from, {thread_in_grid(), threads_in_grid()});
}

const KernelLoader kLoader([] {
  preload(product_bands_kernel);
  preload(product_tiles_kernel);
  preload(product_judge_kernel);
  preload(product_copy_kernel);
});

class CudaProductKernels final : public ProductKernels {
 public:
  explicit CudaProductKernels(int index) : context_(index) {}

  [[nodiscard]] size_t band_bytes(const ProductProblem& problem) const override {
    return problem.slices() * kBlock * sizeof(float);
  }

  void run(const ProductJob& job, Stream stream) override {
    const ProductProblem& problem = job.ticket.problem;
    const bool captured = job.draw != nullptr;
    const ProductParams params{job, captured ? all_weights_.get(context_) : nullptr,
                               problem.slices(), problem.all_bands() * problem.slices(),
                               problem.tiles()};
    const auto ctas_for = [&](int64_t warps) {
      return std::clamp<int64_t>(ceil_div(warps, kWarps), 1,
                                 captured ? kEnoughCapturedCtas : kLongestGrid);
    };
    const ContextScope scope(context_);
    launch_grid(product_bands_kernel, ctas_for(params.squares), stream, params);
    launch_grid(product_tiles_kernel, ctas_for(params.tiles), stream, params);
    launch_grid(product_judge_kernel, 1, stream, job);
  }

  void copy(const Factor& to, const Factor& from, Stream stream) override {
    const ContextScope scope(context_);
    launch(product_copy_kernel, ceil_div(from.values.size(), kThreads), stream, {to, from});
  }

 private:
  Context context_;
  DeviceWeights all_weights_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<ProductKernels> make_cuda_product_kernels(int index) {
  return std::make_unique<gpu::CudaProductKernels>(index);
}

}  // namespace aegis
