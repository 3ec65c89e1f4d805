#include "sensors/matmul/verdict.h"

#include <algorithm>
#include <unordered_map>

#include "core/text.h"
#include "sensors/matmul/call.h"
#include "sensors/matmul/tensor_core.h"

namespace aegis {
namespace {

/// A change of a checksum counts from this share of its tolerance.
constexpr double kSignificant = 0.25;
/// A write to an operand changes whole rows or columns, or at least a kernel's tile of them.
constexpr int64_t kRacedRun = 16;

std::string count_of(const BlockMask& mask) {
  return concat(mask.count(), mask.count() == 1 ? " element" : " elements");
}

BlockMask differing(const Matrices& x, const Matrices& y) {
  BlockMask mask;
  if (!x.present() || !y.present()) return mask;
  for_each_position(x, [&](Position at) { mask[index_in_block(at)] = x.bits(at) != y.bits(at); });
  return mask;
}

BlockMask differing(const Observation& x, const Observation& y) {
  return differing(x.out, y.out) | differing(x.accumulator, y.accumulator);
}

bool moved(const Sum& x, const Sum& y, double tolerance) {
  if (!is_finite(x.energy) || !is_finite(y.energy))
    return is_finite(x.energy) != is_finite(y.energy);
  return std::abs(x.value - y.value) > kSignificant * tolerance;
}

/// Which side of the comparison differs between the original and a replay.
struct Shift {
  bool inputs;
  bool result;

