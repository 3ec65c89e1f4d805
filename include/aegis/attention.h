// The attention sensor: four identities between the inputs and results of a backward pass.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string_view>

#include "aegis/guard.h"
#include "aegis/tensor.h"

namespace aegis {

/// How scores are made from queries and keys, and what else the kernel does with them.
struct AttentionRule {
  double scale = 1;
  /// If positive, a score s becomes softcap * tanh(s / softcap).
  double softcap = 0;
  /// Query i sees the keys from i - left to i + right. Negative is unlimited; causal is right = 0.
  int64_t left = -1;
  int64_t right = -1;
  /// Whether the last query lines up with the last key, and not the first with the first.
  bool align_ends = false;
  bool dropout = false;
  /// Whether a gradient also flows in through the log-sum-exp.
  bool lse_gradient = false;
  /// Whether scores have a term or a mask that is not described here, such as ALiBi.
  bool opaque = false;
};

/// Sequences packed end to end in a batch of one. Each array is on the device, and has
/// `sequences + 1` offsets.
struct Packing {
  const int32_t* query_starts = nullptr;
  const int32_t* key_starts = nullptr;
  int64_t sequences = 0;
};

/// A backward pass. Tensors are (batch, heads, positions, channels), with any strides.
struct Attention {
  /// Names the operation in findings. The text must outlive the Guard.
  const char* op = "attention";
  TensorView q, k, v, grad_out;
  /// (batch, heads, queries, keys), added to the scores. Absent if its data is null.
  TensorView bias;
  /// `lse` is each query's natural log-sum-exp, and has one channel.
  TensorView out, lse;
  TensorView grad_q, grad_k, grad_v;
  AttentionRule rule;
  Packing packing;
  /// Whether `out` and `lse` are just what one forward pass made of these inputs. They are not in
  /// ring attention, or after a sink has been folded in.
  bool own_forward = true;
};

/// The program's own kernels, for replays: runs both passes and fills `out`, `lse` and the three
/// gradients. Packed replays have one sequence, which need not start at offset zero.
using AttentionKernel = std::function<void(const Attention&)>;

class AttentionChecker;

class AEGIS_API AttentionSensor {
 public:
  /// `kernel` must stay callable until the guard is closed. A guard takes one attention sensor.
  AttentionSensor(Guard& guard, AttentionKernel kernel);

  /// Gives a drill its chance at a forward pass's output. `op` is that of the backward pass.
  void after_forward(const char* op, const TensorView& out);
  /// Counts the call, and checks it if it is sampled.
  void after_backward(const Attention& call, Where where = {0, Pass::kBackward});
  /// Whether nothing is checked in this step, which spares a caller for whom it is slow to describe
  /// a call. Such a backward pass is counted with the mean work of those that were described.
  [[nodiscard]] bool rests(Device device, Pass pass);
  /// Counts a backward pass that cannot be described as an `Attention`.
  void count_unchecked(std::string_view reason);

 private:
  AttentionChecker* checker_;
  std::shared_ptr<Session> session_;
};

/// For calibration, on the CPU: the worst residual over its tolerance in the identities for dV, dK,
/// dQ and O. Throws `std::invalid_argument` for a call that cannot be checked.
AEGIS_API std::array<double, 4> attention_residuals(const Attention& call);

}  // namespace aegis
