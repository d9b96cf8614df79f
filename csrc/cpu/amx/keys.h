// A block of bf16 keys for the forward pass on AMX: K and transposed V, as left operands in squares.
#pragma once

#include "cpu/amx/tiles.h"
#include "cpu/staging.h"

namespace fa::cpu {
namespace {

template <int kKeys>
class AmxKeyBlock : public BlockOfKeys<AmxOperands, kKeys> {
 public:
  // Goes straight from the tensors' rows, and prefetches each line of a slab of keys from the slab before.
  FA_ONE_COPY void stage(const Problem& problem, const Tile& tile, int block, Interval wanted) {
    alignas(64) static constexpr char kZeros[2 * kMaxChannels] = {};
    KeyRows rows[kKeys + kSlab];
    this->locate(problem, tile, block, wanted, kSlab, kZeros, rows);
    const int dim = problem.head_dim, dim_v = problem.head_dim_v, pitch = k_pitch_ = slabs_for(dim) * kLanes;
    for (int key = 0, end = this->keys.size(); key < end; key += kSlab) {
      for (int channel = 0; channel < dim; channel += kSlab) {
        copy_k(rows + key, channel, dim, k_ + key * pitch + channel / 2 * kAmxRows, pitch);
      }
      for (int channel = 0; channel < dim_v; channel += kSlab) {
        transpose_v<0>(rows + key, channel, dim_v, v_ + channel * kVPitch + key / 2 * kAmxRows);
        transpose_v<1>(rows + key, channel, dim_v, v_ + channel * kVPitch + key / 2 * kAmxRows);
      }
    }
  }

  FA_INLINE LeftOperand k_from(int key) const { return {k_ + (key - this->keys.begin) * k_pitch_, k_pitch_, kAmxRows}; }
  FA_INLINE LeftOperand v_from(int key) const {
    return LeftOperand{v_, kVPitch, kAmxRows}.from_step((key - this->keys.begin) / 2);
  }

 private:
  static constexpr int kSlab = AmxOperands::kKeyStep, kVPitch = kKeys / 2;

  FA_INLINE static __m512i read(const char* row, int channel, int channels) {
    return _mm512_maskz_loadu_epi16(AmxOperands::leading(channels - channel), row + 2 * channel);
  }
  FA_INLINE static int place(int row, int pitch) { return row / kAmxRows * kAmxRows * pitch + row % kAmxRows * kLanes; }

  FA_INLINE static void copy_k(const KeyRows* rows, int channel, int channels, float* to, int pitch) {
    FA_UNROLL
    for (int row = 0; row < kSlab; ++row) {
      prefetch_line(rows[row + kSlab].k + 2 * channel);
      store(to + place(row, pitch), read(rows[row].k, channel, channels));
    }
  }

  // Of every eight channels, the first or the second four: the cheapest way to pair two keys' elements takes those.
  template <int kHalf>
  FA_INLINE static void transpose_v(const KeyRows* rows, int channel, int channels, float* to) {
    Floats square[kLanes];
    FA_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      prefetch_line(rows[kSlab + kHalf * kLanes + i].v + 2 * channel);
      const __m512i even = read(rows[2 * i].v, channel, channels), odd = read(rows[2 * i + 1].v, channel, channels);
      square[i] = Floats(kHalf ? _mm512_unpackhi_epi16(even, odd) : _mm512_unpacklo_epi16(even, odd));
    }
    transpose(square);
    FA_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + place(i / 4 * 8 + kHalf * 4 + i % 4, kVPitch), square[i]);
  }

  int k_pitch_;
  alignas(64) float k_[kKeys * kMaxChannels / 2];
  float v_[kMaxChannels * kVPitch];
};

}  // namespace
}  // namespace fa::cpu
