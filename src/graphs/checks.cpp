#include "graphs/checks.h"

#include <stdexcept>

namespace aegis {
namespace {

/// Estimates, since nothing can be timed under capture: the time that a check takes when it is not
/// drawn, and the speed of the program's own operations.
constexpr double kUndrawnSeconds = 3e-6;
constexpr double kOperationsPerSecond = 7e14;
/// The share of the budget that checks may take when they are not drawn.
constexpr double kUndrawnShare = 0.3;

double seconds(int64_t nanoseconds) { return 1e-9 * static_cast<double>(nanoseconds); }

}  // namespace

GraphChecks::Table& GraphChecks::table(Backend& backend) {
  std::unique_lock lock(mutex_);
  if (const auto known = tables_.find(&backend); known != tables_.end()) return known->second;
  lock.unlock();
  Table made;
  made.kernels = make_cuda_graph_kernels(backend.device().index);
  lock.lock();
  return tables_.try_emplace(&backend, std::move(made)).first->second;
}

GraphChecks::Table& GraphChecks::table(const CapturedCall& call) {
  Table& found = table(call.backend);
  const uint64_t capture = found.kernels->capture_id(call.stream);
  const std::scoped_lock lock(mutex_);
  if (std::exchange(found.capture, capture) != capture) {
    found.last = nullptr;
    found.credit = 0;
  }
  return found;
}

bool GraphChecks::admit(const CapturedCall& call) {
  Table& found = table(call);
  const std::optional<double> budget = session_.options().budget;
  std::unique_lock lock(mutex_);
  found.credit += kUndrawnShare * budget.value_or(0) * call.work / kOperationsPerSecond;
  const bool has_room = found.checks.size() < GraphKernels::kMostChecks;
  if (has_room && (!budget || found.last == nullptr || found.credit >= kUndrawnSeconds))
    return true;
  lock.unlock();
  leave_out(call,
            has_room ? "too small to check in a CUDA graph" : "too many calls in CUDA graphs");
  return false;
}

void GraphChecks::leave_out(const CapturedCall& call, const char* reason) {
  Table& found = table(call);
  const std::scoped_lock lock(mutex_);
  if (found.last == nullptr) return session_.coverage().unchecked(sensor_, reason, call.work);
  LeftOut& followers = found.last->followers[reason];
  ++followers.calls;
  followers.work += call.work;
}

void GraphChecks::add(const CapturedCall& call, std::string route, int64_t blocks,
                      const std::function<void(Draw*)>& enqueue) {
  Table& found = table(call);
  const auto rate = static_cast<float>(session_.governor().rate(call.site));
  std::unique_lock lock(mutex_);
  const auto index = static_cast<int>(found.checks.size());
  if (index == GraphKernels::kMostChecks) throw std::length_error("too many calls in CUDA graphs");
  Check& check = found.checks.emplace_back(Check{&call.site, call.work, blocks, {}, {}, {}});
  found.kernels->cell(index) = {rate, call.site.tolerance.next(), {}};
  found.credit = std::max(0.0, found.credit - kUndrawnSeconds);
  lock.unlock();

  enqueue(found.kernels->draw(index, hash_of(call.site.seed, index), session_.step(), call.stream));
  lock.lock();
  check.route = std::move(route);
  found.last = &check;
}

void GraphChecks::tally(Check& check, CheckCell& cell) {
  const auto since = [&](int64_t ReplayCounts::* count) {
    const int64_t now = Outbox::load(&(cell.counts.*count));
    return now - std::exchange(check.counted.*count, now);
  };
  const int64_t drawn = since(&ReplayCounts::drawn);
  const int64_t undrawn = since(&ReplayCounts::undrawn);
  const int64_t replays = drawn + undrawn;
  if (replays <= 0 || check.route.empty()) return;

  Coverage& coverage = session_.coverage();
  if (drawn > 0) coverage.checked(sensor_, check.route, check.work, check.blocks, drawn);
  if (undrawn > 0) coverage.unchecked(sensor_, "not sampled", check.work, undrawn);
  for (const auto& [reason, followers] : check.followers) {
    coverage.unchecked(sensor_, reason, followers.work / static_cast<double>(followers.calls),
                       followers.calls * replays);
  }
  Governor& governor = session_.governor();
  governor.count(*check.site, check.work * static_cast<double>(replays),
                 check.work * static_cast<double>(drawn),
                 seconds(since(&ReplayCounts::drawn_nanoseconds)));
  governor.charge(Cost::kHooks, seconds(since(&ReplayCounts::undrawn_nanoseconds)));
  cell.rate = static_cast<float>(governor.rate(*check.site));
  for (int64_t i = 0; i < least(drawn, AdaptiveTolerance::kLongestWindow); ++i)
    cell.widening = check.site->tolerance.next();
}

void GraphChecks::tally() {
  drills_.tally();
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  for (auto& [backend, table] : tables_) {
    for (int i = 0; Check& check : table.checks) tally(check, table.kernels->cell(i++));
  }
}

void GraphChecks::idle() {
  tally();
  std::unique_lock lock(mutex_);
  for (auto& [backend, table] : tables_) {
    lock.unlock();
    const Stream stream = session_.host().stream(backend->device());
    if (!backend->capturing(stream)) table.kernels->advance(session_.step(), stream);
    lock.lock();
  }
}

void GraphChecks::flush(bool closing) {
  if (const std::scoped_lock lock(mutex_); tables_.empty()) return;
  // What has been replayed is counted even if a device never finishes.
  tally();
  session_.devices().synchronize();
  tally();
  if (!closing) return;
  drills_.close();
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const auto& [backend, table] : tables_) {
    for (int i = 0; i < std::ssize(table.checks); ++i) table.kernels->cell(i).widening = 0;
  }
}

}  // namespace aegis
