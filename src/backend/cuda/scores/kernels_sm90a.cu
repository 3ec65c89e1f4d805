// Fused attention on Hopper: describes a call to the copy engine, and launches its kernels.
#include <algorithm>
#include <stdexcept>

#include "backend/cuda/elementwise.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/scores/judge.h"
#include "backend/cuda/scores/rows.h"

namespace aegis::gpu::flash {
namespace {

using Target = scores::Strike::Target;

/// Keeps the kernels' 32-bit coordinates and turns clear of overflow.
void require_small(const Problem& problem) {
  constexpr int64_t kMostRows = int64_t{1} << 30;
  const int64_t padding = kTile * problem.sequences();
  const int64_t rows = std::max(problem.heads * (problem.batch * problem.queries + padding),
                                problem.kv_heads * (problem.batch * problem.keys + padding));
  if (rows > kMostRows) {
    throw std::invalid_argument("fused attention takes at most 2^30 rows over all heads, not " +
                                std::to_string(rows));
  }
}

/// See `Origin`. A packed tensor's map starts before its memory, at rows that are never named.
CUtensorMap map(const Problem& problem, int part, int box_rows) {
  const Problem::Strided& tensor = problem.parts[part];
  const bool by_key = Problem::by_key(part);
  const auto rows = static_cast<cuuint64_t>(by_key ? problem.keys : problem.queries);
  const auto heads = static_cast<cuuint64_t>(by_key ? problem.kv_heads : problem.heads);
  const auto batch = static_cast<cuuint64_t>(problem.batch);
  const auto stride = [&](int axis, cuuint64_t extent) {
    // An axis of one element still needs a valid stride.
    if (extent == 1) return static_cast<cuuint64_t>(2 * problem.width);
    if (tensor.strides[axis] <= 0)
      throw std::invalid_argument("fused attention needs tensors with positive strides");
    return static_cast<cuuint64_t>(2 * tensor.strides[axis]);
  };
  const bool packed = problem.packed();
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(problem.width), rows, heads,
                                packed ? rows + 1 : batch};
  const cuuint64_t strides[] = {stride(2, rows), stride(1, heads),
                                packed ? stride(2, rows) : stride(0, batch)};
  const uintptr_t start =
      reinterpret_cast<uintptr_t>(tensor.data) - (packed ? rows * strides[0] : 0);
  const cuuint32_t box[] = {kLine, static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t every_element[] = {1, 1, 1, 1};
  CUtensorMap map;
  check(driver().encode_tensor_map(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
            reinterpret_cast<void*>(start),  // NOLINT(performance-no-int-to-ptr)
            extents, strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to the copy engine");
  return map;
}

template <typename Params>
void load_main(void (*kernel)(Params)) {
  preload(kernel);
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                             cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory");
}

template <typename Params>
void launch_main(void (*kernel)(Params), int ctas, Stream stream, const Params& params,
                 bool starts_early) {
  cudaLaunchAttribute attribute = early_start();
  cudaLaunchConfig_t config{};
  config.attrs = &attribute;
  config.numAttrs = starts_early ? 1 : 0;
  config.gridDim = dim3(ctas);
  config.blockDim = dim3(kCtaThreads);
  config.dynamicSmemBytes = kSharedBytes;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, params), "launching fused attention");
}

class HopperKernels final : public scores::Kernels {
 public:
  HopperKernels(Backend& backend, Host& host)
      : backend_(backend),
        host_(host),
        device_(backend.device()),
        sms_(backend.identity().sms),
        context_(device_.index) {
    const RelaxedScope scope(context_);
    for (const Variant variant : kVariants) {
      load_main(forward_kernel(variant));
      load_main(forward_drill_kernel(variant));
      load_main(backward_kernel(variant));
      load_main(backward_drill_kernel(variant));
    }
    preload(grad_q_drill_kernel());
    load_row_kernels();
    load_judge_kernels();
  }

  [[nodiscard]] scores::Arithmetic arithmetic() const override { return kArithmetic; }

