// Layer and RMS norm. A row of `total` is normalised, and then goes through one or two affine maps:
//
//   total = dropout(x[0] * rowscale) + dropout(x[1]) + residual
//   out[i] = (total - mean) * rstd * (weight[i] + weight_offset) + bias[i]
#pragma once

#include "core/dropout.h"
#include "core/fused/matrix.h"

namespace fa::fused {

// Whether to keep an element is a pure function of the seed, the input and the element's index in row-major order, so
// that the backward pass can draw it again. One Philox call serves a group of eight elements.
struct NormDropout {
  const int64_t* seed;  // null: no dropout
  uint32_t drop_below;
  float keep_scale;

  // Bit j is set if element kPack * group + j is kept. Half a word decides, and its other half breaks ties.
  FA_INLINE uint32_t kept(int input, uint64_t group) const {
    const uint64_t key = *seed;
    const PhiloxWords counter{{uint32_t(group), uint32_t(group >> 32), uint32_t(input), 0}};
    const PhiloxWords words = philox(counter, uint32_t(key), uint32_t(key >> 32));
    uint32_t bits = 0;
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words.word[i];
      bits |= (word >= drop_below) << 2 * i | ((word << 16 | word >> 16) >= drop_below) << (2 * i + 1);
    }
    return bits;
  }
};

struct RowStatistics {
  float mean, rstd;
};

struct Norm {
  int rows, width;
  float inverse_width;
  bool rms;             // the mean counts as zero
  float weight_offset;  // 1 for weights that are centred on zero
  Matrix weight[2];     // row i serves the rows whose number is i modulo kPack; so does a bias
  Matrix rowscale;      // one column
  NormDropout dropout;
  Matrix total;  // the forward pass writes it, if asked to, and the backward pass reads it
  RowStatistics* statistics;
};

struct NormForward : Norm {
  float eps;
  Matrix x[2], residual, bias[2];
  Matrix out[2];
  uint8_t* keep_mask[2];  // (rows, width), or null
};

struct NormBackward : Norm {
  // The gradients of weight[0], bias[0], weight[1] and bias[1], in this order.
  static constexpr int kParameters = 4;

  Matrix dout[2], dtotal;
  Matrix dx[2], dresidual;
  Matrix dparameters[kParameters];
};

// The gradient of one element of `total` through the normalisation, from the normalised element, its gradient, and the
// row's means of that gradient and of the product of the two.
template <class Value>
FA_INLINE Value through_norm(Value unit, Value dunit, float mean_dunit, float mean_product, float rstd) {
  return dunit * rstd - (unit * (mean_product * rstd) + mean_dunit * rstd);
}

}  // namespace fa::fused
