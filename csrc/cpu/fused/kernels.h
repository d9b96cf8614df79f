// The fused kernels, compiled for the including file's instruction set.
#pragma once

#include "cpu/fused/norm.h"

namespace fa::cpu {
namespace {

inline void activation(const Activation& call, const FusedTask& task) {
  const int spans = ceil_div(call.width, kSpan);
  float *x = task.row(0), *y = task.row(1), *gradient = task.row(2);
  for (int64_t item = task.begin; item < task.end; ++item) {
    const int row = item / spans, first = item % spans * kSpan, count = min_of(call.width - first, kSpan);
    read(call.x[row], count, x, first);
    call.y ? read(call.y[row], count, y, first) : clear(y, count);
    if (call.gradient) read(call.gradient[row], count, gradient, first);
    with_kind(call.kind, [&](auto kind) {
      const auto at = [&](int i) { return activate<decltype(kind)::kValue, VectorMath>(load(x + i), load(y + i)); };
      if (!call.gradient) return fill(x, count, [&](int i) { return at(i).value; });
      fill(x, count, [&](int i) {
        const Activated<Floats> result = at(i);
        store(y + i, result.by_y * load(gradient + i));
        return result.by_x * load(gradient + i);
      });
    });
    write(x, count, call.out[row], first);
    if (call.out_y) write(y, count, call.out_y[row], first);
  }
}

inline void cross_entropy(const CrossEntropyForward& call, const FusedTask& task) {
  float* scores = task.row(0);
  const auto score = [&](int i) { return load(scores + i); };
  for (int row = task.begin; row < task.end; ++row) {
    LogSum exponentials;
    float score_sum = 0.f;
    for (int first = 0; call.reads_all_logits() && first < call.width; first += kSpan) {
      const int count = min_of(call.width - first, kSpan);
      read(call.logits[row], count, scores, first);
      if (call.logit_scale != 1.f) fill(scores, count, [&](int i) { return score(i) * call.logit_scale; });
      if (call.smoothing != 0.f) score_sum += sum_of(count, score);
      exponentials.raise_to(reduce(count, -kInfinity, score, [](Floats a, Floats b) { return greater_of(b, a); }));
      const float offset = exponentials.offset();
      exponentials.sum += sum_of(count, [&](int i) { return VectorMath::exp(score(i) - offset); });
    }
    call.finish(row, call.labels[row], exponentials.lse(), score_sum);
  }
}

inline void cross_entropy_backward(const CrossEntropyBackward& call, const FusedTask& task) {
  float* values = task.row(0);
  for (int row = task.begin; row < task.end; ++row) {
    const LogitGradient gradient(call, row);
    for (int first = 0; first < call.width; first += kSpan) {
      const int count = min_of(call.width - first, kSpan), label = gradient.label_column - first;
      if (gradient.ignored) {
        clear(values, count);
      } else {
        read(call.logits[row], count, values, first);
        fill(values, count, [&](int i) { return gradient.of<VectorMath>(load(values + i)); });
        if (label >= 0 && label < count) values[label] += gradient.at_label;
      }
      write(values, count, call.dlogits[row], first);
    }
  }
}

inline void merge(const MergeForward& call, const FusedTask& task) {
  float *sum = task.row(0), *out = task.row(1);
  for (int row = task.begin; row < task.end; ++row) {
    const Place at = call.place_of(row);
    const LogSum whole = call.sum_of_parts(at);
    clear(sum, call.width);
    for (int part = 0; part < call.parts; ++part) {
      const float lse = call.lse_of(part, at);
      if (lse == -kInfinity) continue;
      read(call.outs[part][at], call.width, out);
      add_row(out, call.width, weight_of(lse, whole), sum);
    }
    write(sum, call.width, call.out[row]);
    call.lse.value(at) = whole.lse();
  }
}

inline void merge_backward(const MergeBackward& call, const FusedTask& task) {
  float *dout = task.row(0), *out = task.row(1), *zeros = task.row(2);
  for (int row = task.begin; row < task.end; ++row) {
    const Place at = call.place_of(row);
    const LogSum whole = call.sum_of_parts(at);
    float weights[kMaxParts], dots[kMaxParts], mean_dot = 0.f;
    read(call.dout[at], call.width, dout);
    for (int part = 0; part < call.parts; ++part) {
      weights[part] = weight_of(call.lse_of(part, at), whole);
      read(call.outs[part][at], call.width, out);
      dots[part] = dot(out, dout, call.width);
      if (weights[part] != 0.f) mean_dot += weights[part] * dots[part];
      write(weights[part] == 0.f ? zeros : dout, call.width, call.douts[part][row], 0, weights[part]);
    }
    for (int part = 0; part < call.parts; ++part)
      call.finish(part, at, weights[part], dots[part], mean_dot, call.dlse_of(at));
  }
}

constexpr FusedKernels fused_kernel_table() {
  return {activation, cross_entropy, cross_entropy_backward, merge, merge_backward, norm, norm_backward};
}

}  // namespace
}  // namespace fa::cpu
