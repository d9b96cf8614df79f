// Widens E4M3 values to 16 bits, exactly. The encoding is a run-time value, so that one kernel serves both.
#pragma once

#include "amd/common/pack.hpp"

namespace fa::amd {

#if defined(__gfx950__) || defined(__GFX12__)
constexpr DType kNativeFp8 = DType::kE4m3;
#elif defined(__gfx942__)
constexpr DType kNativeFp8 = DType::kE4m3Fnuz;
#else
constexpr DType kNativeFp8 = DType::kFp32;  // neither
#endif

// Four results in a word, rounded to nearest with ties to even, subnormals included. It does not saturate:
// NaN, infinity and whatever rounds past the largest E4M3 become NaN.
FA_DEVICE uint32_t pack_e4m3(float first, float second, float third, float fourth) {
#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
  // Each conversion keeps the other half of its register. Starting from an undefined one saves a move.
  const int unset = __builtin_shufflevector(Words<2>{}, Words<2>{}, -1)[0];
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(first, second, unset, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(third, fourth, low, true);
#else
  return 0;
#endif
}

template <int kChannels>
using Fp8Packet = std::conditional_t<kChannels == 2, uint16_t, Words<max_of(kChannels / 4, 1)>>;

template <DType kDType, DType kEncoding>
struct Fp8Widener {
  template <int kChannels>
  FA_DEVICE Words<kChannels / 2> widen(Fp8Packet<kChannels> packet) const {
    Words<kChannels / 2> wide;
    if constexpr (kChannels == 2) {
      wide[0] = pair<false>(packet);
    } else {
      unrolled<kChannels / 2>([&](auto word) FA_LAMBDA { wide[word()] = pair<word() % 2>(packet[word() / 2]); });
    }
    return wide;
  }

 private:
  using Halves = Vector<_Float16, 2>;

  template <bool kUpper>
  FA_DEVICE static uint32_t pair(uint32_t bytes) {
    if constexpr (kEncoding == kNativeFp8) {
#if defined(__gfx950__)
      if constexpr (kDType == DType::kFp16) {
        return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(bytes, 1.f, kUpper));
      }
      return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(bytes, 1.f, kUpper));
#elif defined(__gfx942__) || defined(__GFX12__)
      const auto values = __builtin_amdgcn_cvt_pk_f32_fp8(bytes, kUpper);
      if constexpr (kDType == DType::kFp16) {
        return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_pkrtz(values[0], values[1]));
      }
      return high_halves(bit_cast<uint32_t>(values[0]), bit_cast<uint32_t>(values[1]));
#endif
    }
    const Halves values = through_fp16<kUpper>(bytes);
    if constexpr (kDType == DType::kFp16) return __builtin_bit_cast(uint32_t, values);
    return high_halves(bit_cast<uint32_t>(float{values[0]}), bit_cast<uint32_t>(float{values[1]}));
  }

  // A byte's exponent and mantissa, moved into an fp16's, give its value times a power of two, subnormals included.
  template <bool kUpper>
  FA_DEVICE static Halves through_fp16(uint32_t bytes) {
    constexpr bool kFnuz = kEncoding == DType::kE4m3Fnuz;
    const uint32_t sizes = bytes & 0x7f7f7f7fu;
    const uint32_t nan_in_top_bit = kFnuz ? bytes & ~(sizes + 0x7f7f7f7fu) : sizes + 0x01010101u;
    // Selectors 8 to 11 fill a byte with the top bit of byte 1, 3, 5 or 7; selector 12 gives zero.
    const uint32_t nans =
        __builtin_amdgcn_perm(nan_in_top_bit << 8, nan_in_top_bit, kUpper ? 0x09090b0bu : 0x08080a0au);
    const uint32_t spread = __builtin_amdgcn_perm(0, bytes, kUpper ? 0x030c020cu : 0x010c000cu);
    const uint32_t shifted = __builtin_bit_cast(uint32_t, __builtin_bit_cast(Vector<int16_t, 2>, spread) >> 1);
    return __builtin_bit_cast(Halves, (shifted & 0xbfffbfffu) | nans) * _Float16{kFnuz ? 128 : 256};
  }
};

struct VerbatimWidener {
  template <int kChannels>
  FA_DEVICE Words<kChannels / 2> widen(Words<kChannels / 2> packet) const {
    return packet;
  }
};

// Calls body(widener) with what turns this problem's stored keys and values into Config's dtype.
template <class Config, class Body>
FA_DEVICE void with_widener(DType stored, Body&& body) {
  if constexpr (!is_fp8(Config::kKvDType)) {
    body(VerbatimWidener{});
  } else if (stored == DType::kE4m3) {
    body(Fp8Widener<Config::kDType, DType::kE4m3>{});
  } else {
    body(Fp8Widener<Config::kDType, DType::kE4m3Fnuz>{});
  }
}

}  // namespace fa::amd
