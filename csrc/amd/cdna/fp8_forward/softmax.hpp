// The softmax of amd/common/quantized_softmax.hpp, in fillers. A lane holds 16 of each group's 32 keys.
#pragma once

#include "amd/cdna/fp8_forward/gemm.hpp"
#include "amd/cdna/softmax.hpp"

namespace fa::cdna {

// Turns a step's scores into the operand of P V, in fillers like those of Probabilities.
template <int kGroups, int kLateSums>
struct QuantizedProbabilities {
  static constexpr int kCount = kGroups * kAccumulatorSize, kFillers = kCount + 2;

  float values[kCount];
  Fragment operands[kGroups];

  template <int kFiller>
  FA_DEVICE void exponentiate(Constant<kFiller>, auto& softmax) {
    if constexpr (kFiller < kCount) values[kFiller] = softmax.exponent(kFiller);
    if constexpr (kFiller >= 1 && kFiller <= kCount) values[kFiller - 1] = fast_exp2(values[kFiller - 1]);
    if constexpr (constexpr int kIndex = kFiller - 2; kIndex >= 0) {
      if constexpr (kIndex < kCount - kLateSums) softmax.sum += values[kIndex];
      if constexpr (kIndex % 4 == 3) {
        const uint32_t packed = pack_e4m3(values[kIndex - 3], values[kIndex - 2], values[kIndex - 1], values[kIndex]);
        operands[kIndex / kAccumulatorSize][kIndex % kAccumulatorSize / 4] = packed;
        pin_value(packed);
        pin_value(softmax.sum);
      }
    }
  }

  FA_DEVICE void add_to_sum(int index, auto& softmax) const {
    softmax.sum += values[kCount - kLateSums + index];
    pin_value(softmax.sum);
  }

  // `first_key` is the step's.
  FA_DEVICE void drop(int group, const DropoutStream& stream, int query, int first_key) {
    DropoutDraws draws;
    draws.draw(stream, query, first_key + group * kMfmaRows);
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      operands[group][element / 4] &= draws.keeps(stream, element) ? ~0u : ~(0xffu << element % 4 * 8);
    });
    pin_value(operands[group]);
    pin_order();
  }
};

}  // namespace fa::cdna
