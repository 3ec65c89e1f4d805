#include "sensors/scores/call.h"

#include <algorithm>
#include <span>
#include <stdexcept>

#include "core/text.h"
#include "sensors/attention/call.h"

namespace aegis {

bool FusedAttention::can_address(const TensorView& tensor) {
  constexpr int kAlignment = 16;
  if (tensor.rank != 4 || tensor.strides[3] != 1 ||
      reinterpret_cast<uintptr_t>(tensor.data) % kAlignment != 0) {
    return false;
  }
  for (int dim = 0; dim < 3; ++dim) {
    const int64_t bytes = tensor.strides[dim] * size_of(tensor.dtype);
    if (tensor.shape[dim] > 1 && (bytes <= 0 || bytes % kAlignment != 0)) return false;
  }
  return true;
}

namespace scores {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

/// Reads the offsets, so they must be in host memory.
const char* fault_in_offsets(const Problem& problem) {
  for (const auto& [first, rows] : {std::pair{problem.packing.query_starts, problem.queries},
                                    std::pair{problem.packing.key_starts, problem.keys}}) {
    const std::span starts(first, problem.sequences() + 1);
    if (starts.front() < 0 || starts.back() > rows || !std::ranges::is_sorted(starts))
      return "the starts of sequences must ascend, and lie within their tensor";
  }
  return nullptr;
}

const char* obstacle_of(const Attention& call, Pass pass) {
  if (const char* reason = obstacle(call)) return reason;
  const Problem problem = problem_of(call);
  const AttentionRule& rule = call.rule;
  if (size_of(problem.dtype()) != 2) return "the type must be bf16 or fp16";
  if ((problem.width != 64 && problem.width != 128) || problem.value_width != problem.width)
    return "heads must have 64 or 128 channels";
  if (!std::isnormal(static_cast<float>(rule.scale)) || rule.scale < 0)
    return "the scale must be positive";
  if (call.bias.data != nullptr || rule.softcap != 0 || rule.left >= 0 || rule.right > 0 ||
      rule.align_ends || rule.dropout || rule.lse_gradient || rule.opaque) {
    return "only a causal mask can be applied to the scores";
  }
  if (call.lse.dtype != DType::kFloat32 || (problem.queries > 1 && call.lse.strides[2] != 1))
    return "the log-sum-exp must be fp32, with contiguous queries";
  for (int part = 0; part < (pass == Pass::kForward ? kDQ : kParts); ++part) {
    const TensorView& tensor = call.*kMembers[part];
    if (part != kBias && part != kLse && !FusedAttention::can_address(tensor))
      return "rows must be contiguous, and start at multiples of 16 bytes";
    const int64_t bytes =
        tensor.shape[1] * tensor.shape[2] * tensor.shape[3] * size_of(tensor.dtype);
    if (problem.packed() && part >= kO && tensor.span_bytes() != bytes)
      return "the results of a packed call must have no gaps";
  }
  const bool readable = problem.packed() && call.q.device.kind == DeviceKind::kCpu;
  return readable ? fault_in_offsets(problem) : nullptr;
}

}  // namespace

Call call_of(Attention call, Pass pass) {
  if (pass == Pass::kForward) {
    // Stand-ins of the right shapes, which a forward pass never touches.
    call.grad_out = call.grad_q = call.q;
    call.grad_k = call.grad_v = call.k;
  }
  if (const char* reason = obstacle_of(call, pass))
    throw std::invalid_argument(concat("fused attention cannot take this call: ", reason));
  return {problem_of(call), {}, {}};
}

uint64_t shape_of(const Problem& problem) {
  return hash_of(problem.dtype(), problem.packed(), problem.sequences(), problem.heads,
                 problem.kv_heads, problem.queries, problem.keys, problem.width,
                 problem.rule.right);
}

int64_t blocks_of(const Problem& problem) {
  return problem.batch * problem.heads * ceil_div(problem.queries, kBlockQueries);
}

}  // namespace scores
}  // namespace aegis
