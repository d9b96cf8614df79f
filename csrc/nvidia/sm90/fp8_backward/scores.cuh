// Turns a warp's share of a step's S and dP into P and dS, in the FP8 backward.
#pragma once

#include "nvidia/sm90/fp8_backward/config.cuh"
#include "nvidia/sm90/fp8_backward/rounding.cuh"

namespace fa::sm90 {

// For each step: read_terms(), find_exponents() once S and dP have started, and differentiate().
template <class Pass>
class QuantizedScores {
  using Config = typename Pass::Config;
  using StepTerms = typename QuantizedBackwardStorage<Pass>::StepTerms;
  static constexpr bool kKeysResident = Pass::kKeysResident;
  static constexpr bool kPreloads = kKeysResident && !Pass::kModifiesScores;
  static constexpr int kBlocks = kStepRows / 8;

 public:
  FA_DEVICE QuantizedScores(const Problem& problem, int warp)
      : problem_(problem), group_(warp / kGroupWarps), warp_row_(warp * kWarpRows) {}

  FA_DEVICE void open_item(const QuantizedBackwardArguments& arguments, const typename Pass::Work& work) {
    const Mask mask(problem_.window, work.sequence);
    const int first_row = work.first_row + warp_row_;
    const Interval unmasked =
        kKeysResident ? mask.queries_of_all(first_row, kWarpRows) : mask.keys_of_all(first_row, kWarpRows);
    unmasked_ = {uniform(unmasked.begin), uniform(unmasked.end)};
    if constexpr (!kKeysResident) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = first_row + lane_row(half);
        rows_[half] = query < work.sequence.len_q
                          ? read_query_terms(arguments, work, work.head, work.start.first_row_q + query)
                          : QueryTerms{-kInfinity, 0.f};
      }
    }
  }

  // Before the GEMMs start, since shared memory answers slowly while they run.
  FA_DEVICE void read_terms(const StepTerms& terms) {
    scales_ = terms.scales[group_];
    if constexpr (kPreloads) {
      terms.columns.template for_each_term<false>(
          [&](int block, int index, float term) { score_terms_[block][index % 2] = term; });
      for (auto& pair : score_terms_) pin(pair[0]), pin(pair[1]);
    }
  }

  FA_DEVICE const StepScales& scales() const { return scales_; }

  // Waits for S, and leaves the exponents of P in its place. Unless `ready`, it also calls wait(): every branch costs
  // time, so the caller's rare one shares that of the mask.
  template <class Wait>
  FA_DEVICE void find_exponents(const BackwardStep& step, const StepTerms& terms, StepTile& s, StepTile& dp, bool ready,
                                Wait wait) {
    float scale = scales_.score;
    if constexpr (Pass::kModifiesScores) {
      scale = modify_scores(step, terms, s, dp);
    } else {
      wait_for_gemms<Pass::kNeedsDs>(s);
    }
    add_terms<false>(terms, s, scale);
    tops_ = TopExponents::of(s);
    const bool usual = tops_.negative() & unmasked_.covers(step.first_column, kStepRows);
    if (__builtin_expect(__all_sync(kAllLanes, ready & usual), true)) return;
    wait();
    if (__all_sync(kAllLanes, usual)) return;
    const auto visible = visible_bits<kBlocks, kKeysResident>(Mask(problem_.window, step.work.sequence),
                                                              step.work.first_row + warp_row_, step.first_column);
    // The bound of probability(), then the mask. After a choice instead, the usual path would copy every value.
    for_each_value<kBlocks>([&](int block, int index) {
      asm("min.NaN.f32 %0, %0, 0f00000000; min.f32 %0, %0, %1;"
          : "+f"(s[block].value[index])
          : "f"(visible.test(block, index) ? NAN : -kInfinity));
    });
    tops_ = TopExponents::of(s);
  }

  // Once dP has ended, leaves P and dS in the tiles, and returns the amax of P. P comes out dropped; dV is rescaled at
  // the end.
  FA_DEVICE RowAmax differentiate(const StepTerms& terms, StepTile& p, StepTile& ds) const {
    const RowAmax amax = RowAmax::of(tops_);
    if constexpr (Pass::kNeedsDs && !Pass::kModifiesScores) add_terms<true>(terms, ds, scales_.dp);
    for_each_value<kBlocks>([&](int block, int index) {
      p[block].value[index] = fast_exp2(p[block].value[index]);
      if constexpr (Pass::kNeedsDs) ds[block].value[index] *= p[block].value[index];
    });
    if (Pass::kWritesDv && drops()) survivors_.keep_or_fill(p, 0.f);
    return amax;
  }

 private:
  FA_DEVICE bool drops() const { return has_any(Config::kFeatures, kDropout) && problem_.dropout.rng_state; }

  // Scales each value, and adds what its query adds to its score or to its dP.
  template <bool kOfDp>
  FA_DEVICE void add_terms(const StepTerms& terms, StepTile& tile, float scale) const {
    const auto add = [&](int block, int index, float term) {
      tile[block].value[index] = fmaf(tile[block].value[index], scale, term);
    };
    if constexpr (kPreloads && !kOfDp) {
      for_each_value<kBlocks>([&](int block, int index) { add(block, index, score_terms_[block][index % 2]); });
    } else if constexpr (kKeysResident) {
      terms.columns.template for_each_term<kOfDp>(add);
    } else {
      for_each_value<kBlocks>(
          [&](int block, int index) { add(block, index, kOfDp ? rows_[index / 2].dp : rows_[index / 2].score); });
    }
  }

  // Waits for both GEMMs. Leaves the scores in `s`, and in `dp` what P is multiplied by to give dS. Returns the factor
  // that takes the scores to log2 units.
  FA_DEVICE float modify_scores(const BackwardStep& step, const StepTerms& terms, StepTile& s, StepTile& dp) {
    const Sequence& sequence = step.work.sequence;
    const int first_row = step.work.first_row + warp_row_;
    survivors_ = {};
    if (drops()) {
      const DropoutStream stream(problem_.dropout, sequence.index, step.head);
      survivors_ = surviving_bits<kBlocks, kKeysResident>(stream, first_row, step.first_column);
    }
    Variant<Config::kFeatures> variant(problem_, sequence.index, step.head);
    variant.scale_products(scales_.score);
    wait_for_gemms<0>(s);
    if constexpr (Pass::kNeedsDs) {
      pin(dp);
      if (drops()) survivors_.keep_or_fill(dp, 0.f);
      add_terms<true>(terms, dp, scales_.dp * problem_.dropout.keep_scale);
    }
    const At<> first = lane_position<kKeysResident>(sequence, step.head, first_row, step.first_column);
    if constexpr (Pass::kNeedsDs) {
      apply_variant<kKeysResident>(variant, s, dp, first);
    } else {
      apply_variant<kKeysResident>(variant, s, first);
    }
    return variant.exponent_scale();
  }

  const Problem& problem_;
  const int group_, warp_row_;
  Interval unmasked_ = {};
  QueryTerms rows_[2] = {};  // with the queries resident
  StepScales scales_;
  float score_terms_[kBlocks][2];
  TopExponents tops_;
  ValueBits<kBlocks> survivors_;
};

}  // namespace fa::sm90
