// One block writes the list. Each thread takes a run of sequences, and teams of runs are sorted by their longest items.
// The order depends on nothing but the lengths, so a call splits the same items every time.
#include <cuda_runtime.h>

#include "core/schedule/forward_order.h"
#include "portable/work_list.h"

namespace fa::portable {
namespace {

constexpr int kMostThreads = 1024, kMostTeams = 128;

struct alignas(16) Run {
  int slots, longest;
  float total;

  __device__ void add(const Run& other) {
    *this = {slots + other.slots, max_of(longest, other.longest), total + other.total};
  }
};

struct Shares {
  int sequences;  // of each thread
  int threads;    // of each team
  int teams;
};

__device__ WorkList header_of(const Run& all, const Run* teams, int count, int heads, const SplitLimits& limits) {
  const Workload load{all.slots * heads, all.longest, all.total * heads};
  int long_slots = 0;
  if (limits.most_parts > 1 && !load.even()) {
    const float half_share = 0.5f * load.share(limits.workers);
    for (int team = 0; team < count; ++team) long_slots += teams[team].longest > half_share ? teams[team].slots : 0;
  }
  return {static_cast<uint32_t>(load.items), choose_split(load, long_slots * heads, limits), 0};
}

__global__ __launch_bounds__(kMostThreads) void work_list_kernel(const Problem problem, const WorkOrder order,
                                                                 const SplitLimits limits, const Shares shares) {
  __shared__ Run runs[kMostThreads], teams[kMostTeams];
  __shared__ int first_slots[kMostTeams];
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  const Geometry& geometry = problem.geometry;
  const int thread = threadIdx.x, begin = first_sequence(geometry) + thread * shares.sequences;
  const int end = min_of(begin + shares.sequences, end_sequence(geometry));

  // Measure each thread's run, and each team's.
  Run own{};
  Sequence sequence{};
#pragma unroll 1
  for (int number = end - 1; number >= begin; --number) {
    sequence = locate_sequence(geometry, number);
    const int rows = order.tiled_rows(problem, number, sequence);
    if (rows == 0) continue;
    const Workload load = order.tiles_keys ? Workload{ceil_div(rows, order.slots.block), sequence.len_q, 0.f}
                                           : workload_of(problem.window, sequence, order.slots.block, limits.block_k);
    own.add({load.items, load.longest, load.total});
  }
  runs[thread] = own;
  __syncthreads();
  Run team{};
  if (thread < shares.teams) {
#pragma unroll 1
    for (int member = 0; member < shares.threads; ++member) team.add(runs[thread * shares.threads + member]);
    teams[thread] = team;
  }
  __syncthreads();

  // A team's slots follow those of the teams with longer items.
  Run all{};
  if (thread < shares.teams) {
    int first = 0;
#pragma unroll 4
    for (int index = 0; index < shares.teams; ++index) {
      const Run other = teams[index];
      first += other.longest + (index < thread) > team.longest ? other.slots : 0;
      all.add(other);
    }
    first_slots[thread] = first;
  }
  __syncthreads();
  if (thread == 0) *order.list = header_of(all, teams, shares.teams, order.heads, limits);
  if (own.slots == 0) return;

  int slot = first_slots[thread / shares.threads];
#pragma unroll 1
  for (int member = thread - thread % shares.threads; member < thread; ++member) slot += runs[member].slots;
#pragma unroll 1
  for (int number = begin; number < end; ++number) {
    if (number > begin) sequence = locate_sequence(geometry, number);
    const ListedSlot listed{sequence, slot, ceil_div(order.tiled_rows(problem, number, sequence), order.slots.block)};
#pragma unroll 1
    while (slot < listed.first_slot + listed.tiles) order.list->slots()[slot++] = listed;
  }
}

}  // namespace

void write_work_list(const Problem& problem, const WorkOrder& order, const SplitLimits& limits, const Launch& launch) {
  const int sequences = end_sequence(problem.geometry) - first_sequence(problem.geometry);
  const int each = ceil_div(sequences, kMostThreads), runs = ceil_div(sequences, each);
  const int members = ceil_div(runs, kMostTeams), teams = ceil_div(runs, members);
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  work_list_kernel<<<1, round_up(teams * members, 64), 0, stream>>>(problem, order, limits,
                                                                    Shares{each, members, teams});
  check_launch("listing the batch's tiles");
}

}  // namespace fa::portable
