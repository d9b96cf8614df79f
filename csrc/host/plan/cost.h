// Estimates of a kernel's time, by which the planner chooses. Only their ratios matter.
#pragma once

#include "host/plan/kernel_table.h"

namespace fa {

// In microseconds, on a typical card of the kernel's architecture, if every sequence is as long as the caller's hints.
double forward_time(const KernelInfo& kernel, const Problem& problem, int num_splits);
double decode_time(const KernelInfo& kernel, const Problem& problem, int num_splits);

}  // namespace fa
