// Copies a streamed tile row by row, from wherever each row lies. Some neighbouring lanes share a row.
#pragma once

#include "nvidia/common/widen_fp8.cuh"
#include "nvidia/sm80/wide/gemm.cuh"

namespace fa::sm80::wide {

template <int kRows, int kChannels, DType kStored, DType kDType>
struct RowCopies {
  using Tile = HalfTile<kRows, kChannels>;
  static constexpr int kLanes = kThreads / kRows;

  FA_DEVICE static int own_row() { return threadIdx.x / kLanes; }

  // A chunk of FP8 waits in the place of the first of the two chunks that it will become.
  FA_DEVICE static void start(Tile tile, const RowParts& row) {
    for_each_chunk(tile, [&](uint32_t address, bool main, int channel) {
      copy_async(address, static_cast<const char*>(main ? row.main : row.tail) + channel * element_bytes(kStored),
                 channel < (main ? row.main_channels : row.tail_channels));
    });
  }

  // Waits for the thread's copies, and then for the whole block.
  FA_DEVICE static void finish(Tile tile) {
    commit_copies();
    wait_for_copies<0>();
    if constexpr (is_fp8(kStored)) {
      for_each_chunk(tile, [&](uint32_t address, bool, int) {
        const uint4 stored = load_shared_16(address);
        store_shared_16(address, widen_eight<kStored, kDType>(stored.x, stored.y));
        store_shared_16(address ^ kChunkBytes, widen_eight<kStored, kDType>(stored.z, stored.w));
      });
    }
    __syncthreads();
  }

 private:
  // Calls visit(its address, whether it is no part of the tail, its first channel in that part).
  template <class Visit>
  FA_DEVICE static void for_each_chunk(Tile tile, Visit visit) {
    constexpr int kEach = kChunkBytes / element_bytes(kStored), kRun = kLanes * kEach;
    const int own = threadIdx.x % kLanes * kEach;
    unrolled<ceil_div(kChannels, kRun)>([&](int run) {
      if (kChannels % kRun != 0 && run * kRun + own >= kChannels) return;
      visit(tile.at(own_row(), own / kChunkChannels) + run * kRun * kHalfBytes, run * kRun < kMaxHeadDim,
            run * kRun % kMaxHeadDim + own);
    });
  }
};

}  // namespace fa::sm80::wide
