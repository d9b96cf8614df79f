// A decode kernel's masks: a float or boolean attn_mask, or a tree, read where it lies.
#pragma once

#include "amd/cdna/softmax.hpp"

namespace fa::cdna {

// One step's values, in log2 units. The wave waits for them, and so for every earlier load. It therefore asks before it
// requests the next step's keys, when it has to wait for this step's anyway.
struct StepBias : NoMasks {
  bool present = false;
  Accumulator values;

  template <Features kFeatures>
  FA_DEVICE StepBias(const ScoreModifier<kFeatures>& modifier, int first_key) {
    if constexpr (has_any(kFeatures, kBias)) {
      present = modifier.variant.uses(kBias) && modifier.variant.bias.reaches(first_key, kStepKeys);
      if (__builtin_expect(!present, true)) return;
      values = {};
      modifier.layout.add_bias(modifier.variant, NoMasks(), values, first_key);
      pin_value(values);
    }
  }

  // Whether the wave may leave the step out, so that whatever its keys and values hold reaches no result.
  FA_DEVICE bool hides_all() const {
    if (!present) return false;
    bool shows = false;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA { shows |= values[element] != -kInfinity; });
    return !any_lane(shows);
  }

  FA_DEVICE bool has_bias() const { return true; }
  FA_DEVICE void add_to(Accumulator& scores) const {
    if (present) scores += values;
  }
};

}  // namespace fa::cdna
