// How decode kernels divide a call's keys evenly among their blocks, although only the device knows the lengths.
//
// The query heads of a KV head and the query tokens share rows: packed row r is query r / group of the group's head
// r % group. All row tiles of all sequences lie on one line, each taking a step for every key tile that it sees. The
// line is cut into equal shares, one for each worker; a worker is one block for every KV head, so that the heads of a
// token are read at about the same time. Only a share's first and last row tiles can be cut, so two slots of partial
// results for each block suffice at any length. The merge kernel joins them afterwards: no block waits for another.
//
// A decode kernel runs Split::blocks() blocks, each of which does this:
//
//   line.measure(problem, split, shape, thread, barrier);  // a Line in shared memory
//   Share share(problem, split, shape, block, line);
//   for (Piece piece; share.next(problem, split, piece);) {
//     ... online softmax of piece.rows packed rows over the key tiles piece.tiles, which may be none ...
//     finish_row(problem, split, piece, row, offset, sum, writes_statistics).store<kDType>(channel, four_sums);
//   }
#pragma once

#include "core/mask/mask.h"
#include "core/softmax.h"
#include "core/util/divisor.h"

namespace fa {

struct TileShape {
  int block_q, block_k;
};

// A part's unnormalised softmax state: `sum` adds up exp2(score - offset). A part whose sum is 0 is ignored.
struct alignas(8) PartStatistics {
  float offset, sum;
};

struct alignas(16) Float4 {
  float value[4];
};

// Empty steps after each row tile, which stand for the cost of ending it and starting the next.
constexpr int kRestartSteps = 1;

struct Split {
  Divisor workers, heads_k, group;
  TileShape shape;  // the decode kernel's
  int least_steps;  // the shortest share that is worth a block
  bool alone;       // no forward kernel runs: take every sequence, and the margins of a ragged batch
  int slot_rows;    // block_q, or fewer if no sequence has that many rows
  // Both are null when row tiles must stay whole, which makes a sequence's bits independent of its batch.
  PartStatistics* statistics;  // (slot, slot_rows)
  float* partials;             // (slot, slot_rows, head_dim_v): sums of weights times stored values

  FA_INLINE int64_t blocks(const Problem& problem) const { return int64_t{workers.value} * problem.heads_k; }
  // The length of every share of a line of `total` steps.
  FA_INLINE int64_t share_steps(int64_t total) const {
    const int64_t padded = max_of<int64_t>(total - kRestartSteps, 0) + workers.value - 1;
    return max_of<int64_t>(padded >> 31 ? padded / workers.value : workers.quotient(static_cast<int>(padded)),
                           least_steps);
  }
  // A block's slot for the row tile that its share begins inside of, or for the one that it opens and cannot finish.
  FA_INLINE static int slot_of(int block, bool opens) { return 2 * block + opens; }
  FA_INLINE int64_t slot_row(int slot, int row) const { return int64_t{slot} * slot_rows + row; }
};

// Some or all of the keys of one row tile.
struct Piece {
  Sequence sequence;
  Divisor group;
  int head_k;
  int first_row, rows;  // packed rows; 1 <= rows <= block_q
  Interval tiles;       // key tiles, counted from the sequence's first key
  int slot;             // for the partial result; -1 when the piece is the whole row tile

  // `row` counts from first_row.
  FA_INLINE int query(int row) const { return group.quotient(first_row + row); }
  FA_INLINE int head(int row) const { return head_k * group.value + group.remainder(first_row + row); }
  FA_INLINE int queries() const { return query(rows - 1) + 1 - query(0); }

  template <class Element>
  FA_INLINE Element* row_in(const Strided& tensor, int row) const {
    return tensor.at<Element>(sequence.batch_q, sequence.begin_q + query(row), head(row));
  }
};

// A sequence's stretch of the line.
struct alignas(8) Extent {
  Sequence sequence;
  int row_tiles;
  int steps;  // for each row tile: enough for the one that sees the most keys

