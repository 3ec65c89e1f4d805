// The verdict rules: when a parameter that differs between ranks is a fault, and whose.
//
// Nobody says which parameters should be equal. Each rank learns that of each neighbour, and judges
// only itself. Whatever a program does to part its replicas (local steps, another learning rate, a
// checkpoint, a skipped step) parts most parameters at once, or shows in their gradients, settings
// or version counters. A fault parts one, while training goes on in step around it.
#pragma once

#include <deque>
#include <unordered_map>

#include "aegis/finding.h"
#include "ranks/round.h"
#include "ranks/schedule.h"

namespace aegis {

/// What a rank says about one parameter in one step.
struct Look {
  uint64_t key = 0;
  uint64_t weight = 0;
  uint64_t gradient = 0;
  uint32_t settings = 0;
  uint32_t site = 0;  ///< This and `group` have a meaning only on the rank that sent them.
  GroupId group = 0;
  /// The number of neighbours that the sender knows as replicas of it.
  uint8_t partners = 0;
  /// Not 0 if it has been written, since the last look, otherwise than it used to be.
  uint8_t written = 0;
  /// Not 0 if a drill has fired on the sender. It labels a finding, and has no say in one.
  uint8_t drilled = 0;
  /// 1 if it was taken before the update: the weight is then that of the step before.
  uint16_t early = 0;
  /// A digest of the device's model.
  uint16_t hardware = 0;
};
static_assert(std::has_unique_object_representations_v<Look>, "padding would be sent");

/// A parameter in which this rank has parted from its replicas.
struct Parting {
  enum class Side : uint8_t {
    kOdd,       ///< Alone against a majority.
    kTie,       ///< One of two.
    kMinority,  ///< One of several.
  };

  Look look;
  uint64_t their_weight = 0;
  Side side = Side::kOdd;
  /// The replicas that agree with each other and not with this rank.
  std::vector<int> others;
  int64_t last_equal = 0;
  int64_t seen = 0;
  bool drilled = false;
  /// Every gradient so far was seen to be equal, so no difference can have come in with one.
  bool inputs_equal = false;
  bool gradients_equal = false;
  bool same_hardware = true;

  Verdict verdict = Verdict::kSuspect;
  /// Why it is no more than suspect.
  const char* doubt = nullptr;
};

class Votes {
 public:
  /// Looks in a row that must agree before a neighbour counts as a replica.
  static constexpr int kAgreements = 2;

  struct Result {
    std::vector<Parting> findings;
    /// For each of this rank's looks, whether some replica was there to compare it with.
    std::vector<bool> compared;
  };

  explicit Votes(const Schedule& schedule) : schedule_(schedule) {}

  /// `total` is the number of this rank's parameters, shards included.
  Result observe(const Round<Look>& round, int64_t total);
  [[nodiscard]] uint8_t partners(uint64_t key) const;

 private:
  static constexpr size_t kMostPairs = 1 << 16;

  /// The record of one parameter with one neighbour.
  struct Pair {
    int agreements = 0;
    int64_t last_equal = 0;
    uint64_t weight = 0;
    uint64_t gradient = 0;
    /// The two have had the same gradient, and not by its being constant.
    bool shares_gradients = false;
    bool gradients_differed = false;
    bool seen = false;
    bool was_replica = false;
  };
  struct Peer {
    std::unordered_map<uint64_t, Pair> pairs;
    /// How many of those count as replicas.
    int64_t replicas = 0;
    /// The recent steps at which a parameter ceased to be equal, one for each.
    std::deque<int64_t> partings;
    /// The last step at which a parameter had changed and was still equal.
    int64_t last_in_step = -1;
    /// Some parameter gets the same gradients on both, and has never stayed equal.
    bool drifts = false;
  };
  enum class Fate : uint8_t { kOpen, kExplained, kFound };

  /// False if no replica had a look to compare with.
  bool compare(const Round<Look>& round, const Look& mine);
  static void agree(Peer& peer, Pair& pair, const Look& mine, const Look& theirs, int64_t step);
  void part(Peer& peer, Pair& pair, const Look& mine, const Look& theirs, int64_t step) const;
  [[nodiscard]] bool is_witness(const Pair& pair, const Look& mine, const Look& theirs) const;
  void vote(const Round<Look>& round, const Look& mine, const std::vector<int>& against, int with,
            int partners);
  /// False if the round shows that the program is the cause, or leaves that unknown.
  static bool follow(Parting& parting, const Round<Look>& round);
  Fate decide(Parting& parting, int64_t step, int64_t total) const;

  Schedule schedule_;
  std::map<int, Peer> peers_;
  std::vector<Parting> open_;
};

}  // namespace aegis
