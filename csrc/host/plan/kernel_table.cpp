#include "host/plan/kernel_table.h"

#include <cstdio>
#include <cstring>

#include "host/error.h"

namespace fa {
namespace {

std::vector<KernelInfo>& mutable_table() {
  static std::vector<KernelInfo> table = {
#include "kernel_table.inc"
  };
  return table;
}

}  // namespace

const std::vector<KernelInfo>& kernel_table() { return mutable_table(); }

bool register_kernel(const char* name, Launcher launcher) {
  for (KernelInfo& kernel : mutable_table()) {
    if (std::strcmp(kernel.name, name) == 0) {
      kernel.launcher = launcher;
      return true;
    }
  }
  return false;
}

std::optional<Arch> arch_for(const std::string& card) {
  const std::string base = card.substr(0, card.find(':'));
  for (Arch arch : {Arch::kCpu, Arch::kGfx90a, Arch::kGfx942, Arch::kGfx950}) {
    if (base == name_of(arch)) return arch;
  }
  int capability = 0, length = 0;
  const char* format = base.rfind("sm_", 0) == 0 ? "sm_%3d%n" : "sm%3d%n";
  if (std::sscanf(base.c_str(), format, &capability, &length) != 1 || capability < 80) return std::nullopt;
  const std::string suffix = base.substr(length);
  if (!suffix.empty() && suffix != "a" && suffix != "f") return std::nullopt;
  // The sm86 tiles fit the shared memory of every later card.
  return capability == 80 ? Arch::kSm80 : capability == 90 ? Arch::kSm90 : Arch::kSm86;
}

std::string unsupported_card_message(const std::string& card) {
  return join("there are no kernels for ", card, "; supported are cpu, gfx90a, gfx942, gfx950, and sm80 or later");
}

const char* name_of(Arch arch) {
  constexpr const char* kNames[] = {"cpu", "sm80", "sm86", "sm90", "gfx90a", "gfx942", "gfx950"};
  return kNames[static_cast<int>(arch)];
}

const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e4m3fnuz"};
  return kNames[static_cast<int>(dtype)];
}

const char* name_of(Scheme scheme) {
  constexpr const char* kNames[] = {"exact", "fp8", "sage", "sage_mxfp4"};
  return kNames[static_cast<int>(scheme)];
}

Scheme scheme_named(const std::string& name) {
  for (Scheme scheme : {Scheme::kFp8, Scheme::kSage, Scheme::kSageMxfp4}) {
    if (name == name_of(scheme)) return scheme;
  }
  fail("quantization is '", name, "'; it must be None, 'fp8', 'sage' or 'sage_mxfp4'");
}

}  // namespace fa
