// Shares a forward call between the decode kernel and the kernel for prefill, by their estimated times.
#pragma once

#include "host/plan/planner.h"

namespace fa {

inline bool reads_a_cache(const Geometry& geometry) { return geometry.seqused_k || geometry.block_table; }

// Gives the decode kernel none, some or all of the requests. `plan` comes with the kernel for prefill, if there is one.
void consider_decode(Arch arch, const Problem& problem, int num_splits, Plan& plan);

// For a plan that leaves a whole FP8 cache to the decode kernel: gives the long requests to a 16-bit forward kernel.
void consider_widened_cache(Arch arch, const Problem& problem, int num_splits, Plan& plan);

}  // namespace fa
