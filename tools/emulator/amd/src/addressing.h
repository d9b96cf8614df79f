// Where each lane of a memory instruction points. Every location is checked before it is handed out.
#pragma once

#include "wave.h"

namespace emulator {

enum Space : u8 { kGlobal, kFlat, kScratch, kBuffer, kLds };

struct Locations {
  u64 lanes;
  Queue queue = kVectorMemoryQueue;
  u8* at[kLanes];
  u8 bytes[kLanes];  // fewer than asked for where a buffer resource ends
};

struct Request {
  Space space;
  LdsAccess::Kind kind;
  u32 bytes;
  const Operand* address;  // the vector address
  const Operand* base;     // the scalar base or buffer resource, then the scalar offset
  i32 offset;
  bool paired = false;
};

// Instruction::flags of buffer instructions.
enum BufferFlags : u32 { kHasOffset = 1, kHasIndex = 2 };

void locate(Wave& wave, const Instruction& instruction, const Request& request, Locations& locations);

// The destinations of a load that goes straight to LDS.
void locate_arrival(Wave& wave, const Instruction& instruction, u32 bytes, Locations& locations);

}  // namespace emulator
