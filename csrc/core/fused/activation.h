// Activation functions and their derivatives, element by element.
#pragma once

#include "core/fused/matrix.h"

namespace fa::fused {

// silu(x) * y; the tanh approximation of gelu(x + y), where y is optional; relu(x); and its square.
enum class ActivationKind : int32_t { kSwiGlu, kGelu, kRelu, kSquaredRelu };

// The forward pass writes the function's value to `out`. The backward pass has a `gradient`, and writes x's gradient to
// `out` and, for SwiGLU, y's to `out_y`.
struct Activation {
  ActivationKind kind;
  int rows, width;
  Matrix x, y, gradient;
  Matrix out, out_y;
};

template <class Value>
struct Activated {
  Value value, by_x, by_y;  // the function, and its two partial derivatives
};

template <ActivationKind kKind, class Math, class Value = typename Math::Value>
FA_INLINE Activated<Value> activate(Value x, Value y) {
  const Value zero{};
  if constexpr (kKind == ActivationKind::kSwiGlu) {
    const Value gate = Math::reciprocal(1.f + Math::exp(-x)), silu = x * gate;
    return {silu * y, (gate + silu * (1.f - gate)) * y, silu};
  } else if constexpr (kKind == ActivationKind::kGelu) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy where u is negative.
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
    const Value sum = x + y, square = sum * sum;
    const Value gate = Math::reciprocal(1.f + Math::exp(sum * (-kLinear - kCubic * square))), value = sum * gate;
    return {value, gate + value * (1.f - gate) * (kLinear + 3.f * kCubic * square), zero};
  } else {
    const Value positive = x < 0.f ? zero : x;
    if constexpr (kKind == ActivationKind::kRelu) return {positive, x < 0.f ? zero : zero + 1.f, zero};
    return {positive * positive, 2.f * positive, zero};
  }
}

template <ActivationKind kKind>
struct ActivationTag {
  static constexpr ActivationKind kValue = kKind;
};

// Calls `body` with the kind as a type, so that its loop over elements has no branch.
template <class Body>
FA_INLINE void with_kind(ActivationKind kind, Body body) {
  switch (kind) {
    case ActivationKind::kSwiGlu:
      return body(ActivationTag<ActivationKind::kSwiGlu>{});
    case ActivationKind::kGelu:
      return body(ActivationTag<ActivationKind::kGelu>{});
    case ActivationKind::kRelu:
      return body(ActivationTag<ActivationKind::kRelu>{});
    case ActivationKind::kSquaredRelu:
      return body(ActivationTag<ActivationKind::kSquaredRelu>{});
  }
}

}  // namespace fa::fused
