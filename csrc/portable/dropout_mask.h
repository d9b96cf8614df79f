// Upstream's S_dmask on a GPU: exp(score - the row's largest), negated where dropout drops it.
#pragma once

#include "core/problem.h"
#include "host/launch.h"

namespace fa::portable {

// `mask` is contiguous, of shape (batch, heads, rows, columns), and already holds zeros.
void write_dropout_mask(const Problem& problem, void* mask, int rows, int columns, const Launch& launch);

}  // namespace fa::portable
