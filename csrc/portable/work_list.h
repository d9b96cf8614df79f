// The kernel that writes core/schedule/work_list.h.
#pragma once

#include "core/schedule/key_split.h"
#include "core/schedule/work_order.h"
#include "host/launch.h"

namespace fa::portable {

// Fills order.list, which has room for order.slots.count() slots.
void write_work_list(const Problem& problem, const WorkOrder& order, const SplitLimits& limits, const Launch& launch);

}  // namespace fa::portable
