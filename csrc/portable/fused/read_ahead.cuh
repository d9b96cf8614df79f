// Brings a lane's inputs for its next step into shared memory of its own, while it works on the present one.
//
// A step that loads its own inputs waits for them, even from L2, and all the lanes of a team wait together. The rate
// then follows the number of lanes in use. Only NVIDIA cards copy without registers, and so only they read ahead.
#pragma once

#include "portable/fused/pack.cuh"

namespace fa::portable {

#if defined(__HIP__)
constexpr bool kCanReadAhead = false;
#else
constexpr bool kCanReadAhead = true;
#endif

// Each thread has some words of 16 bytes, which lie as words[word][thread]. A pack takes one, or two in fp32.
class ReadAhead {
 public:
  FA_FUSED ReadAhead(void* words, int thread, int threads)
      : own_(static_cast<Word128*>(words) + thread), threads_(threads) {}

  // A value of 8 or 16 bytes. The word's last value must have been read.
  template <class Value>
  FA_FUSED void start([[maybe_unused]] int word, [[maybe_unused]] const Value* source) const {
#if defined(__CUDA_ARCH__)
    const auto target = address_of(word);
    if constexpr (sizeof(Value) == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
    }
#endif
  }

  FA_FUSED void start(int word, const Row& row, const Slot& slot) const {
    const auto* source = reinterpret_cast<const Word128*>(row.address(slot.loaded_column));
    start(word, source);
    if (row.dtype == DType::kFp32) start(word + 1, source + 1);
  }

  // wait() covers the copies that were started before this.
  FA_FUSED void commit() const {
#if defined(__CUDA_ARCH__)
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }
  FA_FUSED void wait() const {
#if defined(__CUDA_ARCH__)
    asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
  }

  template <class Value>
  FA_FUSED Value read(int word) const {
    return *reinterpret_cast<const Value*>(own_ + word * threads_);
  }
  FA_FUSED Load read(int word, DType dtype) const {
    return {read<Word128>(word), dtype == DType::kFp32 ? read<Word128>(word + 1) : Word128{}};
  }

 private:
#if defined(__CUDA_ARCH__)
  FA_FUSED uint32_t address_of(int word) const { return __cvta_generic_to_shared(own_ + word * threads_); }
#endif

  Word128* const own_;
  const int threads_;
};

}  // namespace fa::portable
