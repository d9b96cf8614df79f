// The state of a wave, and of the block around it.
#pragma once

#include "instruction.h"

namespace emulator {

// A NaN as fp32, fp16, bf16 and OCP fp8, and far out of range as an index.
constexpr u32 kPoison = 0x7fff7fff;

template <class Visit>
void for_each_lane(u64 lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

// Vector memory and LDS operations each finish in order. Scalar loads do not, so only a count of zero covers them.
enum Queue : u8 { kVectorMemoryQueue, kLdsQueue, kScalarQueue, kQueues };

// Loads take effect at once; this remembers which results the hardware need not have delivered yet.
class Scoreboard {
 public:
  void reset();
  u32 issue(Queue queue, const Instruction& instruction, const Operand* destination = nullptr);
  void wait(Queue queue, u32 allowed_outstanding);
  bool finished(Queue queue, u32 ticket) const { return ticket <= finished_[queue]; }
  // A barrier orders what had finished when the wave arrived at it.
  void arrive() { std::memcpy(published_, finished_, sizeof published_); }
  bool published(Queue queue, u32 ticket) const { return ticket <= published_[queue]; }
  u32 next_ticket(Queue queue) const { return issued_[queue] + 1; }
  void check(const Instruction& instruction) const {
    if (awaited_.overlaps(instruction.touched)) report(instruction.touched);
  }
  // For an operand that is half of a register, whose other half may still be loading.
  void check_half(const Operand& half) const;

 private:
  [[noreturn]] void report(const RegisterSet& touched) const;
  [[noreturn]] void report(int id) const;

  struct Load {
    const Instruction* instruction;
    u32 ticket;
    Queue queue;
    u32 half_tickets[2];  // of the latest load into each half of the register
  };
  RegisterSet awaited_;
  Load loads_[kRegisters];
  u32 issued_[kQueues], finished_[kQueues], published_[kQueues];
};

struct LdsAccess {
  enum Kind : u8 { kRead, kWrite, kAtomic };
  const Instruction* instruction;
  const Wave* wave;
  Kind kind;
  Queue queue;
  u32 ticket;
  u32 bytes;
  u64 lanes;
  u32 addresses[kLanes];
};

// The block's LDS, with a record of who has touched each byte since the last barrier.
class Lds {
 public:
  void reset(u32 bytes, bool tolerate_races);
  u8* data() { return reinterpret_cast<u8*>(words_.data()); }
  void record(const LdsAccess& access);
  void pass_barrier();

 private:
  bool mark(const LdsAccess& access);
  void find_race(const LdsAccess& access) const;

  u32 bytes_ = 0;
  bool tolerate_races_ = false;
  std::vector<u32> words_;
  std::vector<u16> readers_, writers_;      // per byte, the waves' marks ORed together
  std::vector<u32> arrivals_;               // per word, the ticket of the latest load that went straight to LDS
  u32 last_arrivals_[32];                   // per wave, the same for all words
  u64 read_pages_ = 0, written_pages_ = 0;  // where those bits need clearing
  std::vector<LdsAccess> accesses_;
};

// Cycles lost to bank conflicts. `paired` marks one half of a ds_read2 or ds_write2.
u32 conflict_cycles(const LdsAccess& access, bool paired, Architecture architecture);

class GlobalMemory {
 public:
  explicit GlobalMemory(std::vector<Buffer> buffers) : buffers_(std::move(buffers)) {}

  u8* locate(u64 address, u32 bytes, bool write, int lane) {
    if (!covers(last_, address, bytes, write)) search(address, bytes, write, lane);
    return reinterpret_cast<u8*>(address);
  }

 private:
  static bool covers(const Buffer& buffer, u64 address, u32 bytes, bool write) {
    const u64 offset = address - buffer.begin;
    return offset < buffer.bytes && bytes <= buffer.bytes - offset && (buffer.writable || !write);
  }
  void search(u64 address, u32 bytes, bool write, int lane);

  std::vector<Buffer> buffers_;
  Buffer last_{};
};

struct Block {
  Architecture architecture;
  Program& program;
  GlobalMemory memory;
  Lds lds;
  u32 scratch_bytes;            // per lane
  std::vector<u64>* conflicts;  // by instruction number; null unless profiling
};

struct Wave {
  enum State { kRunning, kAtBarrier, kEnded };

  alignas(64) u32 vgpr[kVectorRegisters][kLanes];
  u32 sgpr[kScalarRegisters];
  const Instruction* next;
  State state;
  int index;
  int size;
  u64 all_lanes;
  bool signaled;          // between the two halves of gfx12's barrier
  u32 relative_operands;  // set by s_set_gpr_idx_on: bits 0 to 2 for sources, bit 3 for the destination
  Block* block;
  Scoreboard scoreboard;
  std::vector<u32> scratch;

  u64 pair(int first) const { return load_unaligned<u64>(sgpr + first); }
  void set_pair(int first, u64 value) { std::memcpy(sgpr + first, &value, sizeof value); }
  u64 exec() const { return pair(kExec) & all_lanes; }
  u64 vcc() const { return pair(kVcc) & all_lanes; }
  void require_all_lanes() const {
    if (exec() != all_lanes) fail("this instruction needs every lane active");
  }
  u32& scc() { return sgpr[kScc]; }

  u64 scalar(const Operand& operand) const {
    return operand.kind != Operand::kScalar ? operand.value
           : operand.count == 1             ? sgpr[operand.index]
                                            : pair(operand.index);
  }
  void set_scalar(const Operand& operand, u64 value) {
    if (operand.count == 1)
      sgpr[operand.index] = value;
    else if (operand.count == 2)
      set_pair(operand.index, value);
  }
  u32* row(const Operand& operand, int i = 0) { return vgpr[operand.index + i]; }

  void write(u32* __restrict row, const u32* __restrict values, u64 lanes) {
    if (lanes == low_bits(kLanes))
      std::memcpy(row, values, kLanes * sizeof(u32));
    else if (lanes == low_bits(32))
      std::memcpy(row, values, 32 * sizeof(u32));
    else
      for_each_lane(lanes, [&](int lane) { row[lane] = values[lane]; });
  }
};

}  // namespace emulator
