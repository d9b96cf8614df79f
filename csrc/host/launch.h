// What the host hands to a back end, beside the problem. Free of torch and of any GPU runtime's headers.
#pragma once

#include <stddef.h>

#include "core/problem.h"

// The op library exports these functions, for the kernels that are compiled on demand.
#define FA_SHARED __attribute__((visibility("default")))

namespace fa {

// Uninitialised device memory, aligned to at least 64 bytes, that lives until the call's kernels have run.
class Workspace {
 public:
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~Workspace() = default;
};

struct Launch {
  void* stream;  // a cudaStream_t or hipStream_t of the current device
  int device;
  int multiprocessors;
  int64_t l2_bytes;
  Workspace* workspace;
  int sm_margin = 0;   // left free; `multiprocessors` does not count them
  int num_splits = 1;  // the caller's, for a forward kernel
};

struct ForwardOrder;
struct ForwardTile;
struct WorkOrder;

// If only the device knows the lengths, starts the kernel that writes a work list, and returns the order with it.
FA_SHARED WorkOrder listed(WorkOrder order, const Problem& problem, const Launch& launch);

// A forward kernel's work, for a card that runs `resident_blocks` on each multiprocessor, and whose cache has
// `cache_bytes` for K and V. The KV heads that run together are a multiple of `heads_k_together`.
FA_SHARED ForwardOrder forward_order(const Problem& problem, const ForwardTile& tile, int resident_blocks,
                                     int64_t cache_bytes, const Launch& launch, int heads_k_together = 1);

// Follows the forward kernel, and ends the items that were split.
FA_SHARED void merge_split_items(const Problem& problem, const ForwardOrder& order, const Launch& launch);

// Throws std::runtime_error if the latest launch or runtime call on this thread failed.
FA_SHARED void check_launch(const char* what);

// Throws std::runtime_error if a grid needs more blocks than the runtime can launch; returns the count otherwise.
FA_SHARED unsigned checked_grid(int64_t blocks, int threads);

// A kernel's tiles, whose sides are multiples of 16, and how many query heads walk them together.
struct MaskTiling {
  Streams streams;
  int own_rows, streamed_rows;
  int heads_together;

  // A block that owns keys serves all the query heads of its KV head.
  static MaskTiling of(const Problem& problem, Streams streams, int block_q, int block_k) {
    if (streams == Streams::kKeys) return {streams, block_q, block_k, 1};
    return {streams, block_k, block_q, problem.group_size()};
  }
};

// Starts the kernels that plan the problem's boolean mask. Without one, the plan is empty and nothing runs.
FA_SHARED MaskPlan plan_mask(const Problem& problem, const MaskTiling& tiling, const Launch& launch);
// The same tiles listed the other way round, from the same cells: a tile is in both lists or in neither.
FA_SHARED TileLists opposite_lists(const Problem& problem, const MaskTiling& tiling, const MaskCells& cells,
                                   const Launch& launch);

// The problem to launch an instance with.
template <class Config>
Problem with_mask_plan(Problem problem, Streams streams, const Launch& launch) {
  if constexpr (has_any(Config::kFeatures, kTileMask)) {
    problem.mask_plan = plan_mask(problem, MaskTiling::of(problem, streams, Config::kBlockQ, Config::kBlockK), launch);
  }
  return problem;
}

}  // namespace fa
