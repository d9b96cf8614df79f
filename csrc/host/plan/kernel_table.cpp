#include "host/plan/kernel_table.h"

#include <cstring>
#include <map>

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

const std::vector<const KernelInfo*>& kernels_of(Arch arch, Role role) {
  static const auto lists = [] {
    std::map<std::pair<Arch, Role>, std::vector<const KernelInfo*>> found;
    for (const KernelInfo& kernel : kernel_table()) {
      for (size_t number = 0; number < std::size(kArchitectures); ++number) {
        const Arch user = static_cast<Arch>(number);
        if (kernel.runs_on(user)) found[{user, kernel.role}].push_back(&kernel);
      }
    }
    return found;
  }();
  static const std::vector<const KernelInfo*> none;
  const auto list = lists.find({arch, role});
  return list == lists.end() ? none : list->second;
}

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
