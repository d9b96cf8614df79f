// LDS bank conflicts. An access is served in phases of a fixed set of lanes; within a phase, each bank
// delivers one word a cycle, to any number of lanes.
#include <algorithm>

#include "wave.h"

namespace emulator {
namespace {

// The phases of lanes 0 to 31; any further lanes repeat them.
struct Schedule {
  u32 banks;
  u32 phases[4];
};

Schedule schedule_for(const LdsAccess& access, bool paired, Architecture architecture) {
  const bool reads = access.kind == LdsAccess::kRead;
  const bool wide = architecture == Architecture::gfx950 && reads && !paired;
  if (access.bytes <= 4) return {32, {0xffffffff}};
  if (access.bytes == 8) return wide ? Schedule{64, {0xffffffff}} : Schedule{32, {0x0000ffff, 0xffff0000}};
  if (access.bytes == 16 && wide) return {64, {0x0ff0f00f, 0xf00f0ff0}};
  // AMD documents this order of wide reads for CDNA only.
  if (reads && !is_rdna(architecture)) return {32, {0x00f0000f, 0x000f00f0, 0xf0000f00, 0x0f00f000}};
  return {32, {0x000000ff, 0x0000ff00, 0x00ff0000, 0xff000000}};
}

}  // namespace

u32 conflict_cycles(const LdsAccess& access, bool paired, Architecture architecture) {
  const Schedule schedule = schedule_for(access, paired, architecture);
  u32 lost = 0;
  for (const int half : {0, 32}) {
    for (const u64 phase : schedule.phases) {
      u32 words[2 * kLanes], count = 0, load[64] = {}, cycles = 1;
      for_each_lane(access.lanes & phase << half, [&](int lane) {
        for (u32 word = access.addresses[lane] / 4; word * 4 < access.addresses[lane] + access.bytes; ++word) {
          if (std::find(words, words + count, word) != words + count) continue;
          words[count++] = word;
          cycles = std::max(cycles, ++load[word % schedule.banks]);
        }
      });
      lost += cycles - 1;
    }
  }
  return lost;
}

}  // namespace emulator
