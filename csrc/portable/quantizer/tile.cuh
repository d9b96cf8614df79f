// A block of `width` threads quantizes one tile: the kScaleRows rows that share a scale. A thread's four rows are
// neighbours in a column, so each of its channels narrows to one word of a transposed operand.
#pragma once

#include "portable/quantizer/patch.cuh"

namespace fa::portable {

constexpr int kTilesPerSlot = kOperandRows / kScaleRows;
constexpr int kMaxWidth = 256;

// A patch in 8 bits.
struct RowCodes {
  FourWords row[kPatchRows];
};

struct ColumnCodes {
  uint32_t channel[kPatchChannels];
};

FA_QUANTIZER uint32_t fp8_word(const float* four, float factor) {
  return narrow_four(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
}

FA_QUANTIZER uint32_t int8_word(const float* four, float factor) {
  const auto code = [&](int i) { return int8_in_low_byte(four[i] * factor); };
  return pick_bytes<0x5410>(pick_bytes<0x40>(code(0), code(1)), pick_bytes<0x40>(code(2), code(3)));
}

FA_QUANTIZER RowCodes fp8_rows(const Patch& patch, float factor) {
  RowCodes codes;
  Patch::for_each([&](int row, int i) {
    if (i % 4 == 0) codes.row[row].value[i / 4] = fp8_word(patch.value[row] + i, factor);
  });
  return codes;
}

template <class FactorOf>
FA_QUANTIZER ColumnCodes fp8_columns(const Patch& patch, FactorOf factor_of) {
  ColumnCodes codes;
#pragma unroll
  for (int i = 0; i < kPatchChannels; ++i) {
    const auto scaled = [&](int row) { return patch.value[row][i] * factor_of(i); };
    codes.channel[i] = narrow_four(scaled(0), scaled(1), scaled(2), scaled(3));
  }
  return codes;
}

FA_QUANTIZER ColumnCodes transposed(const RowCodes& rows) {
  ColumnCodes codes;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const auto of = [&](int row) { return rows.row[row].value[word]; };
    const uint32_t pairs[2][2] = {{pick_bytes<0x5140>(of(0), of(1)), pick_bytes<0x5140>(of(2), of(3))},
                                  {pick_bytes<0x7362>(of(0), of(1)), pick_bytes<0x7362>(of(2), of(3))}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes.channel[4 * word + 2 * half] = pick_bytes<0x5410>(pairs[half][0], pairs[half][1]);
      codes.channel[4 * word + 2 * half + 1] = pick_bytes<0x7632>(pairs[half][0], pairs[half][1]);
    }
  }
  return codes;
}

// Exact for a power of two from 2^-126 to 2^126, and NaN for NaN.
FA_QUANTIZER float inverse_of_power(float scale) {
  return scale == scale ? bit_cast<float>(0x7f000000u - bit_cast<uint32_t>(scale)) : scale;
}

// For values that are rotated but for their norm. `factor` turns them into codes.
struct RotatedScale {
  float scale, factor;

  FA_QUANTIZER static RotatedScale of(Scheme scheme, float amax, float norm) {
    const float scale = rotated_scale(scheme, kCardFp8, amax * norm);
    return {scale, norm / scale};
  }
};

// Over runs of kLanes lanes.
template <int kLanes>
FA_QUANTIZER float largest_of_lanes(float amax) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) amax = larger_magnitude(amax, from_lane_xor(amax, distance));
  return amax;
}

// Member by member: for a choice between two references, clang may copy the kernel's parameters to scratch memory.
FA_QUANTIZER QuantizedOperand either(bool first, QuantizedOperand a, QuantizedOperand b) {
  return {first ? a.data : b.data, first ? a.scales : b.scales, first ? a.rows : b.rows,
          first ? a.row_bytes : b.row_bytes};
}

// Every thread of the block makes the same calls. Those that pass through shared memory may follow in any order.
struct Tile {
  PatchPlace place;
  int width, head;
  int first_row;    // within the sequence
  int operand_row;  // the same row, in the operands

  // `first_operand_row` is the sequence's.
  FA_QUANTIZER Tile(const OperandFormat& format, const Work& work, int first_operand_row)
      : place(format.width),
        width(format.width),
        head(work.head),
        first_row(work.tile * kOperandRows + work.within * kScaleRows),
        operand_row(first_operand_row + first_row) {}

  static size_t shared_bytes(int width) { return kScaleRows * width; }

  FA_QUANTIZER void advance() {
    place.lane = opaque(place.lane);
    place.group = opaque(place.group);
    first_row += kScaleRows;
    operand_row += kScaleRows;
  }

  // Within the tile.
  FA_QUANTIZER int row(int i) const {
    return unpermuted_row(kCardRowOrder, place.group * kPatchRows) + unpermuted_row(kCardRowOrder, i);
  }

