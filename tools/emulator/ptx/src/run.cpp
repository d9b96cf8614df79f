// Runs a launch. The warps of the resident blocks take turns in a seeded order, each until it stalls or signals.
#include <algorithm>
#include <numeric>
#include <utility>

#include "machine.h"

namespace ptx {
namespace {

constexpr auto kLaneBits = [] {
  std::array<u32, kLanes> bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1u << lane;
  return bits;
}();

}  // namespace

u32 Warp::lanes_where(u32 predicate_slot) const {
  u32 lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= -u32(slots[predicate_slot][lane] != 0) & kLaneBits[lane];
  return lanes;
}

u64 Warp::uniform(const Operand& operand, bool is_wide) const {
  const auto word = [&](u32 slot) {
    const u32 first = slots[slot][std::countr_zero(active)];
    u32 others = 0;
    for (int lane = 0; lane < kLanes; ++lane) others |= -u32(slots[slot][lane] != first) & kLaneBits[lane];
    if (others & active) fail("divergence: lanes ", Hex{others & active}, " disagree on an operand");
    return first;
  };
  return (is_wide ? u64{word(operand.high)} << 32 : 0) | word(operand.low);
}

void Warp::write(u32 slot, const Slot& values) {
  u32* __restrict to = slots[slot].data();
  const u32 lanes = active;
  if (lanes == kAllLanes) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = values[lane];
  } else {
    for (int lane = 0; lane < kLanes; ++lane)
      to[lane] ^= (to[lane] ^ values[lane]) & -u32((lanes & kLaneBits[lane]) != 0);
  }
}

namespace {

constexpr u64 kMostPolls = 1 << 26;

std::string place_of(const Warp& warp, u32 lanes) {
  const auto& [x, y, z] = warp.block->index;
  return join("warp ", warp.index, " of block (", x, ", ", y, ", ", z, "), lanes ", Hex{lanes});
}

std::string text_of(const Instruction& in, const Warp& warp) {
  return join("instruction ", &in - warp.grid().kernel.code.data(), ": ", in.text.substr(0, 120));
}

u32 absent_lanes(Warp& warp, const Instruction& in) {
  if (in.gathers == Gathers::kWholeWarp) return ~warp.active;
  if (in.gathers == Gathers::kLiveLanes) return warp.live & ~warp.active;
  u32 members = 0;
  warp.for_each_lane([&](int lane) {
    const u32 mask = warp[in.operands.back()][lane];
    if (!(mask >> lane & 1)) fail("divergence: lane ", lane, " is not in its own mask, ", Hex{mask});
    members |= mask;
  });
  return members & warp.live & ~warp.active;
}

// ptxas sees through a move, so one only passes on the duty to wait.
void check_results_of_products(Warp& warp, const Instruction& in) {
  if (in.operands.empty() || in.is_product()) return;
  u32 awaited = 0;
  for (size_t index = in.shape[0]; index < in.operands.size(); ++index) {
    const u32 group = warp.product_of[in.operands[index].low];
    if (group && !warp.products.finished(group - 1)) awaited = group;
  }
  if (awaited && !in.mnemonic.starts_with("mov.")) fail("missing wait: a wgmma is still writing an operand");
  warp.product_of[in.operands[0].low] = awaited;
}

// Runs a path until it stalls, yields, splits or ends, or might meet another: that is, at `meeting` or after a jump.
void follow(Warp& warp, size_t index, u32 meeting) {
  const Instruction* code = warp.grid().kernel.code.data();
  const u32 lanes = warp.paths[index].lanes;
  const bool alone = warp.paths.size() == 1;
  u32 next = warp.paths[index].next;
  warp.outcome = Outcome::kDone;
  try {
    while (next != meeting && warp.outcome == Outcome::kDone) {
      const Instruction& in = code[next];
      warp.active = in.guard == kSink ? lanes : lanes & (warp.lanes_where(in.guard) ^ -u32(in.guard_negated));
      if (!warp.active) {
        ++next;
      } else if (in.flow == Flow::kNext) {
        if (const u32 absent = in.gathers == Gathers::kNone ? 0 : absent_lanes(warp, in)) {
          warp.stall("its lanes ", Hex{absent});
          break;
        }
        if (!warp.products.empty()) check_results_of_products(warp, in);
        in.action(warp, in);
        next += warp.outcome != Outcome::kStall;
      } else if (in.flow == Flow::kBranch && warp.active == lanes && alone) {
        next = in.target;
      } else {
        if (in.flow == Flow::kBranch) warp.paths.push_back({in.target, warp.active});
        if (in.flow == Flow::kExit) warp.live &= ~warp.active;
        for (Path& path : warp.paths) path.stalled &= in.flow != Flow::kExit;
        warp.paths[index].lanes &= ~warp.active;
        ++next;
        break;
      }
    }
  } catch (const Fault& fault) {
    fail(fault.what(), "\n  at ", text_of(code[next], warp), "\n  in ", place_of(warp, warp.active));
  }
  warp.paths[index].next = next;
  warp.paths[index].stalled = warp.outcome == Outcome::kStall;
}

// The earliest path goes first, which lets those behind catch up. False if none can go on.
bool take_turn(Warp& warp) {
  auto& paths = warp.paths;
  for (Path& path : paths) path.stalled = false;
  while (true) {
    const size_t index = std::ranges::find(paths, false, &Path::stalled) - paths.begin();
    if (index == paths.size()) return false;
    follow(warp, index, index + 1 < paths.size() ? paths[index + 1].next : ~0u);
    std::ranges::sort(paths, {}, &Path::next);
    std::erase_if(paths, [](const Path& path) { return !path.lanes; });
    for (size_t at = paths.size(); at-- > 1;) {
      if (paths[at].next != paths[at - 1].next) continue;
      paths[at - 1] = {paths[at].next, paths[at].lanes | paths[at - 1].lanes};
      paths.erase(paths.begin() + at);
    }
    if (warp.outcome == Outcome::kYield) return true;
  }
}

std::array<u32, 3> unflatten(u64 index, const std::array<u32, 3>& sizes) {
  return {u32(index % sizes[0]), u32(index / sizes[0] % sizes[1]), u32(index / sizes[0] / sizes[1])};
}

void poison(std::vector<u8>& memory, size_t bytes) {
  memory.resize(bytes);
  for (size_t at = 0; at < bytes; ++at) memory[at] = at % 2 ? u8(kPoison >> 8) : u8(kPoison);
}

class Scheduler {
 public:
  Scheduler(const Kernel& kernel, const Launch& launch)
      : grid_{kernel, launch, std::mt19937_64(launch.seed)},
        unstarted_(u64{launch.grid[0]} * launch.grid[1] * launch.grid[2]),
        seats_(std::min<size_t>(unstarted_.size(), launch.resident_blocks)) {
    std::iota(unstarted_.begin(), unstarted_.end(), 0);
    std::shuffle(unstarted_.begin(), unstarted_.end(), grid_.random);
  }

