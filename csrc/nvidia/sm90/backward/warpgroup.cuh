// What every consumer warpgroup of the backward kernel does: it goes through the items, and turns S and dP into P and
// dS.
#pragma once

#include "nvidia/sm90/backward/bias_gradient.cuh"
#include "nvidia/sm90/backward/epilogue.cuh"
#include "nvidia/sm90/backward/load.cuh"
#include "nvidia/sm90/wgmma.cuh"

namespace fa::sm90 {

template <class Pass>
struct BackwardGroup {
  using Config = typename Pass::Config;
  using Storage = BackwardStorage<Pass>;
  static constexpr bool kKeysResident = Pass::kKeysResident;
  static constexpr int kColumns = Pass::kStreamedRows;
  static constexpr int kBlocks = kColumns / 8;
  using Step = PassStep<Pass>;
  using ScoreTile = Accumulator[kBlocks];
  using Operands = Fragment[kBlocks / 2];

  const BackwardArguments& arguments;
  const Problem& problem;
  Storage& shared;
  const int warp, group;
  uint32_t items = 0, steps_taken = 0;  // so far; these give the pipelines' states
  TileMasking<Pass::kStreams, kColumns> masking = {};
  int columns_end = 0;
  QueryTerms rows[2] = {};  // with the queries resident

  FA_DEVICE BackwardGroup(const BackwardArguments& arguments, Storage& shared, int warp)
      : arguments(arguments), problem(arguments.problem), shared(shared), warp(warp), group(warp / kGroupWarps) {}

  // For each item, calls the consumer's open_item(work), take_step(step) for each step, and end_item(work).
  template <class Consumer>
  FA_DEVICE void run(Consumer& consumer) {
    const int group_size = arguments.group_size;
    for (;; ++items) {
      const auto& work = shared.queue.wait_for(items);
      typename Pass::Work steps;
      if (!read_steps(work, steps)) return;
      open_item(work);
      consumer.open_item(work);
      uint32_t later = 0, steps_left = static_cast<uint32_t>(steps.walk.steps()) * (kKeysResident ? group_size : 1);
      for_each_step<Pass>(steps, group_size, [&](int head, int first_column) {
        Step step{{work, head, first_column, !later, --steps_left == 0}};
        if constexpr (Pass::kListed) look_up(step, first_column == steps.walk.first_row(0));
        consumer.take_step(step);
        later = 1;
        // Every pipeline's state repeats after 48 steps.
        if (++steps_taken == 48 && Storage::kQkStages == 3) steps_taken = 0;
      });
      consumer.end_item(shared.queue[items]);
    }
  }

  FA_DEVICE auto resident_qk_state() const { return PipelineState<Storage::kResidentQkStages>::after(items); }
  FA_DEVICE auto resident_dov_state() const { return PipelineState<Storage::kResidentDovStages>::after(items); }
  FA_DEVICE auto qk_state() const { return PipelineState<Storage::kQkStages>::after(steps_taken); }
  FA_DEVICE auto dov_state() const { return PipelineState<Storage::kDovStages>::after(steps_taken); }
  FA_DEVICE auto p_state() const { return PipelineState<Storage::kPStages>::after(steps_taken); }

  FA_DEVICE int warp_row() const { return (Pass::kSharesRows ? warp % kGroupWarps : warp) * kWarpRows; }
  FA_DEVICE auto& resident_qk() const { return shared.resident_qk[resident_qk_state().stage]; }
  FA_DEVICE auto& resident_dov() const { return shared.resident_dov[resident_dov_state().stage]; }
  FA_DEVICE auto& streamed_qk() const { return shared.streamed_qk[qk_state().stage]; }
  FA_DEVICE auto& streamed_dov() const { return shared.streamed_dov[dov_state().stage]; }

  FA_DEVICE void wait_for_resident_qk() { shared.resident_qk_pipeline.consumer_wait(resident_qk_state()); }
  FA_DEVICE void wait_for_resident_dov() { shared.resident_dov_pipeline.consumer_wait(resident_dov_state()); }
  // With lists, look_up() has waited.
  FA_DEVICE void wait_for_qk() {
    if (!Pass::kListed) shared.qk_pipeline.consumer_wait(qk_state());
  }
  FA_DEVICE void wait_for_dov() { shared.dov_pipeline.consumer_wait(dov_state()); }

