// What a call does around its attention kernels for ragged or partly used batches.
#pragma once

#include "host/run/call.h"

namespace fa {

// Replaces two arrays of boundaries by their running maxima, from 0 up; the second, or both, may be null. A buffer of
// fixed size may thus end in zeros or -1, and every kernel can rely on sequences that do not overlap.
void order_boundaries(Call& call, int sequences, const int32_t*& first, const int32_t*& second);

// Under seqused_q, fills the rows that the kernels left alone: of out and the LSE, or of dq and delta.
void fill_unused_queries(Call& call, const Problem& problem);
void fill_unused_queries(Call& call, const Problem& problem, const Gradients& gradients);

}  // namespace fa
