#include "core/session.h"

#include <algorithm>
#include <stdexcept>

#include "core/clock.h"
#include "core/text.h"
#include "evidence/report.h"

namespace aegis {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(20);
/// While no flag is expected. Waking up costs a job that has no core to spare.
constexpr auto kRestingPollInterval = std::chrono::milliseconds(100);
constexpr double kStateInterval = 5;
constexpr int kReplaysAtOnce = 4;

Options validated(Options options) {
  validate(options);
  return options;
}

}  // namespace

Session::Session(Options options, std::shared_ptr<Host> host)
    : options_(validated(std::move(options))),
      host_(std::move(host)),
      journal_(options_, warnings_),
      injector_(options_),
      devices_(options_.arena_bytes, warnings_),
      governor_(options_.budget, devices_, *host_),
      verifier_(
          devices_, governor_, warnings_,
          [this](const Delivery& delivery, Backend& backend) {
            Sensor* sensor = sensors_.at(static_cast<size_t>(delivery.letter->sensor));
            if (sensor == nullptr) throw std::runtime_error("it names no sensor");
            return sensor->open(delivery, backend);
          },
          [this](Outcome outcome) { settle(std::move(outcome)); }) {}

Session::~Session() = default;

template <typename Work>
void Session::shielded(const char* topic, Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    warnings_.warn(topic, error.what());
  }
}

template <typename Visit>
void Session::for_each_sensor(Visit visit) {
  for (Sensor* sensor : sensors_) {
    if (sensor != nullptr) shielded("a sensor failed between steps", [&] { visit(*sensor); });
  }
}

void Session::attach(SensorId id, std::unique_ptr<Sensor> sensor) {
  Sensor* none = nullptr;
  if (!sensors_[static_cast<int>(id)].compare_exchange_strong(none, sensor.get())) {
    throw std::invalid_argument(concat("this guard already has a ", to_string(id), " sensor"));
  }
  sensor_owners_[static_cast<int>(id)] = std::move(sensor);
}

bool Session::enter(Pass pass) {
  if (closed_) return false;
  if (!used_.load(std::memory_order_relaxed) && !used_.exchange(true)) {
    governor_.tick();
    // Launchers and data loaders that never compute get no thread and no files.
    const std::scoped_lock lock(watcher_mutex_);
    shielded("flags will be verified only at the end", [&] {
      if (!closed_) watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
    });
  }
  // Backward passes run on other threads, but while the thread that asked for them waits.
  if (pass == Pass::kForward) note_thread();
  if (verifier_.overdue()) verifier_.replay_one(Verifier::Moment::kOverdue);
  return true;
}

bool Session::rests(Device device) {
  if (device.kind != DeviceKind::kCpu && !closed_) governor_.watch_queue(device);
  // Finding an operation's site is also what stops a program that has no steps.
  if (!governor_.resting() || injector_.active() || closed_ || stop_is_due()) return false;
  if (device.kind == DeviceKind::kCpu) return true;
  try {
    Backend* backend = devices_.get(device);
    return backend != nullptr && !backend->capturing(host_->stream(device));
  } catch (const std::exception&) {
    // The sensor meets the same failure, and reports it.
    return false;
  }
}

void Session::note_thread() {
  const std::thread::id self = std::this_thread::get_id();
  std::thread::id first = first_thread_.load(std::memory_order_relaxed);
  if (first == self || writes_may_race_) return;
  if (first != std::thread::id() || !first_thread_.compare_exchange_strong(first, self))
    writes_may_race_ = true;
}

Mode Session::mode(Backend& backend) {
  Mode mode = host_->mode(backend.device());
  mode.digest = hash_of(mode.digest, mode.fp32_fraction_bits, mode.narrow_partial_sums,
                        backend.thread_mode());
  return mode;
}

void Session::settle(Outcome outcome) {
  if (std::holds_alternative<Dismissed>(outcome)) return journal_.count_dismissed();
  if (std::holds_alternative<Unsettled>(outcome)) return journal_.count_unsettled();
  Case& found = std::get<Case>(outcome);
  const SiteKey& site = found.site->key;
  const Backend* backend = devices_.get(site.device);
  const Journal::Context context{sites_.layer_name(site.layer),
                                 backend != nullptr ? backend->identity() : DeviceIdentity{},
                                 injector_.fired() > 0, verifier_.earliest_pending_step()};
  journal_.record(std::move(found), context);
  if (peers_ && options_.on_sdc == OnSdc::kStop && journal_.found_wrong_result())
    peers_->announce_stop();
}

bool Session::stop_is_due() const {
  return options_.on_sdc == OnSdc::kStop && (journal_.found_wrong_result() || stopped_by_peer_);
}

bool Session::must_stop() {
  if (!stop_is_due()) return false;
  stop_noticed_ = true;
  return true;
}

void Session::end_step() {
  if (closed_) return;
  note_thread();
  const int64_t ended = step_++;
  if (used_) governor_.begin_step(ended + 1);
  journal_.step_ended(ended);
  injector_.end_step();
  if (marker_wanted_.exchange(false))
    shielded("progress could not be followed", [&] { place_marker(ended); });
  idle();
}

