// The fingerprint, for host and device: the xor of `mix(word, index)` over a tensor's 8-byte words.
#pragma once

#include <array>
#include <cstddef>

#include "aegis/recompute.h"
#include "core/portable.h"

namespace aegis {

inline constexpr uint64_t kWordSpacing = 0x9E3779B97F4A7C15ULL;

AEGIS_HD uint64_t word_key(int64_t index) {
  return static_cast<uint64_t>(index + 1) * kWordSpacing;
}

/// A bijection of the word, so a change within one word is always seen.
AEGIS_HD uint64_t mix_word(uint64_t word, int64_t index) { return mix(word + word_key(index)); }

/// A tensor's bytes in row-major order, padded with zeros to whole words. They lie in runs of
/// adjacent bytes, which the outer dimensions place.
struct Words {
  const std::byte* data = nullptr;
  int64_t bytes = 0;
  int64_t run_bytes = 1;
  int rank = 0;
  int64_t shape[RawTensor::kMaxRank] = {};    ///< Innermost first.
  int64_t strides[RawTensor::kMaxRank] = {};  ///< In bytes.

  [[nodiscard]] AEGIS_HD int64_t count() const { return ceil_div(bytes, 8); }
  /// Tells padding from zeros.
  [[nodiscard]] AEGIS_HD uint64_t seed() const { return hash_of(bytes); }

  [[nodiscard]] AEGIS_HD const std::byte* run(int64_t index) const {
    const std::byte* start = data;
    for (int dim = 0; dim + 1 < rank; ++dim) {
      start += index % shape[dim] * strides[dim];
      index /= shape[dim];
    }
    return rank == 0 ? start : start + index * strides[rank - 1];
  }

  /// Assembles a word, whatever the layout.
  [[nodiscard]] AEGIS_HD uint64_t gather(int64_t index) const {
    int64_t number = 8 * index / run_bytes;
    int64_t offset = 8 * index % run_bytes;
    const std::byte* start = run(number);
    const int64_t length = least(8, bytes - 8 * index);
    uint64_t word = 0;
    for (int byte = 0; byte < length; ++byte) {
      if (offset == run_bytes) {
        start = run(++number);
        offset = 0;
      }
      word |= static_cast<uint64_t>(start[offset++]) << 8 * byte;
    }
    return word;
  }
};

/// Throws `std::invalid_argument` for a malformed view.
Words words_of(const RawTensor& tensor);

using DimOrder = std::array<int8_t, RawTensor::kMaxRank>;

/// The order of dimensions in which the tensor is the fastest to read.
DimOrder memory_order(const RawTensor& tensor);
RawTensor permuted(const RawTensor& tensor, const DimOrder& order);

inline RawTensor in_memory_order(const RawTensor& tensor) {
  return permuted(tensor, memory_order(tensor));
}

}  // namespace aegis
