// A decoded instruction, and the table that gives each mnemonic its meaning.
#pragma once

#include <string>
#include <vector>

#include "emulator.h"
#include "numbers.h"

namespace emulator {

// A vector register is a row of this many words. A wave of 32 lanes leaves the upper half unused.
constexpr int kLanes = 64;

// One numbering covers every register: VGPRs, then AGPRs, then the scalar file in its hardware order.
constexpr int kFirstAgpr = 256;
constexpr int kVectorRegisters = 512;
constexpr int kScalarRegisters = 128;
constexpr int kRegisters = kVectorRegisters + kScalarRegisters;
constexpr int kVcc = 106, kFirstTtmp = 108, kM0 = 124, kScc = 125, kExec = 126;  // SCC borrows a reserved slot

// Upper halves of the flat addresses that mean LDS and scratch; no host pointer has them.
constexpr u32 kLdsAperture = 0x10000000, kScratchAperture = 0x20000000;

struct RegisterSet {
  u64 words[kRegisters / 64] = {};

  void insert(int id) { words[id / 64] |= u64{1} << id % 64; }
  void erase(int id) { words[id / 64] &= ~(u64{1} << id % 64); }
  bool contains(int id) const { return words[id / 64] >> id % 64 & 1; }
  bool overlaps(const RegisterSet& other) const {
    u64 common = 0;
    for (int i = 0; i < kRegisters / 64; ++i) common |= words[i] & other.words[i];
    return common != 0;
  }
};

struct Operand {
  enum Kind : u8 { kOff, kVector, kScalar, kConstant };
  Kind kind = kOff;
  u8 count = 0;  // registers
  u16 index = 0;
  bool negate = false, absolute = false, sign_extend = false;
  bool is_real = false;     // a constant written like 0.5, whose bits depend on the operand's type
  bool is_pair = false;     // of 16-bit numbers, in a dot product
  bool from_half = false;   // mixed-precision FMA
  u8 shift = 0, bits = 32;  // the part of the register that SDWA, op_sel, or a suffix .l or .h picks
  u64 value = 0;

  int id() const { return kind == kScalar ? kVectorRegisters + index : index; }
};

// How an instruction reads an operand or writes its result.
struct Type {
  enum Kind : u8 { kUnsigned, kSigned, kFloat, kLaneBit, kLaneIndex };
  Kind kind = kUnsigned;
  u8 bits = 0;
};

// The modifiers of one instruction. Whatever its opcode does not take is reported as unknown.
class Modifiers {
 public:
  void add(std::string_view token);
  bool take(std::string_view name);
  std::string take_text(std::string_view name);
  i64 take_number(std::string_view name, i64 otherwise);
  u32 take_list(std::string_view name, u32 otherwise, int bits_each = 1);  // [a,b,c] packed from bit 0
  void require_all_taken() const;

 private:
  std::vector<std::pair<std::string, std::string>> entries_;
};

struct Wave;
struct Instruction;
using Execute = void (*)(Wave&, const Instruction&);
using Prepare = void (*)(Instruction&, Modifiers&);

// Computes all lanes, active or not. A 64-bit value takes two rows; a carry goes to the third row.
using LaneFunction = void (*)(u32* result, const u32* const* sources, int wave_size);

// What follows a mnemonic.
enum class Syntax : u8 { kOperands, kModifiersOnly, kIgnored };

struct Opcode {
  const char* category = "";
  Execute execute = nullptr;
  Prepare prepare = nullptr;
  u32 flags = 0;  // each family of instructions gives these two its own meaning
  u32 size = 0;
  LaneFunction lanewise = nullptr;
  LaneFunction saturating = nullptr;
  Type result;
  u8 source_count = 0;
  Type sources[4];
  Syntax syntax = Syntax::kOperands;
};

struct Instruction {
  Execute execute = nullptr;
  const Opcode* opcode = nullptr;
  RegisterSet touched;  // none of these may be awaiting a load
  Operand operands[7];
  u8 operand_count = 0;
  u8 first_source = 1;
  Architecture architecture;
  u32 flags = 0;
  i32 offset = 0, second_offset = 0;

  // Vector ALU
  bool clamp = false, preserve = false;
  f32 output_scale = 1;
  u8 select_low = 0, select_high = 0, negate_low = 0, negate_high = 0;
  u64 dpp_lanes = 0;
  std::vector<i8> dpp_sources;      // -1 where a lane has no source
  std::vector<Instruction> halves;  // of a dual-issue instruction

  u64 address = 0;
  u32 bytes = 0;
  u32 number = 0;  // among all decoded instructions of the code object
  const Instruction* target = nullptr;
  std::string text;
  std::string problem;  // why it cannot be executed

  void refuse(std::string reason);
  void touch(const Operand& operand) {
    for (int i = 0; i < operand.count; ++i) touched.insert(operand.id() + i);
  }
};

class OpcodeTable {
 public:
  static const OpcodeTable& of(Architecture architecture);

  const Architecture architecture;
  Opcode& add(std::string_view mnemonic, const Opcode& opcode);
  // Another name for an instruction that the table has.
  Opcode& alias(std::string_view mnemonic, std::string_view original);
  Opcode* find(std::string_view mnemonic) const;

 private:
  explicit OpcodeTable(Architecture architecture);
  struct Entries;
  Entries* entries_;
};

void add_scalar_opcodes(OpcodeTable& table);
void add_control_opcodes(OpcodeTable& table);
void add_integer_opcodes(OpcodeTable& table);
void add_float_opcodes(OpcodeTable& table);
void add_compare_opcodes(OpcodeTable& table);
void add_cross_lane_opcodes(OpcodeTable& table);
void add_mfma_opcodes(OpcodeTable& table);
void add_wmma_opcodes(OpcodeTable& table);
void add_memory_opcodes(OpcodeTable& table);
void add_atomic_opcodes(OpcodeTable& table);
void add_rdna_opcodes(OpcodeTable& table);  // last: it builds on the others

Instruction decode(std::string_view text, const OpcodeTable& table);

// Gives a constant operand the bits that it has when read as this type.
void resolve_constant(Operand& operand, Type type);

// Reads every constant operand as 32 bits.
void prepare_constants(Instruction& instruction, Modifiers&);

[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string format(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace emulator
