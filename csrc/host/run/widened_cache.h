// Prefill over an FP8 cache, on a GPU whose forward kernel reads only 16 bits.
#pragma once

#include "host/launch.h"

namespace fa {

// Starts copying the keys of the requests with many queries, and returns the problem of those requests over the copies.
// `problem` keeps the other requests.
Problem with_widened_cache(Problem& problem, const Launch& launch);

}  // namespace fa
