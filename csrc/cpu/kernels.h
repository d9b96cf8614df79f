// What the drivers and the kernels of each instruction set agree on.
//
// The query heads of a KV head share tiles: packed row r is query r / group_size of the group's head r % group_size.
#pragma once

#include <stddef.h>

#include "core/mask/mask.h"
#include "cpu/quant/statistics.h"

namespace fa::cpu {

constexpr int kMaxChannels = kMaxMlaHeadDim;
constexpr int kPanelRows = 64;  // packed rows that go through the GEMMs together
constexpr int kTileRows = 256;  // packed rows that share one converted copy of each block of keys
constexpr int kBlockKeys = 96;
constexpr int kMaxKeyStep = 32;  // a GEMM may round its keys outwards to multiples of this
constexpr int kLineFloats = 16;  // a cache line, and a whole number of vectors for every instruction set

// Floats from one staged row to the next: an odd number of cache lines, so that a column does not crowd into few sets.
FA_INLINE constexpr int row_pitch(int channels) { return (ceil_div(channels, kLineFloats) | 1) * kLineFloats; }

// Some packed rows of one (sequence, KV head).
struct Tile {
  Sequence sequence;
  int head_k;
  int64_t first_row;
  int rows;
};

// What one split of the keys yields for one row.
struct alignas(64) PartialRow {
  float values[kMaxChannels];
  float offset, sum;
};

// fp32 sums for dk and dv, with a row of row_pitch(head size) floats for each live key, up to a whole kMaxKeyStep.
struct KeySums {
  float* dk;
  float* dv;
};

// What a task computes of a tile's gradients: dq or not, and dk and dv for every parts-th block of keys.
struct Share {
  bool dq = true;
  int part = 0, parts = 1;

  FA_INLINE bool owns(int block) const { return block % parts == part; }
};

struct Kernels {
  int tile_rows;  // at most
  size_t forward_scratch_bytes, backward_scratch_bytes;
  // Attends to one of `splits` shares of the tile's keys. Fills `partials` if there are several, else out and lse.
  void (*forward)(const Problem&, const Tile&, int split, int splits, PartialRow* partials, void* scratch);
  // Writes out and lse from partials[split][row].
  void (*merge_splits)(const Problem&, const Tile&, int splits, const PartialRow* partials);
  // Writes the tile's delta and dq, and adds to the sums.
  void (*backward)(const Problem&, const Gradients&, const Tile&, KeySums, void* scratch);
  // Writes dk and dv from `parts` sums that lie `part_floats` apart.
  void (*store_key_sums)(const Problem&, const Gradients&, const Sequence&, int head_k, KeySums, int parts,
                         int64_t part_floats);
};

// For sequences with visible keys. `measure` fills the statistics of the tile's whole (sequence, KV head).
struct QuantizedKernels {
  size_t measure_scratch_bytes, forward_scratch_bytes, backward_scratch_bytes;
  void (*measure)(const Problem&, const Gradients* if_backward, const Tile&, const Statistics&, void* scratch);
  void (*forward)(const Problem&, const Tile&, const Statistics&, void* scratch);
  void (*backward)(const Problem&, const Gradients&, const Tile&, const Statistics&, Share, KeySums, void* scratch);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels;
// All zeros from a compiler without AMX. The second has only a backward pass.
extern const Kernels kAmxKernels, kAmxFp16Kernels;
extern const QuantizedKernels kPortableQuantizedKernels, kAvx2QuantizedKernels, kAvx512QuantizedKernels;

// The best kernels for this problem that the processor can run.
const Kernels& kernels_for(const Problem& problem);
const Kernels& backward_kernels_for(const Problem& problem);
const QuantizedKernels& quantized_kernels();

}  // namespace fa::cpu
