// The host's side of core/schedule/forward_order.h, which the back ends' launchers call.
#include "core/schedule/forward_order.h"

#include "portable/merge.h"
#include "portable/work_list.h"

#if defined(FA_CUDA) || defined(FA_HIP)

namespace fa {
namespace {

bool lengths_on_device(const Geometry& geometry) {
  return geometry.cu_seqlens_q || geometry.cu_seqlens_k || geometry.seqused_q || geometry.seqused_k ||
         geometry.leftpad_k;
}

void add_list(WorkOrder& order, const Problem& problem, const SplitLimits& limits, const Launch& launch) {
  checked_grid(order.count() + limits.capacity(), 1);
  const size_t bytes = sizeof(WorkList) + order.slots.count() * sizeof(ListedSlot);
  order.list = static_cast<WorkList*>(launch.workspace->allocate(bytes));
  portable::write_work_list(problem, order, limits, launch);
}

// Whether some lengths within the caller's bounds would be worth splitting. A cache may hold one long request among any
// number of short ones. Other batches have about as many keys as they seem to.
bool may_want_split(const Problem& problem, const Workload& load, const SplitLimits& limits) {
  if (limits.insists) return true;
  const Geometry& geometry = problem.geometry;
  const int64_t keys = geometry.cu_seqlens_k && !geometry.block_table ? geometry.rows_k / geometry.batch : 0;
  const bool plenty = keys * load.items > int64_t{4} * limits.workers * load.longest;
  return load.longest > kPartCost + kMergeCost && !plenty;
}

// Under a causal mask, a group's first items are its longest. The last group must have enough short ones to fill the
// card while those run, however few heads the cache or the remainder would give it.
void enlarge_last_group(WorkOrder& order, int granule, int workers) {
  constexpr int kRounds = 3;
  const int64_t wanted = ceil_div(kRounds * workers, max_of(order.slots.per_dense_sequence(), 1));
  const int64_t pairs = max_of<int64_t>(round_up<int64_t>(wanted, granule), order.heads_together);
  order.last_pairs = static_cast<int>(min_of(pairs, int64_t{order.slots.batch} * order.heads));
}

Parts new_parts(int64_t slots, int rows, int channels, Workspace& workspace) {
  const int64_t floats = slots * rows * channels;
  auto* partials =
      static_cast<float*>(workspace.allocate(floats * sizeof(float) + slots * rows * sizeof(PartStatistics)));
  return {reinterpret_cast<PartStatistics*>(partials + floats), partials, rows, channels};
}

}  // namespace

WorkOrder listed(WorkOrder order, const Problem& problem, const Launch& launch) {
  if (lengths_on_device(problem.geometry)) add_list(order, problem, {launch.multiprocessors, 1, 1, false}, launch);
  return order;
}

ForwardOrder forward_order(const Problem& problem, const ForwardTile& tile, int resident_blocks, int64_t cache_bytes,
                           const Launch& launch, int heads_k_together) {
  const HeadPacking packing = choose_packing(problem, tile.block_q, tile.packs);
  Problem packed = problem;
  packed.heads /= packing.heads;
  ForwardOrder order{query_tile_order(packed, packing.queries.value, cache_bytes), packing, tile.block_k};
  const int granule = heads_k_together * packed.group_size();
  const int64_t together = round_up<int64_t>(order.tiles.heads_together, granule);
  order.tiles.heads_together = static_cast<int>(min_of<int64_t>(together, INT32_MAX));

  SplitLimits limits = split_limits(tile, launch.multiprocessors * resident_blocks, launch.num_splits);
  const Workload load = expected_workload(problem, packing, tile.block_k);
  if (!lengths_on_device(problem.geometry)) {
    order.split = choose_split(load, load.items, limits);
    if (problem.window.bounded_right() && order.split.items == 0)
      enlarge_last_group(order.tiles, granule, limits.workers);
  } else {
    const int most_steps = ceil_div(problem.geometry.rows_k, tile.block_k);
    limits.most_parts = may_want_split(problem, load, limits) ? min_of(limits.most_parts, most_steps) : 1;
    if (limits.most_parts > 1) {
      order.split = {static_cast<int>(min_of<int64_t>(order.count() * limits.most_parts, limits.capacity())), 1};
    }
    if (limits.most_parts > 1 || order.count() > limits.workers) add_list(order.tiles, problem, limits, launch);
  }
  if (order.split.items > 0) {
    order.parts = new_parts(order.split.all_parts(), tile.block_q, problem.head_dim_v, *launch.workspace);
  }
  return order;
}

void merge_split_items(const Problem& problem, const ForwardOrder& order, const Launch& launch) {
  if (order.parts.statistics) portable::merge_parts(problem, order, launch);
}

}  // namespace fa

#endif
