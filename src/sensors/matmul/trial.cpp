#include "sensors/matmul/trial.h"

#include <algorithm>

#include "sensors/matmul/call.h"

namespace aegis {
namespace {

/// One, which passes the other operand through; then for TF32 and for bf16 a tie and a value above
/// one. Each rounding treats those differently.
constexpr float kProbeValues[Trial::kProbes] = {1, 1 + 0x1p-11F, 1 + 0x3p-12F + 0x1p-20F,
                                                1 + 0x1p-8F, 1 + 0x3p-9F + 0x1p-20F};

constexpr Precision cut(uint8_t bits) { return {bits, {23U - bits, 0, 0}}; }
constexpr Precision ties_away(uint8_t bits) { return {bits, {23U - bits, 1U << (22 - bits), 0}}; }
constexpr Precision ties_even(uint8_t bits) {
  return {bits, {23U - bits, (1U << (22 - bits)) - 1, 1}};
}

constexpr Precision kKnownPrecisions[] = {{},     cut(10),     ties_away(10), ties_even(10),
                                          cut(7), ties_even(7)};

Matrices column(float* values, int64_t rows) {
  return Matrices::dense(values, DType::kFloat32, 1, rows, 1);
}

}  // namespace

template <typename Work>
void Trial::run(Work work) {
  const Stream stream = executor_->stream();
  try {
    work(executor_->backend(), stream);
  } catch (const std::exception&) {
    result_.seal(stream);
    throw;
  }
  result_->complete = true;
  result_.seal(stream);
}

void Trial::compare(const Matmul& call, Route route) {
  run([&](Backend& backend, Stream stream) {
    const StandIn theirs = executor_->stand_in(call);
    Job ours;
    ours.goal = Job::Goal::kCompute;
    ours.ticket.route = route;
    ours.ticket.call = theirs.call;
    const auto output = executor_->relocate(ours.ticket.call.out);
    ours.operands = operands_of(ours.ticket.call);
    ours.ticket.tolerance = tolerance_for(call, route, {}, 1);
    // Ours goes first, since theirs may overwrite the addend.
    executor_->compute(ours);
    executor_->run_own(theirs.call);
    backend.compare(ours.operands.out, as_matrices(theirs.call.out), &result_->differ, stream);
  });
}

bool Trial::can_measure_precision(const Matmul& call) {
  const Matrices a = as_matrices(call.a);
  const Matrices b = as_matrices(call.b);
  return a.dtype == DType::kFloat32 && a.rows >= kProbes && a.row_stride != 0 &&
         b.cols >= kProbes && b.col_stride != 0;
}

void Trial::measure_precision(const Matmul& call) {
  std::ranges::copy(kProbeValues, result_->sent);
  result_->alpha = static_cast<float>(call.alpha);
  run([&](Backend& backend, Stream stream) {
    const StandIn probe = executor_->blank_stand_in(call);
    const Operands operands = operands_of(probe.call);
    backend.copy(operands.a.part({}, 1, kProbes, 1), column(result_->sent, kProbes), stream);
    backend.copy(operands.b.part({}, 1, 1, kProbes), column(result_->sent, kProbes).transposed(),
                 stream);
    executor_->run_own(probe.call);
    backend.copy(column(result_->from_left, kProbes), operands.out.part({}, 1, kProbes, 1), stream);
    backend.copy(column(result_->from_right, kProbes).transposed(),
                 operands.out.part({}, 1, 1, kProbes), stream);
  });
}

std::optional<Precision> Trial::precision() const {
  if (!result_->complete) return std::nullopt;
  for (const Precision& precision : kKnownPrecisions) {
    const auto explains = [&](float sent, float received) {
      const double expected =
          double{result_->alpha} * bits_as<float>(precision.rounding(bits_as<uint32_t>(sent)));
      return std::abs(received - expected) <= 0x1p-22 * std::abs(expected);
    };
    if (std::ranges::equal(result_->sent, result_->from_left, explains) &&
        std::ranges::equal(result_->sent, result_->from_right, explains)) {
      return precision;
    }
  }
  return std::nullopt;
}

}  // namespace aegis
