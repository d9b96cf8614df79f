// Launches a kernel that takes more shared memory than a block gets by default.
#pragma once

#include <atomic>

#include "host/launch.h"

namespace fa::nvidia {

struct Grid {
  int64_t blocks;
  bool starts_early;  // The kernel may overlap the one before it in the stream.

  Grid(int64_t blocks, bool starts_early = false) : blocks(blocks), starts_early(starts_early) {}
};

template <auto kKernel, int kThreads, int kSharedBytes, class... Arguments>
void launch_kernel(const char* what, Grid grid, const Launch& launch, const Arguments&... arguments) {
  // One bit for each device whose limit is already raised; devices past the 64th repeat the call.
  static std::atomic<uint64_t> prepared{0};
  const uint64_t device_bit = launch.device < 64 ? uint64_t{1} << launch.device : 0;
  if (!(prepared.load(std::memory_order_acquire) & device_bit)) {
    cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    check_launch(what);
    prepared.fetch_or(device_bit, std::memory_order_release);
  }
  const unsigned blocks = checked_grid(grid.blocks, kThreads);
  cudaLaunchAttribute early_start{cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      blocks, kThreads, kSharedBytes, static_cast<cudaStream_t>(launch.stream), &early_start, grid.starts_early};
  cudaLaunchKernelEx(&config, kKernel, arguments...);
  check_launch(what);
}

}  // namespace fa::nvidia
