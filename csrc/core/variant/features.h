// What a call needs beyond plain attention. A kernel instance is compiled for a set of these, and serves any subset.
#pragma once

#include "core/util/portability.h"

namespace fa {

using Features = uint32_t;

constexpr Features kSoftCap = 1 << 0;
constexpr Features kAlibi = 1 << 1;
constexpr Features kDropout = 1 << 2;
// A scale that is not positive. Other kernels take a row's maximum before they scale.
constexpr Features kAnyScale = 1 << 3;
constexpr Features kPages = 1 << 4;
// A float attn_mask, or qq_bias. A decode kernel reads a boolean attn_mask in the same way, without a plan.
constexpr Features kBias = 1 << 5;
// A boolean mask, dense or in blocks, which the kernel reads through a MaskPlan.
constexpr Features kTileMask = 1 << 6;
// The gradient of a float attn_mask, or of alibi_slopes. Only a kernel that owns keys adds to it.
constexpr Features kBiasGradient = 1 << 7;
// A user's function, compiled on demand. No instance of the manifest has it.
constexpr Features kScoreFunction = 1 << 8;
// Problem::latent. Unlike the others it is not optional: a kernel that has it serves only calls that need it.
constexpr Features kLatent = 1 << 9;
// Serves a mask of any type in place of kBias and kTileMask, if it is over a cache and so changes few scores.
constexpr Features kCacheMask = 1 << 10;

// Those that a Variant applies to the scores.
constexpr Features kVariantFeatures = kSoftCap | kAlibi | kAnyScale | kBias;

FA_INLINE constexpr bool has_any(Features set, Features wanted) { return (set & wanted) != 0; }
FA_INLINE constexpr bool has_all(Features set, Features wanted) { return (set & wanted) == wanted; }

}  // namespace fa
