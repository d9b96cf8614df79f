// The quantizer's kernels and their launches. Widths, dtypes and schemes are run-time values, except for strips.
#include "portable/quantizer/backward.cuh"
#include "portable/quantizer/forward.cuh"
#if !defined(__HIP__)
#include "portable/quantizer/strip_slots.cuh"
#endif

namespace fa::portable {
namespace {

constexpr int kLayoutThreads = 256;
// At the widest, this leaves a thread 128 registers.
constexpr int kResidentBlocks = 2;

__global__ __launch_bounds__(kStatisticsThreads,
                             kResidentBlocks) void gather_statistics_kernel(FA_PARAMETER Quantizer quantizer,
                                                                            FA_PARAMETER Sweep sweep) {
  if constexpr (kCardHasFp8) gather_part(quantizer, sweep);
}

__global__ __launch_bounds__(kMaxWidth,
                             kResidentBlocks) void quantize_forward_kernel(FA_PARAMETER Quantizer quantizer,
                                                                           FA_PARAMETER Sweep sweep,
                                                                           FA_PARAMETER ForwardOperands operands) {
  if constexpr (kCardHasFp8) {
    with_forward_tile(quantizer, sweep, operands, BlockPlace(sweep, kBlocksPerSlot),
                      [&](const Work& work, const Tile& tile) {
                        quantize_tiles(quantizer, sweep.stretches[work.operand].source, operands, work, tile);
                      });
  }
}

#if !defined(__HIP__)
template <DType kDType, Scheme kScheme>
__global__ __launch_bounds__(kStripWidth, 2 * kResidentBlocks) void quantize_forward_strips_kernel(
    FA_PARAMETER Quantizer quantizer, FA_PARAMETER Sweep sweep, FA_PARAMETER ForwardOperands operands) {
  if constexpr (kCardHasFp8) {
    with_forward_tile(quantizer, sweep, operands, BlockPlace(sweep, 1), [&](const Work& work, const Tile& tile) {
      quantize_forward_slot<kDType, kScheme>(quantizer, sweep.stretches[work.operand].source, operands, work,
                                             tile.operand_row - tile.first_row);
    });
  }
}

template <DType kDType>
auto forward_strips_kernel(Scheme scheme) {
  return scheme == Scheme::kFp8 ? quantize_forward_strips_kernel<kDType, Scheme::kFp8>
                                : quantize_forward_strips_kernel<kDType, Scheme::kSage>;
}

template <DType kDType>
__global__ __launch_bounds__(kStripWidth, 2 * kResidentBlocks) void quantize_backward_strips_kernel(
    FA_PARAMETER Quantizer quantizer, FA_PARAMETER Sweep sweep, FA_PARAMETER Gradients gradients,
    FA_PARAMETER BackwardOperands operands) {
  if constexpr (kCardHasFp8) {
    with_backward_work(quantizer, sweep, 1, [&](const Work& work, const Source& source, int first_row) {
      quantize_backward_slot<kDType>(quantizer, source, gradients, operands, work, first_row);
    });
  }
}
#endif

__global__ __launch_bounds__(kMaxWidth) void rearrange_fp8_kernel(FA_PARAMETER Quantizer quantizer,
                                                                  FA_PARAMETER Sweep sweep,
                                                                  FA_PARAMETER ForwardOperands operands) {
  if constexpr (kCardHasFp8) {
    const BlockPlace place(sweep, kTilesPerSlot);
    if (operands.in_place && place.operand == kQueries) return store_unit_terms(operands, place);
    with_forward_tile(quantizer, sweep, operands, place, [&](const Work& work, const Tile& tile) {
      rearrange_fp8_tile(quantizer, sweep.stretches[work.operand].source, operands, work, tile);
    });
  }
}

__global__ __launch_bounds__(kMaxWidth,
                             kResidentBlocks) void quantize_backward_kernel(FA_PARAMETER Quantizer quantizer,
                                                                            FA_PARAMETER Sweep sweep,
                                                                            FA_PARAMETER Gradients gradients,
                                                                            FA_PARAMETER BackwardOperands operands) {
  if constexpr (kCardHasFp8) quantize_backward_tile(quantizer, sweep, gradients, operands);
}

// One block. Each thread takes a run of requests, and adds up the rows of the runs before its own.
__global__ __launch_bounds__(kLayoutThreads) void lay_out_round_kernel(FA_PARAMETER Quantizer quantizer,
                                                                       FA_PARAMETER PagedRound round) {
  __shared__ int64_t rows_of_run[kLayoutThreads];
  const Geometry& geometry = quantizer.problem.geometry;
  const int thread = threadIdx.x, run = ceil_div(geometry.batch, kLayoutThreads);
  const int begin = thread * run, end = min_of(begin + run, geometry.batch);
  const auto rows_of = [&](const Sequence& request) {
    return left_to_decode(quantizer.problem, request.index, request) ? 0 : round_up(request.len_k, kOperandRows);
  };

  int64_t total = 0;
#pragma unroll 1
  for (int index = begin; index < end; ++index) total += rows_of(locate_sequence(geometry, index));
  rows_of_run[thread] = total;
  __syncthreads();

  int64_t start = -int64_t{round.number} * round.stride;
  if (begin < end) {
    for (int earlier = 0; earlier < thread; ++earlier) start += rows_of_run[earlier];
  }
  if (thread == 0) round.boundaries[0] = 0;
#pragma unroll 1
  for (int index = begin; index < end; ++index) {
    const Sequence request = locate_sequence(geometry, index);
    const int rows = rows_of(request);
    const bool here = start >= 0 && start < round.stride;
    // The first round serves the requests that need no rows.
    round.first_rows[index] = rows == 0 ? (round.number == 0 ? 0 : -1) : here ? static_cast<int>(start) : -1;
    start += rows;
    round.boundaries[index + 1] = static_cast<int>(clamp_to<int64_t>(start, 0, round.rows));
  }
}

cudaStream_t stream_of(const Launch& launch) { return static_cast<cudaStream_t>(launch.stream); }

template <class Kernel, class... Operands>
void launch_over_tiles(Kernel kernel, const Quantizer& quantizer, const Sweep& sweep, const Launch& launch,
                       const Operands&... operands) {
  if (sweep.blocks == 0) return;
  const int width = quantizer.width;
  const unsigned blocks = checked_grid(sweep.blocks, width);
  kernel<<<blocks, width, Tile::shared_bytes(width), stream_of(launch)>>>(quantizer, sweep, operands...);
  check_launch("quantizing");
}

Sweep forward_sweep(const Quantizer& quantizer, const ForwardOperands& operands, const PagedRound* round,
                    int blocks_each) {
  const Geometry& geometry = quantizer.problem.geometry;
  const TileSlots keys = round ? TileSlots{round->boundaries, geometry.batch, round->rows, kOperandRows}
                               : key_slots(geometry, kOperandRows);
  Sweep sweep{};
  if (!operands.in_place) sweep.add(kKeys, quantizer, keys, blocks_each);
  sweep.add(kValues, quantizer, keys, blocks_each);
  if (!round || round->number == 0) sweep.add(kQueries, quantizer, query_slots(geometry, kOperandRows), blocks_each);
  return sweep;
}

}  // namespace

void gather_statistics(Quantizer& quantizer, WantedStatistics wanted, const Launch& launch) {
  const Geometry& geometry = quantizer.problem.geometry;
  const TileSlots keys =
      part_slots(geometry.block_table ? nullptr : geometry.cu_seqlens_k, geometry.batch, quantizer.longest_k);
  Sweep sweep{};
  const auto add = [&](Operand operand, const TileSlots& slots) {
    const int64_t earlier = sweep.blocks;
    sweep.add(operand, quantizer, slots, 1);
    const size_t bytes = (sweep.blocks - earlier) * quantizer.width * sizeof(float);
    return Statistic{static_cast<float*>(launch.workspace->allocate(bytes)), slots};
  };
  quantizer.k_sum = wanted.k_sum ? add(kKeys, keys) : Statistic{nullptr, keys};
  quantizer.v_amax = wanted.v_amax ? add(kValues, keys) : Statistic{nullptr, keys};
  const TileSlots queries = part_slots(geometry.cu_seqlens_q, geometry.batch, geometry.rows_q);
  quantizer.q_sum = wanted.q_sum ? add(kQueries, queries) : Statistic{nullptr, queries};
  if (sweep.blocks == 0) return;
  const unsigned blocks = checked_grid(sweep.blocks, kStatisticsThreads);
  gather_statistics_kernel<<<blocks, kStatisticsThreads, 0, stream_of(launch)>>>(quantizer, sweep);
  check_launch("gathering the quantizer's statistics");
}

void lay_out_round(const Quantizer& quantizer, const PagedRound& round, const Launch& launch) {
  lay_out_round_kernel<<<1, kLayoutThreads, 0, stream_of(launch)>>>(quantizer, round);
  check_launch("laying out paged keys");
}

void quantize_forward(const Quantizer& quantizer, const ForwardOperands& operands, const PagedRound* round,
                      const Launch& launch) {
  auto kernel = quantize_forward_kernel;
#if !defined(__HIP__)
  if (quantizes_in_strips(quantizer)) {
    kernel = quantizer.q_dtype == DType::kBf16 ? forward_strips_kernel<DType::kBf16>(operands.format.scheme)
                                               : forward_strips_kernel<DType::kFp16>(operands.format.scheme);
  }
#endif
  launch_over_tiles(kernel, quantizer, forward_sweep(quantizer, operands, round, kBlocksPerSlot), launch, operands);
}

void rearrange_fp8(const Quantizer& quantizer, const ForwardOperands& operands, const PagedRound* round,
                   const Launch& launch) {
  launch_over_tiles(rearrange_fp8_kernel, quantizer, forward_sweep(quantizer, operands, round, kTilesPerSlot), launch,
                    operands);
}

void quantize_backward(const Quantizer& quantizer, const Gradients& gradients, const BackwardOperands& operands,
                       const Launch& launch) {
  const Problem& problem = quantizer.problem;
  const TileSlots keys = key_slots(problem.geometry, kOperandRows),
                  queries = query_slots(problem.geometry, kOperandRows);
  auto kernel = quantize_backward_kernel;
  int blocks_each = kTilesPerSlot;
#if !defined(__HIP__)
  if (quantizes_in_strips(quantizer)) {
    kernel = quantizer.q_dtype == DType::kBf16 ? quantize_backward_strips_kernel<DType::kBf16>
                                               : quantize_backward_strips_kernel<DType::kFp16>;
    blocks_each = 1;
  }
#endif
  Sweep sweep{};
  sweep.add(kKeys, quantizer, keys, blocks_each);
  sweep.add(kValues, quantizer, keys, blocks_each);
  sweep.add(kQueries, quantizer, queries, blocks_each);
  sweep.add(kDout, Source::of(gradients.dout, problem.dtype, problem.head_dim_v), queries, problem.heads, blocks_each);
  launch_over_tiles(kernel, quantizer, sweep, launch, gradients, operands);
}

}  // namespace fa::portable
