// Copies the live keys and values of an FP8 cache into 16 bits, for the requests that a forward kernel will serve.
#pragma once

#include "host/launch.h"

namespace fa::portable {

// The copies lie end to end. A request that has too few queries to repay one, or finds no room, gets none.
struct WidenedCache {
  Strided k, v;  // (rows, heads_k, head size)
  int rows;
  int32_t* boundaries;    // (batch + 1): the cu_seqlens_k of the copies
  int32_t* copied_q;      // (batch): the seqused_q of the kernel that reads the copies
  int32_t* not_copied_q;  // and of the one that reads the cache
};

// Fills the arrays. `problem` describes the cache, and those of its requests that are left_to_decode() get no copy.
void widen_cache(const Problem& problem, const WidenedCache& wide, const Launch& launch);

}  // namespace fa::portable
