// What the verifications of a mismatch and of a failed identity share.
#pragma once

#include <unordered_map>

#include "core/session.h"
#include "sensors/scores/drills.h"

namespace aegis::scores {

/// What is known of each site.
class SiteMemory {
 public:
  struct Entry {
    /// The program changes the inputs between the passes here, so nothing is compared.
    bool unrepeatable = false;
    /// A checkpoint's recomputation gets other inputs than its first pass, so only it is compared.
    bool first_pass_differs = false;
    int64_t first_checked_step = INT64_MAX;
    /// The latest first pass, whose draw a recomputation takes over.
    int64_t drawn_step = -1;
    Draw draw;
  };

  [[nodiscard]] Entry read(uint32_t site) {
    const std::scoped_lock lock(mutex_);
    return entries_[site];
  }
  template <typename Change>
  void change(uint32_t site, Change change) {
    const std::scoped_lock lock(mutex_);
    change(entries_[site]);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint32_t, Entry> entries_;
};

struct Services {
  Session& session;
  std::shared_ptr<KernelSet> kernels;
  Drills drills;
  SiteMemory sites;
};

/// Replays both passes on a lone copy of the evidence.
class FlagTask : public Task {
 public:
  /// `evidence` is null if there is none.
  FlagTask(Services& services, Backend& backend, const Flag& flag, std::byte* evidence);

  [[nodiscard]] int64_t step() const override { return flag_.ticket.step; }
  [[nodiscard]] const Site& site() const override { return site_; }
  Replay start_replay() override;
  [[nodiscard]] bool replay_done() const override { return done_->ready(); }

 protected:
  /// Makes the lone copy, and after the replay keeps what is wanted of it.
  virtual LoneGroup stage(const Lane& lane) = 0;
  virtual void collect(const Lane& /*lane*/, const LoneGroup& /*group*/) {}

  /// Null unless the whole replay ran.
  [[nodiscard]] Probe* finished_probe(bool replayed) {
    return replayed && complete_ ? &*probe_ : nullptr;
  }
  /// For results that differ from a replay's. Another writer would explain that too.
  [[nodiscard]] Verdict verdict_on_difference() const;
  /// For data that differs between the passes, which the program itself may have changed.
  Outcome changed_between_passes(const std::string& cause);
  [[nodiscard]] Case case_for(Verdict verdict, std::string cause) const;
  virtual void describe(Case& found) const = 0;

  Services& services_;
  Backend& backend_;
  Flag flag_;
  Site& site_;
  /// In the arena.
  std::optional<attention::GroupViews> saved_;
  /// Room after it, in the shapes of the results.
  attention::GroupViews replayed_;
  bool complete_ = false;

 private:
  std::optional<Probe> probe_;
  std::optional<Readback<bool>> done_;
};

/// For a block whose fingerprints differ, and for a group with a failed identity.
std::unique_ptr<Task> make_block_task(Services& services, Backend& backend, const Flag& flag,
                                      std::byte* evidence);
std::unique_ptr<Task> make_group_task(Services& services, Backend& backend, const Flag& flag,
                                      std::byte* evidence);

}  // namespace aegis::scores
