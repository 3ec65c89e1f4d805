// The verification of one flagged head group.
#pragma once

#include <mutex>
#include <unordered_set>

#include "backend/readback.h"
#include "core/session.h"
#include "sensors/attention/kernels.h"
#include "sensors/attention/reference.h"

namespace aegis::attention {

/// Sites whose program turned out to change O and the log-sum-exp in place between the passes.
class ForeignSites {
 public:
  void add(uint32_t site) {
    const std::scoped_lock lock(mutex_);
    sites_.insert(site);
  }
  [[nodiscard]] bool contains(uint32_t site) const {
    const std::scoped_lock lock(mutex_);
    return sites_.contains(site);
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_set<uint32_t> sites_;
};

class GroupTask final : public Task {
 public:
  /// `evidence` is null if there is none.
  GroupTask(Session& session, Backend& backend, const AttentionKernel& own, ForeignSites& foreign,
            const Flag& flag, std::byte* evidence);

  [[nodiscard]] int64_t step() const override { return flag_.ticket.step; }
  [[nodiscard]] const Site& site() const override { return site_; }
  std::optional<Outcome> examine() override;
  /// Only a result that is wrong against the reference is replayed.
  [[nodiscard]] double urgency() const override { return INFINITY; }
  Replay start_replay() override;
  [[nodiscard]] bool replay_done() const override { return run_->ready(); }
  Outcome conclude(bool replayed) override;

 private:
  struct Run {
    /// The offsets of a packed replay's queries and keys.
    int32_t starts[4] = {};
    bool complete = false;
  };

  [[nodiscard]] bool is_strong() const;
  [[nodiscard]] Outcome without_reference() const;
  [[nodiscard]] Comparison compare(const GroupViews& group) const;
  void enqueue_replay(Stream stream);
  [[nodiscard]] Case case_for(Verdict verdict, std::string cause, bool replayed) const;
  [[nodiscard]] Bundle bundle(bool replayed) const;

  Session& session_;
  Backend& backend_;
  const AttentionKernel& own_;
  ForeignSites& foreign_;
  Flag flag_;
  Site& site_;
  /// Both lie in the arena, and share their inputs.
  std::optional<GroupViews> saved_;
  GroupViews replayed_;
  Comparison comparison_;
  std::optional<Readback<Run>> run_;
};

}  // namespace aegis::attention
