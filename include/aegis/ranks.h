// What the processes of one job say to each other: fingerprints of replicated parameters, matmul
// residuals, the gate, and the order to stop. It travels over sockets of our own, between
// neighbours, and never through the job's collectives.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "aegis/guard.h"
#include "aegis/recompute.h"

namespace aegis {

/// Ranks that may hold the same values, from `Ranks::group`.
using GroupId = uint8_t;

/// A tensor that an optimizer updates.
struct Parameter {
  /// Its place in the model. Ranks compare parameters that have the same key and shape.
  uint64_t key = 0;
  LayerId name = 0;
  GroupId group = 0;
  RawTensor weight;
  /// Without data if it has none.
  RawTensor gradient;
  /// Counts the program's writes to it, the optimizer's included.
  int64_t version = 0;
  /// A digest of what steers its update, such as the learning rate.
  uint32_t settings = 0;
  /// The same for parameters that the optimizer writes equally often.
  uint32_t family = 0;
};

/// The parameters that are compared in one step: every `stride`th, from `first` on.
struct Turn {
  int64_t first = 0;
  int64_t stride = 1;
};

/// When parameters are shown. Nothing else may be writing them then.
enum class Timing : uint8_t { kAfterUpdate, kBeforeUpdate };

/// What ranks meet at the gate for. A save may be a last one, so it waits for at most 5 s.
enum class Occasion : uint8_t { kUpdate, kSave };

/// What this process has sent.
struct Traffic {
  uint64_t messages = 0;
  uint64_t bytes = 0;
  /// Ranks that it has, or has had, a link to.
  int peers = 0;
};

struct RanksOptions {
  /// How long the gate waits for a rank that gives no sign of coming.
  double gate_seconds = 30;
  /// Ends the process. It is called, on a thread of the library, if the job must stop and the
  /// program does not: it may be waiting in a collective for a rank that has gone.
  std::function<void()> end_process;
};

/// Make one before the guard's first operation. Only `pass_gate` waits for other ranks.
class AEGIS_API Ranks {
 public:
  Ranks(Guard& guard, RanksOptions options);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks();

  /// Listens on `host`, a numeric address of this machine, and returns the text that lets a peer
  /// in. Keep that within the job. Throws if it cannot listen, or has joined already.
  std::string join(int rank, int world, const std::string& host);
  /// The neighbours that have no link yet. Each rank publishes its text and then looks theirs up,
  /// without waiting: of two ranks, the later one finds the other.
  [[nodiscard]] std::vector<int> strangers() const;
  void introduce(int peer, const std::string& text);
  /// Goes on alone, with a warning.
  void leave(const std::string& why);

  /// Every member must give the same list. Throws above 16 groups.
  GroupId group(std::span<const int> members);
  /// Names the ranks whose matmuls are like this one's.
  void set_data_parallel(GroupId group);

  /// Of the current step. Empty if nothing is compared in it.
  [[nodiscard]] std::optional<Turn> turn() const;
  /// Fingerprints some of the turn's parameters, out of `total` in this process. They are compared
  /// once the step has ended.
  void show(std::span<const Parameter> parameters, Timing timing, int64_t total);
  /// Counts a parameter of the turn that is left out. The reason is fixed text.
  void count_unchecked(std::string_view reason);
  [[nodiscard]] bool drills_weights() const;
  /// Gives a drill its chance at one weight, after the step has updated it.
  void drill(const RawTensor& weight);

  /// Settles this rank's checks and waits until every other rank has done so, or one has found a
  /// wrong result. Ask `Guard::must_stop` afterwards.
  void pass_gate(Occasion occasion = Occasion::kUpdate);
  /// While absent, this rank takes no steps, and the gate does not wait for it.
  void set_absent(bool absent);

  void warn(std::string_view topic, std::string_view detail);
  /// Whether the job must stop, and the program has not been told.
  [[nodiscard]] bool stop_unnoticed() const;
  [[nodiscard]] Traffic traffic() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace aegis
