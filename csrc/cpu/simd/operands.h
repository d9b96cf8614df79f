// The formats of the GEMMs' operands.
//
// An operand is a matrix of 32-bit words, each with kDepth elements along the axis that the GEMM sums over. A matrix
// therefore has two forms: "by column", for a sum over its columns, and "by row". In fp32 they are the same.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/gemm.h"

namespace fa::cpu {
namespace {

// Stands for the steps of cpu/quant/quantizer.h in an exact pass.
struct NoQuantizer {
  static constexpr bool kActive = false;
};

// A format may hold each element as a sum of two, in two planes. The low plane of any operand lies this far after its
// high one, in a second copy of the whole pass's scratch memory. The extra lines put the two in different sets.
constexpr int kPlaneFloats = (1 << 20) + 34 * kLineFloats;

// The format for the GEMMs that sum gradients.
template <class Operands>
struct ForGradients {
  using Type = Operands;
};

// What the formats that are multiplied in vector registers have in common.
struct VectorOperands {
  static constexpr int kTileRows = cpu::kTileRows;
  static constexpr int kPlanes = 1;
  static constexpr bool kOnTiles = false;
  // Lives while a thread multiplies.
  struct Registers {};
};

struct Fp32Operands : VectorOperands {
  static constexpr int kDepth = 1;
  static constexpr int kKeyStep = 1;  // the keys of a GEMM begin and end at multiples of this

  FA_INLINE static Floats dot(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
  FA_INLINE static Floats probabilities(Floats exponents) { return exp2_or_zero(exponents); }
  // Each lane's word, from kDepth vectors.
  FA_INLINE static Floats pack(const Floats (&values)[kDepth]) { return values[0]; }
  FA_INLINE static void store_packed(float* to, const Floats (&values)[kDepth]) { store(to, pack(values)); }

  // One row of a tensor, by column.
  FA_INLINE static void stage(const char* from, DType dtype, int count, float* to) { load_row(from, dtype, count, to); }
  // Staged rows as the left operand of a sum over them. It is built in `spare` if they do not serve as they lie.
  FA_INLINE static LeftOperand transposed(const float* staged, int, int columns, float*) {
    return {staged, 1, row_pitch(columns)};
  }
};

#if defined(__AVX512BF16__)
struct Bf16Operands : VectorOperands {
  static constexpr int kDepth = 2;
  static constexpr int kKeyStep = 2;

  FA_INLINE static Floats dot(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  // exp2_or_zero() within 4e-6, a five-hundredth of the rounding that follows.
  FA_INLINE static Floats probabilities(Floats exponents) {
    const Floats fraction = _mm512_reduce_ps(exponents, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Floats series = multiply_add(splat(0.0134268051f), fraction, splat(0.0522422802f));
    series = multiply_add(series, fraction, splat(0.241280296f));
    series = multiply_add(series, fraction, splat(0.693044833f));
    series = multiply_add(series, fraction, splat(1.f));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponents, splat(kLeastExponent), _CMP_NLT_UQ), series, exponents);
  }

  // Rounds to nearest, ties away from zero, in half the time of a conversion and a permutation. A NaN must have a clear
  // bit 15, as those do that come from bf16 or from arithmetic.
  FA_INLINE static Floats pack(const Floats (&values)[kDepth]) {
    const Ints upper_halves = (lane_numbers() & 3) * 0x404 + 0x302;
    return Floats(_mm512_mask_shuffle_epi8(__m512i(Words(values[1]) + 0x8000), 0x3333333333333333,
                                           __m512i(Words(values[0]) + 0x8000), __m512i(upper_halves)));
  }

  FA_INLINE static void store_packed(float* to, const Floats (&values)[kDepth]) { store(to, pack(values)); }

  // Rounds to nearest, ties to even, and takes any NaN.
  FA_INLINE static Floats pack_results(Floats first, Floats second) {
    const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
    return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(second, first))));
  }

  // The first `count` elements of a vector: at least one.
  FA_INLINE static __mmask32 leading(int count) { return ~0u >> max_of(2 * kLanes - count, 0); }
  FA_INLINE static void store_leading(char* to, int count, Floats words) {
    _mm512_mask_storeu_epi16(to, leading(count), __m512i(words));
  }

  // Fills whole vectors, the last one's spare elements with zeros.
  FA_INLINE static void stage(const char* from, DType, int count, float* to) {
    for (int done = 0; done < count; done += 2 * kLanes) {
      store(to + done / 2, from ? _mm512_maskz_loadu_epi16(leading(count - done), from + 2 * done) : __m512i{});
    }
  }

  // The words of two staged rows, from `column` on.
  FA_INLINE static Floats pair(const float* first, const float* second, int column) {
    return Floats(extend(load<Halves>(first + column / 2)) | extend(load<Halves>(second + column / 2)) << 16);
  }

  // The by-row form of staged rows, with `distance` rows between the two of a word. `rows` is a multiple of twice that.
  static void by_row(const float* staged, int rows, int columns, int distance, float* to) {
    const int pitch = row_pitch(columns);
    for (int step = 0; step < rows / 2; ++step) {
      const float* first = staged + (2 * step - step % distance) * pitch;
      for (int column = 0; column < columns; column += kLanes) {
        store(to + step * pitch + column, pair(first, first + distance * pitch, column));
      }
    }
  }

  static LeftOperand transposed(const float* staged, int rows, int columns, float* spare) {
    by_row(staged, rows, columns, 1, spare);
    return {spare, 1, row_pitch(columns)};
  }
};
#endif

}  // namespace
}  // namespace fa::cpu
