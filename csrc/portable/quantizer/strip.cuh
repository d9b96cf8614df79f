// NVIDIA's way to quantize 16-bit rows of Q and K at width 128. A patch's rotation is bound by instruction issue; here
// the tensor cores make four of the seven butterflies, and the rest need no exchange between lanes.
//
// A warp holds a strip of 16 rows. Lane l has the rows l / 4 and l / 4 + 8, and of each run of 32 channels the 8 from
// 8 * (l % 4) on.
#pragma once

#include "nvidia/common/ptx.cuh"
#include "portable/quantizer/statistics.cuh"
#include "portable/quantizer/tile.cuh"

namespace fa::portable {

constexpr int kStripWidth = 128, kStripRows = 16;
constexpr int kRunChannels = 32, kRuns = kStripWidth / kRunChannels, kPieceChannels = 8;

FA_QUANTIZER int piece_in_run() { return threadIdx.x % 4; }
// Within the block's tile.
FA_QUANTIZER int strip_row(int half) { return threadIdx.x / 32 * kStripRows + threadIdx.x % 32 / 4 + 8 * half; }

struct RawStrip {
  FourWords piece[2][kRuns];
  bool live[2];

  FA_QUANTIZER RawStrip(const Problem& problem, const Work& work, const Source& source, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + strip_row(half);
      live[half] = work.live_rows(problem).contains(row);
      const auto* start = reinterpret_cast<const FourWords*>(work.row_in(problem, source, row, live[half]));
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int number = 4 * run + piece_in_run();
        piece[half][run] = load_or_zeros(start + number, live[half] & (kPieceChannels * number < source.channels), {});
      }
    }
  }
};

// The statistic of channel threadIdx.x, after the signs and the butterflies within its run.
FA_QUANTIZER float rotated_within_run(float statistic) {
  if (rotation_negates(threadIdx.x)) statistic = -statistic;
#pragma unroll
  for (int distance = 1; distance < kRunChannels; distance *= 2) {
    statistic = fmaf(statistic, threadIdx.x & distance ? -1.f : 1.f, from_lane_xor(statistic, distance));
  }
  return statistic;
}

struct Strip {
  float value[2][kRuns][kPieceChannels];

  template <class Body>
  FA_QUANTIZER static void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns * kPieceChannels; ++i) body(i % 2, i / 2 / kPieceChannels, i / 2 % kPieceChannels);
  }

  FA_QUANTIZER static void butterfly(float& low, float& high) {
    const float sum = low + high;
    high = low - high;
    low = sum;
  }

  // An MMA takes two words of each piece, so its 16 terms differ in bits 0, 1, 3 and 4 of their channel.
  template <DType kDType>
  FA_QUANTIZER void rotate_within_runs(const RawStrip& raw) {
    constexpr uint32_t kSigns = 0x80008000u, kOnes = kDType == DType::kBf16 ? 0x3f803f80u : 0x3c003c00u;
    const uint32_t column = threadIdx.x % 32 / 4;
    const uint32_t hadamard = kOnes ^ (__popc(piece_in_run() & column / 2) % 2 ? kSigns : 0u) ^ column << 31;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t bits = rotation_signs(run) >> kPieceChannels * piece_in_run();
      const uint32_t pairs = (bits & 0x55) | (bits & 0xaa) << 15;
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const uint32_t *upper = raw.piece[0][run].value + word, *lower = raw.piece[1][run].value + word;
        const auto signed_terms = [&](int i) { return hadamard ^ (pairs << (15 - 2 * (word + i)) & kSigns); };
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          nvidia::Accumulator sums{};
          nvidia::mma<kDType>(sums, {{upper[0], lower[0], upper[1], lower[1]}}, signed_terms(0),
                              signed_terms(1) ^ i * kSigns);
#pragma unroll
          for (int j = 0; j < 4; ++j) value[j / 2][run][2 * (word + i) + j % 2] = sums.value[j];
        }
      }
    }
    for_each([&](int half, int run, int i) {
      if (i < 4) butterfly(value[half][run][i], value[half][run][i + 4]);
    });
  }

  FA_QUANTIZER void rotate_across_runs() {
#pragma unroll
    for (int distance = 1; distance < kRuns; distance *= 2) {
      for_each([&](int half, int run, int i) {
        if (!(run & distance)) butterfly(value[half][run][i], value[half][run | distance][i]);
      });
    }
  }
};

