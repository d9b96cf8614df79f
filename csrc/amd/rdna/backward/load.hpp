// Brings the streamed side's tiles to LDS, in both layouts, and the softmax statistics of the queries to the lanes.
#pragma once

#include "amd/rdna/backward/config.hpp"
#include "core/softmax.h"

namespace fa::rdna {

// One (sequence, query head) of the streamed side, and its queries' statistics.
struct StreamedRows {
  Rows q_or_k, do_or_v;
  const float *lse, *delta;
  int queries;

  // For streamed queries.
  FA_DEVICE void next_head(const BackwardCall& call) {
    q_or_k.data += call.problem.q.head_stride * 2;
    do_or_v.data += call.gradients.dout.head_stride * 2;
    lse += call.problem.lse.head_stride;
    delta += call.gradients.delta.head_stride;
  }
};

// P = exp2(S - offset) and dS = P (dP - delta).
enum Statistic { kOffset, kDelta };

// When a block owns queries, a lane's statistics never change.
template <class Traits>
class OwnStatistics {
 public:
  FA_DEVICE OwnStatistics(const StreamedRows& rows, int own_row)
      : offset_(backward_offset(Buffer(rows.lse, rows.queries * 4u).load<float>(own_row * 4))),
        delta_(Buffer(rows.delta, rows.queries * 4u).load<float>(own_row * 4)) {
    pin_value(offset_);
    pin_value(delta_);
  }

  FA_DEVICE void request(int) {}
  FA_DEVICE void write(typename Traits::Shared&) const {}
  FA_DEVICE float of(Statistic which, const typename Traits::Shared&, int /*row*/) const {
    return which == kOffset ? offset_ : delta_;
  }

 private:
  float offset_, delta_;
};

// When it streams them, half of its waves load a tile's LSE and the others its delta, each an equal share.
template <class Traits>
class StreamedStatistics {
  static constexpr int kHalfOfWaves = Traits::Waves::kWaves / 2, kShare = Traits::kTileRows / kHalfOfWaves;
  static_assert(kShare * kHalfOfWaves == Traits::kTileRows && kShare <= kLanes);

 public:
  FA_DEVICE StreamedStatistics(const StreamedRows& rows, int /*own_row*/)
      : source_(uniform(loads_delta()) ? rows.delta : rows.lse, rows.queries * 4u) {}

  FA_DEVICE void request(int first) { staged_ = source_.load<float>((first + row()) * 4); }
  FA_DEVICE void write(typename Traits::Shared& shared) const {
    const float offset = backward_offset(staged_);
    pin_value(offset);  // or there would be a branch
    shared.statistics[loads_delta()][row()] = loads_delta() ? staged_ : offset;
  }
  // `row` counts from the tile's start.
  FA_DEVICE float of(Statistic which, const typename Traits::Shared& shared, int row) const {
    return shared.statistics[which][row];
  }

 private:
  FA_DEVICE static bool loads_delta() { return wave_of_lane() >= kHalfOfWaves; }
  FA_DEVICE static uint32_t row() { return wave_of_lane() % kHalfOfWaves * kShare + lane_index() % kShare; }

  Buffer source_;
  float staged_;
};

template <class Traits>
class BackwardLoader {
  template <int kWidth>
  using Staged = StagedTile<Traits::kTileRows, kWidth, Traits::Waves::kWaves>;

 public:
  std::conditional_t<Traits::kOwnsKeys, StreamedStatistics<Traits>, OwnStatistics<Traits>> statistics;

  // Requests the first tile.
  FA_DEVICE BackwardLoader(const StreamedRows& rows, const typename Traits::Walk& walk, int own_row)
      : statistics(rows, own_row), rows_(rows), cursor_(walk) {
    request();
  }

  // Replaces the tile in LDS by the next one, and requests the one after.
  FA_DEVICE void advance(typename Traits::Shared& shared) {
    lds_barrier();
    q_or_k_.write(shared.as_loaded().q_or_k, VerbatimWidener{});
    do_or_v_.write(shared.as_loaded().do_or_v, VerbatimWidener{});
    statistics.write(shared);
    if constexpr (!Traits::kTakesTurns) transpose_and_request(shared);
    lds_barrier();
  }

  // Comes after a barrier that follows the last read of the tile as it was loaded.
  FA_DEVICE void turn(typename Traits::Shared& shared) {
    if constexpr (Traits::kTakesTurns) {
      transpose_and_request(shared);
      lds_barrier();
    }
  }

 private:
  FA_DEVICE void transpose_and_request(typename Traits::Shared& shared) {
    q_or_k_.write_transposed(typename Traits::QOrKTransposed(shared.transposed().q_or_k), VerbatimWidener{});
    if constexpr (Traits::kOwnsKeys) {
      do_or_v_.write_transposed(typename Traits::DoTransposed(shared.transposed().dout), VerbatimWidener{});
    }
    pin_order();
    request();
  }

  FA_DEVICE void request() {
    q_or_k_.request(rows_.q_or_k, cursor_.row());
    do_or_v_.request(rows_.do_or_v, cursor_.row());
    statistics.request(cursor_.row());
    cursor_.advance();
  }

  StreamedRows rows_;
  RowCursor<typename Traits::Walk> cursor_;
  Staged<Traits::kHeadDim> q_or_k_;
  Staged<Traits::kHeadDimV> do_or_v_;
};

}  // namespace fa::rdna
