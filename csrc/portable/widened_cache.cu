#include <cuda_runtime.h>

#include "core/mask/mask.h"
#include "core/quant/fp8.h"
#include "portable/widened_cache.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 6;
constexpr int kRowLanes = 32, kChunkChannels = 8, kChunksAtOnce = 4;

struct alignas(16) WideChunk {
  uint32_t pair[kChunkChannels / 2];
};

// The keys from `first` on are copied, and those before `first_seen` become zeros. Dropping whole chunks from the
// start of a sequence changes no mask, since queries are aligned to its end.
struct CopiedKeys {
  int first, first_seen;

  __device__ CopiedKeys(const Window& window, const Sequence& sequence) {
    first_seen = Mask(window, sequence).keys_of(0).begin;
    first = window.chunks.used() ? window.chunks.start_of(first_seen) : first_seen;
  }
};

// One block. Each thread takes a run of requests, and adds up the rows of the runs before its own.
__global__ __launch_bounds__(kThreads) void lay_out_copies_kernel(const Problem problem, const WidenedCache wide) {
  __shared__ int64_t rows_of_run[kThreads];
  const Geometry& geometry = problem.geometry;
  const int thread = threadIdx.x, run = ceil_div(geometry.batch, kThreads);
  const int begin = thread * run, end = min_of(begin + run, geometry.batch);
  const auto rows_of = [&](const Sequence& request) {
    const int rows = request.len_k - CopiedKeys(problem.window, request).first;
    return left_to_decode(problem, request.index, request) || rows > wide.rows ? 0 : rows;
  };

  int64_t rows = 0;
#pragma unroll 1
  for (int index = begin; index < end; ++index) rows += rows_of(locate_sequence(geometry, index));
  rows_of_run[thread] = rows;
  __syncthreads();

  int64_t start = 0;
  for (int earlier = 0; earlier < thread && begin < end; ++earlier) start += rows_of_run[earlier];
  if (thread == 0) wide.boundaries[0] = 0;
#pragma unroll 1
  for (int index = begin; index < end; ++index) {
    const Sequence request = locate_sequence(geometry, index);
    start += rows_of(request);
    const bool copied = start <= wide.rows && (rows_of(request) > 0 || request.len_k == 0);
    wide.copied_q[index] = copied ? request.len_q : 0;
    wide.not_copied_q[index] = copied ? 0 : request.len_q;
    wide.boundaries[index + 1] = static_cast<int>(min_of<int64_t>(start, wide.rows));
  }
}

// Each block takes an equal run of the copies' rows, and kRowLanes threads take all the heads of one row.
__global__ __launch_bounds__(kThreads) void widen_cache_kernel(const Problem problem, const WidenedCache wide,
                                                               const Divisor chunks_per_head) {
  __shared__ uint16_t widened[kThreads];
  const float value = widen_fp8(problem.kv_dtype, threadIdx.x);
  widened[threadIdx.x] = problem.dtype == DType::kFp16 ? narrow<DType::kFp16>(value) : narrow<DType::kBf16>(value);
  __syncthreads();

  const Geometry& geometry = problem.geometry;
  constexpr int kRowsAtOnce = kThreads / kRowLanes;
  const int all = wide.boundaries[geometry.batch], each = round_up<int>(ceil_div<int>(all, gridDim.x), kRowsAtOnce);
  const int end = min_of<int>((blockIdx.x + 1) * each, all), chunks = problem.heads_k * chunks_per_head.value;
  for (int row = blockIdx.x * each + threadIdx.x / kRowLanes; row < end;) {
    int number = 0;
    for (int past = geometry.batch; past - number > 1;) {
      const int middle = (number + past) / 2;
      (wide.boundaries[middle] <= row ? number : past) = middle;
    }
    const Sequence request = locate_sequence(geometry, number);
    const CopiedKeys keys(problem.window, request);
    const int shift = keys.first - wide.boundaries[number], last = min_of(wide.boundaries[number + 1], end);
#pragma unroll 1
    for (; row < last; row += kRowsAtOnce) {
      const bool seen = row + shift >= keys.first_seen;
      const KeyPlace from = seen ? locate_key(geometry, request, row + shift) : KeyPlace{};
      const uint8_t* const sources[] = {problem.k.at<uint8_t>(from.batch, from.row, 0),
                                        problem.v.at<uint8_t>(from.batch, from.row, 0)};
#pragma unroll 1
      for (int first = threadIdx.x % kRowLanes; first < chunks; first += kChunksAtOnce * kRowLanes) {
        uint64_t bytes[kChunksAtOnce];
        uint16_t* targets[kChunksAtOnce];
#pragma unroll
        for (int i = 0; i < kChunksAtOnce; ++i) {
          const int chunk = min_of(first + i * kRowLanes, chunks - 1), head = chunks_per_head.quotient(chunk);
          const int channel = chunks_per_head.remainder(chunk) * kChunkChannels, of_v = channel - problem.head_dim;
          const uint8_t* source = of_v < 0 ? sources[0] + head * problem.k.head_stride + channel
                                           : sources[1] + head * problem.v.head_stride + of_v;
          targets[i] =
              of_v < 0 ? wide.k.at<uint16_t>(0, row, head) + channel : wide.v.at<uint16_t>(0, row, head) + of_v;
          bytes[i] = seen ? *reinterpret_cast<const uint64_t*>(source) : 0;
        }
#pragma unroll
        for (int i = 0; i < kChunksAtOnce; ++i) {
          WideChunk chunk;
#pragma unroll
          for (int j = 0; j < kChunkChannels / 2; ++j) {
            chunk.pair[j] = widened[bytes[i] >> 16 * j & 0xff] | uint32_t{widened[bytes[i] >> (16 * j + 8) & 0xff]}
                                                                     << 16;
          }
          if (first + i * kRowLanes < chunks) *reinterpret_cast<WideChunk*>(targets[i]) = chunk;
        }
      }
    }
  }
}

}  // namespace

void widen_cache(const Problem& problem, const WidenedCache& wide, const Launch& launch) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  lay_out_copies_kernel<<<1, kThreads, 0, stream>>>(problem, wide);
  const int blocks =
      min_of(launch.multiprocessors * kBlocksPerMultiprocessor, ceil_div(wide.rows, kThreads / kRowLanes));
  const Divisor chunks_per_head = Divisor::of((problem.head_dim + problem.head_dim_v) / kChunkChannels);
  widen_cache_kernel<<<blocks, kThreads, 0, stream>>>(problem, wide, chunks_per_head);
  check_launch("widening the cache's live keys");
}

}  // namespace fa::portable
