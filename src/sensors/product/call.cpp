#include "sensors/product/call.h"

#include <algorithm>

#include "sensors/matmul/call.h"

namespace aegis {
namespace {

/// Fraction bits that an FP8 tensor core of Hopper or Ada keeps of each term, beside the largest.
constexpr int kFp8AccumulatorBits = 13;
/// The products that it adds at a time.
constexpr double kFp8Step = 32;
/// Without fast accumulation, Hopper's kernels move their sums to fp32 every 128 products.
constexpr int64_t kLongestPromotedChain = 256;
constexpr int kAda = 89;
constexpr double kFp8Deviations = 9;
/// Libraries also take orders from the environment to shorten fp32 operands, as far as bf16.
constexpr int kLeastFp32Bits = 7;
/// Leaves room for the rounding of scales, and of the values that the verifier makes with them.
constexpr int kScaledBits = 20;

TensorView view_of(const Matrices& m, Device device) {
  if (!m.present()) return {};
  return {m.data,
          m.dtype,
          device,
          3,
          {m.batch, m.rows, m.cols},
          {m.batch_stride, m.row_stride, m.col_stride}};
}

Factor factor_of(const ProductOperand& operand) {
  return {matrices_of(operand.values), operand.fp8, operand.scaling,
          operand.scaling == Scaling::kNone ? Matrices{} : matrices_of(operand.scales)};
}

bool is_readable(const TensorView& view, Device device) {
  return view.data != nullptr && view.device == device && view.rank <= 3 &&
         view.dtype != DType::kFloat64 && matrices_of(view).size() > 0 &&
         std::all_of(view.strides, view.strides + view.rank, [](int64_t s) { return s >= 0; });
}

bool is_well_formed(const ProductOperand& operand, Split side, const Product& call, Device device) {
  if (!is_readable(operand.values, device)) return false;
  const Factor factor = factor_of(operand);
  const bool is_split = call.split == side || call.split == Split::kDepth;
  if (factor.values.batch != (is_split ? 1 : call.groups)) return false;
  if (operand.scaling == Scaling::kNone) return true;
  const Matrices& scales = factor.scales;
  const Position last = factor.scale_position({0, factor.values.rows - 1, factor.values.cols - 1});
  return is_readable(operand.scales, device) && scales.dtype == DType::kFloat32 &&
         (scales.batch == 1 || scales.batch == call.groups) && last.row < scales.rows &&
         last.col < scales.cols &&
         (operand.scaling < Scaling::k1x128 || call.split == Split::kNone);
}

}  // namespace

Matrices matrices_of(const TensorView& view) {
  Matrices matrices = as_matrices(view);
  if (view.rank >= 1) matrices.col_stride = view.strides[view.rank - 1];
  if (view.rank >= 2) matrices.row_stride = view.strides[view.rank - 2];
  if (view.rank >= 3) matrices.batch_stride = view.strides[view.rank - 3];
  return matrices;
}

bool is_well_formed(const Product& call, Device device) {
  if (call.groups < 1 || (call.split != Split::kNone) != (call.ends != nullptr) ||
      !is_well_formed(call.a, Split::kRows, call, device) ||
      !is_well_formed(call.b, Split::kCols, call, device) || !is_readable(call.out, device) ||
      (call.addend.data != nullptr && !is_readable(call.addend, device))) {
    return false;
  }
  const ProductProblem problem = problem_of(call);
  const Matrices& a = problem.a.values;
  const Matrices& b = problem.b.values;
  const bool stacked = call.split == Split::kNone || call.split == Split::kDepth;
  const auto fits = [&](const Matrices& m) {
    return m.batch == (stacked ? call.groups : 1) && m.rows == a.rows && m.cols == b.rows;
  };
  return a.cols == b.cols && a.dtype == b.dtype && fits(problem.out) && is_writable(problem.out) &&
         (!problem.addend.present() || fits(problem.addend)) && call.out.data != a.data &&
         call.out.data != b.data && is_finite(call.alpha) && call.alpha != 0 &&
         is_finite(call.beta);
}

ProductProblem problem_of(const Product& call) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the program's are only read.
  auto* ends = const_cast<int32_t*>(call.ends);
  return {factor_of(call.a),
          factor_of(call.b),
          call.addend.data != nullptr && call.beta != 0 ? matrices_of(call.addend) : Matrices{},
          matrices_of(call.out),
          Matrices::dense(ends, DType::kFloat32, 1, 1, call.groups),
          call.groups,
          call.split,
          call.only_empty_groups};
}

