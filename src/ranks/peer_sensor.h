// What the sensors that compare ranks share: each round pairs this rank's report on a step with
// its neighbours' reports on the same step, whenever those arrive.
#pragma once

#include <deque>

#include "core/clock.h"
#include "ranks/exchange.h"
#include "ranks/round.h"

namespace aegis {

template <typename Entry>
class PeerSensor : public Sensor, public Listener {
 public:
  PeerSensor(Session& session, Exchange& exchange, Message::Kind kind)
      : session_(session), exchange_(exchange), kind_(kind) {}

  std::unique_ptr<Task> open(const Delivery& /*delivery*/, Backend& /*backend*/) final {
    throw std::runtime_error("a sensor that compares ranks posts no letters");
  }

  void receive(int rank, const Message& message) final {
    if (message.kind != kind_) return;
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[rank];
    peer.latest = message.number;
    if (peer.latest >= latest_) peer.late = false;
    size_t bytes = message.body.size();
    for (const auto& [step, entries] : peer.reports) bytes += entries.size() * sizeof(Entry);
    if (peer.reports.size() < kMostRounds && bytes <= kMostUnpairedBytes)
      peer.reports[message.number] = message.entries<Entry>();
    arrived_.notify_all();
  }

  void lose(int rank) final {
    const std::scoped_lock lock(mutex_);
    peers_[rank].lost = true;
    arrived_.notify_all();
  }

  void tick() final {
    const std::scoped_lock lock(mutex_);
    advance();
  }

 protected:
  static constexpr size_t kMostRounds = 256;
  static constexpr size_t kMostEntries = 1 << 15;

  /// This rank's next report, if one is ready, with an empty entry in `theirs` for each peer.
  virtual std::optional<Round<Entry>> next_round() = 0;
  /// The part of a report that concerns one peer.
  virtual std::vector<Entry> share_for(int /*peer*/, const std::vector<Entry>& mine) {
    return mine;
  }
  /// Gets rounds in order. These three are never called at once.
  virtual void judge(const Round<Entry>& round) = 0;

  /// Waits a little for the peers that have kept pace so far, and judges what there is.
  void settle_rounds(bool closing) {
    std::unique_lock lock(mutex_);
    advance();
    const auto awaited = [&](const auto& report) {
      const Peer& peer = peers_[report.first];
      return !peer.late && !peer.has_passed(rounds_.back().first.step);
    };
    arrived_.wait_for(lock, kLongestFlush, [&] {
      return rounds_.empty() || !exchange_.joined() || exchange_.stopping() ||
             std::ranges::none_of(rounds_.back().first.theirs, awaited);
    });
    advance();
    if (rounds_.empty()) return;
    for (const auto& report : rounds_.back().first.theirs)
      peers_[report.first].late |= awaited(report);
    while (closing && !rounds_.empty()) judge_oldest();
  }

  Session& session_;
  Exchange& exchange_;

 private:
  static constexpr std::chrono::seconds kLongestFlush{5};
  /// A round goes on without a peer after this many seconds.
  static constexpr double kPatience = 60;
  /// Of the reports of one peer that is ahead.
  static constexpr size_t kMostUnpairedBytes = size_t{8} << 20;

  struct Peer {
    [[nodiscard]] bool has_passed(int64_t step) const { return lost || latest >= step; }

    std::map<int64_t, std::vector<Entry>> reports;
    int64_t latest = -1;
    bool lost = false;
    /// It has kept a flush waiting in vain, and has not caught up since.
    bool late = false;
  };

  void advance() {
    while (auto round = next_round()) {
      for (const auto& [peer, none] : round->theirs)
        exchange_.send(peer, Message::of<Entry>(kind_, round->step, share_for(peer, round->mine)));
      latest_ = round->step;
      rounds_.emplace_back(std::move(*round), steady_seconds());
    }
    while (!rounds_.empty()) {
      const Round<Entry>& oldest = rounds_.front().first;
      const bool complete = std::ranges::all_of(oldest.theirs, [&](const auto& report) {
        return peers_[report.first].has_passed(oldest.step);
      });
      const bool stale = steady_seconds() - rounds_.front().second > kPatience;
      if (!complete && !stale && rounds_.size() <= kMostRounds) return;
      judge_oldest();
    }
  }

  void judge_oldest() {
    Round<Entry> round = std::move(rounds_.front().first);
    rounds_.pop_front();
    for (auto& [rank, theirs] : round.theirs) {
      auto& reports = peers_[rank].reports;
      if (auto report = reports.extract(round.step)) theirs = std::move(report.mapped());
      reports.erase(reports.begin(), reports.lower_bound(round.step));
    }
    judge(round);
  }

  Message::Kind kind_;
  /// Training takes it only in `settle_rounds`.
  std::mutex mutex_;
  std::condition_variable arrived_;
  /// Each with the time when it was sent.
  std::deque<std::pair<Round<Entry>, double>> rounds_;
  int64_t latest_ = -1;
  std::map<int, Peer> peers_;
};

}  // namespace aegis
