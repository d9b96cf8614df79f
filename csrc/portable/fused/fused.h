// The fused ops on a GPU. Each needs at least one row and one column.
//
// The kernels load whole aligned packs, so they may read, but never use, the elements that share a pack with a tensor's
// first or last. All the rows that the norm and the merge take must be in_phase().
#pragma once

#include "core/fused/activation.h"
#include "core/fused/cross_entropy.h"
#include "core/fused/merge.h"
#include "core/fused/norm.h"
#include "host/launch.h"

namespace fa::portable {

void run(const fused::Activation& call, const Launch& launch);
void run(const fused::CrossEntropyForward& call, const Launch& launch);
void run(const fused::CrossEntropyBackward& call, const Launch& launch);
void run(const fused::MergeForward& call, const Launch& launch);
void run(const fused::MergeBackward& call, const Launch& launch);
void run(const fused::NormForward& call, const Launch& launch);
void run(const fused::NormBackward& call, const Launch& launch);

}  // namespace fa::portable
