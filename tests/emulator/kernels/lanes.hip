// Cross-lane, buffer and FP8 instructions, reached through the compiler's builtins.
#include <hip/hip_runtime.h>

namespace {

using Words = int __attribute__((ext_vector_type(4)));

constexpr int kUntouched = -1;

#if defined(__GFX9__)
constexpr int kResourceFlags = 0x00020000;
#else
constexpr int kResourceFlags = 0x31004000;

template <bool kReadInactive, bool kZeroInactive>
__device__ int from_other_row(int value) {
  return __builtin_amdgcn_permlanex16(kUntouched, value, 0x76543210, 0xfedcba98, kReadInactive, kZeroInactive);
}
#endif

template <int kControl, int kRows = 15, int kBanks = 15, bool kZero = false>
__device__ int dpp(int value) {
  return __builtin_amdgcn_update_dpp(kUntouched, value, kControl, kRows, kBanks, kZero);
}

__global__ void move_kernel(const int* input, int* output) {
  const int lane = threadIdx.x, value = input[lane];
  const int moved[] = {
      dpp<0b00'01'10'11>(value),
      dpp<0x103>(value),
      dpp<0x113, 15, 15, true>(value),
      dpp<0x125>(value),
      dpp<0x140, 0b0101, 0b0011>(value),
      dpp<0x141>(value),
      __builtin_amdgcn_ds_bpermute((lane * 5 + 3) * 4, value),
      __builtin_amdgcn_ds_permute((lane + 1) * 4, value),
      __builtin_amdgcn_ds_swizzle(value, 16 << 10 | 31),
      __builtin_amdgcn_ds_swizzle(value, 4 << 10 | 1 << 5 | 0b11101),
      __builtin_amdgcn_readlane(value, 27),
      int(__popcll(__ballot(lane % 3 == 0) >> lane)) + value,
#if defined(__GFX9__)
      dpp<0x142, 0b1010>(value),
      dpp<0x143, 0b1100>(value),
      dpp<0x138>(value),
#else
      dpp<0x153>(value),
      dpp<0x165>(value),
      int(__builtin_amdgcn_mov_dpp8(value, 007654321)),
      int(__builtin_amdgcn_permlane16(0, value, 0x98765432, 0x10fedcba, false, false)),
      int(__builtin_amdgcn_permlanex16(0, value, 0x98765432, 0x10fedcba, false, false)),
      lane < 24 ? from_other_row<false, false>(value) : 0,
      lane < 24 ? from_other_row<false, true>(value) : 0,
      lane < 24 ? from_other_row<true, false>(value) : 0,
#endif
  };
  for (int i = 0; i < int(sizeof moved / sizeof(int)); ++i) output[i * blockDim.x + lane] = moved[i];
}

__global__ void buffer_copy_kernel(int* input, int* output, int input_bytes, int output_bytes, int scalar_offset) {
  const auto from = __builtin_amdgcn_make_buffer_rsrc(input, 0, input_bytes, kResourceFlags);
  const auto to = __builtin_amdgcn_make_buffer_rsrc(output, 0, output_bytes, kResourceFlags);
  const Words words = __builtin_amdgcn_raw_buffer_load_b128(from, threadIdx.x * 16, scalar_offset, 0);
  __builtin_amdgcn_raw_buffer_store_b128(words, to, threadIdx.x * 16, 0, 0);
}

// Each thread converts four bytes to floats, and four floats to bytes, in both formats.
__global__ void float8_kernel(const int* bytes, float* widened, const float* reals, int* narrowed, int count) {
#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
  const int i = blockIdx.x * 64 + threadIdx.x;
  const float* from = reals + 4 * i;
#define CONVERT(type, which)                                                                                    \
  if (i < 64) {                                                                                                 \
    float* to = widened + which * 256 + 4 * i;                                                                  \
    const auto pair = __builtin_amdgcn_cvt_pk_f32_##type(bytes[i], true);                                       \
    to[0] = __builtin_amdgcn_cvt_f32_##type(bytes[i], 0), to[1] = __builtin_amdgcn_cvt_f32_##type(bytes[i], 1); \
    to[2] = pair[0], to[3] = pair[1];                                                                           \
  }                                                                                                             \
  narrowed[which * count + i] = __builtin_amdgcn_cvt_pk_##type##_f32(                                           \
      from[2], from[3], __builtin_amdgcn_cvt_pk_##type##_f32(from[0], from[1], 0, false), true);
  CONVERT(fp8, 0)
  CONVERT(bf8, 1)
#endif
}

}  // namespace

extern "C" int move(const int* input, int* output, int lanes) {
  move_kernel<<<1, lanes>>>(input, output);
  return hipGetLastError();
}

extern "C" int buffer_copy(int* input, int* output, int input_bytes, int output_bytes, int scalar_offset) {
  buffer_copy_kernel<<<1, 64>>>(input, output, input_bytes, output_bytes, scalar_offset);
  return hipGetLastError();
}

extern "C" int float8(const int* bytes, float* widened, const float* reals, int* narrowed, int words) {
  float8_kernel<<<words / 64, 64>>>(bytes, widened, reals, narrowed, words);
  return hipGetLastError();
}
