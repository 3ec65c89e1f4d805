// The matmul sensor.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "aegis/guard.h"
#include "aegis/tensor.h"

namespace aegis {

/// out = alpha * a * b + beta * addend, for matrices or batches of them, with any strides.
struct Matmul {
  /// Names the operation in findings. The text must outlive the Guard.
  const char* op = "matmul";
  TensorView a;
  TensorView b;
  /// Absent if its data is null. Broadcasts to the output's shape, and may be the output itself.
  TensorView addend;
  TensorView out;
  double alpha = 1;
  double beta = 1;
};

/// The program's own kernel, which defines the right bits. It is also run on synthetic operands
/// and on replays. On a GPU it may be asked for an fp32 output from 16-bit operands, and throws if
/// it has none.
using MatmulKernel = std::function<void(const Matmul&)>;

class MatmulChecker;
struct MatmulPlan;

/// One call in flight, for frameworks that allocate the output inside their own kernel:
///
///     MatmulCheck check = sensor.begin(call, where);   // `call.out` may be missing
///     if (check.wants_output() && check.compute(new_output())) return;
///     check.finish(own_kernel());
class AEGIS_API MatmulCheck {
 public:
  MatmulCheck();
  explicit MatmulCheck(std::unique_ptr<MatmulPlan> plan);
  MatmulCheck(MatmulCheck&&) noexcept;
  MatmulCheck& operator=(MatmulCheck&&) noexcept;
  ~MatmulCheck();

  /// False if there is nothing more to do.
  explicit operator bool() const { return plan_ != nullptr; }
  [[nodiscard]] bool wants_output() const;
  /// Computes `out`, bit for bit as the program's kernel would, and checks it. If that returns
  /// false, the program runs its own kernel and calls `finish`.
  [[nodiscard]] bool compute(const TensorView& out);
  /// Checks what the program's own kernel wrote.
  void finish(const TensorView& out);
  /// Says that another thread or process may have written an operand during this call. From then
  /// on, only a fault that shows again on replay is blamed on the device at this site.
  void note_race();

 private:
  std::unique_ptr<MatmulPlan> plan_;
};

class AEGIS_API MatmulSensor {
 public:
  /// `kernel` must stay callable until the guard is closed. A guard takes one matmul sensor.
  MatmulSensor(Guard& guard, MatmulKernel kernel);

  /// Computes `call.out`, and checks it if the call is sampled. Throws `std::invalid_argument` if
  /// the shapes do not fit.
  void operator()(const Matmul& call, Where where = {});

  /// Counts the call and decides how to check it. If `call.out.data` is null, the output is taken
  /// to be a new row-major tensor.
  [[nodiscard]] MatmulCheck begin(const Matmul& call, Where where = {});

  /// If nothing is checked in this step, counts the call and returns true. That spares a caller
  /// for whom it is slow to find a call's `Where`. Never calls the program back.
  [[nodiscard]] bool rests(const Matmul& call);

  /// Counts a matmul that cannot be described as a `Matmul`.
  void count_unchecked(std::string_view reason);

 private:
  std::shared_ptr<Session> session_;
  MatmulChecker* checker_;
};

}  // namespace aegis
