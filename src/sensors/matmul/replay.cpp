#include "sensors/matmul/replay.h"

#include "sensors/matmul/call.h"
#include "sensors/matmul/exercise.h"
#include "sensors/matmul/saved_case.h"

namespace aegis {
namespace {

/// The largest call that is run. On the CPU, one run of it takes a core seconds at most.
struct Limits {
  int64_t bytes;
  double flops;
};
constexpr Limits kCpuLimits{int64_t{1} << 30, 0x1p36};
constexpr Limits kGpuLimits{int64_t{16} << 30, 0x1p46};
constexpr int64_t kMostBlocks = 1 << 16;

bool fits(const Matmul& call, const Limits& limits) {
  int64_t bytes = 0;
  // The output is there three times: as computed, as last seen, and on the host.
  for (const TensorView* view : {&call.a, &call.b, &call.addend, &call.out, &call.out, &call.out})
    bytes += std::max(view->span_bytes(), as_matrices(*view).block({}).dense_bytes());
  const Operands first = block_of(operands_of(call), {});
  bytes += 2 * (first.a.dense_bytes() + first.b.dense_bytes());
  return bytes <= limits.bytes && flops_of(call) <= limits.flops &&
         as_matrices(call.out).blocks() <= kMostBlocks;
}

Json show(const StoredBundle& bundle) {
  const SavedCase saved(bundle, {});
  const Operands& block = saved.block;
  Ticket original = saved.ticket;
  if (saved.bound_fraction_bits) {
    original.arithmetic.fraction_bits = *saved.bound_fraction_bits;
    original.arithmetic.measured = true;
  }
  const Reference reference(block, original);
  const BlockMask wrong = reference.wrong(block.out, block.accumulator);
  const Matrices again = bundle.tensor("replay_out");
  const Matrices again_wide = bundle.tensor("replay_accumulator");
  const BlockMask wrong_again = again.present() ? reference.wrong(again, again_wide) : BlockMask{};

  Json elements = Json::array();
  int64_t count = 0;
  for_each_position(block.out, [&](Position at) {
    const auto differs = [&](const Matrices& x, const Matrices& y) {
      return x.present() && y.present() && x.bits(at) != y.bits(at);
    };
    const bool moved = differs(block.out, again) || differs(block.accumulator, again_wide);
    if (!moved && !wrong[index_in_block(at)]) return;
    if (++count > static_cast<int64_t>(Score::kMostListed)) return;
    // The accumulator shows the fault before rounding blurs it, unless the fault came later.
    const bool replay_was_right = moved && !wrong_again[index_in_block(at)];
    const bool wide = replay_was_right && differs(block.accumulator, again_wide);
    const Matrices& observed = wide ? block.accumulator : block.out;
    const uint64_t expected = replay_was_right ? (wide ? again_wide : again).bits(at)
                                               : bits_of(reference.output(at), observed.dtype);
    elements.push_back(
        element_json({saved.origin.batch, saved.origin.row + at.row, saved.origin.col + at.col},
                     observed.dtype, expected, observed.bits(at)));
  });
  return {{"wrong_elements", count}, {"beyond_round_off", wrong.count()}, {"elements", elements}};
}

/// The saved call, which gets the original's kernel, and one of a size that suits the device.
std::vector<std::pair<const char*, Matmul>> shapes_for(const Matmul& saved, const Station& station,
                                                       const Exerciser& exerciser) {
  const Operands operands = operands_of(saved);
  Matmul spread = exerciser.spread_call(saved.a.dtype, operands.a.cols, operands.a.row_stride != 1,
                                        operands.b.row_stride != 1);
  spread.alpha = saved.alpha;
  spread.beta = saved.beta;
  if (has_addend(saved)) {
    spread.addend = spread.out;
    spread.addend.data = placeholder(3);
  }
  const Limits& limits = station.on_gpu() ? kGpuLimits : kCpuLimits;
  const bool too_few_blocks = operands.out.blocks() < as_matrices(spread.out).blocks();
  std::vector<std::pair<const char*, Matmul>> shapes;
  if (fits(saved, limits)) shapes.emplace_back("saved", saved);
  if ((shapes.empty() || (station.on_gpu() && too_few_blocks)) && fits(spread, limits))
    shapes.emplace_back("spread", spread);
  return shapes;
}

TestResult run(const StoredBundle& bundle, Station& station, const ReplayOptions& options) {
  if (!station.bench().matmul) return {Status::kSkipped, kNoKernel};
  const SavedCase saved(bundle, station.bench().device);
  station.bench().use_fp32_fraction_bits(saved.ticket.arithmetic.fraction_bits);
  Exerciser exerciser(station);
  std::vector<Series> all;
  for (const auto& [shape, call] : shapes_for(saved.ticket.call, station, exerciser)) {
    const Route route = exerciser.first_route(call, saved.ticket.route);
    for (const int exponent : exponents_for(call.a.dtype)) {
      const Exercise exercise{call, saved.block, route, exponent};
      all.push_back({{{"shape", shape}, {"route", to_string(route)}, {"exponent", exponent}},
                     exponent == 0,
                     [&exerciser, exercise](const Pace& pace, Score& score) {
                       exerciser.run(exercise, pace, score);
                     }});
    }
  }
  if (all.empty()) return {Status::kSkipped, "the case is too large to run on this device"};
  return run_series(station, "replay", all, options.seconds, options.runs);
}

}  // namespace

const Replayer kMatmulReplayer{show, run};

}  // namespace aegis
