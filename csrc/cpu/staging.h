// Copies rows of the tensors into a thread's scratch memory, in the operands' format.
#pragma once

#include "core/mask/tile_walk.h"
#include "cpu/simd/operands.h"

namespace fa::cpu {
namespace {

constexpr int kMaxPitch = row_pitch(kMaxChannels);

template <int kKeys>
using KeyWalk = TileWalk<Streams::kKeys, kKeys>;

// Where one packed row lies.
struct QueryRow {
  int query, head;

  FA_INLINE char* in(const Strided& tensor, DType dtype, const Sequence& sequence) const {
    return row_at(tensor, dtype, sequence.batch_q, sequence.begin_q + query, head);
  }
  FA_INLINE float* in(const RowValues& values, const Sequence& sequence) const {
    return values.at(sequence.batch_q, sequence.begin_q + query, head);
  }
};

FA_INLINE QueryRow query_row(const Problem& problem, const Tile& tile, int row) {
  const int group = problem.group_size();
  const int64_t packed = tile.first_row + row;
  return {static_cast<int>(packed / group), tile.head_k * group + static_cast<int>(packed % group)};
}

// The keys that some row of a tile sees.
inline Interval keys_of_tile(const Problem& problem, const Tile& tile) {
  const int first = query_row(problem, tile, 0).query;
  return Mask(problem.window, tile.sequence)
      .keys_of_any(first, query_row(problem, tile, tile.rows - 1).query - first + 1);
}

// Rows that lie far apart defeat the processor's own prefetching.
constexpr int kPrefetchRows = 12;

// Into the second cache.
FA_INLINE void prefetch_line(const char* at) { __builtin_prefetch(at, 0, 2); }

FA_INLINE void prefetch(const char* row, int bytes) {
  for (int done = 0; done < bytes; done += kLineFloats * sizeof(float)) prefetch_line(row + done);
  prefetch_line(row + bytes - 1);
}

struct KeyRows {
  const char *k, *v;
};

FA_INLINE KeyRows key_rows(const Problem& problem, const Tile& tile, int key) {
  const KeyPlace place = locate_key(problem.geometry, tile.sequence, key);
  return {row_at(problem.k, problem.kv_dtype, place.batch, place.row, tile.head_k),
          row_at(problem.v, problem.kv_dtype, place.batch, place.row, tile.head_k)};
}

// Some keys of one block. Blocks start at multiples of kKeys, whatever the tile.
template <class Operands, int kKeys>
struct BlockOfKeys {
  Interval keys;  // those held, from row 0 on

  // A step of a GEMM must hold the same keys in every tile. The keys that this adds are masked.
  FA_INLINE static Interval aligned(Interval keys) {
    return {keys.begin - keys.begin % Operands::kKeyStep, round_up(keys.end, Operands::kKeyStep)};
  }
  FA_INLINE static Interval within(int block, Interval wanted) {
    return wanted.overlap({block * kKeys, (block + 1) * kKeys});
  }

  // Sets `keys`, and finds their rows and `beyond` more. No key outside `wanted` may be read: those get `absent`.
  FA_INLINE void locate(const Problem& problem, const Tile& tile, int block, Interval wanted, int beyond,
                        const char* absent, KeyRows* rows) {
    const Interval held = keys = aligned(within(block, wanted));
    for (int key = held.begin; key < held.end + beyond; ++key) {
      *rows = wanted.contains(key) ? key_rows(problem, tile, key) : KeyRows{absent, absent};
      if (problem.latent && wanted.contains(key) && key < held.end) rows->k = join(problem, *rows, key - held.begin);
      ++rows;
    }
  }

 private:
  // With qv, a whole key is its value followed by its row of K.
  const char* join(const Problem& problem, KeyRows parts, int row) {
    const int bytes = element_bytes(problem.kv_dtype), value_bytes = problem.head_dim_v * bytes;
    char* key = joined_ + row * problem.head_dim * bytes;
    memcpy(key, parts.v, value_bytes);
    memcpy(key + value_bytes, parts.k, problem.head_dim * bytes - value_bytes);
    return key;
  }

  char joined_[kKeys * kMaxChannels * sizeof(float)];
};

// A block's rows of K and of V, by column. Rows that are not wanted hold zeros.
template <class Operands>
struct KeyBlock : BlockOfKeys<Operands, kBlockKeys> {
  alignas(64) float k[kBlockKeys * kMaxPitch];
  alignas(64) float v[kBlockKeys * kMaxPitch];

  void stage(const Problem& problem, const Tile& tile, int block, Interval wanted) {
    const DType dtype = problem.kv_dtype;
    const int dim = problem.head_dim, dim_v = problem.head_dim_v;
    KeyRows rows[kBlockKeys + kPrefetchRows];
    this->locate(problem, tile, block, wanted, kPrefetchRows, nullptr, rows);
    // No earlier block has prefetched the first one's leading rows.
    for (int row = this->keys.begin <= wanted.begin ? -kPrefetchRows : 0; row < this->keys.size(); ++row) {
      if (const KeyRows ahead = rows[row + kPrefetchRows]; ahead.k) {
        prefetch(ahead.k, dim * element_bytes(dtype));
        prefetch(ahead.v, dim_v * element_bytes(dtype));
      }
      if (row < 0) continue;
      Operands::stage(rows[row].k, dtype, dim, k + row * row_pitch(dim));
      Operands::stage(rows[row].v, dtype, dim_v, v + row * row_pitch(dim_v));
    }
  }
};

}  // namespace
}  // namespace fa::cpu
