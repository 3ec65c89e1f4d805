// Attention kernels that check their own scores and accumulators (docs/fused-attention.md).
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "aegis/attention.h"

namespace aegis {

/// What the checks see in one call. An identity's residual is given over its tolerance.
struct FusedResiduals {
  int64_t blocks = 0;
  int64_t mismatches = 0;
  std::array<double, 4> identities{};  ///< The worst for dV, dK, dQ and O.
};

namespace scores {
class Checker;
class KernelSet;
struct Record;
}  // namespace scores

/// Both passes only enqueue work on the host's stream, and throw `std::invalid_argument` for a call
/// that the kernels do not take.
///
/// Tensors are bf16 or fp16 with 64 or 128 contiguous channels, and `lse` is fp32 with contiguous
/// queries. The rule has a positive scale and, for a causal mask, `right = 0`. A forward pass needs
/// no gradients. `own_forward` says that a backward pass has the forward pass's very memory.
class AEGIS_API FusedAttention {
 public:
  /// What a forward pass leaves for its backward pass. It may own memory on the device.
  using Receipt = std::shared_ptr<const scores::Record>;

  /// Computes without checking.
  explicit FusedAttention(std::shared_ptr<Host> host = std::make_shared<Host>());
  /// A guard takes one. Once the guard is closed, it computes without checking.
  explicit FusedAttention(Guard& guard);

  [[nodiscard]] bool runs_on(Device device);
  /// Whether the kernels can address a tensor as it lies: all of its rows start at multiples of 16
  /// bytes, and none is repeated.
  static bool can_address(const TensorView& tensor);

  /// For a forward pass that will have no backward pass, and so cannot be checked.
  void infer(const Attention& call);
  [[nodiscard]] Receipt forward(const Attention& call, Where where = {});
  /// Under activation checkpointing, `receipt` is the recomputation's, and `first` may be that of
  /// the first forward pass. A call without a receipt goes unchecked.
  void backward(const Attention& call, const Receipt& receipt, const Receipt& first = {});

  /// Counts a call that the program's own kernel takes instead.
  void count_fallback(std::string_view reason);
  /// Prints a warning once for each topic, and keeps it for the report.
  void warn(std::string_view topic, std::string_view detail);

  /// Runs both passes of a call that is not packed, with every check, and waits for the device.
  FusedResiduals measure(const Attention& call);

 private:
  std::shared_ptr<Session> session_;
  std::shared_ptr<scores::KernelSet> kernels_;
  scores::Checker* checker_ = nullptr;
};

}  // namespace aegis
