// Runs core/cache/key_lists.h on a GPU.
#pragma once

#include "core/cache/key_lists.h"
#include "host/launch.h"

namespace fa::portable {

void list_keys(const KeyLists& job, int64_t queries, const Launch& launch);

}  // namespace fa::portable
