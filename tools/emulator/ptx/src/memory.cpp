// Address checks, loads, stores and atomics.
#include "table.h"

namespace ptx {

u8* Grid::global(u64 address, u64 bytes, bool writes) {
  const auto allows = [&](const Buffer& buffer) {
    return buffer.holds(address, bytes) && (buffer.writable || !writes);
  };
  if (!latest_buffer || !allows(*latest_buffer)) {
    const auto& buffers = launch.buffers;
    if (buffers.empty()) fail("out of bounds: the launch has no buffers");
    const auto found = std::find_if(buffers.begin(), buffers.end(), allows);
    if (found == buffers.end()) {
      const auto distance = [&](const Buffer& buffer) {
        return address < buffer.begin ? buffer.begin - address
                                      : address - std::min(address, buffer.begin + buffer.bytes);
      };
      const auto nearest = std::ranges::min_element(buffers, {}, distance);
      fail("out of bounds: ", writes ? "a write of " : "a read of ", bytes, " bytes at offset ",
           i64(address - nearest->begin), " from the nearest buffer (number ", nearest - buffers.begin(),
           nearest->writable ? ", " : ", read-only, ", nearest->bytes, " bytes)");
    }
    latest_buffer = &*found;
  }
  return reinterpret_cast<u8*>(address);
}

namespace {

void resolve(Space& space, u64& address) {
  if (space != Space::kGeneric && space != Space::kGlobal) return;
  const auto window = Space(address >> 56);
  const bool visible = space == Space::kGeneric ? window < Space::kGeneric : window == Space::kConst;
  space = visible ? window : Space::kGlobal;
  address -= window_of(space);
}

}  // namespace

u8* Warp::locate(Space space, u64 address, u32 bytes, int lane, bool writes) {
  resolve(space, address);
  if (space == Space::kShared) return block->at(address, bytes, bytes);
  if (address & (bytes - 1)) fail("misaligned: ", bytes, " bytes at ", Hex{address}, " in lane ", lane);
  if (space == Space::kGlobal) return grid().global(address, bytes, writes);
  const auto within = [&](const char* name, const u8* begin, u64 size, bool writable) {
    if (u64{u32(address)} + bytes > size || (writes && !writable)) {
      fail("out of bounds: ", writes ? "a write of " : "a read of ", bytes, " bytes at ", u32(address), " in ", size,
           " bytes of ", name);
    }
    return const_cast<u8*>(begin) + u32(address);
  };
  const Kernel& kernel = grid().kernel;
  const auto& parameters = grid().launch.parameters;
  if (space == Space::kParam) return within("parameters", parameters.data(), parameters.size(), false);
  if (space == Space::kLocal)
    return within("local memory", local.data() + lane * kernel.local_bytes, kernel.local_bytes, true);
  return within("constants", kernel.constant_memory.data(), kernel.constant_memory.size(), false);
}

namespace {

template <class T>
void load(Warp& warp, const Instruction& in, Space space) {
  const u32 count = in.shape[0];
  warp.for_each_lane([&](int lane) {
    const u8* from = warp.locate(space, warp.address(in.operands[count], lane), count * sizeof(T), lane, false);
    for (u32 index = 0; index < count; ++index) {
      const u64 value = load_unaligned<T>(from + index * sizeof(T));
      warp.slots[in.operands[index].low][lane] = value;
      warp.slots[in.operands[index].high][lane] = value >> 32;
    }
  });
}

template <class T>
void store(Warp& warp, const Instruction& in, Space stated_space) {
  const u32 count = in.shape[1];
  warp.for_each_lane([&](int lane) {
    T values[4];
    for (u32 index = 0; index < count; ++index) values[index] = warp.wide(in.operands[1 + index], lane);
    Space space = stated_space;
    u64 address = warp.address(in.operands[0], lane);
    resolve(space, address);
    if (space == Space::kShared) return warp.block->store(address, values, count * sizeof(T));
    std::memcpy(warp.locate(space, address, count * sizeof(T), lane, true), values, count * sizeof(T));
  });
}

// Takes the modifiers that only order or cache an access. True if other blocks may be watching, or watched.
bool is_strong(Modifiers& modifiers) {
  modifiers.ignore({"nc", "ca", "cg", "cs", "lu", "wb", "wt", "L1::no_allocate", "L1::evict_first", "L1::evict_last",
                    "L2::128B", "L2::256B", "cta", "gpu", "sys"});
  return modifiers.choose({"volatile", "relaxed", "acquire", "release", "acq_rel"}) >= 0;
}

template <bool kStores>
Action decode_access(Instruction& in, Modifiers& modifiers) {
  using Access = void (*)(Warp&, const Instruction&, Space);
  const auto of = []<class T>(T) -> Access { return kStores ? store<T> : load<T>; };
  const Access by_type[] = {of(u8{}),  of(u8{}),  of(i8{}),  of(u16{}), of(u16{}), of(i16{}), of(u32{}),
                            of(u32{}), of(i32{}), of(u32{}), of(u64{}), of(u64{}), of(u64{}), of(u64{})};
  const Access access = by_type[modifiers.require(
      {"b8", "u8", "s8", "b16", "u16", "s16", "b32", "u32", "s32", "f32", "b64", "u64", "s64", "f64"})];
  const u32 count = 1 << (modifiers.choose({"v2", "v4"}) + 1);
  if (in.shape.size() != 2 || in.shape[kStores] != count) return {};
  return [access, space = modifiers.space(), strong = is_strong(modifiers)](Warp& warp, const Instruction& in) {
    access(warp, in, space);
    if (strong && kStores) warp.signal();
    if (strong && !kStores) warp.outcome = Outcome::kYield, ++warp.grid().polls;
  };
}

Action add_64_bits(Space space) {
  return [space](Warp& warp, const Instruction& in) {
    warp.for_each_lane([&](int lane) {
      u8* at = warp.locate(space, warp.address(in.operands[0], lane), 8, lane, true);
      const u64 sum = load_unaligned<u64>(at) + warp.wide(in.operands[1], lane);
      std::memcpy(at, &sum, 8);
    });
  };
}

void add_four_floats(Warp& warp, const Instruction& in) {
  warp.for_each_lane([&](int lane) {
    u8* at = warp.locate(Space::kGlobal, warp.address(in.operands[0], lane), 16, lane, true);
    for (int index = 0; index < 4; ++index) {
      const f32 sum = load_unaligned<f32>(at + 4 * index) + bit_cast<f32>(warp[in.operands[1 + index]][lane]);
      std::memcpy(at + 4 * index, &sum, 4);
    }
  });
}

template <bool kReturns>
Action decode_atomic(Instruction& in, Modifiers& modifiers) {
  enum { kAdd, kInc, kMin, kMax, kAnd, kOr, kExchange };
  enum { kSigned, kFloat, kWide };
  is_strong(modifiers);
  const int operation = modifiers.require({"add", "inc", "min", "max", "and", "or", "exch"});
  const int type = modifiers.require({"s32", "f32", "u64", "u32", "b32"});
  if (in.operands.size() != 2 + kReturns) return {};
  if (type == kWide) return operation == kAdd && !kReturns ? add_64_bits(modifiers.space()) : Action{};
  const auto combine = [=](u32 old, u32 value) {
    const bool less = type == kSigned ? i32(value) < i32(old) : value < old;
    switch (operation) {
      case kAdd:
        return type == kFloat ? bit_cast<u32>(bit_cast<f32>(old) + bit_cast<f32>(value)) : old + value;
      case kInc:
        return old >= value ? 0 : old + 1;
      case kMin:
      case kMax:
        return less == (operation == kMin) ? value : old;
      default:
        return operation == kAnd ? old & value : operation == kOr ? old | value : value;
    }
  };
  return [combine, type, space = modifiers.space()](Warp& warp, const Instruction& in) {
    warp.for_each_lane([&](int lane) {
      u8* at = warp.locate(space, warp.address(in.operands[kReturns], lane), 4, lane, true);
      const u32 old = load_unaligned<u32>(at), result = combine(old, warp[in.operands.back()][lane]);
      std::memcpy(at, &result, 4);
      if (kReturns) warp[in.operands[0]][lane] = old;
    });
    if (type != kFloat) warp.signal();
  };
}

template <Space kSpace>
void add_window(Table& table, const std::string& name) {
  table.add("cvta." + name + ".u64", [](u64 a) { return a + window_of(kSpace); });
  table.add("cvta.to." + name + ".u64", [](u64 a) { return a - window_of(kSpace); });
}

void nothing(Warp&, const Instruction&) {}

}  // namespace

void add_memory(Table& table) {
  table.families["ld"] = decode_access<false>;
  table.families["st"] = decode_access<true>;
  table.families["atom"] = decode_atomic<true>;
  table.families["red"] = decode_atomic<false>;
  table.exact["red.global.add.v4.f32"] = {add_four_floats, 5};
  add_window<Space::kGlobal>(table, "global"), add_window<Space::kShared>(table, "shared");
  add_window<Space::kLocal>(table, "local"), add_window<Space::kParam>(table, "param");
  add_window<Space::kConst>(table, "const");

  // Memory is sequentially consistent here, has no caches, and each launch ends before the next begins.
  for (const char* name : {"membar.cta", "membar.gl", "fence.acq_rel.cta", "fence.acq_rel.gpu",
                           "fence.proxy.async.global", "griddepcontrol.wait", "griddepcontrol.launch_dependents"}) {
    table.exact[name] = {nothing, 0};
  }
  for (const char* name : {"prefetch.global.L2", "prefetch.tensormap", "pmevent"}) table.exact[name] = {nothing, 1};
  for (const char* name : {"fence.proxy.async", "fence.proxy.async.shared::cta"}) {
    table.exact[name] = {[](Warp& warp, const Instruction&) { ++warp.block->proxy_fences; }, 0};
  }
  for (const char* name : {"setmaxnreg.inc.sync.aligned.u32", "setmaxnreg.dec.sync.aligned.u32"}) {
    table.exact[name] = {nothing, 1, Gathers::kWholeWarp};
  }
  table.exact["bar.warp.sync"] = {nothing, 1, Gathers::kMaskOperand};
  table.exact["wgmma.fence.sync.aligned"] = {nothing, 0, Gathers::kWholeWarp};
}

}  // namespace ptx
