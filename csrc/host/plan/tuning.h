// The choices that override the planner's own: measured ones from the tuning file, and a developer's tag.
#pragma once

#include "host/plan/kernel_table.h"

namespace fa {

// Calls whose longest run of queries is in [shortest, longest] then take this kernel among those of its bucket.
// Returns false if this build lacks it. Preferences must not change while another thread plans a call.
bool add_preference(const std::string& name, bool causal, int64_t shortest, int64_t longest);
void clear_preferences();

bool preferred(const KernelInfo& kernel, const Problem& problem);

bool has_requested_tag(const KernelInfo& kernel);

// Whether FLASH_ATTN_TUNING_TAG ends the name of this alternative tile.
inline bool requested(const KernelInfo& kernel) { return kernel.on_request && has_requested_tag(kernel); }

}  // namespace fa
