// Launches a kernel that takes more shared memory than a block gets by default.
#pragma once

#include <atomic>

#include "host/launch.h"

namespace fa::nvidia {

// With kStartsEarly, the kernel may overlap the one before it in the stream.
template <auto kKernel, int kThreads, int kSharedBytes, bool kStartsEarly = false, class... Arguments>
void launch_kernel(const char* what, int64_t blocks, const Launch& launch, const Arguments&... arguments) {
  // One bit for each device whose limit is already raised; devices past the 64th repeat the call.
  static std::atomic<uint64_t> prepared{0};
  const uint64_t device_bit = launch.device < 64 ? uint64_t{1} << launch.device : 0;
  if (!(prepared.load(std::memory_order_acquire) & device_bit)) {
    cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    check_launch(what);
    prepared.fetch_or(device_bit, std::memory_order_release);
  }
  const unsigned grid = checked_grid(blocks, kThreads);
  cudaLaunchAttribute early_start{cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,         kThreads,    kSharedBytes, static_cast<cudaStream_t>(launch.stream),
                                  &early_start, kStartsEarly};
  cudaLaunchKernelEx(&config, kKernel, arguments...);
  check_launch(what);
}

}  // namespace fa::nvidia
