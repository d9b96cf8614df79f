// The backward pass, for the ops that run it.
#pragma once

#include "host/args/arguments.h"

namespace fa {

struct BackwardTensors {
  Tensor dout;
  OptionalTensor dlse;
  Tensor out, lse, dq, dk, dv;
};

// Validates the call, overwrites dq, dk and dv, and returns delta.
Tensor differentiate(const AttentionArguments& arguments, const BackwardTensors& tensors);

}  // namespace fa
