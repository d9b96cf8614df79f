// A decode kernel's masks: a float or boolean attn_mask, or a tree, read where it lies.
#pragma once

#include "amd/cdna/softmax.hpp"

namespace fa::cdna {

// One step's values, in log2 units. The wave waits for them, and so for every earlier load. It therefore asks before it
// requests the next step's keys, when it has to wait for this step's anyway.
struct StepBias : NoMasks {
  int key, first_biased;
  Accumulator values;

  // The first key of the first step that has a value. Of a tree, only a sequence's last steps do.
  template <Features kFeatures>
  FA_DEVICE static int first_step(const Variant<kFeatures>& variant) {
    if constexpr (has_any(kFeatures, kBias)) {
      return uniform(variant.uses(kBias) ? 1 - kStepKeys - variant.bias.first_column : INT32_MAX);
    } else {
      return INT32_MAX;
    }
  }

  FA_DEVICE StepBias(int first_key, int first_step) : key(first_key), first_biased(first_step) {}

  FA_DEVICE void load(const auto& modifier) {
    if (__builtin_expect(key < first_biased, true)) return;
    modifier.layout.for_each_bias(modifier.variant, key,
                                  [&](int element, float value) FA_LAMBDA { values[element] = value; });
    pin_value(values);
  }

  // Compared anew, or every step would keep load()'s answer.
  FA_DEVICE bool present() const { return scalar(key) >= first_biased; }

  // If so, whatever the step's keys and values hold must reach no result.
  FA_DEVICE bool hides_all() const {
    if (!present()) return false;
    bool shows = false;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA { shows |= values[element] != -kInfinity; });
    return !any_lane(shows);
  }

  FA_DEVICE bool has_bias() const { return true; }
  FA_DEVICE void add_to(Accumulator& scores, float factor) const {
    const bool biased = present();
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      scores[element] = __builtin_fmaf(scores[element], factor, biased ? values[element] : 0.f);
    });
  }
};

}  // namespace fa::cdna