  void run() {
    for (Seat& seat : seats_) start_block(seat);
    while (!ready_.empty() || !stalled_.empty()) {
      // Most loads land only when nothing else can happen.
      if ((ready_.empty() || grid_.random() % 16 == 0) && !land_a_load() && ready_.empty()) report_deadlock();
      if (grid_.polls > kMostPolls) report_deadlock();
      if (std::exchange(grid_.signalled, false)) {
        ready_.insert(ready_.end(), stalled_.begin(), stalled_.end());
        stalled_.clear();
        grid_.polls = 0;
      }
      std::swap(ready_[grid_.random() % ready_.size()], ready_.back());
      Warp& warp = *ready_.back();
      if (take_turn(warp)) continue;
      ready_.pop_back();
      warp.live ? stalled_.push_back(&warp) : retire(warp);
    }
  }

 private:
  struct Seat : Block {
    std::vector<Warp> warps;
  };

  void start_block(Seat& seat) {
    const Kernel& kernel = grid_.kernel;
    const Launch& launch = grid_.launch;
    const u32 threads = launch.block[0] * launch.block[1] * launch.block[2];
    seat.grid = &grid_;
    seat.index = unflatten(unstarted_.back(), launch.grid);
    unstarted_.pop_back();
    poison(seat.shared, kSharedBegin + kernel.static_shared_bytes + launch.dynamic_shared_bytes);
    seat.stored_at.assign(seat.shared.size() / kPieceBytes + 1, 0);
    seat.barriers = {};
    seat.live_warps = (threads + kLanes - 1) / kLanes;
    seat.warps.resize(seat.live_warps);
    for (u32 index = 0; index < seat.live_warps; ++index) {
      Warp& warp = seat.warps[index];
      warp = {.block = &seat, .index = index, .slots = std::move(warp.slots)};
      warp.slots = kernel.initial_slots;
      warp.product_of.resize(warp.slots.size());
      poison(warp.local, kLanes * kernel.local_bytes);
      warp.live = low_bits(std::min<u32>(threads - index * kLanes, kLanes));
      warp.paths = {{0, warp.live}};
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto thread = unflatten(index * kLanes + lane, launch.block);
        warp.slots[kLaneId][lane] = lane;
        for (int axis = 0; axis < 3; ++axis) {
          warp.slots[kTid + axis][lane] = thread[axis], warp.slots[kNtid + axis][lane] = launch.block[axis];
          warp.slots[kCtaid + axis][lane] = seat.index[axis], warp.slots[kNctaid + axis][lane] = launch.grid[axis];
        }
      }
      ready_.push_back(&warp);
    }
  }

  void retire(Warp& warp) {
    Seat& seat = static_cast<Seat&>(*warp.block);
    warp.finish_stores();
    grid_.signalled = true;
    if (--seat.live_warps > 0) return;
    if (!seat.loads.empty()) fail("missing wait: a block ended while a bulk load was writing its shared memory");
    if (!unstarted_.empty()) start_block(seat);
  }

  bool land_a_load() {
    const size_t first = grid_.random() % seats_.size();
    for (size_t step = 0; step < seats_.size(); ++step) {
      Seat& seat = seats_[(first + step) % seats_.size()];
      if (!seat.loads.empty()) return seat.land_load(grid_.random() % seat.loads.size()), true;
    }
    return grid_.signalled;
  }

  // Tries each stalled instruction of the first block that is left once more, and lets it say what it lacks.
  [[noreturn]] void report_deadlock() {
    std::string report = "deadlock:";
    grid_.deadlock_report = &report;
    for (Warp& warp : std::ranges::find_if(seats_, &Seat::live_warps)->warps) {
      for (size_t index = 0; index < warp.paths.size(); ++index) {
        const Path path = warp.paths[index];
        report += "\n  " + place_of(warp, path.lanes);
        path.stalled ? follow(warp, index, path.next + 1) : void(report += " polls global memory");
        report += "\n    at " + text_of(grid_.kernel.code[path.next], warp);
      }
    }
    throw Fault(report);
  }

  Grid grid_;
  std::vector<u64> unstarted_;
  std::vector<Seat> seats_;
  std::vector<Warp*> ready_, stalled_;
};

}  // namespace

void run(const Kernel& kernel, const Launch& launch) { Scheduler(kernel, launch).run(); }

}  // namespace ptx