// The strip and the means of K are rotated within their runs.
template <Scheme kScheme, bool kOfKeys, class TakeTerms>
FA_QUANTIZER void quantize_strip(const QuantizedOperand& target, const Tile& tile, Strip& strip, const bool (&live)[2],
                                 const Several<float, kPieceChannels>* means, FourFloats& of_warps,
                                 TakeTerms take_terms) {
  float shifts[2] = {};
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const auto mean = means[4 * run + piece_in_run()];
#pragma unroll
    for (int i = 0; i < 2 * kPieceChannels; ++i) {
      float& value = strip.value[i % 2][run][i / 2];
      if (kOfKeys) value = fmaf(live[i % 2] ? -1.f : 0.f, mean.value[i / 2], value);
      if (!kOfKeys) shifts[i % 2] = fmaf(value, mean.value[i / 2], shifts[i % 2]);
    }
  }
  strip.rotate_across_runs();

  float amax[2] = {};
  Strip::for_each(
      [&](int half, int run, int i) { amax[half] = larger_magnitude(amax[half], strip.value[half][run][i]); });
  if (kOfKeys || kScheme == Scheme::kFp8) {
    of_warps.value[threadIdx.x / 32] = largest_of_lanes<32>(larger_magnitude(amax[0], amax[1]));
    __syncthreads();
    for (const float of_warp : FourFloats(of_warps).value) amax[0] = larger_magnitude(amax[0], of_warp);
    amax[1] = amax[0];
  } else {
    for (float& of_row : amax) of_row = largest_of_lanes<4>(of_row);
  }

  constexpr float kNorm = rotation_norm(kStripWidth);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RotatedScale rotated = RotatedScale::of(kScheme, amax[half], kNorm);
    auto* pieces = reinterpret_cast<Several<uint32_t, 2>*>(target.at(tile.head, tile.operand_row + strip_row(half))) +
                   piece_in_run();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto word = [&](int i) {
        const float* four = strip.value[half][run] + 4 * i;
        return kScheme == Scheme::kFp8 ? fp8_word(four, rotated.factor) : int8_word(four, rotated.factor);
      };
      pieces[4 * run] = {{word(0), word(1)}};
    }
    if (half == 0) tile.store_scale(target, kOfKeys || kScheme == Scheme::kFp8 ? rotated.scale : 1.f);
    if (kOfKeys) continue;
    const float shift = nvidia::quad_sum(shifts[half]);
    if (piece_in_run() == 0) take_terms(tile, strip_row(half), QueryTerms{rotated.scale, shift});
  }
}

// Quantizes both tiles of a slot. The second is loaded while the first is rounded. For each query, one lane calls
// take_terms(its tile, its row there, its terms).
template <DType kDType, Scheme kScheme, bool kOfKeys, class TakeTerms>
FA_QUANTIZER void quantize_strips(const Quantizer& quantizer, const Source& source, const QuantizedOperand& target,
                                  const Work& work, Tile tile, TakeTerms take_terms) {
  __shared__ Several<float, kPieceChannels> means[kStripWidth / kPieceChannels];
  __shared__ FourFloats of_warps[kTilesPerSlot];
  RawStrip raw(quantizer.problem, work, source, tile.first_row);
  // The butterflies multiply a dot product by the length of a run.
  const float mean = key_parts(quantizer, quantizer.k_sum, work).mean() * (kOfKeys ? 1.f : 1.f / kRunChannels);
  means[threadIdx.x / kPieceChannels].value[threadIdx.x % kPieceChannels] = rotated_within_run(mean);
  __syncthreads();
#pragma unroll
  for (int within = 0; within < kTilesPerSlot; ++within) {
    Strip strip;
    strip.rotate_within_runs<kDType>(raw);
    const bool live[2] = {raw.live[0], raw.live[1]};
    if (within + 1 < kTilesPerSlot) raw = {quantizer.problem, work, source, tile.first_row + kScaleRows};
    quantize_strip<kScheme, kOfKeys>(target, tile, strip, live, means, of_warps[within], take_terms);
    tile.first_row += kScaleRows;
    tile.operand_row += kScaleRows;
  }
}

}  // namespace fa::portable
