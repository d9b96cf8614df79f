// What only RDNA has. Each kernel takes an input, an output and a choice of variant.
#include <hip/hip_runtime.h>

#define KERNEL(name, threads)                                 \
  __global__ void name##_kernel(int*, int*, int);             \
  extern "C" int name(int* input, int* output, int variant) { \
    name##_kernel<<<1, threads>>>(input, output, variant);    \
    return hipGetLastError();                                 \
  }                                                           \
  __global__ void name##_kernel(int* input, int* output, int variant)

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// A lane's part of a matrix of 16 x 16 elements.
#if defined(__GFX12__)
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
constexpr int kElements = 8;
#else
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32
constexpr int kElements = 16;
#endif

KERNEL(dual_swap, 32) {
  int a = input[threadIdx.x], b = input[32 + threadIdx.x];
  asm("v_dual_mov_b32 v10, v11 :: v_dual_mov_b32 v11, v10" : "+{v10}"(a), "+{v11}"(b));
  output[threadIdx.x] = a, output[32 + threadIdx.x] = b;
}

KERNEL(load_halves, 32) {
  const short* halves = reinterpret_cast<short*>(input);
  const Vector<short, 2> pair = {halves[2 * threadIdx.x], halves[2 * threadIdx.x + variant]};
  output[threadIdx.x] = __builtin_bit_cast(int, pair);
}

// Stores the low half of a register while its high half is loading. Variant 1 stores the high half instead.
KERNEL(store_half, 32) {
#if defined(__GFX12__)
#define STORE_HALF(store)                                                                                          \
  asm volatile("global_load_d16_b16 v10, %0, off\n global_load_d16_hi_b16 v10, %0, off\n s_wait_loadcnt 1\n" store \
               " %1, v10, off\n s_wait_loadcnt 0" ::"v"(input + threadIdx.x),                                      \
               "v"(output + threadIdx.x)                                                                           \
               : "v10", "memory")
  if (variant)
    STORE_HALF("global_store_d16_hi_b16");
  else
    STORE_HALF("global_store_b16");
#endif
}

// Multiplies matrices of 255, signed or not by the variant's bits, and adds the input with saturation.
template <bool kSignedA, bool kSignedB>
__device__ int byte_product(int addend) {
  const Vector<int, kElements / 4> bytes = -1;
  return WMMA(i32_16x16x16_iu8)(kSignedA, bytes, kSignedB, bytes, Vector<int, 8>(addend), true)[0];
}

KERNEL(byte_signs, 32) {
  const int addend = input[threadIdx.x];
  output[threadIdx.x] = variant == 0   ? byte_product<false, false>(addend)
                        : variant == 1 ? byte_product<true, false>(addend)
                                       : byte_product<true, true>(addend);
}

// (-1) x 2 - input, in every element. Variant 1 gives one lane a factor of its own, and 2 leaves one lane out.
KERNEL(negated_product, 32) {
  const Vector<_Float16, kElements> a = _Float16(input[1] + (variant == 1 && threadIdx.x == 19)), b = _Float16(2);
  if (variant == 2 && threadIdx.x == 5) return;
  output[threadIdx.x] = WMMA(f32_16x16x16_f16)(-a, b, -Vector<float, 8>(input[threadIdx.x]))[7];
}

#if defined(__GFX12__)
#define SIGNAL asm volatile("s_wait_dscnt 0\n s_barrier_signal -1" ::: "memory")
#define WAIT asm volatile("s_barrier_wait -1" ::: "memory")
#else
#define SIGNAL
#define WAIT
#endif

// Two waves trade values across a split barrier. Every variant but 0 misplaces something.
KERNEL(split_barrier, 64) {
  __shared__ int shared[64];
  int value = input[threadIdx.x];
  if (variant != 1) shared[threadIdx.x] = value;
  if (variant != 3) SIGNAL;
  if (variant == 1) shared[threadIdx.x] = value;
  if (variant == 2) value = shared[threadIdx.x ^ 32];
  if (variant == 4) SIGNAL;
#if defined(__GFX12__)
  asm volatile("s_wait_dscnt 0" ::: "memory");
#endif
  if (variant != 5) WAIT;
  output[threadIdx.x] = variant == 0 || variant == 1 ? shared[threadIdx.x ^ 32] : value;
}

// Each lane reads 16 bytes, `variant` times 16 bytes after its neighbour's.
KERNEL(wide_read, 32) {
  __shared__ Vector<int, 4> shared[32 * 8];
  shared[threadIdx.x] = input[threadIdx.x];
  __syncthreads();
  reinterpret_cast<Vector<int, 4>*>(output)[threadIdx.x] = shared[threadIdx.x * variant];
}

// AMD's device library chooses the lane exchanges.
extern "C" __device__ int __ockl_wfscan_add_i32(int, bool inclusive);

KERNEL(library_sums, 32) {
  const int value = input[threadIdx.x];
  output[threadIdx.x] = __ockl_wfred_add_i32(value);
  output[32 + threadIdx.x] = __ockl_wfscan_add_i32(value, true);
  output[64 + threadIdx.x] = __ockl_wfscan_add_i32(value, false);
}

extern "C" int describe_card(int* numbers, char* name) {
  hipDeviceProp_t card;
  const hipError_t error = hipGetDeviceProperties(&card, 0);
  numbers[0] = card.major, numbers[1] = card.minor, numbers[2] = card.warpSize, numbers[3] = card.multiProcessorCount;
  __builtin_strcpy(name, card.gcnArchName);
  return error;
}
