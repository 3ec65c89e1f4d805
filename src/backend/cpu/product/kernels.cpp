#include "backend/cpu/parallel.h"
#include "sensors/product/evidence.h"

namespace aegis {
namespace {

class CpuProductKernels final : public ProductKernels {
 public:
  void run(const ProductJob& job, Stream /*stream*/) override {
    const ProductProblem& problem = job.ticket.problem;
    cpu::parallel_for(band_items(problem), problem.a.values.size() + problem.b.values.size(),
                      [&](int64_t item) { sum_band_item(job, item); });
    cpu::parallel_for(problem.tiles(), problem.out.size(), [&](int64_t slot) {
      const Tile tile = problem.tile(slot);
      const BlockSums sums = tile.exists() ? sum_tile(job, tile, {}) : BlockSums{};
      job.records[slot] = {sums, score(sums, job.ticket.tolerance), tile.exists()};
    });
    const Standing standing = rank_tiles(job, {});
    const Outbox::Claim claim = conclude_job(job, standing);
    if (claim.letter == nullptr) return;
    const ProductFlag flag = flag_for(job, standing);
    if (claim.evidence != nullptr) copy_evidence(problem, flag.tile, claim.evidence, {});
    Outbox::post(claim, flag);
  }

  void copy(const Factor& to, const Factor& from, Stream /*stream*/) override {
    copy_factor(to, from, {});
  }
};

}  // namespace

std::unique_ptr<ProductKernels> make_cpu_product_kernels() {
  return std::make_unique<CpuProductKernels>();
}

}  // namespace aegis
