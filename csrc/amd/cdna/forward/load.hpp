// Brings the forward pass's tiles of K and V through the pipeline in LDS. All of a block's waves load, and all read.
#pragma once

#include "amd/cdna/forward/config.hpp"
#include "amd/cdna/pipeline.hpp"
#include "amd/cdna/tile_loader.hpp"

namespace fa::cdna {

// The keys and values that a block sees, and the walk over their tiles.
template <class Traits>
struct BlockKeys {
  const Problem& problem;
  const Sequence& sequence;
  const ck_tile::mdiv& page_size;
  int head_k;
  Interval range;
  typename Traits::Walk walk;  // not empty

  // Sources from which each lane can load its row of the 32 that lie `offset` rows into a step's tile.
  FA_DEVICE auto k_rows(int step, int offset) const {
    return first_rows(rows(problem.k, problem.head_dim, step, offset));
  }
  FA_DEVICE auto v_rows(int step, int offset) const {
    return first_rows(rows(problem.v, problem.head_dim_v, step, offset));
  }

  // Takes the rows from `offset` on of each tile in turn, from `step` on, for this wave's share of a Copy.
  template <class Copy>
  FA_DEVICE typename Traits::Stream stream(const Strided& tensor, int width, int step, int offset) const {
    if constexpr (Traits::kAlignedPages) {
      const int first_key = walk.first_row(step) + offset + Copy::row(0) / kGroupKeys * kGroupKeys;
      return {{problem, page_size, sequence}, sequence, range, first_key, tensor, head_k, width};
    } else {
      return rows(tensor, width, step, offset);
    }
  }

  FA_DEVICE typename Traits::RowStream rows(const Strided& tensor, int width, int step, int offset) const {
    const RowCursor cursor(walk, step, offset);
    if constexpr (Traits::kPaged) {
      return {{problem, page_size, sequence, range, cursor}, tensor, head_k, width};
    } else {
      return {{tensor, scalar(sequence.batch_k), scalar(sequence.begin_k), scalar(head_k), range.end, width}, cursor};
    }
  }
};

template <class Traits>
class ForwardLoader {
  using Stream = typename Traits::Stream;
  using KeyLoader = TileLoader<Traits::kKvDType, typename Traits::Keys, Traits::kThreads, Stream>;
  using ValueLoader = TileLoader<Traits::kKvDType, typename Traits::Values, Traits::kThreads, Stream>;
  using KeyCopy = typename KeyLoader::Copy;
  using ValueCopy = typename ValueLoader::Copy;
  static constexpr bool kDirect = KeyCopy::kDirect;
  static_assert(kDirect == ValueCopy::kDirect && (!Traits::kPaged || Traits::kBlockK <= kWaveSize));
  static constexpr int kValuesAt = Traits::Keys::kBytes;
  using Stages = Pipeline<kValuesAt + Traits::Values::kBytes, kDirect, KeyCopy::kRequests + ValueCopy::kRequests>;

 public:
  static constexpr int kBytes = Stages::kBytes;
  static constexpr int kFillers = 2 * (KeyCopy::kUnits + ValueCopy::kUnits);

  // Requests the first tile.
  FA_DEVICE ForwardLoader(LdsBytes lds, const BlockKeys<Traits>& keys)
      : stages_(lds),
        stored_(keys.problem.kv_dtype),
        keys_{keys_a_step_ahead(keys)},
        values_{keys.template stream<ValueCopy>(keys.problem.v, keys.problem.head_dim_v, 0, 0)} {
    keys_.start(lds);
    values_.start(lds + kValuesAt);
    constexpr int kSteps = Traits::kSteps, kWaves = Traits::kThreads / kWaveSize;
    const int steps = keys.walk.steps() * kSteps;
    const auto k = [&](int step) FA_LAMBDA { return keys.k_rows(step / kSteps, step % kSteps * kStepKeys); };
    const auto v = [&](int step) FA_LAMBDA { return keys.v_rows(step / kSteps, step % kSteps * kStepKeys); };
    keys_.lift = measure_lift<Traits::kKvDType, Traits::kHeadDim, kWaves>(steps, k, lds);
    values_.lift = measure_lift<Traits::kKvDType, Traits::kHeadDimV, kWaves>(steps, v, lds);
  }

  FA_DEVICE auto key_lift() const { return keys_.lift; }
  FA_DEVICE auto value_lift() const { return values_.lift; }

  FA_DEVICE const Lds<char>* keys() const { return stages_.reading(); }
  FA_DEVICE const Lds<char>* values() const { return stages_.reading() + kValuesAt; }

  // An even filler locates a unit, and the next one refills it.
  // Every wave runs each filler once for each tile, and then calls advance() after its last read of the stage.
  template <int kFiller>
  FA_DEVICE void load(Constant<kFiller>) {
    const LdsBytes stage = stages_.filling();
    const auto on = [&](auto& loader, auto unit, LdsBytes tile) FA_LAMBDA {
      if constexpr (kFiller % 2) {
        with_widener<Traits>(stored_,
                             [&](auto widener) FA_LAMBDA { loader.template commit<unit(), 1>(widener, tile); });
        loader.template request<unit(), 1>(tile);
      } else {
        loader.template locate<unit(), 1>();
      }
    };
    if constexpr (kFiller / 2 < KeyCopy::kUnits) {
      on(keys_, Constant<kFiller / 2>{}, stage);
    } else {
      on(values_, Constant<kFiller / 2 - KeyCopy::kUnits>{}, stage + kValuesAt);
    }
  }

  FA_DEVICE void advance() { stages_.template advance<Traits::Masks::kLoads>(); }
  FA_DEVICE void drain() const { stages_.drain(); }

  // Helps to load a tile that this wave does not read.
  FA_DEVICE void skip_tile() {
    unrolled<kFillers>([&](auto filler) FA_LAMBDA {
      load(filler);
      pin_order();  // The main loop's waits are counted for the worse of this order and its own.
    });
    stages_.skip();
  }

 private:
  // K runs a step ahead of V, so a stage holds all but the first step of one tile of K, and then the first step of the
  // walk's next tile. A wave's share of the copy lies within one of the two, so each wave follows one or the other.
  FA_DEVICE static Stream keys_a_step_ahead(const BlockKeys<Traits>& keys) {
    static_assert(Traits::kSteps == 1 || KeyCopy::kRowsAtOnce == Traits::kBlockK);
    const int wave_row = wave_index() * (kWaveSize / KeyCopy::kThreadsInRow);
    const bool next_tile = Traits::kSteps == 1 || wave_row + kStepKeys >= Traits::kBlockK;
    return keys.template stream<KeyCopy>(keys.problem.k, keys.problem.head_dim, next_tile,
                                         kStepKeys - next_tile * Traits::kBlockK);
  }

  Stages stages_;
  DType stored_;
  KeyLoader keys_;
  ValueLoader values_;
};

}  // namespace fa::cdna
