// Brings the FP8 backward's streamed packs into LDS, and their scales into scalar registers. Every load is issued a
// step before it is awaited.
#pragma once

#include "amd/cdna/fp8_backward/config.hpp"
#include "amd/cdna/lds_tile8.hpp"

namespace fa::cdna {

// One head of one sequence in the packs of the streamed side.
struct StreamedPacks {
  const Pack &scoring, &value, &scoring_columns, &value_columns;  // dQ takes no value columns
  int head, first_row;
  Interval rows;  // not empty, and begins at a multiple of kScaleRows
};

// A value tensor has the same scales by rows and by columns.
struct StepScales {
  float scoring, value, scoring_columns;
};

// Three lanes of a vector load fetch a step's scales: after a scalar load, every wait for LDS would have to be for all.
class ScaleLoader {
  using Global = const __attribute__((address_space(1))) float*;

 public:
  FA_DEVICE explicit ScaleLoader(const StreamedPacks& packs) {
    const auto first_scale = [&](const Pack& pack) FA_LAMBDA {
      return (Global)pack.scale_at(packs.head, packs.first_row + packs.rows.begin);
    };
    const Global scoring = first_scale(packs.scoring), value = first_scale(packs.value);
    const Global scoring_columns = first_scale(packs.scoring_columns);
    source_ = lane_index() == 0 ? scoring : lane_index() == 1 ? value : scoring_columns;
    loaded_ = *source_;
  }

  // This step's scales. The last step must not look past the pack's end.
  FA_DEVICE StepScales take(bool last) {
    const StepScales scales{in_lane(0), in_lane(1), in_lane(2)};
    pin_order();
    source_ += !last;
    loaded_ = *source_;
    return scales;
  }

 private:
  FA_DEVICE float in_lane(int lane) const {
    return bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int>(loaded_), lane));
  }

  Global source_;
  float loaded_;
};

// One form of kTensors tensors, scoring first, whose tiles lie side by side. A filler is one load of each thread.
template <class Tile, class Source, int kTensors, int kThreads>
class FormLoader {
  using Copy = PackCopy<Tile, kThreads>;

 public:
  static constexpr int kBytes = kTensors * Tile::kBytes, kFillers = kTensors * Copy::kParts;

  FA_DEVICE FormLoader(const Source& scoring, const Source& value) : sources_{scoring, value} {}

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

// Each form is filled while the other is read. On gfx942 it has one buffer, and the next step's rows wait in registers.
// On gfx950 they go straight into a second stage: step t's rows and columns both lie in stage t % 2.
template <class Traits>
class PackLoader {
  using Columns = ByteColumns<Traits::kWidth>;
  using RowLoader = FormLoader<PackRowTile<kScaleRows, Traits::kWidth>, ByteRows, 2, Traits::kThreads>;
  using ColumnLoader =
      FormLoader<PackColumnTile<kScaleRows, Traits::kSumWidth>, Columns, 1 + Traits::kOwnsKeys, Traits::kThreads>;
  static constexpr int kColumnsAt = RowLoader::kBytes, kStageBytes = kColumnsAt + ColumnLoader::kBytes;
  static constexpr int kSecondStage = kCdna4 ? kStageBytes : 0;

 public:
  static constexpr int kBytes = kSecondStage + kStageBytes;
  static constexpr int kEarlyFillers = ColumnLoader::kFillers, kLateFillers = RowLoader::kFillers;

  // The columns of the step before the first are zeros.
  FA_DEVICE PackLoader(LdsBytes lds, const StreamedPacks& packs, int first_channel)
      : lds_(lds),
        rows_(by_rows(packs, packs.scoring), by_rows(packs, packs.value)),
        first_rows_(rows_),
        columns_(by_columns(packs, packs.scoring_columns, first_channel),
                 by_columns(packs, packs.value_columns, first_channel)) {
    first_rows_.request_all(packs.rows.begin, reading());
    rows_.request_all(packs.rows.begin + kScaleRows, resting());
    columns_.request_all(round_up(packs.rows.end, kScaleRows), resting() + kColumnsAt);
  }

  // A load still pending when the loop begins would make the compiler shorten that load's distance in every step.
  FA_DEVICE void prime() const {
    pin_order();
    wait_for_loads();
    first_rows_.commit_all(reading());
  }

  // `first` is this step's first row.
  FA_DEVICE void early_filler(int filler, int first) {
    columns_.commit(filler, reading() + kColumnsAt);
    columns_.request(filler, first, reading() + kColumnsAt);
  }
  FA_DEVICE void late_filler(int filler, int first) {
    rows_.commit(filler, resting());
    rows_.request(filler, first + 2 * kScaleRows, resting());
  }

  // Either barrier waits for the loads of a step ago. A step makes kOtherLoads beside this loader's.
  template <int kOtherLoads>
  FA_DEVICE void publish_rows() const {
    if constexpr (kCdna4) wait_for_loads<kEarlyFillers + kLateFillers + kOtherLoads>();
    lds_barrier();
  }
  template <int kOtherLoads>
  FA_DEVICE void publish_columns() {
    publish_rows<kOtherLoads>();
    stage_ ^= kSecondStage;
  }
  // In slot of a step after the last.
  FA_DEVICE void publish_last_columns() {
    pin_order();
    columns_.commit_all(reading() + kColumnsAt);
    wait_for_loads();
    lds_barrier();
    stage_ ^= kSecondStage;
  }

  // Fragment `index` of a step, in the plan's order.
  FA_DEVICE Fragment fragment(int index) const {
    const int mfma = index / 2;
    if (mfma < Traits::kRowMfmas) {
      const int product = mfma / Traits::kDepths;
      return RowLoader::fragment(reading(), product % 2, product / 2, index % (2 * Traits::kDepths));
    }
    const int tile = mfma - Traits::kRowMfmas;
    return ColumnLoader::fragment(reading() + kColumnsAt, tile < Traits::kValueMfmas, tile % Traits::kSumTiles,
                                  index % 2);
  }

 private:
  FA_DEVICE static ByteRows by_rows(const StreamedPacks& packs, const Pack& pack) {
    return ByteRows::packed(pack, packs.head, packs.first_row, packs.rows.end, Traits::kWidth);
  }
  FA_DEVICE static Columns by_columns(const StreamedPacks& packs, const Pack& pack, int first_channel) {
    return {pack.at(packs.head, packs.first_row) + first_channel * kPackRows, packs.rows.end};
  }

  FA_DEVICE LdsBytes reading() const { return lds_ + stage_; }
  FA_DEVICE LdsBytes resting() const { return lds_ + (stage_ ^ kSecondStage); }

  LdsBytes lds_;
  int stage_ = 0;
  RowLoader rows_, first_rows_;
  ColumnLoader columns_;
};

}  // namespace fa::cdna
