// The forward kernel's consumer warpgroups, one for every 64 queries.
//
// A step starts Q K^T for one key tile together with P V for the tile before, and does the softmax while the tensor
// cores run P V and then the other consumers' steps. Steps run on across work items: an item's first Q K^T goes with
// the last P V of the one before, so the pipeline fills and drains once per block.
#pragma once

#include "nvidia/sm90/forward/config.cuh"
#include "nvidia/sm90/wgmma.cuh"

namespace fa::sm90 {

// An item's score function. Memory answers slowly while GEMMs run, so all that it needs stays in registers.
template <class Function>
struct HeldFunction {
  UserStage<Function> stage;
  At<> first;

  template <int kBlocks>
  FA_DEVICE void apply(Accumulator (&tile)[kBlocks], int first_key) const {
    for_each_score<kBlocks, false>(first.moved(0, first_key + lane_column() - first.key),
                                   [&](int block, int index, const At<>& at) {
                                     tile[block].value[index] = stage.score(tile[block].value[index], at);
                                   });
  }
};

template <class Config>
class ForwardConsumer {
  using Storage = ForwardStorage<Config>;
  static constexpr DType kDType = Config::kDType;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kScoreBlocks = kBlockK / 8;
  static constexpr bool kHasFunction = has_any(Config::kFeatures, kScoreFunction);
  using ScoreTile = Accumulator[kScoreBlocks];

  // A single stage of Q is refilled only after an item's last Q K^T, so the wait for it has time to end the rows.
  static constexpr bool kQComesLate = Config::kQStages == 1;

  // What an item's first step needs to know.
  struct Opening {
    int steps, first_dead_row, first_query;
    float scale;
    Mask mask;
  };

  // What a step reads ahead of its scores, since shared memory and L2 answer slowly.
  struct StepMask {
    StepBits<Storage::kListed, kScoreBlocks> bits;
    float scale;  // that goes with the bias
  };

 public:
  FA_DEVICE ForwardConsumer(const ForwardArguments& arguments, Storage& shared, int warp)
      : problem_(arguments.problem),
        order_(arguments.order),
        bias_(arguments.bias),
        out_map_(arguments.out),
        shared_(shared),
        warp_(warp),
        group_(warp / kGroupWarps) {}

  FA_DEVICE void run() {
    if (group_ == 0) ping_pong_signal(0);
    for (;;) {
      // Close the old item, and open the next. Shared memory answers slowly while GEMMs run, so these reads go
      // together.
      const RowTotals totals = softmax_.totals(scale_);
      if (!kQComesLate) wait_for_queries();
      Epilogue<Config> epilogue = epilogue_of_item();
      if (kQComesLate) {
        if (items_ > 0) epilogue.finish_rows(work(), totals);
        wait_for_queries();
      }
      const Opening opening = open_item();
      steps_left_ = uniform(opening.steps);
      if (steps_left_ == 0) return drain(epilogue, totals);

      ++items_;
      first_step(opening, epilogue, totals);
#pragma unroll 1
      while (steps_left_ > 0) later_step();
    }
  }

 private:
  FA_DEVICE const auto& work(int later = 0) const { return shared_.queue[items_ - 1 + later]; }
  FA_DEVICE auto& q_pipeline() const { return shared_.q_pipeline[Storage::kQParts > 1 ? group_ : 0]; }
  FA_DEVICE Mask mask() const { return Mask(problem_.window, work().sequence); }
  // The bits of a row's number within the warp that count its queries. The others count packed heads.
  FA_DEVICE int query_bits() const {
    return Config::kPacks == 1 && order_.packing.queries.value < kWarpRows ? order_.packing.queries.value - 1 : ~0;
  }
  FA_DEVICE const WarpWork<Config>& own(int later = 0) const {
    return shared_.warp_work[(items_ - 1 + later) % Storage::kWarpWorkStages][warp_];
  }
  FA_DEVICE Epilogue<Config> epilogue_of_item() const {
    return {problem_, order_, own().epilogue, query_origin(work().sequence, own().first_query, own().head), warp_};
  }

  FA_DEVICE void wait_for_queries() {
    if (Config::kQStages > 1 && !Config::kQInRegisters && items_ > 0) release_queries();
    q_pipeline().consumer_wait(q_state_);
  }

  // After the last item, this gives no steps, and nothing else of use.
  FA_DEVICE Opening open_item() {
    if constexpr (Config::kQInRegisters) shared_.q[q_state_.stage].load_operands(queries_, warp_ * kWarpRows);
    const auto& next = work(1);
    first_key_ = next.walk.first_row(0);
    masking_ = own(1).masking;
    return {next.walk.steps(), next.first_dead_row, own(1).first_query,
            has_bias() ? kLog2e : own(1).variant.exponent_scale(), Mask(problem_.window, next.sequence)};
  }

