// A panel's terms of the gradients of a float mask, of ALiBi's slopes, and of a score function's tensors.
#pragma once

#include "core/variant/bias_gradient.h"
#include "cpu/panel.h"

namespace fa::cpu {
namespace {

// The first four are [key][row], and the last two by row.
struct ScoreTerms {
  const float *products, *dp;
  const float *added, *kept;  // a MaskPatch and dropout's factors, or null
  const float *offset, *delta;
};

// Hands one row to the score function. `products` and `g` begin at its first key, and have a pitch of kPanelRows.
inline void add_captured_gradients(const Panel& panel, int row, Interval seen, const float* products, const float* g) {
  int heads[kBlockKeys], queries[kBlockKeys], keys[kBlockKeys];
  float row_products[kBlockKeys], row_g[kBlockKeys];
  for (int lane = 0; lane < seen.size(); ++lane) {
    heads[lane] = panel.head[row], queries[lane] = panel.query[row], keys[lane] = seen.begin + lane;
    row_products[lane] = products[lane * kPanelRows], row_g[lane] = g[lane * kPanelRows];
  }
  panel.function.kernels->learn({panel.function.by_head, heads, queries, keys, seen.size()}, row_products, row_g);
}

// `spare` has room for kScoreFloats.
FA_ONE_COPY inline void add_bias_gradients(const Problem& problem, const Panel& panel, Interval keys,
                                           const ScoreTerms& terms, float* spare) {
  for (int column = 0; column < panel.columns; column += kLanes) {
    const LaneRows lanes = panel.rows_from(column);
    for (int key = keys.begin, at = column; key < keys.end; ++key, at += kPanelRows) {
      const Floats scores =
          lanes.score(load(terms.products + at), Ints{} + key, terms.added ? terms.added + at : nullptr);
      const Floats p = exp2_or_zero(lesser_of(Floats{}, scores - load(terms.offset + column)));
      const Floats dp = terms.kept ? load(terms.dp + at) * load(terms.kept + at) : load(terms.dp + at);
      store(spare + at, p * (dp - load(terms.delta + column)));
    }
  }
  for (int row = 0; row < panel.rows; ++row) {
    const Interval seen = keys.overlap({panel.key_begin[row], panel.key_end[row]});
    if (panel.function.kernels) {
      const int first = (seen.begin - keys.begin) * kPanelRows + row;
      if (!seen.empty()) add_captured_gradients(panel, row, seen, terms.products + first, spare + first);
      continue;
    }
    fa::add_bias_gradients(problem, panel.sequence_index, panel.head[row], [&](auto visit) {
      for (int key = seen.begin; key < seen.end; ++key) {
        visit(spare[(key - keys.begin) * kPanelRows + row],
              At<>::of(panel.sequence_index, panel.head[row], panel.query[row], key, panel.diagonal));
      }
    });
  }
}

}  // namespace
}  // namespace fa::cpu
