// The rules that hardware does not enforce: waits, bounds and LDS races.
#include <algorithm>

#include "wave.h"

namespace emulator {
namespace {

std::string register_name(int id) {
  if (id >= kVectorRegisters) return format("s%d", id - kVectorRegisters);
  return id >= kFirstAgpr ? format("a%d", id - kFirstAgpr) : format("v%d", id);
}

std::string wait_for(Queue queue, u32 count, Architecture architecture) {
  constexpr const char* kGfx12Counters[] = {"loadcnt", "dscnt", "kmcnt"};
  if (architecture == Architecture::gfx12) return format("s_wait_%s %u", kGfx12Counters[queue], count);
  return format("s_waitcnt %s(%u)", queue == kVectorMemoryQueue ? "vmcnt" : "lgkmcnt", count);
}

bool is_finished(const LdsAccess& access) { return access.wave->scoreboard.finished(access.queue, access.ticket); }
bool is_published(const LdsAccess& access) { return access.wave->scoreboard.published(access.queue, access.ticket); }

// Two bits of sixteen, so that each of a block's up to 32 waves has a bit that any other wave lacks.
u16 mark_of(const Wave& wave) { return 1 << wave.index % 8 | 0x100 << wave.index / 8; }

const char* verb(const LdsAccess& access) { return access.kind == LdsAccess::kRead ? "reads" : "writes"; }

// Adds `self` to the bytes' own marks. Returns the waves whose earlier accesses could conflict with this one.
template <int kBytes>
u16 mark_bytes(const LdsAccess& access, u16 self, u16* own_marks, const u16* opposite_marks) {
  typedef u16 Waves __attribute__((vector_size(2 * kBytes), aligned(2), may_alias));
  const u32 bytes = kBytes == 1 ? access.bytes : kBytes;
  Waves same{}, opposite{};
  for_each_lane(access.lanes, [&](int lane) {
    for (u32 i = 0, at = access.addresses[lane]; i < bytes; i += kBytes) {
      Waves& own = *reinterpret_cast<Waves*>(own_marks + at + i);
      same |= own;
      opposite |= *reinterpret_cast<const Waves*>(opposite_marks + at + i);
      own |= self;
    }
  });
  return __builtin_reduce_or(access.kind == LdsAccess::kRead ? opposite : opposite | same);
}

constexpr u32 kPageBytes = 4096;

void clear_pages(std::vector<u16>& marks, u64& pages) {
  for_each_lane(pages, [&](size_t page) {
    const size_t first = std::min(page * kPageBytes, marks.size());
    std::fill_n(marks.data() + first, std::min<size_t>(kPageBytes, marks.size() - first), 0);
  });
  pages = 0;
}

bool may_race(const LdsAccess& earlier, const LdsAccess& access) {
  if (earlier.wave == access.wave)
    return earlier.queue == kVectorMemoryQueue && access.queue == kLdsQueue && !is_finished(earlier);
  return earlier.kind != access.kind || access.kind == LdsAccess::kWrite;
}

}  // namespace

void Scoreboard::reset() {
  awaited_ = {};
  for (int queue = 0; queue < kQueues; ++queue) issued_[queue] = finished_[queue] = published_[queue] = 0;
}

u32 Scoreboard::issue(Queue queue, const Instruction& instruction, const Operand* destination) {
  // vmcnt has six bits: a wave stalls instead of exceeding them, and the compiler counts on that.
  if (queue == kVectorMemoryQueue) wait(queue, 62);
  const u32 ticket = ++issued_[queue];
  for (int i = 0; destination && i < destination->count; ++i) {
    const int id = destination->id() + i;
    Load& load = loads_[id];
    if (!awaited_.contains(id)) {
      load.half_tickets[0] = load.half_tickets[1] = 0;
    } else if (load.queue != queue || queue == kScalarQueue) {
      report(id);  // Two loads may share a destination only if they write it in order.
    } else if (queue == kVectorMemoryQueue && instruction.architecture == Architecture::gfx12) {
      destination->bits == 16 ? check_half(*destination) : report(id);  // There, loads from memory need not.
    }
    awaited_.insert(id);
    load.instruction = &instruction, load.ticket = ticket, load.queue = queue;
    if (destination->shift == 0) load.half_tickets[0] = ticket;
    if (destination->shift + destination->bits == 32) load.half_tickets[1] = ticket;
  }
  return ticket;
}

void Scoreboard::wait(Queue queue, u32 allowed_outstanding) {
  if (issued_[queue] - finished_[queue] <= allowed_outstanding) return;
  finished_[queue] = issued_[queue] - allowed_outstanding;
  for (int word = 0; word < kRegisters / 64; ++word) {
    for_each_lane(awaited_.words[word], [&](int bit) {
      const Load& load = loads_[word * 64 + bit];
      if (finished(load.queue, load.ticket)) awaited_.erase(word * 64 + bit);
    });
  }
}

void Scoreboard::check_half(const Operand& half) const {
  const Load& load = loads_[half.id()];
  if (awaited_.contains(half.id()) && !finished(load.queue, load.half_tickets[half.shift / 16])) report(half.id());
}

void Scoreboard::report(const RegisterSet& touched) const {
  int id = 0;
  while (!awaited_.contains(id) || !touched.contains(id)) ++id;
  report(id);
}

void Scoreboard::report(int id) const {
  const Load& load = loads_[id];
  const u32 count = load.queue == kScalarQueue ? 0 : issued_[load.queue] - load.ticket;
  fail("missing wait: %s is still being loaded by '%s' at 0x%lx; it needs %s", register_name(id).c_str(),
       load.instruction->text.c_str(), load.instruction->address,
       wait_for(load.queue, count, load.instruction->architecture).c_str());
}

void GlobalMemory::search(u64 address, u32 bytes, bool write, int lane) {
  const Buffer* nearest = nullptr;
  u64 nearest_distance = ~u64{0};
  for (const Buffer& buffer : buffers_) {
    if (covers(buffer, address, bytes, write)) {
      last_ = buffer;
      return;
    }
    const u64 end = buffer.begin + buffer.bytes;
    const u64 distance = address < buffer.begin ? buffer.begin - address : address < end ? 0 : address - end;
    if (distance < nearest_distance) nearest = &buffer, nearest_distance = distance;
  }
  const std::string who = lane < 0 ? "the wave" : format("lane %d", lane);
  fail("out of bounds: %s %s %u bytes at 0x%lx, offset %ld from the nearest buffer (number %zd, %s, %lu bytes)",
       who.c_str(), write ? "writes" : "reads", bytes, address, i64(address - nearest->begin),
       nearest - buffers_.data(), nearest->writable ? "writable" : "read-only", nearest->bytes);
}

void Lds::reset(u32 bytes, bool tolerate_races) {
  tolerate_races_ = tolerate_races;
  bytes_ = bytes;
  words_.assign((bytes + 3) / 4, kPoison);
  arrivals_.assign(words_.size(), 0);
  std::ranges::fill(last_arrivals_, 0);
  readers_.assign(bytes, 0);
  writers_.assign(bytes, 0);
  accesses_.clear();
  read_pages_ = written_pages_ = 0;
}

// Returns whether the access may race with an earlier one.
bool Lds::mark(const LdsAccess& access) {
  const bool reads = access.kind == LdsAccess::kRead;
  u64 pages = 0;
  for (u64 lane = 0; lane < kLanes; ++lane)
    pages |= (access.lanes >> lane & 1) * 3 << access.addresses[lane] / kPageBytes % 64;
  (reads ? read_pages_ : written_pages_) |= pages;

  const auto mark_all = access.bytes == 16  ? mark_bytes<16>
                        : access.bytes == 8 ? mark_bytes<8>
                        : access.bytes == 4 ? mark_bytes<4>
                                            : mark_bytes<1>;
  const u16 self = mark_of(*access.wave);
  const u16 met =
      mark_all(access, self, reads ? readers_.data() : writers_.data(), reads ? writers_.data() : readers_.data());
  const bool arrives = access.queue == kVectorMemoryQueue;
  u32& last_arrival = last_arrivals_[access.wave->index];
  if (arrives)
    last_arrival = access.ticket;
  else if (met != self || access.wave->scoreboard.finished(kVectorMemoryQueue, last_arrival))
    return met & ~self;

  u32 latest = 0;
  for_each_lane(access.lanes, [&](int lane) {
    const u32 first = access.addresses[lane] / 4, last = (access.addresses[lane] + access.bytes - 1) / 4;
#pragma clang loop vectorize(disable) unroll(disable)
    for (u32 word = first; word <= last; ++word) {
      if (arrives)
        arrivals_[word] = access.ticket;
      else
        latest = std::max(latest, arrivals_[word]);
    }
  });
  return met & ~self || !access.wave->scoreboard.finished(kVectorMemoryQueue, latest);
}

void Lds::find_race(const LdsAccess& access) const {
  for (const LdsAccess& other : accesses_) {
    const bool same_wave = other.wave == access.wave;
    if (!may_race(other, access) || (tolerate_races_ && !same_wave)) continue;
    for_each_lane(access.lanes, [&](int lane) {
      for_each_lane(other.lanes, [&](int other_lane) {
        const u32 mine = access.addresses[lane], theirs = other.addresses[other_lane];
        if (mine >= theirs + other.bytes || theirs >= mine + access.bytes) return;
        fail("%s: lane %d %s LDS address %u, which lane %d of wave %d %s with '%s' at 0x%lx, %s",
             same_wave ? "missing wait" : "LDS race", lane, verb(access), std::max(mine, theirs), other_lane,
             other.wave->index, verb(other), other.instruction->text.c_str(), other.instruction->address,
             same_wave ? "and no s_waitcnt vmcnt covers that load"
                       : "and they are not parted by a wait on the earlier one followed by a barrier");
      });
    });
  }
}

void Lds::record(const LdsAccess& access) {
  // Nearly every access passes this test of all lanes at once.
  u32 highest = 0;
  for (const u32 address : access.addresses) highest = std::max(highest, address);
  for_each_lane(u64{highest} + access.bytes > bytes_ ? access.lanes : 0, [&](int lane) {
    if (u64{access.addresses[lane]} + access.bytes > bytes_)
      fail("out of bounds: lane %d %s %u bytes at LDS address %u; the block has %u bytes", lane, verb(access),
           access.bytes, access.addresses[lane], bytes_);
  });
  if (mark(access)) find_race(access);
  accesses_.push_back(access);
}

// A barrier orders only the accesses that were waited for ahead of it; the others stay on record.
void Lds::pass_barrier() {
  clear_pages(readers_, read_pages_);
  clear_pages(writers_, written_pages_);
  std::erase_if(accesses_, is_published);
  for (const LdsAccess& access : accesses_) mark(access);
}

}  // namespace emulator
