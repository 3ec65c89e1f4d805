#include "sensors/matmul/executor.h"

#include <algorithm>

#include "sensors/matmul/call.h"

namespace aegis {
namespace {

/// The most accumulators that the wide route holds at once, unless one row of blocks is larger.
constexpr int64_t kPanelElements = int64_t{32} << 20;

/// The size of equal parts of `total`, none above `most`, in multiples of `unit`.
int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  const int64_t parts = ceil_div(total, std::max(most / unit, int64_t{1}) * unit);
  return std::min(total, round_up(ceil_div(total, parts), unit));
}

}  // namespace

Executor::Executor(Backend& backend, Host& host, const MatmulKernel& own)
    : backend_(backend),
      host_(host),
      own_(own),
      kernels_(backend.device().kind == DeviceKind::kCpu
                   ? make_cpu_matmul_kernels(backend, host)
                   : make_cuda_matmul_kernels(backend, host, own)) {}

Scratch Executor::copy_of(const Matrices& source) {
  auto memory = host_.allocate(backend_.device(), source.dense_bytes());
  const Matrices view =
      Matrices::dense(memory.get(), source.dtype, source.batch, source.rows, source.cols);
  backend_.copy(view, source, stream());
  return {std::move(memory), view};
}

std::shared_ptr<void> Executor::relocate(TensorView& view, uint8_t byte) {
  const size_t bytes = view.span_bytes() + kAlignment;
  auto memory = host_.allocate(backend_.device(), bytes);
  backend_.fill(memory.get(), byte, bytes, stream());
  const uintptr_t shift =
      reinterpret_cast<uintptr_t>(view.data) - reinterpret_cast<uintptr_t>(memory.get());
  view.data = static_cast<std::byte*>(memory.get()) + shift % kAlignment;
  return memory;
}

StandIn Executor::relocated(const Matmul& like, uint8_t byte) {
  StandIn result{like, {}};
  Matmul& call = result.call;
  for (TensorView* view : {&call.a, &call.b, &call.out})
    result.memory.push_back(relocate(*view, byte));
  if (is_in_place(like)) {
    call.addend.data = call.out.data;
  } else if (like.addend.data != nullptr) {
    result.memory.push_back(relocate(call.addend, byte));
  }
  return result;
}

StandIn Executor::stand_in(const Matmul& like) {
  StandIn result = relocated(like, 0xFF);
  const Matmul& call = result.call;
  kernels_->synthesize(as_matrices(call.a), Role::kLeft, stream());
  kernels_->synthesize(as_matrices(call.b), Role::kRight, stream());
  if (has_addend(call)) kernels_->synthesize(as_matrices(call.addend), Role::kAddend, stream());
  return result;
}

void Executor::compute(const Job& job) {
  switch (job.ticket.route) {
    case Route::kFused:
      return kernels_->run(job, stream());
    case Route::kWide:
      return compute_wide(job);
    case Route::kOwn:
      return compute_own(job);
  }
}

void Executor::compute_own(const Job& job) {
  const Matmul& call = job.ticket.call;
  if (is_in_place(call) && has_addend(call))
    backend_.copy(job.operands.out, job.operands.addend, stream());
  own_(call);
  if (job.fault.stage != Fault::Stage::kNone) backend_.spoil(job.operands.out, job.fault, stream());
  if (job.goal != Job::Goal::kCompute) check(job);
}

void Executor::compute_wide(const Job& job) {
  const Operands& whole = job.operands;
  const Matrices& out = whole.out;
  const int64_t height = even_part(out.rows, kPanelElements / out.cols, kBlock);
  const int64_t batches = even_part(out.batch, kPanelElements / (out.rows * out.cols), 1);
  const auto memory = kernels_->accumulator_memory(batches * height * out.cols * sizeof(float));
  const Stream current = stream();

  Job panel = job;
  for (int64_t batch = 0; batch < out.batch; batch += batches) {
    for (int64_t row = 0; row < out.rows; row += height) {
      const Position from{batch, row, 0};
      const Matrices part = out.part(from, batches, height, out.cols);
      panel.origin = from;
      panel.operands = {
          whole.a.part(from, batches, height, whole.a.cols),
          whole.b.part({batch, 0, 0}, batches, whole.b.rows, out.cols),
          whole.addend.part(from, batches, height, out.cols), part,
          Matrices::dense(memory.get(), DType::kFloat32, part.batch, part.rows, part.cols)};
      if (job.goal == Job::Goal::kInspect) {
        const bool inside = job.inspected.batch / batches * batches == batch &&
                            job.inspected.row / height * height == row;
        panel.goal = inside ? Job::Goal::kInspect : Job::Goal::kCompute;
      }
      kernels_->accumulate(panel.operands, current);
      kernels_->run(panel, current);
    }
  }
}

}  // namespace aegis
