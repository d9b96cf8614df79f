// The op _dropout_mask_into, for GPUs; flash_attn/_api/dropout_mask.py allocates the mask.
#include "portable/dropout_mask.h"

#include <torch/csrc/stable/library.h>

#include "host/args/arguments.h"
#include "host/error.h"
#include "host/run/call.h"

namespace fa {
namespace {

constexpr int kLengthMultiple = 128;

void dropout_mask_into(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  const Tensor mask = stack.take_tensor();
  arguments.take_options(stack);
  Problem problem = validate(arguments);
  require_same_device("mask", mask, "q", arguments.q);
  require_dtype("mask", mask, out_dtype(arguments));
  FA_REQUIRE(mask.dim() == 4 && mask.is_contiguous() && mask.size(0) == problem.geometry.batch &&
                 mask.size(1) == problem.heads && mask.size(2) % kLengthMultiple == 0 && mask.size(2) <= kMaxLength &&
                 mask.size(3) <= kMaxLength,
             "mask must be contiguous, of shape (batch, heads, a multiple of ", kLengthMultiple, ", keys)");
  Call call(arguments.q);
  FA_REQUIRE(!call.on_cpu() && mask.element_size() == 2 && arguments.dropout_p > 0,
             "this op takes 16-bit calls with dropout on a GPU");
  fill(mask, 0);
  if (mask.numel() == 0) return;
  bind_options(call, arguments, problem);
  pad_head_sizes(call, true, problem);
  problem.q = call.read(widened(arguments, arguments.q), problem.head_dim);
  problem.k = call.read(widened(arguments, arguments.k), problem.head_dim);
#if defined(FA_CUDA) || defined(FA_HIP)
  portable::write_dropout_mask(problem, call.hold(mask, true), static_cast<int>(mask.size(2)),
                               static_cast<int>(mask.size(3)), call.launch());
#endif
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  m.def("_dropout_mask_into(Tensor q, Tensor k, Tensor v, Tensor(a!) mask" FA_OPTIONS_SCHEMA ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("_dropout_mask_into", &fa::dropout_mask_into);
}
