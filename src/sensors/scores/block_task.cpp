// The verification of a block of scores whose fingerprints differ between the passes.
#include <cinttypes>
#include <cstdio>

#include "core/json_number.h"
#include "core/text.h"
#include "sensors/scores/reference.h"
#include "sensors/scores/task.h"

namespace aegis::scores {
namespace {

using attention::kK;
using attention::kQ;

std::string hex(uint64_t word) {
  char text[19];
  std::snprintf(text, sizeof(text), "0x%016" PRIx64, word);
  return text;
}

bool all_finite(const Matrices& values) {
  bool finite = true;
  for_each_position(values, [&](Position at) { finite &= is_finite(values.value(at)); });
  return finite;
}

class BlockTask final : public FlagTask {
 public:
  using FlagTask::FlagTask;

  std::optional<Outcome> examine() override {
    if (!saved_) {
      // Without the inputs, nothing tells a wrong score from a recomputed input.
      if (!flag_.ticket.same_memory) return Unsettled{};
      return case_for(Verdict::kSuspect,
                      "Attention's scores differed between the forward and the backward pass, and "
                      "the arena had no room for the evidence.");
    }
    const Matrices& q = (*saved_)[kQ];
    const Matrices& k = (*saved_)[kK];
    if (input_fingerprint(q, first_query()) != flag_.queries) changed_.emplace_back("Q");
    if (input_fingerprint(k, 0) != flag_.keys) changed_.emplace_back("K");
    if (!changed_.empty()) return inputs_changed();
    if (!all_finite(q) || !all_finite(k)) return Dismissed{};
    reference_.emplace(q, k, first_query(), flag_.ticket.problem.rule.right == 0,
                       backend_.device().kind);
    return std::nullopt;
  }

  [[nodiscard]] double urgency() const override { return INFINITY; }

  Outcome conclude(bool replayed) override {
    const Probe* probe = finished_probe(replayed);
    const bool repeats = probe != nullptr && probe->last_forward() != probe->last_backward();
    const bool settled = probe != nullptr && !repeats;
    // The device's own word goes first, since the reference rests on a model of its arithmetic.
    const uint64_t reference = reference_->fingerprint();
    right_ = settled ? probe->last_forward() : reference;
    const bool known = settled || reference == flag_.forward || reference == flag_.backward;
    if (known && flag_.forward != *right_) wrong_passes_.emplace_back("forward");
    if (known && flag_.backward != *right_) wrong_passes_.emplace_back("backward");
    // The comparison with the recomputed pass has flagged the same block.
    if (flag_.ticket.recomputed && flag_.forward == *right_) return Dismissed{};
    if (wrong_passes_.size() == 1 && reference == *right_)
      wrong_score_ = reference_->explain(flag_.forward == *right_ ? flag_.backward : flag_.forward);

    std::string cause = "Attention's scores differed between the passes, on the same Q and K.";
    if (known)
      cause += wrong_passes_.size() == 1 ? concat(" The ", wrong_passes_[0], " pass was wrong.")
                                         : " Both passes were wrong.";
    if (repeats) return case_for(Verdict::kReproducible, cause + " They differed in a replay too.");
    if (settled) return case_for(verdict_on_difference(), cause + " They agreed in a replay.");
    return case_for(known ? verdict_on_difference() : Verdict::kSuspect,
                    cause + " The block could not be replayed.");
  }

 private:
  [[nodiscard]] int64_t first_query() const { return flag_.block * kBlockQueries; }

  Outcome inputs_changed() {
    if (flag_.ticket.recomputed) {
      // What leads up to Q and K is the business of the recompute sensor.
      services_.sites.change(site_.id,
                             [](SiteMemory::Entry& site) { site.first_pass_differs = true; });
      return Dismissed{};
    }
    return changed_between_passes(
        concat(changed_.size() == 1 ? changed_[0] : "Q and K",
               " changed in memory between attention's forward and backward pass."));
  }

  LoneGroup stage(const Lane& lane) override {
    const Matrices& q = (*saved_)[kQ];
    const Matrices& k = (*saved_)[kK];
    LoneGroup group = LoneGroup::for_block(lane, q, k, first_query(), flag_.ticket.problem.rule);
    backend_.copy(group.view(kQ).row_band({0, first_query(), 0}), q, lane.stream);
    backend_.copy(group.view(kK), k, lane.stream);
    return group;
  }

  void describe(Case& found) const override {
    const Problem& problem = flag_.ticket.problem;
    const int64_t head = flag_.group.kv_head * (problem.heads / problem.kv_heads) + flag_.head;
    Json prints = {{"forward", hex(flag_.forward)}, {"backward", hex(flag_.backward)}};
    if (right_) prints["recomputed"] = hex(*right_);
    found.details.update({{"check", "fingerprint"},
                          {"head", head},
                          {"first_query", first_query()},
                          {"mismatched_blocks", flag_.assessment.mismatches},
                          {"fingerprints", prints},
                          {"wrong_passes", wrong_passes_},
                          {"changed_inputs", changed_},
                          {"wrong_elements", wrong_score_ ? 1 : 0}});
    if (wrong_score_) {
      found.details["elements"].push_back({{"tensor", "S"},
                                           {"head", head},
                                           {"row", wrong_score_->query},
                                           {"col", wrong_score_->key},
                                           {"observed", number(wrong_score_->observed)},
                                           {"reference", number(wrong_score_->expected)}});
    }
    if (found.bundle) found.bundle->description["call"]["first_query"] = first_query();
  }

  std::vector<std::string> changed_;
  std::optional<BlockReference> reference_;
  std::optional<uint64_t> right_;
  std::vector<std::string> wrong_passes_;
  std::optional<WrongScore> wrong_score_;
};

}  // namespace

std::unique_ptr<Task> make_block_task(Services& services, Backend& backend, const Flag& flag,
                                      std::byte* evidence) {
  return std::make_unique<BlockTask>(services, backend, flag, evidence);
}

}  // namespace aegis::scores