  FA_INLINE int64_t total() const { return int64_t{row_tiles} * steps; }
};

FA_INLINE Extent extent_of(const Problem& problem, const Split& split, TileShape shape, int number) {
  const Sequence sequence = locate_sequence(problem.geometry, number);
  const bool served = split.alone || left_to_decode(problem, number, sequence);
  const int seen = Mask(problem.window, sequence).keys_of_any(0, sequence.len_q).tiles(shape.block_k).size();
  const int in_window = (problem.window.left + problem.window.right + shape.block_q) / shape.block_k + 2;
  return {sequence, served ? ceil_div(sequence.len_q * split.group.value, shape.block_q) : 0,
          clamp_to(seen, 1, in_window) + kRestartSteps};
}

// Where runs of sequences lie on the line. Each of a block's threads measures one run.
template <int kThreads>
struct Line {
  int64_t ends[kThreads];
  Extent firsts[kThreads];

  FA_INLINE static int sequences(const Geometry& geometry) { return end_sequence(geometry) - first_sequence(geometry); }
  FA_INLINE static int runs(const Geometry& geometry) { return min_of(sequences(geometry), kThreads); }
  FA_INLINE static int first_of(const Geometry& geometry, int run) {
    return first_sequence(geometry) + run * ceil_div(sequences(geometry), kThreads);
  }

  // Ends with a barrier.
  template <class Barrier>
  FA_INLINE void measure(const Problem& problem, const Split& split, TileShape shape, int thread, Barrier barrier) {
    const Geometry& geometry = problem.geometry;
    int64_t end = 0;
    const int first = first_of(geometry, thread);
    for (int number = min_of(first_of(geometry, thread + 1), end_sequence(geometry)) - 1; number >= first; --number) {
      const Extent extent = extent_of(problem, split, shape, number);
      end += extent.total();
      firsts[thread] = extent;
    }
    ends[thread] = end;
    barrier();
    // A running sum: the upper half of each aligned span adds the lower half's total.
    for (int half = 1; half < runs(geometry); half *= 2) {
      if (thread & half) ends[thread] = end += ends[(thread & -half) - 1];
      barrier();
    }
  }
};

// A row tile that several blocks share.
struct Seam {
  Piece piece;       // all of it
  int first_worker;  // whose share holds its start
  int parts;
};

// One block's stretch of the line. Every thread of the block holds the same one.
class Share {
 public:
  template <int kThreads>
  FA_INLINE Share(const Problem& problem, const Split& split, TileShape shape, int block, const Line<kThreads>& line)
      : shape_(shape), block_(block) {
    const Geometry& geometry = problem.geometry;
    int run = 0, past = line.runs(geometry);
    const int64_t total = line.ends[past - 1];
    length_ = split.share_steps(total);
    const int64_t begin = split.heads_k.quotient(block) * length_;
    start_ = -begin;
    number_ = end_sequence(geometry);
    if (begin >= total) return;

    while (past - run > 1) {
      const int middle = (run + past) / 2;
      if (const int64_t before = line.ends[middle - 1]; before <= begin) {
        run = middle;
        start_ = before - begin;
      } else {
        past = middle;
      }
    }
    number_ = line.first_of(geometry, run);
    extent_ = line.firsts[run];
    while (start_ + extent_.total() <= 0) {
      start_ += extent_.total();
      if (!next_sequence(problem, split)) return;
    }
    if (start_ + extent_.steps <= 0) {
      turn_ = static_cast<int>(-start_ / extent_.steps);
      start_ += int64_t{turn_} * extent_.steps;
    }
  }

  FA_INLINE bool next(const Problem& problem, const Split& split, Piece& piece) {
    while (start_ < length_ && number_ < end_sequence(problem.geometry)) {
      if (turn_ == extent_.row_tiles) {
        next_sequence(problem, split);
        continue;
      }
      piece = current(problem, split);
      const int64_t start = start_, end = start_ + piece.tiles.size();
      start_ += extent_.steps;
      ++turn_;
      if (start >= 0 && (end <= length_ || !split.partials)) return true;
      if (end <= 0 || !split.partials) continue;
      piece.slot = Split::slot_of(block_, start >= 0);
      piece.tiles.begin += static_cast<int>(max_of<int64_t>(-start, 0));
      piece.tiles.end -= static_cast<int>(max_of<int64_t>(end - length_, 0));
      return true;
    }
    return false;
  }

