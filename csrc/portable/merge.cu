// Joins the parts of split keys, for the decode kernel and for the forward kernel.
//
// The blocks work out again which parts belong together. From Hopper on, they do so while that kernel still runs.
#include <cuda_runtime.h>

#include "portable/lanes.cuh"
#include "portable/merge.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 128, kWidestWarp = 64;
constexpr int kPartsAtOnce = 4, kMostSharers = 32;

// Four channels of one row, over some of its keys.
struct Part {
  Float4 sums;
  PartStatistics statistics;
};

__device__ void wait_for_parts() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Adds `parts` to this lane's `total`. All the `sharers` end with the same offset, so their totals can be summed.
__device__ __forceinline__ Part join(const Part& total, Part (&parts)[kPartsAtOnce], int sharers) {
  float top = total.statistics.offset;
#pragma unroll
  for (Part& part : parts) {
    if (part.statistics.sum == 0.f) part = {{}, {-kInfinity, 0.f}};
    top = fmaxf(top, part.statistics.offset);
  }
#pragma unroll 1
  for (int distance = 1; distance < sharers; distance *= 2) top = fmaxf(top, from_lane_xor(top, distance));
  Part joined{{}, {top, 0.f}};
#pragma unroll
  for (int i = 0; i <= kPartsAtOnce; ++i) {
    const Part& part = i < kPartsAtOnce ? parts[i] : total;
    const float weight = fast_exp2(part.statistics.offset - offset_for(top));
    joined.statistics.sum += weight * part.statistics.sum;
#pragma unroll
    for (int j = 0; j < 4; ++j) joined.sums.value[j] += weight * part.sums.value[j];
  }
  return joined;
}

// Joins all the parts of four channels of a row. An aligned run of `sharers` lanes divides them, and gets the result.
// place_of(part) is the row's place in `stored`.
template <class PlaceOf>
__device__ __forceinline__ Part gather(const Parts& stored, int count, PlaceOf place_of, int channel, int sharers) {
  const int sharer = threadIdx.x & (sharers - 1);
  const Float4* sums[kPartsAtOnce];
  const PartStatistics* statistics[kPartsAtOnce];
  const auto locate = [&](int first) {
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const int64_t place = place_of(min_of(first + i * sharers + sharer, count - 1));
      sums[i] = reinterpret_cast<const Float4*>(stored.partials + place * stored.channels + channel);
      statistics[i] = stored.statistics + place;
    }
  };
  // What follows the wait delays the whole call. Inside the loop, the compiler cannot lift it above these addresses.
  locate(0);
  Part total{{}, {-kInfinity, 0.f}};
#pragma unroll 1
  for (int first = 0;; locate(first)) {
    wait_for_parts();
    Part parts[kPartsAtOnce];
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      parts[i] = {*sums[i], *statistics[i]};
      if (first + i * sharers + sharer >= count) parts[i].statistics.sum = 0.f;
    }
    total = join(total, parts, sharers);
    if ((first += kPartsAtOnce * sharers) >= count) break;
  }
#pragma unroll 1
  for (int distance = 1; distance < sharers; distance *= 2) {
    total.statistics.sum += from_lane_xor(total.statistics.sum, distance);
#pragma unroll
    for (float& sum : total.sums.value) sum += from_lane_xor(sum, distance);
  }
  return total;
}

// The fix-up of core/schedule/split.h, on the decode kernel's grid. Every block whose range began inside a row tile
// merges an equal slice of that tile, so a block has about one tile's worth of floats to read, however many parts there
// are. For wide heads that is a lot, so their blocks are as large as a multiprocessor's registers allow.
template <DType kDType, int kBlockThreads = kThreads>
__global__ __launch_bounds__(kBlockThreads) void merge_kernel(const Problem problem, const Split split) {
  __shared__ StreamKSpace<kBlockThreads> space;
  space.measure(problem, split, split.shape, threadIdx.x, [] { __syncthreads(); });
  Fixup fixup;
  if (!StreamKRange(problem, split, split.shape, blockIdx.x, space).find_fixup(problem, split, fixup)) {
    // The first block has nothing to fix up. Its wait keeps later kernels from passing the decode kernel.
    if (blockIdx.x == 0) wait_for_parts();
    return;
  }

  // An item is four channels of a row. When the slice is short, several lanes share an item's parts.
  const int items_per_row = problem.head_dim_v / 4, items = fixup.segment.rows * items_per_row;
  const int slice = round_up(ceil_div(items, fixup.parts - 1), 2);
  const int begin = (split.heads_k.quotient(blockIdx.x) - fixup.first_worker - 1) * slice;
  const int end = min_of(begin + slice, items);
  int sharers = 1, shift = 0;
  while (sharers < kMostSharers && sharers * kPartsAtOnce < fixup.parts && 2 * sharers * slice <= kBlockThreads) {
    sharers = 1 << ++shift;
  }

  // Warps without items leave, since idle multiprocessors are given many of these blocks.
  const int first_lane = threadIdx.x / kWidestWarp * kWidestWarp;
#pragma unroll 1
  for (int first = begin; first + (first_lane >> shift) < end; first += kBlockThreads >> shift) {
    const int wanted = first + (threadIdx.x >> shift), item = min_of(wanted, end - 1);
    const int row = item / items_per_row, channel = item % items_per_row * 4;
    const RowEnd row_end(problem, fixup.segment, row);
    const auto place_of = [&](int part) {
      const int block = (fixup.first_worker + part) * problem.heads_k + fixup.segment.head_k;
      return split.slot_row(Split::slot_of(block, part == 0), row);
    };
    const Parts stored{split.statistics, split.partials, split.slot_rows, problem.head_dim_v};
    const Part total = gather(stored, fixup.parts, place_of, channel, sharers);
    if (wanted == item && (threadIdx.x & (sharers - 1)) == 0) {
      row_end.finish(total.statistics.offset, total.statistics.sum, channel == 0).store<kDType>(channel, total.sums);
    }
  }
}

