// Writes a warp's 16 rows of accumulators to global memory, 16 bytes a lane, without shared memory.
#pragma once

#include "nvidia/common/score_tile.cuh"

namespace fa::nvidia {

// Lane t of a quad starts with pair t of four blocks, and ends with the four pairs of block t.
FA_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? received : words[low];
      words[low + distance] = upper ? words[low + distance] : received;
    }
  }
}

// Stores tile * scale into the first `rows` rows and `channels` channels from `first_row` on. A row whose scale is 0
// becomes zeros, whatever it holds.
template <DType kDType, int kBlocks>
FA_DEVICE void store_rows(const Accumulator (&tile)[kBlocks], const float (&scale)[2], uint16_t* first_row,
                          int64_t row_stride, int rows, int channels) {
  const int first_channel = 4 * lane_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* chunks = reinterpret_cast<uint4*>(first_row + lane_row(half) * row_stride + first_channel);
    const int live_channels = lane_row(half) < rows ? channels - first_channel : 0;
    const int summed_channels = scale[half] != 0.f ? live_channels : 0;
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < min_of(4, kBlocks - first); ++i) {
        const float* pair = tile[first + i].value + 2 * half;
        words[i] = pack<kDType>(pair[0] * scale[half], pair[1] * scale[half]);
      }
      transpose_in_quad(words);
      store_global_if(8 * first < summed_channels, chunks + first, words);
    }
#pragma unroll 1
    for (int first = 0; 8 * first < live_channels - summed_channels; first += 4) chunks[first] = {};
  }
}

// The same in fp32, 8 bytes a lane.
template <int kBlocks>
FA_DEVICE void store_float_rows(const Accumulator (&tile)[kBlocks], const float (&scale)[2], float* first_row,
                                int64_t row_stride, int rows, int channels) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* pairs = reinterpret_cast<float2*>(first_row + lane_row(half) * row_stride + lane_column());
    const int live_channels = lane_row(half) < rows ? channels : 0;
    const auto scaled = [&](float value) { return scale[half] != 0.f ? value * scale[half] : 0.f; };
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float* pair = tile[block].value + 2 * half;
      if (8 * block < live_channels) pairs[4 * block] = {scaled(pair[0]), scaled(pair[1])};
    }
  }
}

// For a dtype that is known only at run time. The first row lies `offset` elements into the tensor.
template <int kBlocks>
FA_DEVICE void store_rows_as(DType dtype, const Accumulator (&tile)[kBlocks], const float (&scale)[2],
                             const Strided& tensor, int64_t offset, int rows, int channels) {
  uint16_t* halves = static_cast<uint16_t*>(tensor.data) + offset;
  if (dtype == DType::kBf16) {
    store_rows<DType::kBf16>(tile, scale, halves, tensor.row_stride, rows, channels);
  } else if (dtype == DType::kFp16) {
    store_rows<DType::kFp16>(tile, scale, halves, tensor.row_stride, rows, channels);
  } else {
    store_float_rows(tile, scale, static_cast<float*>(tensor.data) + offset, tensor.row_stride, rows, channels);
  }
}

}  // namespace fa::nvidia
