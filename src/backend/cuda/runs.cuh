// Memory access in runs of eight elements of one row: as 16-byte vectors where the layout allows,
// and one by one elsewhere. Arithmetic sees the same runs either way, so alignment changes no bit.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "core/matrices.h"

namespace aegis::gpu {

inline constexpr int kRun = 8;

/// The lower (0) or upper (1) 16-bit number of a word.
template <DType kType>
__device__ __forceinline__ float unpack(uint32_t word, int half) {
  if constexpr (kType == DType::kBFloat16) {
    return bits_as<float>(half == 0 ? word << 16 : word & 0xFFFF0000);
  } else {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> 16 * half)));
  }
}

/// Rounds with `cvt.rn`, as cuBLAS does. Every NaN becomes 0x7FFF.
template <DType kType>
__device__ __forceinline__ uint32_t pack(float lower, float upper) {
  if constexpr (kType == DType::kBFloat16) {
    return bits_as<uint32_t>(__floats2bfloat162_rn(lower, upper));
  } else {
    return bits_as<uint32_t>(__floats2half2_rn(lower, upper));
  }
}

/// Lives in registers, so every index must be known at compile time.
template <DType kType>
struct Run {
  static constexpr int kElementBytes = size_of(kType);
  static constexpr int kWords = kRun * kElementBytes / 4;

  uint32_t words[kWords];

  __device__ __forceinline__ static Run load(const void* aligned) {
    Run run;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 vector = static_cast<const uint4*>(aligned)[i / 4];
      run.words[i] = vector.x;
      run.words[i + 1] = vector.y;
      run.words[i + 2] = vector.z;
      run.words[i + 3] = vector.w;
    }
    return run;
  }

  __device__ __forceinline__ void store(void* aligned) const {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      static_cast<uint4*>(aligned)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
  }

  /// Drops the first element and appends one.
  __device__ __forceinline__ void shift_in(uint64_t element) {
    if constexpr (kElementBytes == 2) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const uint32_t next = i + 1 < kWords ? words[i + 1] : static_cast<uint32_t>(element);
        words[i] = words[i] >> 16 | next << 16;
      }
    } else {
      constexpr int kKept = kWords - kElementBytes / 4;
#pragma unroll
      for (int i = 0; i < kKept; ++i) words[i] = words[i + kWords - kKept];
      words[kKept] = static_cast<uint32_t>(element);
      if constexpr (kElementBytes == 8) words[kKept + 1] = static_cast<uint32_t>(element >> 32);
    }
  }

  __device__ __forceinline__ void scatter(std::byte* data, int64_t step, int count) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) store_bits(data + i * step, kType, bits(i));
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint64_t bits(int i) const {
    if constexpr (kElementBytes == 8) {
      return uint64_t{words[2 * i + 1]} << 32 | words[2 * i];
    } else if constexpr (kElementBytes == 4) {
      return words[i];
    } else {
      return words[i / 2] >> i % 2 * 16 & 0xFFFF;
    }
  }

  __device__ __forceinline__ auto operator[](int i) const {
    if constexpr (kElementBytes == 8) {
      return bits_as<double>(bits(i));
    } else if constexpr (kElementBytes == 4) {
      return bits_as<float>(words[i]);
    } else {
      return unpack<kType>(words[i / 2], i % 2);
    }
  }
};

/// Runs in the same columns of every `row_step`th row, called its lines. What lies beyond the
/// view's edges reads as zero and is not written.
template <DType kType>
class Strip {
 public:
  __device__ __forceinline__ Strip(const Matrices& view, Position first, int row_step, int lines)
      : data_(static_cast<std::byte*>(view.data) +
              kBytes * (first.batch * view.batch_stride + first.row * view.row_stride +
                        first.col * view.col_stride)),
        line_bytes_(kBytes * row_step * view.row_stride),
        step_bytes_(kBytes * view.col_stride),
        count_(static_cast<int>(least(kRun, view.cols - first.col))),
        lines_(count_ <= 0 ? 0 : least(lines, ceil_div(view.rows - first.row, row_step))),
        vectors_(count_ == kRun && view.col_stride == 1 &&
                 (reinterpret_cast<uintptr_t>(data_) | (lines > 1 ? line_bytes_ : 0)) % 16 == 0) {}

