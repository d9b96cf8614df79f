// The stage that runs a user's score function. It replaces all the others, in instances that are compiled on demand.
#pragma once

#include "core/score_function/inputs.h"
#include "core/variant/bias.h"

namespace fa {

// `Function` is score::Function, which only such an instance's source defines.
template <class Function>
struct UserStage {
  static constexpr bool kKeysMayBeCentered = false;

  Function function;

  FA_INLINE float score(float s, const At<>& at) const { return function.score_log2(s, at.query, at.key); }
  FA_INLINE float gradient(float ds, float s, const At<>& at) const {
    return ds * function.derivative(s, at.query, at.key);
  }
  FA_INLINE bool visible(const At<>&) const { return true; }
};

// A base of Variant, which takes no room in a kernel without the feature.
template <bool kPresent, class Function = score::Function>
struct FunctionIf {};
template <class Function>
struct FunctionIf<true, Function> {
  const Function* function;

  FA_INLINE void find_function(const Problem& problem, int sequence, int head) {
    function = static_cast<const Function*>(problem.score_function.by_head) + int64_t{sequence} * problem.heads + head;
  }
  FA_INLINE UserStage<Function> user_stage() const { return {Function::read(function)}; }
};

}  // namespace fa
