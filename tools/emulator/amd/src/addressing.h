// Where each lane of a memory instruction points. Every location is checked before it is handed out.
#pragma once

#include "wave.h"

namespace emulator {

enum Space : u8 { kGlobal, kFlat, kScratch, kBuffer, kLds };

constexpr struct SpaceName {
  const char* prefix;
  Space space;
  const char* category;
} kMemorySpaces[] = {{"global", kGlobal, "vmem"},
                     {"flat", kFlat, "vmem"},
                     {"buffer", kBuffer, "vmem"},
                     {"scratch", kScratch, "scratch"}};

// Opcode::flags: the space in the low byte, then these. Opcode::size is the bytes per lane.
enum MemoryFlags : u32 {
  kSigned = 1 << 8,
  kLowHalf = 1 << 9,
  kHighHalf = 1 << 10,
  kToLds = 1 << 11,
  kTwoAddresses = 1 << 12,
  kStride64 = 1 << 13,
  kReturns = 1 << 14,
  kCompares = 1 << 15,
};

inline Space space_of(const Instruction& instruction) { return Space(instruction.opcode->flags & 0xff); }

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

// Returns whether the instruction has the bit that makes an atomic return the old value.
bool prepare_addressing(Instruction& instruction, Modifiers& modifiers);

Request request_for(const Instruction& instruction, LdsAccess::Kind kind);
const Operand* data_of(const Instruction& instruction);

void locate(Wave& wave, const Instruction& instruction, const Request& request, Locations& locations);

// The destinations of a load that goes straight to LDS.
void locate_arrival(Wave& wave, const Instruction& instruction, u32 bytes, Locations& locations);

// Counts an access that went to `queue`. RDNA counts a flat one on both queues, and a store to memory on neither.
void issue(Wave& wave, const Instruction& instruction, Queue queue, const Operand* destination = nullptr);

}  // namespace emulator
