// Loads the bits of a boolean mask and the values of a float mask into registers, a step before they are needed.
//
// The loads are issued whether or not a step needs them, through descriptors that are then empty. A main loop's waits
// count loads, and would otherwise have to assume the fewest.
#pragma once

#include "amd/common/list_walk.hpp"
#include "amd/common/pack.hpp"
#include "amd/common/scores.hpp"
#include "core/mask/mask_bits.h"

namespace fa::amd {

// On CDNA, a kernel that owns keys is short of VGPRs, so its masks are loaded into the accumulation registers.
template <Streams kStreams>
FA_DEVICE uint32_t of_prefetched(uint32_t word) {
#if defined(__GFX9__)
  if constexpr (kStreams == Streams::kQueries) asm("" : "+a"(word));
#endif
  return word;
}

// A float mask's values for one accumulator, in which runs of four elements are adjacent streamed rows. A lane that
// holds a query loads each run at once, and one that holds a key loads the word round each value.
template <class Matrix, Streams kStreams>
class BiasLoader {
  using Accumulator = typename Matrix::Accumulator;
  static constexpr bool kOwnsKeys = kStreams == Streams::kQueries;
  static constexpr int kCount = kElements<Accumulator>;

 public:
  static constexpr int kLoads = kOwnsKeys ? kCount : kCount / 4;

  // `own_bits` are the wave's first row's, in slot 0.
  FA_DEVICE BiasLoader(const Problem& problem, const Sequence& sequence, int head, int first_own)
      : type_(problem.mask.type), query_stride_(problem.mask.query_stride) {
    const MaskTensor& mask = problem.mask;
    const uint32_t size = element_bytes(type_), own = lane_index() % (kWaveSize / 2);
    const int first_query = kOwnsKeys ? 0 : first_own;
    origin_ = scalar_address(mask.origin(sequence.index, head) + uint64_t{query_stride_} * first_query);
    const uint32_t row_bytes = mask.columns * size;
    const bool in_words = (reinterpret_cast<uint64_t>(origin_) | query_stride_ | row_bytes) % 4 == 0;
    const bool covers = mask.queries >= sequence.len_q && mask.columns >= sequence.len_k && !mask.from_diagonal &&
                        !problem.geometry.leftpad_k;
    const bool small = (query_stride_ | row_bytes) < kOutOfRange / kWaveSize;
    const bool fits = mask.additive() && mask.column_stride == size && in_words && covers && small;
    row_bytes_ = uniform(static_cast<int>(fits ? row_bytes : 0));
    queries_ = uniform(sequence.len_q - first_query);
    offset_ = kOwnsKeys ? Matrix::first_row() * query_stride_ + (first_own + own) * size / 4 * 4
                        : own * query_stride_ + Matrix::first_row() * size;
  }

  // False without a float mask, and for one whose rows are not plain runs of whole words.
  FA_DEVICE bool in_use() const { return row_bytes_; }

  // For the streamed rows from `first` on. A score outside the sequence may get anything, since Mask hides it.
  FA_DEVICE void request(int first) {
    const uint32_t first_query = kOwnsKeys ? first : 0;
    const int live = in_use() ? min_of<int>(queries_ - first_query, kWaveSize / 2) : 0;
    const Buffer rows(origin_ + uint64_t{first_query} * query_stride_,
                      ((live - 1) * query_stride_ + row_bytes_) & -live >> 31);
    uint32_t offset = offset_;
    refresh(offset);
    unrolled<kLoads>([&](int load) FA_LAMBDA {
      if constexpr (kOwnsKeys) {
        words_[load] = rows.load<uint32_t>(offset + Matrix::row(load) * query_stride_);
      } else {
        const auto run = rows.load<Words<4>>(offset + (first + Matrix::row(4 * load)) * element_bytes(type_));
        unrolled<4>([&](int index) FA_LAMBDA { words_[4 * load + index] = run[index]; });
      }
    });
  }

  // `factor` takes the scores to log2 units.
  FA_DEVICE void add_to(Accumulator& scores, float factor) const {
    const auto add = [&](auto value_log2) FA_LAMBDA {
      unrolled<kCount>([&](int element) FA_LAMBDA {
        scores[element] = __builtin_fmaf(scores[element], factor, value_log2(element));
      });
    };
    if (type_ == MaskType::kFp32) {
      add([&](int element) FA_LAMBDA { return bias_log2(bit_cast<float>(word(element))); });
    } else if (type_ == MaskType::kBf16) {
      add([&](int element) FA_LAMBDA { return bias_log2(widen<DType::kBf16>(half(element))); });
    } else {
      // No fp16 value needs to saturate.
      add([&](int element) FA_LAMBDA { return widen<DType::kFp16>(half(element)) * kLog2e; });
    }
  }

 private:
  FA_DEVICE uint32_t word(int element) const { return of_prefetched<kStreams>(words_[element]); }
  FA_DEVICE uint16_t half(int element) const {
    if constexpr (kOwnsKeys) return word(element) >> lane_index() % 2 * 16;
    return words_[element / 4 * 4 + element % 4 / 2] >> element % 2 * 16;
  }

