// The blocks that the device holds share the tiles. A thread's columns never change, so its sums for the gradients of
// the weight and the bias stay in registers.
#include "portable/fused/norm.cuh"
#include "portable/fused/norm_parameters.h"
#include "portable/fused/tiled/shared_rows.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kPasses = 4, kResidentThreads = 2 * kMostTileThreads;

struct Held {
  Word128 total[kPasses], dout[kPasses];
  RowStatistics statistics;  // in a row's leader
};

struct alignas(16) RowTerms {
  float mean, rstd;
  float mean_dunit, mean_product;  // as through_norm() takes them
};

// The sums are those of the normalised row's gradient, and of that times the row itself.
using NormTile = Tile<kPasses, RowTerms, SumPair>;

// Adds up the threads' sums that belong to the same column, into the block's `row` of sums.
FA_FUSED void store_block_sums(const NormTile& tile, int chunk, const Pack& sums, float* row) {
  const int span = tile.tiling.lanes.value * kPack, begin = chunk * span - tile.phase_of(0);
  __syncthreads();
  FA_EACH (j, kPack) tile.scratch()[threadIdx.x * kPack + j] = sums[j];
  __syncthreads();
#pragma unroll 1
  for (int column = max_of(begin, 0) + threadIdx.x; column < min_of(begin + span, tile.tiling.width);
       column += tile.tiling.threads) {
    float total = 0.f;
#pragma unroll 1
    for (int team = 0; team < tile.tiling.pass_rows.value; ++team)
      total += tile.scratch()[(team - chunk) * span + tile.phase_of(team) + column];
    row[column] = total;
  }
}

template <DType kDType, bool kShared>
__global__ __launch_bounds__(kResidentThreads) void tiled_norm_backward_kernel(Tiling tiling, const NormBackward call,
                                                                               const Exchange<SumPair> exchange,
                                                                               const BlockSums block_sums) {
  if (kShared) tiling.take_chunks(kPasses);
  const int number = tiling.chunks.quotient(blockIdx.x), chunk = tiling.chunks.remainder(blockIdx.x);
  NormTile tile(tiling, number, chunk);
  Held held;
  Pack weight, dweight{}, dbias{};
  // Blocks that share rows have longer steps, and so less time for their loads.
  constexpr bool kReadsAhead = kShared && kCanReadAhead;
  const ReadAhead ahead(tile.spare_words() + kChunkLanes * sizeof(Held) / sizeof(Word128), threadIdx.x, kChunkLanes);
  const auto start = [&](Step step) {
    held.statistics = tile.leads_row() ? call.statistics[tile.own_row()] : RowStatistics{};
    if (kReadsAhead && step.follows) {
      ahead.wait();
      FA_EACH (pass, kPasses)
        held.total[pass] = ahead.read<Word128>(pass), held.dout[pass] = ahead.read<Word128>(kPasses + pass);
    } else {
      tile.load(call.total, held.total), tile.load(call.dout[0], held.dout);
    }
    if (!kReadsAhead) {
      tile.prefetch_next(call.total), tile.prefetch_next(call.dout[0]);
    } else if (step.leads_on) {
      tile.read_next_ahead(call.total, ahead, 0), tile.read_next_ahead(call.dout[0], ahead, kPasses);
      ahead.commit();
    }
    if (!step.follows) {
      weight = tile.load_parameter(call.weight[0]).widen(call.weight[0].dtype);
      FA_EACH (j, kPack) weight[j] += call.weight_offset;
    }
    FA_EACH (pass, kPasses) {
      const Pack total = widen_pack<kDType>(tile.filled(held.total[pass])),
                 dout = widen_pack<kDType>(tile.filled(held.dout[pass]));
      SumPair piece{-0.f, -0.f};
      FA_EACH (j, kPack) piece.merge({dout[j] * weight[j], dout[j] * weight[j] * total[j]});
      tile.put(pass, piece);
    }
  };
  const auto finish = [&](const SumPair& sums) {
    tile.share([&](int) {
      const auto [mean, rstd] = held.statistics;
      return RowTerms{mean, rstd, call.rms ? 0.f : sums.first * call.inverse_width,
                      (sums.second - mean * sums.first) * rstd * call.inverse_width};
    });
    tile.store<kDType, !kShared>(call.dx[0], [&](int pass) {
      const auto [mean, rstd, mean_dunit, mean_product] = tile.values(pass);
      const Pack total = widen_pack<kDType>(held.total[pass]), dout = widen_pack<kDType>(held.dout[pass]);
      Pack dx;
      FA_EACH (j, kPack) {
        const float unit = total[j] * rstd - mean * rstd;
        dweight[j] += dout[j] * unit, dbias[j] += dout[j];
        dx[j] = through_norm(unit, dout[j] * weight[j], mean_dunit, mean_product, rstd);
      }
      return dx;
    });
  };
  if constexpr (kShared) {
    walk_shared_rows(tile, exchange, held, start, finish);
    ahead.wait();
  } else {
#pragma unroll 1
    for (Step step{false, true}; tile.has_rows(); tile.move(1), step.follows = true)
      start(step), finish(tile.merge_pieces());
  }
  if (block_sums.of[0]) store_block_sums(tile, chunk, dweight, block_sums.of[0] + int64_t{number} * call.width);
  if (block_sums.of[1]) store_block_sums(tile, chunk, dbias, block_sums.of[1] + int64_t{number} * call.width);
}

// Teams are quicker where their lanes fill whole warps, and as long as one block holds a row well.
bool suits(int width) {
  if (width < 1024) return width % 128 != 0;
  return width > (width % kPack == 0 ? 16384 : 8192);
}

template <DType kDType>
auto kernel_of(bool shared) {
  return shared ? tiled_norm_backward_kernel<kDType, true> : tiled_norm_backward_kernel<kDType, false>;
}

}  // namespace

bool run_tiled(const NormBackward& call, const Launch& launch) {
  const DType dtype = call.total.dtype;
  if (!suits(call.width) || !is_plain(call) || call.dtotal) return false;
  for (const Matrix& matrix : {call.total, call.dout[0], call.dx[0]}) {
    if (!is_tileable(matrix, dtype, call.rows, call.width)) return false;
  }
  Tiling tiling(call.rows, call.width, kPasses, kResidentThreads);
  if (!tiling.make_persistent(launch)) return false;
  const bool shared = tiling.chunks.value > 1;
  const auto kernel = dtype == DType::kBf16 ? kernel_of<DType::kBf16>(shared) : kernel_of<DType::kFp16>(shared);
  // One tile waits, and another may be read ahead.
  const int spare_bytes = shared ? (1 + kCanReadAhead) * kChunkLanes * sizeof(Held) : 0;
  const BlockSums block_sums(call, tiling.tiles, launch);
  launch_tiled("the norm's backward pass", kernel, tiling, NormTile::shared_bytes(tiling) + spare_bytes, launch, call,
               Exchange<SumPair>(tiling, launch), block_sums);
  block_sums.add_up(call, launch);
  return true;
}

}  // namespace fa::portable
