#include "sensors/replica/votes.h"

#include <utility>

namespace aegis {
namespace {

/// If more than one in so many of the equal parameters part together, the program has done it.
constexpr int64_t kFewOf = 8;

}  // namespace

uint8_t Votes::partners(uint64_t key) const {
  return static_cast<uint8_t>(std::ranges::count_if(peers_, [&](const auto& peer) {
    const auto pair = peer.second.pairs.find(key);
    return pair != peer.second.pairs.end() && pair->second.agreements >= kAgreements;
  }));
}

Votes::Result Votes::observe(const Round<Look>& round, int64_t total) {
  Result result;
  for (const Look& mine : round.mine) result.compared.push_back(compare(round, mine));
  for (Parting& parting : std::exchange(open_, {})) {
    const Fate fate =
        follow(parting, round) ? decide(parting, round.step, total) : Fate::kExplained;
    if (fate != Fate::kExplained)
      (fate == Fate::kOpen ? open_ : result.findings).push_back(std::move(parting));
  }
  return result;
}

bool Votes::compare(const Round<Look>& round, const Look& mine) {
  const int known = partners(mine.key);
  std::vector<int> against;
  int with = 0;
  bool compared = false;
  for (const auto& [rank, report] : round.theirs) {
    const Look* theirs = round.find(rank, mine.key);
    Peer& peer = peers_[rank];
    if (theirs == nullptr || (peer.pairs.size() == kMostPairs && !peer.pairs.contains(mine.key)))
      continue;
    Pair& pair = peer.pairs[mine.key];
    const bool replica = pair.agreements >= kAgreements;
    pair.gradients_differed |= theirs->gradient != mine.gradient;
    compared |= replica || theirs->weight == mine.weight;
    if (theirs->weight == mine.weight) {
      with += replica ? 1 : 0;
      agree(peer, pair, mine, *theirs, round.step);
    } else {
      if (replica && is_witness(pair, mine, *theirs)) against.push_back(rank);
      part(peer, pair, mine, *theirs, round.step);
    }
    pair.seen = true;
    pair.gradient = mine.gradient;
  }
  if (!against.empty()) vote(round, mine, against, with, known);
  return compared;
}

void Votes::agree(Peer& peer, Pair& pair, const Look& mine, const Look& theirs, int64_t step) {
  if (pair.agreements > 0) {
    if (mine.weight != pair.weight) peer.last_in_step = step;
    pair.shares_gradients |= mine.gradient == theirs.gradient && mine.gradient != pair.gradient;
  }
  // Weights that are averaged now and then are equal, with gradients that are not.
  if (mine.gradient != theirs.gradient) pair.shares_gradients = false;
  if (pair.agreements == kAgreements - 1) ++peer.replicas;
  if (pair.agreements < kAgreements) ++pair.agreements;
  pair.was_replica |= pair.agreements == kAgreements;
  pair.last_equal = step;
  pair.weight = mine.weight;
}

void Votes::part(Peer& peer, Pair& pair, const Look& mine, const Look& theirs, int64_t step) const {
  peer.drifts |= pair.seen && !pair.was_replica && !pair.gradients_differed &&
                 mine.gradient != pair.gradient && mine.settings == theirs.settings;
  if (pair.agreements == 0) return;
  if (pair.agreements == kAgreements) --peer.replicas;
  pair.agreements = 0;
  peer.partings.push_back(step);
  while (peer.partings.front() < step - 3 * schedule_.cycle()) peer.partings.pop_front();
}

/// Whether nothing that the two ranks know of explains their difference.
bool Votes::is_witness(const Pair& pair, const Look& mine, const Look& theirs) const {
  // A parameter that each rank trains by itself is equal until it is first used.
  // And an optimizer that is shown early may take its gradient from some other place.
  const bool all_gradients_seen = schedule_.cycle() == 1 && (mine.early == 0 || mine.gradient != 0);
  const bool bound = pair.shares_gradients || (all_gradients_seen && !pair.gradients_differed);
  return bound && mine.written == 0 && theirs.written == 0 && mine.settings == theirs.settings;
}

void Votes::vote(const Round<Look>& round, const Look& mine, const std::vector<int>& against,
                 int with, int partners) {
  std::map<uint64_t, std::vector<int>> camps;
  for (const int rank : against) camps[round.find(rank, mine.key)->weight].push_back(rank);
  const auto& [weight, others] =
      *std::ranges::max_element(camps, {}, [](const auto& camp) { return camp.second.size(); });
  const auto size = static_cast<int>(others.size());

  Parting parting;
  if (partners == 1 && round.find(others.front(), mine.key)->partners <= 1) {
    parting.side = Parting::Side::kTie;
  } else if (with == 0 && 2 * size > partners + 1) {
    parting.side = Parting::Side::kOdd;
  } else if (with > 0 && (size > with || 2 * size == kMostNeighbours)) {
    // Where two long stretches of the ring meet, a rank has half of its neighbours on each side.
    parting.side = Parting::Side::kMinority;
  } else {
    return;
  }
  parting.look = mine;
  parting.their_weight = weight;
  parting.others = others;
  parting.seen = parting.last_equal = round.step;
  parting.drilled = mine.drilled != 0;
  parting.inputs_equal = schedule_.cycle() == 1;
  for (const int rank : others) {
    const Pair& pair = peers_.at(rank).pairs.at(mine.key);
    parting.last_equal = std::min(parting.last_equal, pair.last_equal);
    parting.inputs_equal &= !pair.gradients_differed;
    parting.same_hardware &= round.find(rank, mine.key)->hardware == mine.hardware;
    parting.drilled |=
        parting.side != Parting::Side::kOdd && round.find(rank, mine.key)->drilled != 0;
  }
  open_.push_back(std::move(parting));
}

bool Votes::follow(Parting& parting, const Round<Look>& round) {
  if (!std::ranges::all_of(parting.others, [&](int rank) { return round.heard(rank); }))
    return false;
  const auto mine = std::ranges::find(round.mine, parting.look.key, &Look::key);
  if (mine == round.mine.end()) return true;
  parting.gradients_equal = true;
  for (const int rank : parting.others) {
    const Look* theirs = round.find(rank, mine->key);
    if (theirs == nullptr || theirs->weight == mine->weight) return false;
    parting.gradients_equal &= theirs->gradient == mine->gradient;
  }
  // One wrong gradient is a fault of the all-reduce. Two in a row are local training.
  return parting.gradients_equal || round.step == parting.seen;
}

Votes::Fate Votes::decide(Parting& parting, int64_t step, int64_t total) const {
  // Every other parameter has its turn first.
  const int64_t waited = step - parting.seen;
  if (waited > 2 * schedule_.cycle()) return Fate::kExplained;
  if (waited < schedule_.cycle() - schedule_.period()) return Fate::kOpen;

  bool alone = true;
  bool in_step = true;
  bool whole_replica = false;
  bool drifts = false;
  for (const int rank : parting.others) {
    const Peer& peer = peers_.at(rank);
    const int64_t parted =
        peer.partings.end() - std::ranges::upper_bound(peer.partings, parting.last_equal - 1);
    if (parted > 1 && parted * kFewOf > peer.replicas) return Fate::kExplained;
    alone &= parted <= 1;
    drifts |= peer.drifts;
    in_step &= peer.last_in_step >= parting.seen;
    whole_replica |= 4 * (peer.replicas + parted) >= 3 * total;
  }
  if (!parting.gradients_equal) return Fate::kOpen;
  if (!in_step && !(parting.inputs_equal && total == 1)) return Fate::kExplained;

  if (!in_step) {
    parting.doubt = "There is no other parameter to show that the ranks still train in step.";
  } else if (!alone) {
    parting.doubt = "A few other parameters have parted too, so the program may have written them.";
  } else if (parting.side == Parting::Side::kMinority) {
    parting.doubt = "Other ranks have this rank's value, so neither side is known to be wrong.";
  } else if (drifts) {
    parting.doubt = "Other parameters with equal gradients have differed from the start.";
  } else if (!parting.same_hardware) {
    parting.doubt = "The ranks have different models of device, which may round differently.";
  } else if (!whole_replica && !parting.inputs_equal) {
    // Tensor-parallel ranks each compute such a gradient, perhaps with atomics.
    parting.doubt = "The ranks share only part of the model, and may not reduce its gradient.";
  } else {
    parting.verdict = Verdict::kCorruption;
  }
  return Fate::kFound;
}

}  // namespace aegis
