// Number formats and bit helpers.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace emulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f16 = _Float16;
using f32 = float;
using f64 = double;
using std::bit_cast;

template <class T>
T load_unaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

constexpr u64 low_bits(u32 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

constexpr i64 sign_extend(u64 value, u32 bits) { return bits == 0 ? 0 : i64(value << (64 - bits)) >> (64 - bits); }

constexpr u32 reverse_bits(u32 value) {
  u32 reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (value >> bit & 1) << (31 - bit);
  return reversed;
}

// The bit searches answer -1 when there is no such bit.
template <class T>
i32 first_one_from_top(T value) {
  return value ? std::countl_zero(value) : -1;
}

template <class T>
i32 first_one_from_bottom(T value) {
  return value ? std::countr_zero(value) : -1;
}

inline f32 from_bf16(u32 bits) { return bit_cast<f32>(bits << 16); }

inline u16 to_bf16(f32 value) {
  const u32 bits = bit_cast<u32>(value);
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Branch-free, so that loops over lanes vectorise where conversions of _Float16 do not.
inline f32 from_f16(u32 bits) {
  const u32 magnitude = bits & 0x7fff;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const u32 subnormal = bit_cast<u32>(f32(i32(magnitude)) * 0x1p-24f);
  return bit_cast<f32>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline u16 to_f16(f32 value) { return bit_cast<u16>(f16(value)); }

inline f32 from_e2m1(u32 bits) {
  const u32 magnitude = bits & 7;
  return bit_cast<f32>((magnitude < 2 ? magnitude * (126u << 23) : (magnitude + 252) << 22) | (bits & 8) << 28);
}

// 2^(byte - 127); 255 is NaN.
inline f32 from_e8m0(u32 bits) {
  const u32 byte = bits & 0xff;
  return bit_cast<f32>(byte << 23 | (byte == 0 || byte == 0xff) << 22);
}

// gfx942 has the FNUZ formats (one NaN, at 0x80, and a bias higher by one); gfx950 and gfx12 have the OCP ones.
struct Float8 {
  int mantissa_bits;
  int bias;
  bool fnuz;

  constexpr u32 largest() const { return fnuz ? 0x7f : mantissa_bits == 3 ? 0x7e : 0x7b; }

  f32 decode(u32 byte) const {
    const u32 magnitude = byte & 0x7f;
    const f32 sign = byte & 0x80 ? -1.f : 1.f;
    if (fnuz && (byte & 0xff) == 0x80) return __builtin_nanf("");
    if (magnitude > largest()) return magnitude == 0x7c ? sign * __builtin_inff() : __builtin_nanf("");
    const int exponent = magnitude >> mantissa_bits;
    const u32 significand = (magnitude & low_bits(mantissa_bits)) | (exponent ? 1 << mantissa_bits : 0);
    return sign * significand * bit_cast<f32>((127 + (exponent ? exponent : 1) - bias - mantissa_bits) << 23);
  }

  // Rounds to nearest even and does not saturate.
  [[gnu::always_inline]] u32 encode(f32 value) const {
    const u32 sign = bit_cast<u32>(value) >> 24 & 0x80;
    if (value != value) return fnuz ? 0x80 : sign | 0x7f;
    const f32 magnitude = __builtin_fminf(__builtin_fabsf(value), 0x1p20f);
    int exponent = int(bit_cast<u32>(magnitude) >> 23) - 127;
    if (exponent < 1 - bias) exponent = 1 - bias;
    const i32 steps = __builtin_rintf(magnitude * bit_cast<f32>((127 + mantissa_bits - exponent) << 23));
    const u32 code = ((exponent + bias - 1) << mantissa_bits) + steps;
    if (code > largest()) return fnuz ? 0x80 : sign | (largest() + 1);
    return fnuz && code == 0 ? 0 : sign | code;
  }
};

constexpr Float8 kFp8Fnuz{3, 8, true}, kBf8Fnuz{2, 16, true}, kFp8Ocp{3, 7, false}, kBf8Ocp{2, 15, false};

}  // namespace emulator
