#include "sensors/product/task.h"

#include <stdexcept>

#include "sensors/matmul/exercise.h"
#include "sensors/product/call.h"
#include "sensors/product/evidence.h"

namespace aegis {
namespace {

/// With fewer tiles, a fault in one or two is most of the output.
constexpr uint32_t kLeastTilesToDoubt = 4;
/// A tile looks unwritten if more than one in this many elements are wrong.
constexpr int64_t kLeastStaleShare = 16;

/// The type that holds the tile's values once their scales are applied.
DType plain_type(const ProductProblem& problem) {
  return problem.a.is_plain() && problem.b.is_plain() ? problem.a.values.dtype : DType::kFloat32;
}

/// The tile as the flag of a plain matmul. An empty group gets a depth of one zero.
Flag plain_flag(const ProductFlag& flag, Device device) {
  const ProductTicket& ticket = flag.ticket;
  const Tile& tile = flag.tile;
  const auto matrix = [&](int index, int64_t rows, int64_t cols) {
    return TensorView::dense(placeholder(index), plain_type(ticket.problem), {rows, cols}, device);
  };
  const int64_t depth = std::max<int64_t>(tile.depth.count, 1);
  Flag plain;
  Matmul& call = plain.ticket.call;
  call.op = ticket.op->name.c_str();
  call.a = matrix(0, tile.rows.count, depth);
  call.b = matrix(1, tile.cols.count, depth).transposed();
  call.out = matrix(2, tile.rows.count, tile.cols.count);
  if (ticket.problem.addend.present()) call.addend = matrix(3, tile.rows.count, tile.cols.count);
  call.alpha = ticket.tolerance.alpha;
  call.beta = ticket.tolerance.beta;
  plain.ticket.arithmetic = ticket.arithmetic;
  plain.ticket.tolerance = ticket.tolerance;
  plain.ticket.mode = ticket.mode;
  plain.ticket.row_weights = ticket.row_weights;
  plain.ticket.col_weights = ticket.col_weights;
  plain.ticket.site = ticket.site;
  plain.ticket.widening = ticket.widening;
  plain.ticket.step = ticket.step;
  plain.block = ticket.problem.origin(tile);
  plain.sums = flag.sums;
  plain.score = flag.score;
  plain.flagged_blocks = flag.flagged_tiles;
  return plain;
}

std::string type_name(const Factor& factor) {
  if (factor.fp8 == Fp8::kNone) return to_string(factor.values.dtype);
  return factor.fp8 == Fp8::kE4M3 ? "float8_e4m3fn" : "float8_e5m2";
}

/// The reference and the rules are those of a plain matmul. Replays run the program's operator.
class ProductTask final : public MatmulTask {
 public:
  ProductTask(Session& session, Executor& executor, RoundOffRecord& record, const ProductFlag& flag,
              std::byte* evidence)
      : MatmulTask(session, executor, record, plain_flag(flag, executor.backend().device()),
                   nullptr),
        product_(flag) {
    if (evidence == nullptr) return;
    saved_ = PackedTile(flag.ticket.problem, flag.tile, evidence).parts;
    block_ = {apply_scales(saved_.a, a_),
              apply_scales(saved_.b, b_).transposed(),
              saved_.addend,
              saved_.out,
              {}};
  }

  Outcome conclude(bool replayed) override {
    Outcome outcome = MatmulTask::conclude(replayed);
    if (auto* found = std::get_if<Case>(&outcome)) {
      describe(*found);
      doubt_empty_group(*found);
      doubt_layout(*found);
    }
    return outcome;
  }

 private:
  Matrices apply_scales(const Factor& factor, std::vector<std::byte>& memory) const {
    const Matrices& shape = factor.values;
    Matrices plain = Matrices::dense(nullptr, plain_type(saved_), 1, shape.rows,
                                     std::max<int64_t>(shape.cols, 1));
    memory.resize(plain.dense_bytes());
    plain.data = memory.data();
    for_each_position(
        shape, [&](Position at) { store_value(plain.address(at), plain.dtype, factor.value(at)); });
    return plain;
  }

  /// The whole call in new memory, with the tile among zeros and the groups as they were.
  ProductTicket stand_in(ProductKernels& kernels, std::vector<std::shared_ptr<void>>& memory,
                         Stream stream) {
    Backend& backend = executor_.backend();
    const auto renew = [&](Matrices& view, int element_bytes, uint8_t byte) {
      if (!view.present()) return;
      const int64_t last = (view.batch - 1) * view.batch_stride +
                           (view.rows - 1) * view.row_stride + (view.cols - 1) * view.col_stride;
      const int64_t words = ceil_div((last + 1) * element_bytes, sizeof(float));
      TensorView span = TensorView::dense(view.data, DType::kFloat32, {words});
      memory.push_back(executor_.relocate(span));
      view.data = span.data;
      backend.fill(view.data, byte, span.span_bytes(), stream);
    };
    constexpr uint8_t kOrdinaryScale = 0x3F;
    ProductTicket ticket = product_.ticket;
    ProductProblem& whole = ticket.problem;
    for (Factor* factor : {&whole.a, &whole.b}) {
      renew(factor->values, factor->element_bytes(), 0);
      renew(factor->scales, sizeof(float), kOrdinaryScale);
    }
    for (Matrices* view : {&whole.addend, &whole.out, &whole.ends})
      renew(*view, size_of(view->dtype), 0);
    const ProductProblem place = whole.part(product_.tile);
    kernels.copy(place.a, saved_.a, stream);
    kernels.copy(place.b, saved_.b, stream);
    kernels.copy({place.addend}, {saved_.addend}, stream);
    kernels.copy({whole.ends}, {saved_.ends}, stream);
    return ticket;
  }

