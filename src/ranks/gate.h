// One rank's share of a barrier over a tree.
//
// Passages are not numbered: the gate opens whenever every rank is waiting or absent. So ranks that
// have taken different numbers of steps still meet, and a rank may give up and come back later.
#pragma once

#include <functional>
#include <map>

#include "ranks/message.h"
#include "ranks/schedule.h"

namespace aegis {

class Gate {
 public:
  enum class Stand : uint8_t { kWorking, kAbsent, kWaiting };
  using Send = std::function<void(int peer, const Message&)>;

  Gate(const Branch& branch, Send send);

  /// A rank that is waiting is set back to working when the gate opens.
  void set(Stand stand);
  [[nodiscard]] Stand stand() const { return own_; }

  void receive(int peer, const Message& message);
  /// The parts of the tree on either side of a lost rank go on by themselves.
  void lose(int peer);
  [[nodiscard]] bool whole() const { return whole_; }

 private:
  struct Child {
    Stand stand = Stand::kWorking;
    int64_t ticket = 0;
  };

  [[nodiscard]] Stand subtree() const;
  void update();
  void open();

  Send send_;
  std::optional<int> parent_;
  std::map<int, Child> children_;
  Stand own_ = Stand::kWorking;
  /// What the parent believes of this subtree, and the ticket under which it was told.
  Stand told_ = Stand::kWorking;
  int64_t ticket_ = 0;
  bool whole_ = true;
};

}  // namespace aegis
