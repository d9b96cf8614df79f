// Spreads a main loop's other work between its matrix instructions.
#pragma once

#include "amd/cdna/arch.hpp"

namespace fa::cdna {

// Calls job(i) for those of kJobs jobs that fall to place kPlace, when they are spread evenly over [kBegin, kEnd).
template <int kJobs, int kBegin, int kEnd, int kPlace, class Job>
FA_DEVICE void share_of_jobs(Job&& job) {
  if constexpr (kBegin <= kPlace && kPlace < kEnd) {
    constexpr int kFirst = ceil_div((kPlace - kBegin) * kJobs, kEnd - kBegin);
    constexpr int kLast = ceil_div((kPlace + 1 - kBegin) * kJobs, kEnd - kBegin);
    unrolled<kLast - kFirst>([&](auto index) FA_LAMBDA { job(Constant<kFirst + index()>{}); });
  }
}

}  // namespace fa::cdna
