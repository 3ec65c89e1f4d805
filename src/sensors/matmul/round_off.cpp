#include "aegis/round_off.h"

#include <algorithm>
#include <stdexcept>

#include "backend/cpu/matmul/sums.h"
#include "backend/cpu/matmul/wide.h"
#include "sensors/matmul/call.h"
#include "sensors/matmul/tensor_core.h"

namespace aegis {
namespace {

/// A job whose output is kept in `rounded`.
Job job_for(const TensorView& a, const TensorView& b, const TensorView& wide,
            std::vector<uint16_t>& rounded) {
  Job job;
  Matmul& call = job.ticket.call;
  call.a = a;
  call.b = b;
  call.out = wide;
  call.out.dtype = call.a.dtype;
  if (wide.rank != 2 || wide.dtype != DType::kFloat32 || wide.device.kind != DeviceKind::kCpu ||
      call.a.dtype != DType::kBFloat16 || !is_well_formed(call) || obstacle(call) != nullptr ||
      !is_replaceable(call) || wide.strides[0] != wide.shape[1] ||
      !cpu::has_wide_kernel(call.a.dtype)) {
    throw std::invalid_argument(
        "this needs a CPU with AVX-512, two bf16 matrices on it with sides of 16 or more, and a "
        "contiguous fp32 matrix for their product");
  }
  rounded.resize(wide.shape[0] * wide.shape[1]);
  call.out.data = rounded.data();
  job.operands = operands_of(call);
  job.operands.accumulator = as_matrices(wide);
  return job;
}

}  // namespace

void accumulate_on(MatrixUnit unit, const TensorView& a, const TensorView& b,
                   const TensorView& accumulator) {
  std::vector<uint16_t> rounded;
  const Operands operands = job_for(a, b, accumulator, rounded).operands;
  if (unit == MatrixUnit::kCpu) return cpu::accumulate(operands);
  std::ranges::copy(TensorCore::hopper().multiply(operands.a, operands.b),
                    static_cast<float*>(operands.accumulator.data));
}

std::vector<double> block_scores(MatrixUnit unit, const TensorView& a, const TensorView& b,
                                 const TensorView& accumulator, uint32_t draw) {
  std::vector<uint16_t> rounded;
  Job job = job_for(a, b, accumulator, rounded);
  Ticket& ticket = job.ticket;
  ticket.route = unit == MatrixUnit::kCpu ? Route::kWide : Route::kFused;
  ticket.arithmetic.blocked = unit == MatrixUnit::kCpu;
  ticket.arithmetic.in_order = unit == MatrixUnit::kHopper;
  ticket.arithmetic.truncating_step = unit == MatrixUnit::kHopper ? TensorCore::hopper().step : 0;
  ticket.row_weights = 2 * draw;
  ticket.col_weights = 2 * static_cast<uint32_t>(hash_of(draw)) + 1;
  const Tolerance tolerance = tolerance_for(ticket.call, ticket.route, ticket.arithmetic, 1);
  std::vector<double> result;
  for (BlockSums& sums : cpu::sum_blocks(job, cpu::available_passes().front())) {
    sums.addend.energy = NAN;  // Leaves out the second comparison, of the rounded output.
    result.push_back(score(sums, tolerance));
  }
  return result;
}

}  // namespace aegis
