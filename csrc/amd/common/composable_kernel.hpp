// The parts of Composable Kernel that the kernels use, with what the pinned release needs to compile from clang 23 on.
#pragma once

// Clang's HIP headers no longer declare these.
extern "C" {
__attribute__((device)) float __ocml_exp_f32(float);
__attribute__((device)) _Float16 __ocml_exp_f16(_Float16);
__attribute__((device)) _Float16 __ocml_log_f16(_Float16);
__attribute__((device)) _Float16 __ocml_ceil_f16(_Float16);
__attribute__((device)) _Float16 __ocml_floor_f16(_Float16);
}

// A tile window's padding is then read through the buffer's range check, with no wait to replace it by zeros.
#define CK_TILE_EXPERIMENTAL_USE_BUFFER_LOAD_OOB_CHECK_OFFSET_TRICK 1
#include <ck_tile/core.hpp>

// These builtins take bf16 values as shorts, and no longer convert other vectors of the same size.
#define FA_ON_SHORTS(builtin)                                                                   \
  [](auto a, auto b, auto sum, int, int, int) __attribute__((always_inline)) {                  \
    using Shorts = ck_tile::ext_vector_t<short, 4>;                                             \
    return builtin(__builtin_bit_cast(Shorts, a), __builtin_bit_cast(Shorts, b), sum, 0, 0, 0); \
  }
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k FA_ON_SHORTS(__builtin_amdgcn_mfma_f32_32x32x8bf16_1k)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k FA_ON_SHORTS(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
#define __builtin_amdgcn_mfma_f32_4x4x4bf16_1k FA_ON_SHORTS(__builtin_amdgcn_mfma_f32_4x4x4bf16_1k)
// This one takes FP8 values as ints.
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, ...)                           \
  __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(__builtin_bit_cast(ck_tile::int32x8_t, a), \
                                                  __builtin_bit_cast(ck_tile::int32x8_t, b), __VA_ARGS__)
// CK's INT8 GEMM for gfx90a, which no kernel uses, gives this builtin a sum of integers.
#define __builtin_amdgcn_mfma_f32_32x32x2f32                                                               \
  [](float a, float b, auto sum, int, int, int) __attribute__((always_inline)) {                           \
    const auto floats = __builtin_bit_cast(ck_tile::ext_vector_t<float, 16>, sum);                         \
    return __builtin_bit_cast(decltype(sum), __builtin_amdgcn_mfma_f32_32x32x2f32(a, b, floats, 0, 0, 0)); \
  }

#include <ck_tile/ops/gemm/warp/warp_gemm_attribute_mfma_impl.hpp>

#undef __builtin_amdgcn_mfma_f32_32x32x8bf16_1k
#undef __builtin_amdgcn_mfma_f32_16x16x16bf16_1k
#undef __builtin_amdgcn_mfma_f32_4x4x4bf16_1k
#undef __builtin_amdgcn_mfma_f32_32x32x2f32
#undef __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4
#undef FA_ON_SHORTS
