// Fault drills in CUDA graphs, where the device decides when to fire and aims by itself.
#pragma once

#include <map>
#include <mutex>

#include "core/session.h"
#include "graphs/kernels.h"

namespace aegis {

class GraphDrills {
 public:
  explicit GraphDrills(Session& session) : session_(session) {}

  /// For each captured operation at the drill's site: the drill, if it may fire there. One that
  /// fires once takes the first such operation of each graph.
  const Drill* due(std::string_view part, GraphKernels& kernels, Stream stream);

  /// Captures the aiming. The result is in device memory, and may be released once its users are
  /// captured too. `backend` has seen the capture, so it never frees its memory.
  std::shared_ptr<Fault> arm(const Drill& drill, const Target& target, Backend& backend,
                             GraphKernels& kernels, Stream stream, DeviceExtent written = {});

  /// Tells the injector what has fired. Never calls the host.
  void tally();
  /// Nothing fires after this.
  void close();

 private:
  struct Entry {
    DrillCell* cell = nullptr;
    int64_t counted = 0;
  };

  static constexpr size_t kMostKinds = 1 << 12;

  DrillCell* cell_for(uint64_t kind, Backend& backend);

  Session& session_;
  std::mutex mutex_;
  std::optional<uint64_t> armed_capture_;
  std::map<uint64_t, Entry> kinds_;
};

}  // namespace aegis
