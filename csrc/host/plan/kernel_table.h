// Every kernel instance of every architecture, whether or not this build contains it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/variant/features.h"
#include "host/registry.h"

namespace fa {

enum class Arch { kCpu, kSm80, kSm86, kSm90, kGfx90a, kGfx942, kGfx950 };
enum class Role { kForward, kBackward, kBackwardDq, kDecode, kQuantizedForward, kQuantizedBackward };

struct KernelInfo {
  const char* name;
  Arch arch;
  Role role;
  Scheme scheme;
  DType dtype, kv_dtype;  // in a quantized role, both are the encoding that the card multiplies
  Features features;
  int head_dim, head_dim_v;
  int block_q, block_k;
  bool deterministic, writes_dq, finds_delta, wide_dq, on_request;
  // For decode kernels: the blocks that fit on a multiprocessor, and as many as it needs to keep up with memory.
  int resident_blocks, saturating_blocks;
  Launcher launcher = {};
};

const std::vector<KernelInfo>& kernel_table();

// The table that serves a card such as "sm89" or "gfx942:sramecc+:xnack-", if any does.
std::optional<Arch> arch_for(const std::string& card);
std::string unsupported_card_message(const std::string& card);

const char* name_of(Arch arch);
const char* name_of(DType dtype);
const char* name_of(Scheme scheme);
// Throws unless this is a value of the `quantization` argument.
Scheme scheme_named(const std::string& name);

inline bool is_amd(Arch arch) { return arch >= Arch::kGfx90a; }

}  // namespace fa
