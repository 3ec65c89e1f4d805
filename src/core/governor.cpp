#include "core/governor.h"

#include <cmath>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "core/clock.h"
#include "core/cpu_clock.h"

namespace aegis {
namespace {

constexpr size_t kMostKinds = 4096;
/// The weight of one more look at whether a GPU is waiting for the host.
constexpr double kWeightOfLook = 0.05;
/// Looks are frequent until the first guess is forgotten. The intervals are prime, so that they do
/// not fall on the same operation of every layer.
constexpr int64_t kFirstOperations = 3000;
constexpr int64_t kFirstLookInterval = 31;
constexpr int64_t kLookInterval = 127;
/// An estimate. The time between a look's stamps may be that of another stream's kernel.
constexpr double kLookSeconds = 4e-6;

struct Clocks {
  double wall = steady_seconds();
  double process = static_cast<double>(process_nanoseconds()) * 1e-9;
  double hooks = HookTime::total_seconds();
};

double at_least_one(double work) { return std::max(work, 1.0); }

/// The same for all layers, and for sizes within a factor of 1.4.
uint64_t kind_of(const Site& site, double work, uint64_t form) {
  const SiteKey& key = site.key;
  return hash_of(key.sensor, reinterpret_cast<uintptr_t>(key.part), Devices::slot(key.device),
                 key.variant, std::ilogb(work * work), form);
}

}  // namespace

struct Governor::State {
  explicit State(std::optional<double> share) : budget(share) {}

  Durations& durations_of(uint64_t kind, Device device) {
    if (kinds.size() >= kMostKinds) kinds.clear();
    return kinds.try_emplace(kind, device.kind != DeviceKind::kCpu).first->second;
  }

  /// `seconds` is empty if the reading was not timed.
  void settle(const Reading& reading, std::optional<double> seconds) {
    if (reading.kind != 0) {
      Durations& durations = durations_of(reading.kind, reading.device);
      if (seconds) durations.record(reading.span, *seconds / reading.work);
      if (reading.cost == Cost::kChecks)
        seconds = durations.price(reading.span).value_or(0) * reading.work;
    }
    if (reading.cost == Cost::kHooks) seconds = kLookSeconds;
    budget.charge(reading.cost, seconds.value_or(0), reading.site);
  }

  /// The host's time costs nothing while a GPU has work queued. It has none if it has reached a
  /// stamp by the time of the host's next operation.
  void look_at_latest_stamp() {
    if (!std::exchange(unlooked, false) || pending.empty()) return;
    exposure += kWeightOfLook * ((Stamps::started(*pending.back().slot) ? 1 : 0) - exposure);
  }

  void advance() {
    const bool device_busy = !pending.empty();
    for (auto reading = pending.begin(); reading != pending.end();) {
      const auto seconds = stamps[Devices::slot(reading->device)]->take_seconds(*reading->slot);
      if (seconds) settle(*reading, seconds);
      if (seconds && reading + 1 == pending.end()) look_at_latest_stamp();
      reading = seconds ? pending.erase(reading) : reading + 1;
    }
    const Clocks now;
    const std::optional<Clocks> then = std::exchange(clocks, now);
    if (!then || now.wall <= then->wall) return;
    // A program that sleeps, or waits for its turn, earns no budget meanwhile.
    const double wall = now.wall - then->wall;
    const double busy = device_busy ? wall : std::min(wall, now.process - then->process);
    budget.charge(Cost::kHooks, exposure * (now.hooks - then->hooks));
    budget.pass(busy);
  }

