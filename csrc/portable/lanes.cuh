// Exchanges between lanes, which CUDA and HIP spell differently.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

namespace fa::portable {

// `distance` is below 32, and the whole warp takes part.
__device__ inline __attribute__((always_inline)) float from_lane_xor(float value, int distance) {
#if defined(__HIP__)
  return __shfl_xor(value, distance);
#else
  return __shfl_xor_sync(0xffffffffu, value, distance);
#endif
}

// `lane` counts modulo 32, within the caller's 32 lanes.
__device__ inline __attribute__((always_inline)) uint32_t from_lane(uint32_t value, int lane) {
#if defined(__HIP__)
  return __shfl(value, lane % 32, 32);
#else
  return __shfl_sync(0xffffffffu, value, lane);
#endif
}

// For a value that the whole warp shares. The compiler then knows that it does.
__device__ inline __attribute__((always_inline)) uint32_t from_first_lane(uint32_t value) {
#if defined(__HIP__)
  return __builtin_amdgcn_readfirstlane(value);
#else
  return __shfl_sync(0xffffffffu, value, 0);
#endif
}

}  // namespace fa::portable
