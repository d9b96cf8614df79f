// Every option of an attention call. The ops' schemas, the C++ record and its reader (arguments.h), Python's record
// (flash_attn/_dispatch/options.py) and the planner's query (ops/exports.h) all come from this table.
#pragma once

#include "core/variant/features.h"

// X(name, type, default, axes, gradient, feature). This is also the schema of the public op fwd, so new rows go last.
//
// axes      Of a tensor that vmap and DTensor must divide as they divide q: b is the batch, h the query heads, k the
//           KV heads, p the pages, and _ an axis that stays whole. The tensor may broadcast along them.
// gradient  constant: both passes read the option, and it has no gradient. differentiable: it has one.
//           forward: only the forward pass reads it. inference: a call that uses it has no backward pass.
// feature   What a kernel must be compiled with to honour the option. A float attn_mask needs kBias instead.
#define FA_OPTIONS(X)                                                   \
  X(softmax_scale, OptionalFloat, None, "", constant, kAnyScale)        \
  X(causal, Bool, False, "", constant, 0)                               \
  X(window_left, SymInt, -1, "", constant, 0)                           \
  X(window_right, SymInt, -1, "", constant, 0)                          \
  X(softcap, Float, 0.0, "", constant, kSoftCap)                        \
  X(alibi_slopes, OptionalTensor, None, "bh", differentiable, kAlibi)   \
  X(sink, OptionalTensor, None, "h", differentiable, 0)                 \
  X(dropout_p, Float, 0.0, "", constant, kDropout)                      \
  X(rng_state, OptionalTensor, None, "", constant, 0)                   \
  X(deterministic, Bool, False, "", constant, 0)                        \
  X(cu_seqlens_q, OptionalTensor, None, "", constant, 0)                \
  X(cu_seqlens_k, OptionalTensor, None, "", constant, 0)                \
  X(max_seqlen_q, SymInt, 0, "", constant, 0)                           \
  X(max_seqlen_k, SymInt, 0, "", constant, 0)                           \
  X(seqused_k, OptionalTensor, None, "b", constant, 0)                  \
  X(q_descale, OptionalTensor, None, "bk", inference, 0)                \
  X(k_descale, OptionalTensor, None, "bk", inference, 0)                \
  X(v_descale, OptionalTensor, None, "bk", inference, 0)                \
  X(quantization, OptionalString, None, "", constant, 0)                \
  X(attention_chunk, SymInt, 0, "", constant, 0)                        \
  X(seqused_q, OptionalTensor, None, "b", constant, 0)                  \
  X(sm_margin, Int, 0, "", constant, 0)                                 \
  X(num_splits, Int, 0, "", forward, 0)                                 \
  X(leftpad_k, OptionalTensor, None, "b", inference, 0)                 \
  X(block_table, OptionalTensor, None, "bp", inference, kPages)         \
  X(cache_batch_idx, OptionalTensor, None, "b", inference, 0)           \
  X(qv, OptionalTensor, None, "", inference, kLatent)                   \
  X(gather_kv_indices, OptionalTensor, None, "", inference, kPages)     \
  X(attn_mask, OptionalTensor, None, "bh__", differentiable, kTileMask) \
  X(block_mask, OptionalTensor, None, "bh__", constant, kTileMask)      \
  X(partial_blocks, OptionalTensor, None, "", constant, 0)              \
  X(qq_bias, OptionalTensor, None, "", inference, kBias)

#define FA_SCHEMA_Bool "bool"
#define FA_SCHEMA_Int "int"
#define FA_SCHEMA_SymInt "SymInt"
#define FA_SCHEMA_Float "float"
#define FA_SCHEMA_OptionalFloat "float?"
#define FA_SCHEMA_OptionalString "str?"
#define FA_SCHEMA_OptionalTensor "Tensor?"

#define FA_OPTION_SCHEMA(name, type, value, ...) ", " FA_SCHEMA_##type " " #name "=" #value
// The options as the end of a schema's arguments, with a leading comma.
#define FA_OPTIONS_SCHEMA FA_OPTIONS(FA_OPTION_SCHEMA)

namespace fa {

struct OptionInfo {
  const char *name, *schema_type, *default_value, *axes, *gradient;
  Features feature;
};

#define FA_OPTION_INFO(name, type, value, axes, gradient, feature) \
  {#name, FA_SCHEMA_##type, #value, axes, #gradient, feature},
constexpr OptionInfo kOptionTable[] = {FA_OPTIONS(FA_OPTION_INFO)};
#undef FA_OPTION_INFO

}  // namespace fa
