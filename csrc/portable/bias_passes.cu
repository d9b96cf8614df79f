// A thread for each item.
#include <cuda_runtime.h>

#include "core/variant/bias_passes.h"
#include "portable/bias_passes.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 1 << 20;

template <class Job>
__global__ __launch_bounds__(kThreads) void items_kernel(const Job job, const int64_t first) {
  const int64_t item = first + int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < job.count()) job.run(item);
}

}  // namespace

template <class Job>
void run_items(const Job& job, const Launch& launch) {
  for (int64_t first = 0; first < job.count(); first += kMostBlocks * kThreads) {
    const unsigned blocks = min_of(ceil_div<int64_t>(job.count() - first, kThreads), kMostBlocks);
    items_kernel<Job><<<blocks, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(job, first);
    check_launch("a pass for the bias's gradient");
  }
}

template void run_items(const MeasureInputs&, const Launch&);
template void run_items(const ChooseUnits&, const Launch&);
template void run_items(const RoundSums&, const Launch&);
template void run_items(const RepairSwampedRows&, const Launch&);

}  // namespace fa::portable
