// The matmul sensor for what a `Matmul` cannot describe: FP8 with scales, ragged groups, an output
// of another type, and kernels of other libraries. The program's own result is checked.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "aegis/guard.h"
#include "aegis/tensor.h"

namespace aegis {

enum class Fp8 : uint8_t { kNone, kE4M3, kE5M2 };

/// The values that share one scale, as lines by depth.
enum class Scaling : uint8_t { kNone, kTensor, kLine, k1x128, k128x128 };

/// The dimension that groups divide. Without one they are a batch.
enum class Split : uint8_t { kNone, kRows, kCols, kDepth };

/// An operand. Its lines are the rows of the left one, and the columns of the right one.
struct ProductOperand {
  /// (groups, lines, depth), with one group if the split runs through it.
  TensorView values;
  /// If set, elements are bytes of this format, whatever the view's type.
  Fp8 fp8 = Fp8::kNone;
  /// fp32 (groups, blocks of lines, blocks of depth), perhaps with one group for all, or padded.
  TensorView scales;
  Scaling scaling = Scaling::kNone;
};

/// out = alpha * a * b' + beta * addend, for each group.
struct Product {
  ProductOperand a;
  ProductOperand b;
  /// Absent if its data is null. It has the output's shape, and may be the output itself.
  TensorView addend;
  /// (groups, rows, columns), with one group if rows or columns are split.
  TensorView out;
  double alpha = 1;
  double beta = 1;
  Split split = Split::kNone;
  /// With a split: where each group ends, on the device. What follows the last is never read.
  const int32_t* ends = nullptr;
  int64_t groups = 1;
  /// Whether FP8 products stay in the tensor core's short accumulator for the whole depth.
  bool fast_accumulation = false;
  /// Whether the kernel shortens fp32 operands to TF32 whatever the host's `Mode` says.
  bool always_tf32 = false;
  /// Set if the kernel shows its groups to the matmul sensor one by one. All that is left to check
  /// is that groups without depth are zero.
  bool only_empty_groups = false;
};

/// It must outlive the Guard.
struct ProductOperator {
  std::string name;
  /// The program's own kernel, for replays. It fills `out`.
  std::function<void(const Product&)> kernel;
};

/// What it takes to decide whether a call is checked.
struct ProductSummary {
  Where where;
  Device device;
  /// Whether the depth runs over tokens, which makes a backward product a weight gradient.
  bool over_tokens = false;
  /// Tells apart the products of one layer. It should not vary with the number of tokens.
  int64_t width = 0;
  double flops = 0;
};

class ProductChecker;
struct ProductPlan;

/// One sampled call in flight. It ends with `finish` or with `skip`.
class AEGIS_API ProductCheck {
 public:
  ProductCheck();
  explicit ProductCheck(std::unique_ptr<ProductPlan> plan);
  ProductCheck(ProductCheck&&) noexcept;
  ProductCheck& operator=(ProductCheck&&) noexcept;
  ~ProductCheck();

  /// False if the call goes unchecked, so that there is nothing more to do.
  explicit operator bool() const { return plan_ != nullptr; }
  /// Copies an output to which the kernel is about to add.
  void keep(const TensorView& out);
  /// As `MatmulCheck::note_race`.
  void note_race();
  /// Checks what the kernel wrote.
  void finish(const ProductOperator& op, const Product& call);
  void skip(std::string_view reason);

 private:
  std::unique_ptr<ProductPlan> plan_;
};

/// Its flags and its coverage go through the guard's `MatmulSensor`, which must exist.
class AEGIS_API ProductSensor {
 public:
  explicit ProductSensor(Guard& guard);
  ProductSensor(const ProductSensor&) = delete;
  ProductSensor& operator=(const ProductSensor&) = delete;
  ~ProductSensor();

  /// As `MatmulSensor::rests`.
  [[nodiscard]] bool rests(Device device, double flops);
  [[nodiscard]] ProductCheck begin(const ProductSummary& summary);

 private:
  std::unique_ptr<ProductChecker> checker_;
};

}  // namespace aegis
