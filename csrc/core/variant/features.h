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

// Those that a Variant applies to the scores.
constexpr Features kVariantFeatures = kSoftCap | kAlibi | kAnyScale;

FA_INLINE constexpr bool has_any(Features set, Features wanted) { return (set & wanted) != 0; }
FA_INLINE constexpr bool has_all(Features set, Features wanted) { return (set & wanted) == wanted; }

}  // namespace fa
