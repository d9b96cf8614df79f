// A thread's columns never change, so its sums for the gradients of the weight and the bias stay in registers.
#include "portable/fused/norm.cuh"
#include "portable/fused/norm_parameters.h"
#include "portable/fused/tiled/chunks.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kPasses = 4;

struct alignas(16) RowTerms {
  float mean, rstd;
  float mean_dunit, mean_product;  // as through_norm() takes them
};

// The sums are those of the normalised row's gradient, and of that times the row itself.
using NormTile = Tile<kPasses, RowTerms, SumPair>;

// Adds up the threads' sums that belong to the same column, into the block's `row` of sums.
FA_FUSED void store_block_sums(const NormTile& tile, const Pack& sums, float* row) {
  const int span = tile.tiling.lanes.value * kPack;
  float* scratch = reinterpret_cast<float*>(tile.shared_memory());
  __syncthreads();
  FA_EACH (j, kPack) scratch[tile.thread() * kPack + j] = sums[j];
  __syncthreads();
#pragma unroll 1
  for (int column = tile.thread(); column < tile.tiling.width; column += tile.tiling.threads) {
    float total = 0.f;
#pragma unroll 1
    for (int team = 0; team < tile.tiling.pass_rows.value; ++team)
      total += scratch[team * span + tile.phase_of(team) + column];
    row[column] = total;
  }
}

template <DType kDType, bool kChunked>
class BackwardOp {
 public:
  using Tile = NormTile;
  using Packs = HeldPacks<2, kPasses>;  // of the total and of dout

  Pack gradients[2] = {};  // of the weight and of the bias

  FA_FUSED BackwardOp(const NormBackward& call, const NormTile& tile) : call_(call) {
    weight_ = tile.load_parameter(call.weight[0]).widen(call.weight[0].dtype);
    FA_EACH (j, kPack) weight_[j] += call.weight_offset;
    weight_.fill_outside(tile.slot(), 0.f);
  }

  FA_FUSED Packs load(const NormTile& tile) const {
    Packs packs;
    return tile.load_ahead(call_.total, packs.of[0]), tile.load_ahead(call_.dout[0], packs.of[1]), packs;
  }
  FA_FUSED RowStatistics load_row(const OwnRow& own) const {
    return own.leads ? call_.statistics[own.row] : RowStatistics{};
  }

  FA_FUSED void put(const NormTile& tile, const Packs& packs) const {
    FA_EACH (pass, kPasses) {
      const Pack total = widen_pack<kDType>(packs.of[0][pass]), dout = widen_pack<kDType>(packs.of[1][pass]);
      SumPair piece{-0.f, -0.f};
      FA_EACH (j, kPack) piece.merge({dout[j] * weight_[j], dout[j] * weight_[j] * total[j]});
      tile.put(pass, piece);
    }
  }

  FA_FUSED SumPair sum(const NormTile& tile, const OwnRow& own) const {
    return tile.merge_pieces(own, [](const SumPair& piece) { return piece; });
  }

  FA_FUSED SumPair combine(const NormTile& tile, Exchange::Readings& readings) const {
    SumPair sums;
    readings.for_each([&](int, SumPair own) { sums.merge(own); });
    return tile.merge_lanes(sums);
  }

  FA_FUSED RowTerms find(const OwnRow&, RowStatistics statistics, const SumPair& sums) const {
    const auto [mean, rstd] = statistics;
    return {mean, rstd, call_.rms ? 0.f : sums.first * call_.inverse_width,
            (sums.second - mean * sums.first) * rstd * call_.inverse_width};
  }

  FA_FUSED void write(const NormTile& tile, const Packs& packs) {
    tile.store<kDType, !kChunked>(call_.dx[0], [&](int pass) {
      const auto [mean, rstd, mean_dunit, mean_product] = tile.values(pass);
      const Pack total = widen_pack<kDType>(recomputed(packs.of[0][pass]));
      const Pack dout = widen_pack<kDType>(recomputed(packs.of[1][pass]));
      Pack dx;
      FA_EACH (j, kPack) {
        const float unit = total[j] * rstd - mean * rstd;
        gradients[0][j] += dout[j] * unit, gradients[1][j] += dout[j];
        dx[j] = through_norm(unit, dout[j] * weight_[j], mean_dunit, mean_product, rstd);
      }
      return dx;
    });
  }

 private:
  const NormBackward& call_;
  Pack weight_;
};

template <DType kDType>
__global__ __launch_bounds__(kPersistentThreads, 1) void tiled_norm_backward_kernel(const Tiling tiling,
                                                                                    const NormBackward call,
                                                                                    const BlockSums block_sums) {
  NormTile tile(tiling, blockIdx.x);
  BackwardOp<kDType, false> op(call, tile);
  walk_whole_rows(tile, op);
  FA_EACH (parameter, 2) {
    if (float* sums = block_sums.of[parameter])
      store_block_sums(tile, op.gradients[parameter], sums + int64_t{blockIdx.x} * call.width);
  }
}

template <DType kDType>
__global__ __launch_bounds__(kPersistentThreads,
                             1) void chunked_norm_backward_kernel(const Tiling tiling, const Exchange exchange,
                                                                  const NormBackward call, const BlockSums block_sums) {
  const auto store_sums = [&](const NormTile& tile, const auto& op) {
    const int64_t first = int64_t{tiling.chunks.quotient(blockIdx.x)} * call.width + tile.slot().column;
    FA_EACH (parameter, 2) {
      FA_EACH (j, kPack)
        if (block_sums.of[parameter] && tile.slot().live() >> j & 1)
          block_sums.of[parameter][first + j] = op.gradients[parameter][j];
    }
  };
  walk_chunks<BackwardOp<kDType, true>>(tiling, exchange, call, store_sums);
}

template <DType kDType>
bool run_as(const NormBackward& call, const Launch& launch) {
  using ChunkedOp = BackwardOp<kDType, true>;
  constexpr const char* kWhat = "the norm's backward pass";
  const bool whole = packs_of_row(call.width) <= kPersistentThreads;
  const auto tiling = whole ? tiling_of_whole_rows(call.rows, call.width, kPasses, launch)
                            : tiling_of_chunks<ChunkedOp>(call.rows, call.width, kPersistentThreads, launch);
  if (!tiling) return false;
  const BlockSums sums(call, tiling->tiles, launch);
  if (whole) {
    launch_tiled(kWhat, tiled_norm_backward_kernel<kDType>, *tiling, NormTile::shared_bytes(*tiling), launch, call,
                 sums);
  } else {
    launch_chunks<chunked_norm_backward_kernel<kDType>, ChunkedOp>(kWhat, *tiling, launch, call, sums);
  }
  sums.add_up(call, launch);
  return true;
}

// A row that is too wide for one tile goes to a team if one can hold it, which takes fewer launches than chunks.
bool suits(const NormBackward& call) {
  return call.width % kPack != 0 || call.width <= kPersistentThreads * kPack ||
         call.width > (call.dparameters[1] ? 8192 : 16384);
}

}  // namespace

bool run_tiled(const NormBackward& call, const Launch& launch) {
  const DType dtype = call.total.dtype;
  if (!suits(call) || !is_plain(call) || call.dtotal) return false;
  for (const Matrix& matrix : {call.total, call.dout[0], call.dx[0]}) {
    if (!is_tileable(matrix, dtype, call.rows, call.width)) return false;
  }
  return dtype == DType::kBf16 ? run_as<DType::kBf16>(call, launch) : run_as<DType::kFp16>(call, launch);
}

}  // namespace fa::portable
