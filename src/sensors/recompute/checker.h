// Samples segments, pairs their passes, and reports what the histories rule.
#pragma once

#include <set>

#include "core/session.h"
#include "sensors/recompute/history.h"

namespace aegis {

/// One sampled segment, shared by its passes. It is counted once, whatever becomes of it.
struct Segment {
  Segment(Coverage& its_coverage, const Site& its_site) : coverage(its_coverage), site(its_site) {}
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() { count_unchecked("never recomputed"); }

  void count_unchecked(const char* reason) {
    if (!counted.exchange(true)) coverage.unchecked(SensorId::kRecompute, reason, 1);
  }
  void abandon(const char* reason) {
    checked = false;
    count_unchecked(reason);
  }

  Coverage& coverage;
  const Site& site;
  /// False if it exists only for a drill, or if recording has failed.
  std::atomic<bool> checked = true;
  std::atomic<bool> counted = false;
  bool thorough = false;
  bool inputs_rebuilt = false;
  bool unsegmented = false;
  /// How many repeatable operators the site's last recomputation ran. Drills stay among those.
  int64_t recomputed_operators = 1;
  Trace first;
  /// Of an unsegmented pair: its second pass, and the lock for both.
  Trace second;
  std::mutex mutex;
};

class RecomputeChecker final : public Sensor {
 public:
  explicit RecomputeChecker(Session& session) : session_(session) {}

  /// Null if the segment is neither checked nor drilled.
  std::shared_ptr<Segment> admit(const SiteKey& key);
  /// The open pair of unsegmented passes, if it is sampled.
  std::shared_ptr<Segment> unsegmented(Pass pass, Device device);
  void submit(std::shared_ptr<Segment> segment, Trace second, int64_t operators);

  /// Throws if the device cannot be checked.
  Backend& backend(Device device);
  Print print(const RawTensor& tensor, const Site& site);

  std::unique_ptr<Task> open(const Delivery& delivery, Backend& backend) override;
  void idle() override;
  void flush(bool closing) override;

 private:
  static constexpr size_t kMostPending = 1 << 12;

  struct Pair {
    std::shared_ptr<Segment> segment;
    Trace second;
  };
  struct Record {
    History history;
    int64_t recomputed_operators = 1;
  };

  Record& record_of(const Site& site);
  void close_unsegmented();
  /// Judges, in order, the pairs whose fingerprints have arrived.
  void poll();
  void judge(const Pair& pair);
  void report(const Site& site, const HistoryRuling& ruling);

  Session& session_;
  std::mutex printers_mutex_;
  std::array<std::unique_ptr<Printer>, Devices::kSlots> printers_;

  std::mutex mutex_;
  std::unordered_map<const Site*, Record> records_;
  std::deque<Pair> pending_;
  std::set<std::string> reported_sorts_;

  std::mutex unsegmented_mutex_;
  std::shared_ptr<Segment> unsegmented_;
  std::optional<Pass> unsegmented_pass_;
};

}  // namespace aegis
