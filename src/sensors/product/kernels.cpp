#include "sensors/product/kernels.h"

namespace aegis {

void ProductKernels::check(const ProductTicket& ticket, Backend& backend, Host& host,
                           BlockSums* inspection) {
  const ProductProblem& problem = ticket.problem;
  const int64_t depth = problem.only_empty_groups ? 0 : problem.depth();
  const int64_t a_sums = problem.bands(Split::kRows) * depth;
  const int64_t b_sums = problem.bands(Split::kCols) * depth;
  const auto scratch = host.allocate(
      backend.device(), (a_sums + b_sums) * sizeof(double) + problem.tiles() * sizeof(TileRecord));
  auto* sums = static_cast<double*>(scratch.get());
  run({ticket, weights_for(ticket.row_weights), weights_for(ticket.col_weights), backend.outbox(),
       inspection, sums, sums + a_sums, reinterpret_cast<TileRecord*>(sums + a_sums + b_sums)},
      host.stream(backend.device()));
}

std::unique_ptr<ProductKernels> make_product_kernels(Device device) {
  return device.kind == DeviceKind::kCpu ? make_cpu_product_kernels()
                                         : make_cuda_product_kernels(device.index);
}

}  // namespace aegis
