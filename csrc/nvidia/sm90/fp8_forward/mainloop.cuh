// The quantized forward kernel's consumer warpgroups, one for every 64 queries.
//
// In its turn, a warpgroup makes P V for one key tile and starts Q K^T for the next. Each P V starts from zero, and is
// added to the fp32 sums. It is made in pieces that fit the registers of the scores.
//
// While a product runs, other instructions issue at half their rate, so the time of a step follows their count. Tiles
// that need no maximum therefore have a loop of their own.
#pragma once

#include <type_traits>

#include "nvidia/sm90/fp8_forward/config.cuh"
#include "nvidia/sm90/fp8_forward/epilogue.cuh"

namespace fa::sm90 {

template <class Config>
class QuantizedForwardConsumer {
  using Storage = QuantizedForwardStorage<Config>;
  using GroupPingPong = PingPong<Storage::kGroups, Config::kTakeTurns>;
  static constexpr int kWidth = Storage::kWidth;
  static constexpr int kScoreBlocks = kPackRows / 8;
  using ScoreTile = Accumulator[kScoreBlocks];
  using ProductTile =
      std::conditional_t<Config::kScheme == Scheme::kSage, IntegerAccumulator, Accumulator>[kScoreBlocks];
  static constexpr int kPieceChannels = min_of(kWidth, kPackRows);
  static constexpr int kPieces = kWidth / kPieceChannels;
  static constexpr bool kSharesRegisters = kPieceChannels == kPackRows;
  using Piece = std::conditional_t<kSharesRegisters, ProductTile, Accumulator[kPieceChannels / 8]>;
  // Beside 64 sums, three consumers have too few registers to keep their scores and still overlap the exponentials.
  // After a failed try they make the scores again.
  static constexpr bool kRemakesScores = Storage::kGroups > 2 && kWidth > 64;
  static constexpr bool kPaced = kRemakesScores;
  static_assert(Storage::kHoldsKeys || !kRemakesScores);
  // Sharp rows set records often, and one failed try costs as much as several maxima.
  static constexpr int kWaryTiles = 6;

 public:
  FA_DEVICE QuantizedForwardConsumer(const Problem& problem, Storage& shared, int warp)
      : problem_(problem), shared_(shared), group_(warp / kGroupWarps), warp_row_(warp * kWarpRows) {}

  FA_DEVICE void run() {
    GroupPingPong::begin(group_);
    for (; open_item(); ++item_) {
      skip_unseen_tiles();
      if (tile_ >= 0) {
        sum_tiles();
        store_rows();
      } else {
        shared_.items.release_early_part(item_at());
        shared_.items.consumer_release(item_at());
      }
    }
  }

 private:
  FA_DEVICE const QuantizedForwardWork& work() const { return shared_.queue[item_]; }
  FA_DEVICE Mask mask() const { return Mask(problem_.window, work().sequence); }
  FA_DEVICE int first_key() const { return (work().first_tile + tile_) * kPackRows; }
  FA_DEVICE auto step_at(int later = 0) const { return PipelineState<Config::kStages>::after(step_ + later); }
  FA_DEVICE auto item_at() const { return PipelineState<Storage::kItemStages>::after(item_); }
  FA_DEVICE const auto& terms() const { return shared_.terms[item_at().stage]; }
  FA_DEVICE const Interval& unmasked() const { return terms().unmasked[group_]; }

  // The four warps must run the very same product, so they take every branch together.
  FA_DEVICE bool any(bool vote) const { return any_in_group(group_, vote); }

  // Unless they are the very same variable, the assembler gives each registers of its own.
  FA_DEVICE static ProductTile& registers_for_products(Piece& partial, ProductTile& own) {
    if constexpr (kSharesRegisters) {
      return partial;
    } else {
      return own;
    }
  }

  FA_DEVICE bool open_item() {
    shared_.items.consumer_wait(item_at());
    tile_ = uniform(terms().tiles) - 1;
    if (tile_ < 0) return false;
    if (item_ == 0) {
      // The first step has no V.
      shared_.steps.consumer_wait(step_at());
      shared_.steps.release_early_part(step_at());
    }
    return true;
  }

