#include "portable/fused/norm_parameters.h"

#include "portable/fused/team.cuh"

namespace fa::portable {
namespace {

constexpr int kAdders = 16;

// A block takes 32 columns of the parameter blockIdx.y.
__global__ __launch_bounds__(kWarp* kAdders) void add_up_blocks_kernel(FA_IN_PLACE const NormBackward call,
                                                                       FA_IN_PLACE const BlockSums sums) {
  __shared__ float by_adder[kAdders][kWarp];
  const float* by_block = sums.of[blockIdx.y];
  if (!by_block) return;
  const int column = blockIdx.x * kWarp + threadIdx.x;
  float total = 0.f;
#pragma unroll 8
  for (int block = column < call.width ? threadIdx.y : sums.count; block < sums.count; block += kAdders) {
    total += by_block[int64_t{block} * call.width + column];
  }
  by_adder[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || column >= call.width) return;
  FA_EACH (adder, kAdders - 1) total += by_adder[adder + 1][threadIdx.x];
  call.dparameters[blockIdx.y][0].set(column, total);
}

}  // namespace

int wanted_parameters(const NormBackward& call) {
  int count = NormBackward::kParameters;
  while (count > 0 && !call.dparameters[count - 1]) --count;
  return count;
}

BlockSums::BlockSums(const NormBackward& call, int count, const Launch& launch) : count(count) {
  for (int parameter = 0; parameter < NormBackward::kParameters; ++parameter) {
    if (!call.dparameters[parameter]) continue;
    of[parameter] = static_cast<float*>(launch.workspace->allocate(sizeof(float) * count * call.width));
  }
}

void BlockSums::add_up(const NormBackward& call, const Launch& launch) const {
  const dim3 grid(ceil_div(call.width, kWarp), wanted_parameters(call));
  if (grid.y == 0) return;
  add_up_blocks_kernel<<<grid, dim3(kWarp, kAdders), 0, static_cast<cudaStream_t>(launch.stream)>>>(call, *this);
  check_launch("summing the norm's weight gradients");
}

}  // namespace fa::portable
