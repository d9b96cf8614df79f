// Branches, waits, barriers, and the instructions that carry no data.
#include "program.h"
#include "wave.h"

namespace emulator {
namespace {

// A branch's operand may be a label; the program finds its target from the encoding.
template <class Condition>
void add_branch(OpcodeTable& table, const char* mnemonic, Condition) {
  const Execute branch = [](Wave& wave, const Instruction& instruction) {
    if (Condition{}(wave)) wave.next = instruction.target;
  };
  table.add(mnemonic, {.category = "branch", .execute = branch, .syntax = Syntax::kIgnored});
}

void save_return_address(Wave& wave, const Instruction& instruction) {
  wave.set_scalar(instruction.operands[0], wave.block->program.base() + instruction.address + instruction.bytes);
}

void jump(Wave& wave, u64 address) {
  wave.next = wave.block->program.instruction_at(address - wave.block->program.base());
}

void end_wave(Wave& wave, const Instruction&) {
  if (wave.signaled) fail("barrier: the wave ends between a signal and its wait");
  for (const Queue queue : {kVectorMemoryQueue, kLdsQueue}) wave.scoreboard.wait(queue, 0);
  wave.scoreboard.arrive();
  wave.state = Wave::kEnded;
}

void add_jumps(OpcodeTable& table) {
  add_branch(table, "s_branch", [](Wave&) { return true; });
  add_branch(table, "s_cbranch_scc0", [](Wave& wave) { return !wave.scc(); });
  add_branch(table, "s_cbranch_scc1", [](Wave& wave) { return wave.scc(); });
  add_branch(table, "s_cbranch_vccz", [](Wave& wave) { return !wave.vcc(); });
  add_branch(table, "s_cbranch_vccnz", [](Wave& wave) { return wave.vcc(); });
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
  table.add("s_endpgm", {"branch", end_wave});
  table.add("s_trap", {"branch", [](Wave&, const Instruction&) { fail("the kernel trapped"); }});
}

// A wait keeps its count for vector memory in `offset`, and for LDS in `second_offset`. -1 does not wait.
void set_counts(Instruction& instruction, int vector_memory, int lds) {
  // So does a counter's largest value.
  instruction.offset = vector_memory == 63 ? -1 : vector_memory;
  instruction.second_offset = lds == (is_rdna(instruction.architecture) ? 63 : 15) ? -1 : lds;
}

void wait_for_loads(Wave& wave, const Instruction& instruction) {
  wave.scoreboard.wait(kVectorMemoryQueue, instruction.offset);
  wave.scoreboard.wait(kLdsQueue, instruction.second_offset);
}

// Before gfx12, scalar loads share the counter of LDS.
void wait_for_all(Wave& wave, const Instruction& instruction) {
  wait_for_loads(wave, instruction);
  if (instruction.second_offset == 0) wave.scoreboard.wait(kScalarQueue, 0);
}

void prepare_named_counts(Instruction& instruction, Modifiers& modifiers) {
  const int vector_memory = modifiers.take_number("vmcnt", -1);
  set_counts(instruction, vector_memory, modifiers.take_number("lgkmcnt", -1));
  modifiers.take("expcnt");
}

// gfx12's waits have a number, with a count of six bits at each of these places; -1 for none.
template <int kLoadShift, int kLdsShift>
void prepare_packed_counts(Instruction& instruction, Modifiers&) {
  const auto count = [&](int shift) { return shift < 0 ? -1 : int(instruction.operands[0].value >> shift & 63); };
  set_counts(instruction, count(kLoadShift), count(kLdsShift));
}

void wait_for_scalar_loads(Wave& wave, const Instruction& instruction) {
  if (instruction.operands[0].value == 0) wave.scoreboard.wait(kScalarQueue, 0);
}

// gfx12 splits the barrier in two. What a wave does in between is ordered with neither side.
void signal_barrier(Wave& wave, const Instruction&) {
  if (wave.signaled) fail("barrier: a second signal, with no wait since the first");
  wave.signaled = true;
  wave.scoreboard.arrive();
}

void wait_at_barrier(Wave& wave, const Instruction&) {
  if (!wave.signaled) fail("barrier: a wait with no signal before it");
  wave.signaled = false;
  wave.state = Wave::kAtBarrier;
}

void prepare_barrier(Instruction& instruction, Modifiers&) {
  if (u16(instruction.operands[0].value) != 0xffff) fail("unknown form: a barrier other than the block's");
}

void add_without_effect(OpcodeTable& table, const char* category, std::initializer_list<const char*> mnemonics) {
  for (const char* mnemonic : mnemonics)
    table.add(mnemonic,
              {.category = category, .execute = [](Wave&, const Instruction&) {}, .syntax = Syntax::kIgnored});
}

void add_waits_and_barriers(OpcodeTable& table) {
  // RDNA counts stores apart. They take effect at once here, and no rule depends on them.
  add_without_effect(table, "wait",
                     {"s_waitcnt_vscnt", "s_wait_storecnt", "s_wait_expcnt", "s_wait_samplecnt", "s_wait_bvhcnt"});
  if (table.architecture != Architecture::gfx12) {
    table.add("s_waitcnt", {"wait", wait_for_all, prepare_named_counts}).syntax = Syntax::kModifiersOnly;
    table.add("s_barrier", {"barrier", [](Wave& wave, const Instruction& instruction) {
                              signal_barrier(wave, instruction), wait_at_barrier(wave, instruction);
                            }});
    return;
  }
  table.add("s_wait_loadcnt", {"wait", wait_for_loads, prepare_packed_counts<0, -1>});
  table.add("s_wait_dscnt", {"wait", wait_for_loads, prepare_packed_counts<-1, 0>});
  table.add("s_wait_loadcnt_dscnt", {"wait", wait_for_loads, prepare_packed_counts<8, 0>});
  table.add("s_wait_storecnt_dscnt", {"wait", wait_for_loads, prepare_packed_counts<-1, 0>});
  table.add("s_wait_kmcnt", {"wait", wait_for_scalar_loads});
  table.add("s_barrier_signal", {"wait", signal_barrier, prepare_barrier});
  table.add("s_barrier_wait", {"barrier", wait_at_barrier, prepare_barrier});
}

// Accepts the changes that compilers make and that alter nothing here: fp32 subnormals, and rounding to nearest.
void prepare_mode_change(Instruction& instruction, Modifiers&) {
  const std::string& text = instruction.text;
  if (text.find("_MODE, 4, 2)") == text.npos && !text.ends_with("_MODE, 2, 2), 0") && text != "s_round_mode 0x0")
    fail("unknown modifier of a hardware register");
}

void prepare_message(Instruction&, Modifiers& modifiers) {
  if (modifiers.take_text("sendmsg") != "MSG_DEALLOC_VGPRS") fail("unknown message");
}

void add_hints(OpcodeTable& table) {
  const Execute nothing = [](Wave&, const Instruction&) {};
  table.add("s_setreg_imm32_b32", {"salu", nothing, prepare_mode_change});
  table.alias("s_round_mode", "s_setreg_imm32_b32");
  add_without_effect(table, "salu", {"s_denorm_mode"});
  table.add("s_sendmsg", {"nop", nothing, prepare_message}).syntax = Syntax::kModifiersOnly;
  add_without_effect(table, "nop",
                     {"s_nop", "s_sleep", "s_setprio", "v_nop", "s_clause", "s_delay_alu", "s_wait_alu",
                      "s_waitcnt_depctr", "s_set_inst_prefetch_distance"});
  add_without_effect(table, "cache",
                     {"buffer_wbl2", "buffer_inv", "buffer_invl2", "buffer_wbinvl1", "buffer_wbinvl1_vol",
                      "s_dcache_inv", "s_dcache_wb", "s_icache_inv", "buffer_gl0_inv", "buffer_gl1_inv", "global_wb",
                      "global_inv", "s_prefetch_data", "s_prefetch_inst", "s_prefetch_inst_pc_rel"});
  table.find("global_inv")->execute = [](Wave& wave, const Instruction& instruction) {
    wave.scoreboard.issue(kVectorMemoryQueue, instruction);  // it counts as a load
  };
}

}  // namespace

void add_control_opcodes(OpcodeTable& table) {
  add_jumps(table);
  add_waits_and_barriers(table);
  add_hints(table);
}

}  // namespace emulator
