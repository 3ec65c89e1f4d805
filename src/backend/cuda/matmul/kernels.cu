// Which kernels a job launches:
//
//   own    pass, judge
//   wide   (the program's kernel), pass, judge
//   fused  fused kernel, judge
#include "sensors/matmul/kernels.h"

#include <optional>
#include <stdexcept>

#include "backend/cuda/elementwise.h"
#include "backend/cuda/graphs/weights.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/matmul/fused.h"
#include "backend/cuda/matmul/judge.h"
#include "backend/cuda/matmul/passes.h"
#include "backend/cuda/runs.cuh"

namespace aegis {
namespace gpu {
namespace {

struct SynthesizeParams {
  Matrices target;
  Matrices walked;  ///< The target's distinct elements, in the order of memory.
  bool transposed;
  Role role;
};

__global__ void synthesize_kernel(const __grid_constant__ SynthesizeParams p) {
  for (int64_t i = thread_in_grid(); i < p.walked.size(); i += threads_in_grid()) {
    Position at = p.walked.position(i);
    if (p.transposed) at = {at.batch, at.col, at.row};
    store_value(p.target.address(at), p.target.dtype, synthetic_value(p.target, p.role, at));
  }
}

const KernelLoader kLoader([] { preload(synthesize_kernel); });

/// Whether the wide and fused routes have kernels for these types.
bool all_one_narrow_type(const Operands& operands) {
  const DType dtype = operands.out.dtype;
  return size_of(dtype) == 2 && operands.a.dtype == dtype && operands.b.dtype == dtype &&
         (!operands.addend.present() || operands.addend.dtype == dtype);
}

TensorView view_of(const Matrices& m, Device device) {
  if (m.batch == 1) {
    return {m.data, m.dtype, device, 2, {m.rows, m.cols}, {m.row_stride, m.col_stride}};
  }
  return {m.data,
          m.dtype,
          device,
          3,
          {m.batch, m.rows, m.cols},
          {m.batch_stride, m.row_stride, m.col_stride}};
}

class CudaMatmulKernels final : public MatmulKernels {
 public:
  CudaMatmulKernels(Backend& backend, Host& host, const MatmulKernel& own)
      : backend_(backend), host_(host), own_(own), context_(backend.device().index) {
    const RelaxedScope scope(context_);
    judge_starts_early_ = judge_can_start_early();
    if (backend.identity().compute_capability == kHopper) fused_.emplace();
  }

  [[nodiscard]] bool offers(Route route, const Operands& operands) const override {
    if (route == Route::kOwn) return true;
    if (!all_one_narrow_type(operands)) return false;
    return route == Route::kWide ||
           (fused_ && FusedMatmul::can_run(operands) && fused_->pays(operands));
  }

  [[nodiscard]] Arithmetic arithmetic(Route route, DType dtype, int fraction_bits) const override {
    const int narrow_step = backend_.identity().compute_capability >= kHopper ? 16 : 8;
    Arithmetic result;
    if (size_of(dtype) == 2) {
      result.truncating_step = narrow_step;
    } else if (dtype == DType::kFloat32 && fraction_bits < 23) {
      result.truncating_step = narrow_step / 2;
      result.fraction_bits = static_cast<uint8_t>(fraction_bits);
    }
    // The vendor's kernels may split K.
    result.in_order = route == Route::kFused;
    return result;
  }

  std::shared_ptr<void> accumulator_memory(size_t bytes) override {
    return host_.allocate(backend_.device(), bytes);
  }

  void accumulate(const Operands& operands, Stream /*stream*/) override {
    Matmul call;
    call.a = view_of(operands.a, backend_.device());
    call.b = view_of(operands.b, backend_.device());
    call.out = view_of(operands.accumulator, backend_.device());
    own_(call);
  }

  void run(const Job& job, Stream stream) override {
    const Route route = job.ticket.route;
    if (route != Route::kOwn && !all_one_narrow_type(job.operands)) {
      throw std::invalid_argument("the fused and wide routes take one 16-bit type");
    }
    if (route == Route::kFused && !(fused_ && FusedMatmul::can_run(job.operands))) {
      throw std::invalid_argument("the fused route cannot run this layout on this device");
    }
    std::shared_ptr<void> scratch;
    Workspace workspace;
    if (job.goal != Job::Goal::kCompute) {
      scratch = host_.allocate(backend_.device(), Workspace::bytes(job.operands));
      workspace = Workspace(job.operands, scratch.get());
      workspace.draw = job.draw;
      if (job.draw != nullptr) workspace.all_weights = all_weights_.get(context_);
    }

    const ContextScope scope(context_);
    if (route == Route::kFused) {
      fused_->launch(job, workspace, stream);
    } else if (route == Route::kWide) {
      round_accumulators(job, workspace, stream);
    } else if (workspace.present()) {
      launch_pass(job, false, workspace, stream);
    }
    if (!workspace.present()) return;
    launch_judge(job, workspace, backend_.outbox(), judge_starts_early_ && may_start_early(job),
                 stream);
  }

  void synthesize(const Matrices& target, Role role, Stream stream) override {
    Matrices walked = target.part({}, target.batch_stride == 0 ? 1 : target.batch,
                                  target.row_stride == 0 ? 1 : target.rows,
                                  target.col_stride == 0 ? 1 : target.cols);
    const bool transposed = column_major(walked);
    if (transposed) walked = walked.transposed();
    const ContextScope scope(context_);
    launch(synthesize_kernel, ceil_div(walked.size(), kThreads), stream,
           {target, walked, transposed, role});
  }

 private:
  /// Faults are separate launches, so a drill takes its sums with the very same kernel.
  static void round_accumulators(const Job& job, const Workspace& workspace, Stream stream) {
    if (job.fault.stage == Fault::Stage::kAccumulator) {
      launch_spoil(job.operands.accumulator, job.origin, job.fault, stream, job.armed);
    }
    if (job.fault.stage != Fault::Stage::kStore) return launch_pass(job, true, workspace, stream);
    launch_pass(job, true, {}, stream);
    launch_spoil(job.operands.out, job.origin, job.fault, stream, job.armed);
    if (workspace.present()) launch_pass(job, false, workspace, stream);
  }

  Backend& backend_;
  Host& host_;
  const MatmulKernel& own_;
  Context context_;
  std::optional<FusedMatmul> fused_;
  bool judge_starts_early_ = false;
  DeviceWeights all_weights_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<MatmulKernels> make_cuda_matmul_kernels(Backend& backend, Host& host,
                                                        const MatmulKernel& own) {
  return std::make_unique<gpu::CudaMatmulKernels>(backend, host, own);
}

}  // namespace aegis
