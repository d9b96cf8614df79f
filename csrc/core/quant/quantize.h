// The scalar arithmetic of attention below 16 bits, for every back end.
//
// A row of Q or K is centered, negated where rotation_negates(), put through the butterflies (a, b) -> (a + b, a - b)
// at distances 1, 2, 4 and so on, and multiplied by rotation_norm(). A value is stored as narrow(value * (1 / scale)).
// An `amax` is the largest magnitude of the values that share a scale, found with larger_magnitude().
#pragma once

#include "core/mask/mask.h"
#include "core/quant/fp8.h"
#include "core/quant/operands.h"
#include "core/util/scalar_math.h"
#include "core/variant/variant.h"

namespace fa {

// Only these keys count in a sequence's statistics. The others may lie in freed pages, and are taken as zeros.
FA_INLINE Interval visible_keys(const Window& window, const Sequence& sequence) {
  return Mask(window, sequence).keys_of_any(0, sequence.len_q);
}

// Centering shifts all of a row's scores alike, which the softmax ignores and a soft cap does not.
FA_INLINE bool centers_keys(const Problem& problem) { return keys_may_be_centered(problem.features()); }

// dS K ignores the mean of K only where the rows of dS sum to zero.
FA_INLINE bool centers_keys_for_dq(const Problem& problem, const Gradients& gradients) {
  return centers_keys(problem) && !problem.sink.data && !gradients.dlse.data;
}

// One bit for each of the 32 channels from 32 * word on: a fixed hash.
FA_INLINE constexpr uint32_t rotation_signs(int word) {
  const uint32_t seed = (word + 1u) * 0x9e3779b9u;
  const uint32_t mixed = (seed ^ seed >> 15) * 0x2c1b3c6du;
  return mixed ^ mixed >> 13;
}

FA_INLINE constexpr bool rotation_negates(int channel) { return rotation_signs(channel / 32) >> channel % 32 & 1; }

// 1 / sqrt(width)
FA_INLINE constexpr float rotation_norm(int width) {
  return width == 64 ? 0.125f : width == 128 ? 0.08838834764831845f : 0.0625f;
}

// P, which lies in [0, 1], is multiplied by 2 to this power before it is rounded to E4M3.
FA_INLINE constexpr int p_exponent(DType fp8) { return fp8 == DType::kE4m3 ? 8 : 7; }

// The scale of P or dS follows a row's tiles down as well as up, but not to those with less than this share of its sum
// or of its largest entry. They cannot change the result, and following them could overflow the fp32 accumulators.
constexpr int kNegligibleBinades = 36;
constexpr float kNegligibleShare = 1.f / (int64_t{1} << kNegligibleBinades);

// Keeps a NaN. `amax` starts at 0.
FA_INLINE float larger_magnitude(float amax, float value) {
#if defined(__CUDA_ARCH__)
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
  return amax;
#else
  return bit_cast<float>(max_of(bit_cast<uint32_t>(amax), bit_cast<uint32_t>(value) & 0x7fffffffu));
#endif
}

// A block of zeros gets the least scale, so that it never outweighs its neighbours. For rotated Q and K the product of
// two such scales and the softmax scale is still a normal number.
constexpr float kLeastRotatedScale = 0x1p-50f;
constexpr float kLeastScale = 0x1p-100f;

// The scale of a block that holds a NaN or an infinity. It reaches the results even where the codes have no NaN.
constexpr float kNanScale = __builtin_nanf("");

// The least power of two, from `least` up, with amax / scale <= top.
FA_INLINE float power_of_two_scale(float amax, float top, float least) {
  if (!(amax < kInfinity)) return kNanScale;
  const int32_t ratio = bit_cast<int32_t>(amax) - bit_cast<int32_t>(top) + bit_cast<int32_t>(1.f);
  return bit_cast<float>((max_of(ratio, bit_cast<int32_t>(least)) + 0x7fffff) & 0x7f800000);
}

FA_INLINE float fp8_scale(DType fp8, float amax) { return power_of_two_scale(amax, fp8_largest(fp8), kLeastScale); }

// For rotated Q and K, whose amax becomes the format's largest value. The rotation gives all channels of a row with
// one large entry the same magnitude. Under a power of two they would all round the same way, and the score with them.
FA_INLINE float rotated_scale(Scheme scheme, DType fp8, float amax) {
  const float largest = scheme == Scheme::kSage ? 127.f : fp8_largest(fp8);
  return amax < kInfinity ? max_of(amax * (1.f / largest), kLeastRotatedScale) : kNanScale;
}

// Saturating values between 6 and 7 costs less than halving the precision of the others.
FA_INLINE float mxfp4_scale(float amax) { return power_of_two_scale(amax, 7.f, kLeastRotatedScale); }

// A power of two or kNanScale, in E8M0.
FA_INLINE uint8_t scale_exponent(float scale) { return bit_cast<uint32_t>(scale) >> 23; }

// Rounds a value within [-127.5, 127.5) to nearest, ties to even. A NaN gives some finite code.
FA_INLINE uint32_t int8_in_low_byte(float value) { return bit_cast<uint32_t>(value + 0x1.8p23f); }

// E2M1 has the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and its sign in bit 3.
// Rounds to nearest, ties to even. Whatever lies past 6, NaN included, becomes 6.
FA_INLINE uint8_t narrow_e2m1(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t size = min_of(bits & 0x7fffffffu, bit_cast<uint32_t>(6.f));
  const uint32_t code = bit_cast<float>(size) < 1.f ? bit_cast<uint32_t>(bit_cast<float>(size) + 0x1p22f) & 3u
                                                    : ((size + 0x1fffffu + (size >> 22 & 1)) >> 22) - 252;
  return (bits >> 28 & 8u) | code;
}

}  // namespace fa
