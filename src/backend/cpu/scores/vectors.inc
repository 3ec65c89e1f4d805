// Vectors of `kLanes` words, and what can be written for any instruction set.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename Vector = Floats>
inline Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <typename Vector>
inline void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof(vector));
}

/// Copies the bits, which may be a pair of bf16.
inline Floats splat(float value) { return Floats(Words{} + bits_as<uint32_t>(value)); }

/// A NaN in `b` is kept.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

/// Alternates the lanes of `a` and `b`, from `kFirst` on.
template <int kFirst, int... kLane>
inline Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

template <int kDistance, int... kLane>
inline Floats exchange(Floats a, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, a, (kLane ^ kDistance)...);
}

/// Has each odd lane in the even one below it too, which a load can do by itself.
template <int... kLane>
inline Floats odd_lanes(Floats a, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, a, (kLane | 1)...);
}

inline constexpr auto kAllLanes = std::make_integer_sequence<int, kLanes>();

template <int kDistance = kLanes / 2>
inline float sum_of(Floats values) {
  values += exchange<kDistance>(values, kAllLanes);
  if constexpr (kDistance > 1) return sum_of<kDistance / 2>(values);
  return values[0];
}

[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kAllLanes);
      next[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kAllLanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

inline void narrow_bf16(uint16_t* to, Floats values) {
  const auto bits = Words(values);
  const Words rounded =
      (bits & 0x7FFFFFFF) > 0x7F800000 ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
  store(to, __builtin_convertvector(rounded >> 16, Halves));
}
