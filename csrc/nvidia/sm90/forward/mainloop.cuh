// The forward kernel's consumer warpgroups, one for every 64 queries.
//
// A step starts Q K^T for one key tile together with P V for the tile before, and does the softmax while the tensor
// cores run P V and then the other consumers' steps. Steps run on across work items: an item's first Q K^T goes with
// the last P V of the one before, so the pipeline fills and drains once per block.
#pragma once

#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm90/forward/config.cuh"
#include "nvidia/sm90/forward/softmax.cuh"
#include "nvidia/sm90/wgmma.cuh"

namespace fa::sm90 {

template <class Config>
class ForwardConsumer {
  using Storage = ForwardStorage<Config>;
  static constexpr DType kDType = Config::kDType;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kScoreBlocks = kBlockK / 8;
  using ScoreTile = Accumulator[kScoreBlocks];

 public:
  FA_DEVICE ForwardConsumer(const Problem& problem, Storage& shared, int warp)
      : problem_(problem), shared_(shared), group_(warp / kGroupWarps), warp_row_(warp * kWarpRows) {}

  FA_DEVICE void run() {
    if (group_ == 0) give_turn(0);
    while (open_item()) {
      first_step();
#pragma unroll 1
      while (steps_left_ > 0) later_step();
    }
    if (items_ == 0) return;
    const Ending ending = work().ending;
    shared_.v_ring.wait_until_filled(v_at_);
    start_values_product();
    float out_scale[2];
    finish_rows(ending, out_scale);
    wait_for_products<0>(out_, weights_);
    store_out(ending, out_scale);
  }

 private:
  FA_DEVICE const ForwardWork& work() const { return shared_.queue[items_ - 1]; }
  FA_DEVICE Mask mask() const { return Mask(problem_.window, work().sequence); }
  // General kernels transform their products first, so their softmax sees scores.
  FA_DEVICE float scale() const { return Config::kGeneral ? 1.f : scale_; }

  FA_DEVICE bool open_item() {
    if (Config::kQStages > 1 && !Config::kQInRegisters && items_ > 0) release_queries();
    steps_left_ = uniform(shared_.queue.wait_for(items_).tiles);
    if (steps_left_ == 0) return false;
    ++items_;
    shared_.q_ring.wait_until_filled(q_at_);
    if constexpr (Config::kQInRegisters) shared_.q[q_at_.stage].load_operands(queries_, warp_row_);
    first_key_ = work().last_tile() * kBlockK;
    unmasked_ = mask().keys_of_all(work().first_row + warp_row_, kWarpRows);
    return true;
  }

  // The block's first item has no P V to pair with: it multiplies whatever is there, and discards the result.
  FA_DEVICE void first_step() {
    const bool has_values = items_ > 1;
    // Shared memory answers slowly while products run, so these reads come before them.
    const Ending ending = shared_.queue[items_ - 2].ending;
    const float next_scale = work().transform.product_scale;
    const int first_dead_row = work().first_dead_row;
    const Mask mask = this->mask();
    const int first_row = work().first_row + warp_row_;

    ScoreTile scores;
    start_products(scores, has_values);
    if (Config::kQInRegisters) release_queries();
    float out_scale[2] = {};
    if (has_values) finish_rows(ending, out_scale);
    scale_ = next_scale;
    take_scores(scores, [&] { return visible_bits<kScoreBlocks>(mask, first_row, first_key_); });
    softmax_.start(scores, scale());

    wait_for_products<0>(out_, weights_);
    if (has_values) release_values();
    TileSums sums;
    weigh<0>(scores, sums);
    end_step(sums, false);
    if (has_values) store_out(ending, out_scale);
    if (!Config::kPaged && uniform(first_dead_row) < kBlockK) {
      shared_.v_ring.wait_until_filled(v_at_);
      shared_.v[v_at_.stage].clear_rows(first_dead_row, kBlockK, group_);
    }
  }

  FA_DEVICE void later_step() {
    ScoreTile scores;
    start_products(scores, true);
    take_scores(scores, [&] { return visible_bits<kScoreBlocks>(mask(), work().first_row + warp_row_, first_key_); });

    // The first weights wait in spare registers until P V has let go of the old ones.
    TileSums sums;
    Accumulator early[max_of(2 * Config::kEarlySteps, 1)];
#pragma unroll
    for (int block = 0; block < 2 * Config::kEarlySteps; ++block)
      early[block] = softmax_.weigh(scores[block], scale(), sums);
    // The assembler would hoist the wait for P V above them, but not above a loop. This one ends at once.
    if (Config::kEarlySteps > 0) shared_.v_ring.wait_until_filled(v_at_);
    wait_for_products<0>(out_, weights_);
    if (Config::kEarlySteps > 0) pin(early);
    release_values();
#pragma unroll
    for (int step = 0; step < Config::kEarlySteps; ++step)
      weights_[step] = pack<kDType>(early[2 * step], early[2 * step + 1]);
    weigh<Config::kEarlySteps>(scores, sums);

    if (__builtin_expect(softmax_.outgrown(sums), false)) {
      float shrink[2];
      softmax_.recover(scores, scale(), sums, shrink);
      scale_rows(out_, shrink);
      sums = {};
      weigh<0>(scores, sums);
    }
    end_step(sums, true);
  }

