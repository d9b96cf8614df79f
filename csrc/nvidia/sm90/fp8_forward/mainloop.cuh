// The quantized forward kernel's consumer warpgroups, one for every 64 queries.
//
// The warpgroups ping-pong: while one runs P V for a key tile and starts Q K^T for the next, the others exponentiate.
// The tensor cores sum FP8 in about 13 bits, so each P V starts from zero and is then added to O in fp32. It is made in
// parts that fit the registers which S has just left.
//
// While a GEMM runs, other instructions issue at half their rate, so the time of a step follows their count. While all
// its rows are flat, a warpgroup therefore speculates that it needs no maximum, in a loop of its own; see softmax.cuh.
#pragma once

#include <type_traits>

#include "nvidia/sm90/fp8_forward/epilogue.cuh"

namespace fa::sm90 {

template <class Config>
class QuantizedForwardConsumer {
  using Storage = QuantizedForwardStorage<Config>;
  using GroupPingPong = PingPong<Storage::kGroups, Config::kPingPong>;
  static constexpr int kWidth = Storage::kWidth;
  static constexpr int kScoreBlocks = kOperandRows / 8;
  using ScoreTile = Accumulator[kScoreBlocks];
  using QkTile = std::conditional_t<Config::kScheme == Scheme::kSage, IntegerAccumulator, Accumulator>[kScoreBlocks];
  static constexpr int kPartChannels = min_of(kWidth, kOperandRows);
  static constexpr int kParts = kWidth / kPartChannels;
  static constexpr bool kSharesRegisters = kPartChannels == kOperandRows;
  using PartOfO = Accumulator[kPartChannels / 8];
  using PartialO = std::conditional_t<kSharesRegisters, QkTile, PartOfO>;
  using Epilogue = QuantizedEpilogue<Config>;
  // Beside 64 registers of O, three consumers have too few to keep S and still overlap the exponentials. After a failed
  // speculation they compute Q K^T again.
  static constexpr bool kRecomputesQk = Storage::kGroups > 2 && kWidth > 64;
  static constexpr bool kPaced = kRecomputesQk;
  static_assert(Storage::kHoldsKeys || !kRecomputesQk);
  static constexpr bool kMayDrop = has_any(Config::kFeatures, kDropout);
  static constexpr bool kSpeculates = !Storage::kHasStages && !kMayDrop;

