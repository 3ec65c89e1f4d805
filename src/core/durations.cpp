#include "core/durations.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace aegis {
namespace {

/// This many are timed at once, and then one in so many.
constexpr int64_t kFirstTimings = 4;
constexpr int64_t kSparseInterval = 17;
/// A baseline for which the program's kernel runs a second time costs as much as the operation.
constexpr int64_t kDemandedInterval = 2003;
/// So it is demanded only if this many calls in a row have been sampled.
constexpr int64_t kPatience = 64;

/// As shares of a replacement's time: its cost until there are pairs enough, and its least cost,
/// since one that seems free would take all of the sampling.
constexpr double kAssumedExcess = 0.05;
constexpr double kLeastExcess = 0.003;
constexpr int64_t kLeastPairs = 3;

}  // namespace

void Typical::add(double value) {
  latest_[count_++ % std::ssize(latest_)] = static_cast<float>(value);
  auto sorted = latest_;
  const int64_t size = std::min(count_, std::ssize(latest_));
  std::sort(sorted.begin(), sorted.begin() + size);
  const int64_t cut = (size + 1) / 4;
  value_ = std::accumulate(sorted.begin() + cut, sorted.begin() + size - cut, 0.0) /
           static_cast<double>(size - 2 * cut);
}

bool Durations::wants(Span span) {
  switch (span) {
    case Span::kExtra:
      ++extras_;
      return extras_ <= kFirstTimings || !sparse_ || extras_ % kSparseInterval == 0;
    case Span::kReplacement:
      waiting_ |= ++replacements_ > next_pair_;
      return waiting_;
    case Span::kBaseline: {
      const bool demanded = std::exchange(demanded_, false);
      if (!demanded) last_unsampled_ = replacements_;
      // After a demanded baseline the operands are in the cache, so the next call begins no pair.
      const int64_t gap = pairs_begun_ + 1 < kFirstTimings ? 0
                          : demanded                       ? kDemandedInterval
                          : sparse_                        ? kSparseInterval
                                                           : 0;
      if (!waiting_) {
        next_pair_ = std::min(next_pair_, replacements_ + gap);
        return false;
      }
      waiting_ = false;
      ++pairs_begun_;
      next_pair_ = replacements_ + gap + (demanded ? 1 : 0);
      return true;
    }
  }
  return false;
}

bool Durations::demands_baseline() {
  const bool unsampled_calls_come = last_unsampled_ && replacements_ - *last_unsampled_ < kPatience;
  demanded_ = waiting_ && replacements_ >= kFirstTimings && !unsampled_calls_come;
  return demanded_;
}

void Durations::record(Span span, double seconds_per_work) {
  if (span == Span::kExtra) {
    extra_.add(seconds_per_work);
  } else if (span == Span::kReplacement) {
    unpaired_ = seconds_per_work;
    // The first call also compiles its kernel.
    replacement_ = replacement_ > 0 ? std::min(replacement_, seconds_per_work) : seconds_per_work;
  } else if (const auto replacement = std::exchange(unpaired_, std::nullopt)) {
    excess_.add(*replacement - seconds_per_work);
  }
}

std::optional<double> Durations::price(Span span) const {
  if (span == Span::kBaseline) return 0;
  if (span == Span::kExtra)
    return extra_.count() > 0 ? std::optional(extra_.value()) : std::nullopt;
  if (replacement_ == 0) return std::nullopt;
  return excess_.count() < kLeastPairs ? kAssumedExcess * replacement_
                                       : std::max(excess_.value(), kLeastExcess * replacement_);
}

}  // namespace aegis
