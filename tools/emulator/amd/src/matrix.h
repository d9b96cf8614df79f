// What MFMA and WMMA share: unpacking the factors, and multiplying them on the host's vector unit.
#pragma once

#include "wave.h"

namespace emulator::matrix {

constexpr int kMostElements = 32;  // of A or B in one lane
using Elements = f32[kMostElements][kLanes];

enum Format : u8 { kF32, kF16, kBf16, kFlushedF16, kFlushedBf16, kE4m3Fnuz, kE4m3, kE5m2, kI8, kU8, kE2m1 };

struct Unpacker {
  // Spreads the elements of each register over rows of their own, as fp32.
  void (*unpack)(const u32* registers, int count, f32* elements);
  int per_register;
};

template <int kUsedLanes, int kBits, class Decode>
constexpr Unpacker unpacker(Decode) {
  const auto unpack = [](const u32* __restrict registers, int count, f32* __restrict elements) {
    for (int i = 0; i < count; ++i)
      for (int shift = 0; shift < 32; shift += kBits, elements += kLanes)
        for (int lane = 0; lane < kUsedLanes; ++lane) elements[lane] = Decode{}(registers[i * kLanes + lane] >> shift);
  };
  return {unpack, 32 / kBits};
}

// By Format. The flushed ones are gfx90a's, whose 16-bit MFMAs take subnormal inputs as zero.
template <int kUsedLanes>
constexpr Unpacker kFormats[] = {
    unpacker<kUsedLanes, 32>([](u32 bits) { return bit_cast<f32>(bits); }),
    unpacker<kUsedLanes, 16>([](u32 bits) { return from_f16(bits); }),
    unpacker<kUsedLanes, 16>([](u32 bits) { return from_bf16(bits); }),
    unpacker<kUsedLanes, 16>([](u32 bits) { return from_f16(bits & 0x7c00 ? bits : 0); }),
    unpacker<kUsedLanes, 16>([](u32 bits) { return from_bf16(bits & 0x7f80 ? bits : 0); }),
    unpacker<kUsedLanes, 8>([](u32 bits) { return kFp8Fnuz.decode(bits); }),
    unpacker<kUsedLanes, 8>([](u32 bits) { return kFp8Ocp.decode(bits); }),
    unpacker<kUsedLanes, 8>([](u32 bits) { return kBf8Ocp.decode(bits); }),
    unpacker<kUsedLanes, 8>([](u32 bits) { return f32(i8(bits)); }),
    unpacker<kUsedLanes, 8>([](u32 bits) { return f32(u8(bits)); }),
    unpacker<kUsedLanes, 4>([](u32 bits) { return from_e2m1(bits); }),
};

// Eight of these must fit the host's registers with room to spare.
#if defined(__AVX512F__)
constexpr int kHostLanes = 16;
#else
constexpr int kHostLanes = 8;
#endif
typedef f32 Columns __attribute__((vector_size(4 * kHostLanes), may_alias));

// D = A B + C on kN x kN tiles. Each run of kN lanes in a row of elements is one k: a column of A, or a row of B.
// `slot` says where in the registers a row of C and D starts.
template <int kN, int kUsedLanes, class Slot>
void multiply(const Elements& a, const Elements& b, int elements, const u32* c, u32* d, Slot slot) {
  constexpr int kParts = kN / kHostLanes, kRows = 8 / kParts;
  for (int first = 0; first < kN; first += kRows) {
    Columns sums[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) sums[i] = reinterpret_cast<const Columns*>(c + slot(first + i / kParts))[i % kParts];
    for (int element = 0; element < elements; ++element) {
      for (int lane = 0; lane < kUsedLanes; lane += kN) {
        const f32* column = a[element] + lane + first;
        const Columns* row = reinterpret_cast<const Columns*>(b[element] + lane);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) sums[i] += column[i / kParts] * row[i % kParts];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) reinterpret_cast<Columns*>(d + slot(first + i / kParts))[i % kParts] = sums[i];
  }
}

}  // namespace emulator::matrix
