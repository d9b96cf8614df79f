// Moves rows of channels from one tensor to another, rotating and converting them on the way.
//
// A row is handled in spans of 2 * kWidth channels that hold whole rotary pairs. kWidth is kWideSpan where sizes and
// alignment allow vector accesses, and 1 otherwise.
#pragma once

#include "core/quant/fp8.h"
#include "core/sequence.h"

namespace fa {

constexpr int kWideSpan = 8;

template <class Element, int kCount>
struct alignas(min_of<int>(sizeof(Element) * kCount, 16)) Run {
  Element value[kCount];
};

template <int kCount>
FA_INLINE Run<float, kCount> load_floats(DType dtype, const void* data, int64_t offset) {
  if (dtype == DType::kFp32)
    return *reinterpret_cast<const Run<float, kCount>*>(static_cast<const float*>(data) + offset);
  Run<float, kCount> wide;
  if (is_fp8(dtype)) {
    const auto stored = *reinterpret_cast<const Run<uint8_t, kCount>*>(static_cast<const uint8_t*>(data) + offset);
    for (int i = 0; i < kCount; ++i) wide.value[i] = widen_fp8(dtype, stored.value[i]);
    return wide;
  }
  const auto stored = *reinterpret_cast<const Run<uint16_t, kCount>*>(static_cast<const uint16_t*>(data) + offset);
  if (dtype == DType::kBf16) {
    for (int i = 0; i < kCount; ++i) wide.value[i] = widen<DType::kBf16>(stored.value[i]);
  } else {
    for (int i = 0; i < kCount; ++i) wide.value[i] = widen<DType::kFp16>(stored.value[i]);
  }
  return wide;
}

template <int kCount>
FA_INLINE void store_floats(DType dtype, void* data, int64_t offset, const Run<float, kCount>& wide) {
  if (dtype == DType::kFp32) {
    *reinterpret_cast<Run<float, kCount>*>(static_cast<float*>(data) + offset) = wide;
  } else if (is_fp8(dtype)) {
    Run<uint8_t, kCount> stored;
    for (int i = 0; i < kCount; ++i) stored.value[i] = narrow_fp8(dtype, wide.value[i]);
    *reinterpret_cast<Run<uint8_t, kCount>*>(static_cast<uint8_t*>(data) + offset) = stored;
  } else {
    Run<uint16_t, kCount> stored;
    if (dtype == DType::kBf16) {
      for (int i = 0; i < kCount; ++i) stored.value[i] = narrow<DType::kBf16>(wide.value[i]);
    } else {
      for (int i = 0; i < kCount; ++i) stored.value[i] = narrow<DType::kFp16>(wide.value[i]);
    }
    *reinterpret_cast<Run<uint16_t, kCount>*>(static_cast<uint16_t*>(data) + offset) = stored;
  }
}

// Pair n is the channels (2n, 2n + 1) when interleaved, and (n, n + pairs) otherwise. Later channels are not rotated,
// and neither is a token whose position lies outside the tables.
struct Rotary {
  const void *cos, *sin;  // (positions, pairs), contiguous
  DType dtype;
  int64_t positions;
  int pairs;  // 0: no rotation
  bool interleaved;
  bool conjugate;  // turns the other way

  template <int kWidth>
  FA_INLINE void turn(int64_t position, int first_pair, Run<float, kWidth>& low, Run<float, kWidth>& high) const {
    const auto cosines = load_floats<kWidth>(dtype, cos, position * pairs + first_pair);
    const auto sines = load_floats<kWidth>(dtype, sin, position * pairs + first_pair);
    const auto turn_pair = [&](int pair, float& x, float& y) {
      const float cosine = cosines.value[pair], sine = conjugate ? -sines.value[pair] : sines.value[pair];
      const float turned_x = x * cosine - y * sine;
      y = x * sine + y * cosine;
      x = turned_x;
    };
    if (kWidth > 1 && interleaved) {
      for (int i = 0; i < kWidth / 2; ++i) {
        turn_pair(i, low.value[2 * i], low.value[2 * i + 1]);
        turn_pair(i + kWidth / 2, high.value[2 * i], high.value[2 * i + 1]);
      }
    } else {
      for (int i = 0; i < kWidth; ++i) turn_pair(i, low.value[i], high.value[i]);
    }
  }
};

struct Span {
  int batch, row, head;
  int index;  // within the row
};

struct RowMove {
  Strided from, to;  // may be the same
  DType from_dtype, to_dtype;
  int batch, rows, heads, channels;  // of `from`; no rows: nothing to move
  Rotary rotary;

