// Begins the source of a backward instance whose score function has learned tensors. The kernel hands over its dS
// through the hook that it has for a bias's gradient.
#pragma once

#define FA_SCORE_FUNCTION_LEARNS true

#include "on_demand/learn.h"

namespace fa {

template <class ForEachScore>
FA_INLINE void add_captured_gradients(const Problem& problem, int sequence, int head, ForEachScore for_each_score) {
  FunctionIf<true> found;
  found.find_function(problem, sequence, head);
  const score::Function function = found.user_stage().function;
  score::learn(function, [&](auto visit) FA_INLINE_LAMBDA {
    for_each_score([&](float g, const At<>& at, float s) FA_INLINE_LAMBDA { visit(function, g, s, at.query, at.key); });
  });
}

}  // namespace fa
