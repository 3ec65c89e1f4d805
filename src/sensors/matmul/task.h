// The verification of one flagged block.
#pragma once

#include <array>

#include "backend/readback.h"
#include "core/session.h"
#include "sensors/matmul/executor.h"
#include "sensors/matmul/verdict.h"

namespace aegis {

/// Calls that share the fault of an `always` drill.
uint64_t drill_kind(const Ticket& ticket);

/// Remembers how large round-off has been seen to get. For the verifier alone.
class RoundOffRecord {
 public:
  void dismissed(double score);
  /// Whether a flag that cannot be looked into is worth a `suspect`.
  [[nodiscard]] bool is_strong(const Flag& flag) const;

 private:
  double highest_ = 0;
  bool overflowed_ = false;
};

class MatmulTask : public Task {
 public:
  /// `evidence` is null if it was lost.
  MatmulTask(Session& session, Executor& executor, RoundOffRecord& record, const Flag& flag,
             std::byte* evidence);

  [[nodiscard]] int64_t step() const override { return flag_.ticket.step; }
  [[nodiscard]] const Site& site() const override { return site_; }
  std::optional<Outcome> examine() override;
  [[nodiscard]] double urgency() const override { return urgency_; }
  Replay start_replay() override;
  [[nodiscard]] bool replay_done() const override { return runs_->ready(); }
  Outcome conclude(bool replayed) override;

 protected:
  struct Run {
    Inspection inspection;
    alignas(double) std::byte out[sizeof(double) * kBlock * kBlock];
  };
  struct Runs {
    std::array<Run, 2> both;
    bool complete = false;
  };

  virtual void enqueue_replays(Stream stream);
  [[nodiscard]] Observation observe(Run& run) const;
  [[nodiscard]] Case case_for(const Ruling& ruling, std::span<const Observation> replays) const;
  [[nodiscard]] Json list_elements(const BlockMask& elements,
                                   std::span<const Observation> replays) const;
  [[nodiscard]] Bundle bundle(std::span<const Observation> replays) const;

  Session& session_;
  Executor& executor_;
  RoundOffRecord& record_;
  Flag flag_;
  Site& site_;
  /// The copy in the arena, unless it was lost.
  Operands block_;
  bool torn_ = false;
  std::optional<Reference> reference_;
  double urgency_ = 0;
  std::optional<Readback<Runs>> runs_;
};

}  // namespace aegis
