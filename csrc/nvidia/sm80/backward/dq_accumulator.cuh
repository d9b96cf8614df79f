// The fp32 sums of dS K over key tiles, kept in the order of the accumulators that add to them.
//
// An atomic instruction then covers one 128-byte line. In a row-major buffer it would touch at least four.
// The order is (head, strip of 16 queries, block of 8 channels, accumulator value, lane), and
// strips are numbered as tile slots, so that each sequence has strips of its own.
#pragma once

#include "core/schedule/work_order.h"
#include "nvidia/common/launch.cuh"
#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm80/gemm.cuh"

namespace fa::sm80 {

template <class Config>
struct DqSums {
  static constexpr int kStripFloats = kStripRows * Config::kHeadDim;

  float* data;  // null when another kernel writes dq
  int64_t head_stride;

  static DqSums cleared(const Problem& problem, const Launch& launch) {
    const int64_t head_stride = query_slots(problem.geometry, kStripRows).count() * kStripFloats;
    const size_t bytes = problem.heads * head_stride * sizeof(float);
    void* data = launch.workspace->allocate(bytes);
    cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(launch.stream));
    check_launch("clearing the sums of dq");
    return {static_cast<float*>(data), head_stride};
  }

  // Head 0's first strip of a sequence that has keys.
  FA_DEVICE float* origin(const Problem& problem, const Sequence& sequence) const {
    return data + query_slots(problem.geometry, kStripRows).first_slot(sequence.index) * kStripFloats;
  }

  // A lane's first sum for a strip's channels from `channel` on, and how far from there its other sums lie.
  FA_DEVICE static float* of_lane(float* strip, int channel) { return strip + (channel * kStripRows + lane_index()); }
  FA_DEVICE static int place(int strip, int block, int index) {
    return strip * kStripFloats + (4 * block + index) * kWarpSize;
  }
};

constexpr int kRoundingWarps = 4, kRoundingChannels = 64;

// A warp scales and rounds one strip. Queries that see no key get exact zeros.
template <class Config>
__global__ __launch_bounds__(kRoundingWarps* kWarpSize) void round_dq_kernel(const __grid_constant__ Problem problem,
                                                                             const Strided dq,
                                                                             const DqSums<Config> sums,
                                                                             const WorkOrder order) {
  const WorkItem item = order.locate(problem, blockIdx.x);
  const Sequence& sequence = item.sequence;
  const int strip = item.tile * kRoundingWarps + threadIdx.x / kWarpSize, query = strip * kStripRows;
  if (!item.live || query >= sequence.len_q) return;
  const Mask mask(problem.window, sequence);
  float scale[2];
  unrolled<2>([&](int half) { scale[half] = mask.keys_of(query + lane_row(half)).empty() ? 0.f : problem.scale; });
  float* source = sums.origin(problem, sequence) + item.head * sums.head_stride + int64_t{strip} * sums.kStripFloats;
#pragma unroll 1
  for (int channel = 0; channel < problem.head_dim; channel += kRoundingChannels) {
    Accumulator tile[kRoundingChannels / 8] = {};
    if (sequence.len_k > 0) {
      const float* own = sums.of_lane(source, channel);
      for_each_value<kRoundingChannels / 8>(
          [&](int block, int index) { tile[block].value[index] = own[sums.place(0, block, index)]; });
    }
    store_rows<Config::kDType>(
        tile, scale, dq.at<uint16_t>(sequence.batch_q, sequence.begin_q + query, item.head) + channel, dq.row_stride,
        sequence.len_q - query, min(problem.head_dim - channel, kRoundingChannels));
  }
}

template <class Config>
void launch_round_dq(const Problem& problem, const Strided& dq, const DqSums<Config>& sums, const Launch& launch) {
  static_assert(Config::kHeadDim % kRoundingChannels == 0);
  const WorkOrder order{query_slots(problem.geometry, kRoundingWarps * kStripRows), problem.heads, 1, false};
  launch_kernel<round_dq_kernel<Config>, kRoundingWarps * kWarpSize, 0>("rounding dq", order.count(), launch, problem,
                                                                        dq, sums, order);
}

}  // namespace fa::sm80