void Session::bubble() {
  if (!closed_) start_replays(Verifier::Moment::kBubble);
}

void Session::start_replays(Verifier::Moment moment) {
  for (int replays = 0; replays < kReplaysAtOnce && verifier_.replay_one(moment); ++replays) {
  }
}

void Session::idle() {
  start_replays(Verifier::Moment::kBetweenSteps);
  for_each_sensor([](Sensor& sensor) { sensor.idle(); });
}

void Session::place_marker(int64_t step) {
  std::vector<std::pair<Backend*, Stream>> streams;
  for (Backend* backend : devices_.started()) {
    streams.emplace_back(backend, host_->stream(backend->device()));
    if (backend->capturing(streams.back().second)) return;
  }
  const std::scoped_lock lock(marker_mutex_);
  if (marker_) return;
  marker_.emplace().step = step;
  for (const auto& [backend, stream] : streams)
    marker_->devices.emplace_back(*backend).seal(stream);
}

std::optional<int64_t> Session::take_passed_marker() {
  const std::scoped_lock lock(marker_mutex_);
  if (!marker_) marker_wanted_ = true;
  if (!marker_ || !std::ranges::all_of(marker_->devices, &Readback<bool>::ready))
    return std::nullopt;
  return std::exchange(marker_, std::nullopt)->step;
}

void Session::note_settled(int64_t step) {
  journal_.settled_through(
      std::min(step, verifier_.earliest_pending_step().value_or(INT64_MAX) - 1));
}

void Session::watch(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any wake;
  double next_state = 0;
  while (!stop.stop_requested()) {
    shielded("the verifier failed", [&] {
      governor_.tick();
      const std::optional<int64_t> passed = take_passed_marker();
      const bool wrong_before = journal_.found_wrong_result();
      for_each_sensor([](Sensor& sensor) { sensor.watch(); });
      verifier_.pump();
      journal_.hook().poll();
      if (passed) note_settled(*passed);
      // A wrong result may be followed by a kill.
      if (steady_seconds() >= next_state || journal_.found_wrong_result() != wrong_before) {
        journal_.write_state(state());
        next_state = steady_seconds() + kStateInterval;
      }
    });
    std::unique_lock lock(mutex);
    const bool quiet = governor_.resting() && !verifier_.earliest_pending_step();
    wake.wait_for(lock, stop, quiet ? kRestingPollInterval : kPollInterval, [] { return false; });
  }
}

void Session::settle_all(bool closing) {
  const int64_t last = step_ - 1;
  for_each_sensor([&](Sensor& sensor) { sensor.flush(closing); });
  shielded("pending checks could not be settled", [&] {
    verifier_.drain();
    note_settled(last);
  });
}

void Session::verify() {
  if (!closed_) settle_all(false);
}

void Session::close() {
  if (closed_.exchange(true)) return;
  settle_all(true);
  {
    const std::scoped_lock lock(watcher_mutex_);
    watcher_ = {};
  }
  if (peers_) shielded("the other ranks were not left in order", [&] { peers_->leave(); });
  finished_ = true;
  if (!used_) return;
  if (injector_.active() && injector_.fired() == 0) {
    warnings_.warn("the drill never fired",
                   "no operation at its site, step and range could be changed by it");
  }
  governor_.tick();
  const auto write_state = [&] {
    shielded("the run directory is incomplete", [&] { journal_.write_state(state()); });
  };
  // The job may be killed while a slow hook runs, and the hook may leave a warning.
  write_state();
  journal_.hook().finish();
  write_state();
}

Json Session::state() const {
  Json coverage = coverage_.to_json();
  for (int sensor = 0; sensor < kSensors; ++sensor) {
    const auto row = coverage.find(to_string(static_cast<SensorId>(sensor)));
    if (row == coverage.end()) continue;
    for (const auto& [name, tally] :
         {std::pair{"dropped_flags", Tally::kDropped}, {"non_finite_blocks", Tally::kNonFinite}}) {
      uint64_t total = 0;
      for (const Backend* backend : devices_.started()) {
        total += Outbox::load(&backend->outbox().memory->tallies[sensor][static_cast<int>(tally)]);
      }
      (*row)[name] = total;
    }
  }
  Json devices = Json::array();
  for (const Backend* backend : devices_.started()) {
    devices.push_back(
        {{"device", to_string(backend->device())}, {"hardware", to_json(backend->identity())}});
  }
  return journal_.state({{"coverage", coverage},
                         {"injected", injector_.fired()},
                         {"cost", governor_.to_json()},
                         {"replays", verifier_.replays()}},
                        {{"finished", finished_.load()},
                         {"budget", options_.budget ? Json(*options_.budget) : Json("full")},
                         {"on_sdc", options_.on_sdc == OnSdc::kStop ? "stop" : "report"},
                         {"devices", devices},
                         {"inject", options_.inject}});
}

std::string Session::report() const {
  Report report;
  report.add_state(state());
  for (const Finding& finding : journal_.findings()) report.add_finding(Json::parse(finding.json));
  return to_text(std::move(report).to_json());
}

}  // namespace aegis