  // The last P V, and its epilogue.
  FA_DEVICE void drain(Epilogue<Config>& epilogue, const RowTotals& totals) {
    if (items_ == 0) return;
    shared_.v_pipeline.consumer_wait(v_state_);
    start_pv_gemm();
    if (!kQComesLate) epilogue.finish_rows(work(), totals);
    wait_for_gemms<0>(out_, p_);
    store_output(epilogue);
    if (Storage::kStagesOut) wait_until_boxes_are_read();
  }

  // The block's first item has no P V to pair with: it multiplies whatever is there, and discards the result.
  FA_DEVICE void first_step(const Opening& opening, Epilogue<Config>& epilogue, const RowTotals& totals) {
    const bool has_values = items_ > 1;
    if constexpr (kHasFunction) function_ = {own().variant.user_stage(), position()};

    // Issue this item's first S = Q K^T, and the last O += P V of the item before.
    ScoreTile scores;
    StepMask step_mask;
    start_gemms(scores, step_mask, has_values);
    if (Config::kQInRegisters) release_queries();

    // Under these GEMMs, end the old item's rows and find the mask. Then take the new rows' maxima.
    if (!kQComesLate && has_values) epilogue.finish_rows(work(-1), totals);
    ValueBits<kScoreBlocks> visible{};
    if (masking_.needed(first_key_))
      visible = visible_bits<kScoreBlocks>(opening.mask, opening.first_query, first_key_, query_bits());
    for (auto& row : visible.word) asm volatile("" : "+r"(row[0]));  // Or it would sink below the wait for S.
    scale_ = opening.scale;
    take_scores(scores, step_mask, [&] { return visible; });
    softmax_.start(scores, scale_);

    // Wait for P V, release V, and exponentiate.
    wait_for_gemms<0>(out_, p_);
    if (has_values) release_values();
    TileSums sums;
    exponentiate<0>(scores, sums);
    end_step(sums, false);

    // Store the old item's output.
    if (has_values) store_output(epilogue);

    // Zero the rows of V that lie past the sequence.
    if (uniform(opening.first_dead_row) < kBlockK) {
      shared_.v_pipeline.consumer_wait(v_state_);
      shared_.v[v_state_.stage].clear_rows(opening.first_dead_row, kBlockK, group_);
    }
  }

  FA_DEVICE void later_step() {
    // Issue S = Q K^T for this tile and O += P V for the one before. Wait for S, and release K.
    ScoreTile scores;
    StepMask step_mask;
    start_gemms(scores, step_mask, true);
    take_scores(scores, step_mask,
                [&] { return visible_bits<kScoreBlocks>(mask(), own().first_query, first_key_, query_bits()); });

    // Exponentiate the first keys into spare registers, while P V still reads the old P.
    TileSums sums;
    Accumulator early[max_of(2 * Config::kEarlySteps, 1)];
#pragma unroll
    for (int block = 0; block < 2 * Config::kEarlySteps; ++block)
      early[block] = softmax_.exponentiate(scores[block], scale_, sums);
    // The assembler would hoist the wait for P V above them, but not above a loop. This one ends at once.
    if (Config::kEarlySteps > 0) shared_.v_pipeline.consumer_wait(v_state_);

    // Wait for P V, release V, and exponentiate the other keys.
    wait_for_gemms<0>(out_, p_);
    if (Config::kEarlySteps > 0) pin(early);
    release_values();
#pragma unroll
    for (int step = 0; step < Config::kEarlySteps; ++step)
      p_[step] = pack<kDType>(early[2 * step], early[2 * step + 1]);
    exponentiate<Config::kEarlySteps>(scores, sums);

    // Lazy rescaling: only if P has grown too large, update the maximum, rescale O and exponentiate again.
    if (__builtin_expect(softmax_.needs_rescale(sums), false)) {
      float rescale[2];
      softmax_.update_maximum(scores, scale_, sums, rescale);
      scale_rows(out_, rescale);
      sums = {};
      exponentiate<0>(scores, sums);
    }
    end_step(sums, true);
  }

  FA_DEVICE void start_gemms(ScoreTile& scores, StepMask& step_mask, bool has_values) {
    const auto keys = shared_.k[k_state_.stage].k_major();
    shared_.k_pipeline.consumer_wait(k_state_);
    ListedStep step;
    if constexpr (Storage::kListed) step = shared_.steps[k_state_.stage][group_];
    if constexpr (Storage::kStagesBias) step_mask.scale = own().variant.exponent_scale() * kLn2;
    ping_pong_wait(group_);
    if constexpr (Config::kQInRegisters) {
      start_gemm_rs<kDType>(scores, queries_, keys, false);
    } else {
      begin_gemms();
      start_gemm_ss<kDType, Config::kHeadDim>(scores, shared_.q[q_state_.stage].k_major(group_ * kGroupRows), keys);
    }
    if constexpr (Storage::kListed) {
      first_key_ = step.first_row;
      step_mask.bits.load(problem_.mask_plan.cells, step, warp_ * kWarpRows);
    }
    if (has_values) shared_.v_pipeline.consumer_wait(v_state_);
    start_pv_gemm();
    ping_pong_signal(next_group_);
  }

