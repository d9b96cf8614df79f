// Attention on (batch, heads, length, size) tensors, for the eager calls of PyTorch's SDPA switch.
//
// A small call is bound by host time, and an autograd node written in Python takes as long as the rest of the call.
// aten keeps an attention op for outside kernels, whose node is compiled. This file is that op's forward kernel, and
// the body of its backward kernel (flash_attn/_integrations/sdpa/eager.py).
#include <torch/csrc/stable/library.h>

#include "host/error.h"
#include "host/ops/attention.h"
#include "host/run/attend.h"

namespace fa {
namespace {

// Exchanges heads and length, without the dispatcher and without a trace for autograd.
Tensor swapped(const Tensor& tensor) {
  FA_REQUIRE(tensor.dim() == 4, "q, k and v must have 4 dimensions, but one has shape ", text_of(shape_of(tensor)));
  const auto size = tensor.sizes(), stride = tensor.strides();
  const int64_t sizes[] = {size[0], size[2], size[1], size[3]},
                strides[] = {stride[0], stride[2], stride[1], stride[3]};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), 4, sizes, strides, 0, &handle));
  return Tensor(handle);
}

// Like `tensor`, but with adjacent channels and `channels` of them.
Tensor empty_alike(const Tensor& tensor, int64_t channels) {
  const int64_t batch = tensor.size(0), heads = tensor.size(1), length = tensor.size(2);
  const bool adjacent = tensor.stride(3) == 1;
  if (adjacent && channels == tensor.size(3)) return fa::empty_like(tensor);
  if (adjacent && tensor.stride(1) < tensor.stride(2))
    return swapped(fa::new_empty(tensor, {batch, length, heads, channels}, tensor.scalar_type()));
  return fa::new_empty(tensor, {batch, heads, length, channels}, tensor.scalar_type());
}

// PyTorch aligns is_causal at the top left, so surplus queries see every key. The caller drops surplus keys.
void swap_and_align(AttentionArguments& arguments, bool is_causal) {
  for (Tensor* tensor : {&arguments.q, &arguments.k, &arguments.v}) *tensor = swapped(*tensor);
  if (!is_causal) return;
  arguments.window_right = arguments.q.size(1) - arguments.k.size(1);
  FA_REQUIRE(arguments.window_right >= 0, "with is_causal, k must not be longer than q");
}

void sdpa_fwd(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  bool is_causal, return_debug_mask;
  // The op has no argument for dropout's seed, so attn_bias carries it, into the backward pass too.
  stack.take(arguments.rng_state, arguments.dropout_p, is_causal, return_debug_mask, arguments.softmax_scale);
  FA_REQUIRE(arguments.rng_state.has_value() == (arguments.dropout_p > 0) && !return_debug_mask,
             "this op serves flash_attn's SDPA switch; call scaled_dot_product_attention instead");
  const Tensor query = arguments.q, undefined;
  swap_and_align(arguments, is_causal);
  const Problem problem = validate(arguments);
  FA_REQUIRE(out_dtype(arguments) == query.scalar_type(), "q must be float16, bfloat16 or float32");
  const Tensor out = empty_alike(query, arguments.v.size(3));
  const Tensor lse = attend(arguments, problem, swapped(out));
  // The results that are not needed: two cu_seqlens, the generator's state and the debug mask.
  stack.give(out, lse, undefined, undefined, query.size(2), arguments.k.size(1), undefined, undefined, undefined);
}

void sdpa_bwd(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  const Tensor q = arguments.q, k = arguments.k, v = arguments.v;
  const Tensor out = stack.take_tensor(), lse = stack.take_tensor(), dout = stack.take_tensor();
  bool is_causal;
  stack.take(arguments.dropout_p, is_causal, arguments.rng_state, arguments.softmax_scale, arguments.deterministic);
  swap_and_align(arguments, is_causal);
  const Tensor dq = empty_alike(q, q.size(3)), dk = empty_alike(k, k.size(3)), dv = empty_alike(v, v.size(3));
  differentiate(arguments, {swapped(dout), std::nullopt, swapped(out), lse, swapped(dq), swapped(dk), swapped(dv)});
  stack.give(dq, dk, dv);
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  m.def(
      "_sdpa_bwd(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, float dropout_p, bool is_causal, "
      "Tensor? rng_state, float? scale, bool deterministic) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) { m.impl("_sdpa_bwd", &fa::sdpa_bwd); }

STABLE_TORCH_LIBRARY_IMPL(aten, CPU, m) { m.impl("_scaled_dot_product_fused_attention_overrideable", &fa::sdpa_fwd); }

STABLE_TORCH_LIBRARY_IMPL(aten, CUDA, m) { m.impl("_scaled_dot_product_fused_attention_overrideable", &fa::sdpa_fwd); }
