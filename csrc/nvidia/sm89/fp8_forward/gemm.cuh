// A warp's two GEMMs in 8 bits. A step sums over 32 bytes, as in 16 bits, so tiles and their loads carry over.
#pragma once

#include "nvidia/common/e4m3.cuh"
#include "nvidia/sm80/gemm.cuh"

namespace fa::sm89 {

using namespace sm80;

constexpr int kStepBytes = 32;

#define FA_BYTE_MMA(types, constraint)                                                                              \
  asm("mma.sync.aligned.m16n8k32.row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : constraint(c.value[0]), constraint(c.value[1]), constraint(c.value[2]), constraint(c.value[3])              \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_low), "r"(b_high))

FA_DEVICE void mma8(IntegerAccumulator& c, const Fragment& a, uint32_t b_low, uint32_t b_high) {
  FA_BYTE_MMA("s32.s8.s8.s32", "+r");
}

FA_DEVICE void mma8(Accumulator& c, const Fragment& a, uint32_t b_low, uint32_t b_high) {
  FA_BYTE_MMA("f32.e4m3.e4m3.f32", "+f");
}
#undef FA_BYTE_MMA

// The sums of one tile's P V. GeForce cards multiply E4M3 twice as fast into fp16, which PTX has from CUDA 12.8 on.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
struct TileSums {
  uint32_t pair[2];  // of each of the lane's rows
};

FA_DEVICE void mma8(TileSums& c, const Fragment& a, uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(c.pair[0]), "+r"(c.pair[1])
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_low), "r"(b_high));
}

FA_DEVICE float value_of(const TileSums& sums, int index) {
  return widen<DType::kFp16>(sums.pair[index / 2] >> index % 2 * 16);
}
#else
using TileSums = Accumulator;
FA_DEVICE float value_of(const TileSums& sums, int index) { return sums.value[index]; }
#endif

// S = Q K^T: in INT8 if S holds integers, and otherwise in E4M3.
template <class Block, int kStrips, int kBlocks, class Queries, int kKeys, int kWidth>
FA_DEVICE void multiply_qk(Block (&s)[kStrips][kBlocks], Queries queries, SharedTile<kKeys, kWidth> keys) {
  unrolled<kWidth / kStepBytes>([&](int step) {
    Fragment a[kStrips];
    unrolled<kStrips>([&](int strip) { a[strip] = queries.load_a(kStripRows * strip, 2 * step); });
    unrolled<kBlocks / 2>([&](int pair) {
      const Fragment b = keys.load_b(16 * pair, 2 * step);
      unrolled<2 * kStrips>(
          [&](int at) { mma8(s[at / 2][2 * pair + at % 2], a[at / 2], b.word[at % 2 * 2], b.word[at % 2 * 2 + 1]); });
    });
  });
}

// O += weights * (P V), with a weight for each row. A row of `values` is one channel of the tile's keys.
template <int kStrips, int kBlocks, int kSteps, class Values>
FA_DEVICE void add_pv(Accumulator (&out)[kStrips][kBlocks], const float (&weights)[2 * kStrips],
                      const Fragment (&p)[kStrips][kSteps], Values values) {
  unrolled<kBlocks / 2>([&](int pair) {
    TileSums sums[kStrips][2] = {};
    unrolled<kSteps>([&](int step) {
      const Fragment b = values.load_b(16 * pair, 2 * step);
      unrolled<2 * kStrips>(
          [&](int at) { mma8(sums[at / 2][at % 2], p[at / 2][step], b.word[at % 2 * 2], b.word[at % 2 * 2 + 1]); });
    });
    unrolled<kStrips>([&](int strip) {
      for_each_value<2>([&](int later, int index) {
        float& sum = out[strip][2 * pair + later].value[index];
        sum = fmaf(value_of(sums[strip][later], index), weights[2 * strip + index / 2], sum);
      });
    });
  });
}

}  // namespace fa::sm89
