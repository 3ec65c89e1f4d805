// The verification of a head group in which an identity failed.
//
// Such a fault may be far below any bound on the round-off of a 16-bit result. The kernels repeat
// their bits, so the group is compared with its replay, and meets the reference only if they agree.
#include "core/json_number.h"
#include "core/text.h"
#include "sensors/attention/call.h"
#include "sensors/attention/reference.h"
#include "sensors/scores/task.h"

namespace aegis::scores {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

/// The reference takes time with the square of the length, and `verify` waits for it.
constexpr double kMostReferenceScores = 0x1p28;

class GroupTask final : public FlagTask {
 public:
  using FlagTask::FlagTask;

  std::optional<Outcome> examine() override {
    if (saved_) return std::nullopt;
    return unverified("the arena had no room for the evidence.");
  }

  [[nodiscard]] double urgency() const override {
    return flag_.assessment.identities.worst() / flag_.ticket.widening;
  }

  Outcome conclude(bool replayed) override {
    Probe* probe = finished_probe(replayed);
    if (probe == nullptr) return unverified("the call could not be replayed.");
    for (const Part part : {kO, kLse}) compare_with_replay(part);
    if (differences_.total() + differences_.wrong[kLse] > 0) return forward_differed();
    for (const Part part : {kDQ, kDK, kDV}) compare_with_replay(part);
    if (differences_.total() > 0)
      return case_for(
          verdict_on_difference(),
          concat("An identity of attention failed, and a replay on the same inputs gave another ",
                 named(), "."));
    if (flag_.ticket.arithmetic.ordered && cured_by(probe->assessment())) {
      return case_for(verdict_on_difference(),
                      "An identity of attention's accumulators failed, and held in a replay on the "
                      "same inputs. The rounded results, which training uses, were right.");
    }
    return repeated();
  }

 private:
  /// The largest residual as a multiple of what it would be allowed with rounded results.
  [[nodiscard]] double visibility() const {
    Ticket rounded = flag_.ticket;
    rounded.arithmetic.unit = format_of(rounded.problem.dtype()).unit;
    double worst = 0;
    for (int i = 0; i < kIdentities; ++i) {
      // Where O's accumulators are checked, its score may be theirs.
      const int like = i == kOutputs && rounded.arithmetic.row_sums ? kQueries : i;
      worst = fmax(worst, flag_.assessment.identities.of[i] *
                              scores::tolerance_of(like, flag_.ticket, flag_.group) /
                              scores::tolerance_of(like, rounded, flag_.group));
    }
    return worst;
  }

  Outcome unverified(const char* why) {
    constexpr double kStrong = 8;
    if (visibility() < kStrong || !is_finite(visibility()) || !flag_.ticket.same_memory)
      return round_off<Unsettled>();
    return case_for(
        Verdict::kSuspect,
        concat("An identity of attention was off by far more than round-off, and ", why));
  }

  template <typename Result>
  Outcome round_off() {
    if (is_finite(urgency())) site_.tolerance.dismissed(flag_.ticket.widening);
    return Result{};
  }

  Outcome forward_differed() {
    // A program that rewrites V or O changes much of O, and does so from the start.
    const bool widespread = differences_.wrong[kO] > (*saved_)[kO].size() / 2;
    const std::string cause = concat("Attention's ", named(),
                                     " differed from a replay: the forward pass was wrong, or its "
                                     "result or V changed in memory.");
    if (widespread || !flag_.ticket.same_memory) return changed_between_passes(cause);
    if (services_.sites.read(site_.id).unrepeatable) return Dismissed{};
    return case_for(verdict_on_difference(), cause);
  }

  Outcome repeated() {
    constexpr double kWorthReference = 1.0 / 16;
    if (visibility() < kWorthReference) {
      return flag_.assessment.identities.worst() > AdaptiveTolerance::kCap ? round_off<Unsettled>()
                                                                           : round_off<Dismissed>();
    }
    const Problem& problem = flag_.ticket.problem;
    if (static_cast<double>((*saved_)[kLse].size() * flag_.group.keys) > kMostReferenceScores)
      return unverified(
          "a replay gave the same results. The group is too large for the reference.");
    Rounding rounding = rounding_of(problem.dtype());
    rounding.tiny = fmax(2 * rounding.tiny, format_of(DType::kFloat32).min_normal);
    differences_ = compare_with_reference(*saved_, problem.rule, rounding, true);
    if (differences_.total() == 0) return round_off<Dismissed>();
    return case_for(Verdict::kReproducible,
                    concat("Attention's ", named(),
                           " differed from a reference on the CPU by more than round-off allows, "
                           "and a replay gave the same."));
  }

