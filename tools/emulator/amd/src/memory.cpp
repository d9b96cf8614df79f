// Loads and stores, in every address space.
#include <algorithm>

#include "addressing.h"

namespace emulator {
namespace {

u32 load_part(const u8* at, u32 bytes, u32 flags) {
  const u32 raw = bytes == 1 ? *at : load_unaligned<u16>(at);
  const u32 value = flags & kSigned ? sign_extend(raw, 8 * bytes) : raw;
  // With ECC on, as on every Instinct card, a 16-bit load clears the other half of its register.
  return flags & kHighHalf ? value << 16 : flags & kLowHalf ? value & 0xffff : value;
}

template <int kWords>
void gather_words(const Locations& from, u32* __restrict rows) {
  for_each_lane(from.lanes, [&](int lane) {
    u32 words[kWords] = {};
    if (from.bytes[lane] == sizeof words) [[likely]]
      std::memcpy(words, from.at[lane], sizeof words);
    else if (from.bytes[lane])
      std::memcpy(words, from.at[lane], from.bytes[lane]);
    for (int i = 0; i < kWords; ++i) rows[i * kLanes + lane] = words[i];
  });
}

template <int kWords>
void scatter_words(const Locations& to, const u32* rows) {
  for_each_lane(to.lanes, [&](int lane) {
    for (int i = 0; i < kWords; ++i)
      if (4 * i < to.bytes[lane]) std::memcpy(to.at[lane] + 4 * i, &rows[i * kLanes + lane], 4);
  });
}

void gather(const Locations& from, u32 bytes, u32 flags, u32* rows) {
  static constexpr std::array kByWords{gather_words<1>, gather_words<2>, gather_words<3>, gather_words<4>};
  if (bytes >= 4) return kByWords[bytes / 4 - 1](from, rows);
  for_each_lane(from.lanes,
                [&](int lane) { rows[lane] = from.bytes[lane] ? load_part(from.at[lane], bytes, flags) : 0; });
}

void scatter(const Locations& to, u32 bytes, u32 flags, const u32* rows) {
  static constexpr std::array kByWords{scatter_words<1>, scatter_words<2>, scatter_words<3>, scatter_words<4>};
  if (bytes >= 4) return kByWords[bytes / 4 - 1](to, rows);
  for_each_lane(to.lanes, [&](int lane) {
    const u32 value = flags & kHighHalf ? rows[lane] >> 16 : rows[lane];
    if (to.bytes[lane]) std::memcpy(to.at[lane], &value, bytes);
  });
}

void load(Wave& wave, const Instruction& instruction) {
  Request request = request_for(instruction, LdsAccess::kRead);
  const Operand& destination = instruction.operands[0];
  Locations first, second;
  locate(wave, instruction, request, first);
  if (request.paired) {
    request.offset = instruction.second_offset;
    locate(wave, instruction, request, second);
    gather(second, request.bytes, 0, wave.row(destination, request.bytes / 4));
  }
  gather(first, request.bytes, instruction.opcode->flags, wave.row(destination));
  issue(wave, instruction, first.queue, &destination);
}

// RDNA's loads into half a register keep the other half.
void load_half(Wave& wave, const Instruction& instruction) {
  const u32 kept = ~(0xffff << instruction.operands[0].shift);
  u32 old[kLanes], *row = wave.row(instruction.operands[0]);
  std::memcpy(old, row, sizeof old);
  load(wave, instruction);
  for (int lane = 0; lane < kLanes; ++lane) row[lane] |= old[lane] & kept;
}

// Out-of-range lanes write zeros.
void load_to_lds(Wave& wave, const Instruction& instruction) {
  const Request request = request_for(instruction, LdsAccess::kRead);
  const u32 bytes = std::max(request.bytes, 4u);
  Locations from, to;
  u32 rows[4 * kLanes];
  locate(wave, instruction, request, from);
  gather(from, request.bytes, instruction.opcode->flags, rows);
  locate_arrival(wave, instruction, bytes, to);
  std::memset(to.bytes, bytes, kLanes);
  scatter(to, bytes, 0, rows);
  wave.scoreboard.issue(kVectorMemoryQueue, instruction);
}

// Each group of 16 lanes reads a matrix of 16 columns, 8 bytes a lane in row order; lane i receives column i.
template <class Element>
void load_transposed(Wave& wave, const Instruction& instruction) {
  wave.require_all_lanes();
  constexpr int kPerLane = 8 / sizeof(Element), kLanesPerRow = 16 / kPerLane;
  Locations from;
  locate(wave, instruction, request_for(instruction, LdsAccess::kRead), from);
  for (int lane = 0; lane < kLanes; ++lane) {
    if ((from.at[lane] - wave.block->lds.data()) % 8)
      fail("lane %d's transposing read is not aligned to 8 bytes", lane);
    u64 column = 0;
    for (int row = 0; row < kPerLane; ++row) {
      const u8* part = from.at[(lane & ~15) + row * kLanesPerRow + lane % 16 / kPerLane];
      column |= u64{load_unaligned<Element>(part + lane % kPerLane * sizeof(Element))} << row * 8 * sizeof(Element);
    }
    wave.row(instruction.operands[0], 0)[lane] = column;
    wave.row(instruction.operands[0], 1)[lane] = column >> 32;
  }
  wave.scoreboard.issue(kLdsQueue, instruction, &instruction.operands[0]);
}

// gfx12: eight lanes read the rows of an 8 x 8 matrix, and eight consecutive lanes receive its columns. Rows of 16-bit
// elements come from those same lanes. Rows of bytes come from two runs of four: lanes 0-3 and 8-11 serve lanes 0-7.
template <class Element>
void load_transposed_from_memory(Wave& wave, const Instruction& instruction) {
  wave.require_all_lanes();
  const Operand& destination = instruction.operands[0];
  Locations from;
  locate(wave, instruction, request_for(instruction, LdsAccess::kRead), from);
  for (int lane = 0; lane < wave.size; ++lane) {
    Element column[8];
    for (int row = 0; row < 8; ++row) {
      const int reader =
          sizeof(Element) == 2 ? (lane & ~7) + row : (lane & 16) + row / 4 * 8 + (lane & 8) / 2 + row % 4;
      column[row] = load_unaligned<Element>(from.at[reader] + lane % 8 * sizeof(Element));
    }
    for (int i = 0; i < destination.count; ++i)
      wave.row(destination, i)[lane] = load_unaligned<u32>(column + 4 * i / sizeof(Element));
  }
  issue(wave, instruction, from.queue, &destination);
}

void store(Wave& wave, const Instruction& instruction) {
  Request request = request_for(instruction, LdsAccess::kWrite);
  if (data_of(instruction)->bits == 16) wave.scoreboard.check_half(*data_of(instruction));
  Locations to;
  for (int part = 0; part < 1 + request.paired; ++part, request.offset = instruction.second_offset) {
    locate(wave, instruction, request, to);
    scatter(to, request.bytes, instruction.opcode->flags, wave.row(data_of(instruction)[part]));
  }
  issue(wave, instruction, to.queue);
}

// Leaves one operand to the scoreboard's own checks: loads that finish in order may share a destination.
void exempt(Instruction& instruction, const Operand& exempted) {
  instruction.touched = {};
  for (const Operand& operand : instruction.operands)
    if (&operand != &exempted) instruction.touch(operand);
}

void narrow_to_half(Operand& operand, const Opcode& opcode) {
  operand.bits = 16, operand.shift = opcode.flags & kHighHalf ? 16 : 0;
}

void prepare_load(Instruction& instruction, Modifiers& modifiers) {
  prepare_addressing(instruction, modifiers);
  if (modifiers.take("lds") || instruction.opcode->flags & kToLds) {
    instruction.execute = load_to_lds;
    instruction.first_source = 0;
    instruction.touched.insert(kVectorRegisters + kM0);
  } else {
    exempt(instruction, instruction.operands[0]);
  }
  if (is_rdna(instruction.architecture) && instruction.opcode->flags & (kLowHalf | kHighHalf)) {
    instruction.execute = load_half;
    narrow_to_half(instruction.operands[0], *instruction.opcode);
  }
}

void prepare_store(Instruction& instruction, Modifiers& modifiers) {
  prepare_addressing(instruction, modifiers);
  instruction.first_source = space_of(instruction) == kBuffer;
  if (!is_rdna(instruction.architecture) || instruction.opcode->size > 2) return;
  Operand& data = instruction.operands[data_of(instruction) - instruction.operands];
  narrow_to_half(data, *instruction.opcode);
  exempt(instruction, data);
}

void load_scalar(Wave& wave, const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  const u64 address = wave.scalar(operands[1]) + wave.scalar(operands[2]) + instruction.offset;
  const u32 bytes = instruction.opcode->size, alignment = std::min(bytes, 4u);
  if (address % alignment) fail("the scalar load at 0x%lx is not aligned to %u bytes", address, alignment);
  const u8* from = wave.block->memory.locate(address, bytes, false, -1);
  if (bytes < 4)
    wave.sgpr[operands[0].index] = load_part(from, bytes, instruction.opcode->flags);
  else
    std::memcpy(wave.sgpr + operands[0].index, from, bytes);
  wave.scoreboard.issue(kScalarQueue, instruction, &operands[0]);
}

void prepare_scalar_load(Instruction& instruction, Modifiers& modifiers) {
  instruction.offset = modifiers.take_number("offset", 0);
  Operand& offset = instruction.operands[2];
  offset.value = sign_extend(offset.value, instruction.architecture == Architecture::gfx12 ? 24 : 21);
  for (const char* cache_policy : {"glc", "dlc", "th", "scope"}) modifiers.take(cache_policy);
}

// The ends of the mnemonics. RDNA's LDS instructions end like CDNA's.
constexpr struct {
  const char *load, *store, *rdna_load, *rdna_store, *lds_load, *lds_store;
  u32 bytes, flags;
} kWidths[] = {
    {"ubyte", "byte", "u8", "b8", "u8", "b8", 1, 0},
    {"sbyte", nullptr, "i8", nullptr, "i8", nullptr, 1, kSigned},
    {"ushort", "short", "u16", "b16", "u16", "b16", 2, 0},
    {"sshort", nullptr, "i16", nullptr, "i16", nullptr, 2, kSigned},
    {"ubyte_d16", nullptr, "d16_u8", nullptr, "u8_d16", nullptr, 1, kLowHalf},
    {"sbyte_d16", nullptr, "d16_i8", nullptr, "i8_d16", nullptr, 1, kLowHalf | kSigned},
    {"ubyte_d16_hi", "byte_d16_hi", "d16_hi_u8", "d16_hi_b8", "u8_d16_hi", "b8_d16_hi", 1, kHighHalf},
    {"sbyte_d16_hi", nullptr, "d16_hi_i8", nullptr, "i8_d16_hi", nullptr, 1, kHighHalf | kSigned},
    {"short_d16", nullptr, "d16_b16", nullptr, "u16_d16", nullptr, 2, kLowHalf},
    {"short_d16_hi", "short_d16_hi", "d16_hi_b16", "d16_hi_b16", "u16_d16_hi", "b16_d16_hi", 2, kHighHalf},
    {"dword", "dword", "b32", "b32", "b32", "b32", 4, 0},
    {"dwordx2", "dwordx2", "b64", "b64", "b64", "b64", 8, 0},
    {"dwordx3", "dwordx3", "b96", "b96", "b96", "b96", 12, 0},
    {"dwordx4", "dwordx4", "b128", "b128", "b128", "b128", 16, 0},
};

constexpr struct {
  const char *load, *store, *rdna_load, *rdna_store;
  u32 flags;
} kLdsForms[] = {
    {"ds_read_", "ds_write_", "ds_load_", "ds_store_", kLds},
    {"ds_read2_", "ds_write2_", "ds_load_2addr_", "ds_store_2addr_", u32{kLds} | kTwoAddresses},
    {"ds_read2st64_", "ds_write2st64_", "ds_load_2addr_stride64_", "ds_store_2addr_stride64_",
     u32{kLds} | kTwoAddresses | kStride64},
};

}  // namespace

void add_memory_opcodes(OpcodeTable& table) {
  const bool rdna = is_rdna(table.architecture);
  for (const auto& width : kWidths) {
    const auto add = [&](const std::string& stem, const char* suffix, const char* category, bool stores, u32 flags) {
      if (suffix)
        table.add(stem + suffix, {category, stores ? store : load, stores ? prepare_store : prepare_load,
                                  flags | width.flags, width.bytes});
    };
    for (const auto& [prefix, space, category] : kMemorySpaces) {
      add(format("%s_load_", prefix), rdna ? width.rdna_load : width.load, category, false, space);
      add(format("%s_store_", prefix), rdna ? width.rdna_store : width.store, category, true, space);
    }
    add("global_load_lds_", width.load, "vmem", false, u32{kGlobal} | kToLds);
    for (const auto& form : kLdsForms) {
      add(rdna ? form.rdna_load : form.load, width.lds_load, "lds", false, form.flags);
      add(rdna ? form.rdna_store : form.store, width.lds_store, "lds", true, form.flags);
    }
    table.add(format("s_load_%s", rdna ? width.rdna_load : width.load),
              {"smem", load_scalar, prepare_scalar_load, width.flags, width.bytes});
  }
  table.add(rdna ? "s_load_b256" : "s_load_dwordx8", {"smem", load_scalar, prepare_scalar_load, 0, 32});
  table.add(rdna ? "s_load_b512" : "s_load_dwordx16", {"smem", load_scalar, prepare_scalar_load, 0, 64});
  table.add("ds_read_b64_tr_b16", {"lds", load_transposed<u16>, prepare_load, kLds, 8});
  table.add("ds_read_b64_tr_b8", {"lds", load_transposed<u8>, prepare_load, kLds, 8});
  table.add("global_load_tr_b128", {"vmem", load_transposed_from_memory<u16>, prepare_load, kGlobal, 16});
  table.add("global_load_tr_b64", {"vmem", load_transposed_from_memory<u8>, prepare_load, kGlobal, 8});
}

}  // namespace emulator
