// Reads a vector ALU instruction's modifiers, and finds the operands that its text leaves out.
#include "vector.h"

namespace emulator {
namespace {

void take_sdwa_part(Modifiers& modifiers, const char* name, Operand& operand) {
  const std::string part = modifiers.take_text(name);
  if (part.empty() || part == "DWORD") return;
  operand.bits = part.starts_with("BYTE") ? 8 : 16;
  operand.shift = (part.back() - '0') * operand.bits;
}

// DPP8 lists the source of each lane among its eight.
void prepare_dpp8(Instruction& instruction, int order) {
  for (int lane = 0; lane < kLanes; ++lane)
    instruction.dpp_sources.push_back((lane & ~7) | (order >> lane % 8 * 3 & 7));
  instruction.dpp_lanes = ~u64{0};
  instruction.flags |= kZeroMissingLanes;
}

void prepare_dpp(Instruction& instruction, Modifiers& modifiers) {
  if (modifiers.take("fi")) instruction.flags |= kFetchInactiveLanes;
  if (const int order = modifiers.take_list("dpp8", -1, 3); order >= 0) return prepare_dpp8(instruction, order);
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
      {"row_share", [](int lane, int n) { return (lane & ~15) | n; }},
      {"row_xmask", [](int lane, int n) { return lane ^ n; }},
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

void add_implicit_source(Instruction& instruction, Modifiers& modifiers, int written_sources) {
  const Opcode& opcode = *instruction.opcode;
  Operand& implicit = instruction.operands[instruction.operand_count];
  if (opcode.flags & kAccumulates) implicit = instruction.operands[0];
  if (opcode.flags & kReadsVcc) {
    implicit = {Operand::kScalar, u8(wave_size(instruction.architecture) / 32), kVcc};
    instruction.touch(implicit);
  }
  if (opcode.flags & kTruthTable)
    implicit = {.kind = Operand::kConstant, .value = u64(modifiers.take_number("bitop3", 0))};
  if (opcode.flags & kSignedness) implicit = {.kind = Operand::kConstant, .value = modifiers.take_list("neg_lo", 0)};
  const bool has_implicit =
      implicit.kind != Operand::kOff || opcode.sources[opcode.source_count - 1].kind == Type::kLaneIndex;
  if (written_sources + has_implicit != opcode.source_count) fail("unknown form with %d sources", written_sources);
}

void prepare_pairs(Operand* sources, Modifiers& modifiers) {
  const u32 low = modifiers.take_list("neg_lo", 0), high = modifiers.take_list("neg_hi", 0);
  if ((low ^ high) & 3 || high & ~low) fail("unknown modifier: the two halves' signs differ");
  if (sources[0].is_real || sources[1].is_real) fail("unknown form with a constant for a pair of halves");
  for (int i = 0; i < 3; ++i) sources[i].negate |= low >> i & 1, sources[i].is_pair = i < 2;
}

// An operand whose name ends in .l or .h has its half already; op_sel only repeats that.
void pick_halves(Instruction& instruction, Modifiers& modifiers, int written_sources) {
  const Opcode& opcode = *instruction.opcode;
  Operand &destination = instruction.operands[0], *sources = instruction.operands + instruction.first_source;
  const u32 upper = modifiers.take_list("op_sel", 0);
  const u32 halves = opcode.flags & kMixedPrecision ? modifiers.take_list("op_sel_hi", 0) : 0;
  for (int i = 0; i < written_sources; ++i) {
    sources[i].from_half = halves >> i & 1;
    const Type type = sources[i].from_half ? lanes::kType<f16> : opcode.sources[i];
    resolve_constant(sources[i], type);
    if (sources[i].bits == 16) continue;
    if (upper >> i & 1 && type.bits != 16) fail("unknown modifier 'op_sel' on a source that is not 16 bits wide");
    if (sources[i].from_half || upper >> i & 1) sources[i].bits = 16, sources[i].shift = upper >> i & 1 ? 16 : 0;
  }
  if (instruction.first_source && destination.bits == 16) {
    instruction.preserve = true;
  } else if (opcode.flags & kKeepsOtherHalf) {
    instruction.preserve = true;
    destination.bits = 16;
    destination.shift = upper >> written_sources || opcode.flags & kWritesHighHalf ? 16 : 0;
  } else if (upper >> written_sources) {
    fail("unknown modifier 'op_sel' on this destination");
  }
}

}  // namespace

void prepare_vector(Instruction& instruction, Modifiers& modifiers) {
  const Opcode& opcode = *instruction.opcode;
  // RDNA's comparisons into EXEC or SCC name no destination.
  const bool names_result = opcode.result.kind != Type::kLaneBit || instruction.operand_count > opcode.source_count;
  instruction.first_source = opcode.flags & kWritesCarry ? 2 : names_result;
  const int written_sources = instruction.operand_count - instruction.first_source;
  add_implicit_source(instruction, modifiers, written_sources);

  Operand &destination = instruction.operands[0], *sources = instruction.operands + instruction.first_source;
  if (opcode.flags & kPairs) prepare_pairs(sources, modifiers);
  pick_halves(instruction, modifiers, written_sources);
  if (opcode.flags & kPicksByte) sources[0].bits = 8, sources[0].shift = 8 * modifiers.take_number("byte_sel", 0);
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

}  // namespace emulator
