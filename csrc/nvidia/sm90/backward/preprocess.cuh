// The two small kernels before the backward kernel.
//
// The first clears counters and marks every delta as unknown. The second finds the deltas on a quarter of the card,
// while the backward kernel starts on the rest and waits only for those that it needs: a delta is its own flag.
// It starts only once every block of the second kernel is running, and those wait for nothing, so the wait always ends.
//
// A small call is bound by its launches. There the second kernel does the first one's work too, and nothing overlaps
// it.
#pragma once

#include <utility>

#include "core/mask/tile_walk.h"
#include "core/schedule/work_order.h"
#include "host/launch.h"
#include "nvidia/sm90/tma.cuh"

namespace fa::sm90 {

// A NaN that no arithmetic gives.
constexpr uint32_t kUnknownDelta = 0xffffffffu;

// What must be in memory when the backward kernel starts.
struct Opening {
  uint32_t* counters;
  int counter_count;
  bool zeroes_dq;  // of the query tiles that no key tile will visit
  TileLists key_lists = {};
  int64_t unknown_deltas = 0;
};

// The whole block calls this.
template <int kQueries, int kKeys>
FA_DEVICE void zero_unvisited_dq(const Problem& problem, const Gradients& gradients, const TileLists& key_lists,
                                 uint32_t slot) {
  const WorkItem item = WorkOrder{query_slots(problem.geometry, kQueries), 1, 1, false}.locate(problem, slot);
  const int first_query = item.tile * kQueries;
  if (!item.live) return;
  const Interval keys = Mask(problem.window, item.sequence).keys_of_any(first_query, kQueries);
  const auto unvisited = [&](int head) {
    return ListedWalk<Streams::kKeys, kKeys>(keys, key_lists, item.sequence.index, head, item.tile).empty();
  };
  bool any = false;
  for (int head = lane_index(); head < problem.heads; head += kWarpSize) any |= unvisited(head);
  if (!__any_sync(kAllLanes, any)) return;
  const int rows = min(item.sequence.len_q - first_query, kQueries), size = element_bytes(problem.dtype);
  const int chunks = problem.head_dim * size / 16;
  for (int head = 0; head < problem.heads; ++head) {
    if (!unvisited(head)) continue;
    for (int index = threadIdx.x; index < rows * chunks; index += blockDim.x) {
      const Origin origin = query_origin(item.sequence, first_query + index / chunks, head);
      uint8_t* row =
          static_cast<uint8_t*>(gradients.dq.data) + gradients.dq.offset(origin.entry, origin.row, head) * size;
      reinterpret_cast<uint4*>(row)[index % chunks] = {};
    }
  }
}

template <int kQueries, int kKeys = 2 * kGroupRows>
FA_DEVICE void open_call(const Problem& problem, const Gradients& gradients, const Opening& opening) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t index = thread; index < opening.counter_count; index += threads) opening.counters[index] = 0;
  for (int64_t index = thread; index < opening.unknown_deltas; index += threads) {
    gradients.delta.data[index] = __uint_as_float(kUnknownDelta);
  }
  const uint32_t slots = opening.zeroes_dq ? query_slots(problem.geometry, kQueries).count() : 0;
#pragma unroll 1
  for (uint32_t slot = blockIdx.x; slot < slots; slot += gridDim.x)
    zero_unvisited_dq<kQueries, kKeys>(problem, gradients, opening.key_lists, slot);
}

template <int kQueries>
__global__ void open_backward_kernel(const Problem problem, const Gradients gradients, const Opening opening) {
  open_call<kQueries>(problem, gradients, opening);
}

template <int kQueries>
void open_backward(const Problem& problem, const Gradients& gradients, const Opening& opening, const Launch& launch) {
  constexpr int kThreads = 256;
  const unsigned slots = checked_grid(query_slots(problem.geometry, kQueries).count(), kThreads);
  open_backward_kernel<kQueries>
      <<<slots, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(problem, gradients, opening);
}

// Eight lanes share a row. A warp takes a run of one head's rows, short enough for all its loads to be in flight.
template <int kChannels>
struct DeltaRuns {
  static constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
  static constexpr int kPanels = ceil_div(kChannels, kPanelChannels), kRounds = max_of(4 / kPanels, 1);
  static constexpr int kRows = 4 * kRounds;
};

template <DType kDType>
FA_DEVICE float add_dot(float sum, const uint4& a, const uint4& b) {
  const uint32_t a_words[] = {a.x, a.y, a.z, a.w}, b_words[] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int half = 0; half < 8; ++half) {
    const auto value = [&](const uint32_t* words) {
      return widen<kDType>(static_cast<uint16_t>(words[half / 2] >> half % 2 * 16));
    };
    sum += value(a_words) * value(b_words);
  }
  return sum;
}

