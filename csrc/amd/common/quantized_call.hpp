// The one parameter of each kernel below 16 bits.
#pragma once

#include "core/quant/operands.h"

namespace fa::amd {

struct QuantizedForwardCall {
  Problem problem;
  ForwardOperands operands;
  WorkOrder order;
};

struct QuantizedBackwardCall {
  Problem problem;
  Gradients gradients;
  BackwardOperands operands;
  WorkOrder order;
};

}  // namespace fa::amd
