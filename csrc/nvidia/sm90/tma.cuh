// Tensor maps, and the copies that the tensor memory accelerator makes through them.
//
// Bulk copies without a map are best avoided: ptxas 13.0 may drop the high word of a computed address in them.
#pragma once

#include <cuda.h>

#include "core/sequence.h"
#include "host/error.h"
#include "nvidia/sm90/tile.cuh"

namespace fa::sm90 {

struct Extents {
  int channels, rows, heads, entries;
};

// A map of boxes of 128 bytes by `box_rows` rows, of `box_heads` heads one below the other. Reads past an extent give
// zeros, and writes there are dropped.
inline CUtensorMap make_tensor_map(const Strided& tensor, int element_bytes, const Extents& extents, int box_rows,
                                   int box_heads = 1) {
  // Reached through the runtime, so that the library loads on a machine without the driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {wide(extents.channels), wide(extents.rows), wide(extents.heads), wide(extents.entries)};
  const cuuint64_t strides[] = {wide(tensor.row_stride * element_bytes), wide(tensor.head_stride * element_bytes),
                                wide(tensor.batch_stride * element_bytes)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kPanelRowBytes / element_bytes), static_cast<cuuint32_t>(box_rows),
                            static_cast<cuuint32_t>(box_heads), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  // Not the result itself: some compilers align the slot for a returned value less strictly than the driver asks.
  CUtensorMap maps[1];
  const auto type = element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  if (!encode || encode(maps, type, 4, tensor.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    fail("the driver could not describe a tensor to the copy engine");
  }
  return maps[0];
}

inline Extents query_extents(const Problem& problem, int channels) {
  const Geometry& geometry = problem.geometry;
  return {channels, geometry.rows_q, problem.heads, geometry.cu_seqlens_q ? 1 : geometry.batch};
}

// For q, out or their gradients.
inline CUtensorMap query_map(const Problem& problem, const Strided& tensor, int channels, int box_rows,
                             int box_heads = 1) {
  return make_tensor_map(tensor, 2, query_extents(problem, channels), box_rows, box_heads);
}

// For k or v. A map cannot be empty, so with no keys it shows a scrap of q, which no sequence will count as live.
inline CUtensorMap key_map(const Problem& problem, const Strided& tensor, int channels, int box_rows) {
  const Geometry& geometry = problem.geometry;
  if (geometry.rows_k == 0) return make_tensor_map(problem.q, 2, {8, 1, 1, 1}, box_rows);
  return make_tensor_map(tensor, 2, {channels, geometry.rows_k, problem.heads_k, geometry.entries_k}, box_rows);
}

// For a ragged k or v, a map that is a window of one box's rows, which its entries slide along the tensor. A box that
// starts inside a window which ends with its sequence gets zeros after that end.
inline CUtensorMap ragged_key_map(const Problem& problem, const Strided& tensor, int channels, int box_rows) {
  const int rows = problem.geometry.rows_k, window = min_of(box_rows, rows);
  const Strided sliding{tensor.data, tensor.row_stride, tensor.row_stride, tensor.head_stride};
  return make_tensor_map(sliding, 2, {channels, window, problem.heads_k, rows - window + 1}, box_rows);
}

// Where a tile starts in a mapped tensor.
struct Origin {
  int row, head, entry;
};

FA_DEVICE Origin query_origin(const Sequence& sequence, int row, int head) {
  return {sequence.begin_q + row, head, sequence.batch_q};
}

FA_DEVICE Origin key_origin(const Sequence& sequence, int row, int head) {
  return {sequence.begin_k + row, head, sequence.batch_k};
}

// No window ends within the tensor's first box, so a sequence that does is followed by whatever lies there.
FA_DEVICE Origin ragged_key_origin(const Sequence& sequence, int row, int head, int box_rows) {
  const int entry = max(sequence.begin_k + min(sequence.len_k - box_rows, row), 0);
  return {sequence.begin_k + row - entry, head, entry};
}

// Spares the first copy through a map the wait for it.
FA_DEVICE void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// One thread calls these, having told `full` to expect the bytes.
FA_DEVICE void load_box(uint32_t address, const CUtensorMap& map, int channel, const Origin& origin, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(address),
      "l"(&map), "r"(channel), "r"(origin.row), "r"(origin.head), "r"(origin.entry), "r"(full.address())
      : "memory");
}

// A box for each panel, from the tile's row `first_row` on.
template <class Tile>
FA_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, const Origin& origin, Barrier& full, int first_row = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel)
    load_box(tile.address(panel) + first_row * kPanelRowBytes, map, panel * kPanelChannels, origin, full);
}

// The same for a tile that has `full` to itself.
template <class Tile>
FA_DEVICE void fetch_tile(Tile& tile, const CUtensorMap& map, const Origin& origin, Barrier& full) {
  full.arrive_expecting(Tile::kBytes);
  load_tile(tile, map, origin, full);
}

template <class Tile>
FA_DEVICE void prefetch_tile(const CUtensorMap& map, const Origin& origin) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(panel * kPanelChannels), "r"(origin.row), "r"(origin.head), "r"(origin.entry)
                 : "memory");
  }
}

// Starts adding one box of floats in shared memory to the tensor.
FA_DEVICE void add_box(const CUtensorMap& map, uint32_t address, int channel, const Origin& origin) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
      "r"(channel), "r"(origin.row), "r"(origin.head), "r"(origin.entry), "r"(address)
      : "memory");
}

// Starts copying one box from shared memory to the tensor.
FA_DEVICE void store_box(const CUtensorMap& map, uint32_t address, int channel, const Origin& origin) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
               "r"(channel), "r"(origin.row), "r"(origin.head), "r"(origin.entry), "r"(address)
               : "memory");
}

FA_DEVICE void commit_boxes() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int kPending = 0>
FA_DEVICE void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}
template <int kPending = 0>
FA_DEVICE void wait_until_boxes_are_written() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace fa::sm90
