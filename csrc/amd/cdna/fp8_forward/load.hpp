// How the quantized forward's tiles pass through a Pipeline. A stage holds
//
//   K                        one step ahead of V
//   V                        transposed
//   K's biases, exponents    under MXFP4 only; each wave loads 256 bytes of them, or of zeros that nobody reads
#pragma once

#include "amd/cdna/fp8_forward/config.hpp"
#include "amd/cdna/pipeline.hpp"
#include "amd/common/row_cursor.hpp"

namespace fa::cdna {

template <class Config>
class QuantizedLoader {
  using Traits = QuantizedForwardTraits<Config>;
  using KeyCopy = TileCopy8<typename Traits::Keys, Traits::kThreads>;
  using ValueCopy = TileCopy8<typename Traits::Values, Traits::kThreads>;
  static constexpr int kBlockK = Config::kBlockK, kWaveBytes = kWaveSize * 4;
  static constexpr int kValuesAt = Traits::Keys::kBytes, kBiasesAt = kValuesAt + Traits::Values::kBytes;
  static constexpr int kBiasWaves = kBlockK * 4 / kWaveBytes, kExponentsAt = kBiasesAt + kBlockK * 4;
  static constexpr int kStageBytes = kBiasesAt + (Traits::kMxfp4 ? Traits::kWaves * kWaveBytes : 0);
  static_assert(!Traits::kMxfp4 || kExponentsAt + kBlockK * Traits::kExponentBytes <= kStageBytes);

 public:
  static constexpr int kFillers = KeyCopy::kParts + ValueCopy::kParts + Traits::kMxfp4;
  using Stages = Pipeline<kStageBytes, KeyCopy::kDirect, kFillers>;

  // Requests the walk's first tile.
  FA_DEVICE QuantizedLoader(LdsBytes lds, const QuantizedHead<Config>& head, const typename Traits::Walk& walk)
      : stages_(lds), keys_(head.keys()), values_(head.values()), next_(walk) {
    if constexpr (Traits::kMxfp4) {
      const bool loads_biases = key_copy_.wave < kBiasWaves;
      extras_ = loads_biases ? head.key_biases() : head.key_exponents();
      extra_offset_ = thread_index() * 4 - (loads_biases ? 0 : kBiasWaves * kWaveBytes);
    }
    unrolled<kFillers>([&](auto filler) FA_LAMBDA { request<filler()>(lds); });
    refresh(key_lane_);
    refresh(value_lane_);
    // The compiler counts its waits in the main loop for the worse of this order and the loop's own.
    pin_order();
  }

  FA_DEVICE Fragment keys(int row_tile, int step) const {
    return Traits::Keys::fragment(stages_.reading(), row_tile, step, key_lane_);
  }
  FA_DEVICE Fragment values(int channel_tile, int row_tile) const {
    return Traits::Values::fragment(stages_.reading(), channel_tile, row_tile, value_lane_);
  }
  FA_DEVICE const Lds<char>* biases() const { return stages_.reading() + kBiasesAt; }
  FA_DEVICE const Lds<char>* exponents() const { return stages_.reading() + kExponentsAt; }

  // Every wave does each filler once for each tile, and then calls advance() after its last read of the stage.
  template <int kFiller>
  FA_DEVICE void load(Constant<kFiller>) {
    const LdsBytes stage = stages_.filling();
    if constexpr (kFiller < KeyCopy::kParts) {
      key_copy_.commit(kFiller, stage);
    } else if constexpr (kFiller < KeyCopy::kParts + ValueCopy::kParts) {
      value_copy_.commit(kFiller - KeyCopy::kParts, stage + kValuesAt);
    }
    if constexpr (!KeyCopy::kDirect) pin_order();  // or the load would take registers of its own
    request<kFiller>(stage);
  }

  FA_DEVICE void advance() { stages_.advance(); }
  FA_DEVICE void drain() const { stages_.drain(); }

  // A tile that this wave does not read.
  FA_DEVICE void skip_tile() {
    unrolled<kFillers>([&](auto filler) FA_LAMBDA { load(filler); });
    stages_.skip();
  }

 private:
  template <int kFiller>
  FA_DEVICE void request(LdsBytes stage) {
    const int first_key = next_.row() + Traits::kKeysInStep;
    if constexpr (kFiller < KeyCopy::kParts) {
      key_copy_.request(kFiller, keys_.tile(first_key, kBlockK), stage);
    } else if constexpr (kFiller < KeyCopy::kParts + ValueCopy::kParts) {
      value_copy_.request(kFiller - KeyCopy::kParts, values_.tile(next_.row(), kBlockK), stage + kValuesAt);
    } else {
      const Buffer extras = extras_.tile(first_key, kBlockK).buffer;
      extras.load_to_lds<4>(extra_offset_, stage + (kBiasesAt + key_copy_.wave * kWaveBytes));
    }
    if constexpr (kFiller == kFillers - 1) next_.advance();
  }

  Stages stages_;
  ByteRows keys_, extras_;
  TransposedBytes<Traits::kWidth> values_;
  RowCursor<typename Traits::Walk> next_;  // the tile to be requested
  uint32_t key_lane_ = Traits::Keys::lane_offset(), value_lane_ = kValuesAt + Traits::Values::lane_offset();
  uint32_t extra_offset_;
  KeyCopy key_copy_;
  ValueCopy value_copy_;
};

}  // namespace fa::cdna