  FA_DEVICE void start_pv_gemm() {
    start_gemm_rs<kDType>(out_, p_, shared_.v[v_state_.stage].mn_major(), accumulates_);
  }

  // Waits for Q K^T, and applies the variant and the mask.
  template <class Visible>
  FA_DEVICE void take_scores(ScoreTile& scores, const StepMask& step_mask, Visible visible) {
    wait_for_gemms<1>(scores);
    if (!Storage::kStagesBias) release_keys();
    --steps_left_;
    if (Config::kQStages == 1 && !Config::kQInRegisters && steps_left_ == 0) release_queries();
    if constexpr (kHasFunction) {
      function_.apply(scores, first_key_);
    } else if constexpr (VariantBeforeBias<Config::kFeatures>::kHasStages) {
      apply_variant(VariantBeforeBias<Config::kFeatures>(own().variant), scores, position());
    }
    if constexpr (Storage::kStagesBias) {
      if (Storage::kBiasApart) shared_.bias_barrier(k_state_.stage).wait(k_state_.parity);
      if (bias_.staged) {
        shared_.bias[k_state_.stage].template add_to<kDType, false>(scores, bias_, warp_ * kWarpRows,
                                                                    InNaturalUnits{step_mask.scale});
        __syncwarp();
      } else if (has_bias()) {
        add_bias_in_place<false>({problem_.mask, work().sequence, own().head}, scores, position(),
                                 InNaturalUnits{step_mask.scale});
      }
      release_keys();
    }
    if constexpr (has_any(Config::kFeatures, kCacheMask)) {
      if (masking_.needed(first_key_)) {
        add_cache_mask(problem_, order_.packing, work(), warp_ * kWarpRows, masking_, first_key_, scale_, scores);
      }
    }
    step_mask.bits.hide(scores, -kInfinity, masking_.needed(first_key_), visible);
  }

  FA_DEVICE bool has_bias() const { return Storage::kStagesBias && problem_.mask.additive(); }
  FA_DEVICE At<> position() const { return lane_position(work().sequence, own().head, own().first_query, first_key_); }

  template <int kFirstStep>
  FA_DEVICE void exponentiate(const ScoreTile& scores, TileSums& sums) {
#pragma unroll
    for (int step = kFirstStep; step < kBlockK / 16; ++step) {
      const Accumulator low = softmax_.exponentiate(scores[2 * step], scale_, sums);
      p_[step] = pack<kDType>(low, softmax_.exponentiate(scores[2 * step + 1], scale_, sums));
    }
  }

  FA_DEVICE void end_step(const TileSums& sums, bool accumulates) {
    softmax_.accept(sums);
    if (has_any(Config::kFeatures, kDropout) && problem_.dropout.rng_state) {
      const DropoutStream stream(problem_.dropout, work().sequence.index, own().head);
      for_each_draw<kScoreBlocks>(stream, own().first_query, first_key_, [&](int block, int index, bool keep) {
        if (!keep) p_[block / 2].word[block % 2 * 2 + index / 2] &= index % 2 ? 0x0000ffffu : 0xffff0000u;
      });
    }
    accumulates_ = accumulates;
    first_key_ = work().walk.row_after(work().walk.steps() - steps_left_ - 1, first_key_);
  }

  FA_DEVICE void store_output(const Epilogue<Config>& epilogue) {
    if (__builtin_expect(epilogue.is_part(), false)) {
      epilogue.store_part(out_);
    } else if constexpr (Storage::kStagesOut) {
      epilogue.store_staged(out_, shared_.out[warp_], out_map_);
    } else {
      epilogue.store_directly(out_);
    }
  }

  FA_DEVICE void release_queries() {
    q_pipeline().consumer_release(q_state_);
    q_state_.advance();
  }

  FA_DEVICE void release_keys() {
    shared_.k_pipeline.consumer_release(k_state_);
    k_state_.advance();
  }

  FA_DEVICE void release_values() {
    shared_.v_pipeline.consumer_release(v_state_);
    v_state_.advance();
  }

  const Problem& problem_;
  const ForwardOrder& order_;
  const BiasSource& bias_;
  const CUtensorMap& out_map_;
  Storage& shared_;
  const int warp_, group_;
  const int next_group_ = group_ + 1 == Storage::kGroups ? 0 : group_ + 1;
  uint32_t items_ = 0;  // opened so far
  int steps_left_ = 0;
  int first_key_ = 0;
  TileMasking<Streams::kKeys, kBlockK> masking_ = {};
  float scale_ = 1.f;
  PresentIf<kHasFunction, HeldFunction<score::Function>> function_ = {};
  PipelineState<Config::kQStages> q_state_;
  PipelineState<Config::kStages> k_state_, v_state_;
  bool accumulates_ = false;
  Accumulator out_[Config::kHeadDimV / 8] = {};
  Fragment p_[kBlockK / 16] = {};
  Fragment queries_[Config::kHeadDim / 16];
  OnlineSoftmax<kScoreBlocks, kDType, Storage::kStagesBias> softmax_;
};

}  // namespace fa::sm90
