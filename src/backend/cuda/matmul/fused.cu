#include "backend/cuda/matmul/fused.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/matmul/fused_params.h"

namespace aegis::gpu {
namespace {

using namespace fused;

/// Keeps the kernel's 32-bit coordinates and turns clear of overflow.
constexpr int64_t kMostExtent = int64_t{1} << 30;
/// With a shorter K, reading a tile back takes several times as long as multiplying the next.
constexpr int64_t kLeastDepth = 256;
/// The least share of the multiplied area that must be real output, idle SMs included.
constexpr double kLeastUse = 0.7;

bool mn_major(const Matrices& k_along_rows) { return k_along_rows.col_stride != 1; }

/// An operand with its contiguous axis along the rows.
Matrices as_stored(const Matrices& k_along_rows) {
  return mn_major(k_along_rows) ? k_along_rows.transposed() : k_along_rows;
}

bool repeats(const Matrices& view) { return view.batch == 1 || view.batch_stride == 0; }

/// The copy engine moves rows in units of 16 bytes, with strides below 2^40 bytes.
bool mappable(const Matrices& view) {
  const auto fits = [](int64_t stride) {
    return stride > 0 && stride % 8 == 0 && stride < int64_t{1} << 39;
  };
  return reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && view.col_stride == 1 &&
         view.cols % 8 == 0 && view.row_stride >= view.cols && fits(view.row_stride) &&
         (repeats(view) || fits(view.batch_stride)) &&
         std::max({view.batch, view.rows, view.cols}) <= kMostExtent;
}

MappedView map(const Matrices& view, int box_rows) {
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const bool one = repeats(view);
  const cuuint64_t extents[] = {size(view.cols), size(view.rows), size(one ? 1 : view.batch)};
  // An axis of one element still needs a valid stride.
  const cuuint64_t strides[] = {size(2 * view.row_stride),
                                size(2 * (one ? view.row_stride : view.batch_stride))};
  const cuuint32_t box[] = {kLine, static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t every_element[] = {1, 1, 1};
  MappedView mapped{};
  mapped.batch_step = one ? 0 : 1;
  check(driver().encode_tensor_map(
            &mapped.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, view.data, extents, strides, box,
            every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a matrix to the copy engine");
  return mapped;
}

MappedView map_operand(const Matrices& k_along_rows) {
  return map(as_stored(k_along_rows), mn_major(k_along_rows) ? kStep : kBlock);
}

Addend kind_of(const Matrices& addend) {
  if (!addend.present()) return Addend::kNone;
  return addend.row_stride == 0 ? Addend::kRow : Addend::kMatrix;
}

Schedule schedule_of(const Operands& operands) {
  const Matrices& out = operands.out;
  return {static_cast<int>(out.batch), static_cast<int>(out.block_rows()),
          static_cast<int>(ceil_div(out.cols, kTileCols)),
          static_cast<int>(ceil_div(operands.a.cols, kStep))};
}

/// Not zero, and not what any memory held before.
uint64_t new_stamp() {
  static std::atomic<uint64_t> count = 0;
  return mix(++count);
}

using Attributes = std::array<cudaLaunchAttribute, 2>;

/// `attributes` must outlive the result.
cudaLaunchConfig_t configure(int clusters, bool starts_early, Stream stream,
                             Attributes& attributes) {
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {kClusterCtas, 1, 1};
  attributes[1] = early_start();
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(clusters * kClusterCtas);
  config.blockDim = dim3(kCtaThreads);
  config.dynamicSmemBytes = kSharedBytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes.data();
  config.numAttrs = starts_early ? 2 : 1;
  return config;
}

void load_kernels() {
  for (int i = 0; i < 8; ++i) {
    const Variant variant{i < 4 ? DType::kBFloat16 : DType::kFloat16, (i & 2) != 0, (i & 1) != 0};
    for (const Kernel kernel : {plain_kernel(variant), drill_kernel(variant)}) {
      preload(kernel);
      check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
            "reserving shared memory");
    }
  }
}

const KernelLoader kLoader(load_kernels, kHopper);

}  // namespace

FusedMatmul::FusedMatmul() {
  // Shared memory allows one CTA per SM in every variant, so one answer serves them all. Without
  // one, as under some partitions of the device, the other routes remain.
  const Kernel any = plain_kernel({DType::kBFloat16, false, false});
  Attributes attributes{};
  const cudaLaunchConfig_t config = configure(1, false, nullptr, attributes);
  if (cudaOccupancyMaxActiveClusters(&clusters_, reinterpret_cast<const void*>(any), &config) !=
      cudaSuccess) {
    cudaGetLastError();
    clusters_ = 0;
  }
  clusters_ = std::min(clusters_, Workspace::kMostStamps / kClusterCtas);
}

bool FusedMatmul::can_run(const Operands& operands) {
  const Matrices& out = operands.out;
  return mappable(as_stored(operands.a)) && mappable(as_stored(operands.b.transposed())) &&
         mappable(out) && (out.batch == 1 || out.batch_stride != 0) &&
         (kind_of(operands.addend) != Addend::kMatrix || mappable(operands.addend)) &&
         out.blocks() <= kMostExtent;
}

bool FusedMatmul::pays(const Operands& operands) const {
  if (clusters_ == 0 || operands.a.cols < kLeastDepth) return false;
  const int64_t turns = round_up(schedule_of(operands).turns(), clusters_);
  const int64_t area = turns * kClusterCtas * kBlock * kTileCols;
  return static_cast<double>(operands.out.size()) >= kLeastUse * static_cast<double>(area);
}

void FusedMatmul::launch(const Job& job, Workspace& workspace, Stream stream) const {
  const Operands& operands = job.operands;
  const Matrices b_transposed = operands.b.transposed();
  Params p{};
  p.a = map_operand(operands.a);
  p.b = map_operand(b_transposed);
  p.out = map(operands.out, kBlock);
  p.out_view = operands.out;
  p.addend_view = operands.addend;
  p.addend_kind = kind_of(operands.addend);
  if (p.addend_kind == Addend::kMatrix) p.addend = map(operands.addend, kBlock);
  p.alpha = static_cast<float>(job.ticket.call.alpha);
  p.beta = static_cast<float>(job.ticket.call.beta);
  p.schedule = schedule_of(operands);
  const int clusters = std::min(clusters_, p.schedule.turns());
  if (may_start_early(job)) {
    p.schedule.sum_early(clusters);
    workspace.stamp = new_stamp();
    workspace.stamping_ctas = clusters * kClusterCtas;
  }
  p.workspace = workspace;
  p.row_weights = weights_for(job.ticket.row_weights);
  p.col_weights = weights_for(job.ticket.col_weights);
  p.fault = job.fault;
  p.armed = job.armed;
  p.inspected = job.inspected;
  p.inspection = job.goal == Job::Goal::kInspect ? job.inspection : nullptr;

  const Variant variant{operands.out.dtype, mn_major(operands.a), mn_major(b_transposed)};
  const bool drill = p.fault.stage != Fault::Stage::kNone || p.inspection != nullptr;
  Attributes attributes{};
  const cudaLaunchConfig_t config = configure(clusters, may_start_early(job), stream, attributes);
  check(cudaLaunchKernelEx(&config, drill ? drill_kernel(variant) : plain_kernel(variant), p),
        "launching the fused matmul");
}

}  // namespace aegis::gpu
