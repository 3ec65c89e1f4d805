#include "sensors/attention/task.h"

#include "core/json_number.h"
#include "core/text.h"
#include "sensors/attention/call.h"

namespace aegis::attention {
namespace {

/// A signal is far beyond round-off from this multiple of the tolerance, and this share of the size
/// of the identity's terms. A fault adds to that size, so the share never gets much above one.
constexpr double kStrongScore = 8;
constexpr double kStrongShare = 0.125;

/// The first pass that went wrong, since the second only follows from it.
std::vector<std::string> wrong_results(const Comparison& comparison) {
  if (comparison.forward_wrong()) return {kPartNames[kO]};
  std::vector<std::string> names;
  for (const Part part : {kDQ, kDK, kDV}) {
    if (comparison.wrong[part] > 0) names.emplace_back(kPartNames[part]);
  }
  return names;
}

}  // namespace

GroupTask::GroupTask(Session& session, Backend& backend, const AttentionKernel& own,
                     ForeignSites& foreign, const Flag& flag, std::byte* evidence)
    : session_(session),
      backend_(backend),
      own_(own),
      foreign_(foreign),
      flag_(flag),
      site_(session.sites().at(flag.ticket.site)) {
  if (evidence == nullptr) return;
  const int64_t end = saved_.emplace(flag.ticket.problem.views(flag.group)).move_to(evidence);
  replayed_ = *saved_;
  replayed_.move_to(evidence, end, kO);
}

bool GroupTask::is_strong() const {
  const Ticket& ticket = flag_.ticket;
  const double score = flag_.scores.worst();
  // Overflow is routine in fp16, and a bias may hold what is not finite.
  if (!is_finite(score))
    return ticket.problem.dtype() != DType::kFloat16 && ticket.problem.parts[kBias].data == nullptr;
  return score > kStrongScore && score * kTolerance * ticket.rounding.unit > kStrongShare;
}

Outcome GroupTask::without_reference() const {
  if (!is_strong() || foreign_.contains(site_.id) || session_.writes_may_race()) return Unsettled{};
  return case_for(Verdict::kSuspect,
                  concat("An identity of attention was off by far more than round-off, and ",
                         saved_ ? "the group is too large for the reference."
                         : flag_.ticket.keep_evidence
                             ? "the arena had no room for the evidence."
                             : "there is no reference for this form, such as one with dropout."),
                  false);
}

Comparison GroupTask::compare(const GroupViews& group) const {
  const Ticket& ticket = flag_.ticket;
  return compare_with_reference(group, ticket.problem.rule, ticket.rounding, ticket.own_forward);
}

std::optional<Outcome> GroupTask::examine() {
  if (!saved_) return without_reference();
  // The reference is quadratic, and `verify` waits for it, perhaps with a collective pending.
  constexpr double kMostScoresForWeakSignal = 0x1p26;
  constexpr double kMostScores = 0x1p29;
  const double scores = static_cast<double>((*saved_)[kQ].batch * flag_.group.queries) *
                        static_cast<double>(flag_.group.keys);
  if (scores > kMostScoresForWeakSignal && !is_strong()) {
    if (is_finite(flag_.scores.worst())) site_.tolerance.dismissed(flag_.ticket.widening);
    return Unsettled{};
  }
  if (scores > kMostScores) return without_reference();
  comparison_ = compare(*saved_);
  if (comparison_.total() > 0) return std::nullopt;
  if (comparison_.foreign_statistics && flag_.ticket.own_forward) {
    foreign_.add(site_.id);
  } else if (is_finite(flag_.scores.worst())) {
    site_.tolerance.dismissed(flag_.ticket.widening);
  }
  return Dismissed{};
}

Task::Replay GroupTask::start_replay() {
  const Stream stream = session_.host().stream(backend_.device());
  if (backend_.capturing(stream) || session_.mode(backend_).digest != flag_.ticket.mode)
    return Replay::kLater;
  const Readback<Run>& run = run_.emplace(backend_);
  try {
    enqueue_replay(stream);
    run->complete = true;
  } catch (const std::exception& error) {
    // What was enqueued may still use the arena, so the task waits for it all the same.
    session_.warnings().warn("a flagged attention call could not be replayed", error.what());
  }
  run.seal(stream);
  return Replay::kStarted;
}

void GroupTask::enqueue_replay(Stream stream) {
  // The group runs at its own place among zeros, so that a bug that needs the full shape repeats.
  const Ticket& ticket = flag_.ticket;
  const Group& group = flag_.group;
  std::vector<std::shared_ptr<void>> memory;
  const auto zeros = [&](int64_t bytes) {
    void* data = memory.emplace_back(session_.host().allocate(backend_.device(), bytes)).get();
    backend_.fill(data, 0, bytes, stream);
    return data;
  };
  Attention call;
  call.op = ticket.op;
  call.rule = ticket.problem.rule;
  for (int part = 0; part < kParts; ++part) {
    if (!(*saved_)[part].present()) continue;
    TensorView& tensor = call.*kMembers[part] = tensor_of(ticket.problem, part, backend_.device());
    if (part >= kO) tensor.set_row_major();
    tensor.data = zeros(tensor.span_bytes());
  }
  if (ticket.problem.packed()) {
    int32_t* offsets = (*run_)->starts;
    std::ranges::copy(std::array{group.first_query, group.first_query + group.queries,
                                 group.first_key, group.first_key + group.keys},
                      offsets);
    auto* starts = static_cast<int32_t*>(zeros(sizeof(Run::starts)));
    backend_.copy(Matrices::dense(starts, DType::kFloat32, 1, 1, 4),
                  Matrices::dense(offsets, DType::kFloat32, 1, 1, 4), stream);
    call.packing = {starts, starts + 2, 1};
  }
  const GroupViews place = problem_of(call).views(group);
  for (int part = 0; part < kO; ++part) {
    if (place[part].present()) backend_.copy(place[part], (*saved_)[part], stream);
  }
  own_(call);
  for (int part = kO; part < kParts; ++part) {
    const DrillTarget target(call.op, part, call.*kMembers[part], session_.options().inject);
    if (const auto fault = session_.injector().stuck(target.kind))
      backend_.spoil(target.sample, *fault, stream);
    backend_.copy(replayed_[part], place[part], stream);
  }
}

Outcome GroupTask::conclude(bool replayed) {
  replayed = replayed && (*run_)->complete;
  std::string cause = "Attention's";
  const char* separator = " ";
  for (const std::string& name : wrong_results(comparison_))
    cause += std::exchange(separator, " and ") + name;
  cause += " differed from a reference on the CPU by more than round-off allows";
  if (replayed && compare(replayed_).total() == 0) {
    // Between the passes, the program itself may have changed the inputs or O.
    const bool sure = !session_.writes_may_race() &&
                      !(comparison_.forward_wrong() && foreign_.contains(site_.id));
    return case_for(sure ? Verdict::kCorruption : Verdict::kSuspect,
                    cause + ". A replay on the same inputs was right.", true);
  }
  // Disagreeing everywhere while the identities nearly hold is the mark of a wrong reference.
  if (comparison_.widespread && !is_strong()) return Unsettled{};
  if (!replayed)
    return case_for(Verdict::kSuspect, cause + ", and the call could not be replayed.", false);
  return case_for(Verdict::kReproducible, cause + ", and a replay was wrong too.", true);
}

Case GroupTask::case_for(Verdict verdict, std::string cause, bool replayed) const {
  const Ticket& ticket = flag_.ticket;
  const Problem& problem = ticket.problem;
  Case found{verdict, &site_, ticket.op, ticket.step, std::move(cause), {}, {}};
  Json scores = Json::object();
  for (int identity = 0; identity < kIdentities; ++identity) {
    if ((ticket.identities >> identity & 1) != 0)
      scores[kIdentityNames[identity]] = number(flag_.scores.of[identity]);
  }
  Json elements = Json::array();
  for (const WrongElement& element : comparison_.listed) {
    const int64_t shared = Problem::by_key(element.part) ? 1 : problem.heads / problem.kv_heads;
    elements.push_back({{"tensor", kPartNames[element.part]},
                        {"head", flag_.group.kv_head * shared + element.at.batch},
                        {"row", element.at.row},
                        {"col", element.at.col},
                        {"observed", number(element.observed)},
                        {"reference", number(element.reference)}});
  }
  found.details = {
      {"dtype", to_string(problem.dtype())},
      {"shape",
       {{"batch", problem.sequences()},
        {"heads", problem.heads},
        {"kv_heads", problem.kv_heads},
        {"queries", flag_.group.queries},
        {"keys", flag_.group.keys},
        {"width", problem.width}}},
      {"route", route_of(ticket.identities)},
      {"group", {{"sequence", flag_.group.sequence}, {"kv_head", flag_.group.kv_head}}},
      {"flagged_groups", flag_.flagged_groups},
      {"score", number(flag_.scores.worst())},
      {"scores", scores},
      {"replayed", replayed},
      {"wrong_results", wrong_results(comparison_)},
      {"wrong_elements", comparison_.total()},
      {"elements", elements}};
  if (saved_) found.bundle = bundle(replayed);
  return found;
}

Bundle GroupTask::bundle(bool replayed) const {
  const AttentionRule& rule = flag_.ticket.problem.rule;
  Bundle bundle;
  bundle.description = {{"call",
                         {{"scale", rule.scale},
                          {"softcap", rule.softcap},
                          {"left", rule.left},
                          {"right", rule.right},
                          {"align_ends", rule.align_ends},
                          {"own_forward", flag_.ticket.own_forward}}}};
  for (int part = 0; part < kParts; ++part) {
    if ((*saved_)[part].present()) bundle.tensors.emplace_back(kPartNames[part], (*saved_)[part]);
    if (replayed && part >= kO)
      bundle.tensors.emplace_back(concat("replay_", kPartNames[part]), replayed_[part]);
  }
  return bundle;
}

}  // namespace aegis::attention
