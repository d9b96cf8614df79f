// The small passes around a backward kernel that has a bias. Each is a job of count() independent items, which the
// host gives to a GPU's threads or to the CPU's.
#pragma once

#include "core/mask/mask.h"
#include "core/variant/bias_gradient.h"

namespace fa {

FA_INLINE float load_as_float(const void* elements, int64_t index, DType dtype) {
  if (dtype == DType::kFp32) return static_cast<const float*>(elements)[index];
  const uint16_t bits = static_cast<const uint16_t*>(elements)[index];
  return dtype == DType::kBf16 ? widen<DType::kBf16>(bits) : widen<DType::kFp16>(bits);
}

FA_INLINE void store_from_float(void* elements, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFp32) {
    static_cast<float*>(elements)[index] = value;
  } else {
    static_cast<uint16_t*>(elements)[index] =
        dtype == DType::kBf16 ? narrow<DType::kBf16>(value) : narrow<DType::kFp16>(value);
  }
}

// Zero at first.
struct FixedPointState {
  uint32_t dout, v, dlse;  // the bits of the largest finite magnitudes
  FixedPoint bias, slopes;
};

// Finds the magnitudes that bound dP - delta, among the rows in use.
struct MeasureInputs {
  static constexpr int kParts = 256;

  Problem problem;
  Strided dout;
  RowValues dlse;
  FixedPointState* state;

  FA_INLINE int64_t count() const { return int64_t{problem.geometry.batch} * problem.heads * kParts; }

  FA_INLINE void run(int64_t item) const {
    const int part = item % kParts, pair = static_cast<int>(item / kParts), head = pair % problem.heads;
    const Sequence sequence = locate_sequence(problem.geometry, pair / problem.heads);
    measure(dout, sequence.batch_q, sequence.begin_q, sequence.len_q, head, part, state->dout);
    if (head < problem.heads_k)
      measure(problem.v, sequence.batch_k, sequence.begin_k, sequence.len_k, head, part, state->v);
    float largest = 0.f;
    for (int row = part; dlse.data && row < sequence.len_q; row += kParts) {
      largest = larger_finite(largest, *dlse.at(sequence.batch_q, sequence.begin_q + row, head));
    }
    raise(state->dlse, largest);
  }

 private:
  FA_INLINE void measure(const Strided& tensor, int batch, int begin, int rows, int head, int part,
                         uint32_t& maximum) const {
    float largest = 0.f;
    for (int row = part; row < rows; row += kParts) {
      const int64_t first = tensor.offset(batch, begin + row, head);
      for (int channel = 0; channel < problem.head_dim_v; ++channel) {
        largest = larger_finite(largest, load_as_float(tensor.data, first + channel, problem.dtype));
      }
    }
    raise(maximum, largest);
  }
  FA_INLINE static float larger_finite(float largest, float value) {
    return magnitude(value) < kInfinity ? max_of(largest, magnitude(value)) : largest;
  }
  FA_INLINE static void raise(uint32_t& maximum, float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
    if (bits) atomicMax(&maximum, bits);
#else
    uint32_t old = __atomic_load_n(&maximum, __ATOMIC_RELAXED);
    while (old < bits && !__atomic_compare_exchange_n(&maximum, &old, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
  }
};

// Chooses units in which no sum can pass 2^62. A row's P sums to 1, so its terms sum to at most max |dP - delta|.
struct ChooseUnits {
  FixedPointState* state;
  float per_product;            // from |dout| |v| to |dP - delta|
  float bias_rows, slope_rows;  // that one sum takes terms from; for a slope, times the longest distance

  FA_INLINE int64_t count() const { return 1; }

  FA_INLINE void run(int64_t) const {
    const float bound =
        bit_cast<float>(state->dout) * bit_cast<float>(state->v) * per_product + bit_cast<float>(state->dlse);
    state->bias.per_unit = per_unit(bound * bias_rows);
    state->slopes.per_unit = per_unit(bound * slope_rows);
  }

 private:
  // A power of two, with a few bits to spare for the rounding of P.
  FA_INLINE static float per_unit(float bound) {
    const int exponent = static_cast<int>(bit_cast<uint32_t>(bound) >> 23) - 127;
    return bit_cast<float>((min_of(58 - exponent, 126) + 127) << 23);
  }
};

// Rounds sums into a contiguous gradient, each element of which has `width` of them.
struct RoundSums {
  GradientSums sums;
  void* gradient;
  DType dtype;
  int64_t elements;
  int width;

  FA_INLINE int64_t count() const { return elements; }

  FA_INLINE void run(int64_t element) const {
    float value;
    if (sums.type == SumType::kFp32) {
      value = total<float>(element);
    } else {
      value = static_cast<float>(total<int64_t>(element)) / sums.fixed->per_unit;
      if (sums.fixed->overflowed) value = __builtin_nanf("");
    }
    store_from_float(gradient, element, dtype, value);
  }

 private:
  template <class Sum>
  FA_INLINE Sum total(int64_t element) const {
    Sum sum = 0;
    for (int index = 0; index < width; ++index) sum += static_cast<const Sum*>(sums.data)[element * width + index];
    return sum;
  }
};

// Under a bias like -1e9 on every key that a row sees, fp32 loses q.k in the scores, and the row attends evenly to n
// keys. It also loses log n in the LSE, so the backward pass would find P = 1 or 0 where it is 1 / n. Such a row gets
// an LSE that makes it 1, and its dout and dlse, in which all its gradients are linear, are divided by n.
struct RepairSwampedRows {
  static constexpr float kSwamped = -0x1p26f, kMargin = 0x1p-20f;

  Problem problem;
  RowValues dlse;
  // The results. new_dout starts as a copy.
  Strided new_dout;
  RowValues new_lse, new_dlse;

  FA_INLINE int64_t count() const { return int64_t{problem.geometry.batch} * problem.heads * problem.geometry.rows_q; }

  FA_INLINE void run(int64_t item) const {
    const int rows = problem.geometry.rows_q, pair = static_cast<int>(item / rows);
    const int query = static_cast<int>(item - int64_t{pair} * rows), batch = pair / problem.heads,
              head = pair % problem.heads;
    const float lse = *problem.lse.at(batch, query, head);
    const int keys = lse < kSwamped && lse > -kInfinity ? keys_at(lse, batch, head, query) : 0;
    const float share = 1.f / max_of(keys, 1);
    *new_lse.at(batch, query, head) = keys > 0 ? lse + lse * kMargin : lse;
    if (dlse.data) *new_dlse.at(batch, query, head) = *dlse.at(batch, query, head) * share;
    const int64_t first = new_dout.offset(batch, query, head);
    for (int64_t index = first; keys > 1 && index < first + problem.head_dim_v; ++index) {
      store_from_float(new_dout.data, index, problem.dtype, load_as_float(new_dout.data, index, problem.dtype) * share);
    }
  }

 private:
  // The visible keys whose bias is the whole of this LSE.
  FA_INLINE int keys_at(float lse, int batch, int head, int query) const {
    const Interval seen = Mask(problem.window, locate_sequence(problem.geometry, batch)).keys_of(query);
    const BiasRows bias(problem, batch, head);
    int count = 0;
    for (int key = seen.begin; key < seen.end; ++key) {
      const float value = bias.of_any_type(query, key);
      count += magnitude(bias_log2(value) * kLn2 - lse) <= -lse * kMargin &&
               (!problem.block_mask.table || problem.block_mask.shows(batch, head, query, key));
    }
    return count;
  }
};

}  // namespace fa
