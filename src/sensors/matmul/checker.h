// The matmul sensor: decides how each call is checked, and carries that out.
#pragma once

#include <array>
#include <mutex>

#include "graphs/checks.h"
#include "sensors/matmul/routes.h"
#include "sensors/matmul/task.h"

namespace aegis {

/// The sensor's state for one device.
struct MatmulDevice {
  MatmulDevice(Session& session, Backend& backend, const MatmulKernel& own)
      : executor(backend, session.host(), own), routes(session, executor) {}

  Executor executor;
  Routes routes;
};

/// One call between its beginning and its end.
struct MatmulPlan {
  MatmulChecker* checker = nullptr;
  MatmulDevice* device = nullptr;  ///< Null if the call is only timed.
  Site* site = nullptr;
  Job job;
  /// The call as it was planned, perhaps before its output had memory.
  Matmul planned;
  /// A copy of the addend, if the call overwrites it.
  Scratch addend;
  std::optional<Shot> shot;
  /// Runs from the end of planning until the output is there.
  Meter meter;
  /// Set if the call is being captured in a CUDA graph. With a drill, `shot` is set too.
  bool captured = false;
  const Drill* drill = nullptr;
};

class MatmulChecker final : public Sensor {
 public:
  MatmulChecker(Session& session, MatmulKernel own) : session_(session), own_(std::move(own)) {}

  [[nodiscard]] const MatmulKernel& own() const { return own_; }
  GraphChecks& graphs() { return graphs_; }

  /// The parts of `MatmulCheck`. A null plan leaves the call alone.
  std::unique_ptr<MatmulPlan> plan(Matmul call, Where where);
  /// Counts the call and returns true if nothing is checked in this step.
  bool rests(const Matmul& call);
  bool compute(MatmulPlan& plan, const TensorView& out);
  void finish(MatmulPlan& plan, const TensorView& out);

  std::unique_ptr<Task> open(const Delivery& delivery, Backend& backend) override;
  void idle() override;
  void watch() override { graphs_.tally(); }
  void flush(bool closing) override { graphs_.flush(closing); }

 private:
  /// Null if the device cannot be checked.
  MatmulDevice* device_for(Device device);
  std::unique_ptr<MatmulPlan> prepare(const Matmul& call, Site& site, std::optional<uint64_t> draw,
                                      std::optional<Shot> shot);
  /// For a call that is not sampled: null unless the governor wants to time the own kernel.
  std::unique_ptr<MatmulPlan> pass_over(const Matmul& call, Site& site);
  /// Runs the call once more into memory of its own, where every call is sampled.
  void time_own_kernel(Executor& executor, Matmul call, const Site& site);
  void compute_with_fault(MatmulPlan& plan);
  void count(const MatmulPlan& plan);
  std::nullptr_t skip(const Matmul& call, const char* reason);
  void give_up(const Matmul& call, const std::exception& error);

  /// These are in captured.cpp. The first is null unless the call is being captured.
  MatmulDevice* capturing_device(Device device);
  std::unique_ptr<MatmulPlan> plan_capture(const Matmul& call, Site& site, MatmulDevice& device);
  /// Captures the check, and what computes the output unless the program's kernel does.
  void capture(MatmulPlan& plan);
  void capture_with_fault(MatmulPlan& plan, const Target& target);

  Session& session_;
  GraphChecks graphs_{session_, SensorId::kMatmul};
  MatmulKernel own_;
  RoundOffRecord round_off_;
  std::mutex mutex_;
  std::array<std::unique_ptr<MatmulDevice>, Devices::kSlots> devices_;
};

}  // namespace aegis
