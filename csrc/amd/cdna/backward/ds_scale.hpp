// Keeps fp16's dS in range on gfx90a, whose MFMA reads subnormals as zero.
//
// dS is a probability times a gradient, so its size falls with the length and follows the loss scale, and no lift can
// be measured beforehand. A wave therefore keeps a running scale, much as the online softmax keeps a running maximum.
// It starts very high, and drops whenever some dS would leave fp16's range. The wave's sums drop with it.
#pragma once

#include "amd/cdna/lift.hpp"

namespace fa::cdna {

struct DsScale {
  int exponent = 40;

  // Makes room for a step's dS, of which `peak` is this lane's largest magnitude. Calls rescale(factor) if the sums of
  // the earlier steps have to follow.
  FA_DEVICE void fit(const float (&ds)[kAccumulatorSize], float peak, auto&& rescale) {
    if (__builtin_expect(!overflows(peak), true)) return;
    // An infinity, or what is nearly one, fits under no scale, and must not take the other rows to zero.
    peak = 0.f;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      peak = __builtin_fmaxf(peak, magnitude(ds[element]) < 0x1p120f ? magnitude(ds[element]) : 0.f);
    });
    const int before = exponent;
    while (overflows(peak)) exponent -= 4;  // Long strides leave headroom, so that this is rare.
    rescale(power_of_two(max_of(exponent - before, -127)));
  }

 private:
  FA_DEVICE bool overflows(float peak) const { return any_lane(peak >= power_of_two(15 - exponent)); }
};

}  // namespace fa::cdna
