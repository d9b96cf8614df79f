#include "host/plan/kernel_table.h"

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
