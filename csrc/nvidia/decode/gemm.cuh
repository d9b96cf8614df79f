// The two GEMMs of a decode step, for one warp: 16 packed rows against 16 keys.
//
// FP8 caches are widened to fp16 in registers, whatever the queries' dtype. ldmatrix then hands a lane four channels
// of K in place of two, which Q's channels follow; and pairs of V's channels, so that the two accumulators of a chunk
// hold its even and its odd channels.
#pragma once

#include "nvidia/common/widen_fp8.cuh"
#include "nvidia/decode/config.cuh"

namespace fa::nvidia {

template <class Config>
class DecodeGemms {
  static constexpr bool kFp8 = is_fp8(Config::kKvDType);
  static constexpr DType kOperand = kFp8 ? DType::kFp16 : Config::kDType;
  static constexpr int kGroups = Config::kHeadDim / 16;
  using Widening = Fp8Widening<Config::kKvDType>;

 public:
  // What P V must be multiplied by.
  static constexpr float kValueFactor = kFp8 ? Widening::kFactor : 1;

  // Starts loading one of this lane's two rows of Q.
  FA_DEVICE void load_query(int half, const uint16_t* row, int head_dim) {
    const int quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const int channel = 16 * group + (kFp8 ? 4 * quad_lane + 2 * part : 8 * part + 2 * quad_lane);
        const bool live = 16 * group + (kFp8 ? 0 : 8 * part) < head_dim;
        queries_[group].word[2 * part + half] = live ? *reinterpret_cast<const uint32_t*>(row + channel) : 0;
      }
    }
  }

  // Makes a loaded row an operand. Returns the factor that its Q K^T must be multiplied by.
  FA_DEVICE float prepare_query(int half) {
    if constexpr (kOperand != Config::kDType) return kValueFactor * convert_query(half);
    return kValueFactor;
  }

  template <class Tile>
  FA_DEVICE void gemm_qk(const Tile& tile, int key, Accumulator (&scores)[2]) const {
    scores[0] = scores[1] = {};
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; chunk += 2) {
      const Fragment stored = tile.load_b(key, chunk);
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        if constexpr (kFp8) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint2 wide = Widening::template widen<false>(stored.word[2 * octet + i]);
            mma<kOperand>(scores[octet], queries_[chunk + i], wide.x, wide.y);
          }
        } else {
          mma<kOperand>(scores[octet], queries_[chunk / 2], stored.word[2 * octet], stored.word[2 * octet + 1]);
        }
      }
    }
  }

  template <class Tile>
  FA_DEVICE void gemm_pv(const Tile& tile, int key, const Accumulator (&p)[2]) {
    const Fragment packed = pack<kOperand>(p[0], p[1]);
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; chunk += 2) {
      const Fragment stored = tile.load_b_transposed(key, chunk);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kFp8) {
          const uint2 low = Widening::template widen<true>(stored.word[2 * i]);
          const uint2 high = Widening::template widen<true>(stored.word[2 * i + 1]);
          mma<kOperand>(out_[2 * (chunk + i)], packed, low.x, high.x);
          mma<kOperand>(out_[2 * (chunk + i) + 1], packed, low.y, high.y);
        } else {
          mma<kOperand>(out_[chunk + i], packed, stored.word[2 * i], stored.word[2 * i + 1]);
        }
      }
    }
  }

  FA_DEVICE void rescale(int half, float factor) {
#pragma unroll
    for (Accumulator& sum : out_) sum.value[2 * half] *= factor, sum.value[2 * half + 1] *= factor;
  }

  // Writes this lane's channels of one of its rows.
  FA_DEVICE void store_sums(int half, float* row) const {
    const int quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float *first = out_[2 * group].value + 2 * half, *second = out_[2 * group + 1].value + 2 * half;
      if constexpr (kFp8) {
        reinterpret_cast<float4*>(row + 16 * group)[quad_lane] = {first[0], second[0], first[1], second[1]};
      } else {
        reinterpret_cast<float2*>(row + 16 * group)[quad_lane] = {first[0], first[1]};
        reinterpret_cast<float2*>(row + 16 * group + 8)[quad_lane] = {second[0], second[1]};
      }
    }
  }

 private:
  // From bf16 to fp16, times the power of two that takes the row's largest value to 2^14. That is exact for every
  // value within 2^-31 of the largest. Returns the power's inverse.
  FA_DEVICE float convert_query(int half) {
    const auto low = [](uint32_t word) { return bit_cast<float>(word << 16); };
    const auto high = [](uint32_t word) { return bit_cast<float>(word & 0xffff0000u); };
    float largest = 0x1p-110f;  // keeps both powers in range
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const uint32_t word = queries_[i / 2].word[i % 2 * 2 + half];
      largest = fmaxf(largest, fmaxf(fabsf(low(word)), fabsf(high(word))));
    }
    const int exponent = static_cast<int>(bit_cast<uint32_t>(quad_maximum(largest)) >> 23) - 127;
    const float factor = power_of_two(14 - exponent);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      uint32_t& word = queries_[i / 2].word[i % 2 * 2 + half];
      word = pack<kOperand>(low(word) * factor, high(word) * factor);
    }
    return power_of_two(exponent - 14);
  }

  Fragment queries_[kGroups];
  Accumulator out_[2 * kGroups] = {};
};

}  // namespace fa::nvidia
