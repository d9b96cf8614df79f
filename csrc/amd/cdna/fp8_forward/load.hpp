// How the quantized forward's tiles pass through a StageRing. A stage holds
//
//   K                        one step ahead of V
//   V                        by columns
//   K's biases, exponents    under MXFP4 only; each wave loads 256 bytes of them, or of zeros that nobody reads
#pragma once

#include "amd/cdna/fp8_forward/config.hpp"
#include "amd/cdna/pipeline.hpp"

namespace fa::cdna {

template <class Config>
class QuantizedFeed {
  using Plan = QuantizedForwardPlan<Config>;
  using KeyCopy = PackCopy<typename Plan::Keys, Plan::kThreads>;
  using ValueCopy = PackCopy<typename Plan::Values, Plan::kThreads>;
  static constexpr int kBlockK = Config::kBlockK, kWaveBytes = kWaveSize * 4;
  static constexpr int kValuesAt = Plan::Keys::kBytes, kBiasesAt = kValuesAt + Plan::Values::kBytes;
  static constexpr int kBiasWaves = kBlockK * 4 / kWaveBytes, kExponentsAt = kBiasesAt + kBlockK * 4;
  static constexpr int kStageBytes = kBiasesAt + (Plan::kMxfp4 ? Plan::kWaves * kWaveBytes : 0);
  static_assert(!Plan::kMxfp4 || kExponentsAt + kBlockK * Plan::kExponentBytes <= kStageBytes);

 public:
  static constexpr int kJobs = KeyCopy::kParts + ValueCopy::kParts + Plan::kMxfp4;
  using Ring = StageRing<kStageBytes, KeyCopy::kDirect, kJobs>;

  // Requests the tile whose values begin at `origin`, a multiple of the tile's size.
  FA_DEVICE QuantizedFeed(LdsBytes lds, const PackedHead<Config>& head, int origin)
      : ring_(lds), keys_(head.keys()), values_(head.values()), next_(origin) {
    if constexpr (Plan::kMxfp4) {
      const bool loads_biases = key_copy_.wave < kBiasWaves;
      extras_ = loads_biases ? head.key_biases() : head.key_exponents();
      extra_offset_ = thread_index() * 4 - (loads_biases ? 0 : kBiasWaves * kWaveBytes);
    }
    unrolled<kJobs>([&](auto job) FA_LAMBDA { request<job()>(lds); });
    refresh(key_lane_);
    refresh(value_lane_);
    // The compiler counts its waits in the main loop for the worse of this order and the loop's own.
    pin_order();
  }

  FA_DEVICE Fragment keys(int row_tile, int step) const {
    return Plan::Keys::fragment(ring_.reading(), row_tile, step, key_lane_);
  }
  FA_DEVICE Fragment values(int channel_tile, int row_tile) const {
    return Plan::Values::fragment(ring_.reading(), channel_tile, row_tile, value_lane_);
  }
  FA_DEVICE const Lds<char>* biases() const { return ring_.reading() + kBiasesAt; }
  FA_DEVICE const Lds<char>* exponents() const { return ring_.reading() + kExponentsAt; }

  // Every wave does each job once for each tile, and then calls advance() after its last read of the stage.
  template <int kJob>
  FA_DEVICE void work() {
    const LdsBytes stage = ring_.filling();
    if constexpr (kJob < KeyCopy::kParts) {
      key_copy_.commit(kJob, stage);
    } else if constexpr (kJob < KeyCopy::kParts + ValueCopy::kParts) {
      value_copy_.commit(kJob - KeyCopy::kParts, stage + kValuesAt);
    }
    if constexpr (!KeyCopy::kDirect) pin_order();  // or the load would take registers of its own
    request<kJob>(stage);
  }

  FA_DEVICE void advance() { ring_.advance(); }
  FA_DEVICE void drain() const { ring_.drain(); }

  // A tile that this wave does not read.
  FA_DEVICE void pass() {
    unrolled<kJobs>([&](auto job) FA_LAMBDA { work<job()>(); });
    ring_.skip();
  }

 private:
  template <int kJob>
  FA_DEVICE void request(LdsBytes stage) {
    const int first_key = next_ + Plan::kKeysInStep;
    if constexpr (kJob < KeyCopy::kParts) {
      key_copy_.request(kJob, keys_.window(first_key, kBlockK), stage);
    } else if constexpr (kJob < KeyCopy::kParts + ValueCopy::kParts) {
      value_copy_.request(kJob - KeyCopy::kParts, values_.window(next_, kBlockK), stage + kValuesAt);
    } else {
      const Buffer extras = extras_.window(first_key, kBlockK).buffer;
      extras.load_to_lds<4>(extra_offset_, stage + (kBiasesAt + key_copy_.wave * kWaveBytes));
    }
    if constexpr (kJob == kJobs - 1) next_ += kBlockK;
  }

  Ring ring_;
  ByteRows keys_, extras_;
  ByteColumns<Plan::kWidth> values_;
  int next_;  // the first value of the tile to be requested
  uint32_t key_lane_ = Plan::Keys::lane_offset(), value_lane_ = kValuesAt + Plan::Values::lane_offset();
  uint32_t extra_offset_;
  KeyCopy key_copy_;
  ValueCopy value_copy_;
};

}  // namespace fa::cdna
