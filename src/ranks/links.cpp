#include "ranks/links.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <random>
#include <system_error>
#include <utility>

#include "core/clock.h"
#include "core/text.h"

namespace aegis {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
/// Callers that have not given the password yet, and the seconds that they have for it.
constexpr int kMostCallers = 64;
constexpr double kHandshakeSeconds = 30;
/// Two for each neighbour in 16 groups and in the tree, since both ends may dial.
constexpr size_t kMostLinks = 272;
/// Added to the greeting, so that releases whose messages differ do not connect.
constexpr uint64_t kProtocol = 1;
constexpr size_t kMostUnsent = 2 * Message::kLongestBody;

struct Login {
  uint64_t password;
  int64_t rank;
};

using Address = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Address parse_address(const std::string& host, const std::string& port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0)
    throw std::invalid_argument(concat("'", host, "' is not a numeric address"));
  return {found, freeaddrinfo};
}

bool is_loopback(const Address& address) {
  if (address->ai_family == AF_INET6)
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<sockaddr_in6*>(address->ai_addr)->sin6_addr);
  const in_addr_t number = reinterpret_cast<sockaddr_in*>(address->ai_addr)->sin_addr.s_addr;
  return ntohl(number) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

int checked(int result, const char* action) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), action);
  return result;
}

int new_socket(const Address& address) {
  return checked(socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0), "cannot make a socket");
}

