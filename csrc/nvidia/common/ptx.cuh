// Typed wrappers over the PTX of sm80 and later.
//
// In mma.m16n8k16, lane l has row l / 4 and the columns 2 * (l % 4) and the next one of each 8 x 8 block:
//   A, 16 x 16  words: (rows 0-7, k 0-7), (rows 8-15, k 0-7), (rows 0-7, k 8-15), (rows 8-15, k 8-15)
//   B, 8 x 16   words: (n, k 0-7), (n, k 8-15), with n as the row
//   C, 16 x 8   floats: two of row l / 4, then two of row l / 4 + 8
// So two neighbouring C fragments, packed, are an A fragment.
#pragma once

#include "core/util/dtype.h"

#define FA_DEVICE __device__ __forceinline__

namespace fa::nvidia {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;

// Through a shuffle, so that the compiler knows that the lanes agree and uses uniform registers.
FA_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
template <class Record>
FA_DEVICE Record uniform_copy(const Record& record) {
  struct Words {
    int word[sizeof(Record) / sizeof(int)];
  };
  Words words = bit_cast<Words>(record);
#pragma unroll
  for (int& word : words.word) word = uniform(word);
  return bit_cast<Record>(words);
}
FA_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Four 8 x 8 blocks of 16-bit elements: an A operand, or two B operands.
struct Fragment {
  uint32_t word[4];
};

struct Accumulator {
  float value[4];
};

template <DType kDType>
FA_DEVICE void mma(Accumulator& c, const Fragment& a, uint32_t b_low, uint32_t b_high) {
  static_assert(element_bytes(kDType) == 2);
#define FA_MMA(type)                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
      : "+f"(c.value[0]), "+f"(c.value[1]), "+f"(c.value[2]), "+f"(c.value[3]) \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_low), "r"(b_high))
  if constexpr (kDType == DType::kBf16) {
    FA_MMA("bf16");
  } else {
    FA_MMA("f16");
  }
#undef FA_MMA
}

// Rounds to nearest.
template <DType kDType>
FA_DEVICE uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (kDType == DType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// The A operand whose columns 0-7 are `low` and 8-15 are `high`.
template <DType kDType>
FA_DEVICE Fragment pack(const Accumulator& low, const Accumulator& high) {
  return {{pack<kDType>(low.value[0], low.value[1]), pack<kDType>(low.value[2], low.value[3]),
           pack<kDType>(high.value[0], high.value[1]), pack<kDType>(high.value[2], high.value[3])}};
}

// Over the four lanes that share an accumulator's row.
FA_DEVICE float quad_maximum(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

FA_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Named barrier `number`, from 1 to 15, opens once kThreads threads wait at it or have arrived.
template <int kThreads>
FA_DEVICE void wait_at_barrier(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

template <int kThreads>
FA_DEVICE void arrive_at_barrier(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

// From sm90 on, a kernel that is launched to start early may do so once every block of the one before it has let it.
FA_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

FA_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lanes 8i to 8i + 7 give the addresses of block i's 16-byte rows.
FA_DEVICE Fragment load_matrices(uint32_t address) {
  Fragment blocks;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks.word[0]), "=r"(blocks.word[1]), "=r"(blocks.word[2]), "=r"(blocks.word[3])
               : "r"(address)
               : "memory");
  return blocks;
}

FA_DEVICE Fragment load_matrices_transposed(uint32_t address) {
  Fragment blocks;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks.word[0]), "=r"(blocks.word[1]), "=r"(blocks.word[2]), "=r"(blocks.word[3])
               : "r"(address)
               : "memory");
  return blocks;
}

FA_DEVICE void store_shared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

FA_DEVICE uint4 load_shared_16(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// Predicated. The compiler may make a branch of an `if`, and the work before several such stores then cannot overlap.
FA_DEVICE void store_global_if(bool condition, uint4* address, const uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(uint32_t{condition}),
      "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

FA_DEVICE void prefetch_into_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts a copy of 16 bytes to shared memory. Unless `live`, it reads nothing and writes zeros.
FA_DEVICE void copy_async(uint32_t address, const void* source, bool live = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(live ? 16 : 0)
               : "memory");
}

FA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are in flight. Other threads need a barrier too.
template <int kPending>
FA_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace fa::nvidia
