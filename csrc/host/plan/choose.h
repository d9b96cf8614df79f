// Picks one instance of a role from the table.
#pragma once

#include <utility>

#include "host/plan/kernel_table.h"

namespace fa {

struct Wanted {
  Role role;
  Scheme scheme = Scheme::kExact;
  bool deterministic = false;
  int64_t rows = 0;
  bool tuned = true;  // a tuned tile depends on the batch's longest sequence, and may give other bits
};

// Smaller for a kernel that pays for fewer channels, or else for fewer features.
inline std::pair<int, int> breadth(const KernelInfo& kernel) {
  return {kernel.head_dim + kernel.head_dim_v, __builtin_popcount(kernel.features)};
}

// These give null if no instance serves the problem.
const KernelInfo* choose(Arch arch, const Problem& problem, const Wanted& wanted);
const KernelInfo* choose_prefill(Arch arch, const Problem& problem, Scheme scheme, bool batch_independent);

}  // namespace fa
