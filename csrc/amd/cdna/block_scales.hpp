// The scales of an operand's blocks of kScaleRows rows, for a loop that walks forwards through one sequence.
#pragma once

#include "amd/cdna/arch.hpp"
#include "core/quant/operands.h"

namespace fa::cdna {

// Each lane holds one block's scale, so the loop loads once for 4,096 rows. A scalar load in each step would make every
// wait for LDS a wait for all of it.
class BlockScales {
 public:
  // The sequence begins at the operand's `first_row`. Rows from `count` on, which is positive, repeat the last scale.
  FA_DEVICE BlockScales(const QuantizedOperand& operand, int head, int first_row, int count)
      : scales_(operand.scale_at(head, first_row)), last_((count - 1) / kScaleRows) {}

  // Must come before at().
  FA_DEVICE void seek(int row) {
    first_ = static_cast<uint32_t>(row) / kScaleRows;
    held_ = scales_[min_of(first_ + lane_index(), last_)];
  }

  FA_DEVICE float at(int row) {
    const uint32_t block = static_cast<uint32_t>(row) / kScaleRows;
    if (__builtin_expect(block - first_ >= kWaveSize, false)) {
      seek(row);
      pin_value(held_);  // keeps the wait inside the branch
    }
    return bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int>(held_), block - first_));
  }

 private:
  const float* scales_;
  uint32_t last_, first_;
  float held_;
};

}  // namespace fa::cdna
