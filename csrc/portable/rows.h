// Runs the row moves of core/cache/rotary.h and core/cache/append.h on a GPU.
#pragma once

#include "core/cache/append.h"
#include "host/launch.h"

namespace fa::portable {

// `Job` is Rotation or Append, and kWidth is 1 or kWideSpan.
template <class Job, int kWidth>
void move_rows(const Job& job, const Launch& launch);

}  // namespace fa::portable
