// A stream-K split of the keys: how decode kernels divide a call evenly among their blocks, although only the device
// knows the lengths.
//
// The query heads of a KV head and the query tokens share rows: packed row r is query r / group of the group's head
// r % group. Each row tile takes one step for every key tile that it sees, and the steps of all row tiles of all
// sequences, end to end, are the iteration space. It is cut into equal ranges, one for each worker. A worker is one
// block for every KV head, so that the heads of a token are read at about the same time.
//
// The part of a row tile that lies in one range is a segment. Only a range's first and last segments can be partial, so
// two slots of partial results for each block suffice at any length. The merge kernel does the fix-up afterwards, and
// no block waits for another.
//
// A decode kernel runs Split::blocks() blocks, each of which does this:
//
//   space.measure(problem, split, shape, thread, barrier);  // a StreamKSpace in shared memory
//   StreamKRange range(problem, split, shape, block, space);
//   for (Segment segment; range.next(problem, split, segment);) {
//     ... online softmax of segment.rows packed rows over the key tiles segment.tiles, which may be none ...
//     finish_row(problem, split, segment, row, offset, sum, writes_statistics).store<kDType>(channel, four_sums);
//   }
#pragma once

#include "core/mask/tile_walk.h"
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
  int least_steps;  // the shortest range that is worth a block
  bool alone;       // no forward kernel runs: take every sequence, and the margins of a ragged batch
  int slot_rows;    // block_q, or fewer if no sequence has that many rows
  // Both are null when row tiles must stay whole, which makes a sequence's bits independent of its batch.
  PartStatistics* statistics;  // (slot, slot_rows)
  float* partials;             // (slot, slot_rows, head_dim_v): P V, not yet normalised

  FA_INLINE int64_t blocks(const Problem& problem) const { return int64_t{workers.value} * problem.heads_k; }
  // The length of every range in a space of `total` steps.
  FA_INLINE int64_t range_steps(int64_t total) const {
    const int64_t padded = max_of<int64_t>(total - kRestartSteps, 0) + workers.value - 1;
    return max_of<int64_t>(padded >> 31 ? padded / workers.value : workers.quotient(static_cast<int>(padded)),
                           least_steps);
  }
  // A block's slot for the row tile that its range begins inside of, or for the one that it opens and cannot finish.
  FA_INLINE static int slot_of(int block, bool opens) { return 2 * block + opens; }
  FA_INLINE int64_t slot_row(int slot, int row) const { return int64_t{slot} * slot_rows + row; }
};

// Some or all of the keys of one row tile.
struct Segment {
  Sequence sequence;
  Divisor group;
  int head_k;
  int first_row, rows;  // packed rows; 1 <= rows <= block_q
  Interval tiles;       // key tiles, counted from the sequence's first key
  int slot;             // for the partial result; -1 when the segment is the whole row tile

  // `row` counts from first_row.
  FA_INLINE int query(int row) const { return group.quotient(first_row + row); }
  FA_INLINE int head(int row) const { return head_k * group.value + group.remainder(first_row + row); }
  FA_INLINE int queries() const { return query(rows - 1) + 1 - query(0); }

  template <int kBlockK>
  FA_INLINE TileWalk<Streams::kKeys, kBlockK> walk() const {
    return TileWalk<Streams::kKeys, kBlockK>::over_tiles(tiles);
  }

  template <class Element>
  FA_INLINE Element* row_in(const Strided& tensor, int row) const {
    return tensor.at<Element>(sequence.batch_q, sequence.begin_q + query(row), head(row));
  }
};

// A sequence's part of the iteration space.
struct alignas(8) SequenceSteps {
  Sequence sequence;
  int row_tiles;
  int steps;  // for each row tile: enough for the one that sees the most keys

  FA_INLINE int64_t total() const { return int64_t{row_tiles} * steps; }
};

FA_INLINE SequenceSteps steps_of(const Problem& problem, const Split& split, TileShape shape, int number) {
  const Sequence sequence = locate_sequence(problem.geometry, number);
  const bool served = split.alone || left_to_decode(problem, number, sequence);
  const int seen = Mask(problem.window, sequence).keys_of_any(0, sequence.len_q).tiles(shape.block_k).size();
  // A row tile may straddle two chunks, so a chunk bounds each side as a window would.
  const int chunk = problem.window.chunks.size.value;
  const int reach = min_of(problem.window.left, chunk - 1) + min_of(problem.window.right, chunk - 1);
  const int in_window = (reach + shape.block_q) / shape.block_k + 2;
  return {sequence, served ? ceil_div(sequence.len_q * split.group.value, shape.block_q) : 0,
          clamp_to(seen, 1, in_window) + kRestartSteps};
}

// Where runs of sequences lie in the iteration space. Each of a block's threads measures one run.
template <int kThreads>
struct StreamKSpace {
  int64_t ends[kThreads];
  SequenceSteps firsts[kThreads];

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
      const SequenceSteps steps = steps_of(problem, split, shape, number);
      end += steps.total();
      firsts[thread] = steps;
    }
    ends[thread] = end;
    barrier();
    // A running sum: the upper half of each aligned group adds the lower half's total.
    for (int half = 1; half < runs(geometry); half *= 2) {
      if (thread & half) ends[thread] = end += ends[(thread & -half) - 1];
      barrier();
    }
  }
};

// A row tile that several blocks have a segment of.
struct Fixup {
  Segment segment;   // all of it
  int first_worker;  // whose range holds its start
  int parts;
};