  FA_QUANTIZER PatchRows rows_in(const Problem& problem, const Work& work, const Source& source) const {
    return {problem, work, source, place, [&](int i) { return first_row + row(i); }};
  }

  // Calls body(row in the tile, its value) once for each row, from one of the row's lanes.
  template <class Body>
  FA_QUANTIZER void for_each_row(const RowFloats& values, Body body) const {
    if (place.lane < kPatchRows) body(row(place.lane), own(values));
  }
  FA_QUANTIZER float own(const RowFloats& values) const {
    const float first = values.value[0], second = values.value[1], third = values.value[2], fourth = values.value[3];
    const float low = place.lane & 1 ? second : first, high = place.lane & 1 ? fourth : third;
    return place.lane & 2 ? high : low;
  }

  // Each thread gives the statistic for channel threadIdx.x, and gets those of its patch.
  FA_QUANTIZER ChannelFloats share(float statistic) const {
    auto* pieces = shared<FourFloats>();
    pieces[swizzle(threadIdx.x / 4)].value[threadIdx.x % 4] = statistic;
    __syncthreads();
    ChannelFloats statistics;
#pragma unroll
    for (int i = 0; i < kPatchChannels; i += 4) {
      const FourFloats four = pieces[swizzle((place.channel() + i) / 4)];
#pragma unroll
      for (int j = 0; j < 4; ++j) statistics.value[i + j] = four.value[j];
    }
    __syncthreads();
    return statistics;
  }

  FA_QUANTIZER float amax(const Patch& patch) const {
    const RowFloats rows = patch.amax();
    float amax = rows.value[0];
#pragma unroll
    for (int i = 1; i < kPatchRows; ++i) amax = larger_magnitude(amax, rows.value[i]);
    amax = largest_of_lanes<32>(amax);
    // A block with fewer warps repeats their maxima, so that every thread can read them all with no test.
    auto* of_warps = shared<Several<float, kMaxWidth / 32>>();
    const int entry = threadIdx.x / 32 + threadIdx.x % 32 * (width / 32);
    if (entry < kMaxWidth / 32) of_warps->value[entry] = amax;
    __syncthreads();

#pragma unroll
    for (const float of_warp : of_warps->value) amax = larger_magnitude(amax, of_warp);
    __syncthreads();
    return amax;
  }

  FA_QUANTIZER void store_scale(const QuantizedOperand& target, float scale) const {
    if (threadIdx.x == 0) *target.scale_at(head, operand_row) = scale;
  }

  template <class Piece>
  FA_QUANTIZER void store_row(const QuantizedOperand& target, int i, const Piece& piece) const {
    reinterpret_cast<Piece*>(target.at(head, operand_row) + row(i) * target.row_bytes)[place.lane] = piece;
  }

  FA_QUANTIZER void store(const QuantizedOperand& target, const RowCodes& codes) const {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) store_row(target, i, codes.row[i]);
  }

  // Shared memory holds [group][channel] words. A thread takes back 4 groups of 4 channels: 16 bytes of each channel.
  FA_QUANTIZER void store(const QuantizedOperand& target, const ColumnCodes& codes,
                          bool permutes_channels = false) const {
    auto* pieces = shared<FourWords>();
    const auto piece_at = [&](int group, int piece) -> FourWords& {
      return pieces[swizzle(group * (width / 4) + piece) ^ group / 4 * 2];
    };
#pragma unroll
    for (int i = 0; i < kPatchChannels; i += 4) {
      const uint32_t* four = codes.channel + i;
      piece_at(place.group, (place.channel() + i) / 4) = {{four[0], four[1], four[2], four[3]}};
    }
    __syncthreads();
    const int quarter = threadIdx.x % 4, piece = threadIdx.x / 4;
    FourWords groups[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) groups[i] = piece_at(4 * quarter + i, piece);
    const int within = operand_row & (kOperandRows - 1);
    uint8_t* column = target.at(head, operand_row - within) + within + 16 * quarter;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = 4 * piece + i;
      *reinterpret_cast<FourWords*>(column + (permutes_channels ? permuted_channel(kCardRowOrder, channel) : channel) *
                                                 kOperandRows) = {
          {groups[0].value[i], groups[1].value[i], groups[2].value[i], groups[3].value[i]}};
    }
    __syncthreads();
  }

  // Stores a rotated patch under Scheme::kFp8, and returns its scale.
  FA_QUANTIZER float store_rotated_fp8(const QuantizedOperand& target, const Patch& patch) const {
    const auto [scale, factor] = RotatedScale::of(Scheme::kFp8, amax(patch), rotation_norm(width));
    store(target, fp8_rows(patch, factor));
    store_scale(target, scale);
    return scale;
  }

 private:
  template <class Element>
  FA_QUANTIZER static Element* shared() {
    extern __shared__ FourWords tile_memory[];
    return reinterpret_cast<Element*>(tile_memory);
  }
};

}  // namespace fa::portable