  [[nodiscard]] bool cured_by(const Assessment& replay) const {
    for (int i = 0; i < kIdentities; ++i) {
      const double score = flag_.assessment.identities.of[i];
      if (is_finite(score) && score > flag_.ticket.widening && replay.identities.of[i] < score / 2)
        return true;
    }
    return false;
  }

  /// Where dQ is summed in no fixed order, it may round either way, and its terms may cancel.
  void compare_with_replay(Part part) {
    const Matrices& saved = (*saved_)[part];
    const Matrices& again = replayed_[part];
    const bool loose = part == kDQ && !flag_.ticket.arithmetic.ordered;
    const Format format = format_of(saved.dtype);
    double largest = 0;
    if (loose)
      for_each_position(again,
                        [&](Position at) { largest = fmax(largest, fabs(again.value(at))); });
    for_each_position(saved, [&](Position at) {
      if (saved.bits(at) == again.bits(at)) return;
      const double observed = saved.value(at);
      const double expected = again.value(at);
      if (!is_finite(observed) && !is_finite(expected)) return;
      const double slack = format.unit * (4 * fabs(expected) + largest / 4) + format.quantum();
      if (loose && (!is_finite(expected) || fabs(observed - expected) <= slack)) return;
      ++differences_.wrong[part];
      if (differences_.listed.size() < Comparison::kMostListed)
        differences_.listed.push_back({part, at, observed, expected});
    });
  }

  [[nodiscard]] std::vector<std::string> wrong_results() const {
    std::vector<std::string> names;
    for (int part = kO; part < kParts; ++part) {
      if (differences_.wrong[part] > 0) names.emplace_back(kPartNames[part]);
    }
    return names;
  }

  [[nodiscard]] std::string named() const {
    std::string text;
    for (const std::string& name : wrong_results()) text += (text.empty() ? "" : " and ") + name;
    return text;
  }

  LoneGroup stage(const Lane& lane) override {
    LoneGroup group(lane, (*saved_)[kQ], (*saved_)[kK], flag_.ticket.problem.rule);
    for (const Part part : {kQ, kK, kV, kDO})
      backend_.copy(group.view(part), (*saved_)[part], lane.stream);
    return group;
  }

  void collect(const Lane& lane, const LoneGroup& group) override {
    for (int part = kO; part < kParts; ++part)
      backend_.copy(replayed_[part], group.view(part), lane.stream);
  }

  void describe(Case& found) const override {
    const Problem& problem = flag_.ticket.problem;
    const Scores& scores = flag_.assessment.identities;
    found.details.update({{"check", "identities"},
                          {"score", number(scores.worst())},
                          {"wrong_results", wrong_results()},
                          {"wrong_elements", differences_.total() + differences_.wrong[kLse]}});
    for (int i = 0; i < kIdentities; ++i)
      found.details["scores"][kIdentityNames[i]] = number(scores.of[i]);
    for (const WrongElement& element : differences_.listed) {
      const int64_t shared = Problem::by_key(element.part) ? 1 : problem.heads / problem.kv_heads;
      found.details["elements"].push_back(
          {{"tensor", kPartNames[element.part]},
           {"head", flag_.group.kv_head * shared + element.at.batch},
           {"row", element.at.row},
           {"col", element.at.col},
           {"observed", number(element.observed)},
           {"reference", number(element.reference)}});
    }
    for (int part = kO; part < kParts && found.bundle && complete_; ++part)
      found.bundle->tensors.emplace_back(concat("replay_", kPartNames[part]), replayed_[part]);
  }

  Comparison differences_;
};

}  // namespace

std::unique_ptr<Task> make_group_task(Services& services, Backend& backend, const Flag& flag,
                                      std::byte* evidence) {
  return std::make_unique<GroupTask>(services, backend, flag, evidence);
}

}  // namespace aegis::scores
