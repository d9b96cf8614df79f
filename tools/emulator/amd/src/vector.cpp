#include "vector.h"

#include <algorithm>

namespace emulator {
namespace {

struct alignas(64) Rows {
  u32 words[3 * kLanes];
};

template <class Value>
const u32* fill(u32* __restrict row, Value value) {
  for (int lane = 0; lane < kLanes; ++lane) row[lane] = value(lane);
  return row;
}

const u32* read_source(Wave& wave, const Operand& operand, Type type, u32* spare) {
  if (type.kind == Type::kLaneIndex) return fill(spare, [](int lane) { return lane; });
  if (operand.kind == Operand::kVector) return wave.row(operand);
  const u64 value = wave.scalar(operand);
  if (type.kind == Type::kLaneBit) return fill(spare, [&](u64 lane) { return value >> lane & 1; });
  if (type.bits == 64) fill(spare + kLanes, [&](int) { return value >> 32; });
  return fill(spare, [&](int) { return value; });
}

const u32* apply_modifiers(const u32* rows, const Operand& operand, Type type, u32* spare) {
  if (operand.bits == 32 && !operand.negate && !operand.absolute) return rows;
  if (rows != spare) std::memcpy(spare, rows, (type.bits == 64 ? 2 : 1) * kLanes * sizeof(u32));
  const int up = 32 - operand.shift - operand.bits, down = 32 - operand.bits;
  if (operand.sign_extend)
    for (int lane = 0; lane < kLanes; ++lane) spare[lane] = i32(spare[lane] << up) >> down;
  else if (operand.bits < 32)
    for (int lane = 0; lane < kLanes; ++lane) spare[lane] = spare[lane] << up >> down;
  if (operand.from_half)
    for (int lane = 0; lane < kLanes; ++lane) spare[lane] = bit_cast<u32>(from_f16(spare[lane]));
  const u32 sign = operand.is_pair ? 0x80008000 : type.bits == 16 ? 0x8000 : 0x80000000;
  const u32 keep = operand.absolute ? ~sign : ~0u, flip = operand.negate ? sign : 0;
  u32* signs = type.bits == 64 ? spare + kLanes : spare;
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = (signs[lane] & keep) ^ flip;
  return spare;
}

// Removes from `lanes` those that DPP does not write.
const u32* move_across_lanes(const Instruction& instruction, const u32* rows, int count, u32* moved, u64& lanes) {
  const u64 active = instruction.flags & kFetchInactiveLanes ? ~u64{0} : lanes;
  lanes &= instruction.dpp_lanes;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int from = instruction.dpp_sources[lane];
    const bool exists = from >= 0 && active >> from & 1;
    for (int i = 0; i < count; ++i) moved[i * kLanes + lane] = exists ? rows[i * kLanes + from] : 0;
    if (!exists && !(instruction.flags & kZeroMissingLanes)) lanes &= ~(u64{1} << lane);
  }
  return moved;
}

template <class T>
void scale_and_clamp(const Instruction& instruction, u32* rows) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const T value = lanes::get<T>(rows, lane) * T(instruction.output_scale);
    lanes::put<T>(rows, lane, !instruction.clamp ? value : value > 1 ? T(1) : value > 0 ? value : T(0));
  }
}

void compute(const Instruction& instruction, u32* result, const u32* const* sources) {
  const Opcode& opcode = *instruction.opcode;
  (instruction.clamp && opcode.saturating ? opcode.saturating : opcode.lanewise)(result, sources,
                                                                                 wave_size(instruction.architecture));
  if (opcode.result.kind != Type::kFloat || (!instruction.clamp && instruction.output_scale == 1)) return;
  if (opcode.result.bits == 16) scale_and_clamp<f16>(instruction, result);
  if (opcode.result.bits == 32) scale_and_clamp<f32>(instruction, result);
  if (opcode.result.bits == 64) scale_and_clamp<f64>(instruction, result);
}