 public:
  FA_DEVICE QuantizedForwardConsumer(const QuantizedForwardArguments& arguments, Storage& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        group_(warp / kGroupWarps),
        warp_row_(warp * kWarpRows) {}

  FA_DEVICE void run() {
    GroupPingPong::begin(group_);
    for (; open_item(); ++item_) {
      skip_unseen_tiles();
      if (tile_ >= 0) {
        attend();
      } else {
        shared_.items.release_early_part(item_state());
      }
      shared_.items.consumer_release(item_state());
      // Without this, the assembler treats the loop as divergent.
      __syncwarp();
    }
  }

 private:
  FA_DEVICE const auto& work() const { return shared_.queue[item_]; }
  FA_DEVICE Mask mask() const { return Mask(problem_.window, work().sequence); }
  FA_DEVICE int first_key() const { return work().first_key(tile_); }
  FA_DEVICE auto step_state(int later = 0) const { return PipelineState<Config::kStages>::after(step_ + later); }
  FA_DEVICE auto item_state() const { return PipelineState<Storage::kItemStages>::after(item_); }
  FA_DEVICE const auto& terms() const { return shared_.terms[item_state().stage]; }
  FA_DEVICE const Interval& unmasked() const { return terms().unmasked[group_]; }

  // Whether rows may turn flat after the tile that follows so many unmasked ones. A masked tile says little about the
  // sums of the others, and to ask after every tile would take longer than Q K^T hides.
  FA_DEVICE static bool is_sampled(uint32_t earlier) { return earlier < 2 || earlier % 8 == 0; }

  // For this tile's V and the next one's K.
  FA_DEVICE void wait_for_operands() { shared_.steps.consumer_wait(step_state(1)); }

  // The four warps must run the very same GEMM, so they take every branch together.
  FA_DEVICE bool any(bool vote) const { return any_in_group(group_, vote); }

  // Unless they are the very same variable, the assembler gives each registers of its own.
  FA_DEVICE static QkTile& registers_for_qk(PartialO& partial, QkTile& own) {
    if constexpr (kSharesRegisters) {
      return partial;
    } else {
      return own;
    }
  }

  FA_DEVICE bool open_item() {
    shared_.items.consumer_wait(item_state());
    tile_ = uniform(terms().tiles) - 1;
    if (tile_ < 0) return false;
    if (item_ == 0) {
      // The first step has no V.
      shared_.steps.consumer_wait(step_state());
      shared_.steps.release_early_part(step_state());
    }
    return true;
  }

  FA_DEVICE void attend() {
    for (Accumulator& block : out_) block = {};
    softmax_ = {};
    for (int half = 0; half < 2; ++half) row_scales_[half] = terms().rows[warp_row_ + lane_row(half)].scale;
    PartialO partial;
    QkTile own_qk;
    QkTile& qk = registers_for_qk(partial, own_qk);
    const int top_unmasked = uniform(unmasked().end) - 1, lowest_unmasked = uniform(unmasked().begin);
    bool flat = false;
    ScoreScales scales = read_scales();
    float weights[2] = {};
    const auto add_weighted = [&](float sum, float term, int half) { return fmaf(term, weights[half], sum); };
    // S = Q K^T for the first tile.
    start_qk(qk);
    finish_qk(qk);
#pragma unroll 1
    for (;;) {
      // P = exp2(S - offset). A failed speculation is done again with the maximum.
      const bool whole = tile_ >= lowest_unmasked && tile_ <= top_unmasked;
      if (!kSpeculates || !flat || !whole) {
        exponentiate_with_maximum(qk, !whole, scales, weights);
      } else {
        speculate_on_tiles(partial, qk, scales, lowest_unmasked);
        if (any(softmax_.may_have_overflowed())) {
          if constexpr (kRecomputesQk) {
            start_qk(qk);
            wait_for_gemms<0>(qk);
          }
          flat = false;
          continue;
        }
        if (!kPaced) wait_for_operands();
        weights[0] = weights[1] = 1.f;
      }
      softmax_.add_sums(weights);
      if (tile_ == 0) break;
      // O += weight * P V.
      const bool sampled = whole && is_sampled(top_unmasked - tile_);
      add_pv(partial, scales, add_weighted);
      // S = Q K^T for the next tile. Meanwhile rows turn sharp or flat.
      start_qk(qk);
      GroupPingPong::signal(group_);
      if constexpr (kSpeculates) {
        softmax_.let_rows_turn_sharp();
        flat = sampled && !any(!softmax_.let_rows_turn_flat(out_, weights));
      }
      finish_qk(qk);
    }
    add_last_pv_and_store(partial, add_weighted);
  }

  // Stops once it has exponentiated tile `lowest`, or one after which a row is no longer flat.
  FA_DEVICE void speculate_on_tiles(PartialO& partial, QkTile& qk, ScoreScales& scales, int lowest) {
#pragma unroll 1
    for (;;) {
      // P = exp2(S - offset), with the base as the offset.
      softmax_.template speculate<kPaced>(qk, scales, p_);
      // Here the wait hides behind the last exponentials, but only pacing keeps it from splitting them.
      if (kPaced) wait_for_operands();
      if (any(!softmax_.stays_flat() | (tile_ == lowest))) break;
      if (!kPaced) wait_for_operands();
      // O += P V.
      softmax_.add_sums({1.f, 1.f});
      add_pv(partial, scales, [](float sum, float term, int) { return sum + term; });
      // S = Q K^T for the next tile.
      start_qk(qk);
      GroupPingPong::signal(group_);
      finish_qk(qk);
    }
  }

  FA_DEVICE void exponentiate_with_maximum(const QkTile& qk, bool masked, ScoreScales scales, float (&weights)[2]) {
    ScoreTile scores;
    to_scores(qk, masked, scores, scales);
    softmax_.exponentiate_with_maximum(scores, scales, p_, out_, weights, [&] { wait_for_operands(); });
    if (kMayDrop && problem_.dropout.rng_state) apply_dropout();
  }

  // The warpgroup only keeps the others going.
  FA_DEVICE void skip_unseen_tiles() {
#pragma unroll 1
    for (const int seen = uniform(terms().seen_tiles[group_]); tile_ >= seen; --tile_) {
      if (!Storage::kHoldsKeys) shared_.steps.consumer_release(step_state());
      ++step_;
      shared_.steps.consumer_wait(step_state());
      GroupPingPong::wait(group_);
      shared_.steps.release_early_part(step_state());
      GroupPingPong::signal(group_);
    }
  }

  FA_DEVICE void start_qk(QkTile& qk) {
    start_gemm8_ss<kWidth>(qk, false, shared_.q[item_state().stage].k_major(group_ * kGroupRows),
                           shared_.k[step_state().stage].k_major());
  }

  FA_DEVICE void finish_qk(QkTile& qk) {
    wait_for_gemms<0>(qk);
    if (Storage::kHoldsKeys) return;
    shared_.steps.consumer_release(step_state());
    // Without this, the assembler treats the loops that end here as divergent.
    __syncwarp();
  }

  FA_DEVICE ScoreScales read_scales() const {
    const float2 keys = shared_.k_scales[step_state().stage];
    return {{{row_scales_[0] * keys.x, row_scales_[0] * keys.y}, {row_scales_[1] * keys.x, row_scales_[1] * keys.y}}};
  }

  // Takes Q K^T through the variant and the mask. A variant needs true values, so the operands' scales come first.
  FA_DEVICE void to_scores(const QkTile& qk, bool masked, ScoreTile& scores, ScoreScales& scales) const {
    for_each_value<kScoreBlocks>([&](int block, int index) {
      const float dot = static_cast<float>(qk[block].value[index]);
      scores[block].value[index] = Storage::kHasStages ? dot * scales.of(block, index) : dot;
    });
    if constexpr (Storage::kHasStages) {
      const auto variant = work().variant;
      apply_variant(variant, scores,
                    lane_position(work().sequence, work().head, work().first_row + warp_row_, first_key()));
      const float scale = variant.exponent_scale();
      scales = {{{scale, scale}, {scale, scale}}};
    }
    if (!masked) return;
    visible_bits<kScoreBlocks>(mask(), work().first_row + warp_row_, first_key()).keep_or_fill(scores, -kInfinity);
    // A scale that has underflowed must not turn a masked score into NaN; one that is NaN must stay so.
    for (auto& row : scales.scale) {
      for (float& scale : row) asm("max.NaN.f32 %0, %0, 0f00800000;" : "+f"(scale));
    }
  }

  FA_DEVICE void apply_dropout() {
    const DropoutStream stream(problem_.dropout, work().sequence.index, work().head);
    for_each_draw<kScoreBlocks>(stream, work().first_row + warp_row_, first_key(),
                                [&](int block, int index, bool keep) {
                                  if (!keep) clear_e4m3(p_, block, index);
                                });
  }

  FA_DEVICE void start_pv(PartialO& partial, int part) {
    if (part == 0) GroupPingPong::wait(group_);
    start_gemm8_rs(partial, false, p_, shared_.v[step_state().stage].k_major(part * kPartChannels));
  }

  // A row at a time, so that its weight is read from the registers only once.
  template <class Add>
  FA_DEVICE void add_part(const PartialO& partial, int part, Add add) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for_each_value<kPartChannels / 8>([&](int block, int index) {
        if (index / 2 != half) return;
        float& sum = out_[part * kPartChannels / 8 + block].value[index];
        sum = add(sum, bit_cast<float>(partial[block].value[index]), half);
        pin(sum);
      });
    }
  }