  FA_DEVICE void release_resident_qk() { shared.resident_qk_pipeline.consumer_release(resident_qk_state()); }
  FA_DEVICE void release_resident_dov() { shared.resident_dov_pipeline.consumer_release(resident_dov_state()); }
  FA_DEVICE void release_qk() { shared.qk_pipeline.consumer_release(qk_state()); }
  FA_DEVICE void release_dov() { shared.dov_pipeline.consumer_release(dov_state()); }

  // Zeroes the streamed rows past the sequence's end.
  FA_DEVICE void clear_dead_columns(const Step& step) {
    if constexpr (Pass::kListed) {
      if (!step.in_first_tile) return;
      keep_instruction_order();
    }
    const int live_columns = columns_end - step.first_column;
    if (live_columns >= kColumns) return;
    wait_for_dov();
    streamed_qk().clear_rows(live_columns, kColumns, group);
    streamed_dov().clear_rows(live_columns, kColumns, group);
  }

  FA_DEVICE void load_bits(Step& step) const {
    if constexpr (Pass::kListed) step.bits.load(problem.mask_plan.cells, step.listed, warp_row());
  }

  // For a pass that seeds its GEMMs.
  template <bool kOfDp>
  FA_DEVICE void seed(ScoreTile& tile) const {
    for_each_term<kOfDp>([&](int block, int index, float term) { tile[block].value[index] = term; });
  }

  // Starts S or dP. One that directly follows the other needs no fence of its own.
  template <class Resident, class Streamed>
  FA_DEVICE void start_scores(ScoreTile& tile, const Resident& resident, const Streamed& streamed,
                              bool fences = true) const {
    if constexpr (Pass::kSeedsGemms) pin(tile);
    if (fences) begin_gemms();
    start_gemm_ss<Config::kDType, Resident::kChannels, Pass::kSeedsGemms>(
        tile, resident.k_major(Pass::kSharesRows ? 0 : group * kGroupRows), streamed.k_major());
  }

  FA_DEVICE ValueBits<kBlocks> draw_survivors(const Step& step) const {
    if (!drops()) return ValueBits<kBlocks>::all();
    const DropoutStream stream(problem.dropout, step.work.sequence.index, step.head);
    return surviving_bits<kBlocks, kKeysResident>(stream, step.work.first_row + warp_row(), step.first_column);
  }

  FA_DEVICE void drop(ScoreTile& tile, const ValueBits<kBlocks>& survivors) const {
    // Around a branch the assembler copies the tile, and beside 128 columns there are no registers for that.
    if (kColumns == 128 ? Pass::kMayDrop : drops()) survivors.keep_or_fill(tile, 0.f);
  }

  // From S to P. `gradient` takes the variant's derivative.
  FA_DEVICE void exponentiate(const Step& step, ScoreTile& p, ScoreTile& gradient) const {
    float scale = problem.scale * kLog2e;
    if constexpr (Pass::kHasStages) scale = apply_stages(step, p, gradient);
    if constexpr (Pass::kSeedsGemms) {
      for_each_value<kBlocks>(
          [&](int block, int index) { p[block].value[index] = probability(p[block].value[index] * scale); });
    } else {
      for_each_term<false>([&](int block, int index, float term) {
        p[block].value[index] = probability(fmaf(p[block].value[index], scale, term));
      });
    }
    // Masking last also keeps the assembler from moving the exponentials below the wait for dP.
    hide(step, p);
  }

  // With a fill of +0 the compiler would widen each bit to a word, at three times the cost.
  FA_DEVICE void hide(const Step& step, ScoreTile& p) const {
    step.bits.hide(p, -0.f, masking.needed(step.first_column), [&] {
      return visible_bits<kBlocks, kKeysResident>(Mask(problem.window, step.work.sequence),
                                                  step.work.first_row + warp_row(), step.first_column);
    });
  }

  // Where this lane's first score lies.
  FA_DEVICE At<> position(const Step& step) const {
    return lane_position<kKeysResident>(step.work.sequence, step.head, step.work.first_row + warp_row(),
                                        step.first_column);
  }

  // From dP, already dropped, to dP - delta.
  FA_DEVICE void subtract_delta(ScoreTile& dp) const {
    if constexpr (!Pass::kSeedsGemms) {
      const float factor = Pass::kMayDrop ? problem.dropout.keep_scale : 1.f;
      for_each_term<true>([&](int block, int index, float term) {
        dp[block].value[index] = fmaf(dp[block].value[index], factor, term);
      });
    }
  }

