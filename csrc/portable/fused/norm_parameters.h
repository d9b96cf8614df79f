// The gradients of a norm's weights and biases are sums over all the rows. Each block of the backward kernel leaves its
// own sums, and a second kernel adds those up, always in the same order.
#pragma once

#include "portable/fused/fused.h"

namespace fa::portable {

struct BlockSums {
  int count;
  float* of[fused::NormBackward::kParameters] = {};  // (count, width), or null if that gradient is not wanted

  BlockSums(const fused::NormBackward& call, int count, const Launch& launch);
  void add_up(const fused::NormBackward& call, const Launch& launch) const;
};

// Up to the last one whose gradient is wanted.
int wanted_parameters(const fused::NormBackward& call);

}  // namespace fa::portable
