#include "ranks/gate.h"

#include <algorithm>
#include <array>

namespace aegis {
namespace {

/// In the order of `Gate::Stand`.
constexpr std::array kStandKinds{Message::Kind::kWorking, Message::Kind::kAbsent,
                                 Message::Kind::kWaiting};

}  // namespace

Gate::Gate(const Branch& branch, Send send) : send_(std::move(send)), parent_(branch.parent) {
  for (const int child : branch.children) children_[child] = {};
}

void Gate::set(Stand stand) {
  own_ = stand;
  update();
}

void Gate::receive(int peer, const Message& message) {
  const auto child = children_.find(peer);
  const auto* kind = std::ranges::find(kStandKinds, message.kind);
  if (child != children_.end() && kind != kStandKinds.end()) {
    child->second = {static_cast<Stand>(kind - kStandKinds.begin()), message.number};
  } else if (peer == parent_ && message.kind == Message::Kind::kOpen && message.number == ticket_) {
    open();
  }
  update();
}

void Gate::lose(int peer) {
  if (peer == parent_) {
    parent_.reset();
  } else if (children_.erase(peer) == 0) {
    return;
  }
  whole_ = false;
  update();
}

Gate::Stand Gate::subtree() const {
  Stand all = own_;
  for (const auto& [rank, child] : children_) {
    if (all == Stand::kAbsent || child.stand == Stand::kWorking) all = child.stand;
  }
  return all;
}

void Gate::update() {
  const Stand now = subtree();
  if (!parent_) {
    if (now == Stand::kWaiting) open();
  } else if (now != told_) {
    told_ = now;
    send_(*parent_, {kStandKinds.at(static_cast<size_t>(now)), ++ticket_});
  }
}

void Gate::open() {
  told_ = Stand::kWorking;
  if (own_ == Stand::kWaiting) own_ = Stand::kWorking;
  for (auto& [rank, child] : children_) {
    if (child.stand != Stand::kWaiting) continue;
    child.stand = Stand::kWorking;
    send_(rank, {Message::Kind::kOpen, child.ticket});
  }
}

}  // namespace aegis