  // Store the warp's rows of dV or dK from registers, as a part if the group is divided.
  template <class Sums>
  FA_DEVICE void store_dv(const typename Pass::Work& work, const Sums& dv) const {
    store_key_rows(work, dv, problem.dropout.keep_scale, arguments.gradients.dv, arguments.parts.dv,
                   problem.head_dim_v);
  }
  template <class Sums>
  FA_DEVICE void store_dk(const typename Pass::Work& work, const Sums& dk) const {
    store_key_rows(work, dk, problem.scale, arguments.gradients.dk, arguments.parts.dk, problem.head_dim);
  }

  FA_DEVICE static void multiply(ScoreTile& tile, const ScoreTile& factors) {
    for_each_value<kBlocks>([&](int block, int index) { tile[block].value[index] *= factors[block].value[index]; });
  }

 private:
  // Nothing waits for this read until S has been issued.
  FA_DEVICE void look_up(Step& step, bool in_first_tile) {
    shared.qk_pipeline.consumer_wait(qk_state());
    step.listed = shared.ring.steps[steps_taken % StepRing::kSlots][group];
    step.first_column = step.listed.first_row;
    step.in_first_tile = in_first_tile;
  }

  // Returns the factor from what it leaves to log2 units.
  FA_DEVICE float apply_stages(const Step& step, ScoreTile& scores, ScoreTile& gradient) const {
    float scale = problem.scale * kLog2e;
    if constexpr (VariantBeforeBias<Config::kFeatures>::kHasStages) {
      const VariantBeforeBias<Config::kFeatures> variant(problem, step.work.sequence.index, step.head);
      apply_variant<kKeysResident>(variant, scores, gradient, position(step));
      scale = variant.exponent_scale();
    }
    if (!has_any(Config::kFeatures, kBias)) return scale;
    if (Pass::kStagesBias && arguments.bias.staged) {
      add_bias_tile(scores, scale);
    } else if (problem.mask.additive()) {
      add_bias_in_place<kKeysResident>({problem.mask, step.work.sequence, step.head}, scores, position(step),
                                       InLog2Units{scale});
    } else {
      return scale;
    }
    return 1.f;
  }

  FA_DEVICE void add_bias_tile(ScoreTile& scores, float scale) const {
    if constexpr (Pass::kStagesBias) {
      const auto state = PipelineState<1>::after(steps_taken);
      shared.bias_pipeline[group].consumer_wait(state);
      shared.bias[group].template add_to<Config::kDType, true>(scores, arguments.bias, warp_row() % kGroupRows,
                                                               InLog2Units{scale});
      __syncwarp();
      shared.bias_pipeline[group].consumer_release(state);
    }
  }

  FA_DEVICE bool drops() const { return Pass::kMayDrop && problem.dropout.rng_state; }

  template <class Sums>
  FA_DEVICE void store_key_rows(const typename Pass::Work& work, const Sums& sums, float factor, const Strided& whole,
                                const Strided& parts, int channels) const {
    if (Pass::kAddsDq || uniform(work.part) >= 0) {
      store_gradient<Pass, true>(problem, {work.sequence, work.part, work.first_row}, warp_row(), sums, factor, parts,
                                 channels);
    } else {
      store_gradient<Pass>(problem, work, warp_row(), sums, factor, whole, channels);
    }
  }

  FA_DEVICE void open_item(const WorkTile& work) {
    const Sequence& sequence = work.sequence;
    const Mask mask(problem.window, sequence);
    const int first_row = work.first_row + warp_row();
    masking = uniform_copy(decltype(masking)(mask, first_row, kWarpRows));
    columns_end = uniform(kKeysResident ? sequence.len_q : sequence.len_k);
    if constexpr (!kKeysResident) {
      const auto query = [&](int half) { return first_row + lane_row(half); };
      while (!read_query_terms(rows, arguments, sequence, work.head, query)) continue;
    }
  }

  // Calls visit(block, index, what that value's query adds to its score or to its dP).
  template <bool kOfDp, class Visit>
  FA_DEVICE void for_each_term(Visit visit) const {
    if constexpr (kKeysResident) {
      shared.columns[qk_state().stage].template for_each_term<kOfDp>(visit);
    } else {
      for_each_value<kBlocks>(
          [&](int block, int index) { visit(block, index, kOfDp ? rows[index / 2].dp : rows[index / 2].score); });
    }
  }
};

}  // namespace fa::sm90
