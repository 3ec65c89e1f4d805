// Takes flags from the mailboxes to their outcomes, off the critical path.
//
// References and verdicts are worked out in `pump`, which a background thread calls. Replays need
// the program's kernels and allocator, so its own threads start them, in idle moments.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "backend/devices.h"
#include "core/governor.h"
#include "verify/mailbox.h"
#include "verify/task.h"

namespace aegis {

class Verifier {
 public:
  using Open = std::function<std::unique_ptr<Task>(const Delivery&, Backend&)>;
  using Settle = std::function<void(Outcome)>;

  /// When a replay starts.
  enum class Moment : uint8_t {
    kBubble,  ///< The device is about to be idle, so the replay costs nothing.
    kBetweenSteps,
    kOverdue,
    kAsked,  ///< The program waits for it.
  };

  Verifier(Devices& devices, Governor& governor, Warnings& warnings, Open open, Settle settle);

  /// Reads the mailboxes, examines new tasks, and concludes those whose replay is done.
  void pump();

  /// Starts the most urgent replay that is waiting. False if there is none, or if only
  /// weak flags wait and the budget has no room for them.
  bool replay_one(Moment moment);
  /// How many have started at each kind of moment.
  [[nodiscard]] Json replays() const;

  /// Whether a replay has missed its idle moment, so that the next operation should make room.
  [[nodiscard]] bool overdue() const { return overdue_.load(std::memory_order_relaxed); }

  /// Waits for the devices, and settles every task that they have posted.
  void drain();

  /// The earliest step that still has a task.
  [[nodiscard]] std::optional<int64_t> earliest_pending_step() const;

 private:
  enum class State : uint8_t { kNew, kWaiting, kStarting, kReplaying, kNotReplayed };

  struct Entry {
    uint64_t number = 0;
    std::unique_ptr<Task> task;
    Mailbox* mailbox = nullptr;
    Delivery delivery;
    double arrived = 0;
    State state = State::kNew;
    double urgency = 0;
    uint64_t last_refusal = 0;
  };

  void collect();
  /// The oldest entry that `pump` can take further.
  Entry* next_for_pump();
  void advance(Entry& entry);
  Task::Replay start_replay(Task& task, Moment moment);
  /// Gives up on replays that have waited too long, or that block a crowded mailbox.
  void expire();
  /// In a program that offers bubbles, a replay waits for the next one, unless space is short.
  [[nodiscard]] bool awaits_bubble(const Entry& entry) const;

  Devices& devices_;
  Governor& governor_;
  Warnings& warnings_;
  Open open_;
  Settle settle_;

  /// Held by `pump`, which alone adds and removes entries.
  std::mutex pump_mutex_;
  std::map<Backend*, Mailbox> mailboxes_;
  /// Guards the list and each entry's state. Never held while a task works.
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  uint64_t arrivals_ = 0;
  uint64_t rounds_ = 0;
  std::optional<double> last_bubble_;
  std::array<int64_t, 4> replays_{};
  std::atomic<bool> overdue_ = false;
};

}  // namespace aegis
