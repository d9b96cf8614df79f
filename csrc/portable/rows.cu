// A thread for each span, and a row of the grid for each of a job's moves.
#include <cuda_runtime.h>

#include "portable/rows.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 256;

template <class Job, int kWidth>
__global__ __launch_bounds__(kThreads) void move_rows_kernel(const Job job) {
  const int64_t number = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (number < job.template spans<kWidth>(blockIdx.y)) job.template run<kWidth>(blockIdx.y, number);
}

}  // namespace

template <class Job, int kWidth>
void move_rows(const Job& job, const Launch& launch) {
  int64_t most = 0;
  for (int which = 0; which < Job::kMoves; ++which) most = max_of(most, job.template spans<kWidth>(which));
  if (most == 0) return;
  const dim3 grid(checked_grid(ceil_div<int64_t>(most, kThreads), kThreads), Job::kMoves);
  move_rows_kernel<Job, kWidth><<<grid, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(job);
  check_launch("rotating or appending rows");
}

template void move_rows<Rotation, 1>(const Rotation&, const Launch&);
template void move_rows<Rotation, kWideSpan>(const Rotation&, const Launch&);
template void move_rows<Append, 1>(const Append&, const Launch&);
template void move_rows<Append, kWideSpan>(const Append&, const Launch&);

}  // namespace fa::portable
