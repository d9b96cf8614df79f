// Rows of tensors to and from fp32. No byte outside a row is touched.
#pragma once

#include "core/problem.h"
#include "cpu/simd/vector.h"

namespace fa::cpu {
namespace {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <DType kDType>
struct DTypeTag {
  static constexpr DType kValue = kDType;
};

template <class Body>
FA_INLINE void with_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFp16:
      return body(DTypeTag<DType::kFp16>{});
    case DType::kBf16:
      return body(DTypeTag<DType::kBf16>{});
    case DType::kFp32:
      return body(DTypeTag<DType::kFp32>{});
    case DType::kE4m3:
      return body(DTypeTag<DType::kE4m3>{});
    case DType::kE4m3Fnuz:
      return body(DTypeTag<DType::kE4m3Fnuz>{});
  }
}

FA_INLINE char* row_at(const Strided& tensor, DType dtype, int batch, int row, int head) {
  return static_cast<char*>(tensor.data) + tensor.offset(batch, row, head) * element_bytes(dtype);
}

FA_INLINE Words extend(Halves values) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(values)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(values)));
#else
  return __builtin_convertvector(values, Words);
#endif
}

FA_INLINE Words extend(Bytes values) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(values)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(&values))));
#else
  return __builtin_convertvector(values, Words);
#endif
}

template <DType kDType>
FA_INLINE Floats widen_lanes(const void* from) {
  if constexpr (kDType == DType::kFp32) {
    return load(from);
  } else if constexpr (kDType == DType::kBf16) {
    return Floats(extend(load<Halves>(from)) << 16);
  } else if constexpr (kDType == DType::kFp16) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    const Halves bits = load<Halves>(from);
    return Floats{widen<kDType>(bits[0]), widen<kDType>(bits[1]), widen<kDType>(bits[2]), widen<kDType>(bits[3])};
#endif
  } else {
    constexpr bool kFnuz = kDType == DType::kE4m3Fnuz;
    constexpr int kBias = kFnuz ? 8 : 7;
    const Words bits = extend(load<Bytes>(from));
    const Ints size = Ints(bits & 0x7f);
    const Floats subnormal = to_floats(size) * (1.f / (4 << kBias));
    const Floats value = size < 8 ? subnormal : Floats((size << 20) + ((127 - kBias) << 23));
    const Floats with_sign = Floats(Words(value) | (bits << 24 & 0x80000000u));
    return (kFnuz ? Ints(bits) == 0x80 : size == 0x7f) ? splat(__builtin_nanf("")) : with_sign;
  }
}

// Rounds to nearest, ties to even.
template <DType kDType>
FA_INLINE void narrow_lanes(void* to, Floats values) {
  if constexpr (kDType == DType::kFp32) {
    store(to, values);
  } else if constexpr (kDType == DType::kBf16) {
    const Words bits = Words(values);
    const Words rounded = values == values ? (bits + 0x7fffu + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0u;
    store(to, __builtin_convertvector(rounded, Halves));
  } else {
#if defined(__AVX512F__)
    store(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    Halves bits{};
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = narrow<kDType>(values[lane]);
    store(to, bits);
#endif
  }
}

template <DType kDType>
inline void widen_row(const char* from, int count, float* to) {
  constexpr int kBytes = element_bytes(kDType);
  int done = 0;
  for (; done + kLanes <= count; done += kLanes) store(to + done, widen_lanes<kDType>(from + done * kBytes));
  if (done == count) return;
  char tail[kLanes * kBytes] = {};
  memcpy(tail, from + done * kBytes, (count - done) * kBytes);
  store(to + done, widen_lanes<kDType>(tail));
}

template <DType kDType>
inline void narrow_row(const float* from, int count, float factor, char* to) {
  constexpr int kBytes = element_bytes(kDType);
  int done = 0;
  for (; done + kLanes <= count; done += kLanes) narrow_lanes<kDType>(to + done * kBytes, load(from + done) * factor);
  if (done == count) return;
  char tail[kLanes * kBytes];
  narrow_lanes<kDType>(tail, load(from + done) * factor);
  memcpy(to + done * kBytes, tail, (count - done) * kBytes);
}

// Fills whole vectors.
FA_INLINE void clear(float* to, int count) { memset(to, 0, round_up(count, kLanes) * sizeof(float)); }

// Fills whole vectors, the last one's spare lanes with zeros. A null row reads as zeros.
inline void load_row(const char* from, DType dtype, int count, float* to) {
  if (!from) return clear(to, count);
  with_dtype(dtype, [&](auto tag) FA_INLINE_LAMBDA { widen_row<decltype(tag)::kValue>(from, count, to); });
}

FA_ONE_COPY inline void store_row(const float* from, int count, float factor, DType dtype, char* to) {
  if (dtype == DType::kFp16) return narrow_row<DType::kFp16>(from, count, factor, to);
  if (dtype == DType::kBf16) return narrow_row<DType::kBf16>(from, count, factor, to);
  narrow_row<DType::kFp32>(from, count, factor, to);
}

// to += factor * from, in whole vectors.
inline void add_row(const float* from, int count, float factor, float* to) {
  for (int i = 0; i < count; i += kLanes) store(to + i, multiply_add(load(from + i), splat(factor), load(to + i)));
}

// In whole vectors.
inline float dot(const float* a, const float* b, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += kLanes) sum = multiply_add(load(a + i), load(b + i), sum);
  return across_lanes(sum, [](Floats left, Floats right) { return left + right; })[0];
}

}  // namespace
}  // namespace fa::cpu
