// The library's plain C entry points, which the Python layer reaches through ctypes.
#pragma once

#include <stdint.h>

#define FA_EXPORT extern "C" __attribute__((visibility("default")))

// An option's value. Of a tensor, the planner asks only whether it is given.
struct FlashAttnOption {
  int64_t given;
  double number;
  const char* text;
};

// The parts of a call that decide its kernels. Dtypes count as in fa::DType.
struct FlashAttnQuery {
  int64_t backward, additive_mask, bias_gradient;
  int64_t dtype, kv_dtype;
  int64_t batch, seqlen_q, seqlen_k, heads, heads_k, head_dim, head_dim_v, page_size;
  const FlashAttnOption* options;  // one for each row of the option table
};

// Returned text lasts until the same thread's next call here.

// "kernel NAME BLOCK_Q BLOCK_K BUILT" on a line for each kernel that the call would run, or "refused REASON".
// `arch` is "cpu" or a GPU name such as "sm90" or "gfx942:sramecc+:xnack-".
FA_EXPORT const char* flash_attn_explain(const char* arch, const FlashAttnQuery* query);

// The rows of host/args/option_table.h, one on each line, with commas between the columns.
FA_EXPORT const char* flash_attn_option_table();

// "KEY VALUE" lines: runtime (cuda, hip or none), emulated (0 or 1), cpu_isa, and a kernel line for each built
// instance.
FA_EXPORT const char* flash_attn_build_info();

// The planner's tuned choices, as in host/plan/tuning.h.
FA_EXPORT int flash_attn_add_preference(const char* kernel, int causal, int64_t shortest, int64_t longest);
FA_EXPORT void flash_attn_clear_preferences();

// While set, this thread's ops validate their arguments and allocate their results, and then compute nothing.
FA_EXPORT void flash_attn_set_checks_only(int on);