  // O += P V, in this warpgroup's turn of the ping-pong. It moves on to the next tile, whose scales are read here: a
  // load behind Q K^T would wait for that GEMM's end.
  template <class Add>
  FA_DEVICE void add_pv(PartialO& partial, ScoreScales& scales, Add add) {
    --tile_, ++step_;
    pin(p_);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      start_pv(partial, part);
      wait_for_gemms<0>(partial, p_);
      if (part == kParts - 1) {
        scales = read_scales();
        for (auto& row : scales.scale) pin(row[0]), pin(row[1]);
      }
      add_part(partial, part, add);
    }
    shared_.steps.release_early_part(step_state());
  }

  // The rows are finished under the first part of P V, and each part is stored under the next.
  template <class Add>
  FA_DEVICE void add_last_pv_and_store(PartialO& partial, Add add) {
    const auto start = [&](int part) {
      start_pv(partial, part);
      if (part == kParts - 1) GroupPingPong::signal(group_);
    };
    const auto finish = [&](int part) {
      wait_for_gemms<0>(partial, p_);
      if (part == kParts - 1) shared_.steps.release_early_part(step_state());
      add_part(partial, part, add);
    };
    ++step_;
    pin(p_);
    start(0);
    keep_instruction_order();
    shared_.items.release_early_part(item_state());
    if (kRecomputesQk) finish(0);  // There are no registers to do it later.
    const Epilogue epilogue(arguments_, work().epilogue, terms(), softmax_, warp_row_);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (!kRecomputesQk) finish(part);
      if (part + 1 < kParts) start(part + 1);
      epilogue.store(reinterpret_cast<PartOfO&>(out_[part * kPartChannels / 8]), part * kPartChannels);
    }
  }

  const QuantizedForwardArguments& arguments_;
  const Problem& problem_;
  Storage& shared_;
  const int group_, warp_row_;
  uint32_t item_ = 0;
  uint32_t step_ = 0;  // whose K is the tile's
  int tile_ = 0;       // counts down to the item's lowest
  float row_scales_[2];
  Accumulator out_[kWidth / 8];
  QuantizedSoftmax::P p_;
  QuantizedSoftmax softmax_;
};

}  // namespace fa::sm90
