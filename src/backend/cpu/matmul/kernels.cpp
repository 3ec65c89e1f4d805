#include "sensors/matmul/kernels.h"

#include <omp.h>
#include <sys/mman.h>

#include <cstdlib>
#include <mutex>
#include <tuple>
#include <utility>

#include "backend/cpu/matmul/sums.h"
#include "backend/cpu/matmul/wide.h"
#include "backend/cpu/parallel.h"

namespace aegis {
namespace {

/// Keeps the largest buffer for the next call: fresh pages would cost more than the checksum.
class ReusedMemory {
 public:
  std::shared_ptr<void> take(size_t bytes) {
    std::unique_lock lock(mutex_);
    Buffer buffer = std::exchange(spare_, {});
    lock.unlock();
    if (buffer.bytes < bytes) {
      buffer = {};
      buffer = allocate(bytes);
    }
    void* data = buffer.memory.get();
    return {data, [this, buffer](void* /*data*/) {
              const std::scoped_lock relock(mutex_);
              if (buffer.bytes > spare_.bytes) spare_ = buffer;
            }};
  }

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
  };

  /// In huge pages where the system has them, since each row of a tile lies on another small one.
  static Buffer allocate(size_t bytes) {
    constexpr int64_t kHugePage = 2 << 20;
    bytes = round_up(static_cast<int64_t>(bytes), kHugePage);
    void* data = std::aligned_alloc(kHugePage, bytes);
    if (data == nullptr) throw std::bad_alloc();
    madvise(data, bytes, MADV_HUGEPAGE);
    return {{data, std::free}, bytes};
  }

  std::mutex mutex_;
  Buffer spare_;
};

class CpuMatmulKernels final : public MatmulKernels {
 public:
  CpuMatmulKernels(Backend& backend, Host& host) : backend_(backend), host_(host) {}

  [[nodiscard]] bool offers(Route route, const Operands& operands) const override {
    const bool could_hang = cpu::is_forked() && omp_get_max_threads() > 1;
    return route == Route::kWide && cpu::has_wide_kernel(operands.a.dtype) && !could_hang;
  }

  [[nodiscard]] Arithmetic arithmetic(Route route, DType dtype,
                                      int /*fraction_bits*/) const override {
    Arithmetic arithmetic;
    arithmetic.blocked = dtype != DType::kFloat64;
    arithmetic.flushes =
        cpu::Subnormals::flushed() || (route == Route::kWide && cpu::wide_kernel_flushes(dtype));
    return arithmetic;
  }

  std::shared_ptr<void> accumulator_memory(size_t bytes) override {
    return accumulators_.take(bytes);
  }
  void accumulate(const Operands& operands, Stream /*stream*/) override {
    cpu::accumulate(operands);
  }

  void run(const Job& job, Stream /*stream*/) override {
    Job dense = job;
    Operands& views = dense.operands;
    const auto copies = {make_summable(views.a, true), make_summable(views.b, true),
                         make_summable(views.addend, !views.accumulator.present()),
                         make_summable(views.out, true)};
    std::vector<BlockSums> sums = cpu::sum_blocks(dense, cpu::available_passes().front());
    if (job.goal == Job::Goal::kJudge) judge(job, sums);
    if (job.goal == Job::Goal::kInspect) inspect(job, sums);
  }

  void synthesize(const Matrices& target, Role role, Stream /*stream*/) override {
    const bool by_rows = target.col_stride == 1;
    const Matrices lines = by_rows ? target : target.transposed();
    cpu::parallel_for(lines.batch * lines.rows, lines.size(), [&](int64_t index) {
      const int64_t batch = index / lines.rows;
      const int64_t line = index % lines.rows;
      for (int64_t i = 0; i < lines.cols; ++i) {
        const Position at = by_rows ? Position{batch, line, i} : Position{batch, i, line};
        store_value(target.address(at), target.dtype, synthetic_value(target, role, at));
      }
    });
  }

 private:
  /// Replaces a view that the passes cannot read by a dense copy.
  std::shared_ptr<void> make_summable(Matrices& view, bool any_order) {
    const bool by_rows = view.col_stride == 1 || view.cols == 1;
    if (!view.present() || by_rows || (any_order && view.row_stride == 1)) return nullptr;
    auto memory = host_.allocate({}, view.dense_bytes());
    const Matrices source = std::exchange(
        view, Matrices::dense(memory.get(), view.dtype, view.batch, view.rows, view.cols));
    backend_.copy(view, source, nullptr);
    return memory;
  }

  void judge(const Job& job, std::vector<BlockSums>& sums) {
    int64_t worst = 0;
    double worst_score = 0;
    uint32_t flagged = 0;
    uint64_t not_judged = 0;
    for (int64_t index = 0; index < std::ssize(sums); ++index) {
      double value = score(sums[index], job.ticket.tolerance);
      // Only a new worst gets the second look, so a device that is wrong everywhere stays quick.
      if (value > worst_score) value = cpu::score_block(job, index, sums[index]);
      not_judged += value == kNotJudged ? 1 : 0;
      flagged += value > 1 ? 1 : 0;
      if (value > worst_score) std::tie(worst, worst_score) = std::pair(index, value);
    }
    const Outbox outbox = backend_.outbox();
    if (not_judged > 0) outbox.count(SensorId::kMatmul, Tally::kNonFinite, not_judged);
    if (job.peak != nullptr) job.peak->raise(worst_score, job.ticket.widening);
    if (flagged == 0) return;

    const Position at = job.operands.out.block_position(worst);
    const Operands block = block_of(job.operands, at);
    const Outbox::Claim claim = outbox.claim(SensorId::kMatmul, PackedBlock(block, nullptr).bytes);
    if (claim.letter == nullptr) return;
    if (claim.evidence != nullptr) {
      const Operands copy = PackedBlock(block, claim.evidence).parts;
      for (const auto part : {&Operands::a, &Operands::b, &Operands::addend, &Operands::out,
                              &Operands::accumulator}) {
        if ((block.*part).present()) backend_.copy(copy.*part, block.*part, nullptr);
      }
    }
    Outbox::post(claim, Flag{job.ticket,
                             {job.origin.batch + at.batch, job.origin.row + at.row, at.col},
                             sums[worst],
                             worst_score,
                             flagged});
  }

  void inspect(const Job& job, const std::vector<BlockSums>& sums) {
    const Matrices& out = job.operands.out;
    const Position at{job.inspected.batch - job.origin.batch, job.inspected.row - job.origin.row,
                      job.inspected.col};
    job.inspection->sums =
        sums[(at.batch * out.block_rows() + at.row / kBlock) * out.block_cols() + at.col / kBlock];
    if (const Matrices block = job.operands.accumulator.block(at); block.present()) {
      const Matrices room =
          Matrices::dense(job.inspection->accumulator, DType::kFloat32, 1, kBlock, kBlock);
      backend_.copy(room.part({}, 1, block.rows, block.cols), block, nullptr);
    }
  }

  Backend& backend_;
  Host& host_;
  ReusedMemory accumulators_;
};

}  // namespace

std::unique_ptr<MatmulKernels> make_cpu_matmul_kernels(Backend& backend, Host& host) {
  return std::make_unique<CpuMatmulKernels>(backend, host);
}

}  // namespace aegis
