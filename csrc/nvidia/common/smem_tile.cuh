// A row-major tile in shared memory, whose 16-byte chunks are swizzled so that neither cp.async nor ldmatrix meets a
// bank conflict. `chunk` counts these along a row: 8 elements of 16 bits each.
#pragma once

#include "nvidia/common/ptx.cuh"

namespace fa::nvidia {

constexpr int kChunkBytes = 16;

template <int kRows, int kRowBytes>
struct SharedTile {
  static_assert(kRows % 8 == 0 && kRowBytes % 64 == 0);
  static constexpr int kChunks = kRowBytes / kChunkBytes;
  static constexpr int kBytes = kRows * kRowBytes;
  // Chunks are exchanged within runs of this many.
  static constexpr int kRun = kChunks % 8 == 0 ? 8 : 4;

  uint32_t base;  // a multiple of 128

  FA_DEVICE static uint32_t offset(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (kRun == 8 ? row & 7 : row >> 1 & 3)) * kChunkBytes;
  }
  FA_DEVICE uint32_t at(int row, int chunk) const { return base + offset(row, chunk); }

  // The 16 rows from `row`, a multiple of 8, and the two chunks from `chunk`, an even number.
  // With rows as M and channels as K: an A operand.
  FA_DEVICE Fragment load_a(int row, int chunk) const { return load_matrices(down_first(row, chunk)); }
  // With rows as N and channels as K: words 0, 1 are the B operand of the first 8 rows, and words 2, 3 of the others.
  FA_DEVICE Fragment load_b(int row, int chunk) const { return load_matrices(across_first(row, chunk)); }
  // With rows as K and channels as M: an A operand.
  FA_DEVICE Fragment load_a_transposed(int row, int chunk) const {
    return load_matrices_transposed(across_first(row, chunk));
  }
  // With rows as K and channels as N: words 0, 1 are the B operand of the first chunk, and words 2, 3 of the second.
  FA_DEVICE Fragment load_b_transposed(int row, int chunk) const {
    return load_matrices_transposed(down_first(row, chunk));
  }

  // Starts copying the tile from rows `stride_bytes` apart. Rows and chunks past the live ones become zeros.
  template <int kThreads>
  FA_DEVICE void fill_async(const void* source, int64_t stride_bytes, int live_rows, int live_chunks) const {
    constexpr int kRowsAtOnce = kThreads / kRun;
    static_assert(kRows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);
    const int row = threadIdx.x % kThreads / kRun, chunk = threadIdx.x % kRun;
    const char* from = static_cast<const char*>(source) + row * stride_bytes + chunk * kChunkBytes;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce, from += kRowsAtOnce * stride_bytes) {
#pragma unroll
      for (int across = 0; across < kChunks; across += kRun) {
        copy_async(at(row, chunk) + down * kRowBytes + across * kChunkBytes, from + across * kChunkBytes,
                   row + down < live_rows && chunk + across < live_chunks);
      }
    }
  }

 private:
  // Split so that, in unrolled code, all but a few values for each lane are the instruction's constant offset.
  FA_DEVICE uint32_t displaced(int lane_row, int lane_chunk, int row, int chunk) const {
    return base + (offset(lane_row, lane_chunk) ^ (chunk % kRun * kChunkBytes)) + row * kRowBytes +
           chunk / kRun * kRun * kChunkBytes;
  }
  FA_DEVICE uint32_t down_first(int row, int chunk) const {
    return displaced(threadIdx.x & 15, threadIdx.x >> 4 & 1, row, chunk);
  }
  FA_DEVICE uint32_t across_first(int row, int chunk) const {
    return displaced((threadIdx.x & 7) | (threadIdx.x >> 1 & 8), threadIdx.x >> 3 & 1, row, chunk);
  }
};

}  // namespace fa::nvidia
