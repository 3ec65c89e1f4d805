#include "sensors/recompute/history.h"

#include <utility>

#include "core/text.h"

namespace aegis {
namespace {

using Kind = Difference::Kind;

std::string seen(const Difference& difference) {
  switch (difference.kind) {
    case Kind::kOperator:
      return concat("A computation went wrong: ", difference.place,
                    " gave two results for the same operands.");
    case Kind::kInput:
      return concat("The segment's ", difference.place,
                    " changed in memory between the forward pass and its recomputation.");
    case Kind::kStructure:
      return concat("The forward pass and its recomputation differ in shape at ", difference.place,
                    ".");
    default:
      return concat("From the same inputs, the forward pass and its recomputation computed ",
                    "different values, no later than ", difference.place, ".");
  }
}

}  // namespace

bool History::claim_watch() {
  if (watched_passes_ == 0) return false;
  --watched_passes_;
  return true;
}

bool History::needs_operators() const {
  return open_ || doubted_ || (every_pass_ && matches_ < kMatchesBefore);
}

void History::watch() {
  if (watches_ == kMostWatches) return;
  ++watches_;
  watched_passes_ = kWatchedPasses;
}

std::vector<HistoryRuling> History::observe(const Difference& difference, int64_t step) {
  std::vector<HistoryRuling> rulings;
  if (retired_) return rulings;
  if (difference.kind == Kind::kOperator) {
    // The operator names the culprit of the difference that it was watched for.
    if (open_ && open_->difference.kind == Kind::kActivation && open_->difference.hazard.empty()) {
      rulings.push_back({Verdict::kCorruption, open_->step, open_->difference,
                         concat(seen(open_->difference), " At step ", step, ", ", difference.place,
                                " gave two results there for the same operands.")});
      open_.reset();
    }
    rulings.push_back({Verdict::kCorruption, step, difference, seen(difference)});
    watch();
  } else if (auto ruling = difference.kind == Kind::kNone ? match(difference.shapes, step)
                                                          : mismatch(difference, step)) {
    rulings.push_back(std::move(*ruling));
  }
  return rulings;
}

std::optional<HistoryRuling> History::match(uint64_t shapes, int64_t step) {
  ++matches_;
  if (std::exchange(last_matched_step_, step) != step) ++matched_steps_;
  if (matched_shapes_.size() < kMostShapes) matched_shapes_.insert(shapes);
  if (!open_ || ++open_->matches_after < kMatchesAfter) return std::nullopt;

  const Difference& difference = open_->difference;
  const bool input = difference.kind == Kind::kInput;
  // A program that reuses a buffer spoils some micro-batches of every step, so a whole step passes.
  if (input && step <= open_->step + 1) return std::nullopt;
  std::string doubt;
  if (doubted_ || open_->differences > 1) {
    doubt = "The site has differed more than once, and no cause was found.";
  } else if (difference.kind == Kind::kStructure) {
    doubt = "The program may have taken another branch.";
  } else if (!input && !difference.hazard.empty()) {
    doubt = concat("The cause may be ", difference.hazard, ", which need not repeat itself.");
  } else if (!input && open_->matches_before < kMatchesBefore) {
    doubt = "The site had matched too few times to show that it is repeatable.";
  } else if (!input && !matched_shapes_.contains(difference.shapes)) {
    doubt = "The site has never matched with inputs of these shapes.";
  }
  HistoryRuling ruling =
      !doubt.empty()
          ? suspect(doubt)
          : HistoryRuling{Verdict::kCorruption, open_->step, difference,
                          concat(seen(difference), " The site matched ", open_->matches_before,
                                 " times before and ", open_->matches_after,
                                 " times after, and nothing in the program explains it.")};
  doubted_ |= !doubt.empty();
  open_.reset();
  return ruling;
}

std::optional<HistoryRuling> History::mismatch(const Difference& difference, int64_t step) {
  if (!difference.explanation.empty()) return retire(difference, open_ ? open_->step : step);
  // Even a changed input waits for later passes: the program may have begun to write it for good.
  if (!open_) {
    open_ = Open{.difference = difference,
                 .step = step,
                 .matches_before = matches_,
                 .clean_steps_before = matched_steps_ - (last_matched_step_ == step ? 1 : 0),
                 .place = {}};
    watch();
    return std::nullopt;
  }
  open_->matches_after = 0;
  // A program parts from itself at one place, and a failing device wherever it happens to.
  if (step > open_->step) {
    open_->wanders |= !open_->place.empty() && open_->place != difference.place;
    open_->place = difference.place;
  }
  if (++open_->differences < kWatchedPasses || step <= open_->step + 2) return std::nullopt;
  std::optional<HistoryRuling> ruling = conclude();
  doubted_ = true;
  open_.reset();
  return ruling;
}

bool History::breaks_clean_history() const {
  const Difference& difference = open_->difference;
  const bool unexplained = difference.kind == Kind::kInput ||
                           (difference.kind == Kind::kActivation && difference.hazard.empty() &&
                            matched_shapes_.contains(difference.shapes));
  return unexplained && !doubted_ && open_->clean_steps_before >= kCleanSteps;
}

std::optional<HistoryRuling> History::conclude() {
  if (!open_) return std::nullopt;
  if (gated_ && breaks_clean_history()) {
    HistoryRuling ruling{
        Verdict::kCorruption, open_->step, open_->difference,
        concat(seen(open_->difference), " The site matched ", open_->matches_before,
               " times before, nothing in the program explains it, and the gate cannot "
               "wait for later passes.")};
    open_.reset();
    return ruling;
  }
  if (matches_ == 0 && !open_->wanders && !doubted_) return retire(open_->difference, open_->step);
  return suspect(open_->differences > 1
                     ? "The site keeps differing, and no cause was found."
                     : "Too few passes have followed to tell a fault from a change of program.");
}

HistoryRuling History::suspect(std::string_view why) const {
  return {Verdict::kSuspect, open_->step, open_->difference,
          concat(seen(open_->difference), " ", why)};
}

HistoryRuling History::retire(Difference difference, int64_t step) {
  if (difference.explanation.empty()) {
    difference.sort = difference.hazard;
    difference.explanation = concat(
        "The site has never matched. The likely cause is ",
        difference.inputs_differ ? "that the program overwrites the input or stores it with loss, "
                                   "so the gradients are wrong."
        : !difference.hazard.empty()
            ? concat(difference.hazard, ".")
            : "state or a generator that is not restored, in which case the gradients are wrong, "
              "or other kernels in the second pass.");
  }
  retired_ = true;
  open_.reset();
  std::string cause = concat(seen(difference), " ", difference.explanation,
                             " Segments that differ in this way are no longer compared.");
  return {Verdict::kUnrepeatable, step, std::move(difference), std::move(cause)};
}

}  // namespace aegis
