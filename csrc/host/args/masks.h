// The options attn_mask, qq_bias, block_mask and partial_blocks.
#pragma once

#include "host/args/arguments.h"

namespace fa {

// Given the problem's sizes.
void validate_masks(const AttentionArguments& arguments, const Problem& problem);
void bind_masks(Call& call, const AttentionArguments& arguments, Problem& problem);

// Counting dimensions from the end, in elements. It is 0 where the tensor broadcasts.
int64_t broadcast_stride(const Tensor& tensor, int64_t from_end);

}  // namespace fa