// For core/schedule/forward_order.h. Each split item has an equal number of the blocks.
template <DType kDType>
__global__ __launch_bounds__(kThreads) void merge_items_kernel(const Problem problem, const ForwardOrder order) {
  const KeySplit split = order.extent().split;
  // The first block's wait keeps later kernels from passing the forward kernel.
  if (blockIdx.x == 0) wait_for_parts();
  if (split.items == 0) return;
  const int blocks_each = gridDim.x / split.items, number = blockIdx.x / blocks_each;
  if (number >= split.items) return;
  const ForwardItem item = order.whole_item(problem, number);
  const int count = order.shares_of(item, split).parts;
  if (!item.live || count == 1) return;

  // A chunk is four channels of a live row. When there are few, several lanes share a chunk's parts.
  const int queries = min_of(item.sequence.len_q - item.first_query, order.packing.queries.value);
  const int chunks_per_row = problem.head_dim_v / 4, chunks = order.packing.heads * queries * chunks_per_row;
  int shift = 0;
  while (1 << shift < kMostSharers && kPartsAtOnce << shift < count &&
         chunks << (shift + 1) <= blocks_each * kThreads) {
    ++shift;
  }
  const int at_once = kThreads >> shift;
#pragma unroll 1
  for (int first = blockIdx.x % blocks_each * at_once; first < chunks; first += blocks_each * at_once) {
    const int wanted = first + (threadIdx.x >> shift), chunk = min_of(wanted, chunks - 1);
    const int row = chunk / chunks_per_row, channel = chunk % chunks_per_row * 4;
    const int head = row / queries, query = row % queries;
    const RowEnd row_end(problem, item.sequence, item.first_query + query, item.head + head);
    const auto place_of = [&](int part) {
      return order.parts.place(part * split.items + number, head * order.packing.queries.value + query);
    };
    const Part total = gather(order.parts, count, place_of, channel, 1 << shift);
    if (wanted == chunk && (threadIdx.x & ((1 << shift) - 1)) == 0) {
      row_end.finish(total.statistics.offset, total.statistics.sum, channel == 0).store<kDType>(channel, total.sums);
    }
  }
}

#if !defined(__HIP__)
// Code for an older architecture, which a newer card may be running, lacks the wait.
bool waits_for_its_inputs(int device) {
  static thread_local int known_device = -1;
  static thread_local bool waits = false;
  if (device != known_device) {
    cudaFuncAttributes attributes;
    waits =
        cudaFuncGetAttributes(&attributes, merge_kernel<DType::kBf16>) == cudaSuccess && attributes.ptxVersion >= 90;
    known_device = device;
  }
  return waits;
}
#endif

template <class Division>
void launch_merge(void (*kernel)(Problem, Division), int64_t count, const Problem& problem, const Division& split,
                  const Launch& launch, unsigned threads = kThreads) {
  const unsigned blocks = checked_grid(count, threads);
  const auto stream = static_cast<cudaStream_t>(launch.stream);
#if defined(__HIP__)
  kernel<<<blocks, threads, 0, stream>>>(problem, split);
#else
  // Starting while the kernel before still runs hides this launch, but would take the margin's multiprocessors.
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads,      0,
                                  stream, &early_start, launch.sm_margin == 0 && waits_for_its_inputs(launch.device)};
  cudaLaunchKernelEx(&config, kernel, problem, split);
#endif
  check_launch("merging the parts of split keys");
}

}  // namespace

void merge_parts(const Problem& problem, const Split& split, const Launch& launch) {
  constexpr int kWideThreads = 768;
  const bool fp16 = problem.dtype == DType::kFp16;
  if (problem.head_dim_v > kMaxHeadDim / 2) {
    return launch_merge(fp16 ? merge_kernel<DType::kFp16, kWideThreads> : merge_kernel<DType::kBf16, kWideThreads>,
                        split.blocks(problem), problem, split, launch, kWideThreads);
  }
  launch_merge(fp16 ? merge_kernel<DType::kFp16> : merge_kernel<DType::kBf16>, split.blocks(problem), problem, split,
               launch);
}

void merge_parts(const Problem& problem, const ForwardOrder& order, const Launch& launch) {
  constexpr int kBlocksPerMultiprocessor = 8;
  const int blocks = max_of(kBlocksPerMultiprocessor * launch.multiprocessors, order.split.items);
  launch_merge(problem.dtype == DType::kFp16 ? merge_items_kernel<DType::kFp16> : merge_items_kernel<DType::kBf16>,
               blocks, problem, order, launch);
}

}  // namespace fa::portable
