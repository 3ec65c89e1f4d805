// This process's record: it turns cases into findings, and stores them with their evidence.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <set>
#include <vector>

#include "aegis/options.h"
#include "backend/backend.h"
#include "core/log.h"
#include "evidence/hook.h"
#include "evidence/run_directory.h"
#include "verify/task.h"

namespace aegis {

/// The `hardware` member of a record.
Json to_json(const DeviceIdentity& identity);

class Journal {
 public:
  /// Past these, findings are only counted, and evidence is not stored.
  static constexpr size_t kMostFindings = 10000;
  static constexpr int kMostBundles = 32;
  static constexpr int64_t kMostBundleBytes = int64_t{1} << 30;

  /// What a finding needs beside its case.
  struct Context {
    std::string layer;
    DeviceIdentity identity;
    bool drill = false;
    /// The earliest step with a task that is still open.
    std::optional<int64_t> pending_step;
  };

  Journal(const Options& options, Warnings& warnings);

  void step_ended(int64_t step);
  /// Says that every check up to this step has been settled.
  void settled_through(int64_t step);

  void count_dismissed() { ++dismissed_; }
  void count_unsettled() { ++unsettled_; }
  /// Prints and stores the finding. A failure to store it is a warning, and every later write
  /// tries again.
  void record(Case found, const Context& context);

  Hook& hook() { return hook_; }

  [[nodiscard]] bool found_wrong_result() const { return wrong_; }
  [[nodiscard]] std::vector<Finding> findings() const;

  /// The process's state file. `counts` and `extra` are the session's share of it.
  [[nodiscard]] Json state(Json counts, const Json& extra) const;
  void write_state(const Json& state);

 private:
  static constexpr size_t kStepsRemembered = 1 << 14;
  static constexpr size_t kMostPrinted = 5;

  /// The last clean step, given that `step` is in doubt.
  [[nodiscard]] Json last_clean_before(int64_t step) const;
  [[nodiscard]] Json identity() const;
  Json store_evidence(Bundle& bundle, const Json& finding);
  /// Writes the findings that are not on disk yet, as far as it can.
  void store_findings();
  void mark_wrong_result();
  /// Runs a write to the run directory, which may be full or gone.
  template <typename Write>
  void try_to_store(Write write);

  const Options& options_;
  Warnings& warnings_;
  const double started_;
  Hook hook_;

  /// Held while files are written, which may take long. Training never takes it.
  std::mutex files_mutex_;
  ProcessFiles files_;
  std::deque<Json> unstored_;
  bool marked_ = false;
  int bundles_ = 0;
  int64_t bundle_bytes_ = 0;

  mutable std::mutex mutex_;
  int64_t steps_ = 0;
  std::deque<double> step_ends_;
  int64_t settled_ = -1;
  /// Set by the first finding that puts a step in doubt.
  std::optional<int64_t> doubted_step_;
  Json clean_before_doubt_;
  std::vector<Finding> findings_;
  std::set<std::pair<uint32_t, Verdict>> reported_;
  int64_t unlisted_ = 0;

  std::atomic<int64_t> dismissed_ = 0;
  std::atomic<int64_t> unsettled_ = 0;
  std::atomic<bool> wrong_ = false;
};

}  // namespace aegis
