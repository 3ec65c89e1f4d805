#include "sensors/matmul/routes.h"

#include "sensors/matmul/call.h"

namespace aegis {
namespace {

/// A trial that needs more memory waits for the end of the step, when activations are freed.
constexpr int64_t kLargeTrialBytes = int64_t{256} << 20;
/// Unless it has waited this many calls, as in a program without steps.
constexpr int64_t kLongestPutOff = 1024;

int64_t trial_bytes(const Matmul& call) {
  return call.a.span_bytes() + call.b.span_bytes() + 2 * call.out.span_bytes();
}

/// The wide route uses a kernel of the vendor's that the program may never have loaded, and a load
/// can wait for a pending receive. Only at a full budget does the trial come with the kind's first
/// call, where the program loads its own.
bool may_block(const Matmul& call, Route route, const Options& options) {
  return call.a.device.kind == DeviceKind::kCuda && route == Route::kWide && options.budget;
}

}  // namespace

Route Routes::candidate(const Matmul& call, Route from) const {
  if (!is_replaceable(call)) return Route::kOwn;
  // The output may have no memory yet, and a new one is aligned.
  for (const Route route : {Route::kFused, Route::kWide}) {
    if (route >= from && executor_.kernels().offers(route, operands_of(call))) return route;
  }
  return Route::kOwn;
}

Routes::Kind& Routes::find(const Matmul& call, uint64_t mode) {
  if (kinds_.size() >= kMostKinds) {
    for (auto& entry : kinds_) poll(entry.second);
    std::erase_if(kinds_, [&](const auto& entry) {
      const Kind& kind = entry.second;
      return kind.last_use + kMostKinds / 2 < uses_ && kind.stage != Stage::kStarting &&
             kind.stage != Stage::kRunning;
    });
  }
  const auto [entry, is_new] = kinds_.try_emplace(kind_of(call, mode));
  Kind& kind = entry->second;
  kind.last_use = ++uses_;
  ++kind.sightings;
  if (is_new) {
    kind.call = call;
    kind.mode = mode;
    kind.route = candidate(call, Route::kFused);
    if (kind.route == Route::kOwn && !Trial::can_measure_precision(call)) {
      kind.stage = Stage::kSettled;
    } else if (eager_left_ > 0) {
      kind.eager = true;
      --eager_left_;
    }
  }
  return kind;
}

void Routes::poll(Kind& kind) {
  if (kind.stage != Stage::kRunning || !kind.trial->ready()) return;
  kind.stage = Stage::kSettled;
  if (kind.route == Route::kOwn) {
    kind.precision = kind.trial->precision();
  } else if (!kind.trial->same_bits()) {
    kind.route = kind.route == Route::kFused ? candidate(kind.call, Route::kWide) : Route::kOwn;
    if (kind.route != Route::kOwn) kind.stage = Stage::kWanted;
  }
  kind.trial.reset();
}

void Routes::start(Kind& kind, std::unique_lock<std::mutex>& lock) {
  Trial& trial = kind.trial.emplace(executor_);
  const Route route = kind.route;
  kind.stage = Stage::kStarting;
  lock.unlock();
  try {
    const Meter meter = session_.governor().time(Cost::kTrials, executor_.backend().device());
    route == Route::kOwn ? trial.measure_precision(kind.call) : trial.compare(kind.call, route);
  } catch (const std::exception& error) {
    session_.warnings().warn("a trial failed, so some matmuls are checked with a wider tolerance",
                             error.what());
  }
  lock.lock();
  kind.stage = Stage::kRunning;
  poll(kind);
}

Routes::Choice Routes::choice_for(const Kind& kind, const Mode& mode, bool may_be_wide) const {
  const bool usable = kind.stage == Stage::kSettled && (may_be_wide || kind.route != Route::kWide);
  const Route route = usable ? kind.route : Route::kOwn;
  const DType dtype = kind.call.a.dtype;
  const Precision precision = kind.precision.value_or(
      Precision{dtype == DType::kFloat32 ? mode.fp32_fraction_bits : uint8_t{23}, {}});
  Arithmetic arithmetic = executor_.kernels().arithmetic(route, dtype, precision.fraction_bits);
  arithmetic.fraction_bits = precision.fraction_bits;
  arithmetic.rounding = precision.rounding;
  arithmetic.measured = kind.precision.has_value();
  arithmetic.narrow_partial_sums |=
      route == Route::kOwn && size_of(dtype) == 2 && mode.narrow_partial_sums;
  return {route, arithmetic};
}

Routes::Choice Routes::choose(const Matmul& call, const Mode& mode) {
  std::unique_lock lock(mutex_);
  Kind& kind = find(call, mode.digest);
  poll(kind);
  if (kind.stage == Stage::kWanted &&
      (kind.eager ||
       (kind.sightings >= kRepeatsBeforeTrial && session_.governor().affords(Cost::kTrials)))) {
    if (trial_bytes(call) <= kLargeTrialBytes && !may_block(call, kind.route, session_.options())) {
      start(kind, lock);
    } else {
      kind.stage = Stage::kPutOff;
      if (put_off_.size() < kMostKinds) put_off_.push_back(kind_of(call, mode.digest));
    }
  } else if (kind.stage == Stage::kPutOff && kind.sightings > kLongestPutOff) {
    start(kind, lock);
  }
  return choice_for(kind, mode);
}

Routes::Choice Routes::recall(const Matmul& call, const Mode& mode, bool may_be_wide) {
  const std::scoped_lock lock(mutex_);
  Kind& kind = find(call, mode.digest);
  poll(kind);
  return choice_for(kind, mode, may_be_wide);
}

void Routes::idle() {
  std::unique_lock lock(mutex_);
  const std::vector<uint64_t> waiting = std::exchange(put_off_, {});
  if (waiting.empty()) return;
  lock.unlock();
  const uint64_t mode = session_.mode(executor_.backend()).digest;
  const bool capturing = executor_.backend().capturing(executor_.stream());
  lock.lock();
  for (const uint64_t key : waiting) {
    const auto entry = kinds_.find(key);
    if (entry == kinds_.end() || entry->second.stage != Stage::kPutOff) continue;
    if (entry->second.mode == mode && !capturing) {
      start(entry->second, lock);
    } else {
      put_off_.push_back(key);
    }
  }
}

void Routes::revoke(const Matmul& call, uint64_t mode) {
  const std::scoped_lock lock(mutex_);
  const auto entry = kinds_.find(kind_of(call, mode));
  if (entry != kinds_.end() && entry->second.stage == Stage::kSettled)
    entry->second.route = Route::kOwn;
}

}  // namespace aegis
