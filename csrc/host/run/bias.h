// The host's side of a backward pass with a bias, for every back end.
#pragma once

#include "core/variant/bias_passes.h"
#include "host/run/call.h"

namespace fa {

// The gradients of attn_mask and of alibi_slopes, each contiguous and optional.
class BiasGradients {
 public:
  // Tells the planner which are wanted.
  BiasGradients(Call& call, const OptionalTensor& dmask, const OptionalTensor& dslopes, Problem& problem);

  // Clears the sums, once the problem's tensors are bound.
  void start(Problem& problem, const Gradients& gradients);
  void finish(const Problem& problem);

 private:
  // Zeroed memory that lives as long as the call.
  void* zeros(int64_t bytes);

  Call& call_;
  const OptionalTensor &dmask_, &dslopes_;
  OptionalTensor wide_dmask_;  // the fp32 sums of a 16-bit gradient
  void *mask_result_ = nullptr, *slopes_result_ = nullptr;
};

// Replaces the LSE, dout and dlse by copies that suit rows which a float mask swamps. See RepairSwampedRows.
void repair_swamped_rows(Call& call, const Tensor& dout, Problem& problem, Gradients& gradients);

}  // namespace fa
