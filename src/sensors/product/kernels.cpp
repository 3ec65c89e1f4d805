#include "sensors/product/kernels.h"

namespace aegis {

void ProductKernels::check(const ProductTicket& ticket, Backend& backend, Host& host,
                           BlockSums* inspection, Draw* draw) {
  const ProductProblem& problem = ticket.problem;
  const size_t sums_bytes = problem.all_bands() * band_bytes(problem);
  const auto scratch = host.allocate(
      backend.device(), sums_bytes + problem.tiles() * sizeof(TileRecord) + sizeof(uint32_t));
  auto* records =
      reinterpret_cast<TileRecord*>(static_cast<std::byte*>(scratch.get()) + sums_bytes);
  run({ticket, weights_for(ticket.row_weights), weights_for(ticket.col_weights), backend.outbox(),
       inspection, draw, scratch.get(), records,
       reinterpret_cast<uint32_t*>(records + problem.tiles())},
      host.stream(backend.device()));
}

std::unique_ptr<ProductKernels> make_product_kernels(Device device) {
  return device.kind == DeviceKind::kCpu ? make_cpu_product_kernels()
                                         : make_cuda_product_kernels(device.index);
}

}  // namespace aegis
