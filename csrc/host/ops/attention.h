// The backward pass, for the ops that run it.
#pragma once

#include "host/args/arguments.h"

namespace fa {

struct BackwardTensors {
  Tensor dout;
  OptionalTensor dlse;
  Tensor out, lse, dq, dk, dv;
  OptionalTensor dmask = {}, dslopes = {};
};

// Validates the call, overwrites the gradients, and returns delta.
Tensor differentiate(const AttentionArguments& arguments, const BackwardTensors& tensors);

}  // namespace fa
