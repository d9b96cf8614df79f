// Small kernels that are right as they stand, and make one mistake on request.
#include "nvidia/sm90/tma.cuh"
#include "nvidia/sm90/wgmma.cuh"

using namespace fa;
using namespace fa::sm90;

#define EXPORT extern "C" __attribute__((visibility("default")))

enum Mistake { kNone, kNoWaitForLoad, kEarlyRelease, kNoWaitForGemm, kNoProxyFence, kNoRelease, kNoBarrier };

// out = the sum of X X^T over the 64 x 64 tiles X of a bf16 tensor, whose row 0 is first set to zero.
__global__ void sum_tiles(const __grid_constant__ CUtensorMap map, float* out, int tiles, Mistake mistake) {
  __shared__ Tile<64, 64> tile;
  __shared__ Pipeline<1> pipeline;
  if (threadIdx.x == 0) pipeline.init(1, kGroupWarps);
  __syncthreads();
  PipelineState<1> state;
  if (warp_index() == kGroupWarps) {
    if (!elected()) return;
    for (int step = 0; step < tiles; ++step, state.advance()) {
      fetch_tile(tile, map, {64 * step, 0, 0}, pipeline.producer_acquire(state));
    }
    return pipeline.empty[0].wait(state.parity ^ 1), pipeline.full[0].wait(state.parity ^ 1);
  }
  Accumulator sums[8] = {};
  for (int step = 0; step < tiles; ++step, state.advance()) {
    if (mistake != kNoWaitForLoad) pipeline.consumer_wait(state);
    tile.zero_rows(0, 1, threadIdx.x, kGroupThreads);
    if (mistake != kNoProxyFence) fence_for_async_readers();
    sync_group(0);
    begin_gemms(sums);
    start_gemm_ss<DType::kBf16, 64, true>(sums, tile.k_major(), tile.k_major());
    if (mistake == kEarlyRelease) pipeline.consumer_release(state);
    if (mistake != kNoWaitForGemm) wait_for_gemms<0>(sums);
    if (mistake != kEarlyRelease && mistake != kNoRelease) pipeline.consumer_release(state);
  }
  for_each_value<8>([&](int block, int index) {
    const int row = warp_index() * kWarpRows + lane_row(index / 2);
    out[64 * row + 8 * block + lane_column() + index % 2] = sums[block].value[index];
  });
}

// Reverses 256 runs of 16 bytes.
__global__ void reverse(const uint4* in, uint4* out, Mistake mistake) {
  __shared__ uint4 staged[256];
  copy_async(shared_address(&staged[threadIdx.x]), in + threadIdx.x);
  commit_copies();
  if (mistake != kNoWaitForLoad) wait_for_copies<0>();
  if (mistake != kNoBarrier) __syncthreads();
  out[threadIdx.x] = load_shared_16(shared_address(&staged[255 - threadIdx.x]));
}

__global__ void store(char* global, int offset, bool shared) {
  extern __shared__ char dynamic[];
  *reinterpret_cast<volatile int*>((shared ? dynamic : global) + offset) = 1;
}

__global__ void unknown() { asm volatile("brkpt;"); }

// The sum of each lane's own count of ones, over the warp, after a loop that the lanes leave one by one.
__global__ void diverge(const int* counts, int* out) {
  int sum = 0;
#pragma unroll 1
  for (int step = 0; step < counts[threadIdx.x]; ++step) sum += counts[step] >= 0;
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  out[threadIdx.x] = sum;
}

// One e4m3 product in which every row of A is `a`, every column of B is `b`, and D starts as `*sum`.
__global__ void fp8_dot(const uint32_t* a, const uint32_t* b, float* sum) {
  __shared__ alignas(128) uint32_t columns[2][8][4];
  columns[threadIdx.x / 32 % 2][threadIdx.x / 4 % 8][threadIdx.x % 4] = b[threadIdx.x / 32 % 2 * 4 + threadIdx.x % 4];
  float d[4] = {*sum, *sum, *sum, *sum};
  fence_for_async_readers();
  __syncthreads();
  const uint64_t descriptor = shared_address(columns) / 16 | sizeof columns[0] / 16 << 16;
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, {%4, %4, %5, %5}, %6, 1, 1, 1;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[threadIdx.x % 4]), "r"(a[4 + threadIdx.x % 4]), "l"(descriptor));
  *sum = d[0];
}

__global__ void to_e4m3(const float2* in, uint16_t* out) {
  const int state = blockIdx.x * blockDim.x + threadIdx.x;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(out[state]) : "f"(in[state].y), "f"(in[state].x));
}

EXPORT void run_pipeline(void* x, float* out, int tiles, Mistake mistake) {
  sum_tiles<<<1, kGroupThreads + kWarpSize>>>(make_tensor_map({x, 0, 64, 0}, 2, {64, 64 * tiles, 1, 1}, 64), out, tiles,
                                              mistake);
}
EXPORT void run_reverse(const uint4* in, uint4* out, Mistake mistake) { reverse<<<1, 256>>>(in, out, mistake); }
EXPORT void run_store(char* out, int offset, int shared) { store<<<1, 1, 64>>>(out, offset, shared); }
EXPORT void run_unknown() { unknown<<<1, 1>>>(); }
EXPORT void run_diverge(const int* counts, int* out) { diverge<<<1, kWarpSize>>>(counts, out); }
EXPORT void run_fp8_dot(const uint32_t* a, const uint32_t* b, float* sum) { fp8_dot<<<1, kGroupThreads>>>(a, b, sum); }
EXPORT void run_to_e4m3(const float2* in, uint16_t* out, int pairs) { to_e4m3<<<pairs / 256, 256>>>(in, out); }

EXPORT int accepts_map(char* base, int offset, int row_stride, int rows, int box_rows) {
  try {
    make_tensor_map({base + offset, 0, row_stride, 0}, 2, {64, rows, 1, 1}, box_rows);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
