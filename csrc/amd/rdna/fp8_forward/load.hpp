// The tiles of the forward pass below 16 bits, and how K and V reach LDS. All of a block's waves load, and all read.
#pragma once

#include "amd/common/quantized_call.hpp"
#include "amd/rdna/byte_tile.hpp"

namespace fa::rdna {

template <class Config>
struct QuantizedForwardTraits : Config {
  static_assert(Config::kBlockK == kScaleRows);
  static constexpr int kWidth = Config::kHeadDim, kWaves = Config::kBlockQ / kWmmaRows, kThreads = kWaves * kLanes;
  using Walk = TileWalk<Streams::kKeys, kScaleRows>;

  using Keys = ByteTile<kScaleRows, kWidth>;
  using Values = ByteTile<kWidth, kScaleRows>;  // transposed
  struct Shared {
    typename Keys::Storage keys;
    typename Values::Storage values;
  };
  static_assert(sizeof(Shared) <= kLdsBytes);

  // Whether q and k are the caller's own tensors.
  FA_DEVICE static bool in_place(const ForwardOperands& operands) {
    return Config::kScheme == Scheme::kFp8 && operands.in_place;
  }
};

template <class Traits>
class QuantizedForwardLoader {
  static constexpr int kWidth = Traits::kWidth;

 public:
  // `keys` is what the block sees, and is not empty. Requests the first tile.
  FA_DEVICE QuantizedForwardLoader(const QuantizedForwardCall& call, const Sequence& sequence, int first_row_k,
                                   int head_k, Interval keys)
      : k_(call.operands.k, head_k, first_row_k, keys.end),
        v_(call.operands.v, head_k, first_row_k, keys.end),
        k_rows_(Traits::in_place(call.operands)
                    ? byte_rows(call.problem.k.at<uint8_t>(sequence.batch_k, sequence.begin_k, head_k),
                                call.problem.k.row_stride, keys.end, call.problem.head_dim)
                    : k_.row_major()),
        cursor_(typename Traits::Walk(keys)) {
    request();
  }

  // Replaces the tile in LDS by the next one, and requests the one after. Returns the scale of the new tile's keys.
  FA_DEVICE float advance(typename Traits::Shared& shared) {
    const float scale = staged_scale_;
    lds_barrier();
    staged_k_.write(shared.keys);
    staged_v_.write(shared.values);
    pin_order();
    request();
    lds_barrier();
    return scale;
  }

 private:
  FA_DEVICE void request() {
    staged_k_.request(k_rows_, cursor_.row());
    staged_v_.request(v_.transposed(cursor_.row()), 0);
    staged_scale_ = k_.scale(cursor_.row());
    cursor_.advance();
  }

  OperandRows<kWidth> k_, v_;
  Rows k_rows_;
  RowCursor<typename Traits::Walk> cursor_;
  StagedBytes<kScaleRows, kWidth, Traits::kWaves> staged_k_;
  StagedBytes<kWidth, kScaleRows, Traits::kWaves> staged_v_;
  float staged_scale_;
};

}  // namespace fa::rdna
