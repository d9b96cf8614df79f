// Scales, rounds and stores one gradient of a wave's 32 own rows.
#pragma once

#include "amd/cdna/lds_tile.hpp"
#include "amd/common/buffer.hpp"

namespace fa::cdna {

// A row that meets no streamed row is `idle`, and is zero even if its neighbours saw a NaN.
template <DType kDType, int kTiles>
FA_DEVICE void store_gradient(const Accumulator (&sums)[kTiles], float factor, bool idle, const Rows& rows, int first) {
  // The range check would not stop these lanes in a tensor of one row, whose stride may be 0.
  if (first + static_cast<int>(lane_column()) >= rows.count) return;
  const GlobalTile target = rows.tile(first, kMfmaRows);
  unrolled<2 * kTiles>([&](int index) FA_LAMBDA {
    const Words<4> packed = pack_channels<kDType>(sums[index / 2], index % 2, factor);
    target.store(lane_column(), index / 2 * 32 + 16 * lane_half() + index % 2 * 8, idle ? Words<4>{} : packed);
  });
}

}  // namespace fa::cdna
