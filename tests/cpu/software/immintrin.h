// The AVX-512 and AMX intrinsics that the kernels use, lane by lane. Misuse of a tile register traps.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>

#include "core/util/dtype.h"

#define SOFTWARE [[maybe_unused]] __attribute__((noinline)) static

using __m128i = uint8_t __attribute__((vector_size(16)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m512i = uint32_t __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));
using __m512bh = __m512i;
using __mmask16 = uint16_t;
using __mmask32 = uint32_t;

enum { _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8 };
enum { _CMP_NLT_UQ = 5 };

namespace software {

using Halves = uint16_t __attribute__((vector_size(64)));

template <class Vector, class Lane>
static Vector lanes(uint32_t mask, Lane lane) {
  Vector result{};
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) result[i] = lane(i);
  }
  return result;
}

[[maybe_unused]] static __m512i unpack(__m512i a, __m512i b, int first) {
  return lanes<__m512i>(~0u, [&](int i) {
    const int from = i / 4 * 8 + first + i % 4;
    return Halves(a)[from] | uint32_t{Halves(b)[from]} << 16;
  });
}

static float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0.f, value) : value; }

// Both instruction sets read and write subnormal numbers as zeros.
static float add_products(uint32_t a, uint32_t b, float sum) {
  for (const int shift : {16, 0}) {
    const auto element = [shift](uint32_t word) {
      return flushed(fa::widen<fa::DType::kBf16>(word >> shift & 0xffff));
    };
    sum = flushed(fmaf(element(a), element(b), flushed(sum)));
  }
  return sum;
}

static thread_local uint8_t configuration[64];
static thread_local uint32_t tiles[8][16][16];

// Only whole registers are modelled.
[[maybe_unused]] static auto& tile(int number) {
  if (configuration[0] != 1 || configuration[16 + 2 * number] != 64 || configuration[48 + number] != 16) abort();
  return tiles[number];
}

}  // namespace software

SOFTWARE __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return software::lanes<__m512>(~0u, [&](int i) { return fmaf(a[i], b[i], c[i]); });
}

SOFTWARE __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  return software::lanes<__m512>(~0u, [&](int i) { return software::add_products(a[i], b[i], sum[i]); });
}

SOFTWARE __m512 _mm512_permutex2var_ps(__m512 a, __m512i order, __m512 b) {
  return software::lanes<__m512>(~0u, [&](int i) { return (order[i] & 16 ? b : a)[order[i] & 15]; });
}

SOFTWARE __m512 _mm512_reduce_ps(__m512 x, int mode) {
  if (mode != (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)) abort();
  return software::lanes<__m512>(~0u, [&](int i) { return isinf(x[i]) ? 0.f : x[i] - floorf(x[i]); });
}

SOFTWARE __m512 _mm512_maskz_scalef_ps(__mmask16 mask, __m512 a, __m512 b) {
  return software::lanes<__m512>(mask, [&](int i) { return a[i] * exp2f(floorf(b[i])); });
}

SOFTWARE __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate) {
  if (predicate != _CMP_NLT_UQ) abort();
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= !(a[i] < b[i]) << i;
  return mask;
}

SOFTWARE __mmask16 _mm512_movepi32_mask(__m512i x) {
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= x[i] >> 31 << i;
  return mask;
}

SOFTWARE __m512i _mm512_maskz_cvtepu8_epi32(__mmask16 mask, __m128i x) {
  return software::lanes<__m512i>(mask, [&](int i) { return x[i]; });
}

SOFTWARE __m512i _mm512_maskz_cvtepu16_epi32(__mmask16 mask, __m256i x) {
  return software::lanes<__m512i>(mask, [&](int i) { return x[i]; });
}

SOFTWARE __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i x) {
  return software::lanes<__m512>(mask, [&](int i) { return fa::widen<fa::DType::kFp16>(x[i]); });
}

SOFTWARE __m256i _mm512_maskz_cvtps_ph(__mmask16 mask, __m512 x, int) {
  return software::lanes<__m256i>(mask, [&](int i) { return fa::narrow<fa::DType::kFp16>(x[i]); });
}

SOFTWARE __m512i _mm512_maskz_loadu_epi16(__mmask32 mask, const void* from) {
  __m512i result{};
  for (int i = 0; i < 32; ++i) {
    if (mask >> i & 1) memcpy(reinterpret_cast<char*>(&result) + 2 * i, static_cast<const char*>(from) + 2 * i, 2);
  }
  return result;
}

SOFTWARE void _mm512_mask_storeu_epi16(void* to, __mmask32 mask, __m512i x) {
  for (int i = 0; i < 32; ++i) {
    if (mask >> i & 1) memcpy(static_cast<char*>(to) + 2 * i, reinterpret_cast<const char*>(&x) + 2 * i, 2);
  }
}

SOFTWARE __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  software::Halves result{};
  for (int i = 0; i < 32; ++i)
    result[i] = fa::narrow<fa::DType::kBf16>(software::flushed((i & 16 ? high : low)[i & 15]));
  return __m512bh(result);
}

SOFTWARE __m512i _mm512_permutexvar_epi16(__m512i order, __m512i x) {
  return __m512i(__builtin_shuffle(software::Halves(x), software::Halves(order)));
}

SOFTWARE __m512i _mm512_unpacklo_epi16(__m512i a, __m512i b) { return software::unpack(a, b, 0); }
SOFTWARE __m512i _mm512_unpackhi_epi16(__m512i a, __m512i b) { return software::unpack(a, b, 4); }

SOFTWARE __m512i _mm512_mask_shuffle_epi8(__m512i kept, uint64_t mask, __m512i a, __m512i b) {
  using Bytes = uint8_t __attribute__((vector_size(64)));
  Bytes result = Bytes(kept);
  const Bytes from = Bytes(a), order = Bytes(b);
  for (int i = 0; i < 64; ++i) {
    if (mask >> i & 1) result[i] = order[i] & 0x80 ? 0 : from[(i & 48) + (order[i] & 15)];
  }
  return __m512i(result);
}

SOFTWARE void _tile_storeconfig(void* to) { memcpy(to, software::configuration, 64); }
SOFTWARE void _tile_loadconfig(const void* from) { memcpy(software::configuration, from, 64); }
SOFTWARE void _tile_zero(int to) { memset(software::tile(to), 0, sizeof software::tiles[0]); }

SOFTWARE void _tile_loadd(int to, const void* from, int64_t pitch) {
  for (int row = 0; row < 16; ++row) memcpy(software::tile(to)[row], static_cast<const char*>(from) + row * pitch, 64);
}

SOFTWARE void _tile_stream_loadd(int to, const void* from, int64_t pitch) { _tile_loadd(to, from, pitch); }

SOFTWARE void _tile_stored(int from, void* to, int64_t pitch) {
  for (int row = 0; row < 16; ++row) memcpy(static_cast<char*>(to) + row * pitch, software::tile(from)[row], 64);
}

SOFTWARE void _tile_dpbf16ps(int to, int left, int right) {
  const auto &a = software::tile(left), &b = software::tile(right);
  for (int row = 0; row < 16; ++row) {
    float sums[16];
    memcpy(sums, software::tile(to)[row], sizeof sums);
    for (int step = 0; step < 16; ++step) {
      for (int i = 0; i < 16; ++i) sums[i] = software::add_products(a[row][step], b[step][i], sums[i]);
    }
    memcpy(software::tile(to)[row], sums, sizeof sums);
  }
}