  FA_DEVICE void start_products(ScoreTile& scores, bool has_values) {
    const auto keys = shared_.k[k_at_.stage].summing_channels();
    shared_.k_ring.wait_until_filled(k_at_);
    wait_for_turn(group_);
    if constexpr (Config::kQInRegisters) {
      start_product<kDType>(scores, queries_, keys, false);
    } else {
      begin_products();
      start_shared_product<kDType, Config::kHeadDim>(
          scores, shared_.q[q_at_.stage].summing_channels(group_ * kGroupRows), keys);
    }
    if (has_values) shared_.v_ring.wait_until_filled(v_at_);
    start_values_product();
    give_turn(next_group_);
  }

  FA_DEVICE void start_values_product() {
    start_product<kDType>(out_, weights_, shared_.v[v_at_.stage].summing_rows(), out_has_terms_);
  }

  // Waits for Q K^T, and transforms and masks it.
  template <class Visible>
  FA_DEVICE void take_scores(ScoreTile& scores, Visible visible) {
    wait_for_products<1>(scores);
    shared_.k_ring.release(k_at_);
    k_at_.advance();
    --steps_left_;
    if (Config::kQStages == 1 && !Config::kQInRegisters && steps_left_ == 0) release_queries();
    if constexpr (Config::kGeneral) {
      const int diagonal = work().first_row + warp_row_ + mask().diagonal();
      transform_products(scores, ScoreTransform(work().transform), first_key_ - diagonal);
    }
    if (!unmasked_.covers(first_key_, kBlockK)) visible().keep_or_fill(scores, -kInfinity);
  }

  template <int kFirstStep>
  FA_DEVICE void weigh(const ScoreTile& scores, TileSums& sums) {
#pragma unroll
    for (int step = kFirstStep; step < kBlockK / 16; ++step) {
      const Accumulator left = softmax_.weigh(scores[2 * step], scale(), sums);
      weights_[step] = pack<kDType>(left, softmax_.weigh(scores[2 * step + 1], scale(), sums));
    }
  }

  FA_DEVICE void end_step(const TileSums& sums, bool out_has_terms) {
    softmax_.accept(sums);
    if (Config::kGeneral && problem_.dropout.rng_state) {
      const DropoutStream stream(problem_.dropout, work().sequence.index, work().head);
      for_each_draw<kScoreBlocks>(
          stream, work().first_row + warp_row_, first_key_, [&](int block, int index, bool keep) {
            if (!keep) weights_[block / 2].word[block % 2 * 2 + index / 2] &= index % 2 ? 0x0000ffffu : 0xffff0000u;
          });
    }
    out_has_terms_ = out_has_terms;
    first_key_ -= kBlockK;
  }

  FA_DEVICE void release_queries() {
    shared_.q_ring.release(q_at_);
    q_at_.advance();
  }

  FA_DEVICE void release_values() {
    shared_.v_ring.release(v_at_);
    v_at_.advance();
  }

  FA_DEVICE void finish_rows(const Ending& ending, float (&out_scale)[2]) const {
    RowResult rows[2];
    softmax_.finish(scale(), ending.finisher, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row_ + lane_row(half);
      out_scale[half] = rows[half].out_scale;
      if (lane_column() == 0 && row < ending.rows) problem_.lse.data[ending.lse_offset + row] = rows[half].lse;
    }
  }

  FA_DEVICE void store_out(const Ending& ending, const float (&out_scale)[2]) const {
    const int64_t row_stride = problem_.out.row_stride;
    uint16_t* first_row = static_cast<uint16_t*>(problem_.out.data) + ending.out_offset + warp_row_ * row_stride;
    store_rows<kDType>(out_, out_scale, first_row, row_stride, ending.rows - warp_row_, problem_.head_dim_v);
  }

  const Problem& problem_;
  Storage& shared_;
  const int group_, warp_row_;
  const int next_group_ = group_ + 1 == Storage::kGroups ? 0 : group_ + 1;
  uint32_t items_ = 0;  // opened so far
  int steps_left_ = 0;
  int first_key_ = 0;
  Interval unmasked_ = {};
  float scale_ = 1.f;
  Cursor<Config::kQStages> q_at_;
  Cursor<Config::kStages> k_at_, v_at_;
  bool out_has_terms_ = false;
  Accumulator out_[Config::kHeadDimV / 8] = {};
  Fragment weights_[kBlockK / 16] = {};
  Fragment queries_[Config::kHeadDim / 16];
  OnlineSoftmax<kScoreBlocks> softmax_;
};

}  // namespace fa::sm90