// One block's part of the iteration space. Every thread of the block holds the same one.
class StreamKRange {
 public:
  template <int kThreads>
  FA_INLINE StreamKRange(const Problem& problem, const Split& split, TileShape shape, int block,
                         const StreamKSpace<kThreads>& space)
      : shape_(shape), block_(block) {
    const Geometry& geometry = problem.geometry;
    int run = 0, past = space.runs(geometry);
    const int64_t total = space.ends[past - 1];
    length_ = split.range_steps(total);
    const int64_t begin = split.heads_k.quotient(block) * length_;
    start_ = -begin;
    number_ = end_sequence(geometry);
    if (begin >= total) return;

    while (past - run > 1) {
      const int middle = (run + past) / 2;
      if (const int64_t before = space.ends[middle - 1]; before <= begin) {
        run = middle;
        start_ = before - begin;
      } else {
        past = middle;
      }
    }
    number_ = space.first_of(geometry, run);
    current_ = space.firsts[run];
    while (start_ + current_.total() <= 0) {
      start_ += current_.total();
      if (!next_sequence(problem, split)) return;
    }
    if (start_ + current_.steps <= 0) {
      visited_ = static_cast<int>(-start_ / current_.steps);
      start_ += int64_t{visited_} * current_.steps;
    }
  }

  FA_INLINE bool next(const Problem& problem, const Split& split, Segment& segment) {
    while (start_ < length_ && number_ < end_sequence(problem.geometry)) {
      if (visited_ == current_.row_tiles) {
        next_sequence(problem, split);
        continue;
      }
      segment = current_tile(problem, split);
      const int64_t start = start_, end = start_ + segment.tiles.size();
      start_ += current_.steps;
      ++visited_;
      if (start >= 0 && (end <= length_ || !split.partials)) return true;
      if (end <= 0 || !split.partials) continue;
      segment.slot = Split::slot_of(block_, start >= 0);
      segment.tiles.begin += static_cast<int>(max_of<int64_t>(-start, 0));
      segment.tiles.end -= static_cast<int>(max_of<int64_t>(end - length_, 0));
      return true;
    }
    return false;
  }

  // For the merge, in place of next(): the row tile that this range begins inside of, if there is one.
  FA_INLINE bool find_fixup(const Problem& problem, const Split& split, Fixup& fixup) const {
    if (number_ == end_sequence(problem.geometry) || start_ == 0) return false;
    const Segment segment = current_tile(problem, split);
    const int64_t end = start_ + segment.tiles.size();
    if (end <= 0) return false;
    const int earlier = static_cast<int>(ceil_div(-start_, length_));
    fixup = {segment, split.heads_k.quotient(block_) - earlier, earlier + static_cast<int>(ceil_div(end, length_))};
    return true;
  }

 private:
  FA_INLINE bool next_sequence(const Problem& problem, const Split& split) {
    visited_ = 0;
    if (++number_ == end_sequence(problem.geometry)) return false;
    current_ = steps_of(problem, split, shape_, number_);
    return true;
  }

  // Row tiles alternate between the two ends, so that under a causal mask every range gets long and short ones.
  FA_INLINE Segment current_tile(const Problem& problem, const Split& split) const {
    const Sequence& sequence = current_.sequence;
    const int first_row = (visited_ & 1 ? visited_ >> 1 : current_.row_tiles - 1 - (visited_ >> 1)) * shape_.block_q;
    const int rows = min_of(sequence.len_q * split.group.value - first_row, shape_.block_q);
    Segment segment{sequence, split.group, split.heads_k.remainder(block_), first_row, rows, {0, 0}, -1};
    segment.tiles =
        Mask(problem.window, sequence).keys_of_any(segment.query(0), segment.queries()).tiles(shape_.block_k);
    return segment;
  }

  TileShape shape_;
  int block_;
  int64_t length_;   // of every range, in steps
  int64_t start_;    // of the current row tile, counted from this range's beginning
  int number_;       // of the current sequence
  int visited_ = 0;  // its row tiles before the current one
  SequenceSteps current_{};
};

// Where a row of P V goes.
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

  FA_INLINE RowEnd(const Problem& problem, const Sequence& sequence, int query, int head)
      : finisher(problem, sequence.index, head),
        lse(problem.lse.at(sequence.batch_q, sequence.begin_q + query, head)),
        out(problem.out.at<uint16_t>(sequence.batch_q, sequence.begin_q + query, head)) {}
  FA_INLINE RowEnd(const Problem& problem, const Segment& segment, int row)
      : RowEnd(problem, segment.sequence, segment.query(row), segment.head(row)) {}

  FA_INLINE RowTarget finish(float offset, float sum, bool writes_lse) const {
    const RowResult result = finisher(offset, sum);
    if (writes_lse) *lse = result.lse;
    return {out, result.out_scale, false};
  }
};

// Ends a live row, given the offset and sum of core/softmax.h over the segment's keys. Of the threads that hold the
// row, one has `writes_statistics` set. The sink and V's descale are applied here, or by the merge.
FA_INLINE RowTarget finish_row(const Problem& problem, const Split& split, const Segment& segment, int row,
                               float offset, float sum, bool writes_statistics) {
  if (segment.slot >= 0) {
    const int64_t place = split.slot_row(segment.slot, row);
    if (writes_statistics) split.statistics[place] = {offset, sum};
    return {split.partials + place * problem.head_dim_v, 1.f, true};
  }
  return RowEnd(problem, segment, row).finish(offset, sum, writes_statistics);
}

}  // namespace fa
