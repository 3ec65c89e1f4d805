// The verdict rules: what a difference means, given how its site behaved before and after.
#pragma once

#include <optional>
#include <unordered_set>

#include "aegis/finding.h"
#include "sensors/recompute/trace.h"

namespace aegis {

struct HistoryRuling {
  Verdict verdict = Verdict::kSuspect;
  int64_t step = 0;
  Difference difference;
  std::string cause;
};

class History {
 public:
  static constexpr int64_t kMatchesBefore = 50;
  static constexpr int64_t kMatchesAfter = 3;
  /// Under the gate, so many steps in which the site only matched make a clean history.
  static constexpr int64_t kCleanSteps = 2;
  /// Passes that are watched after a difference. So many differences and no match retire a site.
  static constexpr int kWatchedPasses = 8;
  /// A site that goes on differing is watched this often, and then only when it is sampled.
  static constexpr int kMostWatches = 8;

  /// `every_pass` says that no pass of the site goes unsampled, and `gated` that a step is not
  /// applied until it has been concluded.
  explicit History(bool every_pass, bool gated = false) : every_pass_(every_pass), gated_(gated) {}

  [[nodiscard]] bool retired() const { return retired_; }
  /// Whether the next pass must be checked, sampled or not. It counts as one of a limited number.
  bool claim_watch();
  /// Whether the site's record would not settle a difference, so that operators have to.
  [[nodiscard]] bool needs_operators() const;

  [[nodiscard]] std::vector<HistoryRuling> observe(const Difference& difference, int64_t step);
  /// Rules on an open difference with what is known now. Later passes may still prove more.
  [[nodiscard]] std::optional<HistoryRuling> conclude();

 private:
  static constexpr size_t kMostShapes = 1 << 10;

  /// A difference that waits for the next passes.
  struct Open {
    Difference difference;
    int64_t step = 0;
    int64_t matches_before = 0;
    int64_t clean_steps_before = 0;
    int64_t matches_after = 0;
    int differences = 1;
    /// Where the passes part when every activation is recorded, and whether that varies.
    std::string place;
    bool wanders = false;
  };

  std::optional<HistoryRuling> match(uint64_t shapes, int64_t step);
  std::optional<HistoryRuling> mismatch(const Difference& difference, int64_t step);
  [[nodiscard]] bool breaks_clean_history() const;
  HistoryRuling retire(Difference difference, int64_t step);
  [[nodiscard]] HistoryRuling suspect(std::string_view why) const;
  void watch();

  bool every_pass_;
  bool gated_;
  bool retired_ = false;
  /// The site has differed without proof, so a quiet spell no longer shows that it is repeatable.
  bool doubted_ = false;
  int64_t matches_ = 0;
  /// Steps with a match, and the last of them.
  int64_t matched_steps_ = 0;
  int64_t last_matched_step_ = -1;
  int watched_passes_ = 0;
  int watches_ = 0;
  std::unordered_set<uint64_t> matched_shapes_;
  std::optional<Open> open_;
};

}  // namespace aegis
