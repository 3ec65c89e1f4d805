#include "sensors/recompute/checker.h"

#include <iomanip>

#include "core/text.h"

namespace aegis {
namespace {

std::string hexadecimal(uint64_t value) {
  return concat(std::hex, std::setfill('0'), std::setw(16), value);
}

}  // namespace

RecomputeChecker::Record& RecomputeChecker::record_of(const Site& site) {
  const Options& options = session_.options();
  const bool gated = options.gate && options.on_sdc == OnSdc::kStop;
  return records_.try_emplace(&site, Record{History(!options.budget, gated)}).first->second;
}

std::shared_ptr<Segment> RecomputeChecker::admit(const SiteKey& key) {
  poll();
  const Site& site = session_.sites().find(key);
  const bool sampled = session_.governor().admit(site, session_.step(), 0).has_value();
  auto segment = std::make_shared<Segment>(session_.coverage(), site);
  segment->first.step = session_.step();
  {
    const std::scoped_lock lock(mutex_);
    Record& record = record_of(site);
    const bool watched = record.history.claim_watch();
    segment->thorough = watched || record.history.needs_operators();
    segment->recomputed_operators = record.recomputed_operators;
    if (record.history.retired()) {
      segment->abandon("unrepeatable");
    } else if (!sampled && !watched) {
      segment->abandon("not sampled");
    }
  }
  const Injector& injector = session_.injector();
  const bool drilled = injector.aims_at("saved") || injector.aims_at("recompute");
  return segment->checked || drilled ? segment : nullptr;
}

std::shared_ptr<Segment> RecomputeChecker::unsegmented(Pass pass, Device device) {
  std::unique_lock lock(unsegmented_mutex_);
  if (pass == Pass::kForward && unsegmented_pass_ != pass) {
    lock.unlock();
    close_unsegmented();
    auto segment = admit(
        {SensorId::kRecompute, session_.sites().layer("compiled code"), "recomputation", device});
    if (segment) segment->thorough = segment->unsegmented = true;
    lock.lock();
    unsegmented_ = std::move(segment);
  }
  unsegmented_pass_ = pass;
  if (!unsegmented_) return nullptr;
  const std::scoped_lock traces(unsegmented_->mutex);
  const Trace& trace = pass == Pass::kForward ? unsegmented_->first : unsegmented_->second;
  return trace.prints.size() < Trace::kMostEntries ? unsegmented_ : nullptr;
}

void RecomputeChecker::close_unsegmented() {
  std::unique_lock lock(unsegmented_mutex_);
  const auto segment = std::exchange(unsegmented_, nullptr);
  const auto pass = std::exchange(unsegmented_pass_, std::nullopt);
  lock.unlock();
  if (!segment || pass != Pass::kBackward) return;
  std::unique_lock traces(segment->mutex);
  // Other threads may still hold the pair, so what is judged is a segment of its own.
  auto closed = std::make_shared<Segment>(session_.coverage(), segment->site);
  closed->counted = segment->counted.exchange(true);
  closed->checked = segment->checked.exchange(false);
  closed->unsegmented = true;
  closed->first = std::exchange(segment->first, {});
  Trace second = std::exchange(segment->second, {});
  traces.unlock();
  second.step = closed->first.step;
  submit(std::move(closed), std::move(second), 1);
}

void RecomputeChecker::submit(std::shared_ptr<Segment> segment, Trace second, int64_t operators) {
  {
    const std::scoped_lock lock(mutex_);
    record_of(segment->site).recomputed_operators = operators;
    if (!segment->checked) return;
    if (pending_.size() == kMostPending) return segment->count_unchecked("queue full");
    pending_.push_back({std::move(segment), std::move(second)});
  }
  poll();
}

Backend& RecomputeChecker::backend(Device device) {
  Backend* found = session_.devices().get(device);
  if (found == nullptr) throw std::runtime_error("the device is not supported");
  return *found;
}

Print RecomputeChecker::print(const RawTensor& tensor, const Site& site) {
  Backend& its_backend = backend(tensor.device);
  Stream stream = session_.host().stream(tensor.device);
  if (its_backend.capturing(stream)) throw std::runtime_error("a CUDA graph is being captured");
  std::unique_lock lock(printers_mutex_);
  auto& printer = printers_[Devices::slot(tensor.device)];
  if (!printer) printer = std::make_unique<Printer>(its_backend);
  lock.unlock();
  const Meter meter =
      session_.governor().time_check(site, static_cast<double>(words_of(tensor).bytes));
  return printer->take(tensor, stream);
}

void RecomputeChecker::poll() {
  const std::scoped_lock lock(mutex_);
  while (!pending_.empty() && pending_.front().second.ready() &&
         pending_.front().segment->first.ready()) {
    const Pair pair = std::move(pending_.front());
    pending_.pop_front();
    judge(pair);
  }
}

void RecomputeChecker::judge(const Pair& pair) {
  Segment& segment = *pair.segment;
  const Difference difference = compare(segment.first, pair.second);
  if (difference.compared == 0) return segment.count_unchecked("nothing to compare");
  if (difference.kind != Difference::Kind::kNone &&
      difference.kind != Difference::Kind::kOperator) {
    if (segment.inputs_rebuilt && difference.inputs_differ)
      return segment.count_unchecked("the enclosing segment differed");
    // Optimizers may write weights in ways that leave no other sign.
    if (pair.second.step != segment.first.step)
      return segment.count_unchecked("a step ended between the passes");
  }
  if (!segment.counted.exchange(true)) {
    const char* route = segment.unsegmented                 ? "operators"
                        : segment.first.activations.empty() ? "inputs only"
                        : segment.thorough                  ? "segment and operators"
                                                            : "segment";
    session_.coverage().checked(SensorId::kRecompute, route, 1, difference.compared);
  }
  History& history = record_of(segment.site).history;
  for (const HistoryRuling& ruling : history.observe(difference, segment.first.step))
    report(segment.site, ruling);
}

void RecomputeChecker::report(const Site& site, const HistoryRuling& ruling) {
  const Difference& difference = ruling.difference;
  if (ruling.verdict == Verdict::kUnrepeatable && !reported_sorts_.insert(difference.sort).second)
    return;
  const bool in_memory = difference.kind == Difference::Kind::kInput;
  Case found;
  found.verdict = ruling.verdict;
  found.site = &site;
  found.op = difference.place;
  found.step = ruling.step;
  found.cause = ruling.cause;
  found.details = {{"changed", in_memory ? "saved input" : "computation"},
                   {"fingerprints",
                    Json::array({hexadecimal(difference.first), hexadecimal(difference.second)})}};
  session_.settle(std::move(found));
}

std::unique_ptr<Task> RecomputeChecker::open(const Delivery& /*delivery*/, Backend& /*backend*/) {
  throw std::runtime_error("the recompute sensor posts no letters");
}

void RecomputeChecker::idle() {
  close_unsegmented();
  poll();
}

void RecomputeChecker::flush(bool /*closing*/) {
  idle();
  std::unique_lock lock(mutex_);
  if (!pending_.empty()) {
    lock.unlock();
    session_.devices().synchronize();
    poll();
    lock.lock();
  }
  for (auto& [site, record] : records_) {
    if (const auto ruling = record.history.conclude()) report(*site, *ruling);
  }
}

}  // namespace aegis
