// A block for each row of the table.
#include <cuda_runtime.h>

#include "portable/block_table.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 64;

__global__ __launch_bounds__(kThreads) void block_table_kernel(const BlockTableJob job) {
  job.fill(job.row(blockIdx.x), threadIdx.x, kThreads, [] { __syncthreads(); });
}

}  // namespace

void fill_block_table(const BlockTableJob& job, const Launch& launch) {
  const unsigned grid = checked_grid(job.count(), kThreads);
  block_table_kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(job);
  check_launch("reading the block mask");
}

}  // namespace fa::portable
