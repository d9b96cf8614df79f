// The steps of a walk under a boolean mask, in either pass.
//
// A step's place, its cells' slots and their bits are three loads, each of which needs the one before. A producer warp
// makes the first two ahead of time. So a whole tile costs a consumer one read of shared memory, and a partial tile's
// bits arrive while its first GEMM runs.
#pragma once

#include "core/mask/mask_bits.h"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

// One consumer warpgroup's part of a step: its own 64 rows against one or two cells of streamed rows.
struct alignas(16) ListedStep {
  int first_row;  // of the streamed tile
  int slots[2];
  int dq_turn;  // a DqTurn, in the backward pass
};

// An item's list. Its walk then counts down the places in this list, as if they were consecutive tiles.
template <class Work, Streams kStreams, int kBlock>
struct WithList : Work {
  ListedWalk<kStreams, kBlock> list;

  // Returns whether any tile is listed. `head` is a query head.
  FA_DEVICE bool stream_listed(const Interval& rows, const TileLists& lists, int head, int own_tile) {
    const ListedWalk<kStreams, kBlock> listed(rows, lists, this->sequence.index, head, own_tile);
    list = listed.at_least_one();
    this->walk = Work::Walk::over_tiles({0, max(listed.steps(), 1)});
    return !listed.empty();
  }
  FA_DEVICE int streamed_row(int step) const { return list.first_row(this->walk.tile(step)); }
};

// A producer warp's way through one list. It loads 32 entries at a time.
template <Streams kStreams, int kBlock>
class ListReader {
  using List = ListedWalk<kStreams, kBlock>;

 public:
  FA_DEVICE typename List::Entry entry(const List& list, uint32_t place) {
    if (place / kWarpSize != batch_) {
      batch_ = place / kWarpSize;
      word_ = list.entry(batch_ * kWarpSize + lane_index()).word;
    }
    return {__shfl_sync(kAllLanes, word_, place % kWarpSize)};
  }

  // Returns the slot of one of the tile's cells, and draws its bits into L2. The two warpgroups' own rows start
  // `group_rows` apart, and `head` is a query head.
  FA_DEVICE static int look_up(typename List::Entry entry, const MaskCells& cells, const WorkTile& work, int head,
                               int group_rows) {
    constexpr int kSide = MaskCells::kSide, kRowsInLine = 16;
    const int lane = fresh_lane_index();
    if (!entry.partial() || cell_of(lane) * kSide >= kBlock) return kWhole;
    const int slot = MaskBits(cells, work.sequence.index, head, work.first_row + group_of(lane) * group_rows)
                         .slot(cells, entry.first_row() + cell_of(lane) * kSide);
    if (slot >= kFirstPartial && lane < 16) prefetch_into_l2(MaskBits::row_at(cells, slot, lane % 4 * kRowsInLine));
    return slot;
  }

  // `slot` is from look_up().
  FA_DEVICE static void describe(ListedStep (&steps)[2], int first_row, int slot) {
    const int lane = fresh_lane_index();
    steps[group_of(lane)].first_row = first_row;
    steps[group_of(lane)].slots[cell_of(lane)] = slot;
    __syncwarp();
  }

 private:
  FA_DEVICE static int group_of(int lane) { return lane / 8 % 2; }
  FA_DEVICE static int cell_of(int lane) { return lane / 4 % 2; }

  uint32_t batch_ = ~0u;
  int word_ = 0;
};

// The bits of a lane's two rows in one step. Without kListed there are none.
template <bool kListed, int kBlocks>
class StepBits {
  static constexpr int kCells = kListed ? kBlocks / 8 : 1;
  static_assert(!kListed || kBlocks == 8 || kBlocks == 16);

 public:
  // `warp_row` counts from the start of any cell.
  FA_DEVICE void load(const MaskCells& cells, const ListedStep& step, int warp_row) {
    partial_ = step.slots[0] != kWhole || step.slots[1] != kWhole;
    if (!partial_) return;
    const int row = warp_row % MaskCells::kSide + fresh_lane_index() / 4;
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      const auto* rows = reinterpret_cast<const uint2*>(MaskBits::row_at(cells, step.slots[cell], row));
#pragma unroll
      for (int half = 0; half < 2; ++half) words_[half][cell] = rows[8 * half];
    }
  }

  // Fills the values that these bits hide and, `at_edge` of Mask, those that in_mask() does.
  template <class InMask>
  FA_DEVICE void hide(Accumulator (&tile)[kBlocks], float fill, bool at_edge, InMask in_mask) const {
    if (!at_edge && !partial()) return;
    ValueBits<kBlocks> visible = at_edge ? in_mask() : ValueBits<kBlocks>::all();
    if (partial()) {
      visible.word[0][0] &= lane_bits(words_[0]);
      visible.word[1][0] &= lane_bits(words_[1]);
    }
    visible.keep_or_fill(tile, fill);
  }

 private:
  FA_DEVICE bool partial() const { return kListed && partial_; }

  // A lane has two bits of each byte. The product gathers those of a word in its top byte.
  FA_DEVICE static uint32_t lane_bits(const uint2 (&row)[kCells]) {
    const auto gathered = [&](uint32_t word) { return (word >> lane_column() & 0x03030303u) * 0x01041040u; };
    const auto of_cell = [&](const uint2& pair) { return __byte_perm(gathered(pair.x), gathered(pair.y), 0x73); };
    return kCells == 1 ? of_cell(row[0]) : __byte_perm(of_cell(row[0]), of_cell(row[kCells - 1]), 0x5410);
  }

  bool partial_;
  uint2 words_[2][kCells];
};

}  // namespace fa::sm90
