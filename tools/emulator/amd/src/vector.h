// A vector ALU instruction is declared as a function of one lane's values. Its parameter and result types say
// how operands are read and written; vector.cpp and vector_modifiers.cpp supply SDWA, DPP, packing and the EXEC mask.
#pragma once

#include <type_traits>
#include <utility>

#include "wave.h"

namespace emulator {

// This lane's bit of a scalar mask.
struct LaneBit {
  u32 value;
};
// This lane's number; it has no operand.
struct LaneIndex {
  u32 value;
};
template <class T>
struct WithCarry {
  T value;
  bool carry;
};

enum VectorFlags : u32 {
  kAccumulates = 1,     // the destination is also the last source
  kReadsVcc = 2,        // VCC is the last source
  kKeepsOtherHalf = 4,  // a 16-bit result leaves the rest of the register alone instead of zeroing it
  kWritesHighHalf = 8,
  kMixedPrecision = 16,
  kWritesCarry = 32,
  kWritesExec = 64,
  kTruthTable = 128,  // the bitop3 modifier is the last source
  kTranscendental = 256,
  kSignedness = 512,  // the neg_lo modifier, with a bit for each factor that is signed, is the last source
  kPicksByte = 1024,  // the byte_sel modifier picks from the source
  kPairs = 2048,      // the first two sources hold two 16-bit numbers each
};

// Instruction::flags
enum VectorModifierFlags : u32 { kZeroMissingLanes = 1, kSignExtendResult = 2, kFetchInactiveLanes = 4 };

namespace lanes {

template <class T>
constexpr Type kType{std::is_integral_v<T> ? (std::is_signed_v<T> ? Type::kSigned : Type::kUnsigned) : Type::kFloat,
                     sizeof(T) * 8};
template <>
inline constexpr Type kType<bool>{Type::kLaneBit, 1};
template <>
inline constexpr Type kType<LaneBit>{Type::kLaneBit, 1};
template <>
inline constexpr Type kType<LaneIndex>{Type::kLaneIndex, 32};
template <class T>
constexpr Type kType<WithCarry<T>> = kType<T>;

template <class T>
constexpr bool kHasCarry = requires(T result) { result.carry; };

template <class T>
[[gnu::always_inline]] inline T get(const u32* rows, int lane) {
  if constexpr (sizeof(T) == 8)
    return __builtin_bit_cast(T, rows[lane] | u64{rows[kLanes + lane]} << 32);
  else if constexpr (sizeof(T) == 4)
    return __builtin_bit_cast(T, rows[lane]);
  else
    return __builtin_bit_cast(T, u16(rows[lane]));
}

template <class T>
[[gnu::always_inline]] inline void put(u32* rows, int lane, T value) {
  if constexpr (kHasCarry<T>)
    put(rows, lane, value.value), rows[2 * kLanes + lane] = value.carry;
  else if constexpr (sizeof(T) == 8)
    rows[lane] = __builtin_bit_cast(u64, value), rows[kLanes + lane] = __builtin_bit_cast(u64, value) >> 32;
  else if constexpr (sizeof(T) == 4)
    rows[lane] = __builtin_bit_cast(u32, value);
  else if constexpr (sizeof(T) == 2)
    rows[lane] = __builtin_bit_cast(u16, value);
  else
    rows[lane] = value;
}

template <class Function, class Result, class... Sources, size_t... kIndex>
Opcode describe(Result (Function::*)(Sources...) const, std::index_sequence<kIndex...>) {
  const LaneFunction lanewise = [](u32* __restrict result, const u32* const* sources, int wave_size) {
    const u32* rows[] = {sources[kIndex]...};
#pragma clang loop vectorize(disable) unroll(disable)
    for (int left = wave_size; left > 0; left -= 32, result += 32, ((rows[kIndex] += 32), ...))
      for (int lane = 0; lane < 32; ++lane) put(result, lane, Function{}(get<Sources>(rows[kIndex], lane)...));
  };
  return {.flags = kHasCarry<Result> ? kWritesCarry : 0u,
          .lanewise = lanewise,
          .result = kType<Result>,
          .source_count = sizeof...(Sources),
          .sources = {kType<Sources>...}};
}

template <class Function, class Result, class... Sources>
Opcode describe(Result (Function::*call)(Sources...) const) {
  return describe(call, std::index_sequence_for<Sources...>{});
}

}  // namespace lanes

void prepare_vector(Instruction& instruction, Modifiers& modifiers);
void prepare_packed(Instruction& instruction, Modifiers& modifiers);

void add_described(OpcodeTable& table, std::string_view mnemonic, Opcode opcode, u32 flags);

template <class Function>
void add(OpcodeTable& table, std::string_view mnemonic, Function, u32 flags = 0) {
  add_described(table, mnemonic, lanes::describe(&Function::operator()), flags);
}

// Another mnemonic for the same function.
void add_alias(OpcodeTable& table, std::string_view mnemonic, std::string_view original, u32 flags = 0);

// The function applied to both halves of a register, or to both registers of a pair.
void add_packed(OpcodeTable& table, std::string_view mnemonic, std::string_view original);

// The function applied once, to scalar registers. A comparison's result goes to SCC.
void add_scalar_form(OpcodeTable& table, std::string_view mnemonic, std::string_view original);

// A move that adds M0 to the number of its source (bit 0) or of its destination (bit 3).
void add_relative_move(OpcodeTable& table, std::string_view mnemonic, u32 relative_operands);

void execute_dual(Wave& wave, const Instruction& instruction);

}  // namespace emulator
