// A kernel, decoded from PTX text.
#pragma once

#include <array>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "../../amd/src/numbers.h"

namespace ptx {

using namespace emulator;

// The kernel broke a rule, or used something that the emulator does not know.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Hex {
  u64 value;
  friend std::ostream& operator<<(std::ostream& out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
  }
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  throw Fault(join(parts...));
}

constexpr int kLanes = 32;
constexpr u32 kAllLanes = ~0u;
constexpr u32 kPoison = 0x7fff7fff;  // a NaN in fp32, fp16, bf16 and e4m3
constexpr u32 kSharedBegin = 1024;   // the runtime keeps what lies below

// One 32-bit word for each lane. Narrower values lie in the low bits, and a predicate is true unless it is 0.
struct alignas(64) Slot : std::array<u32, kLanes> {};

// Slots that every kernel has. The triples run x, y, z.
enum : u32 {
  kSink,
  kCarry,
  kLaneId,
  kTid,
  kNtid = kTid + 3,
  kCtaid = kNtid + 3,
  kNctaid = kCtaid + 3,
  kFixedSlots = kNctaid + 3
};

// A register, or a constant, which has slots too.
struct Operand {
  u32 low = kSink, high = kSink;
  i32 offset = 0;  // in an address
};

struct Warp;
struct Instruction;
using Action = std::function<void(Warp&, const Instruction&)>;

// Which lanes must have reached an instruction before it runs.
enum class Gathers : u8 { kNone, kMaskOperand, kLiveLanes, kWholeWarp };
enum class Flow : u8 { kNext, kBranch, kExit };

struct Instruction {
  Action action;
  std::vector<Operand> operands;  // with braces and brackets flattened
  std::vector<u32> shape;         // how many of them lie between one comma and the next
  u32 guard = kSink;
  bool guard_negated = false;
  Gathers gathers = Gathers::kNone;
  Flow flow = Flow::kNext;
  bool is_label = false;
  u32 target = 0;
  std::string_view mnemonic, text;

  bool is_product() const { return mnemonic.starts_with("wgmma.mma_async"); }
};

struct Parameter {
  u32 offset, bytes;
};

struct Kernel {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Instruction> code;
  std::vector<Slot> initial_slots;  // constants and poison
  std::vector<u8> constant_memory;
  u32 static_shared_bytes = 0, local_bytes = 0, max_threads = 1024;
};

// The kernel refers to `module`, which must outlive it.
Kernel parse_kernel(std::string_view module, const std::string& name);

// Renumbers the registers, so that short-lived ones share slots and a warp's state stays in the cache.
void share_slots(Kernel& kernel, const std::vector<bool>& is_register);

// Sets the action from the mnemonic. False if it is unknown.
bool decode(Instruction& instruction);

}  // namespace ptx
