// Each group is summed as a plain matmul, once its scales are applied.
#include <array>

#include "backend/cpu/matmul/sums.h"
#include "backend/cpu/parallel.h"
#include "sensors/product/evidence.h"

namespace aegis {
namespace {

template <typename Code>
float decode_quickly(typename Code::Bits bits) {
  if constexpr (sizeof(bits) == 1) {
    static const auto table = [] {
      std::array<float, 256> all{};
      for (size_t i = 0; i < all.size(); ++i) all[i] = Code::decode(static_cast<uint8_t>(i));
      return all;
    }();
    return table[bits];
  } else {
    return Code::decode(bits);
  }
}

template <typename Code>
void apply_scales_to_line(const Factor& factor, int64_t line, float* to) {
  const int64_t depth = factor.values.cols;
  const int64_t step = factor.values.col_stride;
  const auto* from = reinterpret_cast<const typename Code::Bits*>(factor.address({0, line, 0}));
  for (int64_t first = 0; first < depth; first += kBlock) {
    const float scale = factor.scale({0, line, first});
    const int64_t end = least(first + kBlock, depth);
    for (int64_t k = first; k < end; ++k) to[k] = scale * decode_quickly<Code>(from[k * step]);
  }
}

/// One matrix as the vectorised passes take it: in place if they can, and otherwise in fp32.
class PlainMatrix {
 public:
  explicit PlainMatrix(const Factor& factor) : view_(factor.values) {
    const bool has_unit_stride = view_.col_stride == 1 || view_.row_stride == 1;
    if (!view_.present() || (factor.is_plain() && has_unit_stride)) return;
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would fill it first.
    copy_ = std::make_unique_for_overwrite<float[]>(view_.size());
    view_ = Matrices::dense(copy_.get(), DType::kFloat32, 1, view_.rows, view_.cols);
    cpu::parallel_for(view_.rows, view_.size(), [&](int64_t line) {
      factor.with_code([&]<typename Code>(Code) {
        apply_scales_to_line<Code>(factor, line, copy_.get() + line * view_.cols);
      });
    });
  }

  [[nodiscard]] const Matrices& view() const { return view_; }

 private:
  Matrices view_;
  std::unique_ptr<float[]> copy_;
};

/// In row-major order.
std::vector<BlockSums> sum_group(const ProductTicket& ticket, const Tile& group) {
  const ProductProblem part = ticket.problem.part(group);
  const PlainMatrix a(part.a);
  const PlainMatrix b(part.b);
  const PlainMatrix addend(Factor{part.addend});
  const PlainMatrix out(Factor{part.out});
  Job plain;
  plain.goal = Job::Goal::kJudge;
  plain.ticket.row_weights = ticket.row_weights;
  plain.ticket.col_weights = ticket.col_weights;
  plain.operands = {a.view(), b.view().transposed(), addend.view(), out.view(), {}};
  return cpu::sum_blocks(plain, cpu::available_passes().front());
}

/// A group's tiles are neighbours among the slots.
void score_tiles(const ProductJob& job) {
  const ProductProblem& problem = job.ticket.problem;
  Tile group;
  std::vector<BlockSums> of_group;
  for (int64_t slot = 0; slot < problem.tiles(); ++slot) {
    const Tile tile = problem.tile(slot);
    job.records[slot] = {};
    if (!tile.exists()) continue;
    if (!group.exists() || group.depth.group != tile.depth.group) {
      group = problem.all_of(tile.depth.group);
      of_group = sum_group(job.ticket, group);
    }
    const int64_t row = (tile.rows.first - group.rows.first) / kBlock;
    const int64_t col = (tile.cols.first - group.cols.first) / kBlock;
    const BlockSums& sums = of_group.at(row * ceil_div(group.cols.count, kBlock) + col);
    job.records[slot] = {sums, score(sums, job.ticket.tolerance), true};
  }
}

class CpuProductKernels final : public ProductKernels {
 public:
  [[nodiscard]] size_t band_bytes(const ProductProblem& /*problem*/) const override { return 0; }

  void run(const ProductJob& job, Stream /*stream*/) override {
    const ProductProblem& problem = job.ticket.problem;
    score_tiles(job);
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
