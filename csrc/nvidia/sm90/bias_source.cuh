// Where TMA finds a bias.
//
// It reads a 16-bit bias with adjacent keys and aligned rows in place. Any other 16-bit bias is first copied into that
// form, along the axes that it does not broadcast. The variant's own stage reads the rest, one element at a time.
#pragma once

#include "host/launch.h"
#include "nvidia/sm90/tma.cuh"

namespace fa::sm90 {

struct BiasSource {
  CUtensorMap map;
  bool staged;  // false if there is no bias, or if TMA cannot read it
  // 0 along an axis that the bias broadcasts, and otherwise 1. If all queries share one row, only that is copied.
  int query_step, head_step, batch_step;
};

// A warp for each row. Neighbouring warps have different heads, which are adjacent in a bias that was looked up in a
// table.
template <class Element>
__global__ void align_bias_kernel(const MaskTensor bias, const Extents extents, const Strided copy) {
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize,
                line = row / extents.heads;
  const int head = row % extents.heads, query = line % extents.rows, entry = line / extents.rows;
  if (entry >= extents.entries) return;
  const char* from = bias.origin(entry, head) + int64_t{query} * bias.query_stride;
  Element* to = copy.at<Element>(entry, query, head);
#pragma unroll 8
  for (int key = lane_index(); key < extents.channels; key += kWarpSize) {
    to[key] = __ldg(reinterpret_cast<const Element*>(from + int64_t{key} * bias.column_stride));
  }
}

inline Strided aligned_copy(const MaskTensor& bias, const Extents& extents, const Launch& launch) {
  constexpr int kWarps = 8;
  const int64_t width = round_up(extents.channels, 8), head_stride = width * extents.rows;
  const int64_t rows = int64_t{extents.entries} * extents.heads * extents.rows;
  const Strided copy{launch.workspace->allocate(rows * width * sizeof(uint16_t)), head_stride * extents.heads, width,
                     head_stride};
  const unsigned blocks = checked_grid(ceil_div<int64_t>(rows, kWarps), kWarps * kWarpSize);
  align_bias_kernel<uint16_t>
      <<<blocks, kWarps * kWarpSize, 0, static_cast<cudaStream_t>(launch.stream)>>>(bias, extents, copy);
  check_launch("aligning the bias");
  return copy;
}

// This may start a kernel.
inline BiasSource bias_source(const Problem& problem, int tile_queries, const Launch& launch) {
  const MaskTensor& bias = problem.mask;
  const bool in_dtype = bias.type == (problem.dtype == DType::kBf16 ? MaskType::kBf16 : MaskType::kFp16);
  if (!bias.data || !in_dtype || bias.from_diagonal || problem.geometry.leftpad_k) return {};
  const Extents extents{bias.columns, bias.query_stride ? bias.queries : 1, bias.head_stride ? problem.heads : 1,
                        bias.batch_stride ? problem.geometry.batch : 1};
  const auto stride = [](int extent, int64_t bytes) { return extent > 1 ? bytes / 2 : 0; };
  Strided tensor{const_cast<char*>(bias.data), stride(extents.entries, bias.batch_stride),
                 stride(extents.rows, bias.query_stride), stride(extents.heads, bias.head_stride)};
  const bool aligned = reinterpret_cast<uintptr_t>(bias.data) % 16 == 0 &&
                       (tensor.batch_stride | tensor.row_stride | tensor.head_stride) % 8 == 0;
  if (!aligned || bias.column_stride != 2) {
    // Rows that overlap, as those of a view by distance do, would take far more memory as a copy.
    const int64_t span = tensor.offset(extents.entries - 1, extents.rows - 1, extents.heads - 1) +
                         int64_t{extents.channels} * (bias.column_stride / 2);
    if (1.0 * extents.entries * extents.heads * extents.rows * extents.channels > span) return {};
    tensor = aligned_copy(bias, extents, launch);
  }
  return {make_tensor_map(tensor, 2, extents, extents.rows > 1 ? tile_queries : 1), true, extents.rows > 1,
          extents.heads > 1, extents.entries > 1};
}

// Whether the sequences of a batch share a bias or its gradient, which then stays in L2 if they run side by side.
inline bool batch_shares_bias(const Problem& problem) {
  const MaskTensor& bias = problem.mask;
  return bias.additive() && problem.geometry.batch > 1 && bias.batch_stride == 0 && bias.head_stride != 0 &&
         bias.query_stride != 0 && !problem.geometry.cu_seqlens_q;
}

}  // namespace fa::sm90
