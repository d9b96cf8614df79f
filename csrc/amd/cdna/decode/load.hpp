// Loads a decode wave's Q, and brings its keys and values to its patch of LDS, a step after it requests them.
#pragma once

#include "amd/cdna/decode/config.hpp"
#include "amd/cdna/tile_loader.hpp"
#include "core/schedule/split.h"

namespace fa::cdna {

// Row `row` of a segment's packed queries, as the B operands of K Q'.
template <class Traits>
struct DecodeQueries {
  Fragment fragments[Traits::kDepth];

  FA_DEVICE void request(const Problem& problem, const Segment& segment, int row) {
    const Fragment* source = reinterpret_cast<const Fragment*>(segment.row_in<uint16_t>(problem.q, row));
    unrolled<Traits::kDepth>(
        [&](int index) FA_LAMBDA { fragments[index] = source[in_head(problem, index) ? 2 * index + lane_half() : 0]; });
    pin_order();
  }

  // Zeroes the channels past the head size. This waits for Q, so it comes after the first requests for K and V.
  FA_DEVICE Lift<Traits::kDType> await(const Problem& problem) {
    unrolled<Traits::kDepth>(
        [&](int index) FA_LAMBDA { fragments[index] = in_head(problem, index) ? fragments[index] : Fragment{}; });
    const auto lift = lift_in_place<Traits::kDType>(fragments);
    if constexpr (Traits::kResidentBlocks == 1) {
      unrolled<Traits::kDepth>([&](int index) FA_LAMBDA { keep_in_agprs(fragments[index]); });
    }
    return lift;
  }

 private:
  FA_DEVICE static bool in_head(const Problem& problem, int fragment) {
    return fragment * kMfmaDepth + 8 * static_cast<int>(lane_half()) < problem.head_dim;
  }
};

template <class Traits>
class DecodeLoader {
  // K and V go in step, so one cursor serves both.
  struct SharedCursor {
    const KeyPlace& place;
    FA_DEVICE KeyPlace next() const { return place; }
  };
  using Stream = GatherStream<is_fp8(Traits::kKvDType), SharedCursor>;
  using KeyLoader = TileLoader<Traits::kKvDType, typename Traits::Keys, kWaveSize, Stream>;
  using ValueLoader = TileLoader<Traits::kKvDType, typename Traits::Values, kWaveSize, Stream, /*kWide=*/true>;

 public:
  // The channel of V that a channel of its tile, and so of O, holds.
  FA_DEVICE static uint32_t value_channel(uint32_t channel) { return ValueLoader::Copy::stored_channel(channel); }

  // Requests the first step. `place` is where this lane's key lies in the step to be requested; the caller moves it on.
  FA_DEVICE DecodeLoader(const Problem& problem, int head_k, const KeyPlace& place, LdsBytes patch)
      : patch_(patch),
        keys_({{place}, problem.k, head_k, problem.head_dim}),
        values_({{place}, problem.v, head_k, problem.head_dim_v}) {
    keys_.start(patch);
    values_.start(patch);
  }

  // cursor_at(step) finds the keys of each of the wave's steps.
  FA_DEVICE void measure_lifts(const Problem& problem, int head_k, int steps, auto cursor_at) {
    const auto rows_of = [&](const Strided& tensor, int width) FA_LAMBDA {
      return [&, width](int step)
                 FA_LAMBDA { return first_rows(Stream({cursor_at(step).next()}, tensor, head_k, width)); };
    };
    keys_.lift = measure_lift<Traits::kKvDType, Traits::kHeadDim, 1>(steps, rows_of(problem.k, problem.head_dim));
    values_.lift = measure_lift<Traits::kKvDType, Traits::kHeadDimV, 1>(steps, rows_of(problem.v, problem.head_dim_v));
  }
  FA_DEVICE auto key_lift() const { return keys_.lift; }
  FA_DEVICE auto value_lift() const { return values_.lift; }

  // Each of these writes this step's rows to the patch, and requests the next step's.
  FA_DEVICE void stage_keys(auto widener) { refill(keys_, widener); }
  FA_DEVICE void stage_values(auto widener) { refill(values_, widener); }

  FA_DEVICE Fragment key_fragment(int index) const { return Traits::Keys::fragment(patch_, 0, index); }
  FA_DEVICE Fragment value_fragment(int index) const {
    return Traits::Values::fragment(patch_, index / Traits::kOutTiles, index % Traits::kOutTiles);
  }

 private:
  // LDS serves a wave's accesses in order, so only the compiler has to be kept from mixing them. Four rows at a time
  // keep few addresses in registers.
  template <class Loader>
  FA_DEVICE void refill(Loader& loader, auto widener) {
    constexpr int kBatch = Loader::kUnitsForFourRows;
    pin_order();
    unrolled<Loader::Copy::kUnits / kBatch>([&](auto batch) FA_LAMBDA {
      loader.template locate<batch() * kBatch, kBatch>();
      pin_order();
      loader.template commit<batch() * kBatch, kBatch>(widener, patch_);
      loader.template request<batch() * kBatch, kBatch>(patch_);
      pin_order();
    });
    __builtin_amdgcn_wave_barrier();
  }

  LdsBytes patch_;
  KeyLoader keys_;
  ValueLoader values_;
};

}  // namespace fa::cdna
