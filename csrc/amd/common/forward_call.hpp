// The one parameter of a 16-bit forward kernel.
#pragma once

#include "amd/common/composable_kernel.hpp"
#include "core/schedule/forward_order.h"

namespace fa::amd {

struct ForwardCall {
  Problem problem;
  ForwardOrder order;
  ck_tile::mdiv page_size;
};

}  // namespace fa::amd
