// Small kernels that each keep or break one rule, as their `mistake` argument says.
#include <hip/hip_runtime.h>

#define LAUNCHER(name, threads)                               \
  extern "C" int name(int* input, int* output, int mistake) { \
    name##_kernel<<<1, threads>>>(input, output, mistake);    \
    return hipGetLastError();                                 \
  }

// Each generation spells its waits and its barrier in its own way.
#if defined(__GFX12__)
#define WAIT_FOR_LOADS(count) "s_wait_loadcnt " #count "\n"
#define WAIT_FOR_SCALARS(count) "s_wait_kmcnt " #count "\n"
#define WAIT_FOR_LDS "s_wait_dscnt 0\n"
#define BARRIER "s_barrier_signal -1\n s_barrier_wait -1\n"
#else
#define WAIT_FOR_LOADS(count) "s_waitcnt vmcnt(" #count ")\n"
#define WAIT_FOR_SCALARS(count) "s_waitcnt lgkmcnt(" #count ")\n"
#define WAIT_FOR_LDS "s_waitcnt lgkmcnt(0)\n"
#define BARRIER "s_barrier\n"
#endif

namespace {

#if defined(__GFX9__)
constexpr int kResourceFlags = 0x00020000;
#else
constexpr int kResourceFlags = 0x31004000;
#endif

using LdsPointer = __attribute__((address_space(3))) int*;

__device__ int lds_address(int* pointer) { return reinterpret_cast<size_t>(LdsPointer(pointer)); }

// Two waves trade values through LDS, twice.
__global__ void exchange_kernel(int* input, int* output, int mistake) {
  __shared__ volatile int shared[128];
  int value = input[threadIdx.x];
  for (int round = 1; round <= 2; ++round) {
    shared[threadIdx.x] = value + 1;
    if (mistake != 1) __syncthreads();
    value = shared[threadIdx.x ^ 64];
    if (mistake != 2) __syncthreads();
  }
  output[threadIdx.x] = value;
}

// The waves share words of LDS, but no bytes.
__global__ void interleave_kernel(int* input, int* output, int) {
  __shared__ volatile short shared[128];
  shared[threadIdx.x % 64 * 2 + threadIdx.x / 64] = input[threadIdx.x];
  __syncthreads();
  output[threadIdx.x] = shared[threadIdx.x];
}

__global__ void histogram_kernel(int* input, int* output, int mistake) {
  __shared__ int bins[4];
  if (threadIdx.x < 4) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[input[threadIdx.x] % 4], 1);
  if (!mistake) __syncthreads();
  output[threadIdx.x] = static_cast<volatile int*>(bins)[threadIdx.x % 4];
}

__global__ void unwaited_write_kernel(int* input, int* output, int mistake) {
  __shared__ int shared[128];
  asm volatile("ds_write_b32 %0, %1" ::"v"(lds_address(shared + threadIdx.x)), "v"(input[threadIdx.x]) : "memory");
  if (!mistake) asm volatile(WAIT_FOR_LDS);
  asm volatile(BARRIER ::: "memory");
  output[threadIdx.x] = shared[threadIdx.x ^ 64];
}

#define FIRST_LOAD "global_load_dword %0, %2, off\n"
#define SECOND_LOAD "global_load_dword %1, %2, off offset:256\n"
#define USE_FIRST "v_add_u32 %0, 1, %0\n" WAIT_FOR_LOADS(0)
#define ON_TWO_VALUES(code, pointer) asm volatile(code : "=&v"(first), "=&v"(second) : "v"(pointer + threadIdx.x))

__global__ void two_loads_kernel(int* input, int* output, int mistake) {
  int first, second;
  if (mistake)
    ON_TWO_VALUES(FIRST_LOAD SECOND_LOAD WAIT_FOR_LOADS(2) USE_FIRST, input);
  else
    ON_TWO_VALUES(FIRST_LOAD SECOND_LOAD WAIT_FOR_LOADS(1) USE_FIRST, input);
  output[threadIdx.x] = first + second;
}

// CDNA counts the store among the loads, so a count of one covers the load before it. RDNA does not.
__global__ void load_and_store_kernel(int*, int* output, int) {
  int first, second;
  ON_TWO_VALUES(FIRST_LOAD "global_store_dword %2, %1, off\n" WAIT_FOR_LOADS(1) USE_FIRST, output);
  output[threadIdx.x] = first;
}

// gfx12's loads may write their registers in any order.
__global__ void load_twice_kernel(int* input, int* output, int) {
  int first, second;
  ON_TWO_VALUES(FIRST_LOAD FIRST_LOAD WAIT_FOR_LOADS(0) USE_FIRST, input);
  output[threadIdx.x] = first;
}

// Scalar loads finish in any order, so a count above zero covers none of them.
__global__ void scalar_loads_kernel(int* input, int* output, int) {
  int first, second;
  asm volatile("s_load_dword %0, %2, 0\n s_load_dword %1, %2, 4\n" WAIT_FOR_SCALARS(1) "s_add_u32 %0, %0, 1"
               : "=&s"(first), "=&s"(second)
               : "s"(input)
               : "scc");
  output[threadIdx.x] = first;
}

