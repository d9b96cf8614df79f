// Brings the FP8 backward's streamed operands into LDS, and their scales into scalar registers. Every load is issued a
// step before it is awaited.
#pragma once

#include "amd/cdna/fp8_backward/config.hpp"
#include "amd/cdna/lds_tile8.hpp"

namespace fa::cdna {

// One head of one sequence in the operands of the streamed side.
struct StreamedOperands {
  const QuantizedOperand &q_or_k, &do_or_v, &q_or_k_transposed, &do_or_v_transposed;  // dQ leaves the last unused
  int head, first_row;
  Interval rows;  // not empty
};

// dO has the same scales in both layouts.
struct StepScales {
  float q_or_k, do_or_v, q_or_k_transposed;
};

// Three lanes of a vector load fetch a step's scales: after a scalar load, every wait for LDS would have to be for all.
class ScaleLoader {
  using Global = const __attribute__((address_space(1))) float*;

 public:
  FA_DEVICE ScaleLoader(const StreamedOperands& operands, int first) {
    const auto first_scale = [&](const QuantizedOperand& operand) FA_LAMBDA {
      return (Global)operand.scale_at(operands.head, operands.first_row + first);
    };
    const Global q_or_k = first_scale(operands.q_or_k), do_or_v = first_scale(operands.do_or_v);
    const Global q_or_k_transposed = first_scale(operands.q_or_k_transposed);
    source_ = lane_index() == 0 ? q_or_k : lane_index() == 1 ? do_or_v : q_or_k_transposed;
    loaded_ = *source_;
  }

  // This step's scales. Those of the next lie `rows_on` rows further.
  FA_DEVICE StepScales take(int rows_on) {
    const StepScales scales{in_lane(0), in_lane(1), in_lane(2)};
    pin_order();
    source_ += rows_on / kScaleRows;
    loaded_ = *source_;
    return scales;
  }

 private:
  FA_DEVICE float in_lane(int lane) const { return bit_cast<float>(amd::in_lane(bit_cast<uint32_t>(loaded_), lane)); }

  Global source_;
  float loaded_;
};

// One layout of kTensors tensors, Q or K first, whose tiles lie side by side. A filler is one load of each thread.
template <class Tile, class Source, int kTensors, int kThreads>
class LayoutLoader {
  using Copy = TileCopy8<Tile, kThreads>;

 public:
  static constexpr int kBytes = kTensors * Tile::kBytes, kFillers = kTensors * Copy::kParts;

  FA_DEVICE LayoutLoader(const Source& q_or_k, const Source& do_or_v) : sources_{q_or_k, do_or_v} {}

  FA_DEVICE void request(int filler, int first, LdsBytes tiles) {
    const int tensor = filler / Copy::kParts;
    copies_[tensor].request(filler % Copy::kParts, sources_[tensor].tile(first, kScaleRows),
                            tiles + tensor * Tile::kBytes);
  }
  FA_DEVICE void commit(int filler, LdsBytes tiles) const {
    copies_[filler / Copy::kParts].commit(filler % Copy::kParts, tiles + filler / Copy::kParts * Tile::kBytes);
  }

  FA_DEVICE void request_all(int first, LdsBytes tiles) {
    unrolled<kFillers>([&](int filler) FA_LAMBDA { request(filler, first, tiles); });
  }
  FA_DEVICE void commit_all(LdsBytes tiles) const {
    unrolled<kFillers>([&](int filler) FA_LAMBDA { commit(filler, tiles); });
  }

  FA_DEVICE static Fragment fragment(const Lds<char>* tiles, int tensor, int tile, int step) {
    return Tile::fragment(tiles + tensor * Tile::kBytes, tile, step);
  }

 private:
  Source sources_[2];
  Copy copies_[kTensors];
};

// Each layout is filled while the other is read. On gfx942 it has one buffer, and the next step's rows wait in
// registers. On gfx950 they go straight into a second stage: both of step t's layouts lie in stage t % 2.
template <class Traits>
class OperandLoader {
  using Transposed = TransposedBytes<Traits::kWidth>;
  using RowMajorLoader = LayoutLoader<RowMajorTile8<kScaleRows, Traits::kWidth>, ByteRows, 2, Traits::kThreads>;
  using TransposedLoader =
      LayoutLoader<TransposedTile8<kScaleRows, Traits::kSumWidth>, Transposed, 1 + Traits::kOwnsKeys, Traits::kThreads>;
  static constexpr int kTransposedAt = RowMajorLoader::kBytes, kStageBytes = kTransposedAt + TransposedLoader::kBytes;
  static constexpr int kSecondStage = kCdna4 ? kStageBytes : 0;

