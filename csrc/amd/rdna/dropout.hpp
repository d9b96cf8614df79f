// Which of a lane's scores dropout keeps.
#pragma once

#include "amd/rdna/wmma.hpp"
#include "core/dropout.h"

namespace fa::rdna {

// A bit for each element of an accumulator.
struct Kept {
  uint32_t bits;

  FA_DEVICE Accumulator operator()(Accumulator values, float scale = 1.f) const {
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      const uint32_t value = bit_cast<uint32_t, float>(values[element] * scale);
      values[element] = bit_cast<float>(value & __builtin_amdgcn_sbfe(bits, element, 1));
    });
    return values;
  }
};

// The dropout of one (sequence, query head), in a kernel with these features.
template <Features kFeatures, Streams kStreams>
class WaveDropout {
 public:
  FA_DEVICE WaveDropout(const Problem& problem, int sequence, int head)
      : used_(has_any(kFeatures, kDropout) && problem.dropout.rng_state) {
    if (!used_) return;
    stream_ = DropoutStream(problem.dropout, sequence, head);
    // The seed moves to scalar registers now, or the main loop would wait for it, and so for every load.
    stream_.key_a = uniform(static_cast<int>(stream_.key_a));
    stream_.key_b = uniform(static_cast<int>(stream_.key_b));
  }

  FA_DEVICE bool used() const { return used_; }

  // For the 16 own and 16 streamed rows from these multiples of 16 on. A lane's scores lie in four of Philox's patches,
  // which it shares with three lanes of its half. Each of the four draws one patch, and they pool their bits.
  FA_DEVICE Kept draw(int first_own, int first_streamed) const {
    constexpr bool kOwnsQueries = kStreams == Streams::kKeys;
    uint32_t lane = lane_index();
    // Or all that follows from these would hold registers through a loop that does not drop.
    refresh(lane);
    refresh(first_streamed);
    const uint32_t slot = slot_of(lane), half = lane / kWmmaRows;
    const uint32_t own = patch_of(first_own + lane % kWmmaRows), streamed = patch_of(first_streamed) + slot;
    const PhiloxWords drawn = kOwnsQueries ? stream_.draw(own, streamed) : stream_.draw(streamed, own);
    uint32_t bits = 0;  // a byte for each own row of the patch
    unrolled<8>([&](int index) FA_LAMBDA {
      const int own_slot = index / 2, odd = index % 2;
      const bool keeps = kOwnsQueries ? stream_.keeps(drawn.word[own_slot], 2 * half + odd)
                                      : stream_.keeps(half ? drawn.word[2 + odd] : drawn.word[odd], own_slot);
      bits |= keeps << (8 * own_slot + odd);
    });
    bits <<= 2 * slot;
    bits |= from_lane_xor<1>(bits);
    bits |= from_lane_xor<8>(bits);
    return {bits >> 8 * slot};
  }

 private:
  template <int kDistance>
  FA_DEVICE static uint32_t from_lane_xor(uint32_t value) {
    constexpr int kRowXmask = 0x160;
    return __builtin_amdgcn_mov_dpp(value, kRowXmask + kDistance, 0xf, 0xf, true);
  }

  bool used_;
  union {
    DropoutStream stream_;  // only when used_
  };
};

}  // namespace fa::rdna