__global__ void load_to_lds_kernel(int* input, int* output, int mistake) {
#if defined(__GFX9__)
  __shared__ int shared[64];
  asm volatile("s_mov_b32 m0, %0\n s_nop 0\n global_load_lds_dword %1, off" ::"s"(lds_address(shared)),
               "v"(input + threadIdx.x)
               : "memory");
  if (!mistake) asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
  output[threadIdx.x] = shared[63 - threadIdx.x];
#endif
}

__global__ void copy_kernel(int* input, int* output, int mistake) {
  output[int(threadIdx.x) + (mistake == 1) - (mistake == 2)] = input[threadIdx.x + (mistake == 3)];
}

// Nothing has been written: LDS holds poison.
__global__ void read_lds_kernel(int* input, int* output, int mistake) {
  __shared__ volatile int shared[64];
  output[threadIdx.x] = shared[threadIdx.x + mistake];
}

__global__ void read_register_kernel(int*, int* output, int) {
  int value;
  asm volatile("v_mov_b32 %0, v20" : "=v"(value)::"v20");
  output[threadIdx.x] = value;
}

__global__ void unknown_kernel(int* input, int* output, int mistake) {
  int value = input[threadIdx.x];
  if (mistake == 1) asm volatile("v_cubeid_f32 %0, %0, %0, %0" : "+v"(value));
  if (mistake == 2) asm volatile("v_mad_u32_u24 %0, %0, %0, %0 clamp" : "+v"(value));
  output[threadIdx.x] = value;
}

__global__ void store_hazard_kernel(int*, int* output, int mistake) {
  const auto buffer = __builtin_amdgcn_make_buffer_rsrc(output, 0, 16, kResourceFlags);
  if (mistake)
    asm volatile("buffer_store_dwordx4 v[8:11], off, %0, %1\n v_mov_b32 v9, 0" ::"s"(buffer), "s"(0) : "v9", "v11");
}

// Lane i's offsets add up to 2^32 + 4 * (i - 1).
__global__ void wrapped_offset_kernel(int* input, int* output, int) {
  const auto buffer = __builtin_amdgcn_make_buffer_rsrc(input + 1, 0, 256, kResourceFlags);
  int value;
  asm volatile("buffer_load_dword %0, %1, %2, %3 offen offset:1024\n" WAIT_FOR_LOADS(0)
               : "=v"(value)
               : "v"(threadIdx.x * 4 - 1028), "s"(buffer), "s"(0));
  output[threadIdx.x] = value;
}

// The mistake is to give the last word of the other family's resources.
__global__ void resource_kernel(int* input, int* output, int mistake) {
  const auto buffer = __builtin_amdgcn_make_buffer_rsrc(input, 0, 128, kResourceFlags ^ (mistake ? 0x31024000 : 0));
  output[threadIdx.x] = __builtin_amdgcn_raw_buffer_load_b32(buffer, threadIdx.x * 4, 0, 0);
}

// The first thread and one other of a full block write the same word.
__global__ void pair_kernel(int* input, int* output, int other) {
  __shared__ volatile int shared;
  if (threadIdx.x == 0 || threadIdx.x == other) shared = 7;
  __syncthreads();
  if (threadIdx.x < 128) output[threadIdx.x] = shared;
}

__global__ void strided_read_kernel(int*, int* output, int stride) {
  __shared__ volatile int shared[64 * 32];
  output[threadIdx.x] = shared[threadIdx.x * stride];
}

__global__ void arrival_kernel(int* order) { order[1 + atomicAdd(order, 1)] = blockIdx.x; }

__global__ void position_kernel(int* output) {
  output[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] =
      100 * blockIdx.z + 10 * blockIdx.y + blockIdx.x;
}

__global__ void __launch_bounds__(256) shape_kernel(int* output) {
  extern __shared__ int dynamic[];
  if (threadIdx.x + 1 != blockDim.x || threadIdx.y + 1 != blockDim.y || blockIdx.y + 1 != gridDim.y) return;
  static_cast<volatile int*>(dynamic)[0] = gridDim.y;
  output[0] = static_cast<volatile int*>(dynamic)[0], output[1] = blockDim.x, output[2] = threadIdx.y;
}

}  // namespace

LAUNCHER(exchange, 128)
LAUNCHER(interleave, 128)
LAUNCHER(histogram, 128)
LAUNCHER(unwaited_write, 128)
LAUNCHER(two_loads, 64)
LAUNCHER(load_and_store, 64)
LAUNCHER(load_twice, 64)
LAUNCHER(scalar_loads, 64)
LAUNCHER(load_to_lds, 64)
LAUNCHER(copy, 128)
LAUNCHER(read_lds, 64)
LAUNCHER(read_register, 64)
LAUNCHER(unknown, 128)
LAUNCHER(store_hazard, 64)
LAUNCHER(wrapped_offset, 64)
LAUNCHER(resource, 64)
LAUNCHER(pair, 1024)
LAUNCHER(strided_read, 64)

extern "C" int arrival(int* order, int blocks) {
  arrival_kernel<<<blocks, 1>>>(order);
  return hipGetLastError();
}

extern "C" int position(int* output, int width, int height, int depth) {
  position_kernel<<<dim3(width, height, depth), 1>>>(output);
  return hipGetLastError();
}

extern "C" int shape(int* output, int blocks, int width, int height, int lds_bytes) {
  shape_kernel<<<dim3(1, blocks), dim3(width, height), lds_bytes>>>(output);
  return hipGetLastError();
}

extern "C" int clear(int* output, int bytes) { return hipMemsetAsync(output, 0, bytes, nullptr); }
