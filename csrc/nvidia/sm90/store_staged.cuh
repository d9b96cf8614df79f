// Rows of accumulators on their way out through shared memory, so that their warp does not wait for the stores.
#pragma once

#include "nvidia/sm90/tma.cuh"

namespace fa::sm90 {

// Rounds the warp's 16 rows into `staging`, from `first_row` on. Each of a lane's two rows has its scale.
template <DType kDType, int kBlocks, class Staging>
FA_DEVICE void stage_rows(const Accumulator (&tile)[kBlocks], const float (&scale)[2], Staging& staging,
                          int first_row) {
  const int lane = fresh_lane_index();
  const uint32_t first = staging.chunk_address(first_row + lane % 16, lane / 16);
#pragma unroll
  for (int block = 0; block < kBlocks; block += 2) {
    const auto word = [&](int index) {
      const float* pair = tile[block + index / 2].value + index % 2 * 2;
      return pack<kDType>(pair[0] * scale[index % 2], pair[1] * scale[index % 2]);
    };
    store_matrices(staging.further(first, block), word(0), word(1), word(2), word(3));
  }
}

// One thread calls this, once the staged rows are fenced.
template <class Staging>
FA_DEVICE void start_storing(const Staging& staging, const CUtensorMap& map, const Origin& origin) {
#pragma unroll
  for (int panel = 0; panel < Staging::kPanels; ++panel) {
    store_box(map, staging.address(panel), panel * kPanelChannels, origin);
  }
  commit_boxes();
}

// TMA would overwrite the rows after a ragged sequence's end, so there a warp copies rows [begin, end) of a panel.
// The panel's first row goes to `origin`, from `first_channel` up to `channels`.
template <class Element, class Staging>
FA_DEVICE void copy_rows(const Staging& staging, int panel, int begin, int end, const Strided& tensor,
                         const Origin& origin, int first_channel, int channels) {
  const int lane = fresh_lane_index(), channel = first_channel + lane % 8 * (16 / sizeof(Element));
  Element* first = tensor.at<Element>(origin.entry, origin.row, origin.head) + channel;
#pragma unroll 1
  for (int row = begin + lane / 8; row < end && channel < channels; row += kWarpSize / 8) {
    *reinterpret_cast<uint4*>(first + row * tensor.row_stride) =
        load_shared_16(staging.chunk_address(row, 8 * panel + lane % 8));
  }
}

}  // namespace fa::sm90