  Shift(const BlockSums& original, const BlockSums& replay, const Tolerance& tolerance) {
    const double tight = tolerance.for_accumulator(replay);
    const double wide = tolerance.for_stored(replay);
    inputs = moved(original.product, replay.product,
                   tolerance.sees_accumulator ? tight : wide / std::abs(tolerance.alpha)) ||
             moved(original.addend, replay.addend, wide / std::abs(tolerance.beta));
    result = moved(original.accumulator, replay.accumulator, tight) ||
             moved(original.stored, replay.stored, wide);
  }
};

bool has_long_run(const BlockMask& mask, const Matrices& block) {
  for (const bool along_rows : {true, false}) {
    const Matrices lines = along_rows ? block : block.transposed();
    for (int64_t line = 0; line < lines.rows; ++line) {
      int64_t run = 0;
      for (int64_t i = 0; i < lines.cols; ++i) {
        run = mask[index_in_block(along_rows ? Position{0, line, i} : Position{0, i, line})]
                  ? run + 1
                  : 0;
        if (run >= least(kRacedRun, lines.cols)) return true;
      }
    }
  }
  return false;
}

Ruling raced(const BlockMask& elements) {
  return {Verdict::kUnrepeatable,
          "The result does not fit the operands as they were just afterwards. Another thread or "
          "process of this "
          "program may write them while they are in use, so such differences prove nothing here.",
          elements};
}

Ruling operands_changed(const Trail& trail, const BlockMask& elements) {
  if (trail.writes_may_race) return raced(elements);
  return {Verdict::kSuspect,
          "A matmul's operands were not the same just after it as during it. Either memory "
          "changed, or the program writes them from another stream.",
          elements};
}

/// A changed result is corruption, unless the program itself could have caused it.
Ruling blame(const Trail& trail, const BlockMask& elements, std::string cause) {
  if (trail.site_raced || (trail.writes_may_race && has_long_run(elements, trail.block.out))) {
    return raced(elements);
  }
  return {Verdict::kCorruption, std::move(cause), elements};
}

/// Whether the replay added in the original's order. Another order changes nearly every element.
bool is_faithful(const Trail& trail, const BlockMask& changed) {
  if (trail.flag.ticket.route != Route::kOwn) return true;
  size_t kept = 0;
  for_each_position(trail.block.out, [&](Position at) {
    kept += !changed[index_in_block(at)] && trail.block.out.value(at) != 0 ? 1 : 0;
  });
  return 4 * kept >= changed.count();
}

/// A permanent fault that is too small for the bound still shows against a bit-exact model. The
/// model is believed only where it has just matched the device on the rest of this very block.
BlockMask against_model(const Trail& trail) {
  constexpr size_t kLeastAgreement = 1024;
  const Ticket& ticket = trail.flag.ticket;
  const Matrices& accumulator = trail.replays[0].accumulator;
  const int step = ticket.arithmetic.truncating_step;
  if (step == 0 || !accumulator.present() || !is_finite(trail.replays[0].sums.accumulator.energy))
    return {};
  const TensorCore core =
      step == TensorCore::hopper().step ? TensorCore::hopper() : TensorCore::ampere();
  const std::vector<float> model = core.multiply(trail.block.a, trail.block.b);
  const double noticeable = kSignificant * ticket.tolerance.for_accumulator(trail.replays[0].sums);
  BlockMask wrong;
  size_t agree = 0;
  size_t disagree = 0;
  for_each_position(accumulator, [&](Position at) {
    const double expected = model[at.row * accumulator.cols + at.col];
    const double error = std::abs(accumulator.value(at) - expected);
    // Any arithmetic gives an exact result, so those say nothing about the model.
    agree += error == 0 && expected != static_cast<float>(trail.reference.product(at)) ? 1 : 0;
    disagree += error != 0 ? 1 : 0;
    wrong[index_in_block(at)] = error > noticeable;
  });
  // The vendor's kernel may split K, which sparse rows do not show. The others then differ from the
  // model by round-off, of which an outlier's may be noticeable.
  if (!ticket.arithmetic.in_order && disagree != wrong.count()) return {};
  return agree >= kLeastAgreement && 16 * disagree <= agree ? wrong : BlockMask{};
}

/// The elements of `out` that are not their accumulators, rounded.
BlockMask misstored(const Trail& trail, const Matrices& out, const Matrices& accumulator) {
  // Some kernels flush subnormal terms, which shows in results up to here.
  constexpr double kFlushed = 0x1p-100;
  const Matrices& addend = trail.block.addend;
  const auto alpha = static_cast<float>(trail.flag.ticket.call.alpha);
  const auto beta = static_cast<float>(addend.present() ? trail.flag.ticket.call.beta : 0);
  BlockMask mask;
  for_each_position(accumulator, [&](Position at) {
    uint64_t bits = 0;
    store_value(&bits, out.dtype,
                epilogue(static_cast<float>(accumulator.value(at)), alpha, beta,
                         static_cast<float>(addend.present() ? addend.value(at) : 0)));
    const double right = load_value(&bits, out.dtype);
    const double stored = out.value(at);
    const bool same = stored == right || (std::isnan(stored) && std::isnan(right)) ||
                      (std::abs(stored) < kFlushed && std::abs(right) < kFlushed);
    mask[index_in_block(at)] = !same;
  });
  return mask;
}

/// Rounding is exact arithmetic, so this needs no tolerance. `accumulator` is the original's or,
/// where the route does not keep that, a faithful replay's.
Ruling rule_on_store(const Trail& trail, const Matrices& accumulator) {
  if (!trail.flag.store_differs || !accumulator.present()) return {};
  const BlockMask wrong = misstored(trail, trail.block.out, accumulator);
  if (wrong.none()) return {};
  const auto wrong_again = [&](const Observation& run) {
    return misstored(trail, run.out, run.accumulator).any();
  };
  const std::string what =
      concat("A matmul's output in memory was not its rounded accumulator, in ", count_of(wrong));
  if (!trail.replays.empty() && std::ranges::all_of(trail.replays, wrong_again))
    return {Verdict::kReproducible, what + ", and the same happened in both replays.", wrong};
  // A writer to the output may change any number of its elements.
  if (trail.writes_may_race || trail.site_raced) return raced(wrong);
  return {Verdict::kCorruption, what + ".", wrong};
}

Ruling rule_without_replay(const Trail& trail, const BlockMask& wrong) {
  if (wrong.any()) {
    return blame(
        trail, wrong,
        concat(
            "A matmul had ", count_of(wrong),
            " that no correct kernel gives, by a reference on the CPU. It could not be replayed."));
  }
  if (Ruling ruling = rule_on_store(trail, trail.block.accumulator); ruling.verdict) return ruling;
  if (!trail.strong) return {};
  return {Verdict::kSuspect,
          "A matmul's checksum was far beyond round-off, but the reference could not settle it and "
          "it could not be replayed.",
          {}};
}

/// Both replays are within the reference's bound.
Ruling rule_on_clean_replays(const Trail& trail, const Observation& original,
                             const BlockMask& wrong) {
  const Observation& replay = trail.replays[0];
  const BlockMask changed = differing(original, replay);
  const Shift shift(original.sums, replay.sums, trail.flag.ticket.tolerance);
  if (shift.inputs && (shift.result || wrong.any())) return operands_changed(trail, changed);
  if (wrong.any()) {
    return blame(trail, changed | wrong,
                 concat("A matmul got ", count_of(changed | wrong),
                        " wrong. A reference on the CPU rules the result out, and two replays on "
                        "the same device were right."));
  }
  const bool repeats = differing(replay, trail.replays[1]).none();
  const bool borrows = !original.accumulator.present() && repeats && !shift.inputs;
  if (Ruling ruling = rule_on_store(trail, (borrows ? replay : original).accumulator);
      ruling.verdict) {
    return ruling;
  }
  if (!repeats) {
    return {Verdict::kUnrepeatable,
            "This matmul's kernel rounds differently from run to run, so only errors beyond "
            "round-off can be confirmed here.",
            {}};
  }
  if (shift.inputs) {
    if (trail.writes_may_race) return raced(changed);
    return {Verdict::kCorruption,
            "The device got a matmul's checksum wrong, and got it right in two replays.",
            {}};
  }
  if (shift.result && is_faithful(trail, changed)) {
    return blame(
        trail, changed,
        concat("A matmul gave a different answer than two replays of it on the same device",
               changed.any() ? ", in " + count_of(changed) : "", "."));
  }
  if (const BlockMask off = against_model(trail); off.any()) {
    return {Verdict::kReproducible,
            concat("A matmul had ", count_of(off),
                   " wrong by a bit-exact model of the tensor core, and so did its replays."),
            off};
  }
  return {};
}

}  // namespace

bool is_torn(const Matrices& source, const Matrices& copy) {
  if (!source.present() || is_writable(source)) return false;
  std::unordered_map<const void*, uint64_t> seen;
  bool torn = false;
  for_each_position(copy, [&](Position at) {
    torn |= seen.try_emplace(source.address(at), copy.bits(at)).first->second != copy.bits(at);
  });
  return torn;
}

Ruling rule(const Trail& trail) {
  const Observation original{trail.flag.sums, trail.block.out, trail.block.accumulator};
  const auto wrong_in = [&](const Observation& run) {
    return trail.reference.wrong(run.out, run.accumulator);
  };
  const BlockMask wrong = wrong_in(original);
  if (trail.torn) return operands_changed(trail, wrong);
  if (trail.replays.empty()) return rule_without_replay(trail, wrong);

  const BlockMask first = wrong_in(trail.replays[0]);
  const BlockMask second = wrong_in(trail.replays[1]);
  if (first.any() && second.any()) {
    return {Verdict::kReproducible,
            concat("A matmul had ", count_of(wrong | first),
                   " that no correct kernel gives, by a reference on the CPU, and was wrong in "
                   "both replays."),
            wrong | first};
  }
  if (first.any() || second.any()) {
    return {Verdict::kCorruption,
            "A flagged matmul was replayed twice, and was wrong once and right once, by a "
            "reference on the CPU.",
            wrong | first | second};
  }
  Ruling ruling = rule_on_clean_replays(trail, original, wrong);
  ruling.result_was_right = ruling.verdict == Verdict::kCorruption &&
                            differing(original.out, trail.replays[0].out).none();
  if (ruling.result_was_right)
    ruling.cause += " This once, the result that training went on with was right.";
  return ruling;
}

}  // namespace aegis
