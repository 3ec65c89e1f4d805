// The boundary between the matmul sensor and a back end's kernels.
#pragma once

#include "aegis/matmul.h"
#include "backend/backend.h"
#include "sensors/matmul/synthetic.h"
#include "sensors/matmul/terms.h"
#include "sensors/outlier/peak.h"

namespace aegis {

/// A call as kernels see it. All views share one batch size; the addend is absent, or has the
/// output's shape through zero strides. No dimension is empty.
struct Operands {
  Matrices a;
  Matrices b;
  Matrices addend;
  Matrices out;
  Matrices accumulator;  ///< fp32 and row-major. Present on the wide route, which reads it.
};

Operands operands_of(const Matmul& call);

/// Everything the verifier must know to run a call again. It travels through the device with each
/// check, so the host keeps no table of calls in flight. Its pointers only give the alignment.
struct Ticket : Terms {
  Matmul call;
  Route route = Route::kOwn;
};

/// The body of the sensor's letter: the worst block of one job.
struct Flag {
  Ticket ticket;
  Position block;  ///< In the whole output.
  BlockSums sums;
  double score = 0;
  uint32_t flagged_blocks = 0;
  int32_t sm = -1;  ///< The SM that computed the block, where known.
  /// Whether the block, read back from memory, was not what had been rounded. This only raises the
  /// flag: the verifier rounds the accumulators again, and goes by that.
  bool store_differs = false;
};

/// A block's score on a route that also reads its output back. A difference is never round-off, so
/// it scores high enough to be replayed whatever that costs.
AEGIS_HD double score(const BlockSums& sums, const Tolerance& tolerance, bool store_differs) {
  constexpr double kStoreScore = 4;
  return fmax(score(sums, tolerance), store_differs ? kStoreScore : kNotJudged);
}

/// The parts of `whole` that belong to the block at `from`.
AEGIS_HD Operands block_of(const Operands& whole, Position from) {
  return {whole.a.row_band(from), whole.b.col_band(from), whole.addend.block(from),
          whole.out.block(from), whole.accumulator.block(from)};
}

/// Where the copy of a block lies in the arena. Each part is dense, and column-major if its source
/// is. With a null `base`, only `bytes` has a meaning.
struct PackedBlock {
  Operands parts;
  int64_t bytes = 0;

  AEGIS_HD PackedBlock(const Operands& block, std::byte* base) : parts{block} {
    Matrices* const all[] = {&parts.a, &parts.b, &parts.addend, &parts.out, &parts.accumulator};
    for (Matrices* part : all) {
      if (!part->present()) continue;
      void* data = base == nullptr ? nullptr : base + bytes;
      *part = part->row_stride == 1
                  ? Matrices::dense(data, part->dtype, 1, part->cols, part->rows).transposed()
                  : Matrices::dense(data, part->dtype, 1, part->rows, part->cols);
      bytes += round_up(part->dense_bytes(), 16);
    }
  }
};

/// What a replay reads back about one block, in shared memory.
struct Inspection {
  BlockSums sums;
  int32_t sm = -1;
  float accumulator[kBlock * kBlock];  ///< Row-major with stride `kBlock`; not on the own route.
};

/// The output from an accumulator, before rounding, as oneDNN and cuBLAS compute it.
AEGIS_HD float epilogue(float accumulator, float alpha, float beta, float addend) {
  return fmaf(beta, addend, alpha * accumulator);
}

struct Job {
  enum class Goal : uint8_t {
    kCompute,  ///< Only write the output. For trials, and for drills on unsampled calls.
    kJudge,    ///< Also score every block, and post the worst with its evidence if it is flagged.
    kInspect,  ///< Also fill `inspection` for the block at `inspected`. Nothing is posted.
  };

  Goal goal = Goal::kJudge;
  Ticket ticket;
  /// The wide route works in panels of whole block rows. These are one panel's views, and `origin`
  /// is where it starts in the whole output. The addend never overlaps the output.
  Operands operands;
  Position origin;
  /// Applied on the fused and wide routes: to the accumulators before they are summed (and, on the
  /// wide route, in memory), or to the rounded output before it is summed.
  Fault fault;
  Position inspected;  ///< In the whole output, and inside this panel.
  Inspection* inspection = nullptr;

  /// For a job in a CUDA graph, both in device memory. Unless it is drawn, it only computes. An
  /// armed fault takes the place of `fault`, of which only the stage is set.
  Draw* draw = nullptr;
  const Fault* armed = nullptr;
  /// If present, `kJudge` raises it to the worst score.
  ResidualPeak* peak = nullptr;
};

class MatmulKernels {
 public:
  MatmulKernels() = default;
  MatmulKernels(const MatmulKernels&) = delete;
  MatmulKernels& operator=(const MatmulKernels&) = delete;
  virtual ~MatmulKernels() = default;

  /// Whether the fused or the wide route is worth a trial. Only 16-bit calls are asked about, with
  /// sides of at least `kLeastTrialSide` and a unit stride in each operand and along the output's
  /// rows.
  [[nodiscard]] virtual bool offers(Route route, const Operands& operands) const = 0;

  /// How the route adds. `fraction_bits` is below 23 for fp32 operands that are shortened.
  [[nodiscard]] virtual Arithmetic arithmetic(Route route, DType dtype,
                                              int fraction_bits) const = 0;

  /// Room for the wide route's accumulators, until the result is released.
  virtual std::shared_ptr<void> accumulator_memory(size_t bytes) = 0;
  /// The first half of the wide route: accumulator = a * b.
  virtual void accumulate(const Operands& operands, Stream stream) = 0;

  /// On the fused route, computes the output. On the wide route, rounds the accumulators into it.
  /// On the own route, it is there already. Then pursues the job's goal.
  virtual void run(const Job& job, Stream stream) = 0;

  /// Fills `target` with `synthetic_value`.
  virtual void synthesize(const Matrices& target, Role role, Stream stream) = 0;
};

/// The arguments outlive the result.
std::unique_ptr<MatmulKernels> make_cpu_matmul_kernels(Backend& backend, Host& host);
std::unique_ptr<MatmulKernels> make_cuda_matmul_kernels(Backend& backend, Host& host,
                                                        const MatmulKernel& own);

}  // namespace aegis