uint64_t random_word() {
  std::random_device entropy;
  return uint64_t{entropy()} << 32 | entropy();
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

/// For the first few bytes of a connection, which always fit.
template <typename Value>
bool send_whole(const Socket& socket, const Value& value) {
  return send(socket.get(), &value, sizeof value, MSG_NOSIGNAL) == sizeof value;
}

template <typename Value>
std::optional<Value> peek(std::string_view input) {
  if (input.size() < sizeof(Value)) return std::nullopt;
  Value value;
  input.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace

Socket::~Socket() {
  // A forked child may hold a copy, which would keep the connection open.
  shutdown(descriptor_, SHUT_RDWR);
  close(descriptor_);
}

Links::Connection::Connection(int descriptor, Stage its_stage)
    : socket(descriptor), stage(its_stage), started(steady_seconds()) {
  const int on = 1;
  setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Links::Links(int rank, int world, const std::string& host)
    : rank_(rank),
      world_(world),
      secrets_{random_word(), random_word()},
      listener_(new_socket(parse_address(host, "0"))) {
  const Address address = parse_address(host, "0");
  on_loopback_ = is_loopback(address);
  checked(bind(listener_.get(), address->ai_addr, address->ai_addrlen), "cannot bind a port");
  checked(listen(listener_.get(), kMostCallers), "cannot listen");
  checked(getsockname(listener_.get(), address->ai_addr, &address->ai_addrlen), "no port");
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address->ai_addr, address->ai_addrlen, nullptr, 0, port.data(), port.size(),
              NI_NUMERICSERV);
  text_ = concat(host, " ", port.data(), " ", secrets_.greeting, " ", secrets_.password);
}

void Links::dial(int peer, const std::string& text) {
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  std::string host;
  std::string port;
  Secrets secrets;
  if (!(words >> host >> port >> secrets.greeting >> secrets.password))
    throw std::invalid_argument(concat("the address of rank ", peer, " is malformed"));
  const Address address = parse_address(host, port);
  if (is_loopback(address) && !on_loopback_) return;
  Connection& call = connections_.emplace_back(new_socket(address), Connection::Stage::kDialled);
  call.peer = peer;
  call.secrets = secrets;
  if (connect(call.socket.get(), address->ai_addr, address->ai_addrlen) < 0 && errno != EINPROGRESS)
    call.stage = Connection::Stage::kEnded;
}

bool Links::knows(int peer) const {
  const auto found = peers_.find(peer);
  return (found != peers_.end() && found->second.reached) ||
         std::ranges::count(connections_, peer, &Connection::peer) > 0;
}

std::vector<int> Links::linked() const {
  std::vector<int> ranks;
  for (const auto& [rank, peer] : peers_) {
    if (peer.writer != nullptr) ranks.push_back(rank);
  }
  return ranks;
}

void Links::send(int rank, const Message& message) {
  Peer& peer = peers_[rank];
  // The room that reports leave free is for the gate and the order to stop.
  const size_t room = Message::is_report(message.kind) ? kMostUnsent / 2 : kMostUnsent;
  if (peer.lost || peer.output.size() + message.bytes() > room) return;
  const Message::Header header{message.kind, static_cast<uint32_t>(message.body.size()),
                               message.number};
  peer.output.append(reinterpret_cast<const char*>(&header), sizeof header).append(message.body);
  ++traffic_.messages;
  traffic_.bytes += message.bytes();
  write(peer);
}

void Links::write(Peer& peer) {
  if (peer.writer == nullptr || peer.output.empty()) return;
  const ssize_t sent =
      ::send(peer.writer->socket.get(), peer.output.data(), peer.output.size(), MSG_NOSIGNAL);
  // A broken connection may still have the peer's last words, so it ends only when it is read.
  if (sent >= 0 || !would_block()) peer.output.erase(0, sent >= 0 ? sent : peer.output.size());
}

bool Links::has_unsent() const {
  return std::ranges::any_of(peers_, [](const auto& peer) { return !peer.second.output.empty(); });
}

std::vector<pollfd> Links::interests() const {
  std::vector<pollfd> all;
  if (accepting_) all.push_back({listener_.get(), POLLIN, 0});
  for (const Connection& connection : connections_)
    all.push_back({connection.socket.get(), POLLIN, 0});
  for (const auto& [rank, peer] : peers_) {
    if (peer.writer != nullptr && !peer.output.empty())
      all.push_back({peer.writer->socket.get(), POLLOUT, 0});
  }
  return all;
}

Links::News Links::pump() {
  News news;
  accept_callers(news);
  for (Connection& connection : connections_) read(connection, news);
  drop_ended(news);
  for (auto& [rank, peer] : peers_) write(peer);
  return news;
}

void Links::accept_callers(News& news) {
  using enum Connection::Stage;
  for (int turn = 0; turn < kMostCallers; ++turn) {
    const int descriptor = accept4(listener_.get(), nullptr, nullptr, kSocketFlags);
    accepting_ = descriptor >= 0 || would_block() || errno == ECONNABORTED;
    if (!accepting_)
      news.complaint = "cannot accept a connection: " + std::generic_category().message(errno);
    if (descriptor < 0) return;
    if (std::ranges::count(connections_, kAccepted, &Connection::stage) == kMostCallers)
      connections_.erase(std::ranges::find(connections_, kAccepted, &Connection::stage));
    Connection& caller = connections_.emplace_back(descriptor, kAccepted);
    if (!send_whole(caller.socket, secrets_.greeting + kProtocol)) caller.stage = kEnded;
  }
}

void Links::read(Connection& connection, News& news) {
  using enum Connection::Stage;
  std::array<char, 1 << 16> buffer;
  for (size_t taken = 0; connection.stage != kEnded && taken < kMostUnsent;) {
    const ssize_t count = recv(connection.socket.get(), buffer.data(), buffer.size(), 0);
    if (count < 0 && would_block()) break;
    if (count <= 0) {
      connection.stage = kEnded;
      return;
    }
    taken += count;
    connection.input.append(buffer.data(), count);
    if (connection.stage != kOpen) shake_hands(connection);
    if (connection.stage == kOpen) take_messages(connection, news);
  }
  if (connection.stage != kOpen && steady_seconds() - connection.started > kHandshakeSeconds)
    connection.stage = kEnded;
}

void Links::shake_hands(Connection& connection) {
  using enum Connection::Stage;
  bool welcome = false;
  if (connection.stage == kDialled) {
    const auto greeting = peek<uint64_t>(connection.input);
    if (!greeting) return;
    connection.input.erase(0, sizeof *greeting);
    welcome = *greeting == connection.secrets.greeting + kProtocol &&
              send_whole(connection.socket, Login{connection.secrets.password, rank_});
  } else {
    const auto login = peek<Login>(connection.input);
    if (!login) return;
    connection.input.erase(0, sizeof *login);
    welcome = login->password == secrets_.password && has_room_for(login->rank);
    if (welcome) connection.peer = static_cast<int>(login->rank);
  }
  connection.stage = welcome ? kOpen : kEnded;
  if (!welcome) return;
  Peer& peer = peers_[connection.peer];
  if (std::exchange(peer.reached, true)) return;
  peer.writer = &connection;
  ++traffic_.peers;
}

bool Links::has_room_for(int64_t rank) const {
  const auto is_open = [](const Connection& each) { return each.peer >= 0; };
  return rank >= 0 && rank < world_ && rank != rank_ &&
         std::ranges::count(connections_, rank, &Connection::peer) < 2 &&
         std::cmp_less(std::ranges::count_if(connections_, is_open), kMostLinks);
}

void Links::take_messages(Connection& connection, News& news) const {
  std::string_view rest = connection.input;
  while (const auto header = peek<Message::Header>(rest)) {
    const bool well_formed = Message::is_well_formed(*header, world_);
    if (!well_formed)
      news.complaint = concat("rank ", connection.peer, " sent a malformed message");
    if (header->body_bytes > Message::kLongestBody) {
      connection.stage = Connection::Stage::kEnded;
      return;
    }
    if (rest.size() < sizeof *header + header->body_bytes) break;
    Message message{header->kind, header->number,
                    std::string(rest.substr(sizeof *header, header->body_bytes))};
    rest.remove_prefix(message.bytes());
    if (well_formed) news.messages.emplace_back(connection.peer, std::move(message));
  }
  connection.input.erase(0, connection.input.size() - rest.size());
}

void Links::drop_ended(News& news) {
  for (auto& [rank, peer] : peers_) {
    if (peer.writer != nullptr && peer.writer->stage == Connection::Stage::kEnded)
      peer.writer = nullptr;
  }
  connections_.remove_if([](const auto& each) { return each.stage == Connection::Stage::kEnded; });
  for (auto& [rank, peer] : peers_) {
    const bool connected = std::ranges::count(connections_, rank, &Connection::peer) > 0;
    if (!peer.reached || peer.lost || connected) continue;
    peer.lost = true;
    peer.output = {};
    news.lost.push_back(rank);
  }
}

}  // namespace aegis
