// Brings a bias to the scores through shared memory, in either pass.
//
// TMA can do that for a 16-bit bias with adjacent keys and aligned rows. The variant's own stage reads any other, one
// element at a time. A tile has queries as its rows and keys as its channels.
#pragma once

#include "nvidia/sm90/tma.cuh"

namespace fa::sm90 {

struct BiasSource {
  CUtensorMap map;
  bool staged;  // false if there is no bias, or if TMA cannot read it
  // 0 along an axis that the bias broadcasts, and otherwise 1. If all queries share one row, only that is copied.
  int query_step, head_step, batch_step;
};

inline BiasSource bias_source(const Problem& problem, DType dtype, int tile_queries) {
  const MaskTensor& bias = problem.mask;
  const Geometry& geometry = problem.geometry;
  const int64_t query_stride = bias.queries > 1 ? bias.query_stride : 0;
  const int64_t head_stride = problem.heads > 1 ? bias.head_stride : 0;
  const int64_t batch_stride = geometry.batch > 1 ? bias.batch_stride : 0;
  const bool aligned = (reinterpret_cast<int64_t>(bias.data) | query_stride | head_stride | batch_stride) % 16 == 0;
  const bool in_dtype = bias.type == (dtype == DType::kBf16 ? MaskType::kBf16 : MaskType::kFp16);
  if (!bias.data || !in_dtype || !aligned || bias.column_stride != 2) return {};
  if (bias.from_diagonal || geometry.leftpad_k) return {};
  const Strided tensor{const_cast<char*>(bias.data), batch_stride / 2, query_stride / 2, head_stride / 2};
  const Extents extents{bias.columns, query_stride ? bias.queries : 1, head_stride ? problem.heads : 1,
                        batch_stride ? geometry.batch : 1};
  return {make_tensor_map(tensor, 2, extents, query_stride ? tile_queries : 1), true, query_stride != 0,
          head_stride != 0, batch_stride != 0};
}

// Whether the sequences of a batch share a bias or its gradient, which then stays in L2 if they run side by side.
inline bool batch_shares_bias(const Problem& problem) {
  const MaskTensor& bias = problem.mask;
  return bias.additive() && problem.geometry.batch > 1 && bias.batch_stride == 0 && bias.head_stride != 0 &&
         bias.query_stride != 0 && !problem.geometry.cu_seqlens_q;
}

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

  // scores = scores * scale + bias, in log2 units, for the warp whose rows start at `warp_row` of the tile.
  template <DType kDType, bool kRowsAreKeys, int kBlocks>
  FA_DEVICE void add_to(Accumulator (&scores)[kBlocks], const BiasSource& source, int warp_row, float scale) const {
    const int lane = fresh_lane_index(), step = source.query_step;
    const uint32_t first = kRowsAreKeys
                               ? this->chunk_address((lane % 8 + lane / 16 * 8) * step, warp_row / 8 + lane / 8 % 2)
                               : this->chunk_address((warp_row + lane % 16) * step, lane / 16);
#pragma unroll
    for (int run = 0; run < kBlocks / 2; ++run) {
      const Fragment pairs = kRowsAreKeys ? load_matrices_transposed(first + run * 16 * kPanelRowBytes * step)
                                          : load_matrices(this->further(first, 2 * run));
      for_each_value<2>([&](int block, int index) {
        const float bias = widen_half<kDType>(pairs.word[2 * block + index / 2], index % 2);
        float& score = scores[2 * run + block].value[index];
        score = __fmaf_rz(bias, kLog2e, score * scale);  // saturates, as bias_log2() does
      });
    }
  }
};

// The same for a bias that is not staged. `first` is lane_position().
template <bool kTransposed, int kBlocks>
FA_DEVICE void add_bias_in_place(const Problem& problem, Accumulator (&scores)[kBlocks], const At<>& first,
                                 float scale) {
  const BiasRows rows(problem, first.sequence, first.head);
  const auto add = [&](const auto& stage) {
    for_each_score<kBlocks, kTransposed>(first, [&](int block, int index, const At<>& at) {
      scores[block].value[index] = stage.score(scores[block].value[index] * scale, at);
    });
  };
  rows.type == MaskType::kFp32 ? add(AddBias<float>{rows}) : add(AddBias<uint16_t>{rows});
}

// The stages before the bias. What they leave of the scale goes with it, and the scores are then in log2 units.
template <Features kFeatures>
using VariantBeforeBias = Variant<kFeatures & ~kBias>;

}  // namespace fa::sm90
