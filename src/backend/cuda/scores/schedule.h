// The order in which tiles of queries or keys are worked on.
#pragma once

#include "backend/cuda/scores/layout.h"
#include "sensors/scores/kernels.h"

namespace aegis::gpu::flash {

using attention::Group;
using attention::Problem;

struct Tile {
  Group group;
  int group_index = 0;
  int head = 0;   ///< Among the query heads, or for a tile of keys among the key/value heads.
  int first = 0;  ///< From the start of the sequence.
  int rows = 0;   ///< Those that exist. A packed call has some turns with none.

  /// Of a tile of queries in the ledger. For keys, that of the group's first queries.
  int slot = 0;

  /// Of its first row in one of the call's tensors, in elements.
  [[nodiscard]] AEGIS_HD int64_t offset(const Problem& problem, int part) const {
    const int64_t* strides = problem.parts[part].strides;
    const int64_t row = first + (Problem::by_key(part) ? group.first_key : group.first_query);
    return (problem.packed() ? 0 : group.sequence * strides[0]) + head * strides[1] +
           row * strides[2];
  }
};

/// A lane is one head of one sequence, or of all packed sequences. A section of lanes is finished
/// before the next begins, so that the tiles in flight share their operands through L2. Within a
/// section the longest tiles under a causal mask go first, and the short ones fill the gaps.
struct Schedule {
  enum class Of : uint8_t { kQueries, kKeys };

  bool by_key = false;
  int heads = 0;
  int lanes = 0;
  int tiles = 0;  ///< In each lane.
  int section = 0;

  Schedule() = default;
  Schedule(const Problem& problem, Of of, int sms)
      : by_key(of == Of::kKeys),
        heads(static_cast<int>(by_key ? problem.kv_heads : problem.heads)),
        lanes(heads * static_cast<int>(problem.packed() ? 1 : problem.batch)),
        tiles(static_cast<int>(ceil_div(by_key ? problem.keys : problem.queries, kTile) +
                               (problem.packed() ? problem.sequences() : 0))),
        // With two tiles for each SM, the longest takes no more than an SM's share of its section.
        section(static_cast<int>(least(lanes, ceil_div(2 * sms, tiles)))) {}

  [[nodiscard]] AEGIS_HD int turns() const { return lanes * tiles; }

  /// Reads the device's memory if the call is packed.
  [[nodiscard]] AEGIS_HD Tile tile(const Problem& problem, int turn) const {
    // Counting from the end puts the one narrow section first, where it leaves no SM idle.
    const int from_end = turns() - 1 - turn;
    const int first_lane = from_end / (section * tiles) * section;
    const int breadth = lanes - first_lane < section ? lanes - first_lane : section;
    const int within = from_end - first_lane * tiles;
    const int lane = first_lane + within % breadth;
    int index = by_key ? tiles - 1 - within / breadth : within / breadth;
    const int sequence = problem.packed() ? find_sequence(problem, index) : lane / heads;

    Tile tile;
    const auto kv_heads = static_cast<int>(problem.kv_heads);
    const int shared = static_cast<int>(problem.heads) / kv_heads;
    tile.head = lane % heads;
    tile.group_index = sequence * kv_heads + (by_key ? tile.head : tile.head / shared);
    tile.group = problem.group(tile.group_index);
    const int64_t length = by_key ? tile.group.keys : tile.group.queries;
    if (index < 0 || index >= ceil_div(length, kTile)) return {};
    tile.first = index * kTile;
    tile.rows = static_cast<int>(least(kTile, length - tile.first));
    tile.slot = static_cast<int>(scores::Ledger::slot(
        problem, tile.group, by_key ? tile.head * shared : tile.head, by_key ? 0 : index));
    return tile;
  }

 private:
  /// Each packed sequence leaves room for one partial tile, so no prefix sum is needed. Makes
  /// `index` count from the sequence's first tile.
  AEGIS_HD int find_sequence(const Problem& problem, int& index) const {
    const int32_t* starts = by_key ? problem.packing.key_starts : problem.packing.query_starts;
    int low = 0;
    for (auto high = static_cast<int>(problem.sequences()); high - low > 1;) {
      const int middle = (low + high) / 2;
      if (starts[middle] / kTile + middle <= index) {
        low = middle;
      } else {
        high = middle;
      }
    }
    index -= starts[low] / kTile + low;
    return low;
  }
};

/// How many CTAs of the backward pass share the query heads of one tile of keys. More than one if
/// the tiles are too few to keep all SMs busy, as under tensor parallelism.
inline int ways_for(const Problem& problem, int sms) {
  const int64_t tiles = Schedule(problem, Schedule::Of::kKeys, sms).turns();
  // Under a causal mask the longest tile takes twice the mean time. A tenth more is let pass.
  return static_cast<int>(least(problem.heads / problem.kv_heads, ceil_div(18 * sms, 10 * tiles)));
}

}  // namespace aegis::gpu::flash
