// The pass after a decode kernel.
#pragma once

#include "core/schedule/split.h"
#include "host/launch.h"

namespace fa::portable {

// Joins the parts of every row tile that was cut, and writes its output and LSE.
void merge_parts(const Problem& problem, const Split& split, const Launch& launch);

}  // namespace fa::portable
