// The architectures, as flash_attn/_kernels/architectures.py lists them.
#pragma once

#include <optional>
#include <string>

namespace fa {

struct ArchInfo {
  const char* name;
  const char* cards;  // its other names, separated by spaces
  bool amd;
};

// Defines `enum class Arch { kCpu, kSm80, ... }`, kArchitectures in that order, kOtherNvidia and kSupportedCards.
#include "architectures.inc"

// The architecture of a card such as "sm89", "gfx942:sramecc+:xnack-" or "MI300X", if any kernels run on it.
std::optional<Arch> arch_for(const std::string& card);
std::string unsupported_card_message(const std::string& card);

inline const char* name_of(Arch arch) { return kArchitectures[static_cast<int>(arch)].name; }
inline bool is_amd(Arch arch) { return kArchitectures[static_cast<int>(arch)].amd; }

}  // namespace fa
