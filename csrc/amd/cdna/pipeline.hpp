// A pipeline: a ring of stages in LDS that a block's waves fill together and read together.
//
// While the waves read tile t, they write tile t + 1 to the other stage and load tile t + 2 into registers. With direct
// loads (gfx950) they load tile t + 2 straight into the stage that held tile t - 2, so that the barrier need not wait
// for the latest reads. Either way a load has a whole tile's time to arrive, and there is one barrier for each tile.
//
// The first tile belongs at the start of the LDS. The ring starts one tile before it, so every wave begins with skip().
#pragma once

#include "amd/cdna/arch.hpp"

namespace fa::cdna {

// Each wave issues kLoads loads for a tile.
template <int kStageBytes, bool kDirect, int kLoads>
class Pipeline {
 public:
  static constexpr int kBytes = (kDirect ? 4 : 2) * kStageBytes;

  FA_DEVICE explicit Pipeline(LdsBytes lds) : lds_(lds) {}

  FA_DEVICE const Lds<char>* reading() const { return lds_ + reading_; }
  FA_DEVICE LdsBytes filling() const { return lds_ + after(reading_, kDirect ? 2 : 1); }

  // Follows the wave's share of the filling, and its last read of the stage. It has made kOtherLoads as well.
  template <int kOtherLoads = 0>
  FA_DEVICE void advance() {
    if constexpr (kDirect) {
      barrier_after<kLoads + kOtherLoads>();
    } else {
      lds_barrier();
    }
    reading_ = after(reading_);
  }

  // The same for a tile that this wave does not read.
  FA_DEVICE void skip() {
    if constexpr (kDirect) wait_for_lds();  // for what the last step read ahead
    advance();
  }

  // No load may land in LDS after the block has ended.
  FA_DEVICE void drain() const {
    if constexpr (kDirect) wait_for_loads();
  }

 private:
  FA_DEVICE static uint32_t after(uint32_t stage, int count = 1) {
    const uint32_t later = stage + count * kStageBytes;
    return (kBytes & (kBytes - 1)) == 0 ? later % kBytes : min_of<uint32_t>(later, later - kBytes);
  }

  LdsBytes lds_;
  uint32_t reading_ = kBytes - kStageBytes;
};

}  // namespace fa::cdna
