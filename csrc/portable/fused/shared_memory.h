// For kernels that take as much shared memory as the device has.
#pragma once

#include <cuda_runtime.h>

#include "host/launch.h"

namespace fa::portable {

// The most that one block may take. A multiprocessor has about as much.
inline int shared_memory_of(int device) {
  static thread_local int known_device = -1, bytes = 0;
  if (device != known_device) {
#if defined(__HIP__)
    (void)hipDeviceGetAttribute(&bytes, hipDeviceAttributeMaxSharedMemoryPerBlock, device);
#else
    cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
#endif
    check_launch("reading the size of shared memory");
    known_device = device;
  }
  return bytes;
}

// NVIDIA cards give a kernel 48 KiB unless it asks. `static_bytes` is what the kernel declares itself.
template <auto kKernel>
void lift_shared_memory_limit([[maybe_unused]] int device, [[maybe_unused]] int static_bytes = 0) {
#if !defined(__HIP__)
  static thread_local int known_device = -1;
  if (device == known_device) return;
  cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_memory_of(device) - static_bytes);
  check_launch("lifting a kernel's limit of shared memory");
  known_device = device;
#endif
}

}  // namespace fa::portable
