// What one rank sends to another. All ranks have the same byte order.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

namespace aegis {

struct Message {
  enum class Kind : uint32_t {
    kStop,      ///< `number` is the rank with the wrong result.
    kWorking,   ///< These three tell a parent where a subtree stands. `number` is a ticket.
    kAbsent,    //
    kWaiting,   //
    kOpen,      ///< The answer to the ticket.
    kHold,      ///< Some rank is at the gate, and still verifying.
    kReplicas,  ///< These two have entries, and `number` is their step.
    kResiduals,
  };

  /// What precedes the body on a link.
  struct Header {
    Kind kind;
    uint32_t body_bytes;
    int64_t number;
  };

  static constexpr size_t kLongestBody = size_t{4} << 20;

  [[nodiscard]] static bool is_report(Kind kind) {
    return kind == Kind::kReplicas || kind == Kind::kResiduals;
  }

  /// Whether a rank of a job of that size can have sent it.
  [[nodiscard]] static bool is_well_formed(const Header& header, int world) {
    if (header.number < 0) return false;
    if (is_report(header.kind)) return header.body_bytes <= kLongestBody;
    return header.kind <= Kind::kHold && header.body_bytes == 0 &&
           (header.kind != Kind::kStop || header.number < world);
  }

  template <typename Entry>
  static Message of(Kind kind, int64_t step, std::span<const Entry> entries) {
    return {kind, step, {reinterpret_cast<const char*>(entries.data()), entries.size_bytes()}};
  }

  template <typename Entry>
  [[nodiscard]] std::vector<Entry> entries() const {
    std::vector<Entry> all(body.size() / sizeof(Entry));
    if (!all.empty()) std::memcpy(all.data(), body.data(), all.size() * sizeof(Entry));
    return all;
  }

  [[nodiscard]] size_t bytes() const { return sizeof(Header) + body.size(); }

  Kind kind = Kind::kStop;
  int64_t number = 0;
  std::string body = {};
};

}  // namespace aegis
