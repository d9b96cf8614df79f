// Moves packs of eight neighbouring elements between a row and a thread's registers, in 16-byte accesses whatever the
// row's dtype, width and alignment.
//
// A row of odd width starts anywhere within an aligned pack. So its packs start `phase` columns before it, and only the
// first and the last are partial.
#pragma once

#include <cuda_runtime.h>

#include "portable/fused/fused.h"

#define FA_FUSED __device__ inline __attribute__((always_inline))
#define FA_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// For a kernel's argument that is indexed at run time, which nvcc would otherwise copy to local memory.
#if defined(__HIP__)
#define FA_IN_PLACE
#else
#define FA_IN_PLACE __grid_constant__
#endif

namespace fa::portable {

using namespace fused;

struct alignas(16) Word128 {
  uint32_t part[4];
};

// Where a pack lies in its row.
struct Slot {
  int column, width, loaded_column;

  // A slot past the row's end loads the row's first pack, so that loads need no test.
  static FA_FUSED Slot of(int pack, int phase, int width) {
    const int column = pack * kPack - phase;
    return {column, width, column < width ? column : -phase};
  }

  FA_FUSED bool present() const { return column < width; }
  FA_FUSED bool whole() const { return uint32_t(column) < uint32_t(max_of(width - (kPack - 1), 0)); }
  // Bit j is set if column + j is inside the row.
  FA_FUSED uint32_t live() const { return ~(~0u << clamp_to(width - column, 0, kPack)) & ~0u << max_of(-column, 0); }
};

// Hides that a value is the same as before, so that what follows from it is worked out again and holds no registers.
template <class Integer>
FA_FUSED Integer recomputed(Integer value) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(value));
#elif defined(__CUDA_ARCH__)
  asm volatile("" : "+r"(value));
#endif
  return value;
}

FA_FUSED Word128 recomputed(Word128 word) {
  FA_EACH (i, 4) word.part[i] = recomputed(word.part[i]);
  return word;
}

// Makes a rarely taken path a real branch. As predicated instructions, it would cost every warp its time.
FA_FUSED void rarely() { asm volatile(""); }

struct Pack {
  float value[kPack];

  FA_FUSED float& operator[](int j) { return value[j]; }
  FA_FUSED float operator[](int j) const { return value[j]; }
  FA_FUSED void operator+=(const Pack& other) {
    FA_EACH (j, kPack) value[j] += other[j];
  }
  FA_FUSED void operator*=(float factor) {
    FA_EACH (j, kPack) value[j] *= factor;
  }

  FA_FUSED void fill_outside(const Slot& slot, float filler) {
    if (slot.whole()) return;
    rarely();
    FA_EACH (j, kPack) value[j] = slot.live() >> j & 1 ? value[j] : filler;
  }
};

// A load in flight. Nothing waits for it until widen(), so a thread starts all its loads before it widens any.
class Load {
 public:
  Load() = default;
  FA_FUSED Load(const Word128& low, const Word128& high) : low_(low), high_(high) {}
  FA_FUSED Load(const Row& row, const Slot& slot) {
    const auto* words = reinterpret_cast<const Word128*>(row.address(slot.loaded_column));
    low_ = words[0];
    if (row.dtype == DType::kFp32) high_ = words[1];
  }

  // Elements outside the row may hold anything.
  FA_FUSED Pack widen(DType dtype) const {
    Pack pack;
    if (dtype == DType::kBf16) {
      FA_EACH (j, kPack) pack[j] = bit_cast<float>(j % 2 ? low_.part[j / 2] & 0xffff0000u : low_.part[j / 2] << 16);
    } else if (dtype == DType::kFp16) {
      FA_EACH (j, kPack) pack[j] = fa::widen<DType::kFp16>(low_.part[j / 2] >> j % 2 * 16);
    } else {
      FA_EACH (j, 4) pack[j] = bit_cast<float>(low_.part[j]), pack[j + 4] = bit_cast<float>(high_.part[j]);
    }
    return pack;
  }

 protected:
  Word128 low_{}, high_{};
};

