// Cross-entropy's gradient, a pack at a time.
#pragma once

#include "portable/fused/pack.cuh"

namespace fa::portable {

FA_FUSED Pack gradient_of(const LogitGradient& gradient, const Slot& slot, Pack logits) {
  FA_EACH (j, kPack) logits[j] = gradient.of<ScalarMath>(logits[j]);
  const uint32_t label = gradient.label_column - slot.column;
  if (label < kPack)
    FA_EACH (j, kPack) logits[j] += j == label ? gradient.at_label : 0.f;
  return gradient.ignored ? Pack{} : logits;
}

}  // namespace fa::portable
