// Kernels for the 16-bit rows that teams (team.cuh) serve badly: narrow ones, where a team spends its time on finding
// its row and on the row's two ends, and many of a norm's, whose weights and their gradients a tile keeps in
// registers.
//
// Each returns false, having done nothing, for a call that is not its own. The number of rows plays no part in that, so
// that a row's bits do not depend on its batch.
#pragma once

#include "portable/fused/fused.h"

namespace fa::portable {

bool run_tiled(const fused::Activation& call, const Launch& launch);
bool run_tiled(const fused::CrossEntropyForward& call, const Launch& launch);
bool run_tiled(const fused::CrossEntropyBackward& call, const Launch& launch);
bool run_tiled(const fused::MergeForward& call, const Launch& launch);
bool run_tiled(const fused::MergeBackward& call, const Launch& launch);
bool run_tiled(const fused::NormForward& call, const Launch& launch);
bool run_tiled(const fused::NormBackward& call, const Launch& launch);

}  // namespace fa::portable
