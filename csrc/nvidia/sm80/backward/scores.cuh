// From a warp's S = Q K^T and dP = dO V^T to P and dS, with queries as the rows or, when transposed, as the columns.
#pragma once

#include "core/softmax.h"
#include "nvidia/sm80/gemm.cuh"

namespace fa::sm80 {

template <int kStrips, int kBlocks, bool kTransposed>
struct ScoreGradient {
  using Tile = Accumulator[kStrips][kBlocks];

  const Problem& problem;
  const Sequence& sequence;
  const ScoreTransform& transform;
  int head;
  int first_row, first_column;
  bool masked;

  FA_DEVICE void hide(Tile& scores) const {
    rarely(masked, [&] {
      const Mask mask(problem.window, sequence);
      unrolled<kStrips>([&](int strip) {
        visible_bits<kBlocks, kTransposed>(mask, row_of(strip), first_column).keep_or_fill(scores[strip], -kInfinity);
      });
    });
  }

  // Without rare features, after hide(). offset and delta give the value for the query of (strip, block, index).
  template <class Offset, class Delta>
  FA_DEVICE void plain(Tile& p, Tile& ds, Offset offset, Delta delta) const {
    for_each([&](int strip, int block, int index) {
      float &score = p[strip][block].value[index], &gradient = ds[strip][block].value[index];
      score = plain_probability(score, offset(strip, block, index));
      gradient = score * (gradient - delta(strip, block, index));
    });
  }

  // The same for P alone.
  template <class Offset>
  FA_DEVICE void exponentiate(Tile& p, Offset offset) const {
    for_each([&](int strip, int block, int index) {
      p[strip][block].value[index] = plain_probability(p[strip][block].value[index], offset(strip, block, index));
    });
  }

  // With any features, hide() included. P comes out dropped but not rescaled: dV is, at the end.
  template <class Offset, class Delta>
  FA_DEVICE void general(Tile& p, Tile& ds, Offset offset, Delta delta) const {
    const bool drops = problem.dropout.rng_state;
    ValueBits<kBlocks> survivors[kStrips] = {};
    if (drops) {
      const DropoutStream draws(problem.dropout, sequence.index, head);
      unrolled<kStrips>([&](int strip) {
        survivors[strip] = surviving_bits<kBlocks, kTransposed>(draws, row_of(strip), first_column);
        survivors[strip].keep_or_fill(ds[strip], 0.f);
      });
    }
    for_each([&](int strip, int block, int index) {
      float &score = p[strip][block].value[index], &gradient = ds[strip][block].value[index];
      score = transform.scale(score);
      gradient = fmaf(gradient, problem.dropout.keep_scale, -delta(strip, block, index));
    });
    if (transform.capped()) {
      for_each([&](int strip, int block, int index) {
        const float squashed = fast_tanh(p[strip][block].value[index]);
        p[strip][block].value[index] = transform.cap(squashed);
        ds[strip][block].value[index] *= transform.cap_derivative(squashed);
      });
    }
    if (transform.biased()) {
      const int shift = (kTransposed ? 1 : -1) * Mask(problem.window, sequence).diagonal();
      unrolled<kStrips>([&](int strip) { add_bias(p[strip], transform, first_column - row_of(strip) + shift); });
    }
    hide(p);
    for_each([&](int strip, int block, int index) {
      float& score = p[strip][block].value[index];
      score = probability(score - offset(strip, block, index));
      ds[strip][block].value[index] *= score;
    });
    if (drops) unrolled<kStrips>([&](int strip) { survivors[strip].keep_or_fill(p[strip], 0.f); });
  }

  FA_DEVICE float plain_probability(float product, float offset) const {
    return probability(fmaf(product, transform.product_scale, -offset));
  }
  FA_DEVICE int row_of(int strip) const { return first_row + strip * kStripRows; }

  template <class Visit>
  FA_DEVICE static void for_each(Visit visit) {
    for_each_value<kBlocks>(
        [&](int block, int index) { unrolled<kStrips>([&](int strip) { visit(strip, block, index); }); });
  }
};

}  // namespace fa::sm80