  /// Issues all the loads before any is used.
  template <int kCount>
  __device__ __forceinline__ void load(int first, Run<kType> (&runs)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      runs[i] =
          vectors_ && first + i < lines_ ? Run<kType>::load(address(first + i)) : Run<kType>{};
    }
    if (vectors_ || first >= lines_) return;
    // Unrolled, this would hold an address for every element in registers.
#pragma unroll 1
    for (int j = 0; j < kRun; ++j) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool inside = j < count_ && first + i < lines_;
        runs[i].shift_in(inside ? load_bits(address(first + i) + j * step_bytes_, kType) : 0);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Run<kType> load(int line) const {
    Run<kType> runs[1];
    load(line, runs);
    return runs[0];
  }

  /// The run as it will load once it has been stored.
  [[nodiscard]] __device__ __forceinline__ Run<kType> clipped(int line, Run<kType> run) const {
    static_assert(kBytes == 2);
    if (line < lines_ && count_ == kRun) return run;
    const int count = line < lines_ ? count_ : 0;
#pragma unroll
    for (int i = 0; i < run.kWords; ++i)
      run.words[i] &= 2 * i + 1 < count ? 0xFFFFFFFF : 2 * i < count ? 0xFFFF : 0;
    return run;
  }

  __device__ __forceinline__ void store(int line, const Run<kType>& run) const {
    if (line >= lines_) return;
    if (vectors_) {
      run.store(address(line));
    } else {
      run.scatter(address(line), step_bytes_, count_);
    }
  }

 private:
  static constexpr int64_t kBytes = size_of(kType);

  [[nodiscard]] __device__ __forceinline__ std::byte* address(int line) const {
    return data_ + line * line_bytes_;
  }

  std::byte* data_;
  int64_t line_bytes_;
  int64_t step_bytes_;
  int count_;
  int lines_;
  bool vectors_;
};

template <DType kType>
using TypeTag = std::integral_constant<DType, kType>;

/// Calls `visit` with the `TypeTag` of `dtype`.
template <typename Visit>
__device__ __forceinline__ auto with_type(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(TypeTag<DType::kBFloat16>{});
  if (dtype == DType::kFloat16) return visit(TypeTag<DType::kFloat16>{});
  if (dtype == DType::kFloat32) return visit(TypeTag<DType::kFloat32>{});
  return visit(TypeTag<DType::kFloat64>{});
}

/// Whether a view is better walked as its transpose.
AEGIS_HD bool column_major(const Matrices& view) {
  return view.row_stride == 1 && view.col_stride != 1;
}

AEGIS_HD int64_t runs_in(const Matrices& view) {
  return view.batch * view.rows * ceil_div(view.cols, kRun);
}

/// Calls `visit(a_strip, b_strip)` for every `step`th run of two views of one shape and type. The
/// strips have one line, and only their bits have a meaning.
template <typename Visit>
__device__ __forceinline__ void for_each_run(Matrices a, Matrices b, int64_t first, int64_t step,
                                             Visit visit) {
  if (column_major(a)) {
    a = a.transposed();
    b = b.transposed();
  }
  const int64_t per_row = ceil_div(a.cols, kRun);
  const auto walk = [&](auto type) {
    using Line = Strip<decltype(type)::value>;
    for (int64_t index = first; index < runs_in(a); index += step) {
      const int64_t row = index / per_row;
      const Position at{row / a.rows, row % a.rows, index % per_row * kRun};
      visit(Line(a, at, 1, 1), Line(b, at, 1, 1));
    }
  };
  if (size_of(a.dtype) == 2) return walk(TypeTag<DType::kFloat16>{});
  if (size_of(a.dtype) == 4) return walk(TypeTag<DType::kFloat32>{});
  walk(TypeTag<DType::kFloat64>{});
}

/// One thread's share of a copy by `threads` threads.
__device__ __forceinline__ void copy_share(const Matrices& to, const Matrices& from, int64_t thread,
                                           int64_t threads) {
  for_each_run(to, from, thread, threads,
               [](const auto& target, const auto& source) { target.store(0, source.load(0)); });
}

}  // namespace aegis::gpu
