// What differs between gfx90a, gfx942 and gfx950.
#pragma once

#include "amd/common/wave.hpp"

namespace fa::cdna {

using namespace amd;

// The host pass of a compile sees gfx942's values, so launchers must not depend on these.
#if defined(__gfx950__)
constexpr bool kCdna4 = true;  // 32x32x16 MFMA, transposing LDS reads, 16-byte loads to LDS, 64 banks
#else
constexpr bool kCdna4 = false;
#endif
constexpr int kLdsBytes = (kCdna4 ? 160 : 64) * 1024;

// Moves an MFMA operand to the accumulation registers, which double the registers of a wave that has its SIMD to
// itself. Left to choose, the compiler may move a value that is still being loaded, and wait for it.
template <class T>
FA_DEVICE void keep_in_agprs(T& value) {
  asm("" : "+a"(value));
}

}  // namespace fa::cdna
