// TCP connections to a few peers. Nothing here blocks, and all of it is for one thread at a time.
//
// A rank's text holds two random words. The rank greets every caller with the first, so a caller
// with a stale address writes nothing to a stranger, and it listens only to callers who then give
// the second.
#pragma once

#include <poll.h>

#include <list>
#include <map>
#include <string>
#include <vector>

#include "aegis/ranks.h"
#include "ranks/message.h"

namespace aegis {

class Socket {
 public:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

class Links {
 public:
  struct News {
    std::vector<std::pair<int, Message>> messages;
    /// Peers whose last connection has ended, after all of their messages.
    std::vector<int> lost;
    /// Why a message was dropped, or no caller could be taken.
    std::string complaint;
  };

  /// Listens on a free port of `host`, or throws.
  Links(int rank, int world, const std::string& host);

  [[nodiscard]] const std::string& text() const { return text_; }
  /// Throws if the text is malformed. A loopback address is dialled only from one, since it may
  /// be that of another machine: its rank calls instead.
  void dial(int peer, const std::string& text);
  /// Whether the peer has been reached, or a call to it is under way.
  [[nodiscard]] bool knows(int peer) const;
  /// The peers that have been reached and not lost.
  [[nodiscard]] std::vector<int> linked() const;

  /// The message waits if the peer has no link yet. It is dropped if too much is waiting.
  void send(int peer, const Message& message);
  [[nodiscard]] bool has_unsent() const;

  /// What to `poll` before the next `pump`.
  [[nodiscard]] std::vector<pollfd> interests() const;
  News pump();

  [[nodiscard]] Traffic traffic() const { return traffic_; }

 private:
  struct Secrets {
    uint64_t greeting = 0;
    uint64_t password = 0;
  };
  struct Connection {
    enum class Stage : uint8_t { kDialled, kAccepted, kOpen, kEnded };

    Connection(int descriptor, Stage its_stage);

    Socket socket;
    Stage stage;
    double started;
    int peer = -1;
    Secrets secrets;
    std::string input;
  };
  struct Peer {
    /// Both ends may dial at once. Each reads every connection, and writes to its first.
    const Connection* writer = nullptr;
    std::string output;
    bool reached = false;
    bool lost = false;
  };

  void accept_callers(News& news);
  void read(Connection& connection, News& news);
  void shake_hands(Connection& connection);
  [[nodiscard]] bool has_room_for(int64_t rank) const;
  void take_messages(Connection& connection, News& news) const;
  static void write(Peer& peer);
  void drop_ended(News& news);

  int rank_;
  int world_;
  Secrets secrets_;
  Socket listener_;
  std::string text_;
  bool on_loopback_ = false;
  /// While no descriptor can be had, the listener stays ready and must not be polled.
  bool accepting_ = true;
  std::list<Connection> connections_;
  std::map<int, Peer> peers_;
  Traffic traffic_;
};

}  // namespace aegis
