// Runs a plan's kernels, with the workspaces and helper kernels around them.
#pragma once

#include "host/plan/planner.h"
#include "host/run/call.h"

namespace fa {

// A plan's quantized forward kernel, which reads q as it is stored.
void run_quantized(Call& call, const Plan& plan, const Problem& problem, DType q_dtype);
// The rest of a forward plan, or the CPU's whole pass. q has out's dtype.
void run_forward(Call& call, const Plan& plan, const Problem& problem, Scheme scheme, int num_splits);
void run_backward(Call& call, const Plan& plan, const Problem& problem, Scheme scheme, Gradients gradients);

}  // namespace fa
