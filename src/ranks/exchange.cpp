#include "ranks/exchange.h"

#include <algorithm>

#include "core/clock.h"
#include "core/text.h"

namespace aegis {
namespace {

constexpr int kTickMs = 20;
/// A rank that stops the job waits this long for neighbours that have not connected yet.
constexpr double kFarewellSeconds = 2;
/// Ranks that are still verifying hold the gate, up to this many times its usual limit.
constexpr double kLongestHold = 20;
constexpr double kHoldsPerLimit = 4;
constexpr int kMostTimeouts = 3;
constexpr double kSaveSeconds = 5;

}  // namespace

Exchange::Exchange(Session& session, double gate_seconds, std::function<void()> on_stop)
    : session_(session), gate_seconds_(gate_seconds), on_stop_(std::move(on_stop)) {}

std::string Exchange::join(int rank, int world, const std::string& host) {
  if (rank < 0 || rank >= world)
    throw std::invalid_argument(concat("a job of ", world, " ranks has no rank ", rank));
  const std::scoped_lock lock(thread_mutex_, mutex_);
  if (gate_) throw std::invalid_argument("this process has joined a job already");
  const Branch branch(rank, world);
  links_.emplace(rank, world, host);
  rank_ = rank;
  relatives_ = branch.relatives();
  gate_.emplace(branch, [this](int peer, const Message& message) {
    if (links_) links_->send(peer, message);
  });
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  joined_ = true;
  return links_->text();
}

GroupId Exchange::group(std::span<const int> members) {
  const std::scoped_lock lock(mutex_);
  std::vector<int> near = neighbours(members, rank_);
  const size_t index = std::ranges::find(groups_, near) - groups_.begin();
  if (index == kMostGroups) throw std::invalid_argument("there are too many groups of replicas");
  if (index == groups_.size()) groups_.push_back(std::move(near));
  return static_cast<GroupId>(index);
}

std::vector<int> Exchange::neighbours_in(GroupId group) const {
  const std::scoped_lock lock(mutex_);
  return group < groups_.size() ? groups_[group] : std::vector<int>();
}

std::vector<int> Exchange::all_neighbours() const {
  const std::scoped_lock lock(mutex_);
  std::set<int> all;
  for (const std::vector<int>& near : groups_) all.insert(near.begin(), near.end());
  return {all.begin(), all.end()};
}

std::vector<int> Exchange::strangers() const {
  const std::vector<int> near = all_neighbours();
  std::set<int> all(near.begin(), near.end());
  const std::scoped_lock lock(mutex_);
  all.insert(relatives_.begin(), relatives_.end());
  std::erase_if(all, [&](int peer) { return !links_ || links_->knows(peer); });
  return {all.begin(), all.end()};
}

void Exchange::introduce(int peer, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (links_ && !links_->knows(peer)) links_->dial(peer, text);
}

void Exchange::send(int peer, const Message& message) {
  const std::scoped_lock lock(mutex_);
  if (links_) links_->send(peer, message);
}

void Exchange::serve(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    try {
      serve_once(kTickMs);
    } catch (const std::exception& error) {
      session_.warnings().warn("the exchange between ranks failed", error.what());
      std::this_thread::sleep_for(std::chrono::milliseconds(kTickMs));
    }
  }
}

void Exchange::serve_once(int wait_ms) {
  std::unique_lock lock(mutex_);
  std::vector<pollfd> interests = links_->interests();
  lock.unlock();
  poll(interests.data(), interests.size(), wait_ms);
  lock.lock();
  const Links::News news = links_->pump();
  if (verifying_since_ && steady_seconds() - *verifying_since_ > gate_seconds_ / kHoldsPerLimit)
    spread_hold(std::nullopt);
  lock.unlock();

  if (!news.complaint.empty())
    session_.warnings().warn("a link between ranks failed", news.complaint);
  // A rank that stops the job says so before it goes, and the gate must learn it in that order.
  for (const auto& [peer, message] : news.messages) handle(peer, message);
  for (const int peer : news.lost) {
    lock.lock();
    gate_->lose(peer);
    lock.unlock();
    changed_.notify_all();
    for (Listener* listener : listeners_) listener->lose(peer);
  }
  for (Listener* listener : listeners_) listener->tick();
}

void Exchange::handle(int peer, const Message& message) {
  if (message.kind == Message::Kind::kStop) {
    stop(message.number);
  } else if (Message::is_report(message.kind)) {
    for (Listener* listener : listeners_) listener->receive(peer, message);
  } else {
    const std::scoped_lock lock(mutex_);
    message.kind == Message::Kind::kHold ? spread_hold(peer) : gate_->receive(peer, message);
    changed_.notify_all();
  }
}

