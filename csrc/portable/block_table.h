// Runs core/mask/block_table.h on a GPU.
#pragma once

#include "core/mask/block_table.h"
#include "host/launch.h"

namespace fa::portable {

void fill_block_table(const BlockTableJob& job, const Launch& launch);

}  // namespace fa::portable
