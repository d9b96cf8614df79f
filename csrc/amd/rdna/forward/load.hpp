// Brings the tiles of K and V to LDS. All of a block's waves load, and all read.
#pragma once

#include "amd/rdna/forward/config.hpp"

namespace fa::rdna {

// The keys and values that a block sees.
struct BlockKeys {
  const Problem& problem;
  const Sequence& sequence;
  const ck_tile::mdiv& page_size;
  int head_k;
  Interval range;  // not empty
};

// Each of these requests the next tile of a walk, for K and for V.
template <class Walk>
class DenseKeys {
 public:
  FA_DEVICE DenseKeys(const BlockKeys& keys, const Walk& walk, int /*first_row*/)
      : k_(key_rows(keys.problem.k, keys.sequence, keys.head_k, keys.problem.head_dim, keys.range.end)),
        v_(key_rows(keys.problem.v, keys.sequence, keys.head_k, keys.problem.head_dim_v, keys.range.end)),
        cursor_(walk) {}

  FA_DEVICE void request(auto& k, auto& v) {
    k.request(k_, cursor_.row());
    v.request(v_, cursor_.row());
    cursor_.advance();
  }

 private:
  Rows k_, v_;
  RowCursor<Walk> cursor_;
};

template <class Walk, bool kFp8>
class PagedKeys {
 public:
  // This wave loads each tile's rows from `first_row` on.
  FA_DEVICE PagedKeys(const BlockKeys& keys, const Walk& walk, int first_row)
      : cursor_(keys.problem, keys.page_size, keys.sequence, keys.range, RowCursor(walk, 0, first_row)),
        // Latent attention may have no K. Its zeros of Q then meet any rows that can be read.
        k_(keys.problem.head_dim ? keys.problem.k : keys.problem.v, keys.head_k),
        v_(keys.problem.v, keys.head_k),
        width_k_(keys.problem.head_dim),
        width_v_(keys.problem.head_dim_v) {}

  FA_DEVICE void request(auto& k, auto& v) {
    const KeyPlace place = cursor_.next();
    k.request(GatheredTile<kFp8>{k_.address(place), width_k_});
    v.request(GatheredTile<kFp8>{v_.address(place), width_v_});
  }

 private:
  KeyCursor<Walk> cursor_;
  PagedRows<kFp8> k_, v_;
  uint32_t width_k_, width_v_;
};

template <class Traits>
class ForwardLoader {
  using Walk = typename Traits::Walk;
  static constexpr bool kFp8 = is_fp8(Traits::kKvDType);
  template <int kWidth>
  using Staged = StagedTile<Traits::kBlockK, kWidth, Traits::Waves::kWaves, kFp8>;

 public:
  // Requests the first tile.
  FA_DEVICE ForwardLoader(const BlockKeys& keys, const Walk& walk)
      : stored_(keys.problem.kv_dtype), source_(keys, walk, uniform(k_.first_row())) {
    source_.request(k_, v_);
  }

  // Replaces the tile in LDS by the next one, and requests the one after.
  FA_DEVICE void advance(typename Traits::Shared& shared) {
    lds_barrier();
    with_widener<Traits>(stored_, [&](auto widener) FA_LAMBDA {
      k_.write(shared.keys, widener);
      if constexpr (Traits::kIsLatent) v_.write(shared.latent_keys, widener);
      v_.write_transposed(typename Traits::Values(shared.values), widener);
    });
    pin_order();
    source_.request(k_, v_);
    lds_barrier();
  }

 private:
  DType stored_;
  Staged<Traits::kHeadDim> k_;
  Staged<Traits::kHeadDimV> v_;
  std::conditional_t<Traits::kPaged, PagedKeys<Walk, kFp8>, DenseKeys<Walk>> source_;
};

}  // namespace fa::rdna
