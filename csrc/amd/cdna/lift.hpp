// Keeps small fp16 inputs alive on gfx90a, whose MFMA reads subnormals (anything below 2^-14) as zero.
//
// On its way to the MFMA a tensor is multiplied by a power of two, its lift, and the fp32 result is divided by it. A
// lift of 2^10 makes every subnormal normal, but takes values of 64 or more out of range, so a block first finds the
// largest magnitude among the rows that it will read. Elsewhere every lift is 1, and the compiler removes it.
#pragma once

#include "amd/cdna/mfma.hpp"
#include "core/quant/fp8.h"

namespace fa::cdna {

FA_INLINE constexpr bool needs_lift(DType dtype) { return kMfmaFlushesSubnormals && dtype == DType::kFp16; }

// `words` holds fp16 values, and `factor` is a power of two.
template <class Packed>
FA_DEVICE Packed scaled_halves(Packed words, _Float16 factor) {
  unrolled<sizeof(Packed) / 4>([&](int index) FA_LAMBDA {
    const uint32_t word = words[index];
    words[index] = __builtin_bit_cast(uint32_t, __builtin_bit_cast(Vector<_Float16, 2>, word) * factor);
  });
  return words;
}

template <DType kDType>
struct Lift {
  int exponent = 0;

  FA_DEVICE float inverse() const { return power_of_two(-exponent); }

  template <class Packed>
  FA_DEVICE Packed operator()(Packed words) const {
    if constexpr (!needs_lift(kDType)) return words;
    return scaled_halves(words, __builtin_bit_cast(_Float16, static_cast<uint16_t>((15 + exponent) << 10)));
  }

  // The same for rows that were loaded a step ahead. The widest wait in AGPRs, and the compiler would fetch them for
  // the multiplication while they are still being loaded.
  template <bool kInAgprs, class Packed>
  FA_DEVICE Packed of_prefetched(Packed words) const {
    if constexpr (needs_lift(kDType) && kInAgprs) keep_in_agprs(words);
    return (*this)(words);
  }
};

// The largest magnitude among the fp16 values that a lane has seen. Magnitudes are in the order of their bits.
class Peak {
 public:
  FA_DEVICE void add(Fragment values) {
    unrolled<4>([&](int word) FA_LAMBDA {
      halves_ = __builtin_elementwise_max(halves_, __builtin_bit_cast(Halves, values[word] & 0x7fff7fffu));
    });
  }

  // The first 32 rows of a TileCopy's source.
  template <int kWidth>
  FA_DEVICE void add_rows(const auto& rows) {
    unrolled<kWidth / kMfmaDepth>(
        [&](int index) FA_LAMBDA { add(rows.template load<8>(lane_column(), index * kMfmaDepth + 8 * lane_half())); });
  }

  // Whether most lanes that saw anything but zeros saw 2^-6 or more. Subnormals are then under 0.0005 of such rows.
  FA_DEVICE bool ordinary() const { return 2 * count_lanes(bits() >= (15 - 6) << 10) > count_lanes(bits() != 0); }

  // The exponent of the largest lift that keeps what kWaves waves have seen in range. Several waves agree on it through
  // `scratch`, which is free again afterwards.
  template <int kWaves>
  FA_DEVICE int largest_lift(LdsBytes scratch) const {
    int exponent = 10;
    while (exponent > 0 && any_lane(bits() >= (31 - exponent) << 10)) --exponent;
    if constexpr (kWaves > 1) {
      lds_write(scratch + 4 * wave_index(), exponent);
      lds_barrier();
      unrolled<kWaves>([&](int wave) FA_LAMBDA { exponent = min_of(exponent, lds_read<int>(scratch + 4 * wave)); });
      lds_barrier();
    }
    return uniform(exponent);
  }

 private:
  using Halves = Vector<uint16_t, 2>;

  FA_DEVICE int bits() const { return max_of<int>(halves_.x, halves_.y); }

  Halves halves_{};
};

// Lifts rows that kWaves waves hold in registers.
template <DType kDType, int kWaves = 1, int kCount>
FA_DEVICE Lift<kDType> lift_in_place(Fragment (&fragments)[kCount], LdsBytes scratch = nullptr) {
  Lift<kDType> lift;
  if constexpr (needs_lift(kDType)) {
    Peak peak;
    unrolled<kCount>([&](int index) FA_LAMBDA { peak.add(fragments[index]); });
    lift.exponent = peak.largest_lift<kWaves>(scratch);
    unrolled<kCount>([&](int index) FA_LAMBDA { fragments[index] = lift(fragments[index]); });
  }
  return lift;
}

// The lift for rows that kWaves waves are about to stream together. rows_at(i) is the source of the i-th 32 of them.
//
// This takes a pass over all the rows. A gradient needs that, since its size follows the loss scale and differs by row.
// Activations are seldom small, so with kSample they go unlifted when their first 32 rows are of an ordinary size.
template <DType kDType, int kWidth, int kWaves, bool kSample = true>
FA_DEVICE Lift<kDType> measure_lift(int count, auto&& rows_at, LdsBytes scratch = nullptr) {
  if constexpr (needs_lift(kDType)) {
    Peak peak;
    if constexpr (kSample) {
      peak.add_rows<kWidth>(rows_at(0));
      if (peak.ordinary()) return {};
    }
#pragma nounroll
    for (int index = wave_index() % kWaves; index < count; index += kWaves) peak.add_rows<kWidth>(rows_at(index));
    return {peak.largest_lift<kWaves>(scratch)};
  } else {
    return {};
  }
}

}  // namespace fa::cdna
