// The scalar ALU.
#include <type_traits>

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

// EXEC = function(source, EXEC). The destination gets the old EXEC, or else the new one.
template <class Function, bool kSaves = true>
void change_exec(Wave& wave, const Instruction& instruction) {
  const u64 before = wave.exec();
  const u64 after = Function{}(wave.scalar(instruction.operands[1]), before) & wave.all_lanes;
  wave.set_scalar(instruction.operands[0], kSaves ? before : after);
  wave.set_pair(kExec, after);
  wave.scc() = after != 0;
}

template <class Function>
void add_logic(OpcodeTable& table, const char* name, Function) {
  add(table, format("s_%s_b32", name), [](u32&, u32 a, u32 b) -> u32 { return Function{}(a, b); }, kSetsNonzero);
  add(table, format("s_%s_b64", name), [](u32&, u64 a, u64 b) -> u64 { return Function{}(a, b); }, kSetsNonzero);
  table.add(format("s_%s_saveexec_b%d", name, wave_size(table.architecture)), {"salu", change_exec<Function>});
  table.add(format("s_%s_wrexec_b%d", name, wave_size(table.architecture)), {"salu", change_exec<Function, false>});
}

// M0 is added to the number of one operand's register.
template <int kIndexed>
void move_relative(Wave& wave, const Instruction& instruction) {
  Instruction moved{.operands = {instruction.operands[0], instruction.operands[1]}};
  Operand& indexed = moved.operands[kIndexed];
  const u64 index = u64{indexed.index} + wave.sgpr[kM0];
  if (index + indexed.count > kVcc) fail("out of bounds: relative register s%lu", index);
  indexed.index = index;
  moved.touch(indexed);
  wave.scoreboard.check(moved);
  wave.set_scalar(moved.operands[0], wave.scalar(moved.operands[1]));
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
  table.add(name("s_movreld_b"), {"salu", move_relative<0>, prepare_constants});
  table.add(name("s_movrels_b"), {"salu", move_relative<1>});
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
  add(table, name("s_bcnt0_i32_b"), [](u32&, U a) { return std::popcount(U(~a)); }, kSetsNonzero);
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
  add(table, "s_add_nc_u64", [](u32&, u64 a, u64 b) { return a + b; });
  add(table, "s_sub_nc_u64", [](u32&, u64 a, u64 b) { return a - b; });
  add(table, "s_mul_u64", [](u32&, u64 a, u64 b) { return a * b; });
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
  add(table, "s_pack_hl_b32_b16", [](u32&, u32 a, u32 b) { return a >> 16 | b << 16; });
  add(table, "s_pack_hh_b32_b16", [](u32&, u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
}

}  // namespace

void add_scalar_opcodes(OpcodeTable& table) {
  add_logic(table, "and", [](u64 a, u64 b) { return a & b; });
  add_logic(table, "or", [](u64 a, u64 b) { return a | b; });
  add_logic(table, "xor", [](u64 a, u64 b) { return a ^ b; });
  add_logic(table, "andn2", [](u64 a, u64 b) { return a & ~b; });
  add_logic(table, "orn2", [](u64 a, u64 b) { return a | ~b; });
  add_logic(table, "andn1", [](u64 a, u64 b) { return ~a & b; });
  add_logic(table, "orn1", [](u64 a, u64 b) { return ~a | b; });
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
}

}  // namespace emulator
