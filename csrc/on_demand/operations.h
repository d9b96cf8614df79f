// The operations that generated score functions are written in. flash_attn/_flex/source.py names them.
//
// A kernel also evaluates the function at hidden scores and past the ends of the sequences, so none of these may trap
// or reach outside a tensor, whatever it is given.
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#include <type_traits>

#include "core/score_function/inputs.h"
#include "core/util/dtype.h"
#include "core/util/scalar_math.h"
#include "core/variant/bias.h"

namespace fa::score {

struct Fp16 {
  uint16_t bits;
  FA_INLINE explicit operator float() const { return widen<DType::kFp16>(bits); }
};
struct Bf16 {
  uint16_t bits;
  FA_INLINE explicit operator float() const { return widen<DType::kBf16>(bits); }
};

// From memory that the running kernel does not write, so a load may move past any store or barrier.
template <class Word>
FA_INLINE Word read_word(const void* address) {
#if defined(__CUDA_ARCH__)
  return __ldg(static_cast<const Word*>(address));
#elif defined(__HIP_DEVICE_COMPILE__)
  return *(const __attribute__((address_space(4))) Word*)address;
#else
  Word word;
  __builtin_memcpy(&word, address, sizeof word);
  return word;
#endif
}

template <class Stored>
FA_INLINE Stored read_element(const char* address) {
  if constexpr (std::is_class_v<Stored>) {
    return {read_word<uint16_t>(address)};
  } else {
    return read_word<Stored>(address);
  }
}

template <class Record>
FA_INLINE Record read_record(const Record* address) {
  struct Words {
    uint32_t word[sizeof(Record) / 4];
  } words;
  for (size_t index = 0; index < sizeof(Record) / 4; ++index) {
    words.word[index] = read_word<uint32_t>(reinterpret_cast<const uint32_t*>(address) + index);
  }
  Record record;
  __builtin_memcpy(&record, &words, sizeof record);
  return record;
}

// A negative index counts from the end. One that is still outside reads the last element.
template <class Index>
FA_INLINE uint32_t bounded(Index index, uint32_t last) {
  using Unsigned = std::make_unsigned_t<Index>;
  const Unsigned from_start = index;
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof index == 4) {  // The compiler would make a test for overflow of it, in two more instructions.
    uint32_t wrapped;
    asm("min.u32 %0, %1, %2;" : "=r"(wrapped) : "r"(from_start + last + 1), "r"(last));
    return min(wrapped, from_start);
  }
#endif
  return static_cast<uint32_t>(min_of<Unsigned>(min_of<Unsigned>(from_start, from_start + last + 1), last));
}

// These two keep a NaN, as PyTorch's do.
template <class T>
FA_INLINE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}
template <class T>
FA_INLINE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
FA_INLINE T absolute(T x) {
  if constexpr (std::is_same_v<T, float>) return magnitude(x);
  return x < T{} ? -x : x;
}

template <class Integer>
FA_INLINE Integer trunc_divide(Integer a, Integer b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return a / (b == 0 ? 1 : b);
#else
  return b == -1 ? -a : a / (b == 0 ? 1 : b);
#endif
}
template <class Integer>
FA_INLINE Integer floor_divide(Integer a, Integer b) {
  const Integer quotient = trunc_divide(a, b);
  return quotient - (quotient * b != a && (a ^ b) < 0);
}

template <class Integer>
FA_INLINE Integer left_shift(Integer a, Integer count) {
  using Unsigned = std::make_unsigned_t<Integer>;
  return static_cast<Unsigned>(count) < 8 * sizeof a ? static_cast<Unsigned>(a) << count : 0;
}
template <class Integer>
FA_INLINE Integer right_shift(Integer a, Integer count) {
  return a >> min_of<std::make_unsigned_t<Integer>>(count, 8 * sizeof a - 1);
}

template <class Integer>
FA_INLINE Integer power(Integer base, Integer exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  Integer result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
FA_INLINE float power(float base, float exponent) { return powf(base, exponent); }

// The fast forms take a few instructions and may lose the last bits.
FA_INLINE float fast_power(float base, float exponent) {
  const float size = fast_exp2(exponent * fast_log2(magnitude(base))), half = 0.5f * exponent;
  const float negative_factor = floorf(half) == half ? 1.f : floorf(exponent) == exponent ? -1.f : __builtin_nanf("");
  return exponent == 0.f || base == 1.f ? 1.f
         : exponent == 2.f              ? base * base
                                        : size * (base < 0.f ? negative_factor : 1.f);
}

// sin(2 pi turns), by its Taylor series over a quarter of a turn.
FA_INLINE float sine_of_turns(float turns) {
  const float halves = rintf(2.f * turns), x = (turns - 0.5f * halves) * 6.283185307f, xx = x * x;
  const float tail = 1.f - xx * (1.f / 42) * (1.f - xx * (1.f / 72) * (1.f - xx * (1.f / 110)));
  const float sine = x * (1.f - xx * (1.f / 6) * (1.f - xx * (1.f / 20) * tail));
  return floorf(0.5f * halves) == 0.5f * halves ? sine : -sine;
}
FA_INLINE float fast_sin(float x) { return sine_of_turns(x * 0.1591549431f); }
FA_INLINE float fast_cos(float x) { return sine_of_turns(x * 0.1591549431f + 0.25f); }

// A derivative may have no value at a hidden score, where it must still give zero when multiplied by P.
FA_INLINE float finite_or_zero(float x) { return magnitude(x) <= kLargestFloat ? x : 0.f; }

}  // namespace fa::score