void Exchange::spread_hold(std::optional<int> from) {
  // However many ranks are slow, each passes on only a few of these.
  const double now = steady_seconds();
  if (now - last_hold_ < gate_seconds_ / kHoldsPerLimit) return;
  last_hold_ = now;
  for (const int peer : relatives_) {
    if (peer != from) links_->send(peer, {Message::Kind::kHold});
  }
}

void Exchange::stop(std::optional<int64_t> origin) {
  {
    const std::scoped_lock lock(mutex_);
    if (!links_ || stopping_) return;
    // Over every link, since the tree alone would end at a dead rank.
    std::set<int> peers(relatives_.begin(), relatives_.end());
    for (const int peer : links_->linked()) peers.insert(peer);
    for (const int peer : peers) links_->send(peer, {Message::Kind::kStop, origin.value_or(rank_)});
    if (origin) session_.stop_for_peer();
    stopping_ = true;
  }
  changed_.notify_all();
  if (session_.options().on_sdc != OnSdc::kStop) return;
  // One line for the job, from the rank whose log is read.
  if (origin && rank_ == 0)
    print(concat("rank ", *origin, " has found a wrong result, so every rank stops"));
  on_stop_();
}

void Exchange::pass_gate(Occasion occasion) {
  std::unique_lock lock(mutex_);
  verifying_since_ = steady_seconds();
  lock.unlock();
  session_.verify();
  const bool stops =
      session_.options().on_sdc == OnSdc::kStop && session_.journal().found_wrong_result();
  lock.lock();
  verifying_since_.reset();
  if (stops || !links_ || timeouts_in_a_row_ == kMostTimeouts) return;

  const bool saves = occasion == Occasion::kSave;
  const double seconds = saves ? std::min(gate_seconds_, kSaveSeconds) : gate_seconds_;
  const bool opened = wait_at_gate(lock, seconds);
  if (stopping_) return;
  timeouts_in_a_row_ = opened ? 0 : timeouts_in_a_row_ + 1;
  if (!opened)
    gate_->set(timeouts_in_a_row_ == kMostTimeouts ? Gate::Stand::kAbsent : Gate::Stand::kWorking);
  if (timeouts_in_a_row_ == kMostTimeouts) {
    session_.warnings().warn("the gate no longer waits for other ranks",
                             "some rank has stayed away from it three times in a row");
  } else if (!opened || !gate_->whole()) {
    session_.warnings().warn(
        saves ? "a checkpoint was saved before every rank had settled its checks"
              : "a step was applied before every rank had passed the gate",
        opened ? "a rank has ended" : concat("a rank stayed away for ", seconds, " s"));
  }
}

bool Exchange::wait_at_gate(std::unique_lock<std::mutex>& lock, double seconds) {
  const double arrived = steady_seconds();
  gate_->set(Gate::Stand::kWaiting);
  while (gate_->stand() == Gate::Stand::kWaiting && !stopping_ && links_) {
    const double deadline =
        std::min(std::max(arrived, last_hold_) + seconds, arrived + kLongestHold * seconds);
    const double left = deadline - steady_seconds();
    if (left <= 0) break;
    changed_.wait_for(lock, std::chrono::duration<double>(left));
  }
  return gate_->stand() != Gate::Stand::kWaiting;
}

void Exchange::set_absent(bool absent) {
  const std::scoped_lock lock(mutex_);
  if (gate_ && timeouts_in_a_row_ < kMostTimeouts)
    gate_->set(absent ? Gate::Stand::kAbsent : Gate::Stand::kWorking);
}

void Exchange::leave() {
  const std::scoped_lock one_at_a_time(thread_mutex_);
  if (!joined_.exchange(false)) return;
  thread_ = {};
  // The program may be ending because a rank that stops the job has broken its collective.
  serve_once(0);
  const auto has_unsent = [&] {
    const std::scoped_lock lock(mutex_);
    return links_->has_unsent();
  };
  const double deadline = steady_seconds() + kFarewellSeconds;
  while (stopping_ && has_unsent() && steady_seconds() < deadline) serve_once(kTickMs);

  const std::scoped_lock lock(mutex_);
  const auto missed =
      std::ranges::find_if(relatives_, [&](int peer) { return !links_->knows(peer); });
  if (missed != relatives_.end() && session_.step() > 1 && !stopping_) {
    session_.warnings().warn(
        "a rank was never reached",
        concat("rank ", *missed, " is not protected, or cannot be connected to"));
  }
  final_traffic_ = links_->traffic();
  links_.reset();
  changed_.notify_all();
}

Traffic Exchange::traffic() const {
  const std::scoped_lock lock(mutex_);
  return links_ ? links_->traffic() : final_traffic_;
}

}  // namespace aegis
