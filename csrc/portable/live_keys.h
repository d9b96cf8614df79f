// Copies the live keys and values of a cache into rows that the attention kernels can read. The work follows the
// sequences' lengths, which only the device knows.
#pragma once

#include "host/launch.h"

namespace fa::portable {

// K or V. All strides count bytes.
struct LiveRows {
  Strided from, to;
  int64_t unit_stride;  // between the units of a row of `from`
  int units;            // in a row of `from`
  int chunks;           // of 16 bytes, in a row of `to`. Zeros follow the last unit.
};

struct LiveKeys {
  LiveRows rows[2];
  Geometry geometry;  // of the cache
  int heads;
  int unit_bytes;  // 1, 2, 4 or 8: the widest load that the cache's alignment allows
  // A contiguous cache's sequence b goes to entry b. Pages keep their numbers, unless this table is given: then it is
  // filled with a run of new pages for each sequence.
  int32_t* new_table;
};

void copy_live_keys(const LiveKeys& job, const Launch& launch);

}  // namespace fa::portable
