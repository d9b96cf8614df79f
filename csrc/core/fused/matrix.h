// What the fused ops share: rows whose dtype is known only at run time, and mathematics on floats or CPU vectors.
#pragma once

#include "core/util/dtype.h"
#include "core/util/scalar_math.h"

namespace fa::fused {

// Rows and columns are counted in 32 bits, with room to run past the last. Offsets have 64.
constexpr int kMaxExtent = 1 << 30;
// A GPU thread moves this many neighbouring elements at a time.
constexpr int kPack = 8;

// Adjacent fp16, bf16 or fp32 elements.
struct Row {
  char* data;
  DType dtype;

  FA_INLINE char* address(int column) const { return data + int64_t{column} * (dtype == DType::kFp32 ? 4 : 2); }

  // How far the row starts into an aligned pack, in elements.
  FA_INLINE int phase() const {
    return reinterpret_cast<uintptr_t>(data) >> (dtype == DType::kFp32 ? 2 : 1) & (kPack - 1);
  }

  FA_INLINE float get(int column) const {
    if (dtype == DType::kFp32) return reinterpret_cast<const float*>(data)[column];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[column];
    return dtype == DType::kBf16 ? widen<DType::kBf16>(bits) : widen<DType::kFp16>(bits);
  }
  FA_INLINE void set(int column, float value) const {
    if (dtype == DType::kFp32) {
      reinterpret_cast<float*>(data)[column] = value;
    } else {
      reinterpret_cast<uint16_t*>(data)[column] =
          dtype == DType::kBf16 ? narrow<DType::kBf16>(value) : narrow<DType::kFp16>(value);
    }
  }
};

// Evenly spaced rows. An absent argument has no data.
struct Matrix {
  char* data;
  int64_t row_bytes;  // from one row to the next
  DType dtype;

  FA_INLINE explicit operator bool() const { return data != nullptr; }
  FA_INLINE Row operator[](uint32_t row) const { return {data + row * row_bytes, dtype}; }

  // Whether each row has the same phase as that row of a contiguous, freshly allocated tensor.
  bool in_phase(int rows, int width) const {
    return !data || ((*this)[0].phase() == 0 && (rows == 1 || (*this)[1].phase() == width % kPack));
  }
};

// The formulas take this as a template argument, so that the CPU can put its vector functions in its place.
struct ScalarMath {
  using Value = float;
  static FA_INLINE float exp(float x) { return fast_exp2(x * kLog2e); }
  static FA_INLINE float reciprocal(float x) { return fast_reciprocal(x); }
};

// The sum of exponentials of some scores, as exp(maximum) * sum.
struct LogSum {
  float maximum = -kInfinity, sum = 0.f;

  // What is subtracted from a score. While all scores are -inf, that must not be -inf too.
  FA_INLINE float offset() const { return maximum == -kInfinity ? 0.f : maximum; }

  // Makes room for scores up to `score`, and returns the rescale factor for whatever has been summed so far.
  FA_INLINE float raise_to(float score) {
    const float previous = maximum;
    maximum = fmaxf(maximum, score);
    const float rescale = ScalarMath::exp(previous - offset());
    sum *= rescale;
    return rescale;
  }

  FA_INLINE float lse() const { return offset() + fast_log2(sum) * kLn2; }
};

}  // namespace fa::fused
