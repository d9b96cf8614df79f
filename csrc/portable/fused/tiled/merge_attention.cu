// A block for each tile, of two parts.
#include "portable/fused/tiled/tile.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kPasses = 4;
constexpr int kBackwardThreads = 640;  // on a multiprocessor

struct alignas(8) Weights {
  float of[2];
};

// The sums are each part's dot product with dout.
using MergeTile = Tile<kPasses, Weights, SumPair>;

FA_INLINE Matrix as_matrix(const HeadRows& rows) { return {rows.data, rows.head_bytes, rows.dtype}; }

// A part that saw no key may hold anything.
FA_FUSED float weighted(float value, float weight) { return weight == 0.f ? 0.f : value * weight; }

FA_FUSED Weights weights_of(const Merge& call, Place at, const LogSum& whole) {
  return {weight_of(call.lse_of(0, at), whole), weight_of(call.lse_of(1, at), whole)};
}

template <DType kDType>
__global__ __launch_bounds__(kMostThreads) void tiled_merge_kernel(const Tiling tiling, MergeForward call) {
  call.parts = 2;
  const MergeTile tile(tiling, blockIdx.x);
  Word128 outs[2][kPasses];
  FA_EACH (part, 2) tile.load(as_matrix(call.outs[part]), outs[part]);
  const OwnRow own = tile.own_row();
  tile.share(own, [&] {
    const Place at = call.place_of(own.row);
    const LogSum whole = call.sum_of_parts(at);
    const Weights weights = weights_of(call, at, whole);
    return call.lse.value(at) = whole.lse(), weights;
  });
  __syncthreads();
  tile.store<kDType>(call.out, [&](int pass) {
    const Weights weights = tile.values(pass);
    Pack out{};
    FA_EACH (part, 2)
      FA_EACH (j, kPack) out[j] += weighted(widen_pack<kDType>(outs[part][pass])[j], weights.of[part]);
    return out;
  });
}

template <DType kDType>
__global__ __launch_bounds__(kBackwardThreads) void tiled_merge_backward_kernel(const Tiling tiling,
                                                                                MergeBackward call) {
  call.parts = 2;
  const MergeTile tile(tiling, blockIdx.x);
  Word128 outs[2][kPasses], douts[kPasses];
  tile.load(as_matrix(call.dout), douts);
  FA_EACH (part, 2) tile.load(as_matrix(call.outs[part]), outs[part]);
  const OwnRow own = tile.own_row();
  const Place at = call.place_of(own.present ? own.row : 0);
  Weights weights{};
  float dlse = 0.f;
  if (own.leads) dlse = call.dlse_of(at), weights = weights_of(call, at, call.sum_of_parts(at));
  FA_EACH (pass, kPasses) {
    const Pack dout = widen_pack<kDType>(tile.filled(douts[pass]));
    const Pack first = widen_pack<kDType>(tile.filled(outs[0][pass])),
               second = widen_pack<kDType>(tile.filled(outs[1][pass]));
    SumPair dots{-0.f, -0.f};
    FA_EACH (j, kPack) dots.merge({first[j] * dout[j], second[j] * dout[j]});
    tile.put(pass, dots);
  }
  tile.share(own, [&] { return weights; });
  __syncthreads();

  FA_EACH (part, 2) {
    tile.store<kDType>(call.douts[part], [&](int pass) {
      Pack gradient = widen_pack<kDType>(douts[pass]);
      FA_EACH (j, kPack) gradient[j] = weighted(gradient[j], tile.values(pass).of[part]);
      return gradient;
    });
  }
  if (!tile.warp_has_turn(0)) return;
  const auto [first_dot, second_dot] = tile.merge_pieces(own, [](const SumPair& piece) { return piece; });
  if (!own.leads) return;
  const float mean_dot = weighted(first_dot, weights.of[0]) + weighted(second_dot, weights.of[1]);
  call.finish(0, at, weights.of[0], first_dot, mean_dot, dlse);
  call.finish(1, at, weights.of[1], second_dot, mean_dot, dlse);
}

bool suits(const Merge& call, const Matrix& matrix) {
  return is_tileable(matrix, call.outs[0].dtype, call.rows, call.width);
}

bool suits(const Merge& call, const HeadRows& rows) {
  const int64_t token_bytes = call.heads.value * rows.head_bytes;
  const bool one_sequence = call.rows == call.heads.value * call.tokens.value;
  return rows.token_bytes == token_bytes && (one_sequence || rows.batch_bytes == call.tokens.value * token_bytes) &&
         suits(call, as_matrix(rows));
}

template <class... Rows>
bool all_suit(const Merge& call, const Rows&... rows) {
  const bool one_chunk = call.width <= (kMostTileThreads - 1) * kPack;
  return call.parts == 2 && one_chunk && suits(call, call.outs[0]) && suits(call, call.outs[1]) &&
         (suits(call, rows) && ...);
}

}  // namespace

bool run_tiled(const MergeForward& call, const Launch& launch) {
  if (!all_suit(call, call.out)) return false;
  const Tiling tiling = Tiling::once(call.rows, call.width, kPasses, kMostThreads);
  const auto kernel =
      call.out.dtype == DType::kBf16 ? tiled_merge_kernel<DType::kBf16> : tiled_merge_kernel<DType::kFp16>;
  launch_tiled("merging attention", kernel, tiling, MergeTile::shared_bytes(tiling), launch, call);
  return true;
}

bool run_tiled(const MergeBackward& call, const Launch& launch) {
  if (!all_suit(call, call.dout, call.douts[0], call.douts[1])) return false;
  const Tiling tiling = Tiling::once(call.rows, call.width, kPasses, kBackwardThreads);
  const auto kernel = call.dout.dtype == DType::kBf16 ? tiled_merge_backward_kernel<DType::kBf16>
                                                      : tiled_merge_backward_kernel<DType::kFp16>;
  launch_tiled("merging attention", kernel, tiling, MergeTile::shared_bytes(tiling), launch, call);
  return true;
}

}  // namespace fa::portable
