// The blocks that the device holds share the tiles, and a thread's weights stay in registers.
#include "portable/fused/norm.cuh"
#include "portable/fused/tiled/tile.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kPasses = 8, kResidentThreads = 2 * kMostTileThreads;

// The sums are those of a row's distances from its center, and of their squares. Squares about zero would lose the
// variance of a row whose mean is large, so a layer norm's center is the row's first element.
using NormTile = Tile<kPasses, RowStatistics, SumPair>;

template <DType kDType>
__global__ __launch_bounds__(kResidentThreads) void tiled_norm_kernel(const Tiling tiling, NormForward call) {
  call.x[0].dtype = kDType;
  NormTile tile(tiling, blockIdx.x);
  Pack weight = tile.load_parameter(call.weight[0]).widen(call.weight[0].dtype);
  const Pack bias = call.bias[0] ? tile.load_parameter(call.bias[0]).widen(call.bias[0].dtype) : Pack{};
  FA_EACH (j, kPack) weight[j] += call.weight_offset;
#pragma unroll 1
  for (; tile.has_rows(); tile.move(1)) {
    Word128 xs[kPasses];
    uint32_t centers[kPasses] = {};
    float own_center = 0.f;
    if (!call.rms) {
      FA_EACH (pass, kPasses) centers[pass] = tile.load_first_of_row(call.x[0], pass);
      if (tile.leads_row()) own_center = call.x[0][tile.own_row()].get(0);
    }
    tile.load(call.x[0], xs);
    tile.prefetch_next(call.x[0]);
    FA_EACH (pass, kPasses) {
      const Pack x = widen_pack<kDType>(tile.filled(xs[pass], centers[pass] * 0x10001));
      const float center = widen<kDType>(centers[pass]);
      SumPair piece{-0.f, -0.f};
      FA_EACH (j, kPack) piece.merge({x[j] - center, (x[j] - center) * (x[j] - center)});
      tile.put(pass, piece);
    }

    const SumPair sums = tile.merge_pieces();
    tile.share([&](int row) {
      const float shift = call.rms ? 0.f : sums.first * call.inverse_width;
      const float variance = (sums.second - shift * sums.first) * call.inverse_width;
      return call.statistics[row] = {own_center + shift, inverse_sqrt(variance + call.eps)};
    });

    tile.store<kDType>(call.out[0], [&](int pass) {
      const auto [mean, rstd] = tile.values(pass);
      Pack out = widen_pack<kDType>(xs[pass]);
      FA_EACH (j, kPack) out[j] = weight[j] * ((out[j] - mean) * rstd) + bias[j];
      return out;
    });
  }
}

}  // namespace

bool run_tiled(const NormForward& call, const Launch& launch) {
  const DType dtype = call.x[0].dtype;
  const auto tileable = [&](const Matrix& matrix) { return is_tileable(matrix, dtype, call.rows, call.width); };
  if (!is_narrow_and_odd(call.width) || !is_plain(call) || !tileable(call.x[0]) || !tileable(call.out[0])) return false;
  Tiling tiling(call.rows, call.width, kPasses, kResidentThreads);
  if (!tiling.make_persistent(launch)) return false;
  const auto kernel = dtype == DType::kBf16 ? tiled_norm_kernel<DType::kBf16> : tiled_norm_kernel<DType::kFp16>;
  launch_tiled("the norm", kernel, tiling, NormTile::shared_bytes(tiling), launch, call);
  return true;
}

}  // namespace fa::portable
