// Brings a bias to the scores through shared memory, in either pass.
//
// A tile has queries as its rows and keys as its channels.
#pragma once

#include "nvidia/sm90/bias_source.cuh"

namespace fa::sm90 {

template <DType kDType>
FA_DEVICE float widen_half(uint32_t word, int half) {
  if (kDType == DType::kBf16) return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  return widen<kDType>(static_cast<uint16_t>(word >> 16 * half));
}

template <int kQueries, int kKeys>
struct BiasTile : Tile<kQueries, kKeys> {
  using Base = Tile<kQueries, kKeys>;

  // One thread calls this.
  FA_DEVICE void fetch(const BiasSource& source, int sequence, int head, int first_query, int first_key,
                       Barrier& full) {
    full.arrive_expecting(source.query_step ? Base::kBytes : Base::kBytes / kQueries);
    const Origin origin{first_query * source.query_step, head * source.head_step, sequence * source.batch_step};
#pragma unroll
    for (int panel = 0; panel < Base::kPanels; ++panel)
      load_box(this->address(panel), source.map, first_key + panel * kPanelChannels, origin, full);
  }

  // Replaces each score of the warp whose rows start at `warp_row` of the tile by add(score, bias).
  template <DType kDType, bool kRowsAreKeys, int kBlocks, class Add>
  FA_DEVICE void add_to(Accumulator (&scores)[kBlocks], const BiasSource& source, int warp_row, Add add) const {
    const int lane = lane_index(), step = source.query_step;
    const uint32_t first = kRowsAreKeys
                               ? this->chunk_address((lane % 8 + lane / 16 * 8) * step, warp_row / 8 + lane / 8 % 2)
                               : this->chunk_address((warp_row + lane % 16) * step, lane / 16);
#pragma unroll
    for (int run = 0; run < kBlocks / 2; ++run) {
      const Fragment pairs = kRowsAreKeys ? load_matrices_transposed(first + run * 16 * kPanelRowBytes * step)
                                          : load_matrices(this->further(first, 2 * run));
      for_each_value<2>([&](int block, int index) {
        float& score = scores[2 * run + block].value[index];
        score = add(score, widen_half<kDType>(pairs.word[2 * block + index / 2], index % 2));
      });
    }
  }
};

// Two ways to scale a score and add its bias. The first saturates, as bias_log2() does.
struct InLog2Units {
  float scale;

  FA_DEVICE float operator()(float score, float bias) const { return __fmaf_rz(bias, kLog2e, score * scale); }
};

// One instruction less, which leaves the saturation to the softmax.
struct InNaturalUnits {
  float scale;

  FA_DEVICE float operator()(float score, float bias) const { return fmaf(score, scale, bias); }
};

// The compiler would put a plain load under the test of whether its value counts, and so make them one at a time.
template <bool kFloats>
FA_DEVICE uint32_t load_element(const char* address) {
  uint32_t bits;
  if constexpr (kFloats) {
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  } else {
    asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bits;
}

// As BiasTile::add_to() for a bias that is not staged, with 16 loads in flight. `first` is lane_position().
template <bool kTransposed, int kBlocks, class Add>
FA_DEVICE void add_bias_in_place(const BiasRows& rows, Accumulator (&scores)[kBlocks], const At<>& first, Add add) {
  constexpr int kBatch = 4;
  const auto add_all = [&](auto of_floats) {
#pragma unroll
    for (int begin = 0; begin < kBlocks; begin += kBatch) {
      keep_instruction_order();  // More loads at once would spill registers on the staged path too.
      const At<> corner =
          kTransposed ? first.moved(8 * begin, rows.first_column) : first.moved(0, 8 * begin + rows.first_column);
      uint32_t stored[kBatch][4];
      for_each_score<kBatch, kTransposed>(corner, [&](int block, int index, const At<>& at) {
        stored[block][index] = load_element<decltype(of_floats)::value>(
            rows.origin + uint64_t{min_of<uint32_t>(at.query, rows.last_query)} * rows.query_stride +
            uint64_t{min_of<uint32_t>(at.key, rows.last_column)} * rows.column_stride);
      });
      for_each_score<kBatch, kTransposed>(corner, [&](int block, int index, const At<>& at) {
        const uint32_t bits = stored[block][index], query = at.query, column = at.key;
        const float bias =
            decltype(of_floats)::value ? __uint_as_float(bits) : rows.value_of(static_cast<uint16_t>(bits));
        float& score = scores[begin + block].value[index];
        score = add(score, query <= rows.last_query && column <= rows.last_column ? bias : 0.f);
      });
    }
  };
  rows.type == MaskType::kFp32 ? add_all(std::true_type{}) : add_all(std::false_type{});
}

// The stages before the bias. What they leave of the scale goes with it.
template <Features kFeatures>
using VariantBeforeBias = Variant<kFeatures & ~kBias>;

}  // namespace fa::sm90
