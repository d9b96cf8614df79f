// The stage that adds a tensor to the scores. It reads any layout in place, one element at a time.
#pragma once

#include "core/sequence.h"
#include "core/variant/stages.h"

namespace fa {

// A bias in log2 units. The most negative finite number is a number: it saturates, and only -inf hides a score.
FA_INLINE float bias_log2(float bias) {
#if defined(__CUDA_ARCH__)
  float product;
  asm("mul.rz.f32 %0, %1, %2;" : "=f"(product) : "f"(bias), "f"(kLog2e));
  return product;
#else
  // The maximum loses -inf and NaN. The other term restores them, and is too small to change anything else.
  return __builtin_fmaf(bias, 0x1p-126f, __builtin_fmaxf(bias * kLog2e, -kLargestFloat));
#endif
}

// The column of a mask that belongs to a sequence's first key.
FA_INLINE int first_column(const MaskTensor& mask, const Geometry& geometry, int number) {
  if (!mask.from_diagonal && !geometry.leftpad_k) return 0;
  const Sequence sequence = locate_sequence(geometry, number);
  return mask.from_diagonal ? sequence.len_q - sequence.len_k : sequence.begin_k;
}

// The mask of one (sequence, query head).
struct BiasRows {
  const char* origin;
  uint32_t query_stride, column_stride;
  uint32_t last_query, last_column;
  int first_column;
  MaskType type;

  BiasRows() = default;
  FA_INLINE BiasRows(const Problem& problem, int sequence, int head)
      : BiasRows(problem.mask, sequence, head, fa::first_column(problem.mask, problem.geometry, sequence)) {}
  // In a dense batch, only left padding comes before a sequence's first key.
  FA_INLINE BiasRows(const MaskTensor& mask, const Sequence& sequence, int head)
      : BiasRows(mask, sequence.index, head, mask.from_diagonal ? sequence.len_q - sequence.len_k : sequence.begin_k) {}
  FA_INLINE BiasRows(const MaskTensor& mask, int sequence, int head, int first_column)
      : origin(mask.origin(sequence, head)),
        query_stride(mask.query_stride),
        column_stride(mask.column_stride),
        last_query(mask.queries - 1),
        last_column(mask.columns - 1),
        first_column(first_column),
        type(mask.type) {}

  // Whether any of these keys has a column. With qq_bias, only a sequence's last ones do.
  FA_INLINE bool reaches(int first_key, int count) const { return first_key + count + first_column > 0; }

  // The number to add, for any position. `Element` has the size of `type`.
  template <class Element>
  FA_INLINE float at(uint32_t query, int key) const {
    const uint32_t column = key + first_column;
    const Element stored =
        *reinterpret_cast<const Element*>(origin + uint64_t{min_of(query, last_query)} * query_stride +
                                          uint64_t{min_of(column, last_column)} * column_stride);
    float value = value_of(stored);
#if defined(__CUDA_ARCH__)
    asm volatile("" : "+f"(value));  // or nvcc would branch around each load, and a tile's would run one by one
#endif
    return query <= last_query && column <= last_column ? value : 0.f;
  }

  FA_INLINE float of_any_type(int query, int key) const {
    if (type == MaskType::kBool) return at<uint8_t>(query, key);
    return type == MaskType::kFp32 ? at<float>(query, key) : at<uint16_t>(query, key);
  }

  FA_INLINE static float value_of(float stored) { return stored; }
  FA_INLINE static float value_of(uint8_t visible) { return visible ? 0.f : -kInfinity; }
  FA_INLINE float value_of(uint16_t bits) const {
    return type == MaskType::kBf16 ? widen<DType::kBf16>(bits) : widen<DType::kFp16>(bits);
  }
};

// A base of Variant, which takes no room in a kernel without the feature.
template <bool kPresent>
struct BiasIf {};
template <>
struct BiasIf<true> {
  BiasRows bias;
};

// On scores in log2 units.
template <class Element>
struct AddBias {
  static constexpr bool kKeysMayBeCentered = true;

  BiasRows rows;

  FA_INLINE float score(float s, const At<>& at) const { return s + bias_log2(rows.at<Element>(at.query, at.key)); }
  FA_INLINE float gradient(float ds, float, const At<>&) const { return ds; }
  FA_INLINE bool visible(const At<>&) const { return true; }
};

}  // namespace fa
