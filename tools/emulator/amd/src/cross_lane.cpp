// Instructions that move values between lanes without touching memory.
#include <cstdio>

#include "wave.h"

namespace emulator {
namespace {

void prepare_constants(Instruction& instruction, Modifiers&) {
  for (Operand& operand : instruction.operands) resolve_constant(operand, {Type::kUnsigned, 32});
}

void read_first_lane(Wave& wave, const Instruction& instruction) {
  const int lane = wave.exec() ? std::countr_zero(wave.exec()) : 0;
  wave.set_scalar(instruction.operands[0], wave.row(instruction.operands[1])[lane]);
}

void read_lane(Wave& wave, const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  wave.set_scalar(operands[0], wave.row(operands[1])[wave.scalar(operands[2]) % kLanes]);
}

void write_lane(Wave& wave, const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  wave.row(operands[0])[wave.scalar(operands[2]) % kLanes] = wave.scalar(operands[1]);
}

void swap_registers(Wave& wave, const Instruction& instruction) {
  u32 *first = wave.row(instruction.operands[0]), *second = wave.row(instruction.operands[1]);
  for_each_lane(wave.exec(), [&](int lane) { std::swap(first[lane], second[lane]); });
}

void require_all_lanes(const Wave& wave) {
  if (wave.exec() != kAllLanes) fail("this instruction is modelled only with every lane active");
}

// The odd groups of `size` lanes in the first register trade places with the even groups in the second.
void swap_lane_groups(Wave& wave, const Instruction& instruction) {
  require_all_lanes(wave);
  const int size = instruction.opcode->size;
  u32 *first = wave.row(instruction.operands[0]), *second = wave.row(instruction.operands[1]);
  for (int lane = 0; lane < kLanes; ++lane)
    if (!(lane & size)) std::swap(first[lane + size], second[lane]);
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
    const int other = (addresses[lane] + instruction.offset) / 4 % kLanes;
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
