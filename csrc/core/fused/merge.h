// Joins the results of attention over disjoint sets of keys: each part is weighted by its share of the sum of exp(lse).
#pragma once

#include "core/fused/matrix.h"
#include "core/util/divisor.h"

namespace fa::fused {

constexpr int kMaxParts = 16;

struct Place {
  int batch, token, head;
};

// A (batch, token, head) array of rows, or of single floats. The strides count bytes.
struct HeadRows {
  char* data;
  int64_t batch_bytes, token_bytes, head_bytes;
  DType dtype;

  FA_INLINE Row operator[](Place at) const {
    return {data + at.batch * batch_bytes + at.token * token_bytes + at.head * head_bytes, dtype};
  }
  FA_INLINE float& value(Place at) const { return *reinterpret_cast<float*>((*this)[at].data); }
};

struct Merge {
  int rows, width, parts;
  Divisor tokens, heads;
  HeadRows outs[kMaxParts], lses[kMaxParts];

  FA_INLINE Place place_of(int row) const {
    const int token = heads.quotient(row), batch = tokens.quotient(token);
    return {batch, token - batch * tokens.value, row - token * heads.value};
  }

  // Either infinity marks a part that saw no key. Its output may hold anything.
  FA_INLINE float lse_of(int part, Place at) const {
    const float lse = lses[part].value(at);
    return lse == kInfinity ? -kInfinity : lse;
  }

  // The rounded LSE of the whole would be too coarse to give the weights, where scores are large.
  FA_INLINE LogSum sum_of_parts(Place at) const {
    LogSum whole;
#if defined(__CUDACC__) || defined(__HIP__)
#pragma unroll 2
#endif
    for (int part = 0; part < parts; ++part) {
      const float lse = lse_of(part, at);
      whole.raise_to(lse);
      whole.sum += ScalarMath::exp(lse - whole.offset());
    }
    return whole;
  }
};

FA_INLINE float weight_of(float lse, const LogSum& whole) {
  return lse == -kInfinity ? 0.f : ScalarMath::exp(lse - whole.offset()) * fast_reciprocal(whole.sum);
}

struct MergeForward : Merge {
  Matrix out;
  HeadRows lse;
};

// With w a part's weight and d the dot product of its output with dout, its output's gradient is w * dout, and its
// LSE's is w * (d - sum(w * d) + dlse).
struct MergeBackward : Merge {
  HeadRows dout, dlse;  // dlse may be absent
  Matrix douts[kMaxParts];
  HeadRows dlses[kMaxParts];

  FA_INLINE float dlse_of(Place at) const { return dlse.data ? dlse.value(at) : 0.f; }
  FA_INLINE void finish(int part, Place at, float weight, float dot, float mean_dot, float dlse) const {
    dlses[part].value(at) = weight == 0.f ? 0.f : weight * (dot - mean_dot + dlse);
  }
};

}  // namespace fa::fused