u64 gather_bits(const u32* row, u64 lanes) {
  u32 low = 0, high = 0;
  for (u32 lane = 0; lane < 32; ++lane) low |= row[lane] << lane, high |= row[32 + lane] << lane;
  return (u64{high} << 32 | low) & lanes;
}

void place_partial_result(const Instruction& instruction, const u32* __restrict old, u32* __restrict result) {
  const Operand& destination = instruction.operands[0];
  const u32 field = low_bits(destination.bits) << destination.shift;
  const u32 kept = instruction.preserve ? ~field : 0;
  const u32 above = instruction.flags & kSignExtendResult ? ~low_bits(destination.shift + destination.bits) : 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const u32 extension = result[lane] >> (destination.bits - 1) & 1 ? above : 0;
    result[lane] = (result[lane] << destination.shift & field) | (old[lane] & kept) | extension;
  }
}

// Adds M0 to the numbers of the chosen vector registers.
[[gnu::noinline]] void execute_relative(Wave& wave, Instruction instruction) {
  const u32 chosen = std::exchange(wave.relative_operands, 0);
  for (int i = 0; i < 4; ++i) {
    Operand& operand = instruction.operands[i == 3 ? 0 : instruction.first_source + i];
    if (!(chosen >> i & 1) || operand.kind != Operand::kVector) continue;
    operand.index += wave.sgpr[kM0] & 0xff;
    if (operand.index + operand.count > kFirstAgpr) fail("out of bounds: relative register v%d", operand.index);
    instruction.touched.insert(operand.id());
  }
  wave.scoreboard.check(instruction);
  instruction.execute(wave, instruction);
  wave.relative_operands = chosen;
}

void execute_vector(Wave& wave, const Instruction& instruction) {
  if (wave.relative_operands) return execute_relative(wave, instruction);
  const Opcode& opcode = *instruction.opcode;
  Rows spare[4], moved, result;
  const u32* sources[4];
  u64 lanes = wave.exec();
  for (int i = 0; i < opcode.source_count; ++i) {
    const Operand& operand = instruction.operands[instruction.first_source + i];
    const u32* rows = read_source(wave, operand, opcode.sources[i], spare[i].words);
    if (i == 0 && !instruction.dpp_sources.empty())
      rows = move_across_lanes(instruction, rows, operand.count, moved.words, lanes);
    sources[i] = apply_modifiers(rows, operand, opcode.sources[i], spare[i].words);
  }
  compute(instruction, result.words, sources);

  const Operand& destination = instruction.operands[0];
  if (opcode.result.kind == Type::kLaneBit) {
    const u64 mask = gather_bits(result.words, lanes);
    if (instruction.first_source) wave.set_scalar(destination, mask);
    if (opcode.flags & kWritesExec) wave.set_pair(kExec, mask);
    return;
  }
  if (opcode.flags & kWritesCarry)
    wave.set_scalar(instruction.operands[1], gather_bits(result.words + 2 * kLanes, lanes));
  if (destination.bits < 32) place_partial_result(instruction, wave.row(destination), result.words);
  for (int i = 0; i < destination.count; ++i) wave.write(wave.row(destination, i), result.words + i * kLanes, lanes);
}

void execute_packed(Wave& wave, const Instruction& instruction) {
  const Opcode& opcode = *instruction.opcode;
  const bool pairs = opcode.result.bits == 32;
  Rows spare[3], halves[2];
  for (int half = 0; half < 2; ++half) {
    const u32* sources[3];
    for (int i = 0; i < opcode.source_count; ++i) {
      Operand operand = instruction.operands[1 + i];
      const int upper = (half ? instruction.select_high : instruction.select_low) >> i & 1;
      operand.negate = (half ? instruction.negate_high : instruction.negate_low) >> i & 1;
      if (pairs)
        operand.index += upper, operand.count = 1, operand.value >>= 32 * upper;
      else
        operand.shift = 16 * upper, operand.bits = 16;
      const u32* rows = read_source(wave, operand, opcode.sources[i], spare[i].words);
      sources[i] = apply_modifiers(rows, operand, opcode.sources[i], spare[i].words);
    }
    compute(instruction, halves[half].words, sources);
  }
  if (pairs)
    wave.write(wave.row(instruction.operands[0], 1), halves[1].words, wave.exec());
  else
    for (int lane = 0; lane < kLanes; ++lane) halves[0].words[lane] |= halves[1].words[lane] << 16;
  wave.write(wave.row(instruction.operands[0]), halves[0].words, wave.exec());
}

