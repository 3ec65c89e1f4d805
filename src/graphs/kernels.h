// What checks in CUDA graphs need from a device.
#pragma once

#include <memory>

#include "graphs/draw.h"
#include "inject/fault.h"

namespace aegis {

/// What a drill keeps between replays, in pinned memory.
struct DrillCell {
  uint32_t closed = 0;  ///< Only the host writes it.
  bool stuck = false;   ///< Whether `fault` is used as it is, without a new place.
  int64_t chances = 0;
  Fault fault;
  int64_t fired = 0;  ///< Written after `fault`.
};

/// Where a result ends, if only the device knows. Null leaves a dimension whole.
struct DeviceExtent {
  const int32_t* rows = nullptr;
  const int32_t* cols = nullptr;

  [[nodiscard]] AEGIS_HD Matrices clip(const Matrices& whole) const {
    const auto read = [](const int32_t* end, int64_t all) -> int64_t {
      return end == nullptr ? all : *end < 0 ? 0 : *end;
    };
    return whole.part({}, whole.batch, read(rows, whole.rows), read(cols, whole.cols));
  }
};

/// One chance for a drill to fire, which comes again on every replay.
struct Aim {
  enum class When : uint8_t { kOnce, kByChance, kAlways };

  Fault fault;  ///< All but the place. For `kAdd` the amount is in units of the result's rms.
  int random_bits = 0;
  When when = When::kOnce;
  double rate = 0;
  int64_t first_step = 0;
  uint64_t seed = 0;
  Matrices clean;
  DeviceExtent written;
  DType dtype = DType::kFloat32;
  DrillCell* cell = nullptr;
  Fault* armed = nullptr;  ///< In device memory. Its stage is `kNone` unless the drill fires.
};

/// A table of checks on one device. Its memory is never freed, since a graph may outlive it.
/// `step` is the host's at the call; the device takes the later of that and its own.
class GraphKernels {
 public:
  static constexpr int kMostChecks = 1 << 13;

  GraphKernels() = default;
  GraphKernels(const GraphKernels&) = delete;
  GraphKernels& operator=(const GraphKernels&) = delete;
  virtual ~GraphKernels() = default;

  /// Tells one capture from another.
  virtual uint64_t capture_id(Stream stream) = 0;
  [[nodiscard]] virtual CheckCell& cell(int index) const = 0;

  /// Enqueues the draw of a check, and returns where it will lie.
  virtual Draw* draw(int index, uint64_t seed, int64_t step, Stream stream) = 0;
  /// Brings the step to the device in stream order. The host runs ahead of the device, so a step
  /// read from host memory would be too late a one.
  virtual void advance(int64_t step, Stream stream) = 0;

  virtual void aim(const Aim& aim, int64_t step, Stream stream) = 0;
  virtual void spoil(const Matrices& target, const Fault* armed, Stream stream) = 0;
};

std::unique_ptr<GraphKernels> make_cuda_graph_kernels(int index);

}  // namespace aegis
