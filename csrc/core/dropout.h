// Dropout draws as a pure function of (seed, sequence, head, query, key), the same on every back end.
//
// One Philox4x32-7 call serves a patch of 4 queries x 4 keys. Along either axis a patch holds the positions
// {2n, 2n + 1, 2n + 8, 2n + 9} of an aligned run of 16, which is how matrix instructions deal scores to a lane in both
// the plain and the transposed GEMM. The query's slot picks a word; the key's slot rotates one of its bytes to the
// top. The lower bytes only break ties, so the drop rate is exact to 32 bits at a byte per score.
#pragma once

#include "core/problem.h"

namespace fa {

FA_INLINE constexpr uint32_t patch_of(int position) { return (position >> 4 << 2) | (position >> 1 & 3); }
FA_INLINE constexpr int slot_of(int position) { return (position >> 2 & 2) | (position & 1); }

struct PhiloxWords {
  uint32_t word[4];
};

constexpr int kPhiloxRounds = 7;
constexpr uint32_t kPhiloxMultiplierA = 0xD2511F53u, kPhiloxMultiplierB = 0xCD9E8D57u;
constexpr uint32_t kPhiloxKeyStepA = 0x9E3779B9u, kPhiloxKeyStepB = 0xBB67AE85u;

FA_INLINE PhiloxWords philox(PhiloxWords counter, uint32_t key_a, uint32_t key_b) {
#if defined(__CUDACC__) || defined(__HIP__)
#pragma unroll
#endif
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t a = uint64_t{kPhiloxMultiplierA} * counter.word[0];
    const uint64_t b = uint64_t{kPhiloxMultiplierB} * counter.word[2];
    counter = {{static_cast<uint32_t>(b >> 32) ^ counter.word[1] ^ key_a, static_cast<uint32_t>(b),
                static_cast<uint32_t>(a >> 32) ^ counter.word[3] ^ key_b, static_cast<uint32_t>(a)}};
    key_a += kPhiloxKeyStepA;
    key_b += kPhiloxKeyStepB;
  }
  return counter;
}

// The draws of one (sequence, query head).
struct DropoutStream {
  uint32_t key_a, key_b;
  uint32_t sequence, head;
  uint32_t drop_below;

  // Reads the seed, so only for a call with dropout.
  FA_INLINE DropoutStream(const Dropout& dropout, int sequence, int head)
      : sequence(dropout.run.remainder(sequence)), head(head), drop_below(dropout.drop_below) {
    const int64_t* state = dropout.rng_state + 2 * dropout.run.quotient(sequence);
    const uint64_t seed = static_cast<uint64_t>(state[0]) + static_cast<uint64_t>(state[1]) * 0x9E3779B97F4A7C15ull;
    key_a = static_cast<uint32_t>(seed);
    key_b = static_cast<uint32_t>(seed >> 32);
  }

  // Word i belongs to the query in slot i.
  FA_INLINE PhiloxWords draw(uint32_t query_patch, uint32_t key_patch) const {
    return philox({{key_patch, query_patch, head, sequence}}, key_a, key_b);
  }
  FA_INLINE bool keeps(uint32_t word, int key_slot) const {
    const int shift = 8 * key_slot;
    return (word << shift | word >> (-shift & 31)) >= drop_below;
  }
  FA_INLINE bool keeps_score(int query, int key) const {
    return keeps(draw(patch_of(query), patch_of(key)).word[slot_of(query)], slot_of(key));
  }
};

}  // namespace fa