Product call_of(const ProductTicket& ticket, Device device) {
  const ProductProblem& problem = ticket.problem;
  const auto operand = [&](const Factor& factor) {
    return ProductOperand{view_of(factor.values, device), factor.fp8,
                          view_of(factor.scales, device), factor.scaling};
  };
  return {.a = operand(problem.a),
          .b = operand(problem.b),
          .addend = view_of(ticket.in_place ? problem.out : problem.addend, device),
          .out = view_of(problem.out, device),
          .alpha = ticket.tolerance.alpha,
          .beta = ticket.tolerance.beta,
          .split = problem.split,
          .ends = static_cast<const int32_t*>(problem.ends.data),
          .groups = problem.groups,
          .fast_accumulation = ticket.fast_accumulation};
}

uint64_t drill_kind(const ProductTicket& ticket) {
  const Matrices& out = ticket.problem.out;
  return hash_of(ticket.site, out.batch, out.rows, out.cols, ticket.problem.depth());
}

void model_round_off(ProductTicket& ticket, const Product& call, const Backend& backend,
                     Arithmetic plain, int fraction_bits) {
  const ProductProblem& problem = ticket.problem;
  const bool on_gpu = backend.device().kind == DeviceKind::kCuda;
  const bool fp8 = call.a.fp8 != Fp8::kNone || call.b.fp8 != Fp8::kNone;
  Arithmetic& arithmetic = ticket.arithmetic = plain;
  arithmetic.fraction_bits = static_cast<uint8_t>(fraction_bits);
  // No setting of the host's stops other libraries from adding partial sums in the output's type.
  arithmetic.narrow_partial_sums = on_gpu && size_of(call.out.dtype) == 2;
  // The CPU's bf16 kernels flush, and there is no trial here to say whether this one is among them.
  arithmetic.flushes |= !on_gpu && call.a.values.dtype == DType::kBFloat16;

  // A plain matmul of this depth and output type rounds in the same way.
  Matmul like{.a = call.a.values, .b = {}, .addend = call.addend, .out = {}};
  like.a.dtype = call.out.dtype;
  like.alpha = call.alpha;
  like.beta = call.beta;
  ticket.tolerance = tolerance_for(like, Route::kOwn, arithmetic, ticket.widening);

  // The reference allows an error of 2^(1 - bits) times the sum of the terms' magnitudes.
  int bits =
      call.a.values.dtype == DType::kFloat32 && !(fp8 && on_gpu) ? kLeastFp32Bits : kScaledBits;
  // The CPU has no such unit, but the check must be right for a model of one.
  if (fp8 && (on_gpu || call.fast_accumulation)) {
    const bool promotes = !call.fast_accumulation && backend.identity().compute_capability != kAda;
    const auto chain = static_cast<double>(promotes ? least(problem.depth(), kLongestPromotedChain)
                                                    : problem.depth());
    // Each term loses half a unit on average, with its own sign, and each step shrinks the sum.
    // Terms of one sign lose more, and widen the site's tolerance.
    const double half_units = std::hypot(std::sqrt(chain), chain / kFp8Step / 2);
    ticket.tolerance.relative +=
        kFp8Deviations * ticket.widening * std::ldexp(half_units, -kFp8AccumulatorBits - 1);
    // At worst each loses a whole unit. Cuts toward zero never lose more than all of the terms.
    const int lost = static_cast<int>(std::ceil(std::log2(chain + kFp8Step)));
    bits = std::clamp(kFp8AccumulatorBits + 1 - lost, 0, bits);
  }
  arithmetic.fraction_bits = static_cast<uint8_t>(bits);
  arithmetic.measured = true;
}

}  // namespace aegis
