// The fused ops on the CPU. Each needs at least one row and one column, and takes any alignment.
#pragma once

#include "core/fused/activation.h"
#include "core/fused/cross_entropy.h"
#include "core/fused/merge.h"
#include "core/fused/norm.h"
#include "cpu/cpu.h"

namespace fa::cpu {

void run(const fused::Activation& call, const Threads& threads);
void run(const fused::CrossEntropyForward& call, const Threads& threads);
void run(const fused::CrossEntropyBackward& call, const Threads& threads);
void run(const fused::MergeForward& call, const Threads& threads);
void run(const fused::MergeBackward& call, const Threads& threads);
void run(const fused::NormForward& call, const Threads& threads);
// The same call on the same number of threads always gives the same bits.
void run(const fused::NormBackward& call, const Threads& threads);

// An activation's items are spans of this many columns. The other ops' items are rows.
constexpr int kSpan = 1024;

// What one thread is given: a range of items, and zeroed fp32 rows of its own.
struct FusedTask {
  static constexpr int kScratchRows = 9;

  int64_t begin, end;
  float* scratch;
  int64_t pitch;

  FA_INLINE float* row(int index) const { return scratch + index * pitch; }
};

// The kernels of one instruction set. norm_backward leaves its sums for parameter i in the task's row i.
struct FusedKernels {
  void (*activation)(const fused::Activation&, const FusedTask&);
  void (*cross_entropy)(const fused::CrossEntropyForward&, const FusedTask&);
  void (*cross_entropy_backward)(const fused::CrossEntropyBackward&, const FusedTask&);
  void (*merge)(const fused::MergeForward&, const FusedTask&);
  void (*merge_backward)(const fused::MergeBackward&, const FusedTask&);
  void (*norm)(const fused::NormForward&, const FusedTask&);
  void (*norm_backward)(const fused::NormBackward&, const FusedTask&);
};

extern const FusedKernels kPortableFusedKernels, kAvx2FusedKernels;

}  // namespace fa::cpu
