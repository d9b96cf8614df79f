// Plans a boolean mask: packs it into cells of bits, and lists for each of a kernel's own tiles the ones that it meets.
#include <cuda_runtime.h>

#include <utility>

#include "core/mask/mask.h"
#include "core/variant/bias.h"
#include "host/launch.h"

namespace fa {
namespace {

constexpr int kSide = MaskCells::kSide;
constexpr int kPackThreads = 256, kPatchCells = kPackThreads / kSide, kRun = 16;
constexpr int kListThreads = 128;

// One of a mask's last two axes.
struct Axis {
  uint32_t stride;
  int length, cells;
  bool keys;

  static Axis of(uint32_t stride, int length, bool keys) {
    return {stride, length, stride ? ceil_div(length, kSide) : 1, keys};
  }
};

// The mask is read in lines, along whichever axis has the smaller stride.
struct Packing {
  MaskTensor mask;
  Geometry geometry;  // for its left padding
  int heads;
  Axis across, along;
  bool transposes;  // the lines are streamed rows, and not own rows
  int32_t* slots;
  uint64_t* bits;
};

struct alignas(kRun) Run {
  uint32_t word[kRun / 4];
};

// A bit for each byte of a line from `first` on. The last byte stands for those past the end, so that a cell at the
// edge can still be whole or hidden.
__device__ uint32_t pack_run(const char* line, const Axis& along, int first) {
  const char* start = line + int64_t{first} * along.stride;
  uint32_t bits = 0;
  if (along.stride == 1 && first + kRun <= along.length && reinterpret_cast<uintptr_t>(start) % kRun == 0) {
    const Run run = *reinterpret_cast<const Run*>(start);
#pragma unroll
    for (int index = 0; index < kRun / 4; ++index) {
      const uint32_t word = run.word[index], not_zero = (word | ((word & 0x7f7f7f7f) + 0x7f7f7f7f)) & 0x80808080;
      bits |= not_zero * 0x00204081 >> 28 << 4 * index;
    }
  } else {
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      bits |= uint32_t{line[uint64_t{along.stride} * min_of<uint32_t>(first + index, along.length - 1)] != 0} << index;
    }
  }
  return bits;
}

// A block takes 64 lines of a few cells.
__global__ __launch_bounds__(kPackThreads) void pack_cells_kernel(const Packing job) {
  constexpr int kRuns = kPatchCells * kSide / kRun, kLinesAtOnce = kPackThreads / kRuns;
  __shared__ uint64_t lines[kPatchCells][kSide];
  __shared__ uint32_t seen[kPatchCells];  // 1: a visible score; 2: a hidden one
  const int thread = threadIdx.x;
  if (blockIdx.x == 0 && thread < kFirstPartial * kSide) job.bits[thread] = thread / kSide == kWhole ? ~uint64_t{0} : 0;
  if (!job.mask.data) return;

  const uint32_t patches = ceil_div(job.along.cells, kPatchCells), strip = blockIdx.x / patches;
  const int first_cell = blockIdx.x % patches * kPatchCells, across = strip % job.across.cells;
  const int pair = strip / job.across.cells, sequence = pair / job.heads;
  const int padding = first_column(job.mask, job.geometry, sequence);
  const char* origin = job.mask.origin(sequence, pair % job.heads);
  const int run = thread % kRuns, first = first_cell * kSide + run * kRun + (job.along.keys ? padding : 0);
  uint32_t packed[kSide / kLinesAtOnce];
#pragma unroll
  for (int round = 0; round < kSide / kLinesAtOnce; ++round) {
    const int line = across * kSide + round * kLinesAtOnce + thread / kRuns + (job.across.keys ? padding : 0);
    packed[round] =
        pack_run(origin + int64_t{min_of(line, job.across.length - 1)} * job.across.stride, job.along, first);
  }
#pragma unroll
  for (int round = 0; round < kSide / kLinesAtOnce; ++round) {
    const uint16_t part = packed[round];
    char* line = reinterpret_cast<char*>(&lines[run / 4][round * kLinesAtOnce + thread / kRuns]);
    *reinterpret_cast<uint16_t*>(line + run % 4 * sizeof(part)) = part;
  }
  if (thread < kPatchCells) seen[thread] = 0;
  __syncthreads();

  const int cell = thread / kSide, row = thread % kSide, along = first_cell + cell;
  uint64_t bits = lines[cell][row];
  const auto kind_of = [](uint64_t line) { return uint32_t{line != 0} | uint32_t{~line != 0} << 1; };
  if (row == 0 || kind_of(bits) != kind_of(lines[cell][0])) atomicOr(&seen[cell], kind_of(bits));
  __syncthreads();
  if (along >= job.along.cells) return;

  const int number = job.transposes ? (pair * job.along.cells + along) * job.across.cells + across
                                    : (pair * job.across.cells + across) * job.along.cells + along;
  const int slot = seen[cell] == 1 ? kWhole : seen[cell] == 2 ? kHidden : kFirstPartial + number;
  if (row == 0) job.slots[number] = slot;
  if (slot < kFirstPartial) return;
  if (job.transposes) {
    const uint32_t* halves = reinterpret_cast<const uint32_t*>(lines[cell]) + row / 32;
    uint32_t words[2] = {};
#pragma unroll
    for (int line = 0; line < kSide; ++line) words[line / 32] |= (halves[2 * line] >> row % 32 & 1) << line % 32;
    bits = uint64_t{words[1]} << 32 | words[0];
  }
  job.bits[int64_t{slot} * kSide + row] = bits;
}

// Cuts a table of blocks into one of cells. `partial` holds the cells of the partial blocks, as its batch.
__global__ __launch_bounds__(kPackThreads) void cut_blocks_kernel(const BlockMask blocks, const MaskCells partial,
                                                                  const bool owns_keys, const int heads,
                                                                  const MaskCells cells, const uint32_t count) {
  const uint32_t number = blockIdx.x * kPackThreads + threadIdx.x;
  if (number >= count) return;
  const uint32_t strip = number / cells.own_stride, pair = strip / (cells.last_own + 1);
  const int own = strip % (cells.last_own + 1), streamed = number % cells.own_stride;
  const int down = blocks.partial.queries / kSide, across = blocks.partial.columns / kSide;
  const int row = owns_keys ? streamed : own, column = owns_keys ? own : streamed;
  int slot = blocks.entry(pair / heads, pair % heads, row / down, column / across);
  if (slot >= kFirstPartial) {
    slot = partial.slots[(slot - kFirstPartial) * partial.batch_stride +
                         min_of(own % (owns_keys ? across : down), partial.last_own) * partial.own_stride +
                         min_of(streamed % (owns_keys ? down : across), partial.last_streamed)];
  }
  const_cast<int32_t*>(cells.slots)[number] = slot;
}

// kHidden, kWhole, or else kFirstPartial.
__device__ int state_of(const MaskCells& cells, const int32_t* slots, const MaskTiling& tiling, int own, int streamed) {
  const auto cells_of = [](int tile, int rows, int last) {
    return Interval{min_of(tile * rows / kSide, last), min_of(((tile + 1) * rows - 1) / kSide, last) + 1};
  };
  const Interval down = cells_of(own, tiling.own_rows, cells.last_own);
  const Interval across = cells_of(streamed, tiling.streamed_rows, cells.last_streamed);
  bool visible = false, whole = true;
  for (int head = 0; head < tiling.heads_together; ++head, slots += cells.head_stride) {
    for (int64_t row = down.begin; row < down.end; ++row) {
      for (int64_t column = across.begin; column < across.end; ++column) {
        const int slot = slots[row * cells.own_stride + column * cells.streamed_stride];
        visible |= slot != kHidden;
        whole &= slot == kWhole;
      }
    }
  }
  return whole ? kWhole : visible ? kFirstPartial : kHidden;
}

// A block for each list, and a thread for each streamed tile.
__global__ __launch_bounds__(kListThreads) void list_tiles_kernel(const MaskCells cells, const MaskTiling tiling,
                                                                  const int groups, const int own_tiles,
                                                                  const int tiles, int32_t* lists) {
  constexpr int kWords = kListThreads / 32;
  __shared__ uint32_t listed[kWords];
  const int thread = threadIdx.x, pair = blockIdx.x / own_tiles;
  const int32_t* slots =
      cells.slots + pair / groups * cells.batch_stride + pair % groups * tiling.heads_together * cells.head_stride;
  int32_t* before = lists + blockIdx.x * (2 * int64_t{tiles} + 1);
  int count = 0;
  for (int first = 0; first <= tiles; first += kListThreads) {
    const int tile = first + thread;
    const int state = tile < tiles ? state_of(cells, slots, tiling, blockIdx.x % own_tiles, tile) : kHidden;
    if (thread < kWords) listed[thread] = 0;
    __syncthreads();
    if (state != kHidden) atomicOr(&listed[thread / 32], 1u << thread % 32);
    __syncthreads();
    int rank = count + __popc(listed[thread / 32] & ((1u << thread % 32) - 1));
    for (int word = 0; word < kWords; ++word) {
      if (word < thread / 32) rank += __popc(listed[word]);
      count += __popc(listed[word]);
    }
    if (tile <= tiles) before[tile] = rank;
    if (state != kHidden) before[tiles + 1 + rank] = 2 * tile + (state != kWhole);
    __syncthreads();
  }
}

template <class Element>
Element* allocate(int64_t count, const Launch& launch) {
  return static_cast<Element*>(launch.workspace->allocate(count * sizeof(Element)));
}

// Without its pointers. An axis of one entry broadcasts.
MaskCells cells_for(int batch, int heads, int own, int streamed) {
  const int64_t head_stride = int64_t{own} * streamed;
  return {nullptr, nullptr,     batch > 1 ? heads * head_stride : 0, heads > 1 ? head_stride : 0, streamed, 1,
          own - 1, streamed - 1};
}

// Slots and the numbers of cells are 32 bits wide.
int64_t checked_count(int batch, int heads, const MaskCells& cells) {
  return checked_grid(int64_t{batch} * heads * (cells.last_own + 1) * cells.own_stride + kFirstPartial, 1) -
         kFirstPartial;
}

MaskCells pack_cells(const MaskTensor& mask, const Geometry& geometry, int batch, int heads, Streams streams,
                     const Launch& launch) {
  const Axis queries = Axis::of(mask.query_stride, mask.queries, false);
  const Axis keys = Axis::of(mask.column_stride, mask.columns, true);
  const bool along_keys = queries.stride != 1 || keys.stride == 1, streams_keys = streams == Streams::kKeys;
  MaskCells cells =
      cells_for(batch, heads, (streams_keys ? queries : keys).cells, (streams_keys ? keys : queries).cells);
  const int64_t count = checked_count(batch, heads, cells);
  // One allocation holds the bits, and then the slots.
  uint64_t* bits = allocate<uint64_t>((kFirstPartial + count) * kSide + ceil_div<int64_t>(count, 2), launch);
  int32_t* slots = reinterpret_cast<int32_t*>(bits + (kFirstPartial + count) * kSide);
  const Packing job{
      mask,  geometry, heads, along_keys ? queries : keys, along_keys ? keys : queries, along_keys != streams_keys,
      slots, bits};
  const int64_t blocks = int64_t{batch} * heads * job.across.cells * ceil_div(job.along.cells, kPatchCells);
  const unsigned grid = checked_grid(max_of<int64_t>(blocks, 1), kPackThreads);
  pack_cells_kernel<<<grid, kPackThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(job);
  check_launch("packing the mask");
  cells.slots = slots;
  cells.bits = bits;
  return cells;
}

MaskCells cut_blocks(const Problem& problem, Streams streams, const Launch& launch) {
  const BlockMask& blocks = problem.block_mask;
  const Geometry& geometry = problem.geometry;
  const MaskCells partial = pack_cells(blocks.partial, {}, blocks.partial_count, 1, streams, launch);
  const bool owns_keys = streams == Streams::kQueries;
  const int batch = blocks.batch_stride ? geometry.batch : 1, heads = blocks.head_stride ? problem.heads : 1;
  const int down = ceil_div(geometry.rows_q, kSide), across = ceil_div(geometry.rows_k, kSide);
  MaskCells cells = cells_for(batch, heads, owns_keys ? across : down, owns_keys ? down : across);
  const int64_t count = checked_count(batch, heads, cells);
  cells.slots = allocate<int32_t>(count, launch);
  cells.bits = partial.bits;
  const unsigned grid = checked_grid(ceil_div<int64_t>(count, kPackThreads), kPackThreads);
  cut_blocks_kernel<<<grid, kPackThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(blocks, partial, owns_keys,
                                                                                         heads, cells, count);
  check_launch("cutting the mask's blocks");
  return cells;
}

TileLists list_tiles(const Problem& problem, MaskTiling tiling, const MaskCells& cells, const Launch& launch) {
  const Geometry& geometry = problem.geometry;
  const bool streams_keys = tiling.streams == Streams::kKeys;
  if (!cells.head_stride) tiling.heads_together = 1;
  const int batch = cells.batch_stride ? geometry.batch : 1;
  const int groups = cells.head_stride ? problem.heads / tiling.heads_together : 1;
  const int own_tiles =
      cells.last_own ? ceil_div(streams_keys ? geometry.rows_q : geometry.rows_k, tiling.own_rows) : 1;
  const int tiles = ceil_div(streams_keys ? geometry.rows_k : geometry.rows_q, tiling.streamed_rows);
  const int64_t size = 2 * int64_t{tiles} + 1, count = int64_t{batch} * groups * own_tiles;
  int32_t* lists = allocate<int32_t>(count * size, launch);
  list_tiles_kernel<<<checked_grid(count, kListThreads), kListThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(
      cells, tiling, groups, own_tiles, tiles, lists);
  check_launch("listing the mask's tiles");
  return {lists, batch > 1 ? size * own_tiles * groups : 0, groups > 1 ? size * own_tiles : 0, own_tiles > 1 ? size : 0,
          tiles, Divisor::of(tiling.heads_together)};
}

}  // namespace

MaskPlan plan_mask(const Problem& problem, const MaskTiling& tiling, const Launch& launch) {
  if (!problem.has_boolean_mask()) return {};
  const MaskTensor& mask = problem.mask;
  const Geometry& geometry = problem.geometry;
  const MaskCells cells = problem.block_mask.table
                              ? cut_blocks(problem, tiling.streams, launch)
                              : pack_cells(mask, geometry, mask.batch_stride || geometry.leftpad_k ? geometry.batch : 1,
                                           mask.head_stride ? problem.heads : 1, tiling.streams, launch);
  return {list_tiles(problem, tiling, cells, launch), cells};
}

TileLists opposite_lists(const Problem& problem, const MaskTiling& tiling, const MaskCells& cells,
                         const Launch& launch) {
  if (!cells.slots) return {};
  MaskCells turned = cells;
  std::swap(turned.own_stride, turned.streamed_stride);
  std::swap(turned.last_own, turned.last_streamed);
  const Streams streams = tiling.streams == Streams::kKeys ? Streams::kQueries : Streams::kKeys;
  return list_tiles(problem, {streams, tiling.streamed_rows, tiling.own_rows, tiling.heads_together}, turned, launch);
}

}  // namespace fa
