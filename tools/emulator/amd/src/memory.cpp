// Loads, stores and atomics, in every address space.
#include <algorithm>

#include "addressing.h"

namespace emulator {
namespace {

// Opcode::flags: the space in the low byte, then these. Opcode::size is the bytes per lane.
enum Flags : u32 {
  kSigned = 1 << 8,
  kLowHalf = 1 << 9,
  kHighHalf = 1 << 10,
  kToLds = 1 << 11,
  kTwoAddresses = 1 << 12,
  kStride64 = 1 << 13,
  kReturns = 1 << 14,
  kCompares = 1 << 15,
};

Space space_of(const Instruction& instruction) { return Space(instruction.opcode->flags & 0xff); }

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
  wave.scoreboard.issue(first.queue, instruction, &destination);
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
  if (wave.exec() != kAllLanes) fail("a transposing read needs every lane active");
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

void store(Wave& wave, const Instruction& instruction) {
  Request request = request_for(instruction, LdsAccess::kWrite);
  Locations to;
  for (int part = 0; part < 1 + request.paired; ++part, request.offset = instruction.second_offset) {
    locate(wave, instruction, request, to);
    scatter(to, request.bytes, instruction.opcode->flags, wave.row(data_of(instruction)[part]));
  }
  wave.scoreboard.issue(to.queue, instruction);
}

template <class T, class Function>
void atomic(Wave& wave, const Instruction& instruction) {
  constexpr int kRows = sizeof(T) / 4;
  Locations locations;
  locate(wave, instruction, request_for(instruction, LdsAccess::kAtomic), locations);
  const Operand* data = data_of(instruction);
  const u32 *value = wave.row(*data), *expected = value;
  if (instruction.opcode->flags & kCompares) {
    if (space_of(instruction) == kLds)
      value = wave.row(data[1]);
    else
      expected += kRows * kLanes;
  }
  const auto get = [](const u32* rows, int lane) {
    const u32 words[] = {rows[lane], rows[(kRows - 1) * kLanes + lane]};
    return load_unaligned<T>(words);
  };
  const bool returns = instruction.flags & kReturns;
  for_each_lane(locations.lanes, [&](int lane) {
    u32 old[kRows] = {};
    if (locations.bytes[lane] == sizeof(T)) {
      if (reinterpret_cast<u64>(locations.at[lane]) % sizeof(T)) fail("lane %d's atomic is misaligned", lane);
      std::memcpy(old, locations.at[lane], sizeof(T));
      const T updated = Function{}(load_unaligned<T>(old), get(value, lane), get(expected, lane));
      std::memcpy(locations.at[lane], &updated, sizeof(T));
    }
    for (int i = 0; returns && i < kRows; ++i) wave.row(instruction.operands[0], i)[lane] = old[i];
  });
  Operand destination = instruction.operands[0];
  destination.count = kRows;
  wave.scoreboard.issue(locations.queue, instruction, returns ? &destination : nullptr);
}

// Returns whether the instruction has the bit that makes an atomic return the old value.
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
  for (const char* cache_policy : {"slc", "scc", "sc1", "nt"}) modifiers.take(cache_policy);
  return modifiers.take("glc") || modifiers.take("sc0");
}

// The scoreboard checks a load's destination itself, since loads that finish in order may share one.
void exempt_destination(Instruction& instruction) {
  instruction.touched = {};
  for (int i = 1; i < instruction.operand_count; ++i)
    for (int r = 0; r < instruction.operands[i].count; ++r)
      instruction.touched.insert(instruction.operands[i].id() + r);
}

void prepare_load(Instruction& instruction, Modifiers& modifiers) {
  prepare_addressing(instruction, modifiers);
  if (modifiers.take("lds") || instruction.opcode->flags & kToLds) {
    instruction.execute = load_to_lds;
    instruction.first_source = 0;
    instruction.touched.insert(kVectorRegisters + kM0);
  } else {
    exempt_destination(instruction);
  }
}

void prepare_store(Instruction& instruction, Modifiers& modifiers) {
  prepare_addressing(instruction, modifiers);
  instruction.first_source = space_of(instruction) == kBuffer;
}

void prepare_atomic(Instruction& instruction, Modifiers& modifiers) {
  const bool returns = prepare_addressing(instruction, modifiers);
  if (returns) instruction.flags |= kReturns;
  instruction.first_source = returns || space_of(instruction) == kBuffer;
}

void load_scalar(Wave& wave, const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  const i64 offset =
      operands[2].kind == Operand::kScalar ? wave.scalar(operands[2]) : sign_extend(operands[2].value, 21);
  const u64 address = wave.scalar(operands[1]) + offset + instruction.offset;
  if (address % 4) fail("the scalar load at 0x%lx is not aligned to 4 bytes", address);
  const u32 bytes = instruction.opcode->size;
  std::memcpy(wave.sgpr + operands[0].index, wave.block->memory.locate(address, bytes, false, -1), bytes);
  wave.scoreboard.issue(kScalarQueue, instruction, &operands[0]);
}

void prepare_scalar_load(Instruction& instruction, Modifiers& modifiers) {
  instruction.offset = modifiers.take_number("offset", 0);
  modifiers.take("glc");
}

constexpr struct {
  const char* prefix;
  Space space;
  const char* category;
} kMemorySpaces[] = {{"global", kGlobal, "vmem"},
                     {"flat", kFlat, "vmem"},
                     {"buffer", kBuffer, "vmem"},
                     {"scratch", kScratch, "scratch"}};

constexpr struct {
  const char *load, *store, *lds_read, *lds_write;
  u32 bytes, flags;
} kWidths[] = {
    {"ubyte", "byte", "u8", "b8", 1, 0},
    {"sbyte", nullptr, "i8", nullptr, 1, kSigned},
    {"ushort", "short", "u16", "b16", 2, 0},
    {"sshort", nullptr, "i16", nullptr, 2, kSigned},
    {"ubyte_d16", nullptr, "u8_d16", nullptr, 1, kLowHalf},
    {"ubyte_d16_hi", "byte_d16_hi", "u8_d16_hi", "b8_d16_hi", 1, kHighHalf},
    {"short_d16", nullptr, "u16_d16", nullptr, 2, kLowHalf},
    {"short_d16_hi", "short_d16_hi", "u16_d16_hi", "b16_d16_hi", 2, kHighHalf},
    {"dword", "dword", "b32", "b32", 4, 0},
    {"dwordx2", "dwordx2", "b64", "b64", 8, 0},
    {"dwordx3", "dwordx3", "b96", "b96", 12, 0},
    {"dwordx4", "dwordx4", "b128", "b128", 16, 0},
};

template <class T, class Function>
void add_atomic(OpcodeTable& table, const char* name, const char* lds_name, const char* lds_type, Function,
                u32 flags = 0) {
  const Execute execute = atomic<T, Function>;
  const char* wide = sizeof(T) == 8 && std::is_integral_v<T> ? "_x2" : "";
  for (const auto& [prefix, space, category] : kMemorySpaces)
    table.add(format("%s_atomic_%s%s", prefix, name, wide),
              {category, execute, prepare_atomic, space | flags, sizeof(T)});
  table.add(format("ds_%s_%s", lds_name, lds_type), {"lds", execute, prepare_atomic, kLds | flags, sizeof(T)});
  table.add(format("ds_%s_rtn_%s", lds_name, lds_type),
            {"lds", execute, prepare_atomic, kLds | flags | kReturns, sizeof(T)});
}

template <class U>
void add_integer_atomics(OpcodeTable& table, const char* u, const char* i, const char* b) {
  using I = std::make_signed_t<U>;
  add_atomic<U>(table, "add", "add", u, [](U old, U value, U) { return old + value; });
  add_atomic<U>(table, "sub", "sub", u, [](U old, U value, U) { return old - value; });
  add_atomic<U>(table, "umin", "min", u, [](U old, U value, U) { return old < value ? old : value; });
  add_atomic<U>(table, "umax", "max", u, [](U old, U value, U) { return old > value ? old : value; });
  add_atomic<I>(table, "smin", "min", i, [](I old, I value, I) { return old < value ? old : value; });
  add_atomic<I>(table, "smax", "max", i, [](I old, I value, I) { return old > value ? old : value; });
  add_atomic<U>(table, "and", "and", b, [](U old, U value, U) { return old & value; });
  add_atomic<U>(table, "or", "or", b, [](U old, U value, U) { return old | value; });
  add_atomic<U>(table, "xor", "xor", b, [](U old, U value, U) { return old ^ value; });
  add_atomic<U>(table, "inc", "inc", u, [](U old, U limit, U) { return old >= limit ? 0 : old + 1; });
  add_atomic<U>(table, "swap", "wrxchg", b, [](U, U value, U) { return value; });
  add_atomic<U>(
      table, "cmpswap", "cmpst", b, [](U old, U value, U expected) { return old == expected ? value : old; },
      kCompares);
}

void add_float_atomics(OpcodeTable& table) {
  add_atomic<f32>(table, "add_f32", "add", "f32", [](f32 old, f32 value, f32) { return old + value; });
  add_atomic<f64>(table, "add_f64", "add", "f64", [](f64 old, f64 value, f64) { return old + value; });
  add_atomic<f32>(table, "max_f32", "max", "f32", [](f32 old, f32 value, f32) { return __builtin_fmaxf(old, value); });
  add_atomic<f32>(table, "min_f32", "min", "f32", [](f32 old, f32 value, f32) { return __builtin_fminf(old, value); });
  add_atomic<u32>(table, "pk_add_f16", "pk_add", "f16", [](u32 a, u32 b, u32) {
    return to_f16(from_f16(a) + from_f16(b)) | u32{to_f16(from_f16(a >> 16) + from_f16(b >> 16))} << 16;
  });
  add_atomic<u32>(table, "pk_add_bf16", "pk_add", "bf16", [](u32 a, u32 b, u32) {
    return to_bf16(from_bf16(a) + from_bf16(b)) | u32{to_bf16(from_bf16(a >> 16) + from_bf16(b >> 16))} << 16;
  });
}

}  // namespace