  void enqueue_replays(Stream stream) override {
    Backend& backend = executor_.backend();
    const auto kernels = make_product_kernels(backend.device());
    std::vector<std::shared_ptr<void>> memory;
    const ProductTicket ticket = stand_in(*kernels, memory, stream);
    ProductTicket tile = ticket;
    tile.problem = ticket.problem.part(product_.tile);
    const auto fault = session_.injector().stuck(drill_kind(product_.ticket));
    for (Run& run : (*runs_)->both) {
      if (ticket.in_place) backend.copy(ticket.problem.out, ticket.problem.addend, stream);
      ticket.op->kernel(call_of(ticket, backend.device()));
      if (fault) backend.spoil(ticket.problem.out, *fault, stream);
      kernels->check(tile, backend, session_.host(), &run.inspection.sums);
      backend.copy(observe(run).out, tile.problem.out, stream);
    }
  }

  void describe(Case& found) const {
    constexpr const char* kScalings[] = {"none", "tensor", "line", "1x128", "128x128"};
    constexpr const char* kSplits[] = {"none", "rows", "columns", "depth"};
    const ProductProblem& whole = product_.ticket.problem;
    found.details["dtype"] = type_name(whole.a);
    found.details["shape"] = {{"batch", whole.groups},
                              {"m", whole.out.rows},
                              {"n", whole.out.cols},
                              {"k", whole.depth()}};
    found.details["product"] = {
        {"dtypes", {type_name(whole.a), type_name(whole.b), to_string(whole.out.dtype)}},
        {"scales",
         {kScalings[static_cast<int>(whole.a.scaling)],
          kScalings[static_cast<int>(whole.b.scaling)]}},
        {"split", kSplits[static_cast<int>(whole.split)]},
        {"group", product_.tile.depth.group},
        {"fast_accumulation", product_.ticket.fast_accumulation}};
    if (!found.bundle) return;
    Json& description = found.bundle->description;
    description["bound_fraction_bits"] = description["fp32_fraction_bits"];
    description["fp32_fraction_bits"] = 23;
  }

  /// Some kernels leave old values where a group is empty. A replay among zeros may not show that.
  void doubt_empty_group(Case& found) const {
    const Tile& tile = product_.tile;
    const auto wrong = found.details["wrong_elements"].get<int64_t>();
    if (found.verdict != Verdict::kCorruption || tile.depth.count > 0 ||
        kLeastStaleShare * wrong <= tile.rows.count * tile.cols.count) {
      return;
    }
    found.verdict = Verdict::kSuspect;
    found.cause +=
        " The group is empty, so its result must be zero. Some kernels do not write it at all, "
        "which spoils training on a healthy device too.";
  }

  /// These operators change from release to release. One whose layout is no longer what was
  /// assumed looks wrong nearly everywhere, and never right on replay.
  void doubt_layout(Case& found) const {
    const bool never_right = found.verdict == Verdict::kReproducible ||
                             (found.verdict == Verdict::kCorruption && !found.details["replayed"]);
    if (!never_right || product_.judged_tiles < kLeastTilesToDoubt ||
        2 * product_.flagged_tiles <= product_.judged_tiles) {
      return;
    }
    found.verdict = Verdict::kSuspect;
    found.cause +=
        " Most of its blocks were flagged, so this version of the operator may also take its "
        "arguments in a way that aegis-sdc does not know.";
  }

  ProductFlag product_;
  /// The copy in the arena, unless it was lost.
  ProductProblem saved_;
  std::vector<std::byte> a_;
  std::vector<std::byte> b_;
};

}  // namespace

std::unique_ptr<Task> open_product(Session& session, Executor& executor, RoundOffRecord& record,
                                   const Delivery& delivery) {
  if (!delivery.body<Terms>().is_product) return nullptr;
  const auto flag = delivery.body<ProductFlag>();
  const ProductProblem& whole = flag.ticket.problem;
  // The device that chose the tile is under suspicion.
  const auto inside = [&](const Stretch& stretch, int64_t extent, int64_t most) {
    return stretch.first >= 0 && stretch.count >= 0 && stretch.count <= most &&
           stretch.first <= extent - stretch.count && stretch.group >= 0 &&
           stretch.group < whole.groups;
  };
  if (!flag.tile.exists() || !inside(flag.tile.rows, whole.out.rows, kBlock) ||
      !inside(flag.tile.cols, whole.out.cols, kBlock) ||
      !inside(flag.tile.depth, whole.depth(), whole.depth())) {
    throw std::runtime_error("its block lies outside the output");
  }
  return std::make_unique<ProductTask>(session, executor, record, flag, delivery.evidence);
}

}  // namespace aegis
