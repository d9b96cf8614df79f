// The forward pass with gather_kv_indices, as core/cache/key_lists.h describes it.
#pragma once

#include "host/args/arguments.h"

namespace fa {

// For a problem whose options are bound. Fills `out` and returns the LSE, which may be `lse`.
Tensor attend_to_lists(Call& call, const AttentionArguments& arguments, const Problem& problem, const Tensor& out,
                       const Tensor& lse);

}  // namespace fa
