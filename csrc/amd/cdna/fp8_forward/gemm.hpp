// K Q' under each scheme, for a wave's 32 queries and a group of 32 keys.
#pragma once

#include "amd/cdna/fp8_forward/config.hpp"
#include "amd/common/quantized_softmax.hpp"

namespace fa::cdna {

// The instruction, if any, for part `part` of fragment `index` of a row. gfx950 takes E4M3 in pairs of fragments.
template <Factor kFactor>
FA_DEVICE void multiply_fragment(AccumulatorOf<kFactor>& sum, const Fragment* a, const Fragment* b, int index,
                                 int part) {
  if constexpr (kMfma8Parts<kFactor> > 1) {
    mfma8_part<kFactor>(sum, join(a[index], {}), join(b[index], {}), part);
  } else if (index % 2 == 0) {
    mfma8<kFactor>(sum, join(a[index], a[index + 1]), join(b[index], b[index + 1]));
  }
}

template <class Config>
class QkGemm : public DotProducts<Config::kScheme> {
  using Traits = QuantizedForwardTraits<Config>;
  static constexpr Factor kFactor = Traits::kInt8 ? Factor::kInt8 : Factor::kE4m3;
  using Exponents = Words<max_of(Traits::kExponentBytes / 4, 1)>;

 public:
  using Sum = AccumulatorOf<kFactor>;
  using typename DotProducts<Config::kScheme>::Element;
  using DotProducts<Config::kScheme>::kZero;

  struct Group {
    Sum sum;
    Exponents exponents;  // of this lane's key, as they were read
  };

  FA_DEVICE void load_queries(const QuantizedHead<Config>& head, int first_query) {
    load_row(q_, head.queries().tile(first_query, kMfmaRows));
    if constexpr (Config::kWavesPerSimd == 1)
      unrolled<Traits::kDepth>([&](int index) FA_LAMBDA { keep_in_agprs(q_[index]); });
    if constexpr (Traits::kMxfp4) {
      const Buffer exponents = head.query_exponents().tile(first_query, kMfmaRows).buffer;
      q_exponents_ = own_exponents(exponents.load<Exponents>(exponent_offset()));
    }
    if constexpr (Traits::kInt8) refresh(zeros_);
  }

  // A whole GEMM, with keys that come straight from global memory.
  FA_DEVICE Sum from_memory(const QuantizedHead<Config>& head, int first_key) const {
    Fragment keys[Traits::kDepth];
    load_row(keys, head.keys().tile(first_key, kMfmaRows));
    Group group{zeros_};
    if constexpr (Traits::kMxfp4) {
      const Buffer biases = head.key_biases().tile(first_key, kMfmaRows).buffer;
      const Buffer exponents = head.key_exponents().tile(first_key, kMfmaRows).buffer;
      group = {own_biases([&](uint32_t offset) FA_LAMBDA { return biases.load<Vector<float, 4>>(offset); }),
               exponents.load<Exponents>(exponent_offset())};
    }
    unrolled<Traits::kDepth * kMfmaParts>(
        [&](auto slot) FA_LAMBDA { multiply<slot() / kMfmaParts>(group, keys, slot() % kMfmaParts); });
    return group.sum;
  }

  // What the dot products of a stage's keys from 32 * row_tile on start from.
  FA_DEVICE Group begin(const auto& loader, int row_tile) const {
    if constexpr (Traits::kMxfp4) {
      const Lds<char>* biases = loader.biases() + row_tile * kMfmaRows * 4;
      const Lds<char>* exponents = loader.exponents() + row_tile * kMfmaRows * Traits::kExponentBytes;
      return {own_biases([&](uint32_t offset) FA_LAMBDA { return lds_read<Vector<float, 4>>(biases + offset); }),
              lds_read<Exponents>(exponents + exponent_offset())};
    } else {
      return {zeros_};
    }
  }

  template <int kIndex>
  FA_DEVICE void multiply(Group& group, const Fragment* keys, int part) const {
    if constexpr (Traits::kMxfp4) {
      constexpr int kByte = kIndex % 2 * 2;
      mfma_mxfp4<kByte, kByte>(group.sum, keys[kIndex], own_exponents(group.exponents)[kIndex / 2], q_[kIndex],
                               q_exponents_[kIndex / 2]);
    } else {
      multiply_fragment<kFactor>(group.sum, keys, q_, kIndex, part);
    }
  }

 private:
  FA_DEVICE static void load_row(Fragment (&row)[Traits::kDepth], const GlobalByteTile& rows) {
    unrolled<Traits::kDepth>([&](int index) FA_LAMBDA {
      row[index] = rows.buffer.load<Fragment>(rows.offset(lane_column(), 32 * index + 16 * lane_half()));
    });
  }

  // Of the words that hold the exponents of row lane_column().
  FA_DEVICE static uint32_t exponent_offset() { return lane_column() * Traits::kExponentBytes & ~3u; }
  // Brings the exponents of this lane's channels to bytes 0 and 2.
  FA_DEVICE static Exponents own_exponents(Exponents words) {
    return words >> (lane_column() * Traits::kExponentBytes % 4 + lane_half()) * 8;
  }

  FA_DEVICE static Accumulator own_biases(auto read_four) {
    Accumulator biases;
    unrolled<kAccumulatorSize / 4>([&](int quad) FA_LAMBDA {
      const Vector<float, 4> four = read_four(16 * lane_half() + 4 * accumulator_row(4 * quad));
      unrolled<4>([&](int index) FA_LAMBDA { biases[4 * quad + index] = four[index]; });
    });
    return biases;
  }

  Fragment q_[Traits::kDepth];
  Exponents q_exponents_;
  Sum zeros_ = bit_cast<Element>(kZero);
};

}  // namespace fa::cdna
