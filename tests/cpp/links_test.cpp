// Links over real sockets on loopback, and what a stray or malformed caller can do to them.
#include "ranks/links.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <sstream>

namespace aegis {
namespace {

constexpr int kLinkedWorld = 4;
constexpr const char* kLinkedHost = "127.0.0.1";

/// Calls a rank of the test without going through `Links`.
class Caller {
 public:
  explicit Caller(const Links& rank) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    std::string host;
    uint16_t port = 0;
    uint64_t greeting = 0;
    std::istringstream(rank.text()) >> host >> port >> greeting >> password_;
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(port);
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    EXPECT_EQ(connect(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  }

  template <typename Value>
  void say(const Value& value) {
    send(socket_.get(), &value, sizeof value, MSG_NOSIGNAL);
  }

  void log_in(uint64_t rank, uint64_t error = 0) { say(std::array{password_ + error, rank}); }

  bool was_hung_up_on() {
    std::array<char, 64> bytes{};
    const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    return count == 0 || (count < 0 && errno != EAGAIN);
  }

 private:
  Socket socket_;
  uint64_t password_ = 0;
};

class TwoRanks : public ::testing::Test {
 protected:
  /// Serves both ranks until the condition holds, and keeps what the first one hears.
  bool serve_until(const auto& done) {
    for (int turn = 0; turn < 20000; ++turn) {
      std::vector<pollfd> interests = first_.interests();
      poll(interests.data(), interests.size(), 1);
      Links::News news = first_.pump();
      heard_.messages.append_range(news.messages);
      heard_.lost.append_range(news.lost);
      if (!news.complaint.empty()) heard_.complaint = news.complaint;
      second_.pump();
      if (done()) return true;
    }
    return false;
  }

  /// Also that nothing else has been heard.
  void expect_second_is_heard() {
    if (!second_.knows(0)) second_.dial(0, first_.text());
    const std::string body(Message::kLongestBody / 2, 'x');
    second_.send(0, {Message::Kind::kReplicas, 7, body});
    ASSERT_TRUE(serve_until([&] { return !heard_.messages.empty(); }));
    ASSERT_EQ(heard_.messages.size(), 1);
    EXPECT_EQ(heard_.messages[0].first, 1);
    EXPECT_TRUE(heard_.messages[0].second.body == body);
    heard_.messages.clear();
  }

  Links first_{0, kLinkedWorld, kLinkedHost};
  Links second_{1, kLinkedWorld, kLinkedHost};
  Links::News heard_;
};

TEST_F(TwoRanks, BothMayDialAtOnce) {
  first_.dial(1, second_.text());
  expect_second_is_heard();
  EXPECT_EQ(first_.traffic().peers, 1);
}

TEST_F(TwoRanks, ALoginNeedsThePasswordAndAnotherRankOfTheJob) {
  const std::pair<int, int> logins[] = {{2, 1}, {0, 0}, {kLinkedWorld, 0}, {-1, 0}};
  for (const auto& [rank, error] : logins) {
    Caller caller(first_);
    caller.log_in(rank, error);
    caller.say(Message::Header{Message::Kind::kStop, 0, 2});
    EXPECT_TRUE(serve_until([&] { return caller.was_hung_up_on(); }));
  }
  expect_second_is_heard();
  EXPECT_TRUE(heard_.lost.empty() && heard_.complaint.empty());
}

TEST_F(TwoRanks, SilentCallersHoldFewDescriptorsAndKeepNobodyOut) {
  std::list<Caller> callers;
  for (int count = 0; count < 200; ++count) {
    callers.emplace_back(first_);
    first_.pump();
  }
  EXPECT_LE(first_.interests().size(), 1 + 64);
  expect_second_is_heard();
}

TEST_F(TwoRanks, AMalformedMessageIsDroppedAndAnEndlessOneEndsItsOwnLink) {
  using enum Message::Kind;
  const Message::Header headers[] = {
      {Message::Kind{99}, 0, 0}, {kResiduals, 0, -1}, {kStop, 0, kLinkedWorld}, {kWaiting, 1, 0}};
  Caller caller(first_);
  caller.log_in(2);
  for (const Message::Header& header : headers) {
    caller.say(header);
    ASSERT_TRUE(serve_until([&] { return !heard_.complaint.empty(); }));
    EXPECT_EQ(std::exchange(heard_.complaint, ""), "rank 2 sent a malformed message");
  }
  caller.say('x');
  EXPECT_TRUE(heard_.lost.empty());
  caller.say(Message::Header{kReplicas, Message::kLongestBody + 1, 0});
  EXPECT_TRUE(serve_until([&] { return caller.was_hung_up_on(); }));
  EXPECT_EQ(heard_.lost, std::vector{2});
  expect_second_is_heard();
}

TEST_F(TwoRanks, OneRankGetsAtMostTwoLinks) {
  std::list<Caller> callers;
  for (int count = 0; count < 3; ++count) callers.emplace_back(first_).log_in(2);
  EXPECT_TRUE(serve_until([&] { return callers.back().was_hung_up_on(); }));
}

TEST_F(TwoRanks, AStaleAddressIsNotToldThePassword) {
  std::string text = first_.text();
  text.replace(text.find(' ', text.find(' ') + 1), std::string::npos, " 1 2");
  second_.dial(0, text);
  EXPECT_TRUE(serve_until([&] { return !second_.knows(0); }));
  expect_second_is_heard();
}

TEST_F(TwoRanks, LinksGoOnWithoutAFreeDescriptor) {
  expect_second_is_heard();
  const Caller waiting(first_);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const int lowest_free = Socket(socket(AF_INET, SOCK_STREAM, 0)).get();
  const rlimit none_left{static_cast<rlim_t>(lowest_free), limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none_left);
  expect_second_is_heard();
  setrlimit(RLIMIT_NOFILE, &limit);
  EXPECT_TRUE(heard_.complaint.starts_with("cannot accept"));
}

TEST_F(TwoRanks, APeerThatDoesNotReadCostsBoundedMemoryAndStillGetsTheStop) {
  const Message report{Message::Kind::kReplicas, 0, std::string(1 << 20, 'x')};
  for (int count = 0; count < 100; ++count) second_.send(0, report);
  EXPECT_LE(second_.traffic().bytes, Message::kLongestBody);
  second_.send(0, {Message::Kind::kStop, 1});
  second_.dial(0, first_.text());
  EXPECT_TRUE(serve_until([&] {
    return !heard_.messages.empty() && heard_.messages.back().second.kind == Message::Kind::kStop;
  }));
}

}  // namespace
}  // namespace aegis
