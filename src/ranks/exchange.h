// The thread that serves a rank's links: it carries reports, the gate and the order to stop.
#pragma once

#include <set>

#include "core/session.h"
#include "ranks/gate.h"
#include "ranks/links.h"

namespace aegis {

/// A sensor that talks to its peers. The exchange calls it with no lock held.
class Listener {
 public:
  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  virtual ~Listener() = default;

  /// Gets every report, of any kind.
  virtual void receive(int peer, const Message& message) = 0;
  virtual void lose(int peer) = 0;
  /// Called often, for work that training should not do.
  virtual void tick() = 0;
};

class Exchange final : public Peers {
 public:
  /// `on_stop` is called once, on any thread, when a job of several ranks must stop.
  Exchange(Session& session, double gate_seconds, std::function<void()> on_stop);
  ~Exchange() override = default;

  /// Before `join`.
  void add(Listener& listener) { listeners_.push_back(&listener); }

  std::string join(int rank, int world, const std::string& host);
  [[nodiscard]] bool joined() const { return joined_; }
  GroupId group(std::span<const int> members);
  [[nodiscard]] std::vector<int> neighbours_in(GroupId group) const;
  /// In any group.
  [[nodiscard]] std::vector<int> all_neighbours() const;
  [[nodiscard]] std::vector<int> strangers() const;
  void introduce(int peer, const std::string& text);

  void send(int peer, const Message& message);

  void pass_gate(Occasion occasion);
  void set_absent(bool absent);

  void announce_stop() override { stop(std::nullopt); }
  [[nodiscard]] bool stopping() const { return stopping_; }
  void leave() override;

  [[nodiscard]] Traffic traffic() const;

 private:
  static constexpr size_t kMostGroups = 16;

  void serve(const std::stop_token& stop);
  void serve_once(int wait_ms);
  void handle(int peer, const Message& message);
  /// `origin` is the rank with the wrong result, if that is another.
  void stop(std::optional<int64_t> origin);
  void spread_hold(std::optional<int> from);
  /// Whether the gate opened.
  bool wait_at_gate(std::unique_lock<std::mutex>& lock, double seconds);

  Session& session_;
  const double gate_seconds_;
  std::function<void()> on_stop_;
  std::vector<Listener*> listeners_;
  std::atomic<bool> joined_ = false;
  std::atomic<bool> stopping_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  int rank_ = 0;
  std::optional<Links> links_;
  std::optional<Gate> gate_;
  std::vector<int> relatives_;
  std::vector<std::vector<int>> groups_;
  Traffic final_traffic_;
  /// Since when this rank has been settling its checks at the gate.
  std::optional<double> verifying_since_;
  double last_hold_ = 0;
  int timeouts_in_a_row_ = 0;

  std::mutex thread_mutex_;
  std::jthread thread_;
};

}  // namespace aegis