  FA_DEVICE void sum_tiles() {
    for (Accumulator& block : out_) block = {};
    softmax_ = {};
    for (int half = 0; half < 2; ++half) row_scales_[half] = terms().rows[warp_row_ + lane_row(half)].scale;
    Piece partial;
    ProductTile own_products;
    ProductTile& products = registers_for_products(partial, own_products);
    const int top_unmasked = uniform(unmasked().end) - 1, lowest_unmasked = max(uniform(unmasked().begin), 0);
    wary_from_ = min(tile_, top_unmasked + 1);
    ScoreScales scales = read_scales();
    start_scores(products);
    end_scores(products);
#pragma unroll 1
    for (;;) {
      float shrink[2] = {1.f, 1.f};
      if (Config::kGeneral || tile_ < lowest_unmasked || tile_ >= wary_from_) {
        weigh(products, scales, shrink);
      } else {
        try_tiles(partial, products, scales, tile_ == top_unmasked ? tile_ : lowest_unmasked);
        if (any(softmax_.may_have_overflowed())) {
          if constexpr (kRemakesScores) {
            start_scores(products);
            wait_for_gemms<0>(products);
          }
          wary_from_ = tile_;
          continue;
        }
      }
      softmax_.add_sums(shrink);
      if (tile_ == 0) shared_.items.release_early_part(item_at());
      shared_.steps.consumer_wait(step_at(1));
      add_values(partial, scales, [&](float sum, float term, int half) { return fmaf(sum, shrink[half], term); });
      if (tile_ < 0) break;
      start_scores(products);
      GroupPingPong::signal(group_);
      // A masked tile says little about the sums of whole ones.
      softmax_.make_room(out_, tile_ + 1 == top_unmasked);
      end_scores(products);
    }
    GroupPingPong::signal(group_);
  }

  // Stops once it has tried tile `lowest`, or one whose weights crowd their range.
  FA_DEVICE void try_tiles(Piece& partial, ProductTile& products, ScoreScales& scales, int lowest) {
#pragma unroll 1
    for (;;) {
      softmax_.template try_weighing<kPaced>(products, scales, weights_);
      // Here the wait hides behind the last exponentials, but only pacing keeps it from splitting them.
      if (kPaced) shared_.steps.consumer_wait(step_at(1));
      if (any(softmax_.crowded() | (tile_ == lowest))) break;
      if (!kPaced) shared_.steps.consumer_wait(step_at(1));
      softmax_.add_sums({1.f, 1.f});
      add_values(partial, scales, [](float sum, float term, int) { return sum + term; });
      start_scores(products);
      GroupPingPong::signal(group_);
      end_scores(products);
    }
  }

  FA_DEVICE void weigh(const ProductTile& products, ScoreScales scales, float (&shrink)[2]) {
    const bool masked = !unmasked().contains(tile_);
    ScoreTile scores;
    take_scores(products, masked, scores, scales);
    const bool unsettled = softmax_.weigh(scores, scales, weights_, shrink);
    if (Config::kGeneral) {
      if (problem_.dropout.rng_state) drop_weights();
    } else if (tile_ <= wary_from_ && any(unsettled)) {
      wary_from_ = tile_ - (uniform(masked) ? 1 : kWaryTiles);
    }
  }

  // The warpgroup only keeps the others going.
  FA_DEVICE void skip_unseen_tiles() {
#pragma unroll 1
    for (const int seen = uniform(terms().seen_tiles[group_]); tile_ >= seen; --tile_) {
      if (!Storage::kHoldsKeys) shared_.steps.consumer_release(step_at());
      ++step_;
      shared_.steps.consumer_wait(step_at());
      GroupPingPong::wait(group_);
      shared_.steps.release_early_part(step_at());
      GroupPingPong::signal(group_);
    }
  }

  FA_DEVICE void start_scores(ProductTile& products) {
    start_row_product<kWidth>(products, false, shared_.q[item_at().stage].k_major(group_ * kGroupRows),
                              shared_.k[step_at().stage].k_major());
  }

  FA_DEVICE void end_scores(ProductTile& products) {
    wait_for_gemms<0>(products);
    if (Storage::kHoldsKeys) return;
    shared_.steps.consumer_release(step_at());
    // Without this, the assembler treats the loops that end here as divergent.
    __syncwarp();
  }

