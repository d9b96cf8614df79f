// The pass after a kernel that has split its keys.
#pragma once

#include "core/schedule/forward_order.h"
#include "host/launch.h"

namespace fa::portable {

// Joins the parts of every row tile that was cut, and writes its output and LSE.
void merge_parts(const Problem& problem, const Split& split, const Launch& launch);
void merge_parts(const Problem& problem, const ForwardOrder& order, const Launch& launch);

}  // namespace fa::portable