// It opens the call too, if `opening` has counters.
template <DType kDType, int kChannels, int kQueries>
__global__ __launch_bounds__(DeltaRuns<kChannels>::kThreads,
                             1) void delta_kernel(const Problem problem, const Gradients gradients, uint32_t runs,
                                                  const Opening opening) {
  using Runs = DeltaRuns<kChannels>;
  let_next_kernel_start();
  if (opening.counters) open_call<kQueries>(problem, gradients, opening);
  const int rows = problem.geometry.rows_q, first_channel = lane_index() % 8 * 8;
  const uint32_t heads = problem.heads, runs_per_head = ceil_div(rows, Runs::kRows);
  for (uint32_t run = blockIdx.x * Runs::kWarps + warp_index(); run < runs; run += gridDim.x * Runs::kWarps) {
    // In the order of the backward kernel: a ragged batch sequence by sequence, and a dense one head by head.
    const bool ragged = problem.geometry.cu_seqlens_q;
    const uint32_t pair = ragged ? run % heads : run / runs_per_head, entry = pair / heads, head = pair % heads;
    const int first_row =
        (ragged ? run / heads : runs_per_head - 1 - run % runs_per_head) * Runs::kRows + lane_index() / 8;
    const auto load = [&](const Strided& tensor, int round, int panel) {
      const int channel = first_channel + panel * kPanelChannels;
      const uint16_t* source = tensor.at<uint16_t>(entry, first_row, head) + 4 * round * tensor.row_stride + channel;
      return first_row + 4 * round < rows && channel < problem.head_dim_v ? *reinterpret_cast<const uint4*>(source)
                                                                          : uint4{};
    };
    uint4 out[Runs::kRounds][Runs::kPanels], dout[Runs::kRounds][Runs::kPanels];
#pragma unroll
    for (int round = 0; round < Runs::kRounds; ++round) {
#pragma unroll
      for (int panel = 0; panel < Runs::kPanels; ++panel) {
        out[round][panel] = load(problem.out, round, panel);
        dout[round][panel] = load(gradients.dout, round, panel);
      }
    }
    // Lane i of a row's eight ends up with round i.
    float delta = 0.f;
#pragma unroll
    for (int round = 0; round < Runs::kRounds; ++round) {
      float sum = 0.f;
#pragma unroll
      for (int panel = 0; panel < Runs::kPanels; ++panel)
        sum = add_dot<kDType>(sum, out[round][panel], dout[round][panel]);
      sum = quad_sum(sum);
      sum += __shfl_xor_sync(kAllLanes, sum, 4);
      if (lane_index() % 8 == round) delta = sum;
    }
    const int row = first_row + 4 * (lane_index() % 8);
    if (lane_index() % 8 >= Runs::kRounds || row >= rows) continue;
    if (gradients.dlse.data) delta -= *gradients.dlse.at(entry, row, head);
    asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(gradients.delta.at(entry, row, head)), "f"(delta)
                 : "memory");
  }
}

FA_DEVICE float read_delta(const float* address) {
  float delta;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(delta) : "l"(address) : "memory");
  return delta;
}

// Returns whether the backward kernel may start early.
template <class Config>
bool prepare_backward(const Problem& problem, const Gradients& gradients, Opening opening, bool divides_queries,
                      const Launch& launch) {
  using Runs = DeltaRuns<Config::kHeadDimV>;
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  const Extents extents = query_extents(problem, 0);
  const int64_t pairs = int64_t{extents.entries} * extents.heads;
  const unsigned runs = checked_grid(pairs * ceil_div(extents.rows, Runs::kRows), 1);
  const int quarter = ceil_div(launch.multiprocessors, 4), wanted = ceil_div<unsigned>(runs, Runs::kWarps);
  const int64_t slots = query_slots(problem.geometry, Config::kBlockQ).count();
  const bool small = wanted <= quarter && slots <= quarter;
  if (!small) {
    opening.unknown_deltas = pairs * extents.rows;
    open_backward<Config::kBlockQ>(problem, gradients, std::exchange(opening, {}), launch);
  }
  // Where queries are divided, all of them are needed at once.
  const int blocks =
      small ? max_of<int>(wanted, slots) : min_of(wanted, divides_queries ? launch.multiprocessors : quarter);
  delta_kernel<Config::kDType, Config::kHeadDimV, Config::kBlockQ>
      <<<blocks, Runs::kThreads, 0, stream>>>(problem, gradients, runs, opening);
  check_launch("preparing the backward pass");
  return !small;
}

}  // namespace fa::sm90
