// Runs matmuls on one device, by any route. Training, trials and replays all go through here.
#pragma once

#include <memory>
#include <vector>

#include "sensors/matmul/kernels.h"

namespace aegis {

/// Device memory that lasts as long as this value, and then until the stream has used it.
struct Scratch {
  std::shared_ptr<void> memory;
  Matrices view;
};

/// A call of the same kind as another, on synthetic operands in memory of its own.
struct StandIn {
  Matmul call;
  std::vector<std::shared_ptr<void>> memory;
};

class Executor {
 public:
  Executor(Backend& backend, Host& host, const MatmulKernel& own);

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] MatmulKernels& kernels() const { return *kernels_; }
  [[nodiscard]] Stream stream() const { return host_.stream(backend_.device()); }

  /// A dense copy.
  Scratch copy_of(const Matrices& source);
  StandIn stand_in(const Matmul& like);
  /// The same with zeros everywhere.
  StandIn blank_stand_in(const Matmul& like) { return relocated(like, 0); }
  /// Gives `view` new memory with the same alignment. With every bit set, it holds NaNs.
  std::shared_ptr<void> relocate(TensorView& view, uint8_t byte = 0xFF);

  /// Computes the ticket's call by the ticket's route, applies the job's fault, and pursues its
  /// goal. If the call is in place, `job.operands.addend` must be a copy.
  void compute(const Job& job);
  /// The goal alone, for an output that the program's own kernel has written.
  void check(const Job& job) { kernels_->run(job, stream()); }
  void run_own(const Matmul& call) { own_(call); }

 private:
  StandIn relocated(const Matmul& like, uint8_t byte);
  void compute_own(const Job& job);
  void compute_wide(const Job& job);

  Backend& backend_;
  Host& host_;
  const MatmulKernel& own_;
  std::unique_ptr<MatmulKernels> kernels_;
};

}  // namespace aegis
