// A thread's columns never change, so its weights stay in registers.
//
// Squares about zero would lose the variance of a row whose mean is large. So each pack, and then each chunk, has its
// own mean, and its squares about that.
#include "portable/fused/norm.cuh"
#include "portable/fused/tiled/chunks.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

// Fewer than whole rows have, for more registers.
constexpr int kChunkThreads = 384;

struct Moments {
  float count = 0.f, mean = 0.f, squares = 0.f;

  // The sums of the elements' distances from `center`, and of their squares.
  FA_FUSED SumPair about(float center) const {
    const float distance = count * (mean - center);
    return {distance, squares + distance * (mean - center)};
  }
};

// The inverse, as (mean, squares).
FA_FUSED SumPair about_mean(const SumPair& sums, float center, float inverse_count) {
  const float shift = sums.first * inverse_count;
  return {center + shift, sums.second - shift * sums.first};
}

template <DType kDType, bool kChunked>
class ForwardOp {
  struct NoInput {};

 public:
  static constexpr int kPasses = kChunked ? 8 : 6;
  using Tile = portable::Tile<kPasses, RowStatistics, Moments>;
  using Packs = HeldPacks<1, kPasses>;

  FA_FUSED ForwardOp(const NormForward& call, const Tile& tile) : call_(call), first_chunk_(tile.chunk() == 0) {
    weight_ = tile.load_parameter(call.weight[0]).widen(call.weight[0].dtype);
    if (call.bias[0]) bias_ = tile.load_parameter(call.bias[0]).widen(call.bias[0].dtype);
    FA_EACH (j, kPack) weight_[j] += call.weight_offset, live_[j] = tile.slot().live() >> j & 1;
    count_ = __popc(tile.slot().live()), inverse_count_ = fast_reciprocal(fmaxf(count_, 1.f));
  }

  FA_FUSED Packs load(const Tile& tile) const {
    Packs packs;
    return tile.load_ahead(call_.x[0], packs.of[0]), packs;
  }
  FA_FUSED NoInput load_row(const OwnRow&) const { return {}; }

  FA_FUSED void put(const Tile& tile, const Packs& packs) const {
    FA_EACH (pass, kPasses) {
      const Pack x = widen_pack<kDType>(packs.of[0][pass]);
      float sum = -0.f, squares = -0.f;
      FA_EACH (j, kPack) sum += x[j];
      const float mean = call_.rms ? 0.f : sum * inverse_count_;
      FA_EACH (j, kPack) squares += (x[j] - mean * live_[j]) * (x[j] - mean * live_[j]);
      tile.put(pass, {count_, mean, squares});
    }
  }

  // The center is the mean of the second pack, as the first may hold a single element.
  FA_FUSED SumPair sum(const Tile& tile, const OwnRow& own) const {
    const float center = own.present ? tile.piece(own, 1).mean : 0.f;
    const SumPair sums = tile.merge_pieces(own, [&](const Moments& piece) { return piece.about(center); });
    return about_mean(sums, center,
                      kChunked ? fast_reciprocal(max_of(tile.elements_of(tile.chunk()), 1)) : call_.inverse_width);
  }

  // The center is the mean of the first chunk.
  FA_FUSED SumPair combine(const Tile& tile, Exchange::Readings& readings) const {
    const float center = tile.from_leader(readings.sums[0].first);
    SumPair sums;
    readings.for_each([&](int chunk, SumPair own) {
      sums.merge(Moments{static_cast<float>(tile.elements_of(chunk)), own.first, own.second}.about(center));
    });
    return about_mean(tile.merge_lanes(sums), center, call_.inverse_width);
  }

  FA_FUSED RowStatistics find(const OwnRow& own, NoInput, const SumPair& sums) const {
    const RowStatistics statistics{sums.first, inverse_sqrt(sums.second * call_.inverse_width + call_.eps)};
    if (first_chunk_) call_.statistics[own.row] = statistics;
    return statistics;
  }

  FA_FUSED void write(const Tile& tile, const Packs& packs) const {
    tile.template store<kDType, !kChunked>(call_.out[0], [&](int pass) {
      const auto [mean, rstd] = tile.values(pass);
      Pack out = widen_pack<kDType>(recomputed(packs.of[0][pass]));
      FA_EACH (j, kPack) out[j] = weight_[j] * ((out[j] - mean) * rstd) + bias_[j];
      return out;
    });
  }

 private:
  const NormForward& call_;
  const bool first_chunk_;
  Pack weight_, bias_{};
  Pack live_;  // 1 inside the row, and 0 outside
  float count_, inverse_count_;
};

template <DType kDType>
__global__ __launch_bounds__(kPersistentThreads, 1) void tiled_norm_kernel(const Tiling tiling,
                                                                           const NormForward call) {
  using Op = ForwardOp<kDType, false>;
  typename Op::Tile tile(tiling, blockIdx.x);
  Op op(call, tile);
  walk_whole_rows(tile, op);
}

template <DType kDType>
__global__ __launch_bounds__(kChunkThreads, 1) void chunked_norm_kernel(const Tiling tiling, const Exchange exchange,
                                                                        const NormForward call) {
  walk_chunks<ForwardOp<kDType, true>>(tiling, exchange, call, [](auto&&...) {});
}

template <DType kDType>
bool run_as(const NormForward& call, const Launch& launch) {
  if (packs_of_row(call.width) <= kPersistentThreads) {
    using Tile = typename ForwardOp<kDType, false>::Tile;
    const Tiling tiling = tiling_of_whole_rows(call.rows, call.width, Tile::kPasses, launch);
    launch_tiled("the norm", tiled_norm_kernel<kDType>, tiling, Tile::shared_bytes(tiling), launch, call);
    return true;
  }
  using Op = ForwardOp<kDType, true>;
  const auto tiling = tiling_of_chunks<Op>(call.rows, call.width, kChunkThreads, launch);
  if (tiling) launch_chunks<chunked_norm_kernel<kDType>, Op>("the norm", *tiling, launch, call);
  return tiling.has_value();
}

// By measurement. Teams need rows that fill their warps, and weights that stay in cache, which an odd width has in
// eight phases. Tiles are slow where a row takes just over half of a multiprocessor's threads.
bool suits(const NormForward& call) {
  const int width = call.width, half = kPersistentThreads / 2;
  if (width < 512) return width % 128 != 0;
  if (width % kPack == 0) return width > (call.bias[0] ? 16384 : 32768);
  if (!call.bias[0]) return width > 16384;
  return packs_of_row(width) <= half || packs_of_row(width) > half + kWarp;
}

}  // namespace

bool run_tiled(const NormForward& call, const Launch& launch) {
  const DType dtype = call.x[0].dtype;
  const auto tileable = [&](const Matrix& matrix) { return is_tileable(matrix, dtype, call.rows, call.width); };
  if (!suits(call) || !is_plain(call) || !tileable(call.x[0]) || !tileable(call.out[0])) return false;
  return dtype == DType::kBf16 ? run_as<DType::kBf16>(call, launch) : run_as<DType::kFp16>(call, launch);
}

}  // namespace fa::portable