  std::mutex mutex;
  Budget budget;
  std::unordered_map<uint64_t, Durations> kinds;
  std::array<std::unique_ptr<Stamps>, Devices::kSlots> stamps;
  std::deque<Reading> pending;
  bool unlooked = false;
  int64_t operations = 0;
  double exposure = 1;
  std::optional<Clocks> clocks;
};

Governor::Governor(std::optional<double> budget, Devices& devices, Host& host)
    : devices_(devices), host_(host), state_(std::make_unique<State>(budget)) {}

Governor::~Governor() = default;

std::optional<uint64_t> Governor::admit(const Site& site, int64_t step, double work) {
  const std::scoped_lock lock(state_->mutex);
  return state_->budget.admit(site, step, at_least_one(work));
}

void Governor::watch_queue(Device device) {
  std::unique_lock lock(state_->mutex);
  state_->look_at_latest_stamp();
  const int64_t count = ++state_->operations;
  if (count % (count < kFirstOperations ? kFirstLookInterval : kLookInterval) != 0) return;
  lock.unlock();
  time(Cost::kHooks, device).stop();
}

double Governor::rate(const Site& site) {
  const std::scoped_lock lock(state_->mutex);
  return state_->budget.rate(site);
}

void Governor::count(const Site& site, double work_seen, double work_checked, double seconds) {
  const std::scoped_lock lock(state_->mutex);
  state_->budget.count(site, work_seen, work_checked);
  state_->budget.charge(Cost::kChecks, seconds, &site);
}

Meter Governor::time_span(Span span, const Site& site, double work, uint64_t form) {
  work = at_least_one(work);
  Reading reading{Cost::kChecks, &site, site.key.device, kind_of(site, work, form), span, work};
  std::unique_lock lock(state_->mutex);
  const bool timed = state_->durations_of(reading.kind, reading.device).wants(span);
  lock.unlock();
  if (timed) return start(reading);
  return span == Span::kBaseline ? Meter() : Meter(*this, reading);
}

bool Governor::demands_baseline(const Site& site, double work, uint64_t form) {
  const std::scoped_lock lock(state_->mutex);
  return state_->durations_of(kind_of(site, at_least_one(work), form), site.key.device)
      .demands_baseline();
}

Meter Governor::time(Cost cost, Device device, const Site* site) {
  return start({cost, site, device});
}

Meter Governor::start(Reading reading) {
  if (reading.device.kind == DeviceKind::kCpu) {
    reading.host_start = thread_nanoseconds();
    return {*this, reading};
  }
  try {
    Backend* backend = devices_.get(reading.device);
    reading.stream = host_.stream(reading.device);
    if (backend == nullptr || backend->capturing(reading.stream)) return {};
    std::unique_lock lock(state_->mutex);
    auto& stamps = state_->stamps[Devices::slot(reading.device)];
    if (!stamps) stamps = std::make_unique<Stamps>(*backend);
    reading.slot = stamps->claim();
    lock.unlock();
    if (reading.slot != nullptr) backend->stamp(&reading.slot->start, reading.stream);
  } catch (const std::exception&) {
    // The work that was to be timed meets the same failure, and reports it.
    return {};
  }
  return {*this, reading};
}

void Governor::finish(const Reading& reading) {
  std::optional<double> seconds;
  if (reading.host_start != 0)
    seconds = static_cast<double>(thread_nanoseconds() - reading.host_start) * 1e-9;
  if (reading.slot != nullptr)
    devices_.get(reading.device)->stamp(&reading.slot->end, reading.stream);
  const std::scoped_lock lock(state_->mutex);
  if (reading.slot == nullptr) return state_->settle(reading, seconds);
  state_->pending.push_back(reading);
  state_->unlooked = true;
}

void Meter::stop() noexcept {
  if (governor_ == nullptr) return;
  try {
    governor_->finish(reading_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): one reading is lost.
  }
  governor_ = nullptr;
  HookTime::hand_to(before_);
}

void Governor::charge(Cost cost, double seconds, const Site* site) {
  const std::scoped_lock lock(state_->mutex);
  state_->budget.charge(cost, seconds, site);
}

bool Governor::affords(Cost cost) {
  const std::scoped_lock lock(state_->mutex);
  return state_->budget.affords(cost);
}

void Governor::tick() {
  const std::scoped_lock lock(state_->mutex);
  state_->advance();
  resting_ = state_->budget.resting();
}

void Governor::begin_step(int64_t step) {
  const std::scoped_lock lock(state_->mutex);
  state_->advance();
  state_->budget.begin_step(step);
  resting_ = state_->budget.resting();
}

Json Governor::to_json() const {
  constexpr const char* kNames[kCosts] = {"checks", "hooks", "trials", "verification", "exchanges"};
  const std::scoped_lock lock(state_->mutex);
  Json json = {{"elapsed", state_->budget.elapsed()}};
  for (int cost = 0; cost < kCosts; ++cost)
    json[kNames[cost]] = state_->budget.spent(static_cast<Cost>(cost));
  return json;
}

}  // namespace aegis