  template <int kWidth>
  FA_INLINE int64_t spans() const {
    return int64_t{batch} * rows * heads * ceil_div(channels, 2 * kWidth);
  }

  // The host keeps a token's spans, and the number of tokens, within 32 bits.
  template <int kWidth>
  FA_INLINE Span locate(int64_t number) const {
    const uint32_t per_head = ceil_div(channels, 2 * kWidth), per_token = per_head * heads;
    const uint32_t token = static_cast<uint32_t>(number / per_token);
    const uint32_t within = static_cast<uint32_t>(number) - token * per_token;
    return {static_cast<int>(token / rows), static_cast<int>(token % rows), static_cast<int>(within / per_head),
            static_cast<int>(within % per_head)};
  }

  template <int kWidth>
  FA_INLINE void move(const Span& span, KeyPlace destination, int64_t position, float divisor) const {
    const int first_pair = span.index * kWidth;
    const bool rotated = first_pair < rotary.pairs, apart = rotated && !rotary.interleaved;
    const int low_channel = apart ? first_pair : 2 * first_pair;
    const int high_channel = low_channel + (apart ? rotary.pairs : kWidth);
    const bool has_high = high_channel < channels;

    const int64_t source = from.offset(span.batch, span.row, span.head);
    auto low = load_floats<kWidth>(from_dtype, from.data, source + low_channel);
    auto high = load_floats<kWidth>(from_dtype, from.data, source + (has_high ? high_channel : low_channel));
    if (rotated && position >= 0 && position < rotary.positions) rotary.turn(position, first_pair, low, high);
    if (divisor != 1.f) {
      for (int i = 0; i < kWidth; ++i) low.value[i] /= divisor, high.value[i] /= divisor;
    }
    const int64_t target = to.offset(destination.batch, destination.row, span.head);
    store_floats(to_dtype, to.data, target + low_channel, low);
    if (has_high) store_floats(to_dtype, to.data, target + high_channel, high);
  }

  // Whether kWideSpan may be used.
  bool wide() const {
    const auto aligned = [](const Strided& tensor) {
      return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
             (tensor.batch_stride | tensor.row_stride | tensor.head_stride) % kWideSpan == 0;
    };
    return aligned(from) && aligned(to) && (channels | rotary.pairs) % kWideSpan == 0 &&
           (reinterpret_cast<uintptr_t>(rotary.cos) | reinterpret_cast<uintptr_t>(rotary.sin)) % 16 == 0;
  }
};

// A token's sequence, and its index there.
struct TokenPlace {
  int sequence, index;
  bool live;  // false for a row outside every sequence
};

// `cu_seqlens` is in order, or null when the tensor is dense.
FA_INLINE TokenPlace locate_token(const Span& span, const int32_t* cu_seqlens, int sequences) {
  if (!cu_seqlens) return {span.batch, span.row, true};
  if (span.row < cu_seqlens[0] || span.row >= cu_seqlens[sequences]) return {0, 0, false};
  int sequence = 0;
  for (int end = sequences; end - sequence > 1;) {
    const int middle = sequence + (end - sequence) / 2;
    if (cu_seqlens[middle] <= span.row) {
      sequence = middle;
    } else {
      end = middle;
    }
  }
  return {sequence, span.row - cu_seqlens[sequence], true};
}

// Rotates a tensor in place. A token's position is its index in its sequence, plus offset, plus its sequence's entry
// of offsets.
struct Rotation {
  static constexpr int kMoves = 1;

  RowMove rows;
  int64_t offset;
  const int32_t* offsets;     // (sequences) or null
  const int32_t* cu_seqlens;  // (sequences + 1), or null when dense; rows outside every sequence stay as they are
  int sequences;

  bool wide() const { return rows.wide(); }

  template <int kWidth>
  FA_INLINE int64_t spans(int) const {
    return rows.spans<kWidth>();
  }

  template <int kWidth>
  FA_INLINE void run(int, int64_t number) const {
    const Span span = rows.locate<kWidth>(number);
    const TokenPlace token = locate_token(span, cu_seqlens, sequences);
    if (!token.live) return;
    const int64_t position = offset + token.index + (offsets ? offsets[token.sequence] : 0);
    rows.move<kWidth>(span, {span.batch, span.row}, position, 1.f);
  }
};

}  // namespace fa
