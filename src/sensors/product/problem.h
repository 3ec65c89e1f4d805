// A product as kernels see it, and how it is cut into tiles. Where groups end is known only on the
// device, so the host numbers slots, of which there are enough for any groups, and some stay empty.
#pragma once

#include "sensors/product/factor.h"

namespace aegis {

/// A stretch of one dimension that lies inside one group.
struct Stretch {
  int64_t group = 0;
  int64_t first = 0;
  int64_t count = 0;
};

/// Up to `kBlock` by `kBlock` outputs of one group.
struct Tile {
  Stretch rows;
  Stretch cols;
  Stretch depth;
  int64_t a_band = 0;
  int64_t b_band = 0;

  [[nodiscard]] AEGIS_HD bool exists() const { return rows.count > 0 && cols.count > 0; }
};

struct ProductProblem {
  Factor a;
  Factor b;
  Matrices addend;
  Matrices out;
  /// One row of int32, under the name of fp32 so that it can be copied like the rest.
  Matrices ends;
  int64_t groups = 1;
  Split split = Split::kNone;
  bool only_empty_groups = false;

  [[nodiscard]] AEGIS_HD int64_t depth() const { return a.values.cols; }

  /// The left operand's side of the output is `Split::kRows`, and the right one's `Split::kCols`.
  [[nodiscard]] AEGIS_HD const Factor& factor(Split side) const {
    return side == Split::kRows ? a : b;
  }

  /// As the program gave it, and so perhaps out of range.
  [[nodiscard]] AEGIS_HD int64_t end_of(int64_t group) const {
    return group < 0 ? 0 : static_cast<const int32_t*>(ends.data)[group];
  }

  /// If not, groups overlap, and there is no right answer.
  [[nodiscard]] AEGIS_HD bool groups_are_in_order() const {
    for (int64_t group = 0; split != Split::kNone && group < groups; ++group) {
      if (end_of(group) < end_of(group - 1)) return false;
    }
    return true;
  }

  /// All of a group, clipped to the extent of the split dimension.
  [[nodiscard]] AEGIS_HD Stretch whole(int64_t group, int64_t extent) const {
    const auto clipped = [&](int64_t end) { return end < 0 ? 0 : least(end, extent); };
    const int64_t first = clipped(end_of(group - 1));
    const int64_t end = clipped(end_of(group));
    return {group, first, end > first ? end - first : 0};
  }

  /// Cuts each group into pieces of `kBlock`. Those of group g take the slots from first / kBlock +
  /// g on, which needs no prefix sum, and `extent / kBlock + groups` slots in all.
  [[nodiscard]] AEGIS_HD Stretch piece(int64_t slot, int64_t extent) const {
    int64_t low = 0;
    for (int64_t high = groups - 1; low < high;) {
      const int64_t middle = (low + high + 1) / 2;
      if (whole(middle, extent).first / kBlock + middle <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const Stretch group = whole(low, extent);
    const int64_t skipped = (slot - group.first / kBlock - low) * kBlock;
    return {low, group.first + skipped, least(kBlock, group.count - skipped)};
  }

  /// Slots for bands, which are up to `kBlock` lines of one operand.
  [[nodiscard]] AEGIS_HD int64_t bands(Split side) const {
    const Matrices& values = factor(side).values;
    if (split == side) return values.rows / kBlock + groups;
    return (split == Split::kDepth ? 1 : groups) * values.block_rows();
  }
  [[nodiscard]] AEGIS_HD Stretch band(Split side, int64_t slot) const {
    const Matrices& values = factor(side).values;
    if (split == side) return piece(slot, values.rows);
    const int64_t first = slot % values.block_rows() * kBlock;
    return {slot / values.block_rows(), first, least(kBlock, values.rows - first)};
  }

  /// The bands that have sums, the left operand's first, and the place of one among them.
  [[nodiscard]] AEGIS_HD int64_t all_bands() const {
    return only_empty_groups ? 0 : bands(Split::kRows) + bands(Split::kCols);
  }
  [[nodiscard]] AEGIS_HD int64_t band_index(Split side, int64_t slot) const {
    return side == Split::kRows ? slot : bands(Split::kRows) + slot;
  }

  /// Slots for slices, which are up to `kBlock` of the depth. A tile's slices are neighbours.
  [[nodiscard]] AEGIS_HD int64_t slices() const {
    return split == Split::kDepth ? depth() / kBlock + groups : ceil_div(depth(), kBlock);
  }
  [[nodiscard]] AEGIS_HD Stretch slice(int64_t slot) const {
    if (split == Split::kDepth) return piece(slot, depth());
    return {0, slot * kBlock, least(kBlock, depth() - slot * kBlock)};
  }
  [[nodiscard]] AEGIS_HD int64_t first_slice(const Tile& tile) const {
    return split == Split::kDepth ? tile.depth.first / kBlock + tile.depth.group : 0;
  }

  [[nodiscard]] AEGIS_HD int64_t tiles() const {
    if (split == Split::kCols) return bands(Split::kCols) * out.block_rows();
    return (split == Split::kDepth ? groups : 1) * bands(Split::kRows) * out.block_cols();
  }
  [[nodiscard]] AEGIS_HD Tile tile(int64_t slot) const {
    const int64_t down = out.block_rows();
    const int64_t across = out.block_cols();
    Tile tile;
    tile.depth.count = depth();
    if (split == Split::kDepth) {
      tile.depth = whole(slot / (down * across), depth());
      tile.a_band = slot / across % down;
      tile.b_band = slot % across;
    } else if (split == Split::kCols) {
      tile.b_band = slot / down;
      tile.depth.group = band(Split::kCols, tile.b_band).group;
      tile.a_band = tile.depth.group * down + slot % down;
    } else {
      tile.a_band = slot / across;
      tile.depth.group = band(Split::kRows, tile.a_band).group;
      tile.b_band = tile.depth.group * across + slot % across;
    }
    if (only_empty_groups && tile.depth.count > 0) return tile;
    tile.rows = band(Split::kRows, tile.a_band);
    tile.cols = band(Split::kCols, tile.b_band);
    return tile;
  }

  /// All of a group's outputs, as if they were one tile.
  [[nodiscard]] Tile all_of(int64_t group) const {
    const auto stretch = [&](Split dimension, int64_t extent) {
      return split == dimension ? whole(group, extent) : Stretch{group, 0, extent};
    };
    return {stretch(Split::kRows, out.rows), stretch(Split::kCols, out.cols),
            stretch(Split::kDepth, depth())};
  }

  /// The place of a tile in the output.
  [[nodiscard]] AEGIS_HD Position origin(const Tile& tile) const {
    return {out.batch == 1 ? 0 : tile.depth.group, tile.rows.first, tile.cols.first};
  }

  /// A tile's part of the output or of the addend.
  [[nodiscard]] AEGIS_HD Matrices block_of(const Matrices& whole, const Tile& tile) const {
    return whole.part(origin(tile), 1, tile.rows.count, tile.cols.count);
  }

  /// A tile as a product of its own, without groups.
  [[nodiscard]] AEGIS_HD ProductProblem part(const Tile& tile) const {
    const Stretch& k = tile.depth;
    return {a.part({k.group, tile.rows.first, k.first}, tile.rows.count, k.count),
            b.part({k.group, tile.cols.first, k.first}, tile.cols.count, k.count),
            block_of(addend, tile),
            block_of(out, tile),
            {}};
  }
};

}  // namespace aegis
