// The small kernels that run around attention on ragged or partly used batches.
#pragma once

#include "core/unused_queries.h"
#include "host/launch.h"

namespace fa::portable {

// Writes the running maximum of `count` values of `first`, and after it that of `second`, if that is not null.
void running_maxima(const int32_t* first, const int32_t* second, int count, int32_t* maxima, const Launch& launch);

void fill_unused_queries(const UnusedQueries& job, const Launch& launch);

}  // namespace fa::portable
