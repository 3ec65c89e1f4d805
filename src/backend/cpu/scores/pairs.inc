// Operands whose words are two bf16, for AVX-512 BF16. The functions are those of singles.inc.

constexpr int kPerWord = 2;

inline Floats dot(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

inline void store_adjacent(float* to, Floats left, Floats right) {
  store(to, _mm512_cvtne2ps_pbh(right, left));
}

inline void store_stacked(float* to, Floats upper, Floats lower) {
  const Words lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto order = __m512i(lanes | (lanes + kLanes) << 16);
  store(to, _mm512_maskz_permutexvar_epi16(~0U, order, __m512i(_mm512_cvtne2ps_pbh(lower, upper))));
}

inline Floats part_of(Floats words, int part) {
  return Floats(part == 0 ? Words(words) << 16 : Words(words) & 0xFFFF0000);
}
