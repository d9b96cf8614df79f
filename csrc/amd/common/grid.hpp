// Launches one block for each work item, and deals the items to the chiplets (XCDs), each of which has its own L2.
#pragma once

#include "amd/common/wave.hpp"
#include "core/schedule/work_order.h"
#include "host/launch.h"

namespace fa::amd {

#if defined(__gfx90a__) || defined(__GFX11__) || defined(__GFX12__)
constexpr uint32_t kChiplets = 1;
#else
constexpr uint32_t kChiplets = 8;
#endif

// The hardware hands consecutive blocks to the chiplets in turn. This gives each chiplet whole runs of `run`
// consecutive items instead; the items after the last full round stay as they are. It is a permutation for any run >=
// 1, so a card with another number of chiplets loses only locality.
FA_DEVICE uint32_t item_of_block(uint32_t items, uint32_t run) {
  const uint32_t block = __builtin_amdgcn_workgroup_id_x();
  const uint32_t chiplet = block % kChiplets, turn = block / kChiplets;
  const uint32_t round = turn / run;
  if (round >= items / kChiplets / run) return block;
  return (round * kChiplets + chiplet) * run + turn % run;
}

// The host plans for eight chiplets on every card, and for their L2.
constexpr int kMostChiplets = 8;
constexpr int64_t kCacheBytes = 32 << 20;

// Makes the KV heads that run together a multiple of eight. With runs of one KV head's `group` items, each KV head then
// stays on one chiplet, while long and short tiles still spread evenly over them.
inline WorkOrder whole_rounds(WorkOrder order, int group) {
  order.heads_together = static_cast<int>(
      min_of<int64_t>(round_up<int64_t>(order.heads_together, int64_t{kMostChiplets} * group), INT32_MAX));
  return order;
}

// The work of a kernel that owns `block` queries of one head, and of one that owns keys.
inline WorkOrder query_order(const Problem& problem, int block, const Launch& launch) {
  return listed(whole_rounds(query_tile_order(problem, block, kCacheBytes), problem.group_size()), problem, launch);
}
inline WorkOrder key_order(const Problem& problem, int block, const Launch& launch) {
  return listed(whole_rounds(key_tile_order(problem, block, kCacheBytes), 1), problem, launch);
}

template <class... Parameters, class... Arguments>
void launch_blocks(void (*kernel)(Parameters...), const char* what, int64_t blocks, int threads, const Launch& launch,
                   const Arguments&... arguments) {
  if (blocks == 0) return;
  kernel<<<checked_grid(blocks, threads), threads, 0, static_cast<hipStream_t>(launch.stream)>>>(arguments...);
  check_launch(what);
}

}  // namespace fa::amd
