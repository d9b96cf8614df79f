// Cross-entropy with label smoothing and a z-loss. With scores s = logit_scale * logits, a row's loss is
//
//   lse(s) - (1 - smoothing) * s[label] - smoothing * mean(s) + lse_square_scale * lse(s)^2.
#pragma once

#include "core/fused/matrix.h"

namespace fa::fused {

struct CrossEntropy {
  int rows, width;
  Matrix logits;
  const int64_t* labels;
  float smoothing, logit_scale, lse_square_scale;
  int64_t ignore_index;
  // Under tensor parallelism, the logits are those of the classes from first_class on.
  int64_t first_class, classes;
  float smoothing_per_class;

  FA_INLINE bool is_class(int64_t label) const { return label >= 0 && label < classes; }
  // -1 if these logits do not have it.
  FA_INLINE int column_of(int64_t label) const {
    return label >= first_class && label < first_class + width ? static_cast<int>(label - first_class) : -1;
  }
};

struct CrossEntropyForward : CrossEntropy {
  const float* known_lse;  // or null
  float *losses, *z_losses, *lses;

  FA_INLINE bool reads_all_logits() const { return !known_lse || smoothing != 0.f; }

  // A share of the classes leaves the terms with the LSE out of its loss: they need the other shares' LSEs.
  FA_INLINE void finish(int row, int64_t label, float lse, float score_sum) const {
    if (known_lse) lse = known_lse[row];
    const int column = column_of(label);
    float loss = width == classes ? lse : 0.f;
    const float z_loss = lse_square_scale * loss * loss;
    if (column >= 0) loss -= (1.f - smoothing) * (logit_scale * logits[row].get(column));
    if (smoothing != 0.f) loss -= smoothing_per_class * score_sum;  // the sum is -inf if a class is masked out
    const bool ignored = label == ignore_index;
    losses[row] = ignored ? 0.f : is_class(label) ? loss + z_loss : __builtin_nanf("");
    z_losses[row] = ignored ? 0.f : z_loss;
    lses[row] = lse;
  }
};

struct CrossEntropyBackward : CrossEntropy {
  const float* lses;  // over all the classes
  Matrix dlosses;     // one column
  Matrix dlogits;     // may be the logits
};

// The gradient of one row's logits.
struct LogitGradient {
  int ignored;  // The gradient is zero, whatever the logits hold. A bool's padding would be copied through scratch.
  int label_column;
  float logit_scale, lse;
  float per_probability, everywhere, at_label;

  LogitGradient() = default;
  FA_INLINE LogitGradient(const CrossEntropyBackward& call, int row)
      : logit_scale(call.logit_scale), lse(call.lses[row]) {
    const int64_t label = call.labels[row];
    const float given = call.dlosses[row].get(0) * logit_scale;
    const float dloss = call.is_class(label) ? given : __builtin_nanf("");
    ignored = label == call.ignore_index;
    label_column = call.column_of(label);
    per_probability = dloss * (1.f + 2.f * call.lse_square_scale * lse);
    everywhere = -dloss * call.smoothing_per_class;
    at_label = -dloss * (1.f - call.smoothing);
  }

  // The label's column adds at_label to this.
  template <class Math, class Value = typename Math::Value>
  FA_INLINE Value of(Value logit) const {
    return Math::exp(logit * logit_scale - lse) * per_probability + everywhere;
  }
};

}  // namespace fa::fused
