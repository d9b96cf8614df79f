// Instructions that move values between lanes without touching memory.
#include <cstdio>

#include "wave.h"

namespace emulator {
namespace {

void read_first_lane(Wave& wave, const Instruction& instruction) {
  const int lane = wave.exec() ? std::countr_zero(wave.exec()) : 0;
  wave.set_scalar(instruction.operands[0], wave.row(instruction.operands[1])[lane]);
}

void read_lane(Wave& wave, const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  wave.set_scalar(operands[0], wave.row(operands[1])[wave.scalar(operands[2]) % wave.size]);
}

void write_lane(Wave& wave, const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  wave.row(operands[0])[wave.scalar(operands[2]) % wave.size] = wave.scalar(operands[1]);
}

void swap_registers(Wave& wave, const Instruction& instruction) {
  const Operand &first = instruction.operands[0], &second = instruction.operands[1];
  for_each_lane(wave.exec(), [&](int lane) {
    u32 &a = wave.row(first)[lane], &b = wave.row(second)[lane];
    const u32 difference = (a >> first.shift ^ b >> second.shift) & low_bits(first.bits);
    a ^= difference << first.shift, b ^= difference << second.shift;
  });
}

// The odd groups of `size` lanes in the first register trade places with the even groups in the second.
void swap_lane_groups(Wave& wave, const Instruction& instruction) {
  wave.require_all_lanes();
  const int size = instruction.opcode->size;
  u32 *first = wave.row(instruction.operands[0]), *second = wave.row(instruction.operands[1]);
  for (int lane = 0; lane < kLanes; ++lane)
    if (!(lane & size)) std::swap(first[lane + size], second[lane]);
}

enum PermlaneFlags : u32 { kReadsInactiveLanes = 1, kZeroForInactiveLanes = 2 };

void prepare_permlane(Instruction& instruction, Modifiers& modifiers) {
  prepare_constants(instruction, modifiers);
  instruction.flags = modifiers.take_list("op_sel", 0);
}

// Each lane reads one lane of its own row of 16, or of the other row if `size` is 16. Two scalars choose which, with
// four bits for each lane of a row; the `_var` forms have a vector of choices.
void permute_in_rows(Wave& wave, const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  const u64 choices = u32(wave.scalar(operands[2])) | wave.scalar(operands[3]) << 32;
  const u64 readable = instruction.flags & kReadsInactiveLanes ? wave.all_lanes : wave.exec();
  u32 result[kLanes];
  for_each_lane(wave.exec(), [&](int lane) {
    const u32 choice = operands[2].kind == Operand::kVector ? wave.row(operands[2])[lane] : choices >> lane % 16 * 4;
    const int other = ((lane & 16) ^ instruction.opcode->size) | (choice & 15);
    result[lane] = readable >> other & 1                       ? wave.row(operands[1])[other]
                   : instruction.flags & kZeroForInactiveLanes ? 0
                                                               : wave.row(operands[0])[lane];
  });
  wave.write(wave.row(operands[0]), result, wave.exec());
}

void prepare_permute(Instruction& instruction, Modifiers& modifiers) {
  instruction.offset = modifiers.take_number("offset", 0);
}

void finish_on_lds_queue(Wave& wave, const Instruction& instruction, const u32* result) {
  wave.write(wave.row(instruction.operands[0]), result, wave.exec());
  wave.scoreboard.issue(kLdsQueue, instruction, &instruction.operands[0]);
}

template <bool kPull>
void permute(Wave& wave, const Instruction& instruction) {
  const u32 *addresses = wave.row(instruction.operands[1]), *data = wave.row(instruction.operands[2]);
  u32 result[kLanes] = {};
  for_each_lane(wave.exec(), [&](int lane) {
    const int other = (addresses[lane] + instruction.offset) / 4 & (wave.size - 1);
    if (!kPull)
      result[other] = data[lane];
    else if (wave.exec() >> other & 1)
      result[lane] = data[other];
  });
  finish_on_lds_queue(wave, instruction, result);
}

int swizzle_source(const std::string& pattern, int lane) {
  int n[4];
  char bits[6];
  if (std::sscanf(pattern.c_str(), "swizzle(QUAD_PERM,%d,%d,%d,%d)", n, n + 1, n + 2, n + 3) == 4)
    return (lane & ~3) | n[lane % 4];
  if (std::sscanf(pattern.c_str(), "swizzle(SWAP,%d)", n) == 1) return lane ^ n[0];
  if (std::sscanf(pattern.c_str(), "swizzle(REVERSE,%d)", n) == 1) return lane ^ (n[0] - 1);
  if (std::sscanf(pattern.c_str(), "swizzle(BROADCAST,%d,%d)", n, n + 1) == 2) return (lane & -n[0]) | n[1];
  if (std::sscanf(pattern.c_str(), "swizzle(BITMASK_PERM,\"%5[01pi]\")", bits) != 1)
    fail("unknown modifier 'offset:%s'", pattern.c_str());
  for (int i = 0; i < 5; ++i) {
    const int bit = 16 >> i;
    lane = bits[i] == '0' ? lane & ~bit : bits[i] == '1' ? lane | bit : bits[i] == 'i' ? lane ^ bit : lane;
  }
  return lane;
}

void prepare_swizzle(Instruction& instruction, Modifiers& modifiers) {
  const std::string pattern = modifiers.take_text("offset");
  for (int lane = 0; lane < kLanes; ++lane)
    instruction.dpp_sources.push_back(pattern.empty() ? lane & 32 : swizzle_source(pattern, lane));
}

void swizzle(Wave& wave, const Instruction& instruction) {
  const u32* data = wave.row(instruction.operands[1]);
  u32 result[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int other = instruction.dpp_sources[lane];
    result[lane] = wave.exec() >> other & 1 ? data[other] : 0;
  }
  finish_on_lds_queue(wave, instruction, result);
}

}  // namespace

void add_cross_lane_opcodes(OpcodeTable& table) {
  table.add("v_readfirstlane_b32", {"valu", read_first_lane});
  table.add("v_readlane_b32", {"valu", read_lane});
  table.add("v_writelane_b32", {"valu", write_lane, prepare_constants});
  table.add("v_swap_b32", {"valu", swap_registers});
  table.alias("v_swap_b16", "v_swap_b32");
  for (const char* form : {"b32", "var_b32"}) {
    table.add(format("v_permlane16_%s", form), {"valu", permute_in_rows, prepare_permlane, 0, 0});
    table.add(format("v_permlanex16_%s", form), {"valu", permute_in_rows, prepare_permlane, 0, 16});
  }
  const Prepare all_lanes_active = [](Instruction&, Modifiers& modifiers) {
    modifiers.take("bound_ctrl"), modifiers.take("fi");
  };
  table.add("v_permlane16_swap_b32", {"valu", swap_lane_groups, all_lanes_active, 0, 16});
  table.add("v_permlane32_swap_b32", {"valu", swap_lane_groups, all_lanes_active, 0, 32});
  table.add("ds_permute_b32", {"lds", permute<false>, prepare_permute});
  table.add("ds_bpermute_b32", {"lds", permute<true>, prepare_permute});
  table.add("ds_swizzle_b32", {"lds", swizzle, prepare_swizzle});
}

}  // namespace emulator
