#include "verify/verifier.h"

#include <algorithm>
#include <thread>

#include "core/clock.h"

namespace aegis {
namespace {

/// After this many seconds a replay no longer waits for the end of a step, since there may be none.
constexpr double kOverdueSeconds = 2;
/// And after this many it is given up.
constexpr double kLongestWait = 600;
/// A program that has offered no bubble for this many seconds may not offer another.
constexpr double kBubblePatience = 30;

}  // namespace

Verifier::Verifier(Devices& devices, Governor& governor, Warnings& warnings, Open open,
                   Settle settle)
    : devices_(devices),
      governor_(governor),
      warnings_(warnings),
      open_(std::move(open)),
      settle_(std::move(settle)) {}

void Verifier::pump() {
  const std::scoped_lock lock(pump_mutex_);
  collect();
  expire();
  while (Entry* entry = next_for_pump()) advance(*entry);
}

void Verifier::collect() {
  for (Backend* backend : devices_.started()) {
    Mailbox& mailbox = mailboxes_.try_emplace(backend, backend->outbox()).first->second;
    while (const auto delivery = mailbox.take()) {
      try {
        auto task = open_(*delivery, *backend);
        const std::scoped_lock lock(mutex_);
        entries_.push_back({++arrivals_, std::move(task), &mailbox, *delivery, steady_seconds()});
      } catch (const std::exception& error) {
        warnings_.warn("a flag could not be read", error.what());
        settle_(Unsettled{});
        mailbox.release(*delivery);
      }
    }
  }
}

void Verifier::expire() {
  const std::scoped_lock lock(mutex_);
  const double now = steady_seconds();
  for (Entry& entry : entries_) {
    if (entry.state != State::kWaiting) continue;
    if (entry.mailbox->crowded()) last_bubble_.reset();
    const bool urgent = entry.urgency >= Task::kUrgent;
    if (now - entry.arrived > kLongestWait || (!urgent && entry.mailbox->crowded())) {
      entry.state = State::kNotReplayed;
    } else if (now - entry.arrived > kOverdueSeconds || entry.last_refusal != 0) {
      overdue_ = true;
    }
  }
}

bool Verifier::awaits_bubble(const Entry& entry) const {
  return last_bubble_ && entry.arrived > *last_bubble_ &&
         steady_seconds() - *last_bubble_ < kBubblePatience;
}

Verifier::Entry* Verifier::next_for_pump() {
  const std::scoped_lock lock(mutex_);
  // A task without a replay is judged in the light of earlier ones, so it lets them finish.
  bool replay_ahead = false;
  for (Entry& entry : entries_) {
    if (entry.state == State::kNew) return &entry;
    if (entry.state == State::kReplaying && entry.task->replay_done()) return &entry;
    if (entry.state == State::kNotReplayed && !replay_ahead) return &entry;
    replay_ahead |= entry.state == State::kStarting || entry.state == State::kReplaying;
  }
  return nullptr;
}

void Verifier::advance(Entry& entry) {
  // A reference takes a core from a job on the CPU, and nothing from one on a GPU.
  const Site& site = entry.task->site();
  const Meter meter = site.key.device.kind == DeviceKind::kCpu
                          ? governor_.time(Cost::kVerification, {}, &site)
                          : Meter();
  try {
    std::optional<Outcome> outcome = entry.state == State::kNew
                                         ? entry.task->examine()
                                         : entry.task->conclude(entry.state == State::kReplaying);
    if (!outcome) {
      const std::scoped_lock lock(mutex_);
      entry.urgency = entry.task->urgency();
      entry.state = State::kWaiting;
      return;
    }
    settle_(std::move(*outcome));
  } catch (const std::exception& error) {
    warnings_.warn("a flag could not be verified", error.what());
    settle_(Unsettled{});
  }
  entry.mailbox->release(entry.delivery);
  const std::scoped_lock lock(mutex_);
  entries_.remove_if([&](const Entry& other) { return &other == &entry; });
}

Task::Replay Verifier::start_replay(Task& task, Moment moment) {
  const Site& site = task.site();
  const Meter meter = moment == Moment::kBubble
                          ? Meter()
                          : governor_.time(Cost::kVerification, site.key.device, &site);
  try {
    return task.start_replay();
  } catch (const std::exception& error) {
    warnings_.warn("a flagged operation could not be replayed", error.what());
    return Task::Replay::kImpossible;
  }
}

Json Verifier::replays() const {
  const std::scoped_lock lock(mutex_);
  const auto [in_bubbles, between_steps, overdue, asked] = replays_;
  return {
      {"in_bubbles", in_bubbles}, {"between_steps", between_steps}, {"elsewhere", overdue + asked}};
}

bool Verifier::replay_one(Moment moment) {
  const bool free = moment == Moment::kBubble || moment == Moment::kAsked;
  const bool affordable = free || governor_.affords(Cost::kVerification);
  const double least_urgency = affordable ? 0 : Task::kUrgent;
  std::unique_lock lock(mutex_);
  overdue_ = false;
  if (moment == Moment::kBubble) last_bubble_ = steady_seconds();
  const uint64_t round = ++rounds_;
  while (true) {
    Entry* best = nullptr;
    for (Entry& entry : entries_) {
      if (entry.state != State::kWaiting || entry.last_refusal >= round ||
          entry.urgency < least_urgency || (!free && awaits_bubble(entry)))
        continue;
      if (best == nullptr || entry.urgency > best->urgency) best = &entry;
    }
    if (best == nullptr) return false;
    best->state = State::kStarting;
    lock.unlock();
    const Task::Replay result = start_replay(*best->task, moment);
    lock.lock();
    replays_[static_cast<int>(moment)] += result == Task::Replay::kStarted ? 1 : 0;
    if (result != Task::Replay::kLater) {
      best->state = result == Task::Replay::kStarted ? State::kReplaying : State::kNotReplayed;
      return true;
    }
    best->state = State::kWaiting;
    best->last_refusal = round;
  }
}

void Verifier::drain() {
  // What has been posted is examined even if a device never finishes.
  pump();
  devices_.synchronize();
  pump();
  std::unique_lock lock(mutex_);
  // Other threads may go on raising flags.
  const uint64_t last = arrivals_;
  while (!entries_.empty() && entries_.front().number <= last) {
    lock.unlock();
    const bool started = replay_one(Moment::kAsked);
    if (!started) {
      const std::scoped_lock relock(mutex_);
      for (Entry& entry : entries_) {
        if (entry.state == State::kWaiting && entry.last_refusal != 0)
          entry.state = State::kNotReplayed;
      }
      std::this_thread::yield();
    }
    devices_.synchronize();
    pump();
    lock.lock();
  }
}

std::optional<int64_t> Verifier::earliest_pending_step() const {
  const std::scoped_lock lock(mutex_);
  std::optional<int64_t> earliest;
  for (const Entry& entry : entries_)
    earliest = std::min(earliest.value_or(INT64_MAX), entry.task->step());
  return earliest;
}

}  // namespace aegis
