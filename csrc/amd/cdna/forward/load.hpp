// Brings the forward pass's tiles of K and V through the pipeline in LDS. All of a block's waves load, and all read.
#pragma once

#include "amd/cdna/forward/config.hpp"
#include "amd/cdna/pipeline.hpp"
#include "amd/cdna/tile_loader.hpp"

namespace fa::cdna {

template <class Traits>
class ForwardLoader {
  using Stream = typename Traits::Stream;
  using KeyLoader = TileLoader<typename Traits::Keys, Traits::kThreads, Stream>;
  using ValueLoader = TileLoader<typename Traits::Values, Traits::kThreads, Stream>;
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
  FA_DEVICE ForwardLoader(LdsBytes lds, DType stored, const Stream& keys, const Stream& values)
      : stages_(lds), stored_(stored), keys_{keys}, values_{values} {
    keys_.start(lds);
    values_.start(lds + kValuesAt);
  }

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

  FA_DEVICE void advance() { stages_.advance(); }
  FA_DEVICE void drain() const { stages_.drain(); }

  // Helps to load a tile that this wave does not read.
  FA_DEVICE void skip_tile() {
    unrolled<kFillers>([&](auto filler) FA_LAMBDA { load(filler); });
    stages_.skip();
  }

 private:
  Stages stages_;
  DType stored_;
  KeyLoader keys_;
  ValueLoader values_;
};

}  // namespace fa::cdna
