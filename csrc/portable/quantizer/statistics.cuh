// Sums and largest magnitudes of each channel. A sequence's live rows go to its parts a chunk at a time, so the
// order of every sum follows from that sequence's length alone.
#pragma once

#include "portable/quantizer/patch.cuh"

namespace fa::portable {

constexpr int kChunkRows = 256;
constexpr int kMostParts = 16;
constexpr int kStatisticsThreads = 256;

// Slots for the parts of sequences with up to `rows` rows each, or in all when ragged.
inline TileSlots part_slots(const int32_t* cu_seqlens, int batch, int rows) {
  return {cu_seqlens, batch, cu_seqlens ? rows : min_of(rows, kMostParts * kChunkRows), kChunkRows};
}

FA_QUANTIZER int part_count(const Interval& rows) { return min_of(ceil_div(rows.size(), kChunkRows), kMostParts); }

// Parts lie as [head][channel / kPartFloats][slot][kPartFloats], so that a channel's are a fixed distance apart.
constexpr int kPartFloats = 64;

// For channel threadIdx.x.
FA_QUANTIZER float* part_at(const Statistic& statistic, int width, int head, uint32_t slot) {
  const uint32_t slots = with_known_size<kChunkRows>(statistic.slots).count();
  const uint32_t strip = head * (width / kPartFloats) + threadIdx.x / kPartFloats;
  return statistic.parts + (uint64_t{strip} * slots + slot) * kPartFloats + threadIdx.x % kPartFloats;
}

FA_QUANTIZER void gather_part(const Quantizer& quantizer, const Sweep& sweep) {
  __shared__ FourFloats shared[kStatisticsThreads * kPatchChannels / 4];
  const Problem& problem = quantizer.problem;
  const BlockPlace block(sweep, 1);
  const Sweep::Stretch& stretch = sweep.stretches[block.operand];
  const Work work(quantizer, with_known_size<kChunkRows>(stretch.slots), block);
  const Interval live = work.live_rows(problem);
  if (!work.wanted || work.tile >= part_count(live)) return;

  const PatchPlace place(quantizer.width);
  const int groups = kStatisticsThreads / place.lanes;
  const bool amax = work.operand == kValues;
  ChannelFloats totals{};
  for (int chunk = live.begin + work.tile * kChunkRows; chunk < live.end; chunk += kMostParts * kChunkRows) {
#pragma unroll 1
    for (int first = chunk; first < min_of(chunk + kChunkRows, live.end); first += groups * kPatchRows) {
      const PatchRows rows(problem, work, stretch.source, place,
                           [&](int i) { return first + place.group * kPatchRows + i; });
      Patch patch;
      patch.load<true>(rows);
      if (amax) {
        Patch::for_each(
            [&](int row, int i) { totals.value[i] = larger_magnitude(totals.value[i], patch.value[row][i]); });
      } else {
        Patch::for_each([&](int row, int i) { totals.value[i] += patch.value[row][i]; });
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kPatchChannels; i += 4) {
    const float* four = totals.value + i;
    shared[swizzle((threadIdx.x * kPatchChannels + i) / 4)] = {{four[0], four[1], four[2], four[3]}};
  }
  __syncthreads();
  const int channel = threadIdx.x;
  if (channel >= quantizer.width) return;
  float total = 0.f;
#pragma unroll 4
  for (int group = 0; group < groups; ++group) {
    const float value = shared[swizzle((group * quantizer.width + channel) / 4)].value[channel % 4];
    total = amax ? larger_magnitude(total, value) : total + value;
  }
  const Statistic& statistic = amax ? quantizer.v_amax : work.operand == kKeys ? quantizer.k_sum : quantizer.q_sum;
  *part_at(statistic, quantizer.width, work.head, work.slot) = total;
}

// The parts of channel threadIdx.x. Loading and combining are apart, so that other loads can fly at the same time.
struct Parts {
  float value[kMostParts];
  int rows;

  FA_QUANTIZER Parts(const Statistic& statistic, const Interval& live, int sequence, int head, int width)
      : rows(live.size()) {
    const int count = statistic.parts ? part_count(live) : 0;
    const float* first =
        part_at(statistic, width, head, with_known_size<kChunkRows>(statistic.slots).first_slot(sequence));
#pragma unroll
    for (int part = 0; part < kMostParts; ++part) value[part] = part < count ? first[part * kPartFloats] : 0.f;
  }

  FA_QUANTIZER float mean() const {
    float sum = value[0];
#pragma unroll
    for (int part = 1; part < kMostParts; ++part) sum += value[part];
    return sum / static_cast<float>(max_of(rows, 1));
  }

  // Magnitudes are in the order of their bits, with NaN last. Counting up, clang would wait for each load in turn.
  FA_QUANTIZER float amax() const {
    uint32_t bits = 0;
#pragma unroll
    for (int part = kMostParts - 1; part >= 0; --part) bits = max_of(bits, bit_cast<uint32_t>(value[part]));
    return bit_cast<float>(bits);
  }
};

// Of K or V, for the KV head that goes with the work's head. Zeros if the statistic was not gathered.
FA_QUANTIZER Parts key_parts(const Quantizer& quantizer, const Statistic& statistic, const Work& work) {
  const Problem& problem = quantizer.problem;
  const int head = work.on_keys() ? work.head : quantizer.group.quotient(work.head);
  return {statistic, visible_keys(problem.window, work.sequence), work.sequence.index, head, quantizer.width};
}

FA_QUANTIZER Parts query_parts(const Quantizer& quantizer, const Sequence& sequence, int head) {
  return {quantizer.q_sum, {0, sequence.len_q}, sequence.index, head, quantizer.width};
}

}  // namespace fa::portable
