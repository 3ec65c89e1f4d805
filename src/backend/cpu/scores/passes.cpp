// What the passes need of each instruction set:
//   kLanes, Floats, Words, Longs   one vector
//   kMicroVectors                  the width of a product's register tile
//   fused, multiply_low            a * b + c, and the products of the low halves of `Longs`
//   widen_*, narrow_*              one vector from and to 16-bit memory
// An operand of a product is made of 32-bit words. pairs.inc puts two bf16 in each, and singles.inc
// one fp32.
#include "backend/cpu/scores/passes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numbers>
#include <optional>
#include <utility>

#include "backend/cpu/target.h"
#include "sensors/scores/sums.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// NOLINTBEGIN(google-build-using-namespace, bugprone-suspicious-include)
namespace aegis::scores {
namespace {

using namespace attention;

#ifdef __x86_64__
AEGIS_TARGET_BEGIN("avx512f,avx512bw,avx512dq,avx512vl,fma")
namespace zmm {
constexpr int kLanes = 16;
constexpr int kMicroVectors = 4;
#include "backend/cpu/scores/vectors.inc"
inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Longs multiply_low(Longs a, Longs b) {
  return Longs(_mm512_maskz_mul_epu32(0xFF, __m512i(a), __m512i(b)));
}
inline Words widen_bits(const uint16_t* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(from)));
}
inline Floats widen_fp16(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
}
inline void narrow_fp16(uint16_t* to, Floats values) {
  store(to, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}
}  // namespace zmm

namespace avx512 {
using namespace zmm;
constexpr const char* kName = "avx512";
#include "backend/cpu/scores/singles.inc"
//
#include "backend/cpu/scores/passes.inc"
}  // namespace avx512
AEGIS_TARGET_END

AEGIS_TARGET_BEGIN("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")
namespace avx512_bf16 {
using namespace zmm;
constexpr const char* kName = "avx512_bf16";
#include "backend/cpu/scores/pairs.inc"
//
#include "backend/cpu/scores/passes.inc"
}  // namespace avx512_bf16
AEGIS_TARGET_END

AEGIS_TARGET_BEGIN("avx2,fma,f16c")
namespace avx2 {
constexpr const char* kName = "avx2";
constexpr int kLanes = 8;
constexpr int kMicroVectors = 2;
#include "backend/cpu/scores/vectors.inc"
inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Longs multiply_low(Longs a, Longs b) {
  return Longs(_mm256_mul_epu32(__m256i(a), __m256i(b)));
}
inline Words widen_bits(const uint16_t* from) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
inline Floats widen_fp16(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline void narrow_fp16(uint16_t* to, Floats values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#include "backend/cpu/scores/singles.inc"
//
#include "backend/cpu/scores/passes.inc"
}  // namespace avx2
AEGIS_TARGET_END
#endif

namespace portable {
constexpr const char* kName = "portable";
constexpr int kLanes = 4;
constexpr int kMicroVectors = 2;
#include "backend/cpu/scores/vectors.inc"
inline Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
inline Longs multiply_low(Longs a, Longs b) { return (a & UINT32_MAX) * (b & UINT32_MAX); }
inline Words widen_bits(const uint16_t* from) { return Words{from[0], from[1], from[2], from[3]}; }
inline Floats widen_fp16(const uint16_t* from) {
  return Floats{fp16_to_float(from[0]), fp16_to_float(from[1]), fp16_to_float(from[2]),
                fp16_to_float(from[3])};
}
inline void narrow_fp16(uint16_t* to, Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = float_to_fp16(values[lane]);
}
#include "backend/cpu/scores/singles.inc"
//
#include "backend/cpu/scores/passes.inc"
}  // namespace portable

}  // namespace
// NOLINTEND(google-build-using-namespace, bugprone-suspicious-include)

const std::vector<Passes>& available_passes() {
  static const auto kAll = [] {
    std::vector<Passes> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512bf16")) found.push_back(avx512_bf16::kPasses);
      found.push_back(avx512::kPasses);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      found.push_back(avx2::kPasses);
#endif
    found.push_back(portable::kPasses);
    return found;
  }();
  return kAll;
}

}  // namespace aegis::scores