void add_memory_opcodes(OpcodeTable& table) {
  for (const auto& width : kWidths) {
    const auto add = [&](const std::string& stem, const char* suffix, const char* category, bool stores, u32 flags) {
      if (suffix)
        table.add(stem + suffix, {category, stores ? store : load, stores ? prepare_store : prepare_load,
                                  flags | width.flags, width.bytes});
    };
    for (const auto& [prefix, space, category] : kMemorySpaces) {
      add(format("%s_load_", prefix), width.load, category, false, space);
      add(format("%s_store_", prefix), width.store, category, true, space);
    }
    add("global_load_lds_", width.load, "vmem", false, u32{kGlobal} | kToLds);
    add("ds_read_", width.lds_read, "lds", false, kLds);
    add("ds_write_", width.lds_write, "lds", true, kLds);
    if (width.bytes != 4 && width.bytes != 8) continue;
    add("ds_read2_", width.lds_read, "lds", false, u32{kLds} | kTwoAddresses);
    add("ds_write2_", width.lds_write, "lds", true, u32{kLds} | kTwoAddresses);
    add("ds_read2st64_", width.lds_read, "lds", false, u32{kLds} | kTwoAddresses | kStride64);
    add("ds_write2st64_", width.lds_write, "lds", true, u32{kLds} | kTwoAddresses | kStride64);
  }
  table.add("ds_read_b64_tr_b16", {"lds", load_transposed<u16>, prepare_load, kLds, 8});
  table.add("ds_read_b64_tr_b8", {"lds", load_transposed<u8>, prepare_load, kLds, 8});
  for (const u32 words : {1, 2, 4, 8, 16})
    table.add(words == 1 ? "s_load_dword" : format("s_load_dwordx%u", words),
              {"smem", load_scalar, prepare_scalar_load, 0, 4 * words});
  add_integer_atomics<u32>(table, "u32", "i32", "b32");
  add_integer_atomics<u64>(table, "u64", "i64", "b64");
  add_float_atomics(table);
}

}  // namespace emulator
