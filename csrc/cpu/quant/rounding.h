// The arithmetic of core/quant/quantize.h on rows of fp32, in whole vectors. A rounded value stays a float.
#pragma once

#include <utility>

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace fa::cpu {
namespace {

constexpr float kLeastNormalFp8 = 1.f / (1 << (fp8_bias(kFp8) - 1));

// To nearest, ties to even, in a format with subnormals and no largest value.
template <int kMantissaBits>
FA_INLINE Floats round_mantissas(Floats values, float least_normal) {
  const Floats powers = greater_of(Floats(Words(values) & 0x7f800000u), splat(least_normal));
  const Floats rounder = powers * (0x1.8p23f / (1 << kMantissaBits));
  return (values + rounder) - rounder;
}

// Their scales keep these values within the range of E4M3 and of INT8.
FA_INLINE Floats round_e4m3(Floats values) { return round_mantissas<3>(values, kLeastNormalFp8); }
FA_INLINE Floats round_int8(Floats values) { return (values + 0x1.8p23f) - 0x1.8p23f; }

FA_INLINE Floats round_e2m1(Floats values) {
  return round_mantissas<1>(lesser_of(splat(6.f), greater_of(splat(-6.f), values)), 1.f);
}

// For P and dS. A GPU keeps each tile of them within E4M3's range by a power of two, so only their mantissas change.
FA_INLINE Floats round_scaled_e4m3(Floats values) {
  const Words bits = Words(values);
  return values == values ? Floats((bits + 0x7ffffu + (bits >> 20 & 1u)) & 0xfff00000u) : values;
}

template <Floats (*kRound)(Floats)>
FA_INLINE void round_row(float* row, int count, float scale) {
  const float inverse = 1.f / scale;
  for (int i = 0; i < count; i += kLanes) store(row + i, kRound(load(row + i) * inverse) * scale);
}

// larger_magnitude() in each lane.
FA_INLINE Floats larger_magnitudes(Floats amax, Floats values) {
  const Ints old_bits = Ints(amax), bits = Ints(magnitudes(values));
  return Floats(old_bits > bits ? old_bits : bits);
}

FA_INLINE float amax_of_lanes(Floats amax) {
  return across_lanes(amax, [](Floats a, Floats b) { return larger_magnitudes(a, b); })[0];
}

inline float amax_of(const float* row, int count) {
  Floats amax{};
  for (int i = 0; i < count; i += kLanes) amax = larger_magnitudes(amax, load(row + i));
  return amax_of_lanes(amax);
}

inline void round_row_to_mxfp4(float* row, int count) {
  for (float* run = row; run < row + count; run += kMxChannels) {
    round_row<round_e2m1>(run, kMxChannels, mxfp4_scale(amax_of(run, kMxChannels)));
  }
}

inline void subtract(const float* row, const float* mean, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(row + i) - load(mean + i));
}

struct RotationSigns {
  uint32_t bits[kMaxQuantizedHeadDim] = {};

  constexpr RotationSigns() {
    int channel = 0;
    for (uint32_t& sign : bits) sign = rotation_negates(channel++) ? 0x80000000u : 0;
  }
};

// The butterflies of one vector, from kDistance up.
template <int kDistance, int... kLane>
FA_INLINE Floats butterflies(Floats values, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance == kLanes) {
    return values;
  } else {
    const Floats partners{values[kLane ^ kDistance]...}, signs{(kLane & kDistance ? -1.f : 1.f)...};
    return butterflies<2 * kDistance>(multiply_add(values, signs, partners), lanes);
  }
}

// Fills `width` floats from a row of `count`, which may lie in the same place.
FA_ONE_COPY inline void rotate(const float* row, int count, int width, float* to) {
  static constexpr RotationSigns kSigns;
  for (int i = 0; i < width; i += kLanes) {
    const Floats values = i < count ? Floats(load<Words>(row + i) ^ load<Words>(kSigns.bits + i)) : Floats{};
    store(to + i, butterflies<1>(values, std::make_integer_sequence<int, kLanes>()));
  }
  for (int distance = kLanes; distance < width; distance *= 2) {
    const float factor = 2 * distance == width ? rotation_norm(width) : 1.f;
    for (int i = 0; i < width / 2; i += kLanes) {
      float* low = to + i + (i & -distance);
      const Floats a = load(low), b = load(low + distance);
      store(low, (a + b) * factor);
      store(low + distance, (a - b) * factor);
    }
  }
}

}  // namespace
}  // namespace fa::cpu
