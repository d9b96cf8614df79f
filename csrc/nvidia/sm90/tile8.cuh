// Tiles of the packs in core/quant/operands.h. To TMA and to shared memory, two bytes are one 16-bit element.
#pragma once

#include "core/quant/operands.h"
#include "nvidia/sm90/tma.cuh"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

template <int kRows, int kWidth>
using TileByRows = Tile<kRows, kWidth / 2>;

// A row of this tile is one channel of kPackRows rows of the pack.
template <int kWidth>
using TileByColumns = Tile<kWidth, kPackRows / 2>;

// For working out how many heads fit in L2: the packs stream a byte for each channel, whatever the inputs' dtype.
inline Problem in_bytes(Problem problem) {
  problem.dtype = problem.kv_dtype = DType::kE4m3;
  return problem;
}

// For a tensor of bytes.
inline Strided in_pairs(const Strided& tensor) {
  return {tensor.data, tensor.batch_stride / 2, tensor.row_stride / 2, tensor.head_stride / 2};
}

inline CUtensorMap map_by_rows(const Pack& pack, int heads, int box_rows) {
  const int64_t head_bytes = int64_t{pack.rows} * pack.row_bytes;
  return make_tensor_map(in_pairs({pack.data, heads * head_bytes, pack.row_bytes, head_bytes}), 2,
                         {pack.row_bytes / 2, pack.rows, heads, 1}, box_rows);
}

inline CUtensorMap map_by_columns(const Pack& pack, int heads) {
  const int width = pack.row_bytes;
  return make_tensor_map(in_pairs({pack.data, int64_t{pack.rows} * width, kPackRows, kPackRows * width}), 2,
                         {kPackRows / 2, width, pack.rows / kPackRows, heads}, width);
}

FA_DEVICE Origin origin_by_rows(int row, int head) { return {row, head, 0}; }
FA_DEVICE Origin origin_by_columns(int row, int head) { return {0, row / kPackRows, head}; }

// An item that sees nothing may have no rows in the packs. It goes through one tile like any other, but loads from
// beyond their end, which gives zeros.
struct PackedWork : TileWork {
  static constexpr int kBeyondPacks = 1 << 30;
  PackedSequence packed;

  FA_DEVICE void stream_packs(const Interval& seen, const Geometry& geometry, const int32_t* paged_rows_k) {
    stream(seen.tiles(kPackRows));
    packed = seen.empty() ? PackedSequence{kBeyondPacks, kBeyondPacks}
                          : locate_packed(geometry, paged_rows_k, sequence.index);
  }
  FA_DEVICE bool has_packs() const { return packed.first_row_k != kBeyondPacks; }
};

}  // namespace fa::sm90
