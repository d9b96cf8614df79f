// The host's side of rotary embedding and cache appends, for every back end.
#pragma once

#include "core/cache/append.h"
#include "host/run/call.h"

namespace fa {

// Checks the tables against `x`, the tensor that they rotate.
void validate_rotary_tables(const char* cos_name, const Tensor& cos, const char* sin_name, const Tensor& sin,
                            const char* x_name, const Tensor& x);
// Checks that the tokens and channels of a tensor to be moved can be counted in 32 bits.
void require_movable(const char* name, const Tensor& tensor);

Rotary bind_rotary(Call& call, const Tensor& cos, const Tensor& sin, bool interleaved);
// Both tensors have adjacent channels; `to` may have other batch and row sizes.
RowMove bind_move(Call& call, const Tensor& from, const Tensor& to, const Rotary& rotary);
Tensor with_adjacent_channels(const Tensor& tensor);

// `Job` is Rotation or Append.
template <class Job>
void move_rows(Call& call, const Job& job);

}  // namespace fa
