// Named barriers and mbarriers.
#include "table.h"

namespace ptx {
namespace {

// Arrives once, however often it is called, and gives the barrier once the warp may go on. A warp counts as 32 threads.
const NamedBarrier* pass(Warp& warp, u32 name, u32 expected, bool waits, u32 ayes = 0) {
  if (name >= 16 || expected % kLanes) fail("invalid barrier: number ", name, " for ", expected, " threads");
  NamedBarrier& barrier = warp.block->barriers[name];
  if (warp.awaited_generation < 0) {
    if (barrier.arrived && barrier.expected != expected) {
      fail("invalid barrier: number ", name, " is in use for ", barrier.expected, " threads, not ", expected);
    }
    barrier.expected = expected;
    barrier.arrived += kLanes;
    barrier.votes += std::popcount(ayes & warp.active), barrier.voters += std::popcount(warp.active);
    warp.awaited_generation = barrier.generation;
  }
  const u32 needed = expected ? expected : warp.block->live_warps * kLanes;
  if (warp.awaited_generation == barrier.generation && barrier.arrived >= needed) {
    barrier = {.generation = barrier.generation + 1, .last_votes = barrier.votes, .last_voters = barrier.voters};
    warp.signal();
  }
  if (waits && warp.awaited_generation == barrier.generation) {
    warp.stall("barrier ", name, ", which has ", barrier.arrived, " of ", needed, " threads");
    return nullptr;
  }
  warp.awaited_generation = -1;
  return &barrier;
}

template <bool kWaits>
Action decode_barrier(Instruction& in, Modifiers& modifiers) {
  modifiers.ignore({"aligned"});
  in.gathers = Gathers::kLiveLanes;
  if (in.operands.size() != 2 && !(kWaits && in.operands.size() == 1)) return {};
  return [](Warp& warp, const Instruction& in) {
    pass(warp, warp.uniform(in.operands[0]), in.operands.size() > 1 ? warp.uniform(in.operands[1]) : 0, kWaits);
  };
}

template <bool kNeedsAll>
Action decode_vote(Instruction& in, Modifiers&) {
  in.gathers = Gathers::kLiveLanes;
  if (in.operands.size() != 3 && in.operands.size() != 4) return {};
  return [](Warp& warp, const Instruction& in) {
    const u32 expected = in.operands.size() == 4 ? warp.uniform(in.operands[2]) : 0;
    const u32 ayes = warp.lanes_where(in.operands.back().low);
    const NamedBarrier* barrier = pass(warp, warp.uniform(in.operands[1]), expected, true, ayes);
    if (!barrier) return;
    const bool result = kNeedsAll ? barrier->last_votes == barrier->last_voters : barrier->last_votes > 0;
    warp.for_each_lane([&](int lane) { warp[in.operands[0]][lane] = result; });
  };
}

// It lies in its 8 bytes of shared memory, so that a stray store to it shows.
struct Mbarrier {
  static constexpr u32 kMagic = 0x2d;
  u16 arrivals, pending;
  i32 bytes : 24;
  u32 parity : 1, magic : 7;

  static Mbarrier& raw(Block& block, u32 address) { return *reinterpret_cast<Mbarrier*>(block.at(address, 8, 8)); }
  static Mbarrier& at(Block& block, u32 address) {
    if (raw(block, address).magic != kMagic) fail("invalid barrier: no mbarrier is initialised at ", address);
    return raw(block, address);
  }

  void update(u32 arriving, i64 more_bytes) {
    if (arriving > pending) fail("invalid barrier: an arrival too many in a phase that awaits ", i32(bytes), " bytes");
    if (std::abs(bytes + more_bytes) >= 1 << 20) fail("invalid barrier: its count of bytes is out of range");
    pending -= arriving, bytes += more_bytes;
    if (pending == 0 && bytes == 0) pending = arrivals, parity ^= 1;
  }
};

Action decode_mbarrier(Instruction& in, Modifiers& modifiers) {
  modifiers.require({"shared", "shared::cta"}), modifiers.require({"b64"});
  modifiers.ignore({"acquire", "release", "cta"});
  if (modifiers.take("init") && in.operands.size() == 2) {
    return [](Warp& warp, const Instruction& in) {
      warp.for_each_lane([&](int lane) {
        const u32 count = warp[in.operands[1]][lane];
        if (count == 0 || count > 0xffff) fail("invalid barrier: ", count, " arrivals");
        Mbarrier::raw(*warp.block, warp.address(in.operands[0], lane)) = {u16(count), u16(count), 0, 0,
                                                                          Mbarrier::kMagic};
      });
    };
  }
  if (modifiers.take("test_wait") && modifiers.take("parity") && in.operands.size() == 3) {
    return [](Warp& warp, const Instruction& in) {
      Slot done{};
      warp.for_each_lane([&](int lane) {
        done[lane] = Mbarrier::at(*warp.block, warp.address(in.operands[1], lane)).parity != warp[in.operands[2]][lane];
      });
      warp.write(in.operands[0].low, done);
    };
  }
  // The hardware may give up waiting, but need not.
  if (modifiers.take("try_wait") && modifiers.take("parity") && in.operands.size() == 3) {
    return [](Warp& warp, const Instruction& in) {
      Slot done{};
      bool any_done = false;
      u32 address = 0;
      warp.for_each_lane([&](int lane) {
        address = warp.address(in.operands[1], lane);
        const u32 parity = warp[in.operands[2]][lane];
        if (parity > 1) fail("invalid barrier: parity ", parity);
        any_done |= done[lane] = Mbarrier::at(*warp.block, address).parity != parity;
      });
      if (any_done) return warp.write(in.operands[0].low, done);
      const Mbarrier& barrier = Mbarrier::at(*warp.block, address);
      warp.stall("the mbarrier at offset ", address - kSharedBegin, ", whose phase of parity ", u32(barrier.parity),
                 " lacks ", barrier.pending, " of ", barrier.arrivals, " arrivals and ", i32(barrier.bytes), " bytes");
    };
  }
  const bool arrives = modifiers.take("arrive"), expects = modifiers.take("expect_tx");
  if (!(arrives || expects) || in.operands.size() != 1u + arrives + expects) return {};
  return [=](Warp& warp, const Instruction& in) {
    warp.for_each_lane([&](int lane) {
      Mbarrier::at(*warp.block, warp.address(in.operands[arrives], lane))
          .update(arrives, expects ? warp[in.operands.back()][lane] : 0);
    });
    warp.signal();
  };
}

}  // namespace

void Block::complete_bytes(u32 barrier, i64 bytes) {
  Mbarrier::at(*this, barrier).update(0, -bytes);
  grid->signalled = true;
}

void add_barriers(Table& table) {
  table.families["bar.sync"] = table.families["barrier.sync"] = decode_barrier<true>;
  table.families["bar.arrive"] = table.families["barrier.arrive"] = decode_barrier<false>;
  table.families["bar.red.or.pred"] = decode_vote<false>;
  table.families["bar.red.and.pred"] = decode_vote<true>;
  table.families["mbarrier"] = decode_mbarrier;
}

}  // namespace ptx
