// The state of one launch: its grid, the blocks that are resident, and their warps.
#pragma once

#include <random>

#include "kernel.h"

namespace ptx {

struct Buffer {
  u64 begin, bytes;
  bool writable;

  bool holds(u64 address, u64 size) const { return address - begin <= bytes && size <= bytes - (address - begin); }
};

struct Launch {
  std::array<u32, 3> grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
  std::vector<Buffer> buffers;
  int resident_blocks;
  u64 seed;
};

void run(const Kernel& kernel, const Launch& launch);

// A generic address is a global one, or carries its space in its top byte.
enum class Space : u8 { kGlobal, kShared, kLocal, kParam, kConst, kGeneric };
constexpr u64 window_of(Space space) { return u64(space) << 56; }

constexpr u32 kPieceBytes = 16;

// Part of an asynchronous copy. Past its live bytes, a load writes zeros and a store does nothing.
struct Piece {
  u8* global;
  u32 shared;
  u8 bytes, live_bytes;
};

// The groups that commit_group closes and wait_group waits for, oldest first.
template <class Item>
class Groups {
 public:
  void add(Item item) { items_.push_back({committed_, std::move(item)}); }
  void commit() { ++committed_; }
  bool empty() const { return items_.empty(); }
  u32 open_group() const { return committed_; }
  bool finished(u32 group) const { return group < finished_; }

  // Visits the items of all but the latest `pending` groups.
  template <class Visit>
  void visit(u32 pending, Visit visit) {
    for (auto& [group, item] : items_) {
      if (group + pending < committed_) visit(item);
    }
  }

  template <class Finish>
  void wait(u32 pending, Finish finish) {
    visit(pending, finish);
    std::erase_if(items_, [&](const auto& entry) { return entry.first + pending < committed_; });
    if (committed_ > finished_ + pending) finished_ = committed_ - pending;
  }

 private:
  std::vector<std::pair<u32, Item>> items_;
  u32 committed_ = 0, finished_ = 0;
};

using PieceData = std::array<u8, kPieceBytes>;

// What an asynchronous reader saw in shared memory when it started.
struct Snapshot {
  std::vector<u32> addresses;
  std::vector<PieceData> data;
};

struct BulkLoad {
  std::vector<Piece> pieces;
  u32 barrier;
};

struct BulkStore {
  std::vector<Piece> pieces;
  Snapshot source;
  bool adds_floats, has_read = false;
};

struct Product {
  const Instruction* instruction;
  Snapshot operands;
};

struct Grid {
  const Kernel& kernel;
  const Launch& launch;
  std::mt19937_64 random;
  bool signalled = false;  // something has happened that a stalled warp may be waiting for
  u64 polls = 0;           // of global memory, since the last signal
  std::string* deadlock_report = nullptr;
  const Buffer* latest_buffer = nullptr;

  u8* global(u64 address, u64 bytes, bool writes);
};

struct NamedBarrier {
  u32 arrived = 0, expected = 0, generation = 0;  // in threads; 0 expects every warp that is left
  u32 votes = 0, voters = 0, last_votes = 0, last_voters = 0;
};

struct Block {
  Grid* grid;
  std::array<u32, 3> index;
  std::vector<u8> shared;
  std::vector<u32> stored_at;  // for each piece, the value of `proxy_fences` when a thread last changed it
  u32 proxy_fences = 1;
  std::array<NamedBarrier, 16> barriers;
  std::vector<BulkLoad> loads;
  u32 live_warps = 0;

  u8* at(u32 address, u32 bytes, u32 alignment) {
    if (address < kSharedBegin || u64{address} + bytes > shared.size()) {
      fail("out of bounds: ", bytes, " bytes at shared address ", address, "; the block has ", kSharedBegin, " to ",
           shared.size());
    }
    if (address & (alignment - 1)) fail("misaligned: shared address ", address, " is no multiple of ", alignment);
    return &shared[address];
  }

  // A thread's store, within one piece. wgmma and TMA see it only after a proxy fence.
  void store(u32 address, const void* from, u32 bytes) {
    u8* to = at(address, bytes, bytes);
    if (std::memcmp(to, from, bytes)) stored_at[address / kPieceBytes] = proxy_fences;
    std::memcpy(to, from, bytes);
  }

  void take(Snapshot& snapshot, u32 address);
  bool unchanged(const Snapshot& snapshot) const;
  void complete_bytes(u32 barrier, i64 bytes);
  void land_load(size_t index);
};

// Lanes of a warp that are at the same instruction.
struct Path {
  u32 next, lanes;
  bool stalled = false;
};

enum class Outcome : u8 { kDone, kYield, kStall };

struct Warp {
  Block* block;
  u32 index;
  std::vector<Slot> slots;
  std::vector<u8> local;
  std::vector<Path> paths;
  u32 live = 0, active = 0;
  Outcome outcome = Outcome::kDone;
  i64 awaited_generation = -1;  // of the named barrier at which it has arrived
  std::array<Groups<Piece>, kLanes> copies;
  std::array<Groups<BulkStore>, kLanes> stores;
  Groups<Product> products;
  std::vector<u32> product_of;  // for each slot, 1 + the latest group of products to write it

  Grid& grid() const { return *block->grid; }
  Slot& operator[](const Operand& operand) { return slots[operand.low]; }
  u64 wide(const Operand& operand, int lane) const {
    return u64{slots[operand.high][lane]} << 32 | slots[operand.low][lane];
  }
  u64 address(const Operand& operand, int lane) const { return wide(operand, lane) + operand.offset; }
  u32 lanes_where(u32 predicate_slot) const;
  u64 uniform(const Operand& operand, bool is_wide = false) const;
  void write(u32 slot, const Slot& values);  // the active lanes
  u8* locate(Space space, u64 address, u32 bytes, int lane, bool writes);

  template <class Visit>
  void for_each_lane(Visit visit) const {
    for (u32 rest = active; rest; rest &= rest - 1) visit(std::countr_zero(rest));
  }

  // The instruction will be tried again after the next signal.
  template <class... Parts>
  void stall(const Parts&... awaited) {
    outcome = Outcome::kStall;
    if (grid().deadlock_report) *grid().deadlock_report += join(" waits for ", awaited...);
  }

  // Often ends the warp's turn, so that whoever it has let go can overtake it.
  void signal() {
    grid().signalled = true;
    if (grid().random() % 2) outcome = Outcome::kYield;
  }

  void finish_stores();
};

// Swizzles by `span` bytes (16 is none): bits 7 and up of an address flip its bits 4 and up.
constexpr u32 swizzled(u32 address, u32 span) { return address ^ (address >> 3 & (span - kPieceBytes)); }

// The emulator's contents for a CUtensorMap.
struct TensorMap {
  static constexpr u32 kMagic = 0x70616d74;
  u32 magic;
  u8 rank, element_bytes, swizzle_span;
  bool is_f32;
  u64 base;
  u64 sizes[5], strides[5];
  u16 box[5];
};

}  // namespace ptx
