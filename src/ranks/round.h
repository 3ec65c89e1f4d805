#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace aegis {

/// What a rank and its neighbours say about one step. Entries are sorted by their `key`.
template <typename Entry>
struct Round {
  /// Null if the peer has no such entry, or its report never came.
  [[nodiscard]] const Entry* find(int peer, uint64_t key) const {
    if (!heard(peer)) return nullptr;
    const std::vector<Entry>& entries = *theirs.at(peer);
    const auto found = std::ranges::lower_bound(entries, key, {}, &Entry::key);
    return found != entries.end() && found->key == key ? &*found : nullptr;
  }

  [[nodiscard]] bool heard(int peer) const { return theirs.contains(peer) && theirs.at(peer); }

  int64_t step = 0;
  std::vector<Entry> mine;
  std::map<int, std::optional<std::vector<Entry>>> theirs;
};

}  // namespace aegis
