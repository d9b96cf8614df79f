// Widens the values of an FP8 cache in registers.
#pragma once

#include "core/quant/fp8.h"
#include "nvidia/common/ptx.cuh"

namespace fa::nvidia {

// Unlike __byte_perm, a selector digit of 8 or more spreads its byte's sign.
FA_DEVICE uint32_t select_bytes(uint32_t word, uint32_t selector) {
  uint32_t selected;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(selected) : "r"(word), "r"(selector));
  return selected;
}

template <DType kStored>
struct Fp8Widening {
#if __CUDA_ARCH__ >= 890
  static constexpr bool kNative = kStored == DType::kE4m3;
#else
  static constexpr bool kNative = false;
#endif
  // Without the instruction the bits are only moved, which leaves each value this many times too small.
  static constexpr float kFactor = kNative ? 1 : 1 << (15 - fp8_bias(kStored));

  // Bytes (0, 1) and (2, 3) of `word` as two words of fp16; or, when kCrossed, bytes (0, 2) and (1, 3).
  template <bool kCrossed>
  FA_DEVICE static uint2 widen(uint32_t word) {
    if constexpr (kNative) {
      uint2 pairs;
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
          : "=r"(pairs.x), "=r"(pairs.y)
          : "r"(kCrossed ? select_bytes(word, 0x3120) : word));
      return pairs;
    } else {
      return {move_bits(select_bytes(word, kCrossed ? 0xa280 : 0x9180)),
              move_bits(select_bytes(word, kCrossed ? 0xb391 : 0xb3a2))};
    }
  }

 private:
  // From two sign-extended bytes.
  FA_DEVICE static uint32_t move_bits(uint32_t extended) {
    const uint32_t pair = extended << 7 & 0xbf80bf80u;
    // Only a NaN carries into the top bit of the exponent.
    if constexpr (kStored == DType::kE4m3) return pair | ((pair + 0x00800080u) & 0x40004000u);
    // Only a NaN has its sign set and no magnitude.
    return pair | select_bytes(pair & ~((pair & 0x3f803f80u) + 0x7fff7fffu), 0xbb99);
  }
};

// Eight values, exactly.
template <DType kStored, DType kDType>
FA_DEVICE uint4 widen_eight(uint32_t first, uint32_t second) {
  using Widening = Fp8Widening<kStored>;
  const auto exact = [](uint32_t pair) {
    if constexpr (Widening::kNative && kDType == DType::kFp16) return pair;
    return pack<kDType>(widen<DType::kFp16>(pair) * Widening::kFactor,
                        widen<DType::kFp16>(pair >> 16) * Widening::kFactor);
  };
  const uint2 low = Widening::template widen<false>(first), high = Widening::template widen<false>(second);
  return {exact(low.x), exact(low.y), exact(high.x), exact(high.y)};
}

FA_DEVICE void store_shared_16(uint32_t address, const uint4& words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

}  // namespace fa::nvidia
