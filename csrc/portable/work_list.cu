// One block writes the list. Each thread takes a run of sequences, and the runs are sorted by their longest items. The
// order depends on nothing but the lengths, so a call splits the same items every time.
#include <cuda_runtime.h>

#include "core/schedule/forward_order.h"
#include "portable/work_list.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 256;

struct alignas(16) Run {
  int slots, longest;
  float total;
};

__global__ __launch_bounds__(kThreads) void work_list_kernel(const Problem problem, const WorkOrder order,
                                                             const SplitLimits limits) {
  __shared__ Run runs[kThreads];
  const Geometry& geometry = problem.geometry;
  const int sequences = end_sequence(geometry) - first_sequence(geometry), thread = threadIdx.x;
  const int each = ceil_div(sequences, kThreads), run_count = ceil_div(sequences, each);
  const int begin = first_sequence(geometry) + thread * each, end = min_of(begin + each, end_sequence(geometry));
  const auto tiles_of = [&](int number, const Sequence& sequence) {
    return ceil_div(order.tiled_rows(problem, number, sequence), order.slots.block);
  };

  // Measure this thread's run.
  Run own{};
  Sequence first{};
#pragma unroll 1
  for (int number = end - 1; number >= begin; --number) {
    first = locate_sequence(geometry, number);
    const int tiles = tiles_of(number, first);
    if (tiles == 0) continue;
    const Workload load = order.tiles_keys ? Workload{tiles, first.len_q, 0.f}
                                           : workload_of(problem.window, first, order.slots.block, limits.block_k);
    own = {own.slots + tiles, max_of(own.longest, load.longest), own.total + load.total};
  }
  runs[thread] = own;
  __syncthreads();

  // The last thread, which seldom has a run, decides on the split.
  if (thread == kThreads - 1) {
    Workload load{};
    for (int other = 0; other < run_count; ++other) {
      const Run run = runs[other];
      load = {load.items + run.slots, max_of(load.longest, run.longest), load.total + run.total};
    }
    load.items *= order.heads;
    load.total *= order.heads;
    int long_slots = 0;
    if (limits.most_parts > 1 && !load.even()) {
      const float half_share = 0.5f * load.share(limits.workers);
      for (int other = 0; other < run_count; ++other)
        long_slots += runs[other].longest > half_share ? runs[other].slots : 0;
    }
    *order.list = {static_cast<uint32_t>(load.items), choose_split(load, long_slots * order.heads, limits), 0};
  }
  if (own.slots == 0) return;

  // Write the run's slots, after those of the longer runs.
  int slot = 0;
  for (int other = 0; other < run_count; ++other) {
    const Run run = runs[other];
    slot += run.longest + (other < thread) > own.longest ? run.slots : 0;
  }
#pragma unroll 1
  for (int number = begin; number < end; ++number) {
    const Sequence sequence = number == begin ? first : locate_sequence(geometry, number);
    const ListedSlot listed{sequence, slot, tiles_of(number, sequence)};
#pragma unroll 1
    while (slot < listed.first_slot + listed.tiles) order.list->slots()[slot++] = listed;
  }
}

}  // namespace

void write_work_list(const Problem& problem, const WorkOrder& order, const SplitLimits& limits, const Launch& launch) {
  work_list_kernel<<<1, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(problem, order, limits);
  check_launch("listing the batch's tiles");
}

}  // namespace fa::portable
