#include "host/plan/tuning.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace fa {
namespace {

struct Preference {
  const KernelInfo* kernel;
  bool causal;
  int64_t shortest, longest;
};

std::vector<Preference> preferences;

}  // namespace

bool add_preference(const std::string& name, bool causal, int64_t shortest, int64_t longest) {
  for (const KernelInfo& kernel : kernel_table()) {
    if (name != kernel.name || !kernel.launcher.built()) continue;
    preferences.push_back({&kernel, causal, shortest, longest});
    return true;
  }
  return false;
}

void clear_preferences() { preferences.clear(); }

bool preferred(const KernelInfo& kernel, const Problem& problem) {
  const int length = problem.geometry.max_len_q;
  return std::any_of(preferences.begin(), preferences.end(), [&](const Preference& preference) {
    return preference.kernel == &kernel && preference.causal == (problem.window.right == 0) &&
           preference.shortest <= length && length <= preference.longest;
  });
}

bool has_requested_tag(const KernelInfo& kernel) {
  const char* tag = kernel.launcher.built() ? std::getenv("FLASH_ATTN_TUNING_TAG") : nullptr;
  if (!tag || !*tag) return false;
  const std::string_view name = kernel.name, ending = tag;
  return name.size() > ending.size() && name.substr(name.size() - ending.size()) == ending;
}

}  // namespace fa
