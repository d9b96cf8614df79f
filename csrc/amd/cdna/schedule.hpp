// Places a main loop's other work between its MFMAs.
//
// An MFMA keeps the matrix core busy for 32 cycles or more, and meanwhile the wave can issue several other
// instructions. The compiler rarely finds such an order, so the kernels spell it out. A step of a main loop is a row of
// issue slots, one for each MFMA instruction. The rest of its work is cut into numbered fillers, which are spread over
// ranges of slots. A kernel's config.hpp says which work goes where, and its main loop says what the work is:
//
//   unrolled<kSlots>([&](auto slot) {
//     gemm<kQk>(slot, [&](auto index, int part) { ...one MFMA... });
//     pin_order();
//     fill<16, kExponentiate>(slot, [&](auto filler) { ...one exponential... });
//     pin_order();
//   });
#pragma once

#include "amd/cdna/mfma.hpp"

namespace fa::cdna {

// The issue slots [begin, end).
struct Slots {
  int begin, end;
};

// Where one GEMM lies in a step. Each of its A fragments is read from LDS, and then takes `slots_each` slots.
// Fragments are numbered through all the GEMMs of the step.
struct Gemm {
  int first_fragment, fragments, begin, slots_each;

  FA_INLINE static constexpr Gemm first(int fragments) { return {0, fragments, 0, kMfmaParts}; }
  FA_INLINE constexpr Gemm then(int count, int slots = kMfmaParts) const {
    return {end_fragment(), count, end(), slots};
  }

  FA_INLINE constexpr int end() const { return begin + fragments * slots_each; }
  FA_INLINE constexpr int middle() const { return (begin + end()) / 2; }
  FA_INLINE constexpr int end_fragment() const { return first_fragment + fragments; }
  FA_INLINE constexpr bool holds_fragment(int index) const { return first_fragment <= index && index < end_fragment(); }
  FA_INLINE constexpr int slot_of(int fragment) const { return begin + (fragment - first_fragment) * slots_each; }
};

// Calls filler(i) for this slot's share of kCount fillers, which are spread evenly over kRange.
template <int kCount, Slots kRange, int kSlot>
FA_DEVICE void fill(Constant<kSlot>, auto&& filler) {
  if constexpr (kRange.begin <= kSlot && kSlot < kRange.end) {
    constexpr int kFirst = ceil_div((kSlot - kRange.begin) * kCount, kRange.end - kRange.begin);
    constexpr int kEnd = ceil_div((kSlot + 1 - kRange.begin) * kCount, kRange.end - kRange.begin);
    unrolled<kEnd - kFirst>([&](auto index) FA_LAMBDA { filler(Constant<kFirst + index()>{}); });
  }
}

// If this slot is kGemm's, calls multiply(index, part) to issue that part of the MFMA on the GEMM's index-th fragment.
template <Gemm kGemm, int kSlot>
FA_DEVICE void gemm(Constant<kSlot>, auto&& multiply) {
  if constexpr (kGemm.begin <= kSlot && kSlot < kGemm.end()) {
    multiply(Constant<(kSlot - kGemm.begin) / kGemm.slots_each>{}, (kSlot - kGemm.begin) % kGemm.slots_each);
  }
}

// For loops without slots: calls use(i, read(i)) for each i below kCount, with the reads a few ahead.
template <int kCount, class Read, class Use>
FA_DEVICE void read_ahead(Read&& read, Use&& use) {
  constexpr int kAhead = 4;
  Fragment fragments[kCount];
  unrolled<kCount + kAhead>([&](auto index) FA_LAMBDA {
    if constexpr (index() >= kAhead) use(index() - kAhead, fragments[index() - kAhead]);
    if constexpr (index() < kCount) fragments[index()] = read(index());
    pin_order();
  });
}

}  // namespace fa::cdna
