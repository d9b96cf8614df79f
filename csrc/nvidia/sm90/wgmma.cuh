// The warpgroup GEMM D (64 x N) = A (64 x K) B, or D += A B. It runs asynchronously, from a start_gemm function until
// wait_for_gemms(). B is in shared memory; A is there too (ss) or in registers (rs). Warp w holds rows 16 w to 16 w +
// 15 of D, and of A if that is in registers.
#pragma once

#include "nvidia/sm90/tile.cuh"

namespace fa::sm90 {

template <int kColumns>
struct Wgmma;

// Inline PTX has to spell out every register of D.
// clang-format off
#define FA_BLOCK(i) "+f"(d[i].value[0]), "+f"(d[i].value[1]), "+f"(d[i].value[2]), "+f"(d[i].value[3])
#define FA_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FA_NAMES_32 FA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FA_NAMES_48 FA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FA_NAMES_64 FA_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FA_NAMES_80 FA_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FA_NAMES_96 FA_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FA_NAMES_112 FA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FA_NAMES_128 FA_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FA_NAMES_144 FA_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FA_NAMES_160 FA_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FA_NAMES_176 FA_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FA_NAMES_192 FA_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FA_NAMES_208 FA_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FA_NAMES_224 FA_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FA_NAMES_240 FA_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FA_NAMES_256 FA_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define FA_VALUES_16(block) block(0), block(1)
#define FA_VALUES_32(block) FA_VALUES_16(block), block(2), block(3)
#define FA_VALUES_48(block) FA_VALUES_32(block), block(4), block(5)
#define FA_VALUES_64(block) FA_VALUES_48(block), block(6), block(7)
#define FA_VALUES_80(block) FA_VALUES_64(block), block(8), block(9)
#define FA_VALUES_96(block) FA_VALUES_80(block), block(10), block(11)
#define FA_VALUES_112(block) FA_VALUES_96(block), block(12), block(13)
#define FA_VALUES_128(block) FA_VALUES_112(block), block(14), block(15)
#define FA_VALUES_144(block) FA_VALUES_128(block), block(16), block(17)
#define FA_VALUES_160(block) FA_VALUES_144(block), block(18), block(19)
#define FA_VALUES_176(block) FA_VALUES_160(block), block(20), block(21)
#define FA_VALUES_192(block) FA_VALUES_176(block), block(22), block(23)
#define FA_VALUES_208(block) FA_VALUES_192(block), block(24), block(25)
#define FA_VALUES_224(block) FA_VALUES_208(block), block(26), block(27)
#define FA_VALUES_240(block) FA_VALUES_224(block), block(28), block(29)
#define FA_VALUES_256(block) FA_VALUES_240(block), block(30), block(31)

#define FA_WGMMA(n, type, accumulate, operands, ...)                                                    \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #accumulate ", 0;"                                \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" FA_NAMES_##n "}, "  \
               operands "; }" : FA_VALUES_##n(FA_BLOCK) : __VA_ARGS__)
#define FA_WGMMA_OF_DTYPE(n, ...)                                                                       \
  if constexpr (kDType == DType::kBf16) FA_WGMMA(n, "bf16", __VA_ARGS__); else FA_WGMMA(n, "f16", __VA_ARGS__)

// i0 to i6 number the operands that follow D's.
#define FA_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                                  \
  template <>                                                                                           \
  struct Wgmma<n> {                                                                                     \
    template <DType kDType, int kTransposeA, int kTransposeB>                                           \
    FA_DEVICE static void run(Accumulator* d, uint64_t a, uint64_t b, int accumulate) {                 \
      FA_WGMMA_OF_DTYPE(n, i0, "%" #i1 ", %" #i2 ", add, 1, 1, %" #i3 ", %" #i4,                        \
                        "r"(accumulate), "l"(a), "l"(b), "n"(kTransposeA), "n"(kTransposeB));           \
    }                                                                                                   \
    template <DType kDType, int kTransposeB>                                                            \
    FA_DEVICE static void run(Accumulator* d, const Fragment& a, uint64_t b, int accumulate) {          \
      FA_WGMMA_OF_DTYPE(n, i0, "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, 1, %" #i6,  \
                        "r"(accumulate), "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), \
                        "l"(b), "n"(kTransposeB));                                                      \
    }                                                                                                   \
  };

FA_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FA_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FA_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FA_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FA_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FA_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FA_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FA_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FA_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FA_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FA_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FA_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FA_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// Keeps the compiler from moving uses of these registers across the neighbouring wgmma statement.
template <int kBlocks>
FA_DEVICE void pin(Accumulator (&d)[kBlocks]) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) asm volatile("" : FA_BLOCK(block)::"memory");
}

template <int kSteps>
FA_DEVICE void pin(Fragment (&a)[kSteps]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t* word = a[step].word;
    asm volatile("" : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])::"memory");
  }
}

// `inputs` names the registers that the GEMMs will read.
template <class... Registers>
FA_DEVICE void begin_gemms(Registers&... inputs) {
  (pin(inputs), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FA_DEVICE void commit_gemm() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts a GEMM whose K is kDepth, with A in shared memory. One begin_gemms() serves any number of them.
template <DType kDType, int kDepth, bool kAccumulate = false, int kBlocks, class A, class B>
FA_DEVICE void start_gemm_ss(Accumulator (&d)[kBlocks], const A& a, const B& b) {
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    Wgmma<8 * kBlocks>::template run<kDType, A::kTransposed, B::kTransposed>(d, a.at(step), b.at(step),
                                                                             kAccumulate || step > 0);
  }
  commit_gemm();
}

// Starts a GEMM with A in registers, which must stay unchanged until it ends.
template <DType kDType, int kBlocks, int kSteps, class B>
FA_DEVICE void start_gemm_rs(Accumulator (&d)[kBlocks], Fragment (&a)[kSteps], const B& b, bool accumulate) {
  begin_gemms(d, a);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Wgmma<8 * kBlocks>::template run<kDType, B::kTransposed>(d, a[step], b.at(step), accumulate || step > 0);
  }
  commit_gemm();
}

// Waits until only the latest kPending GEMMs run. `finished` names the registers that this frees for use.
template <int kPending, class... Registers>
FA_DEVICE void wait_for_gemms(Registers&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(finished), ...);
}

}  // namespace fa::sm90
