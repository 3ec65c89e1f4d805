#include "sensors/scores/task.h"

#include "sensors/attention/call.h"
#include "sensors/scores/call.h"

namespace aegis::scores {

FlagTask::FlagTask(Services& services, Backend& backend, const Flag& flag, std::byte* evidence)
    : services_(services),
      backend_(backend),
      flag_(flag),
      site_(services.session.sites().at(flag.ticket.site)) {
  if (evidence == nullptr) return;
  const int64_t end = saved_.emplace(evidence_of(flag)).move_to(evidence);
  replayed_ = *saved_;
  replayed_.move_to(evidence, end, attention::kO);
}

Task::Replay FlagTask::start_replay() {
  const Lane lane = services_.kernels->lane(backend_.device());
  if (backend_.capturing(lane.stream)) return Replay::kLater;
  const auto stuck = [&](Pass pass) {
    return services_.drills.stuck(flag_.ticket.problem, pass, flag_.group, flag_.head);
  };
  done_.emplace(backend_);
  try {
    const LoneGroup group = stage(lane);
    probe_.emplace(lane, group.problem(), Probe::Copy::kEnqueue)
        .run(lane, stuck(Pass::kForward), stuck(Pass::kBackward), &flag_.ticket.problem);
    collect(lane, group);
    complete_ = true;
  } catch (const std::exception& error) {
    // What was enqueued may still use the arena, so the task waits for it all the same.
    services_.session.warnings().warn("a flagged attention call could not be replayed",
                                      error.what());
  }
  done_->seal(lane.stream);
  return Replay::kStarted;
}

Verdict FlagTask::verdict_on_difference() const {
  return services_.session.writes_may_race() ? Verdict::kSuspect : Verdict::kCorruption;
}

Outcome FlagTask::changed_between_passes(const std::string& cause) {
  const Ticket& ticket = flag_.ticket;
  if (services_.sites.read(site_.id).unrepeatable) return Dismissed{};
  if (ticket.same_memory && ticket.proven) return case_for(verdict_on_difference(), cause);
  services_.sites.change(site_.id, [](SiteMemory::Entry& site) { site.unrepeatable = true; });
  return case_for(
      ticket.same_memory || ticket.proven ? Verdict::kSuspect : Verdict::kUnrepeatable,
      cause + (ticket.same_memory
                   ? " This site has never matched, so the program may be writing there."
                   : " The backward pass was given copies, which the program may have compressed "
                     "or recomputed."));
}

Case FlagTask::case_for(Verdict verdict, std::string cause) const {
  const Problem& problem = flag_.ticket.problem;
  const Group& group = flag_.group;
  Case found{verdict, &site_, kOp, flag_.ticket.step, std::move(cause), {}, {}};
  found.details = {{"dtype", to_string(problem.dtype())},
                   {"shape",
                    {{"batch", problem.sequences()},
                     {"heads", problem.heads},
                     {"kv_heads", problem.kv_heads},
                     {"queries", group.queries},
                     {"keys", group.keys},
                     {"width", problem.width}}},
                   {"group", {{"sequence", group.sequence}, {"kv_head", group.kv_head}}},
                   {"flagged_groups", flag_.flagged_groups},
                   {"replayed", complete_},
                   {"elements", Json::array()}};
  if (saved_ && verdict != Verdict::kUnrepeatable) {
    Bundle& bundle = found.bundle.emplace();
    bundle.description = {
        {"call", {{"scale", problem.rule.scale}, {"causal", problem.rule.right == 0}}}};
    for (int part = 0; part < attention::kParts; ++part) {
      if ((*saved_)[part].present())
        bundle.tensors.emplace_back(attention::kPartNames[part], (*saved_)[part]);
    }
  }
  describe(found);
  return found;
}

}  // namespace aegis::scores
