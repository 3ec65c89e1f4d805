// The entry point: one Guard protects one process.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "aegis/finding.h"
#include "aegis/host.h"
#include "aegis/options.h"

namespace aegis {

class Session;

using LayerId = uint32_t;

enum class Pass : uint8_t { kForward, kRecompute, kBackward };

/// Where in the model an operation runs.
struct Where {
  LayerId layer = 0;  ///< From `Guard::layer`; 0 is unnamed.
  Pass pass = Pass::kForward;
};

/// Owns the verifier and the run directory; sensors attach to it. Safe to call from any thread.
/// A forked child must neither use nor destroy its parent's Guard.
class AEGIS_API Guard {
 public:
  /// Throws `std::invalid_argument` for bad options and `std::system_error` for an unwritable
  /// directory. Later failures of the library leave work unchecked, with one warning.
  explicit Guard(Options options, std::shared_ptr<Host> host = std::make_shared<Host>());
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

  LayerId layer(std::string_view name);

  /// Says that another process may write operands while they are in use, as in Hogwild. A result
  /// that such a write could explain is then never blamed on the device. Other threads of this
  /// process are noticed without being told.
  void expect_concurrent_writes();

  /// Ends a step, and spends a small slice of time on replays. Never waits for a device.
  void step();
  /// Says that the device is about to be idle, as in a pipeline bubble. Replays that are waiting
  /// start now, outside the budget. Never waits for a device.
  void bubble();
  /// Waits until everything that has run so far is settled. Call it before saving a checkpoint.
  void verify();
  /// Verifies, writes the final counters and stops checking. The destructor does this too.
  void close();

  [[nodiscard]] int64_t steps() const;
  [[nodiscard]] std::vector<Finding> findings() const;
  /// Whether a wrong result is confirmed and the options say to stop. The library never exits.
  [[nodiscard]] bool must_stop() const;
  /// This process's coverage and findings, in the form of `read_report`.
  [[nodiscard]] std::string report() const;

  /// For sensors.
  [[nodiscard]] const std::shared_ptr<Session>& session() const { return session_; }

 private:
  std::shared_ptr<Session> session_;
};

/// Whether this build of the library can check work on a GPU.
AEGIS_API bool built_with_cuda();

}  // namespace aegis
