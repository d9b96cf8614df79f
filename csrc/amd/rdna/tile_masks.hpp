// Follows a walk for the wave that computes on it: where each tile lies, and what a mask tensor says of its scores.
#pragma once

#include "amd/common/mask_loader.hpp"
#include "amd/rdna/scores.hpp"

namespace fa::rdna {

// For an instance that takes no mask tensor.
template <class Walk>
class NoTileMasks : public NoMasks {
 public:
  FA_DEVICE NoTileMasks(const Problem&, const Sequence&, int /*head*/, int /*first_own*/, const Walk& walk)
      : cursor_(walk, -1) {}

  // Moves to the next tile, and returns its first row.
  FA_DEVICE int advance() {
    cursor_.advance();
    return cursor_.row();
  }
  FA_DEVICE void hide(Accumulator&, int) const {}

 private:
  RowCursor<Walk> cursor_;
};

// For one (sequence, query head). A tile has kParts accumulators, whose bits and bias are loaded a tile ahead.
template <Features kFeatures, Streams kStreams, int kParts>
class TileMasks {
  using Walk = ListWalk<kStreams, kParts * kWmmaRows>;
  using Loader = std::conditional_t<has_any(kFeatures, kBias), BiasLoader<WmmaScores, kStreams>, NoBiasLoader>;
  static_assert(kParts * kWmmaRows <= 32, "a tile's bits are one word");

 public:
  struct Bias : Loader {
    using Loader::Loader;
    FA_DEVICE bool has_bias() const { return this->in_use(); }
  };

  FA_DEVICE TileMasks(const Problem& problem, const Sequence& sequence, int head, int first_own, const Walk& walk)
      : plan_(problem.mask_plan),
        cells_(plan_.cells, sequence.index, head, first_own),
        walk_(walk),
        next_(walk),
        own_bits_(scalar_address(MaskBits::row_at(plan_.cells, 0, first_own))),
        bias_{Bias(problem, sequence, head, first_own), Bias(problem, sequence, head, first_own)} {
    request_bits(slots_.first(0, slot_of_step()));
    unrolled<kParts>([&](int part) FA_LAMBDA { request_bias(part); });
  }

  FA_DEVICE int advance() {
    const int first = next_.row();
    partial_ = next_partial_;
    bits_ = next_bits_ >> (first % 32 + WmmaScores::first_row());
    // The old bits must be dead before the next are loaded, or copying those would wait for their load.
    pin_value(bits_);
    pin_order();
    next_.advance();
    request_bits(slots_.next(++step_, slot_of_step()));
    return first;
  }

  // Once a part's bias has been used, the next tile's takes its place.
  FA_DEVICE const Bias& bias(int part) const { return bias_[part]; }
  FA_DEVICE void request_bias(int part) { bias_[part].request(next_.row() + part * kWmmaRows); }

  FA_DEVICE bool partial() const { return partial_; }
  FA_DEVICE void hide(Accumulator& scores, int part) const {
    hide_by_bits<WmmaScores>(scores, bits_ >> part * kWmmaRows);
  }

 private:
  FA_DEVICE auto slot_of_step() const {
    return [this](int step) FA_LAMBDA { return slot_in(plan_, cells_, walk_.first_row(step)); };
  }
  FA_DEVICE void request_bits(int slot) {
    next_partial_ = slot != kWhole;
    next_bits_ = load_bits(own_bits_, slot, next_.row());
  }

  MaskPlan plan_;
  MaskBits cells_;
  Walk walk_;
  RowCursor<Walk> next_;
  StepValues slots_;
  const uint64_t* own_bits_;
  int step_ = 0;
  bool partial_, next_partial_;
  uint32_t bits_, next_bits_;
  Bias bias_[2];
};

template <Features kFeatures, Streams kStreams, int kRows>
using TileMasksOf = std::conditional_t<has_any(kFeatures, kTileMask), TileMasks<kFeatures, kStreams, kRows / kWmmaRows>,
                                       NoTileMasks<TileWalk<kStreams, kRows>>>;

}  // namespace fa::rdna
