#include "aegis/round_off.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "backend/cpu/matmul/sums.h"
#include "core/sites.h"
#include "sensors/matmul/call.h"
#include "sensors/matmul/tensor_core.h"

namespace aegis {
namespace {

/// A job whose output is the accumulator. Its call has the operands' type throughout.
Job job_for(const TensorView& a, const TensorView& b, const TensorView& wide) {
  Job job;
  Matmul& call = job.ticket.call;
  call.a = a;
  call.b = b;
  call.out = wide;
  call.out.dtype = call.a.dtype;
  if (wide.rank != 2 || wide.dtype != DType::kFloat32 || wide.device.kind != DeviceKind::kCpu ||
      call.a.dtype != DType::kBFloat16 || !is_well_formed(call) || obstacle(call) != nullptr ||
      !is_replaceable(call) || wide.strides[0] != wide.shape[1]) {
    throw std::invalid_argument(
        "this needs two bf16 matrices on the CPU with sides of 16 or more, and a contiguous fp32 "
        "matrix for their product");
  }
  job.operands = operands_of(call);
  job.operands.out = as_matrices(wide);
  return job;
}

}  // namespace

void accumulate_as_hopper(const TensorView& a, const TensorView& b, const TensorView& accumulator) {
  const Operands operands = job_for(a, b, accumulator).operands;
  std::ranges::copy(TensorCore::hopper().multiply(operands.a, operands.b),
                    static_cast<float*>(operands.out.data));
}

std::vector<double> block_scores(MatrixUnit unit, const TensorView& a, const TensorView& b,
                                 const TensorView& accumulator, uint32_t draw) {
  Job job = job_for(a, b, accumulator);
  Ticket& ticket = job.ticket;
  ticket.arithmetic.blocked = unit == MatrixUnit::kCpu;
  ticket.arithmetic.in_order = unit == MatrixUnit::kHopper;
  ticket.arithmetic.truncating_step = unit == MatrixUnit::kHopper ? TensorCore::hopper().step : 0;
  ticket.row_weights = 2 * draw;
  ticket.col_weights = 2 * static_cast<uint32_t>(hash_of(draw)) + 1;
  ticket.tolerance = tolerance_for(ticket.call, Route::kWide, ticket.arithmetic, 1);
  std::vector<double> result;
  for (BlockSums& sums : cpu::sum_blocks(job, cpu::available_passes().front())) {
    sums.accumulator = sums.stored;
    sums.addend.energy = NAN;  // Leaves out the second comparison, of the rounded output.
    result.push_back(unit == MatrixUnit::kCpu ? cpu::score_block(job, std::ssize(result), sums)
                                              : score(sums, ticket.tolerance));
  }
  return result;
}

float widening_after(double score) {
  // An output layer's gradients need several doublings, and each by itself would cost a replay.
  constexpr double kLeastMargin = 1.5;
  if (!is_finite(score)) return 2;
  const double needed = std::clamp<double>(kLeastMargin * score, 2, AdaptiveTolerance::kCap);
  return static_cast<float>(std::bit_ceil(static_cast<unsigned>(std::ceil(needed))));
}

}  // namespace aegis
