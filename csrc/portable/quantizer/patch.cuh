// A thread's share of an operand, 4 rows by 16 channels, in registers. A row's lanes are neighbours in one warp.
#pragma once

#include "portable/quantizer/sweep.cuh"

namespace fa::portable {

constexpr int kPatchRows = 4;
constexpr int kPatchChannels = 16;

using RowFloats = Several<float, kPatchRows>;

// One value for each of a thread's channels.
struct ChannelFloats {
  float value[kPatchChannels];
};

struct PatchPlace {
  int lanes;  // in a row: 4, 8 or 16
  int lane;   // within its rows
  int group;  // of rows, within the block

  // For 4, 8 and 16, lanes / 8 + 2 is the binary logarithm.
  FA_QUANTIZER explicit PatchPlace(int width)
      : lanes(width / kPatchChannels), lane(threadIdx.x & (lanes - 1)), group(threadIdx.x >> (lanes / 8 + 2)) {}

  FA_QUANTIZER int channel() const { return lane * kPatchChannels; }

  template <class Combine>
  FA_QUANTIZER RowFloats over_rows(RowFloats values, Combine combine) const {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (float& value : values.value) value = combine(value, from_lane_xor(value, distance));
    }
    return values;
  }
};

// Where a patch's rows lie in their tensor.
struct PatchRows {
  const uint8_t* start[kPatchRows];  // at the patch's first channel
  bool live[kPatchRows];
  int bytes;  // that the tensor has of each of the patch's rows
  DType dtype;
  const FourWords* readable;  // the tensor's first piece

  // Row i of the patch is row_of(i) of the sequence.
  template <class RowOf>
  FA_QUANTIZER PatchRows(const Problem& problem, const Work& work, const Source& source, const PatchPlace& place,
                         RowOf row_of)
      : bytes(min_of(source.channels - place.channel(), kPatchChannels) * element_bytes(source.dtype)),
        dtype(source.dtype),
        readable(static_cast<const FourWords*>(source.bytes.data)) {
    const Sequence& sequence = work.sequence;
    const Interval rows = work.live_rows(problem);
    const int skipped = place.channel() * element_bytes(dtype);
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) live[i] = rows.contains(row_of(i));
    if (work.on_keys() && problem.geometry.block_table) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        const KeyPlace key = live[i] ? locate_paged_key(problem.geometry, sequence, row_of(i)) : KeyPlace{};
        start[i] = source.bytes.at<const uint8_t>(key.batch, key.row, work.head) + skipped;
      }
    } else {
      const uint8_t* origin = work.origin_in(source) + skipped;
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        start[i] = origin + static_cast<uint32_t>(row_of(i)) * source.bytes.row_stride;
      }
    }
  }

  // One of the 16-byte pieces of the patch's row, or zeros.
  FA_QUANTIZER FourWords load(int row, int piece) const {
    return load_or_zeros(reinterpret_cast<const FourWords*>(start[row]) + piece, live[row] & (16 * piece < bytes),
                         readable);
  }
};

// The block asks for the live ones of `count` rows from `first` on, unless they lie in pages.
FA_QUANTIZER void prefetch_rows(const Problem& problem, const Work& work, const Source& source, int first, int count) {
  if (work.on_keys() && problem.geometry.block_table) return;
  const Interval live = work.live_rows(problem);
  const int row_bytes = source.channels * element_bytes(source.dtype);
#pragma unroll 1
  for (int row = first + threadIdx.x; row < first + count; row += blockDim.x) {
    const uint8_t* start = work.origin_in(source) + static_cast<uint32_t>(row) * source.bytes.row_stride;
#pragma unroll 1
    for (int skipped = 0; live.contains(row) && skipped < row_bytes; skipped += kLineBytes) prefetch(start + skipped);
  }
}

struct Patch {
  float value[kPatchRows][kPatchChannels];

