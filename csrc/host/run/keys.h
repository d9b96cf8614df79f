// Hands k and v to a forward pass's kernels.
//
// GPU kernels read rows that start on 16-byte boundaries, so other tensors go through a padded copy. Most of a cache is
// usually empty, and only its live keys are copied. The copy needs room for the longest lengths that there could be,
// so a large cache is attended to a few KV heads at a time.
#pragma once

#include <functional>

#include "host/args/arguments.h"

namespace fa {

// Gets the problem for a run of heads, and the first query head of that run. Its q is not set.
using HeadsRunner = std::function<void(Problem, int first_head)>;

// `problem` has its padded head sizes, out and LSE. Calls `run` once, or once for each run of heads.
void with_keys(Call& call, const AttentionArguments& arguments, bool widens, Problem problem, const HeadsRunner& run);

// The tensor from this head on.
Strided from_head(Strided tensor, int head, int element_bytes);

}  // namespace fa
