#include <cuda_runtime.h>

#include "portable/sequences.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 256, kMostScanThreads = 1024;
constexpr int kBlocksPerHead = 4;

struct alignas(16) Word {
  uint32_t part[4];
};

// A block for each array. A thread takes a run of values, and starts from the maximum of the runs before its own.
__global__ __launch_bounds__(kMostScanThreads) void running_maxima_kernel(const int32_t* first, const int32_t* second,
                                                                          const int count, int32_t* maxima) {
  __shared__ int32_t scan[2][kMostScanThreads];
  const int32_t* values = blockIdx.x ? second : first;
  const int thread = threadIdx.x, threads = blockDim.x, run = ceil_div(count, threads);
  const int begin = thread * run, end = min_of(begin + run, count);
  int32_t maximum = 0;
  for (int index = begin; index < end; ++index) maximum = max_of(maximum, values[index]);
  scan[0][thread] = maximum;
  __syncthreads();
  int latest = 0;
  for (int distance = 1; distance < min_of(count, threads); distance *= 2, latest ^= 1) {
    scan[latest ^ 1][thread] = maximum = max_of(maximum, scan[latest][max_of(thread - distance, 0)]);
    __syncthreads();
  }
  maximum = thread ? scan[latest][thread - 1] : 0;
  maxima += int64_t{blockIdx.x} * count;
  for (int index = begin; index < end; ++index) maxima[index] = maximum = max_of(maximum, values[index]);
}

__global__ __launch_bounds__(kThreads) void fill_unused_queries_kernel(const UnusedQueries job) {
  const int pair = blockIdx.x / kBlocksPerHead, part = blockIdx.x % kBlocksPerHead;
  job.fill<Word>(pair / job.problem.heads, pair % job.problem.heads, part * kThreads + threadIdx.x,
                 kBlocksPerHead * kThreads);
}

}  // namespace

void running_maxima(const int32_t* first, const int32_t* second, int count, int32_t* maxima, const Launch& launch) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  const int threads = min_of(round_up(count, 64), kMostScanThreads);
  running_maxima_kernel<<<second ? 2 : 1, threads, 0, stream>>>(first, second, count, maxima);
  check_launch("ordering the sequences' boundaries");
}

void fill_unused_queries(const UnusedQueries& job, const Launch& launch) {
  const int64_t blocks = int64_t{job.problem.geometry.batch} * job.problem.heads * kBlocksPerHead;
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  fill_unused_queries_kernel<<<checked_grid(blocks, kThreads), kThreads, 0, stream>>>(job);
  check_launch("filling the unused queries' rows");
}

}  // namespace fa::portable