  void forward(const scores::Forward& call, Stream stream) override {
    const Problem& problem = call.problem;
    require_small(problem);
    const auto counter = host_.allocate(device_, sizeof(int));
    const ContextScope scope(context_);
    const ForwardParams p{.q = map(problem, attention::kQ, kTile),
                          .k = map(problem, attention::kK, kTile),
                          .v = map(problem, attention::kV, kTile),
                          .out = map(problem, attention::kO, kWarpRows),
                          .call = call,
                          .schedule = {problem, Schedule::Of::kQueries, sms_},
                          .key_schedule = {problem, Schedule::Of::kKeys, sms_},
                          .scale_log2 = static_cast<float>(problem.rule.scale * kLog2E),
                          .turns_taken = static_cast<int*>(counter.get())};
    launch_fill(p.turns_taken, 0, sizeof(int), stream);
    const Target target = call.strike.target;
    const bool drill = target == Target::kScores || target == Target::kO;
    launch_main((drill ? forward_drill_kernel : forward_kernel)(Variant::of(problem)),
                std::min(sms_, p.schedule.turns()), stream, p, may_start_early(stream));
  }

  void backward(const scores::Backward& call, Stream stream) override {
    const Problem& problem = call.problem;
    require_small(problem);
    const int64_t rows = scores::Ledger::slots(problem) * kTile;
    // The replay of a block has a single head, and a CTA with none would wait for ever.
    const int ways = std::min(ways_for(call.original != nullptr ? *call.original : problem, sms_),
                              static_cast<int>(problem.heads / problem.kv_heads));
    const Schedule schedule(problem, Schedule::Of::kKeys, static_cast<int>(ceil_div(sms_, ways)));
    const int64_t shared_tiles = ways > 1 ? schedule.turns() : 0;
    const int64_t share_floats = shared_tiles * ways * 2 * kTile * problem.width;
    const auto memory = host_.allocate(
        device_, (rows * (problem.width + kStatistics + 1) + share_floats) * sizeof(float) +
                     shared_tiles * sizeof(int));
    Workspace workspace{static_cast<float*>(memory.get())};
    workspace.statistics = workspace.grad_q + rows * problem.width;
    workspace.squares = workspace.statistics + rows * kStatistics;
    workspace.shares = reinterpret_cast<float4*>(workspace.squares + rows);
    workspace.arrivals = reinterpret_cast<int*>(workspace.shares + share_floats / 4);

    const ContextScope scope(context_);
    const int queries = step_queries(static_cast<int>(problem.width));
    const BackwardParams p{
        .q = map(problem, attention::kQ, queries),
        .k = map(problem, attention::kK, kTile),
        .v = map(problem, attention::kV, kTile),
        .grad_out = map(problem, attention::kDO, queries),
        .grad_k = map(problem, attention::kDK, kWarpRows),
        .grad_v = map(problem, attention::kDV, kWarpRows),
        .call = call,
        .schedule = schedule,
        .workspace = workspace,
        .scale_log2 = static_cast<float>(problem.rule.scale * kLog2E),
        .scale = static_cast<float>(problem.rule.scale),
        .slots_per_head = static_cast<int>(scores::Ledger::slots_per_head(problem)),
        .ways = ways};
    QueryParams by_query{call, {problem, Schedule::Of::kQueries, sms_}, workspace, p.scale};
    if (ways > 1) launch_fill(workspace.arrivals, 0, shared_tiles * sizeof(int), stream);
    const bool early = may_start_early(stream);
    launch_prepare(by_query, stream, early);
    const Target target = call.strike.target;
    const bool drill = target == Target::kScores || target == Target::kDK || target == Target::kDV;
    launch_main((drill ? backward_drill_kernel : backward_kernel)(Variant::of(problem)),
                schedule.turns() * ways, stream, p, early);
    if (target == Target::kDQ) {
      launch_grid(grad_q_drill_kernel(), by_query.schedule.turns(), stream, by_query);
      by_query.scale = 1;
    }
    launch_finish(by_query, stream, early);
  }

  void judge(const scores::Judgement& judgement, Stream stream) override {
    const ContextScope scope(context_);
    launch_judge(judgement, stream);
  }

 private:
  /// Older drivers cannot capture an early start.
  bool may_start_early(Stream stream) { return !backend_.capturing(stream); }

  Backend& backend_;
  Host& host_;
  Device device_;
  int sms_;
  Context context_;
};

}  // namespace
}  // namespace aegis::gpu::flash

namespace aegis::scores {

std::unique_ptr<Kernels> make_cuda_kernels(Backend& backend, Host& host) {
  if (backend.identity().compute_capability != 90) return nullptr;
  return std::make_unique<gpu::flash::HopperKernels>(backend, host);
}

}  // namespace aegis::scores
