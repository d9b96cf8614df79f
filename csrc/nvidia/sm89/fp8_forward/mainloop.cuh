// A block of the forward pass below 16 bits. It takes one tile of queries, each warp one or two strips of it.
#pragma once

#include <type_traits>

#include "nvidia/common/store_permuted_rows.cuh"
#include "nvidia/sm89/fp8_forward/load.cuh"
#include "nvidia/sm89/fp8_forward/softmax.cuh"

namespace fa::sm89 {

template <class Config>
class QuantizedForward {
  static constexpr int kBlockQ = Config::kBlockQ, kBlockK = Config::kBlockK;
  static constexpr int kWarpRows = kBlockQ / Config::kWarps, kStrips = kWarpRows / kStripRows, kBlocks = kBlockK / 8;
  using Loader = QuantizedLoader<Config>;
  using QkBlock = std::conditional_t<Config::kScheme == Scheme::kSage, IntegerAccumulator, Accumulator>;
  using P = Fragment[kBlockK / kStepBytes];

 public:
  FA_DEVICE QuantizedForward(const Problem& problem, const WorkItem& item, char* shared)
      : problem_(problem), item_(set_aside(item)), shared_(shared), variant_(problem, item.sequence.index, item.head) {}

  FA_DEVICE void run(const ForwardOperands& operands, QuantizedSequence start) {
    // Without keys, a sequence may have no rows in the operands. Nothing then depends on terms().
    const Interval seen = mask().keys_of_any(item_.tile * kBlockQ, kBlockQ);
    if (!seen.empty()) attend(Loader(shared_address(shared_), problem_, operands, item_, start, seen), seen);
    unrolled<kStrips>([&](int strip) { store(strip); });
  }

 private:
  FA_DEVICE Mask mask() const { return {problem_.window, item_.sequence}; }
  FA_DEVICE static int warp_row() { return threadIdx.x / kWarpSize * kWarpRows; }
  FA_DEVICE int strip_query(int strip) const { return item_.tile * kBlockQ + warp_row() + strip * kStripRows; }
  FA_DEVICE const auto& terms() const {
    return *reinterpret_cast<const typename Loader::Terms*>(shared_ + Loader::kTileBytes);
  }
  FA_DEVICE const QueryTerms& terms(int strip, int half) const {
    return terms().rows[warp_row() + strip * kStripRows + lane_row(half)];
  }

  FA_DEVICE void attend(const Loader& loader, Interval seen) {
    const auto walk = uniform_copy(TileWalk<Streams::kKeys, kBlockK>(seen));
    float key_scale = loader.start(0, walk.first_row(0));
    const auto masking = uniform_copy(TileMasking<Streams::kKeys, kBlockK>(mask(), strip_query(0), kWarpRows));
    const Interval own_tiles = uniform_copy(mask().keys_of_any(strip_query(0), kWarpRows).tiles(kBlockK));

#pragma unroll 1
    for (int step = 0; step < walk.steps(); ++step) {
      // Wait for this tile, and load the next over the one before.
      wait_for_copies<0>();
      __syncthreads();
      const float scale = key_scale;
      if (step + 1 < walk.steps()) key_scale = loader.start(step + 1, walk.first_row(step + 1));
      if (!own_tiles.contains(walk.tile(step))) continue;

      // S = Q K^T, its softmax, and O += weight * P V.
      QkBlock qk[kStrips][kBlocks] = {};
      multiply_qk(qk, rows_from(loader.queries(), warp_row()), loader.keys(step));
      const int first_key = walk.first_row(step);
      Accumulator scores[kStrips][kBlocks];
      float scales[2 * kStrips], weights[2 * kStrips];
      to_scores(qk, scale, first_key, masking.needed(first_key), scores, scales);
      softmax_.update(scores, scales, out_, weights);
      P p[kStrips];
      unrolled<kStrips>([&](int strip) { round_and_drop(scores[strip], strip, first_key, p[strip]); });
      add_pv(out_, weights, p, loader.values(step));
    }
  }

  // Takes Q K^T through the variant and the mask. A variant needs true values, so the operands' scales come first.
  FA_DEVICE void to_scores(const QkBlock (&qk)[kStrips][kBlocks], float key_scale, int first_key, bool masked,
                           Accumulator (&scores)[kStrips][kBlocks], float (&scales)[2 * kStrips]) const {
    constexpr bool kHasStages = decltype(variant_)::kHasStages;
    unrolled<kStrips>([&](int strip) {
      const float units[2] = {terms(strip, 0).scale * key_scale, terms(strip, 1).scale * key_scale};
      for_each_value<kBlocks>([&](int block, int index) {
        const float dot = static_cast<float>(qk[strip][block].value[index]);
        scores[strip][block].value[index] = kHasStages ? dot * units[index / 2] : dot;
      });
      apply_variant(variant_, scores[strip], lane_position(item_.sequence, item_.head, strip_query(strip), first_key));
      unrolled<2>(
          [&](int half) { scales[2 * strip + half] = variant_.exponent_scale() * (kHasStages ? 1.f : units[half]); });
    });
    rarely(masked, [&] {
      unrolled<kStrips>([&](int strip) {
        visible_bits<kBlocks>(mask(), strip_query(strip), first_key).keep_or_fill(scores[strip], -kInfinity);
      });
    });
  }

  FA_DEVICE void round_and_drop(const Accumulator (&tile)[kBlocks], int strip, int first_key, P& p) const {
    pack_e4m3_tile(p, [&](int block, int index) { return tile[block].value[index]; });
    if (!has_any(Config::kFeatures, kDropout) || !problem_.dropout.rng_state) return;
    const DropoutStream draws(problem_.dropout, item_.sequence.index, item_.head);
    for_each_draw<kBlocks>(draws, strip_query(strip), first_key, [&](int block, int index, bool keep) {
      if (!keep) clear_e4m3(p, block, index);
    });
  }

  FA_DEVICE void store(int strip) {
    const Sequence& sequence = item_.sequence;
    const int row = sequence.begin_q + strip_query(strip), rows = sequence.len_q - strip_query(strip);
    const RowFinisher finisher(problem_, sequence.index, item_.head);
    float out_scales[2];
    unrolled<2>([&](int half) {
      const float shift = terms(strip, half).shift * variant_.scale_log2;
      const RowResult result = softmax_.finish(2 * strip + half, shift, finisher);
      out_scales[half] = result.out_scale;
      if (lane_column() == 0 && lane_row(half) < rows) {
        *problem_.lse.at(sequence.batch_q, row + lane_row(half), item_.head) = result.lse;
      }
    });
    scale_rows(out_[strip], out_scales);
    scale_permuted_channels(out_[strip], terms().v_scales);
    store_permuted_rows_as(problem_.dtype, out_[strip], out_scales, problem_.out,
                           problem_.out.offset(sequence.batch_q, row, item_.head), rows, problem_.head_dim_v);
  }

  const Problem& problem_;
  const WorkItem& item_;
  char* const shared_;
  const Variant<Config::kFeatures> variant_;
  TileSoftmax<kStrips> softmax_;
  Accumulator out_[kStrips][Config::kHeadDim / 8] = {};
};

}  // namespace fa::sm89
