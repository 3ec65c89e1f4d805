// What the attention sensor needs from a back end.
#pragma once

#include <memory>
#include <vector>

#include "aegis/host.h"
#include "backend/backend.h"
#include "graphs/draw.h"
#include "sensors/attention/identities.h"

namespace aegis::attention {

/// Everything about a check that its verification needs.
struct Ticket {
  const char* op = "";
  Problem problem;
  Rounding rounding;
  uint32_t identities = kAllIdentities;
  bool own_forward = true;
  /// Whether there is a reference for this call, and so a use for evidence.
  bool keep_evidence = true;
  float widening = 1;
  uint32_t site = 0;
  int64_t step = 0;
  uint64_t mode = 0;
  /// In a CUDA graph, this says whether the check runs, and gives its widening and its step.
  Draw* draw = nullptr;
};

/// A group's worst residuals over their tolerances. Infinite if its results are not finite.
struct Scores {
  double of[kIdentities] = {};

  [[nodiscard]] AEGIS_HD double worst() const {
    return fmax(fmax(of[kValues], of[kKeys]), fmax(of[kQueries], of[kOutputs]));
  }

  /// Keeps what counts of the channels' worst scores, and tallies a group that cannot be judged.
  AEGIS_HD void qualify(const Ticket& ticket, uint32_t notes, const Outbox& outbox) {
    const Finiteness state = finiteness(notes, ticket.own_forward);
    if (state == Finiteness::kExcused) outbox.count(SensorId::kAttention, Tally::kNonFinite, 1);
    for (int identity = 0; identity < kIdentities; ++identity) {
      const bool holds = (usable(ticket.identities, notes) >> identity & 1) != 0;
      if (!holds || state == Finiteness::kExcused) of[identity] = 0;
      if (state == Finiteness::kWrong) of[identity] = INFINITY;
    }
  }
};

/// A call posts at most one: that of its worst group.
struct Flag {
  Ticket ticket;
  Group group;
  Scores scores;
  int64_t flagged_groups = 0;
};

/// The head groups of a call that are checked.
struct GroupRange {
  int64_t first = 0;
  int64_t count = 0;
};

class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

  /// Enqueues the sums and their comparison, which may post a `Flag`.
  virtual void check(const Ticket& ticket, GroupRange range, Stream stream) = 0;
};

std::unique_ptr<Kernels> make_cpu_kernels(Backend& backend);
std::unique_ptr<Kernels> make_cuda_kernels(Backend& backend, Host& host);

/// Each group's scores, for tensors in host memory.
std::vector<Scores> score_on_cpu(const Ticket& ticket, GroupRange range, const Outbox& outbox);

}  // namespace aegis::attention
