#include "vector.h"

#include <algorithm>

namespace emulator {
namespace {

enum InstructionFlags : u32 { kZeroMissingLanes = 1, kSignExtendResult = 2 };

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
  const u32 sign = type.bits == 16 ? 0x8000 : 0x80000000;
  const u32 keep = operand.absolute ? ~sign : ~0u, flip = operand.negate ? sign : 0;
  u32* signs = type.bits == 64 ? spare + kLanes : spare;
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = (signs[lane] & keep) ^ flip;
  return spare;
}

// Removes from `lanes` those that DPP does not write.
const u32* move_across_lanes(const Instruction& instruction, const u32* rows, int count, u32* moved, u64& lanes) {
  const u64 active = lanes;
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
  (instruction.clamp && opcode.saturating ? opcode.saturating : opcode.lanewise)(result, sources);
  if (opcode.result.kind != Type::kFloat || (!instruction.clamp && instruction.output_scale == 1)) return;
  if (opcode.result.bits == 16) scale_and_clamp<f16>(instruction, result);
  if (opcode.result.bits == 32) scale_and_clamp<f32>(instruction, result);
  if (opcode.result.bits == 64) scale_and_clamp<f64>(instruction, result);
}

u64 gather_bits(const u32* row) {
  u32 low = 0, high = 0;
  for (u32 lane = 0; lane < 32; ++lane) low |= row[lane] << lane, high |= row[32 + lane] << lane;
  return u64{high} << 32 | low;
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
    const u64 mask = gather_bits(result.words) & lanes;
    wave.set_scalar(destination, mask);
    if (opcode.flags & kWritesExec) wave.set_pair(kExec, mask);
    return;
  }
  if (opcode.flags & kWritesCarry)
    wave.set_scalar(instruction.operands[1], gather_bits(result.words + 2 * kLanes) & lanes);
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

void take_sdwa_part(Modifiers& modifiers, const char* name, Operand& operand) {
  const std::string part = modifiers.take_text(name);
  if (part.empty() || part == "DWORD") return;
  operand.bits = part.starts_with("BYTE") ? 8 : 16;
  operand.shift = (part.back() - '0') * operand.bits;
}

void prepare_dpp(Instruction& instruction, Modifiers& modifiers) {
  const i64 rows = modifiers.take_number("row_mask", -1), banks = modifiers.take_number("bank_mask", 15);
  if (rows < 0) return;
  if (modifiers.take("bound_ctrl")) instruction.flags |= kZeroMissingLanes;
  using Source = int (*)(int lane, int amount);
  constexpr std::pair<const char*, Source> kPatterns[] = {
      {"quad_perm", [](int lane, int order) { return (lane & ~3) | (order >> lane % 4 * 2 & 3); }},
      {"row_shl", [](int lane, int n) { return lane % 16 + n < 16 ? lane + n : -1; }},
      {"row_shr", [](int lane, int n) { return lane % 16 >= n ? lane - n : -1; }},
      {"row_ror", [](int lane, int n) { return (lane & ~15) | ((lane - n) & 15); }},
      {"wave_shl", [](int lane, int) { return lane < 63 ? lane + 1 : -1; }},
      {"wave_shr", [](int lane, int) { return lane - 1; }},
      {"wave_rol", [](int lane, int) { return (lane + 1) & 63; }},
      {"wave_ror", [](int lane, int) { return (lane - 1) & 63; }},
      {"row_mirror", [](int lane, int) { return lane ^ 15; }},
      {"row_half_mirror", [](int lane, int) { return lane ^ 7; }},
      {"row_bcast", [](int lane, int n) { return n == 15      ? (lane & ~15) - 1
                                                 : lane >= 32 ? 31
                                                              : -1; }},
      {"row_newbcast", [](int lane, int n) { return (lane & ~15) | n; }},
  };
  for (const auto& [name, source] : kPatterns) {
    const int amount =
        source == kPatterns[0].second ? modifiers.take_list(name, -1, 2) : modifiers.take_number(name, -1);
    for (int lane = 0; amount >= 0 && lane < kLanes; ++lane) {
      instruction.dpp_sources.push_back(source(lane, amount));
      instruction.dpp_lanes |= u64(rows >> lane / 16 & banks >> lane / 4 % 4 & 1) << lane;
    }
  }
}

void prepare_output(Instruction& instruction, Modifiers& modifiers) {
  const Opcode& opcode = *instruction.opcode;
  const bool is_float = opcode.result.kind == Type::kFloat;
  if (is_float || opcode.saturating) instruction.clamp = modifiers.take("clamp");
  if (is_float) instruction.output_scale = f32(modifiers.take_number("mul", 1)) / modifiers.take_number("div", 1);
}

void prepare_vector(Instruction& instruction, Modifiers& modifiers) {
  const Opcode& opcode = *instruction.opcode;
  Operand& destination = instruction.operands[0];
  instruction.first_source = opcode.flags & kWritesCarry ? 2 : 1;
  Operand* sources = instruction.operands + instruction.first_source;
  const int written_sources = instruction.operand_count - instruction.first_source;

  Operand& implicit = sources[written_sources];
  if (opcode.flags & kAccumulates) implicit = destination;
  if (opcode.flags & kReadsVcc) implicit = {Operand::kScalar, 2, kVcc};
  if (opcode.flags & kTruthTable)
    implicit = {.kind = Operand::kConstant, .value = u64(modifiers.take_number("bitop3", 0))};
  const bool has_implicit =
      implicit.kind != Operand::kOff || opcode.sources[opcode.source_count - 1].kind == Type::kLaneIndex;
  if (written_sources + has_implicit != opcode.source_count) fail("unknown form with %d sources", written_sources);

  const u32 upper = modifiers.take_list("op_sel", 0);
  const u32 halves = opcode.flags & kMixedPrecision ? modifiers.take_list("op_sel_hi", 0) : 0;
  for (int i = 0; i < written_sources; ++i) {
    sources[i].from_half = halves >> i & 1;
    const Type type = sources[i].from_half ? lanes::kType<f16> : opcode.sources[i];
    resolve_constant(sources[i], type);
    if (upper >> i & 1 && type.bits != 16) fail("unknown modifier 'op_sel' on a source that is not 16 bits wide");
    if (sources[i].from_half || upper >> i & 1) sources[i].bits = 16, sources[i].shift = upper >> i & 1 ? 16 : 0;
  }
  if (opcode.flags & kKeepsOtherHalf) {
    instruction.preserve = true;
    destination.bits = 16;
    destination.shift = upper >> written_sources || opcode.flags & kWritesHighHalf ? 16 : 0;
  } else if (upper >> written_sources) {
    fail("unknown modifier 'op_sel' on this destination");
  }

  take_sdwa_part(modifiers, "dst_sel", destination);
  take_sdwa_part(modifiers, "src0_sel", sources[0]);
  take_sdwa_part(modifiers, "src1_sel", sources[1]);
  const std::string unused = modifiers.take_text("dst_unused");
  if (!unused.empty()) instruction.preserve = unused == "UNUSED_PRESERVE";
  if (unused == "UNUSED_SEXT") instruction.flags |= kSignExtendResult;
  prepare_dpp(instruction, modifiers);
  prepare_output(instruction, modifiers);
}

void prepare_packed(Instruction& instruction, Modifiers& modifiers) {
  instruction.select_low = modifiers.take_list("op_sel", 0);
  instruction.select_high = modifiers.take_list("op_sel_hi", 7);
  instruction.negate_low = modifiers.take_list("neg_lo", 0);
  instruction.negate_high = modifiers.take_list("neg_hi", 0);
  for (int i = 0; i < instruction.opcode->source_count; ++i)
    resolve_constant(instruction.operands[1 + i], instruction.opcode->sources[i]);
  prepare_output(instruction, modifiers);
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
  Opcode& opcode = table.add(mnemonic, *table.find(original));
  opcode.execute = mnemonic == "v_pk_mov_b32" ? execute_packed_move : execute_packed;
  opcode.prepare = prepare_packed;
}

}  // namespace emulator
