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
  u32 : 15, data_format : 4, : 4, add_lane : 1, : 8;
};
static_assert(sizeof(BufferResource) == 16);

// Each word of an access is checked alone, and must end in range.
u32 bytes_in_range(u64 offset, u32 bytes, u32 records) {
  return offset + bytes <= records ? bytes : offset < records ? (records - offset) / 4 * 4 : 0;
}

void locate_in_buffer(Wave& wave, const Instruction& instruction, const Request& request, Locations& locations) {
  const auto resource = load_unaligned<BufferResource>(wave.sgpr + request.base[0].index);
  const u32 scalar_offset = wave.scalar(request.base[1]);
  const bool has_index = instruction.flags & kHasIndex, has_offset = instruction.flags & kHasOffset;
  const u32 *indices = wave.row(*request.address), *offsets = wave.row(*request.address, has_index);
  if (!resource.add_lane && (resource.swizzle || resource.data_format == 0) && locations.lanes)
    fail("the buffer resource is swizzled or has no data format (its last word should be 0x00020000)");
  for_each_lane(locations.lanes, [&](int lane) {
    u64 offset = (has_offset ? offsets[lane] : 0) + u32(request.offset);
    if (resource.add_lane) {
      locations.at[lane] = in_scratch(wave, lane, offset + (resource.base + scalar_offset) / kLanes, request.bytes);
      return;
    }
    if (has_index) {
      if (indices[lane] >= resource.records) locations.bytes[lane] = 0;
      offset += u64{indices[lane]} * resource.stride;
    } else {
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

// Lanes land side by side from M0, in slots of 4 or 16 bytes. The instruction's offset moves both addresses.
void locate_arrival(Wave& wave, const Instruction& instruction, u32 bytes, Locations& locations) {
  locations.lanes = wave.exec();
  const u32 first = wave.sgpr[kM0] + instruction.offset, slot = bytes > 4 ? 16 : 4;
  locate_in_lds(wave, instruction, {kLds, LdsAccess::kWrite, bytes}, locations,
                [&](int lane) { return first + lane * slot; });
}

}  // namespace emulator
