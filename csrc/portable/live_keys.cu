#include <cuda_runtime.h>

#include "core/sequence.h"
#include "portable/live_keys.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kTileKeys = 64;
constexpr int kBlocksPerMultiprocessor = 8;
// However large the batch, one long sequence in it gets this many blocks.
constexpr int kLeastBlocksPerSequence = 16;

template <class Unit>
struct alignas(16) Chunk {
  static constexpr int kUnits = 16 / sizeof(Unit);
  Unit unit[kUnits];
};

__device__ KeyPlace new_place(const LiveKeys& job, const Sequence& sequence, int key, KeyPlace old_place) {
  const Geometry& geometry = job.geometry;
  if (!geometry.block_table) return {sequence.index, old_place.row};
  if (!job.new_table) return old_place;
  const int slot = (sequence.begin_k + key) / geometry.page_size;
  return {static_cast<int>(sequence.index * geometry.block_table_stride + slot), old_place.row};
}

// A sequence's blocks take turns at its (tile of keys, head) pairs, and a thread writes one chunk at a time.
template <class Unit>
__global__ __launch_bounds__(kThreads) void copy_live_keys_kernel(const LiveKeys job, const int blocks_per_sequence) {
  const bool keys = blockIdx.y == 0;
  const LiveRows rows = keys ? job.rows[0] : job.rows[1];
  const Sequence sequence = locate_sequence(job.geometry, blockIdx.x / blocks_per_sequence);
  const int64_t pairs = int64_t{ceil_div(sequence.len_k, kTileKeys)} * job.heads;
  for (int64_t pair = blockIdx.x % blocks_per_sequence; pair < pairs; pair += blocks_per_sequence) {
    const int first_key = static_cast<int>(pair / job.heads) * kTileKeys, head = static_cast<int>(pair % job.heads);
    const int items = min_of(sequence.len_k - first_key, kTileKeys) * rows.chunks;
    for (int item = threadIdx.x; item < items; item += kThreads) {
      const int key = first_key + item / rows.chunks, column = item % rows.chunks;
      const KeyPlace from = locate_key(job.geometry, sequence, key), to = new_place(job, sequence, key, from);
      const char* source = rows.from.at<char>(from.batch, from.row, head);
      Chunk<Unit> chunk;
#pragma unroll
      for (int i = 0; i < Chunk<Unit>::kUnits; ++i) {
        const int unit = column * Chunk<Unit>::kUnits + i;
        chunk.unit[i] = unit < rows.units ? *reinterpret_cast<const Unit*>(source + unit * rows.unit_stride) : 0;
      }
      reinterpret_cast<Chunk<Unit>*>(rows.to.at<char>(to.batch, to.row, head))[column] = chunk;
      const bool opens_page = to.row == 0 || key == 0;
      if (job.new_table && keys && head == 0 && column == 0 && opens_page) job.new_table[to.batch] = to.batch;
    }
  }
}

}  // namespace

void copy_live_keys(const LiveKeys& job, const Launch& launch) {
  const int batch = job.geometry.batch;
  const int64_t most_pairs = int64_t{ceil_div(job.geometry.rows_k, kTileKeys)} * job.heads;
  const int wanted = max_of(launch.multiprocessors * kBlocksPerMultiprocessor / (2 * batch), kLeastBlocksPerSequence);
  const int blocks = static_cast<int>(min_of<int64_t>(wanted, most_pairs));
  const dim3 grid(checked_grid(int64_t{batch} * blocks, kThreads), 2);
  const auto kernel = job.unit_bytes == 8   ? copy_live_keys_kernel<uint64_t>
                      : job.unit_bytes == 4 ? copy_live_keys_kernel<uint32_t>
                      : job.unit_bytes == 2 ? copy_live_keys_kernel<uint16_t>
                                            : copy_live_keys_kernel<uint8_t>;
  kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(job, blocks);
  check_launch("copying the cache's live keys");
}

}  // namespace fa::portable