  FA_DEVICE ScoreScales read_scales() const {
    const float2 keys = shared_.k_scales[step_at().stage];
    return {{{row_scales_[0] * keys.x, row_scales_[0] * keys.y}, {row_scales_[1] * keys.x, row_scales_[1] * keys.y}}};
  }

  // Transforms and masks Q K^T. General kernels apply the scales here, so their softmax sees scores.
  FA_DEVICE void take_scores(const ProductTile& products, bool masked, ScoreTile& scores, ScoreScales& scales) const {
    for_each_value<kScoreBlocks>([&](int block, int index) {
      const float product = static_cast<float>(products[block].value[index]);
      scores[block].value[index] = Config::kGeneral ? product * scales.of(block, index) : product;
    });
    if constexpr (Config::kGeneral) {
      const int diagonal = work().first_row + warp_row_ + mask().diagonal();
      transform_products(scores, ScoreTransform(work().transform), first_key() - diagonal);
      scales = {{{1.f, 1.f}, {1.f, 1.f}}};
    }
    if (!masked) return;
    visible_bits<kScoreBlocks>(mask(), work().first_row + warp_row_, first_key()).keep_or_fill(scores, -kInfinity);
    // A scale that has underflowed must not turn a masked score into NaN; one that is NaN must stay so.
    for (auto& row : scales.scale) {
      for (float& scale : row) asm("max.NaN.f32 %0, %0, 0f00800000;" : "+f"(scale));
    }
  }

  FA_DEVICE void drop_weights() {
    const DropoutStream stream(problem_.dropout, work().sequence.index, work().head);
    for_each_draw<kScoreBlocks>(stream, work().first_row + warp_row_, first_key(),
                                [&](int block, int index, bool keep) {
                                  if (!keep) clear_e4m3(weights_, block, index);
                                });
  }

  // Takes the turn, and moves on to the next tile. Its scales are read here: a load behind Q K^T would wait for its
  // end.
  template <class Add>
  FA_DEVICE void add_values(Piece& partial, ScoreScales& scales, Add add) {
    --tile_, ++step_;
    GroupPingPong::wait(group_);
    pin(weights_);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      start_column_product(partial, false, weights_, shared_.v[step_at().stage].k_major(piece * kPieceChannels));
      wait_for_gemms<0>(partial, weights_);
      if (piece == kPieces - 1) {
        scales = read_scales();
        for (auto& row : scales.scale) pin(row[0]), pin(row[1]);
      }
      for_each_value<kPieceChannels / 8>([&](int block, int index) {
        float& sum = out_[piece * kPieceChannels / 8 + block].value[index];
        sum = add(sum, bit_cast<float>(partial[block].value[index]), index / 2);
        pin(sum);
      });
    }
    shared_.steps.release_early_part(step_at());
  }

  FA_DEVICE void store_rows() {
    const EpilogueParams epilogue = work().epilogue;
    const int rows[2] = {warp_row_ + lane_row(0), warp_row_ + lane_row(1)};
    RowResult results[2];
    softmax_.finish({terms().rows[rows[0]].shift, terms().rows[rows[1]].shift}, epilogue.finisher, results);
    float* lse = problem_.lse.data + epilogue.lse_offset;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane_column() == 0 && rows[half] < epilogue.rows) lse[rows[half]] = results[half].lse;
    }
    const float out_scales[2] = {results[0].out_scale, results[1].out_scale};
    scale_dealt_rows(out_, out_scales, terms().v_scales);
    __syncwarp();
    shared_.items.consumer_release(item_at());
    store_dealt_rows_as(problem_.dtype, out_, out_scales, problem_.out,
                        epilogue.out_offset + warp_row_ * problem_.out.row_stride, epilogue.rows - warp_row_,
                        problem_.head_dim_v);
    __syncwarp();
  }

  const Problem& problem_;
  Storage& shared_;
  const int group_, warp_row_;
  uint32_t item_ = 0;
  uint32_t step_ = 0;  // whose K is the tile's
  int tile_ = 0;       // counts down to the item's lowest
  int wary_from_ = 0;  // tiles from this one up take their maximum at once
  float row_scales_[2];
  Accumulator out_[kWidth / 8];
  QuantizedSoftmax::Weights weights_;
  QuantizedSoftmax softmax_;
};

}  // namespace fa::sm90
