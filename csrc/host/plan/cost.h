// Estimates of a kernel's time, by which the planner chooses. Only their ratios matter.
#pragma once

#include "host/plan/kernel_table.h"

namespace fa {

// What a forward step costs, in rows. A taller tile wastes more of them, but shares out the step's fixed costs.
inline double rows_with_overhead(const KernelInfo& kernel) { return (kernel.block_q + 128) / 2.0; }

// In microseconds, on a typical card of the kernel's architecture, if every sequence is as long as the caller's hints.
double forward_time(const KernelInfo& kernel, const Problem& problem, int num_splits);
double decode_time(const KernelInfo& kernel, const Problem& problem, int num_splits);
// Of copying an FP8 cache into 16 bits, and of the further launches that this brings.
double widening_time(Arch arch, const Problem& problem);

}  // namespace fa
