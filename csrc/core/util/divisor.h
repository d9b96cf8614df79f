// Division by a number that the host knows, in three instructions where a GPU would otherwise take twenty.
#pragma once

#include "core/util/portability.h"

namespace fa {

struct Divisor {
  int value;
  uint32_t multiplier, shift;

  // For a positive value.
  static Divisor of(int value) {
    uint32_t shift = 0;
    while (int64_t{1} << shift < value) ++shift;
    return {value, static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }

  // For a number that is not negative.
  FA_INLINE int quotient(int number) const {
    const uint32_t bits = number;
    return (static_cast<uint32_t>(uint64_t{bits} * multiplier >> 32) + bits) >> shift;
  }
  FA_INLINE int remainder(int number) const { return number - quotient(number) * value; }
};

}  // namespace fa
