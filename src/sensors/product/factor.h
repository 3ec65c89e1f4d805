// An operand as kernels read it: FP8 or wider values, and their scales.
#pragma once

#include "aegis/product.h"
#include "core/matrices.h"

namespace aegis {

AEGIS_HD float e4m3_to_float(uint8_t bits) {
  const uint32_t rest = bits & 0x7FU;
  const float magnitude = rest < 8       ? 0x1p-9F * static_cast<float>(rest)
                          : rest == 0x7F ? NAN
                                         : bits_as<float>((rest << 20) + (120U << 23));
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

struct E4M3 {
  using Bits = uint8_t;
  AEGIS_HD static float decode(Bits bits) { return e4m3_to_float(bits); }
};
struct E5M2 {
  using Bits = uint8_t;
  AEGIS_HD static float decode(Bits bits) {
    return fp16_to_float(static_cast<uint16_t>(bits << 8));
  }
};
struct BFloat16Code {
  using Bits = uint16_t;
  AEGIS_HD static float decode(Bits bits) { return bf16_to_float(bits); }
};
struct Float16Code {
  using Bits = uint16_t;
  AEGIS_HD static float decode(Bits bits) { return fp16_to_float(bits); }
};
struct Float32Code {
  using Bits = uint32_t;
  AEGIS_HD static float decode(Bits bits) { return bits_as<float>(bits); }
};

struct Factor {
  /// Rows are lines, and columns are depth. With FP8 only its shape and strides have a meaning.
  Matrices values;
  Fp8 fp8 = Fp8::kNone;
  Scaling scaling = Scaling::kNone;
  Matrices scales{};

  [[nodiscard]] AEGIS_HD bool is_plain() const {
    return fp8 == Fp8::kNone && scaling == Scaling::kNone;
  }
  [[nodiscard]] AEGIS_HD int element_bytes() const {
    return fp8 == Fp8::kNone ? size_of(values.dtype) : 1;
  }
  [[nodiscard]] AEGIS_HD std::byte* address(Position at) const {
    const int64_t offset =
        at.batch * values.batch_stride + at.row * values.row_stride + at.col * values.col_stride;
    return static_cast<std::byte*>(values.data) + offset * element_bytes();
  }

  /// Calls `use` with a value of the type that decodes the elements.
  template <typename Use>
  AEGIS_HD auto with_code(Use use) const {
    if (fp8 == Fp8::kE4M3) return use(E4M3{});
    if (fp8 == Fp8::kE5M2) return use(E5M2{});
    if (values.dtype == DType::kBFloat16) return use(BFloat16Code{});
    if (values.dtype == DType::kFloat16) return use(Float16Code{});
    return use(Float32Code{});
  }

  /// The place of the scale of the value at `at`.
  [[nodiscard]] AEGIS_HD Position scale_position(Position at) const {
    const int64_t line = scaling == Scaling::k128x128 ? at.row / kBlock : at.row;
    return {scales.batch == 1 ? 0 : at.batch, scaling == Scaling::kTensor ? 0 : line,
            scaling >= Scaling::k1x128 ? at.col / kBlock : 0};
  }

  /// Kernels may multiply two scales in fp32 first. One so extreme that this could underflow or
  /// overflow reads as NaN, which leaves its blocks unjudged.
  [[nodiscard]] AEGIS_HD float scale(Position at) const {
    if (scaling == Scaling::kNone) return 1;
    const float value = *static_cast<const float*>(scales.address(scale_position(at)));
    return value == 0 || (fabsf(value) >= 0x1p-62F && fabsf(value) <= 0x1p62F) ? value : NAN;
  }

  /// Slow but general, for everything off the hot path.
  [[nodiscard]] double value(Position at) const {
    const auto load = [&]<typename Code>(Code) {
      return Code::decode(*reinterpret_cast<const typename Code::Bits*>(address(at)));
    };
    return double{with_code(load)} * scale(at);
  }

  /// One group's lines from `from` on. Under block scales, `from` is the first of a block.
  [[nodiscard]] AEGIS_HD Factor part(Position from, int64_t lines, int64_t depth) const {
    Factor result = *this;
    result.values.data = address({values.batch == 1 ? 0 : from.batch, from.row, from.col});
    result.values.batch = 1;
    result.values.rows = lines;
    result.values.cols = depth;
    const Position last = scale_position({0, lines - 1, depth > 0 ? depth - 1 : 0});
    result.scales = scales.part(scale_position(from), 1, last.row + 1, last.col + 1);
    return result;
  }
};

}  // namespace aegis
