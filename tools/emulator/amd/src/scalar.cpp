// Scalar ALU and control flow.
#include <type_traits>

#include "program.h"
#include "wave.h"

namespace emulator {
namespace {

enum Flags : u32 {
  kSetsNonzero = 1,     // SCC = result != 0
  kReadsFirst = 2,      // the first operand is a source, whether or not it is also written
  kShortImmediate = 4,  // the constant is 16 bits, extended by the sign of its type
};

template <class T>
constexpr Type kScalarType{std::is_signed_v<T> ? Type::kSigned : Type::kUnsigned, sizeof(T) * 8};

void prepare_scalar(Instruction& instruction, Modifiers&) {
  const Opcode& opcode = *instruction.opcode;
  instruction.first_source = opcode.flags & kReadsFirst ? 0 : 1;
  for (int i = 0; i < opcode.source_count; ++i) {
    Operand& source = instruction.operands[instruction.first_source + i];
    resolve_constant(source, opcode.sources[i]);
    if (opcode.flags & kShortImmediate && opcode.sources[i].kind == Type::kSigned)
      source.value = sign_extend(source.value, 16);
  }
}

// A scalar operation is a function of (SCC, one or two sources). A bool result goes to SCC.
template <class Function, class Result, class... Sources>
void execute_scalar(Wave& wave, const Instruction& instruction) {
  const Operand* sources = instruction.operands + instruction.first_source;
  Result result;
  if constexpr (sizeof...(Sources) == 1)
    result = Function{}(wave.scc(), wave.scalar(sources[0]));
  else
    result = Function{}(wave.scc(), wave.scalar(sources[0]), wave.scalar(sources[1]));
  if constexpr (std::is_same_v<Result, bool>) {
    wave.scc() = result;
  } else {
    wave.set_scalar(instruction.operands[0], result);
    if (instruction.opcode->flags & kSetsNonzero) wave.scc() = result != 0;
  }
}

template <class Function, class Result, class... Sources>
Opcode describe(Result (Function::*)(u32&, Sources...) const, u32 flags) {
  return {.category = "salu",
          .execute = execute_scalar<Function, Result, Sources...>,
          .prepare = prepare_scalar,
          .flags = flags | (std::is_same_v<Result, bool> ? kReadsFirst : 0),
          .source_count = sizeof...(Sources),
          .sources = {kScalarType<Sources>...}};
}

template <class Function>
void add(OpcodeTable& table, std::string_view mnemonic, Function, u32 flags = 0) {
  table.add(mnemonic, describe(&Function::operator(), flags));
}

template <class Function>
void add_logic(OpcodeTable& table, const char* name, Function) {
  add(table, format("s_%s_b32", name), [](u32&, u32 a, u32 b) -> u32 { return Function{}(a, b); }, kSetsNonzero);
  add(table, format("s_%s_b64", name), [](u32&, u64 a, u64 b) -> u64 { return Function{}(a, b); }, kSetsNonzero);
  table.add(format("s_%s_saveexec_b64", name), {"salu", [](Wave& wave, const Instruction& instruction) {
                                                  const u64 before = wave.exec();
                                                  const u64 after =
                                                      Function{}(wave.scalar(instruction.operands[1]), before);
                                                  wave.set_scalar(instruction.operands[0], before);
                                                  wave.set_pair(kExec, after);
                                                  wave.scc() = after != 0;
                                                }});
}

template <class T>
void add_comparisons(OpcodeTable& table, const char* type) {
  const auto add_both = [&](const char* name, auto function) {
    add(table, format("s_cmp_%s_%s", name, type), function);
    add(table, format("s_cmpk_%s_%s", name, type), function, kShortImmediate);
  };
  add_both("eq", [](u32&, T a, T b) { return a == b; });
  add_both("lg", [](u32&, T a, T b) { return a != b; });
  add_both("lt", [](u32&, T a, T b) { return a < b; });
  add_both("le", [](u32&, T a, T b) { return a <= b; });
  add_both("gt", [](u32&, T a, T b) { return a > b; });
  add_both("ge", [](u32&, T a, T b) { return a >= b; });
}

template <class U>
void add_bit_operations(OpcodeTable& table) {
  using I = std::make_signed_t<U>;
  constexpr u32 kBits = sizeof(U) * 8;
  const auto name = [](const char* stem) { return format("%s%u", stem, kBits); };
  add(table, name("s_mov_b"), [](u32&, U a) { return a; });
  add(table, name("s_cmov_b"), [](u32& scc, U old, U a) { return scc ? a : old; }, kReadsFirst);
  add(table, name("s_cselect_b"), [](u32& scc, U a, U b) { return scc ? a : b; });
  add(table, name("s_not_b"), [](u32&, U a) { return ~a; }, kSetsNonzero);
  add(table, name("s_lshl_b"), [](u32&, U a, u32 b) { return a << b % kBits; }, kSetsNonzero);
  add(table, name("s_lshr_b"), [](u32&, U a, u32 b) { return a >> b % kBits; }, kSetsNonzero);
  add(table, name("s_ashr_i"), [](u32&, I a, u32 b) { return a >> b % kBits; }, kSetsNonzero);
  add(table, name("s_bfm_b"), [](u32&, u32 a, u32 b) -> U { return low_bits(a % kBits) << b % kBits; });
  add(
      table, name("s_bfe_u"), [](u32&, U a, u32 b) -> U { return a >> b % kBits & low_bits(b >> 16 & 127); },
      kSetsNonzero);
  add(
      table, name("s_bfe_i"),
      [](u32&, I a, u32 b) -> I { return sign_extend(a >> b % kBits, std::min(b >> 16 & 127, 64u)); }, kSetsNonzero);
  add(table, name("s_bcnt1_i32_b"), [](u32&, U a) { return std::popcount(a); }, kSetsNonzero);
  add(table, name("s_ff1_i32_b"), [](u32&, U a) { return first_one_from_bottom(a); });
  add(table, name("s_flbit_i32_b"), [](u32&, U a) { return first_one_from_top(a); });
  add(table, kBits == 32 ? "s_flbit_i32" : "s_flbit_i32_i64",
      [](u32&, I a) { return first_one_from_top<U>(a < 0 ? ~a : a); });
  add(table, name("s_bitcmp0_b"), [](u32&, U a, u32 b) { return (a >> b % kBits & 1) == 0; });
  add(table, name("s_bitcmp1_b"), [](u32&, U a, u32 b) { return (a >> b % kBits & 1) == 1; });
  add(table, name("s_bitset0_b"), [](u32&, U a, u32 b) { return a & ~(U{1} << b % kBits); }, kReadsFirst);
  add(table, name("s_bitset1_b"), [](u32&, U a, u32 b) { return a | U{1} << b % kBits; }, kReadsFirst);
}

u32 with_carry(u32& scc, u64 wide) { return scc = wide >> 32 != 0, wide; }
i32 with_overflow(u32& scc, i64 wide) { return scc = wide != i32(wide), wide; }

void add_arithmetic(OpcodeTable& table) {
  add(table, "s_add_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} + b); });
  add(table, "s_sub_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} - b); });
  add(table, "s_addc_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} + b + scc); });
  add(table, "s_subb_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} - b - scc); });
  add(table, "s_lshl1_add_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} * 2 + b); });
  add(table, "s_lshl2_add_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} * 4 + b); });
  add(table, "s_lshl3_add_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} * 8 + b); });
  add(table, "s_lshl4_add_u32", [](u32& scc, u32 a, u32 b) { return with_carry(scc, u64{a} * 16 + b); });
  const auto sum = [](u32& scc, i32 a, i32 b) { return with_overflow(scc, i64{a} + b); };
  const auto product = [](u32&, i32 a, i32 b) -> i32 { return i64{a} * b; };
  add(table, "s_add_i32", sum);
  add(table, "s_addk_i32", sum, kReadsFirst | kShortImmediate);
  add(table, "s_mul_i32", product);
  add(table, "s_mulk_i32", product, kReadsFirst | kShortImmediate);
  add(table, "s_movk_i32", [](u32&, i32 a) { return a; }, kShortImmediate);
  add(table, "s_cmovk_i32", [](u32& scc, i32 old, i32 a) { return scc ? a : old; }, kReadsFirst | kShortImmediate);
  add(table, "s_sub_i32", [](u32& scc, i32 a, i32 b) { return with_overflow(scc, i64{a} - b); });
  add(table, "s_mul_hi_u32", [](u32&, u32 a, u32 b) -> u32 { return u64{a} * b >> 32; });
  add(table, "s_mul_hi_i32", [](u32&, i32 a, i32 b) -> i32 { return i64{a} * b >> 32; });
  add(table, "s_min_i32", [](u32& scc, i32 a, i32 b) { return (scc = a < b) ? a : b; });
  add(table, "s_min_u32", [](u32& scc, u32 a, u32 b) { return (scc = a < b) ? a : b; });
  add(table, "s_max_i32", [](u32& scc, i32 a, i32 b) { return (scc = a >= b) ? a : b; });
  add(table, "s_max_u32", [](u32& scc, u32 a, u32 b) { return (scc = a >= b) ? a : b; });
  add(table, "s_abs_i32", [](u32&, i32 a) { return a < 0 ? -a : a; }, kSetsNonzero);
  add(table, "s_absdiff_i32", [](u32&, i32 a, i32 b) { return a - b < 0 ? b - a : a - b; }, kSetsNonzero);
  add(table, "s_sext_i32_i8", [](u32&, u32 a) -> i32 { return i8(a); });
  add(table, "s_sext_i32_i16", [](u32&, u32 a) -> i32 { return i16(a); });
  add(table, "s_brev_b32", [](u32&, u32 a) { return reverse_bits(a); });
  add(table, "s_brev_b64", [](u32&, u64 a) { return u64{reverse_bits(a)} << 32 | reverse_bits(a >> 32); });
  add(table, "s_pack_ll_b32_b16", [](u32&, u32 a, u32 b) { return (a & 0xffff) | b << 16; });
  add(table, "s_pack_lh_b32_b16", [](u32&, u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); });
  add(table, "s_pack_hh_b32_b16", [](u32&, u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
}

template <class Condition>
void add_branch(OpcodeTable& table, const char* mnemonic, Condition) {
  table.add(mnemonic, {"branch", [](Wave& wave, const Instruction& instruction) {
                         if (Condition{}(wave)) wave.next = instruction.target;
                       }});
}

void save_return_address(Wave& wave, const Instruction& instruction) {
  wave.set_scalar(instruction.operands[0], wave.block->program.base() + instruction.address + instruction.bytes);
}

void jump(Wave& wave, u64 address) {
  wave.next = wave.block->program.instruction_at(address - wave.block->program.base());
}

void prepare_wait(Instruction& instruction, Modifiers& modifiers) {
  // A counter's largest value means "do not wait".
  const i64 vector_memory = modifiers.take_number("vmcnt", 63), lds = modifiers.take_number("lgkmcnt", 15);
  instruction.offset = vector_memory == 63 ? -1 : vector_memory;
  instruction.second_offset = lds == 15 ? -1 : lds;
  modifiers.take("expcnt");
}

void execute_wait(Wave& wave, const Instruction& instruction) {
  wave.scoreboard.wait(kVectorMemoryQueue, instruction.offset);
  wave.scoreboard.wait(kLdsQueue, instruction.second_offset);
  if (instruction.second_offset == 0) wave.scoreboard.wait(kScalarQueue, 0);
}

// Accepts the changes that compilers make and that alter nothing here: fp32 subnormals, and rounding to nearest.
void prepare_mode_change(Instruction& instruction, Modifiers&) {
  const std::string& text = instruction.text;
  if (text.find("hwreg(HW_REG_MODE, 4, 2)") == text.npos && !text.ends_with("hwreg(HW_REG_MODE, 2, 2), 0"))
    fail("unknown modifier of a hardware register");
}

void add_control(OpcodeTable& table) {
  add_branch(table, "s_branch", [](Wave&) { return true; });
  add_branch(table, "s_cbranch_scc0", [](Wave& wave) { return !wave.scc(); });
  add_branch(table, "s_cbranch_scc1", [](Wave& wave) { return wave.scc(); });
  add_branch(table, "s_cbranch_vccz", [](Wave& wave) { return !wave.pair(kVcc); });
  add_branch(table, "s_cbranch_vccnz", [](Wave& wave) { return wave.pair(kVcc); });
  add_branch(table, "s_cbranch_execz", [](Wave& wave) { return !wave.exec(); });
  add_branch(table, "s_cbranch_execnz", [](Wave& wave) { return wave.exec(); });
  table.add("s_set_gpr_idx_on", {"salu", [](Wave& wave, const Instruction& instruction) {
                                   wave.relative_operands = instruction.operands[1].value;
                                   wave.sgpr[kM0] = (wave.sgpr[kM0] & 0xffff0f00) | wave.relative_operands << 12 |
                                                    u8(wave.scalar(instruction.operands[0]));
                                 }});
  table.add("s_set_gpr_idx_off", {"salu", [](Wave& wave, const Instruction&) { wave.relative_operands = 0; }});
  table.add("s_getpc_b64", {"salu", save_return_address});
  table.add("s_setpc_b64", {"branch", [](Wave& wave, const Instruction& instruction) {
                              jump(wave, wave.scalar(instruction.operands[0]));
                            }});
  table.add("s_swappc_b64", {"branch", [](Wave& wave, const Instruction& instruction) {
                               jump(wave, wave.scalar(instruction.operands[1]));
                               save_return_address(wave, instruction);
                             }});
  table.add("s_endpgm", {"branch", [](Wave& wave, const Instruction&) {
                           for (const Queue queue : {kVectorMemoryQueue, kLdsQueue}) wave.scoreboard.wait(queue, 0);
                           wave.state = Wave::kEnded;
                         }});
  table.add("s_trap", {"branch", [](Wave&, const Instruction&) { fail("the kernel trapped"); }});
  table.add("s_barrier", {"barrier", [](Wave& wave, const Instruction&) { wave.state = Wave::kAtBarrier; }});
  table.add("s_waitcnt", {"wait", execute_wait, prepare_wait});

  const Execute nothing = [](Wave&, const Instruction&) {};
  table.add("s_setreg_imm32_b32", {"salu", nothing, prepare_mode_change});
  for (const char* mnemonic : {"s_nop", "s_sleep", "s_setprio", "v_nop"}) table.add(mnemonic, {"nop", nothing});
  for (const char* mnemonic : {"buffer_wbl2", "buffer_inv", "buffer_invl2", "buffer_wbinvl1", "buffer_wbinvl1_vol",
                               "s_dcache_inv", "s_dcache_wb", "s_icache_inv"})
    table.add(mnemonic, {"cache", nothing,
                         [](Instruction&, Modifiers& modifiers) { modifiers.take("sc0"), modifiers.take("sc1"); }});
}

}  // namespace

void add_scalar_opcodes(OpcodeTable& table) {
  add_logic(table, "and", [](u64 a, u64 b) { return a & b; });
  add_logic(table, "or", [](u64 a, u64 b) { return a | b; });
  add_logic(table, "xor", [](u64 a, u64 b) { return a ^ b; });
  add_logic(table, "andn2", [](u64 a, u64 b) { return a & ~b; });
  add_logic(table, "orn2", [](u64 a, u64 b) { return a | ~b; });
  add_logic(table, "nand", [](u64 a, u64 b) { return ~(a & b); });
  add_logic(table, "nor", [](u64 a, u64 b) { return ~(a | b); });
  add_logic(table, "xnor", [](u64 a, u64 b) { return ~(a ^ b); });
  add_comparisons<i32>(table, "i32");
  add_comparisons<u32>(table, "u32");
  add(table, "s_cmp_eq_u64", [](u32&, u64 a, u64 b) { return a == b; });
  add(table, "s_cmp_lg_u64", [](u32&, u64 a, u64 b) { return a != b; });
  add_bit_operations<u32>(table);
  add_bit_operations<u64>(table);
  add_arithmetic(table);
  add_control(table);
}

}  // namespace emulator