  // For the merge, in place of next(): the row tile that this share begins inside of, if there is one.
  FA_INLINE bool find_seam(const Problem& problem, const Split& split, Seam& seam) const {
    if (number_ == end_sequence(problem.geometry) || start_ == 0) return false;
    const Piece piece = current(problem, split);
    const int64_t end = start_ + piece.tiles.size();
    if (end <= 0) return false;
    const int earlier = static_cast<int>(ceil_div(-start_, length_));
    seam = {piece, split.heads_k.quotient(block_) - earlier, earlier + static_cast<int>(ceil_div(end, length_))};
    return true;
  }

 private:
  FA_INLINE bool next_sequence(const Problem& problem, const Split& split) {
    turn_ = 0;
    if (++number_ == end_sequence(problem.geometry)) return false;
    extent_ = extent_of(problem, split, shape_, number_);
    return true;
  }

  // Row tiles take turns from both ends, so that under a causal mask every share gets long and short ones.
  FA_INLINE Piece current(const Problem& problem, const Split& split) const {
    const Sequence& sequence = extent_.sequence;
    const int first_row = (turn_ & 1 ? turn_ >> 1 : extent_.row_tiles - 1 - (turn_ >> 1)) * shape_.block_q;
    const int rows = min_of(sequence.len_q * split.group.value - first_row, shape_.block_q);
    Piece piece{sequence, split.group, split.heads_k.remainder(block_), first_row, rows, {0, 0}, -1};
    piece.tiles = Mask(problem.window, sequence).keys_of_any(piece.query(0), piece.queries()).tiles(shape_.block_k);
    return piece;
  }

  TileShape shape_;
  int block_;
  int64_t length_;  // of every share, in steps
  int64_t start_;   // of the current row tile, counted from this share's beginning
  int number_;      // of the current sequence
  int turn_ = 0;    // of the current row tile within it
  Extent extent_{};
};

// Where a row's sums of weights times stored values go.
struct RowTarget {
  void* data;
  float scale;
  bool partial;

  // `channel` is a multiple of 4 below head_dim_v.
  template <DType kDType>
  FA_INLINE void store(int channel, const Float4& sums) const {
    if (partial) {
      static_cast<Float4*>(data)[channel / 4] = sums;
      return;
    }
    uint64_t packed = 0;
    for (int i = 0; i < 4; ++i) packed |= uint64_t{narrow<kDType>(sums.value[i] * scale)} << 16 * i;
    static_cast<uint64_t*>(data)[channel / 4] = packed;
  }
};

// A row's place in the output, with its sink and V's descale: all that can be known before its sums are.
struct RowEnd {
  RowFinisher finisher;
  float* lse;
  uint16_t* out;

  FA_INLINE RowEnd(const Problem& problem, const Piece& piece, int row)
      : finisher(problem, piece.sequence.index, piece.head(row)),
        lse(problem.lse.at(piece.sequence.batch_q, piece.sequence.begin_q + piece.query(row), piece.head(row))),
        out(piece.row_in<uint16_t>(problem.out, row)) {}

  FA_INLINE RowTarget finish(float offset, float sum, bool writes_lse) const {
    const RowResult result = finisher(offset, sum);
    if (writes_lse) *lse = result.lse;
    return {out, result.out_scale, false};
  }
};

// Ends a live row, given the offset and sum of core/softmax.h over the piece's keys. Of the threads that hold the row,
// one has `writes_statistics` set. The sink and V's descale are applied here, or by the merge.
FA_INLINE RowTarget finish_row(const Problem& problem, const Split& split, const Piece& piece, int row, float offset,
                               float sum, bool writes_statistics) {
  if (piece.slot >= 0) {
    const int64_t place = split.slot_row(piece.slot, row);
    if (writes_statistics) split.statistics[place] = {offset, sum};
    return {split.partials + place * problem.head_dim_v, 1.f, true};
  }
  return RowEnd(problem, piece, row).finish(offset, sum, writes_statistics);
}

}  // namespace fa
