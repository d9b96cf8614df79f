// Writes one of a lane's two rows of accumulators, where each row has an address of its own.
#pragma once

#include "nvidia/common/store_rows.cuh"

namespace fa::nvidia {

// The first `channels` of tile * scale. If `scale` is 0 they are zeros, whatever the row holds. The whole warp calls
// this.
template <DType kDType, int kBlocks>
FA_DEVICE void store_row(const Accumulator (&tile)[kBlocks], int half, uint16_t* row, int channels, float scale) {
  const int own = 4 * lane_column();
#pragma unroll
  for (int first = 0; first < kBlocks; first += 4) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = tile[first + i].value + 2 * half;
      words[i] = scale != 0.f ? pack<kDType>(pair[0] * scale, pair[1] * scale) : 0;
    }
    transpose_in_quad(words);
    if (8 * first + own < channels)
      reinterpret_cast<uint4*>(row + own)[first] = {words[0], words[1], words[2], words[3]};
  }
}

template <int kBlocks>
FA_DEVICE void store_float_row(const Accumulator (&tile)[kBlocks], int half, float* row, int channels) {
  float2* pairs = reinterpret_cast<float2*>(row + lane_column());
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (8 * block < channels) pairs[4 * block] = {tile[block].value[2 * half], tile[block].value[2 * half + 1]};
  }
}

}  // namespace fa::nvidia
