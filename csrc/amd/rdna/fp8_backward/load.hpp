// Brings the streamed side's tiles to LDS, with their scales, and the statistics of the queries to the lanes.
#pragma once

#include "amd/rdna/fp8_backward/config.hpp"

namespace fa::rdna {

// Of one tile. dO has the same in both layouts.
struct TileScales {
  float q_or_k, do_or_v, q_or_k_transposed;
};

// P = exp2(S - offset) and dS = P (dP - delta).
template <class Sweep>
class QueryStatistics {
  // Half of the waves load a tile's offsets and the others its deltas, each an equal share.
  static constexpr int kHalfOfWaves = Sweep::kWaves / 2, kShare = kScaleRows / kHalfOfWaves;

 public:
  // A lane that owns a query has `own_row`, whose statistics never change.
  FA_DEVICE QueryStatistics(const BackwardOperands& operands, int head, int first_row_q, int len_q, int own_row) {
    const auto rows_of = [&](const PerRow<float>& values) FA_LAMBDA {
      return Buffer(values.at(head, first_row_q), round_up(len_q, kOperandRows) * 4u);
    };
    if constexpr (Sweep::kOwnsKeys) {
      source_ = rows_of(uniform(loads_delta()) ? operands.delta : operands.offset);
    } else {
      held_[0] = rows_of(operands.offset).template load<float>(own_row * 4);
      held_[1] = rows_of(operands.delta).template load<float>(own_row * 4);
      pin_value(held_[0]), pin_value(held_[1]);
    }
  }

  FA_DEVICE void request(int first) {
    if constexpr (Sweep::kOwnsKeys) held_[0] = source_.load<float>((first + row()) * 4);
  }
  FA_DEVICE void write(typename Sweep::Shared& shared) const {
    if constexpr (Sweep::kOwnsKeys) shared.statistics[loads_delta()][row()] = held_[0];
  }

  // `row` counts from the tile's start.
  FA_DEVICE float offset(const typename Sweep::Shared& shared, int row) const {
    return Sweep::kOwnsKeys ? shared.statistics[0][row] : held_[0];
  }
  FA_DEVICE float delta(const typename Sweep::Shared& shared, int row) const {
    return Sweep::kOwnsKeys ? shared.statistics[1][row] : held_[1];
  }

 private:
  FA_DEVICE static bool loads_delta() { return wave_of_lane() >= kHalfOfWaves; }
  FA_DEVICE static uint32_t row() { return wave_of_lane() % kHalfOfWaves * kShare + lane_index() % kShare; }

  Buffer source_;
  float held_[2];
};

template <class Sweep>
class QuantizedBackwardLoader {
  static constexpr int kWidth = Sweep::kWidth;
  static constexpr bool kOwnsKeys = Sweep::kOwnsKeys;
  template <int kRows, int kBytes>
  using Staged = StagedBytes<kRows, kBytes, Sweep::kWaves>;

 public:
  QueryStatistics<Sweep> statistics;

  // Streams `range` of one head, whose sequence begins at the operands' `first_row`. Requests the first tile.
  FA_DEVICE QuantizedBackwardLoader(const BackwardOperands& operands, int head, int first_row, Interval range,
                                    int first_channel, const QueryStatistics<Sweep>& statistics)
      : statistics(statistics),
        q_or_k_(kOwnsKeys ? operands.q : operands.k, head, first_row, range.end),
        do_or_v_(kOwnsKeys ? operands.dout : operands.v, head, first_row, range.end),
        q_or_k_transposed_(kOwnsKeys ? operands.q_transposed : operands.k_transposed, head, first_row, range.end),
        do_transposed_(operands.dout_transposed, head, first_row, range.end),
        first_channel_(first_channel),
        cursor_(typename Sweep::Walk(range)) {
    request();
  }

  // Replaces the tile in LDS by the next one, and requests the one after. Returns the new tile's scales.
  FA_DEVICE TileScales advance(typename Sweep::Shared& shared) {
    const TileScales scales = staged_scales_;
    lds_barrier();
    staged_q_or_k_.write(shared.q_or_k);
    if constexpr (Sweep::kSumsDs) {
      staged_do_or_v_.write(shared.do_or_v);
      staged_q_or_k_transposed_.write(shared.q_or_k_transposed);
    }
    if constexpr (Sweep::kSumsP) staged_do_transposed_.write(shared.do_transposed());
    statistics.write(shared);
    pin_order();
    request();
    lds_barrier();
    return scales;
  }

 private:
  FA_DEVICE void request() {
    const int first = cursor_.row();
    staged_q_or_k_.request(q_or_k_.row_major(), first);
    if constexpr (Sweep::kSumsDs) {
      staged_do_or_v_.request(do_or_v_.row_major(), first);
      staged_q_or_k_transposed_.request(q_or_k_transposed_.transposed(first), first_channel_);
    }
    if constexpr (Sweep::kSumsP) staged_do_transposed_.request(do_transposed_.transposed(first), 0);
    statistics.request(first);
    staged_scales_ = {q_or_k_.scale(first), do_or_v_.scale(first), q_or_k_transposed_.scale(first)};
    cursor_.advance();
  }

  OperandRows<kWidth> q_or_k_, do_or_v_, q_or_k_transposed_, do_transposed_;
  int first_channel_;
  RowCursor<typename Sweep::Walk> cursor_;
  Staged<kScaleRows, kWidth> staged_q_or_k_, staged_do_or_v_;
  Staged<Sweep::kDsChannels, kScaleRows> staged_q_or_k_transposed_;
  Staged<kWidth, kScaleRows> staged_do_transposed_;
  TileScales staged_scales_;
};

}  // namespace fa::rdna
