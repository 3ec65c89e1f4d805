// The replica sensor: fingerprints parameters in turn, and reports what the votes rule.
#pragma once

#include "ranks/peer_sensor.h"
#include "sensors/recompute/printer.h"
#include "sensors/replica/votes.h"
#include "sensors/replica/writes.h"

namespace aegis {

class ReplicaSensor final : public PeerSensor<Look> {
 public:
  ReplicaSensor(Session& session, Exchange& exchange);

  [[nodiscard]] std::optional<Turn> turn(int64_t step) const;
  /// These two are for one thread at a time, and never throw.
  void show(std::span<const Parameter> parameters, Timing timing, int64_t total);
  void drill(const RawTensor& weight);

  void idle() override;
  void flush(bool closing) override;

 private:
  /// A look whose fingerprints may still be on their way.
  struct Taken {
    Look look;
    Print weight;
    Print gradient;
  };
  struct Pending {
    int64_t step = 0;
    std::vector<Taken> looks;
  };

  Taken take(const Parameter& parameter, Timing timing, Written written);
  Print print(const RawTensor& tensor);

  std::optional<Round<Look>> next_round() override;
  std::vector<Look> share_for(int peer, const std::vector<Look>& mine) override;
  void judge(const Round<Look>& round) override;
  void report(const Parting& parting);

  Schedule schedule_;
  std::array<std::unique_ptr<Printer>, Devices::kSlots> printers_;
  Writes writes_;
  std::atomic<int64_t> total_ = 0;
  Votes votes_;

  std::mutex pending_mutex_;
  /// Of the step that is under way.
  std::vector<Taken> shown_;
  int64_t last_turn_ = -1;
  std::deque<Pending> pending_;
};

}  // namespace aegis
