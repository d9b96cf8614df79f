// Runs the jobs of core/variant/bias_passes.h on a GPU.
#pragma once

#include "host/launch.h"

namespace fa::portable {

template <class Job>
void run_items(const Job& job, const Launch& launch);

}  // namespace fa::portable