  template <class Body>
  FA_QUANTIZER static void for_each(Body body) {
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
#pragma unroll
      for (int channel = 0; channel < kPatchChannels; ++channel) body(row, channel);
    }
  }

  template <bool kMayBeFp8>
  FA_QUANTIZER void load(const PatchRows& rows) {
    if constexpr (kMayBeFp8) {
      if (rows.dtype == DType::kE4m3) return load_as<DType::kE4m3>(rows);
      if (rows.dtype == DType::kE4m3Fnuz) return load_as<DType::kE4m3Fnuz>(rows);
    }
    if (rows.dtype == DType::kBf16) return load_as<DType::kBf16>(rows);
    if (rows.dtype == DType::kFp16) return load_as<DType::kFp16>(rows);
    load_as<DType::kFp32>(rows);
  }

  FA_QUANTIZER void center(const ChannelFloats& mean, const PatchRows& rows) {
    // The product with 0 or 1 is exact, and costs less than a choice for each value.
    for_each([&](int row, int i) { value[row][i] = fmaf(rows.live[row] ? -1.f : 0.f, mean.value[i], value[row][i]); });
  }

  // Leaves out rotation_norm(), which joins the scale.
  FA_QUANTIZER void rotate(const PatchPlace& place) {
    const uint32_t signs = rotation_signs(place.channel() / 32) >> place.channel() % 32;
    for_each([&](int row, int i) {
      value[row][i] = bit_cast<float>(bit_cast<uint32_t>(value[row][i]) ^ (signs << (31 - i) & 0x80000000u));
    });
#pragma unroll
    for (int distance = 1; distance < kPatchChannels; distance *= 2) {
      for_each([&](int row, int i) {
        if (i & distance) return;
        const float low = value[row][i], high = value[row][i | distance];
        value[row][i] = low + high;
        value[row][i | distance] = low - high;
      });
    }
#pragma unroll 1
    for (int distance = 1; distance < place.lanes; distance *= 2) {
      const float sign = place.lane & distance ? -1.f : 1.f;
      for_each(
          [&](int row, int i) { value[row][i] = fmaf(value[row][i], sign, from_lane_xor(value[row][i], distance)); });
    }
  }

  // Of this thread's channels only.
  FA_QUANTIZER RowFloats amax() const {
    RowFloats amax{};
    for_each([&](int row, int i) { amax.value[row] = larger_magnitude(amax.value[row], value[row][i]); });
    return amax;
  }

  // Of whole rows with the rows of factor(row, channel).
  template <class Factor>
  FA_QUANTIZER RowFloats dot(const PatchPlace& place, Factor factor) const {
    RowFloats sums{};
    for_each([&](int row, int i) { sums.value[row] = fmaf(value[row][i], factor(row, i), sums.value[row]); });
    return place.over_rows(sums, [](float a, float b) { return a + b; });
  }

  FA_QUANTIZER RowFloats dot(const PatchPlace& place, const ChannelFloats& other) const {
    return dot(place, [&](int, int i) { return other.value[i]; });
  }

 private:
  template <DType kDType>
  FA_QUANTIZER void load_as(const PatchRows& rows) {
    constexpr int kBytes = element_bytes(kDType), kPerWord = 4 / kBytes, kPerPiece = 4 * kPerWord;
    FourWords pieces[kPatchRows][kPatchChannels / kPerPiece];
    for_each([&](int row, int i) {
      if (i % kPerPiece == 0) pieces[row][i / kPerPiece] = rows.load(row, i / kPerPiece);
    });
    for_each([&](int row, int i) {
      const uint32_t word = pieces[row][i / kPerPiece].value[i / kPerWord % 4];
      if constexpr (kBytes == 4) {
        value[row][i] = bit_cast<float>(word);
      } else if constexpr (kBytes == 2) {
        value[row][i] = widen<kDType>(word >> i % 2 * 16);
      } else if (i % 4 == 0) {
        const FourFloats four = kDType == kCardFp8 ? widen_four(word) : widen_four_by_bits(kDType, word);
#pragma unroll
        for (int j = 0; j < 4; ++j) value[row][i + j] = four.value[j];
      }
    });
  }
};

// When thread t writes the 16-byte pieces 4 t to 4 t + 3 of shared memory, this spreads them over the banks.
FA_QUANTIZER int swizzle(int piece) { return piece ^ (piece >> 3 & 3); }

}  // namespace fa::portable
