// The launch shape and workspace of a decode kernel.
#pragma once

#include "core/schedule/split.h"
#include "host/run/call.h"

namespace fa {

// Row tiles of one sequence run one after the other, and each reads all its keys from memory again. The tiles of
// different KV heads run side by side. So MLA's one KV head is shown as several that lie in the same place.
Problem with_repeated_kv_head(const KernelInfo& kernel, Problem problem, const Launch& launch);

// The workspace holds two row tiles for each block that fits on the GPU at once, whatever the batch and its lengths.
Split new_split(const KernelInfo& kernel, const Problem& problem, int num_splits, bool alone, const Call& call);

}  // namespace fa