void execute_on_scalars(Wave& wave, const Instruction& instruction) {
  const Opcode& opcode = *instruction.opcode;
  Rows spare[3], result;
  const u32* sources[3];
  for (int i = 0; i < opcode.source_count; ++i) {
    const Operand& operand = instruction.operands[instruction.first_source + i];
    const u32* rows = read_source(wave, operand, opcode.sources[i], spare[i].words);
    sources[i] = apply_modifiers(rows, operand, opcode.sources[i], spare[i].words);
  }
  compute(instruction, result.words, sources);
  if (opcode.result.kind == Type::kLaneBit)
    wave.scc() = result.words[0];
  else
    wave.set_scalar(instruction.operands[0], result.words[0]);
}

void execute_relative_move(Wave& wave, const Instruction& instruction) {
  if (wave.sgpr[kM0] >= kFirstAgpr) fail("out of bounds: M0 adds %u to a register's number", wave.sgpr[kM0]);
  Instruction move = instruction;
  move.execute = execute_vector;
  wave.relative_operands = instruction.opcode->size;
  execute_relative(wave, std::move(move));
  wave.relative_operands = 0;
}

// Unlike the other packed instructions, each half of the result comes from a source of its own.
void execute_packed_move(Wave& wave, const Instruction& instruction) {
  Rows halves[2];
  for (int half = 0; half < 2; ++half) {
    Rows spare;
    const u32* rows = read_source(wave, instruction.operands[1 + half], lanes::kType<u64>, spare.words);
    std::memcpy(halves[half].words, rows + (instruction.select_low >> half & 1) * kLanes, kLanes * sizeof(u32));
  }
  for (int half = 0; half < 2; ++half)
    wave.write(wave.row(instruction.operands[0], half), halves[half].words, wave.exec());
}

}  // namespace

// Both halves read their sources before either writes.
void execute_dual(Wave& wave, const Instruction& instruction) {
  const Instruction &first = instruction.halves[0], &second = instruction.halves[1];
  u32 held[32], *row = wave.row(first.operands[0]);
  std::copy_n(row, 32, held);
  execute_vector(wave, first);
  std::swap_ranges(held, held + 32, row);
  execute_vector(wave, second);
  std::copy_n(held, 32, row);
}

void add_described(OpcodeTable& table, std::string_view mnemonic, Opcode opcode, u32 flags) {
  opcode.flags |= flags;
  opcode.category = opcode.flags & kTranscendental ? "transcendental" : "valu";
  opcode.execute = execute_vector;
  opcode.prepare = prepare_vector;
  table.add(mnemonic, opcode);
}

void add_alias(OpcodeTable& table, std::string_view mnemonic, std::string_view original, u32 flags) {
  add_described(table, mnemonic, *table.find(original), flags);
}

void add_packed(OpcodeTable& table, std::string_view mnemonic, std::string_view original) {
  Opcode& opcode = table.alias(mnemonic, original);
  opcode.execute = mnemonic == "v_pk_mov_b32" ? execute_packed_move : execute_packed;
  opcode.prepare = prepare_packed;
}

void add_scalar_form(OpcodeTable& table, std::string_view mnemonic, std::string_view original) {
  Opcode& opcode = table.alias(mnemonic, original);
  opcode.execute = execute_on_scalars;
  opcode.flags &= ~kKeepsOtherHalf;
  if (mnemonic.starts_with("s_")) opcode.category = "salu";
}

void add_relative_move(OpcodeTable& table, std::string_view mnemonic, u32 relative_operands) {
  Opcode& opcode = table.alias(mnemonic, "v_mov_b32");
  opcode.execute = execute_relative_move;
  opcode.size = relative_operands;
}

}  // namespace emulator
