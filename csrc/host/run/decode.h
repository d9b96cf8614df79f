// The launch shape and workspace of a decode kernel.
#pragma once

#include "core/schedule/split.h"
#include "host/run/call.h"

namespace fa {

// The workspace holds two row tiles for each block that fits on the GPU at once, whatever the batch and its lengths.
Split new_split(const KernelInfo& kernel, const Problem& problem, int num_splits, bool alone, const Call& call);

}  // namespace fa
