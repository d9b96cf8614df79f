// Runs a call on the kernels that were compiled for its score function.
#pragma once

#include "host/args/arguments.h"

namespace fa {

struct ScoreArguments {
  int64_t kernels;  // the address of a CompiledKernels
  std::vector<Tensor> captured;
  std::vector<int64_t> numbers;
  std::vector<Tensor> sums;  // none, or one for each captured tensor: (copies, elements), or empty
};

void bind_score_function(Call& call, const ScoreArguments& arguments, const Tensor& q, Problem& problem);

// The planner chooses tiles as for a soft cap. This puts the function's own instances of those in their place.
Plan with_score_function(Plan plan, const Problem& problem);

}  // namespace fa