// The same for a row whose phase is not the slot's. In 16 bits it loads the two words around the pack, and shifts them.
class SkewedLoad : Load {
 public:
  SkewedLoad() = default;
  FA_FUSED SkewedLoad(const Row& row, const Slot& slot) {
    const char* address = row.address(slot.column);
    skew_ = reinterpret_cast<uintptr_t>(address) % sizeof(Word128);
    if (row.dtype == DType::kFp32) {
      FA_EACH (j, kPack) {
        if (slot.live() >> j & 1) (j < 4 ? low_ : high_).part[j % 4] = reinterpret_cast<const uint32_t*>(address)[j];
      }
    } else {
      const int in_low = kPack - skew_ / 2;
      const auto* words = reinterpret_cast<const Word128*>(address - skew_);
      if (slot.live() & ~(~0u << in_low)) low_ = words[0];
      if (slot.live() >> in_low) high_ = words[1];
    }
  }

  FA_FUSED Pack widen(DType dtype) {
    if (dtype != DType::kFp32) {
      uint32_t bits[8];
      FA_EACH (i, 4) bits[i] = low_.part[i], bits[i + 4] = high_.part[i];
      // By value: a choice between two elements of the array would move it out of the registers.
      const auto choose = [](bool condition, uint32_t yes, uint32_t no) { return condition ? yes : no; };
      FA_EACH (i, 6) bits[i] = choose(skew_ & 8, bits[i + 2], bits[i]);
      FA_EACH (i, 5) bits[i] = choose(skew_ & 4, bits[i + 1], bits[i]);
      FA_EACH (i, 4) low_.part[i] = (uint64_t{bits[i + 1]} << 32 | bits[i]) >> (skew_ & 2) * 8;
    }
    return Load::widen(dtype);
  }

 private:
  int skew_ = 0;  // bytes from the aligned word to the pack
};

// For rows that are in cache. With nothing between the load and its use, one test of the dtype serves both.
FA_FUSED Pack load(const Row& row, const Slot& slot) {
  if (row.dtype == DType::kFp32) return Load({row.data, DType::kFp32}, slot).widen(DType::kFp32);
  return Load({row.data, DType::kBf16}, slot).widen(row.dtype == DType::kBf16 ? DType::kBf16 : DType::kFp16);
}

template <DType kDType>
FA_FUSED Pack widen_pack(const Word128& word) {
  return Load(word, {}).widen(kDType);
}

template <DType kDType>
FA_FUSED uint32_t narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__)
  uint32_t pair;
  if constexpr (kDType == DType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return uint32_t{narrow<kDType>(high)} << 16 | narrow<kDType>(low);
#endif
}

template <DType kDType>
FA_FUSED Word128 narrow_pack(const Pack& pack) {
  Word128 word;
  FA_EACH (i, 4) word.part[i] = narrow_pair<kDType>(pack[2 * i], pack[2 * i + 1]);
  return word;
}

// Stores the live part of a 16-bit pack in the widest aligned pieces, since each store is a request to L2.
FA_FUSED void store_part(char* address, uint32_t live, const Word128& word) {
  FA_EACH (half, 2) {
    if ((live >> 4 * half & 15) != 15) continue;
    reinterpret_cast<uint64_t*>(address)[half] = uint64_t{word.part[2 * half + 1]} << 32 | word.part[2 * half];
    live ^= 15 << 4 * half;
  }
  if (!live) return;
  rarely();
  const uint32_t pairs = live & live >> 1 & 0x55, singles = live ^ pairs * 3;
  FA_EACH (i, 4)
    if (pairs >> 2 * i & 1) reinterpret_cast<uint32_t*>(address)[i] = word.part[i];
  FA_EACH (j, kPack)
    if (singles >> j & 1) reinterpret_cast<uint16_t*>(address)[j] = word.part[j / 2] >> j % 2 * 16;
}

FA_FUSED void store(const Row& row, const Slot& slot, const Pack& pack) {
  char* address = row.address(slot.column);
  const bool whole = slot.whole();
  Word128 word;
  if (row.dtype == DType::kFp32) {
    if (whole) {
      FA_EACH (half, 2) {
        FA_EACH (i, 4) word.part[i] = bit_cast<uint32_t>(pack[4 * half + i]);
        reinterpret_cast<Word128*>(address)[half] = word;
      }
    } else if (slot.present()) {
      FA_EACH (j, kPack)
        if (slot.live() >> j & 1) reinterpret_cast<float*>(address)[j] = pack[j];
    }
    return;
  }
  if (row.dtype == DType::kBf16) {
    word = narrow_pack<DType::kBf16>(pack);
  } else {
    word = narrow_pack<DType::kFp16>(pack);
  }
  if (whole) {
    *reinterpret_cast<Word128*>(address) = word;
  } else if (slot.present()) {
    store_part(address, slot.live(), word);
  }
}

}  // namespace fa::portable
