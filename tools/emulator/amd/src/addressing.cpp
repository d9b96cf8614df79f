#include "addressing.h"

namespace emulator {
namespace {

template <class Address>
void locate_in_lds(Wave& wave, const Instruction& instruction, const Request& request, Locations& locations,
                   Address address) {
  LdsAccess access{
      &instruction,  &wave,          request.kind, locations.queue, wave.scoreboard.next_ticket(locations.queue),
      request.bytes, locations.lanes};
  for (int lane = 0; lane < kLanes; ++lane) access.addresses[lane] = address(lane);
  if (wave.size == 32) std::memset(access.addresses + 32, 0, 32 * sizeof(u32));
  Block& block = *wave.block;
  block.lds.record(access);
  u8* lds = block.lds.data();
  for (int lane = 0; lane < kLanes; ++lane) locations.at[lane] = lds + access.addresses[lane];
  if (block.conflicts && locations.queue == kLdsQueue) {
    if (block.conflicts->size() <= instruction.number) block.conflicts->resize(instruction.number + 1);
    (*block.conflicts)[instruction.number] += conflict_cycles(access, request.paired, block.architecture);
  }
}

u8* in_scratch(Wave& wave, int lane, u32 offset, u32 bytes) {
  if (u64{offset} + bytes > wave.block->scratch_bytes)
    fail("out of bounds: lane %d uses %u bytes at scratch offset %u; it has %u bytes", lane, bytes, offset,
         wave.block->scratch_bytes);
  return reinterpret_cast<u8*>(wave.scratch.data() + lane * (wave.scratch.size() / kLanes)) + offset;
}

void locate_flat(Wave& wave, const Instruction& instruction, const Request& request, Locations& locations) {
  const u32* low = wave.row(*request.address);
  const bool has_base = request.space == kGlobal && request.base->kind != Operand::kOff;
  const u64 base = (has_base ? wave.scalar(*request.base) : 0) + request.offset;
  const auto address = [&](int lane) { return base + low[lane] + (has_base ? 0 : u64{low[kLanes + lane]} << 32); };
  u64 in_lds = 0;
  for_each_lane(locations.lanes, [&](int lane) {
    const u64 at = address(lane);
    if (request.space == kFlat && at >> 32 == kLdsAperture)
      in_lds |= u64{1} << lane;
    else if (request.space == kFlat && at >> 32 == kScratchAperture)
      locations.at[lane] = in_scratch(wave, lane, at, request.bytes);
    else
      locations.at[lane] = wave.block->memory.locate(at, request.bytes, request.kind != LdsAccess::kRead, lane);
  });
  if (!in_lds) return;
  if (in_lds != locations.lanes) fail("a flat access to both LDS and memory is not modelled");
  locations.queue = kLdsQueue;
  locate_in_lds(wave, instruction, request, locations, address);
}

struct BufferResource {
  u64 base : 48, stride : 14, cache_swizzle : 1, swizzle : 1;
  u32 records;
  u32 : 12, format : 7, : 4, add_lane : 1, : 4, range_check : 2, : 2;
};
static_assert(sizeof(BufferResource) == 16);

// RDNA's choices of range check, apart from two that count records.
constexpr u32 kCheckNothing = 2, kCheckBytes = 3;

void check_resource(const BufferResource& resource, bool has_index, Architecture architecture) {
  if (!is_rdna(architecture)) {
    if (!resource.add_lane && (resource.swizzle || resource.format >> 3 == 0))
      fail("the buffer resource is swizzled or has no data format (its last word should be 0x00020000)");
  } else if (has_index || resource.add_lane || resource.swizzle || resource.cache_swizzle ||
             resource.format % 64 == 0 ||
             (resource.range_check != kCheckBytes && resource.range_check != kCheckNothing)) {
    fail("the buffer resource is not a plain run of bytes (its last word should be 0x31004000)");
  }
}

// Each word of an access is checked alone, and must end in range.
u32 bytes_in_range(u64 offset, u32 bytes, u32 records) {
  return offset + bytes <= records ? bytes : offset < records ? (records - offset) / 4 * 4 : 0;
}

void locate_in_buffer(Wave& wave, const Instruction& instruction, const Request& request, Locations& locations) {
  const auto resource = load_unaligned<BufferResource>(wave.sgpr + request.base[0].index);
  const u32 scalar_offset = wave.scalar(request.base[1]);
  const bool has_index = instruction.flags & kHasIndex, has_offset = instruction.flags & kHasOffset;
  const u32 *indices = wave.row(*request.address), *offsets = wave.row(*request.address, has_index);
  if (locations.lanes) check_resource(resource, has_index, instruction.architecture);
  const bool checks_range =
      !is_rdna(instruction.architecture) || resource.range_check == kCheckBytes || !resource.records;
  for_each_lane(locations.lanes, [&](int lane) {
    u64 offset = (has_offset ? offsets[lane] : 0) + u32(request.offset);
    if (resource.add_lane) {
      locations.at[lane] = in_scratch(wave, lane, offset + (resource.base + scalar_offset) / kLanes, request.bytes);
      return;
    }
    if (has_index) {
      if (indices[lane] >= resource.records) locations.bytes[lane] = 0;
      offset += u64{indices[lane]} * resource.stride;
    } else if (checks_range) {
      // The scalar offset counts in the range check: AMD's assembly prefetches past the last key with it.
      locations.bytes[lane] = bytes_in_range(offset + scalar_offset, request.bytes, resource.records);
    }
    if (locations.bytes[lane])
      locations.at[lane] = wave.block->memory.locate(resource.base + scalar_offset + offset, locations.bytes[lane],
                                                     request.kind != LdsAccess::kRead, lane);
  });
}

}  // namespace

void locate(Wave& wave, const Instruction& instruction, const Request& request, Locations& locations) {
  locations.lanes = wave.exec();
  std::memset(locations.bytes, request.bytes, kLanes);
  const u32* vector = wave.row(*request.address);
  switch (request.space) {
    case kGlobal:
    case kFlat:
      return locate_flat(wave, instruction, request, locations);
    case kBuffer:
      return locate_in_buffer(wave, instruction, request, locations);
    case kScratch:
      return for_each_lane(locations.lanes, [&](int lane) {
        const u32 offset = request.address->kind == Operand::kVector ? vector[lane] : 0;
        locations.at[lane] =
            in_scratch(wave, lane, offset + wave.scalar(*request.base) + request.offset, request.bytes);
      });
    case kLds:
      locations.queue = kLdsQueue;
      return locate_in_lds(wave, instruction, request, locations,
                           [&](int lane) { return vector[lane] + request.offset; });
  }
}

// Operands after the destination, if any: buffers have (data, address, resource, offset), the others (address, data,
// base).
Request request_for(const Instruction& instruction, LdsAccess::Kind kind) {
  const Space space = space_of(instruction);
  const Operand* address = instruction.operands + instruction.first_source;
  const Operand* base = address + (space == kBuffer || kind == LdsAccess::kRead ? 1 : 2);
  return {space,
          kind,
          instruction.opcode->size,
          address,
          base,
          instruction.offset,
          (instruction.opcode->flags & kTwoAddresses) != 0};
}

const Operand* data_of(const Instruction& instruction) {
  return instruction.operands + (space_of(instruction) == kBuffer ? 0 : instruction.first_source + 1);
}

bool prepare_addressing(Instruction& instruction, Modifiers& modifiers) {
  const Opcode& opcode = *instruction.opcode;
  if (opcode.flags & kTwoAddresses) {
    const u32 unit = opcode.size * (opcode.flags & kStride64 ? 64 : 1);
    instruction.offset = modifiers.take_number("offset0", 0) * unit;
    instruction.second_offset = modifiers.take_number("offset1", 0) * unit;
  } else {
    instruction.offset = modifiers.take_number("offset", 0);
  }
  if (space_of(instruction) == kLds) return opcode.flags & kReturns;
  if (space_of(instruction) == kBuffer)
    instruction.flags |= (modifiers.take("offen") ? kHasOffset : 0u) | (modifiers.take("idxen") ? kHasIndex : 0u);
  for (const char* cache_policy : {"slc", "scc", "sc1", "nt", "dlc", "scope"}) modifiers.take(cache_policy);
  return modifiers.take("glc") || modifiers.take("sc0") || modifiers.take_text("th").ends_with("RETURN");
}

void issue(Wave& wave, const Instruction& instruction, Queue queue, const Operand* destination) {
  if (!is_rdna(instruction.architecture)) return void(wave.scoreboard.issue(queue, instruction, destination));
  for (const Queue counter : {kVectorMemoryQueue, kLdsQueue}) {
    const bool counts = counter == queue || space_of(instruction) == kFlat;
    if (counts && (destination || counter == kLdsQueue))
      wave.scoreboard.issue(counter, instruction, counter == queue ? destination : nullptr);
  }
}

// Lanes land side by side from M0, in slots of 4 or 16 bytes. The instruction's offset moves both addresses.
void locate_arrival(Wave& wave, const Instruction& instruction, u32 bytes, Locations& locations) {
  locations.lanes = wave.exec();
  const u32 first = wave.sgpr[kM0] + instruction.offset, slot = bytes > 4 ? 16 : 4;
  locate_in_lds(wave, instruction, {kLds, LdsAccess::kWrite, bytes}, locations,
                [&](int lane) { return first + lane * slot; });
}

}  // namespace emulator
