// From a warp's S = Q K^T and dP = dO V^T to P and dS, with queries as the rows or, when transposed, as the columns.
#pragma once

#include "core/variant/bias_gradient.h"
#include "nvidia/sm80/gemm.cuh"

namespace fa::sm80 {

template <class Config, int kStrips, int kBlocks, bool kTransposed>
struct ScoreGradient {
  static constexpr bool kHasFeatures = has_any(Config::kFeatures, kVariantFeatures | kDropout);
  using Tile = Accumulator[kStrips][kBlocks];

  const Problem& problem;
  const Sequence& sequence;
  const Variant<Config::kFeatures>& variant;
  int head;
  int first_row, first_column;
  bool masked;
  bool partial = false;  // in a boolean mask's plan
  bool learns = true;    // false in a warp that repeats another's scores

  FA_DEVICE void hide(Tile& scores) const {
    rarely(masked, [&] {
      const Mask mask(problem.window, sequence);
      unrolled<kStrips>([&](int strip) {
        visible_bits<kBlocks, kTransposed>(mask, row_of(strip), first_column).keep_or_fill(scores[strip], -kInfinity);
      });
    });
    if (has_any(Config::kFeatures, kTileMask) && partial) {
      unrolled<kStrips>([&](int strip) {
        planned_bits<kBlocks>(problem.mask_plan.cells, sequence.index, head, row_of(strip), first_column)
            .keep_or_fill(scores[strip], -kInfinity);
      });
    }
  }

  // Without features, after hide(). offset and delta give the value for the query of (strip, block, index).
  template <class Offset, class Delta>
  FA_DEVICE void plain(Tile& p, Tile& ds, Offset offset, Delta delta) const {
    for_each([&](int strip, int block, int index) {
      float &score = p[strip][block].value[index], &gradient = ds[strip][block].value[index];
      score = probability_of(score, offset(strip, block, index));
      gradient = score * (gradient - delta(strip, block, index));
    });
  }

  // The same for P alone.
  template <class Offset>
  FA_DEVICE void exponentiate(Tile& p, Offset offset) const {
    for_each([&](int strip, int block, int index) {
      p[strip][block].value[index] = probability_of(p[strip][block].value[index], offset(strip, block, index));
    });
  }

  // With any features, hide() included. P comes out dropped but not rescaled: dV is, at the end.
  template <class Offset, class Delta>
  FA_DEVICE void with_features(Tile& p, Tile& ds, Offset offset, Delta delta) const {
    const bool drops = has_any(Config::kFeatures, kDropout) && problem.dropout.rng_state;
    ValueBits<kBlocks> survivors[kStrips] = {};
    if (drops) {
      const DropoutStream draws(problem.dropout, sequence.index, head);
      unrolled<kStrips>([&](int strip) {
        survivors[strip] = surviving_bits<kBlocks, kTransposed>(draws, row_of(strip), first_column);
        survivors[strip].keep_or_fill(ds[strip], 0.f);
      });
    }
    for_each([&](int strip, int block, int index) {
      float& gradient = ds[strip][block].value[index];
      gradient = fmaf(gradient, problem.dropout.keep_scale, -delta(strip, block, index));
    });
    if (kTransposed && learns && wants_bias_gradients<Config::kFeatures>(problem)) learn(p, ds, offset);
    unrolled<kStrips>([&](int strip) { apply_variant<kTransposed>(variant, p[strip], ds[strip], position(strip)); });
    hide(p);
    for_each([&](int strip, int block, int index) {
      float& score = p[strip][block].value[index];
      score = probability_of(score, offset(strip, block, index));
      ds[strip][block].value[index] *= score;
    });
    if (drops) unrolled<kStrips>([&](int strip) { survivors[strip].keep_or_fill(p[strip], 0.f); });
  }

  // Adds to the gradients of the bias and the slopes. `dp` is dP - delta. P is found apart from the usual way, which
  // would otherwise have to keep that tile beside dS.
  template <class Offset>
  FA_DEVICE void learn(const Tile& products, const Tile& dp, Offset offset) const {
    Tile terms;
    for_each([&](int strip, int block, int index) {
      terms[strip][block].value[index] = products[strip][block].value[index];
    });
    unrolled<kStrips>([&](int strip) { apply_variant<kTransposed>(variant, terms[strip], position(strip)); });
    hide(terms);
    exponentiate(terms, offset);
    add_bias_gradients(problem, sequence.index, head, [&](auto visit) {
      unrolled<kStrips>([&](int strip) {
        for_each_score<kBlocks, kTransposed>(position(strip), [&](int block, int index, const At<>& at) {
          visit(terms[strip][block].value[index] * dp[strip][block].value[index], at,
                products[strip][block].value[index]);
        });
      });
    });
  }

  FA_DEVICE At<> position(int strip) const {
    return lane_position<kTransposed>(sequence, head, row_of(strip), first_column);
  }
  FA_DEVICE float probability_of(float score, float offset) const {
    return probability(fmaf(score, variant.exponent_scale(), -offset));
  }
  FA_DEVICE int row_of(int strip) const { return first_row + strip * kStripRows; }

  template <class Visit>
  FA_DEVICE static void for_each(Visit visit) {
    for_each_value<kBlocks>(
        [&](int block, int index) { unrolled<kStrips>([&](int strip) { visit(strip, block, index); }); });
  }
};

}  // namespace fa::sm80
