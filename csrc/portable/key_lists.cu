// A block for each query, and a run of its list for each thread. The keys keep their order, so results repeat.
#include <cuda_runtime.h>

#include "portable/key_lists.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 512;

__global__ __launch_bounds__(kThreads) void list_keys_kernel(const KeyLists job) {
  __shared__ int ends[kThreads];
  const int thread = threadIdx.x, run = ceil_div(job.top, kThreads);
  const KeyLists::Query query = job.locate(blockIdx.x);
  const Interval entries = Interval{thread * run, (thread + 1) * run}.overlap({0, job.top});
  const int own = job.count(query, entries);
  int end = ends[thread] = own;
  // A running sum: the upper half of each aligned group adds the lower half's total.
  for (int half = 1; half < kThreads; half *= 2) {
    __syncthreads();
    if (thread & half) ends[thread] = end += ends[(thread & -half) - 1];
  }
  job.write(query, entries, end - own);
  if (thread == kThreads - 1) job.finish(query, end);
}

}  // namespace

void list_keys(const KeyLists& job, int64_t queries, const Launch& launch) {
  list_keys_kernel<<<checked_grid(queries, kThreads), kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(job);
  check_launch("listing each query's keys");
}

}  // namespace fa::portable