  MaskType type_;
  const char* origin_;
  uint32_t query_stride_, row_bytes_, offset_;
  int queries_;  // from origin_ on
  uint32_t words_[kCount];
};

// For an instance that has no float mask.
struct NoBiasLoader {
  static constexpr int kLoads = 0;

  FA_DEVICE explicit NoBiasLoader(const auto&...) {}
  FA_DEVICE bool in_use() const { return false; }
  FA_DEVICE void request(int) const {}
  FA_DEVICE void add_to(auto&, float) const {}
};

FA_DEVICE int slot_in(const MaskPlan& plan, const MaskBits& cells, int streamed_row) {
  return plan.lists.data ? cells.slot(plan.cells, streamed_row) : kWhole;
}

// The word of this lane's bits that has `streamed_row`. `own_bits` are the wave's first row's, in slot 0.
FA_DEVICE uint32_t load_bits(const uint64_t* own_bits, int slot, int streamed_row) {
  constexpr int kRows = kWaveSize / 2;
  const char* words = reinterpret_cast<const char*>(own_bits + uint64_t{MaskBits::kSide} * static_cast<uint32_t>(slot));
  const Buffer rows(words + (streamed_row >> 5 & 1) * 4, slot != kWhole ? kRows * 8 - 4 : 0);
  return rows.load<uint32_t>(lane_index() % kRows * 8);
}

// Bit Matrix::row(e) says whether element e is visible.
template <class Matrix>
FA_DEVICE void hide_by_bits(typename Matrix::Accumulator& scores, uint32_t bits) {
  unrolled<kElements<typename Matrix::Accumulator>>([&](int element) FA_LAMBDA {
    uint32_t visible = __builtin_amdgcn_sbfe(bits, Matrix::row(element), 1);
    refresh(visible);  // or the compiler would compare and select, which takes a third instruction and a pause
    scores[element] = bit_cast<float>((bit_cast<uint32_t, float>(scores[element]) & visible) |
                                      (bit_cast<uint32_t>(-kInfinity) & ~visible));
  });
}

// Both masks, for one (sequence, query head) and a walk whose tiles are one accumulator each.
template <class Matrix, Streams kStreams, bool kLoadsBias>
class MaskLoader {
  using Accumulator = typename Matrix::Accumulator;
  using Walk = ListWalk<kStreams, 2 * kElements<Accumulator>>;
  using Bias = std::conditional_t<kLoadsBias, BiasLoader<Matrix, kStreams>, NoBiasLoader>;

 public:
  static constexpr int kLoads = 1 + Bias::kLoads;  // in each request()

  // Requests `step`.
  FA_DEVICE MaskLoader(const Problem& problem, const Sequence& sequence, int head, int first_own, const Walk& walk,
                       int step)
      : plan_(problem.mask_plan),
        cells_(plan_.cells, sequence.index, head, first_own),
        walk_(walk),
        cursor_(walk, step),
        step_(step),
        own_bits_(scalar_address(MaskBits::row_at(plan_.cells, 0, first_own))),
        bias_(problem, sequence, head, first_own) {
    load(slots_.first(step, slot_of_step()));
  }

  // Requests the next step, in place of the one that has been used.
  FA_DEVICE void request() {
    cursor_.advance();
    load(slots_.next(++step_, slot_of_step()));
  }

  // The first streamed row of the step that was requested last, which the rest applies to.
  FA_DEVICE int row() const { return cursor_.row(); }

  FA_DEVICE bool has_bias() const { return bias_.in_use(); }
  FA_DEVICE void add_to(Accumulator& scores, float factor) const { bias_.add_to(scores, factor); }

  FA_DEVICE bool partial() const { return slot_ != kWhole; }
  FA_DEVICE void hide(Accumulator& scores) const {
    hide_by_bits<Matrix>(scores, of_prefetched<kStreams>(bits_) >> (row() % 32 + Matrix::first_row()));
  }

 private:
  FA_DEVICE auto slot_of_step() const {
    return [this](int step) FA_LAMBDA { return slot_in(plan_, cells_, walk_.first_row(step)); };
  }

  FA_DEVICE void load(int slot) {
    slot_ = slot;
    bits_ = load_bits(own_bits_, slot, row());
    bias_.request(row());
  }

  MaskPlan plan_;
  MaskBits cells_;
  Walk walk_;
  RowCursor<Walk> cursor_;
  StepValues slots_;
  int step_, slot_;
  const uint64_t* own_bits_;  // in slot 0
  uint32_t bits_;
  Bias bias_;
};

template <class Matrix, Features kFeatures, Streams kStreams>
using MaskLoaderOf =
    std::conditional_t<has_any(kFeatures, kTileMask), MaskLoader<Matrix, kStreams, has_any(kFeatures, kBias)>, NoMasks>;

}  // namespace fa::amd
