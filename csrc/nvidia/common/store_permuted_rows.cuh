// Writes a warp's 16 rows of P V to global memory. permuted_channel() orders V's channels so that a lane holds 8
// neighbours in every 4 blocks, which it stores as they lie.
#pragma once

#include "nvidia/common/e4m3.cuh"
#include "nvidia/common/score_tile.cuh"

namespace fa::nvidia {

// `channel_scales` is in shared memory. Rows are scaled first: a plain sum times a large scale of V could overflow.
template <int kBlocks>
FA_DEVICE void scale_permuted_channels(Accumulator (&tile)[kBlocks], const float* channel_scales) {
  const uint32_t first = shared_address(channel_scales + 4 * lane_column());
#pragma unroll
  for (int block = 0; block < kBlocks; block += 2) {
    const auto scales = bit_cast<Accumulator>(load_shared_16(first + block / 4 * 128 + block % 4 * 8));
    for_each_value<2>([&](int later, int index) {
      float& value = tile[block + later].value[index];
      value *= scales.value[2 * later + index % 2];
      pin(value);
    });
  }
}

// Fills the first `rows` rows and `channels` channels from `offset` elements into the tensor on. A row whose scale was
// 0 becomes zeros, whatever it holds.
template <DType kDType, int kBlocks>
FA_DEVICE void store_permuted_rows(const Accumulator (&tile)[kBlocks], const float (&row_scales)[2],
                                   const Strided& tensor, int64_t offset, int rows, int channels) {
  constexpr int kBytes = element_bytes(kDType), kChunks = kBytes / 2;
  const int first_channel = 4 * lane_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t start = offset + lane_row(half) * tensor.row_stride + first_channel;
    auto* chunks = reinterpret_cast<uint4*>(static_cast<uint8_t*>(tensor.data) + start * kBytes);
    const int live_channels = lane_row(half) < rows ? min_of(channels, 8 * kBlocks) - first_channel : 0;
    const int summed_channels = row_scales[half] != 0.f ? live_channels : 0;
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      const auto value = [&](int i) { return tile[first + i / 2].value[2 * half + i % 2]; };
      const auto word = [&](int i) {
        if constexpr (kDType == DType::kFp32) {
          return bit_cast<uint32_t>(value(i));
        } else {
          return pack<kDType>(value(2 * i), value(2 * i + 1));
        }
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint4 words{word(4 * chunk), word(4 * chunk + 1), word(4 * chunk + 2), word(4 * chunk + 3)};
        if (8 * first < summed_channels) chunks[kChunks * first + chunk] = words;
      }
    }
#pragma unroll 1
    for (int first = 0; 8 * first < live_channels - summed_channels; first += 4) {
      for (int chunk = 0; chunk < kChunks; ++chunk) chunks[kChunks * first + chunk] = {};
    }
  }
}

// For a dtype that is known only at run time.
template <class... Arguments>
FA_DEVICE void store_permuted_rows_as(DType dtype, const Arguments&... arguments) {
  if (dtype == DType::kBf16) {
    store_permuted_rows<DType::kBf16>(arguments...);
  } else if (dtype == DType::kFp16) {
    store_permuted_rows<DType::kFp16>(arguments...);
  } else {
    store_permuted_rows<DType::kFp32>(arguments...);
  }
}

}  // namespace fa::nvidia
