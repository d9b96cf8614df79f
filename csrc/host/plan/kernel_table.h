// Every kernel instance of every architecture, whether or not this build contains it.
#pragma once

#include <string>
#include <vector>

#include "core/variant/features.h"
#include "host/plan/architecture.h"
#include "host/registry.h"

namespace fa {

enum class Role { kForward, kBackward, kBackwardDq, kDecode, kQuantizedForward, kQuantizedBackward };

struct KernelInfo {
  const char* name;
  Arch arch;
  uint64_t users;  // a bit for each Arch that runs it: its own, and those that fall back on it
  Role role;
  Scheme scheme;
  DType dtype, kv_dtype;  // in a quantized role, both are the encoding that the card multiplies
  Features features;
  int head_dim, head_dim_v;
  int block_q, block_k, packs;
  bool deterministic, writes_dq, finds_delta, wide_dq, splits_keys, persistent, aligned_pages, on_request;
  int most_keys;  // 0: any number
  // The blocks that fit on a multiprocessor, and as many as a decode kernel needs to keep up with memory.
  int resident_blocks, saturating_blocks;
  Launcher launcher = {};

  bool runs_on(Arch card) const { return users >> static_cast<int>(card) & 1; }
};

// Such heads have kernels of another design.
constexpr bool is_wide(int head_dim) { return head_dim > kMaxHeadDim / 2; }

const std::vector<KernelInfo>& kernel_table();
// Those of one role that run on an architecture, in the table's order.
const std::vector<const KernelInfo*>& kernels_of(Arch arch, Role role);

const char* name_of(DType dtype);
const char* name_of(Scheme scheme);
// Throws unless this is a value of the `quantization` argument.
Scheme scheme_named(const std::string& name);

}  // namespace fa
