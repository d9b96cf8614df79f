// Loads a decode wave's Q, and brings its keys and values to its patch of LDS, a step after it requests them.
#pragma once

#include "amd/cdna/decode/config.hpp"
#include "amd/cdna/tile_loader.hpp"
#include "amd/common/lane_rows.hpp"

namespace fa::cdna {

// Row `row` of a segment's packed queries, as the B operands of K Q'.
template <class Traits>
struct DecodeQueries {
  Fragment fragments[Traits::kDepth];

  FA_DEVICE void request(const Problem& problem, const Segment& segment, int row) {
    load_lane_row(fragments, segment.row_in<uint16_t>(problem.q, row), problem.head_dim);
    pin_order();
  }

  // This waits for Q, so it comes after the first requests for K and V.
  FA_DEVICE Lift<Traits::kDType> await() {
    const auto lift = lift_in_place<Traits::kDType>(fragments);
    if constexpr (Traits::kResidentBlocks == 1) {
      unrolled<Traits::kDepth>([&](int index) FA_LAMBDA { keep_in_agprs(fragments[index]); });
    }
    return lift;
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
  FA_DEVICE void stage_keys(auto widener) { keys_.refill(widener, patch_); }
  FA_DEVICE void stage_values(auto widener) { values_.refill(widener, patch_); }

  FA_DEVICE void clear_values() const {
    unrolled<Traits::Values::kBytes / (kWaveSize * 16)>(
        [&](int part) FA_LAMBDA { lds_write(patch_ + (part * kWaveSize + lane_index()) * 16, Fragment{}); });
    pin_memory();
  }

  FA_DEVICE Fragment key_fragment(int index) const { return Traits::Keys::fragment(patch_, 0, index); }
  FA_DEVICE Fragment value_fragment(int index) const {
    return Traits::Values::fragment(patch_, index / Traits::kOutTiles, index % Traits::kOutTiles);
  }

 private:
  LdsBytes patch_;
  KeyLoader keys_;
  ValueLoader values_;
};

}  // namespace fa::cdna
