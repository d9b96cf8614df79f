// Tests of dtypes and options can take more instructions than the mathematics of a 16-bit row. So beside its general
// instance, a kernel may have lean ones for 16-bit dtypes, which serve the commonest calls.
//
// Both come from the same code. A function describe(call, instance) states what those calls have in common. In a lean
// kernel, it overwrites these arguments with constants, and the compiler drops the tests. On the host, it checks them.
#pragma once

#include "portable/fused/pack.cuh"

namespace fa::portable {

template <DType kDType, DType kWeights = kDType>
struct Lean {
  static constexpr bool kLean = true;

  template <class Rows>
  FA_INLINE void is_16_bit(Rows& rows) const {
    rows.dtype = kDType;
  }
  FA_INLINE void is_weight(Matrix& rows) const { rows.dtype = kWeights; }
  template <class Value, class Constant>
  FA_INLINE void is(Value& value, Constant constant) const {
    value = constant;
  }

  struct Check {
    bool fits = true;

    template <class Rows>
    FA_INLINE void is_16_bit(const Rows& rows) {
      fits &= !rows.data || rows.dtype == kDType;
    }
    FA_INLINE void is_weight(const Matrix& rows) { fits &= !rows || rows.dtype == kWeights; }
    template <class Value, class Constant>
    FA_INLINE void is(Value value, Constant constant) {
      fits &= value == constant;
    }
  };
};

struct General {
  static constexpr bool kLean = false;
};

template <class Instance, class Call>
FA_FUSED void specialize(Call& call) {
  if constexpr (Instance::kLean) describe(call, Instance{});
}

// Calls `body` with the first of these instances that serves the call, or else with the general one.
template <class First, class... Others, class Call, class Body>
void with_instance(Call call, Body body) {
  typename First::Check check;
  describe(call, check);
  if (check.fits) return body(First{});
  if constexpr (sizeof...(Others) > 0) {
    with_instance<Others...>(call, body);
  } else {
    body(General{});
  }
}

}  // namespace fa::portable