 public:
  static constexpr int kBytes = kSecondStage + kStageBytes;
  static constexpr int kTransposedFillers = TransposedLoader::kFillers, kRowMajorFillers = RowMajorLoader::kFillers;

  // The transposed tiles of the step before the first are zeros.
  FA_DEVICE OperandLoader(LdsBytes lds, const StreamedOperands& operands, const typename Traits::Walk& walk,
                          int first_channel)
      : lds_(lds),
        rows_(row_major(operands, operands.q_or_k), row_major(operands, operands.do_or_v)),
        first_rows_(rows_),
        transposed_(transposed(operands, operands.q_or_k_transposed, first_channel),
                    transposed(operands, operands.do_or_v_transposed, first_channel)) {
    first_rows_.request_all(walk.first_row(0), reading());
    rows_.request_all(walk.first_row(1), resting());
    transposed_.request_all(round_up(operands.rows.end, kScaleRows), resting() + kTransposedAt);
  }

  // A load still pending when the loop begins would make the compiler shorten that load's distance in every step.
  FA_DEVICE void prime() const {
    pin_order();
    wait_for_loads();
    first_rows_.commit_all(reading());
  }

  // `first` is the first row of this step, and `later` that of the step after the next.
  FA_DEVICE void load_transposed(int filler, int first) {
    transposed_.commit(filler, reading() + kTransposedAt);
    transposed_.request(filler, first, reading() + kTransposedAt);
  }
  FA_DEVICE void load_row_major(int filler, int later) {
    rows_.commit(filler, resting());
    rows_.request(filler, later, resting());
  }

  // Either barrier waits for the loads of a step ago. A step makes kOtherLoads beside this loader's.
  template <int kOtherLoads>
  FA_DEVICE void publish_row_major() const {
    if constexpr (kCdna4) {
      barrier_after<kTransposedFillers + kRowMajorFillers + kOtherLoads, 0>();
    } else {
      lds_barrier();
    }
  }
  template <int kOtherLoads>
  FA_DEVICE void publish_transposed() {
    publish_row_major<kOtherLoads>();
    stage_ ^= kSecondStage;
  }
  // In place of a step after the last.
  FA_DEVICE void publish_last_transposed() {
    pin_order();
    transposed_.commit_all(reading() + kTransposedAt);
    wait_for_loads();
    lds_barrier();
    stage_ ^= kSecondStage;
  }

  // Fragment `index` of a step, in config.hpp's order.
  FA_DEVICE Fragment fragment(int index) const {
    const int mfma = index / 2;
    if (mfma < Traits::kScoreMfmas) {
      const int of_step = mfma / Traits::kDepths;
      return RowMajorLoader::fragment(reading(), of_step % 2, of_step / 2, index % (2 * Traits::kDepths));
    }
    const int tile = mfma - Traits::kScoreMfmas;
    return TransposedLoader::fragment(reading() + kTransposedAt, tile < Traits::kDvMfmas, tile % Traits::kSumTiles,
                                      index % 2);
  }

 private:
  FA_DEVICE static ByteRows row_major(const StreamedOperands& operands, const QuantizedOperand& operand) {
    return ByteRows::of(operand, operands.head, operands.first_row, operands.rows.end, Traits::kWidth);
  }
  FA_DEVICE static Transposed transposed(const StreamedOperands& operands, const QuantizedOperand& operand,
                                         int first_channel) {
    return {operand.at(operands.head, operands.first_row) + first_channel * kOperandRows, operands.rows.end};
  }

  FA_DEVICE LdsBytes reading() const { return lds_ + stage_; }
  FA_DEVICE LdsBytes resting() const { return lds_ + (stage_ ^ kSecondStage); }

  LdsBytes lds_;
  int stage_ = 0;
  RowMajorLoader rows_, first_rows_;
  TransposedLoader transposed_;
};

}  // namespace fa::cdna
