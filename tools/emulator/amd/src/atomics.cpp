// Atomics, in every address space.
#include "addressing.h"

namespace emulator {
namespace {

template <class T, class Function>
void atomic(Wave& wave, const Instruction& instruction) {
  constexpr int kRows = sizeof(T) / 4;
  Locations locations;
  locate(wave, instruction, request_for(instruction, LdsAccess::kAtomic), locations);
  const Operand* data = data_of(instruction);
  const u32 *value = wave.row(*data), *expected = value;
  if (instruction.opcode->flags & kCompares) {
    if (space_of(instruction) != kLds)
      expected += kRows * kLanes;
    else  // RDNA has the two in the other order.
      (is_rdna(instruction.architecture) ? expected : value) = wave.row(data[1]);
  }
  const auto get = [](const u32* rows, int lane) {
    const u32 words[] = {rows[lane], rows[(kRows - 1) * kLanes + lane]};
    return load_unaligned<T>(words);
  };
  const bool returns = instruction.flags & kReturns;
  for_each_lane(locations.lanes, [&](int lane) {
    u32 old[kRows] = {};
    if (locations.bytes[lane] == sizeof(T)) {
      if (reinterpret_cast<u64>(locations.at[lane]) % sizeof(T)) fail("lane %d's atomic is misaligned", lane);
      std::memcpy(old, locations.at[lane], sizeof(T));
      const T updated = Function{}(load_unaligned<T>(old), get(value, lane), get(expected, lane));
      std::memcpy(locations.at[lane], &updated, sizeof(T));
    }
    for (int i = 0; returns && i < kRows; ++i) wave.row(instruction.operands[0], i)[lane] = old[i];
  });
  Operand destination = instruction.operands[0];
  destination.count = kRows;
  issue(wave, instruction, locations.queue, returns ? &destination : nullptr);
}

void prepare_atomic(Instruction& instruction, Modifiers& modifiers) {
  const bool returns = prepare_addressing(instruction, modifiers);
  if (returns) instruction.flags |= kReturns;
  instruction.first_source = returns || space_of(instruction) == kBuffer;
}

// An operation's names in memory and in LDS, on CDNA and on RDNA. All but the first are followed by the type.
struct Names {
  const char *memory, *lds, *rdna_memory, *rdna_lds;

  Names(const char* memory, const char* lds, const char* rdna_memory, const char* rdna_lds)
      : memory(memory), lds(lds), rdna_memory(rdna_memory), rdna_lds(rdna_lds) {}
  Names(const char* memory, const char* others) : Names(memory, others, others, others) {}
};

template <class T, class Function>
void add_atomic(OpcodeTable& table, Names names, const char* type, Function, u32 flags = 0) {
  const Execute execute = atomic<T, Function>;
  const bool rdna = is_rdna(table.architecture), wide = sizeof(T) == 8 && std::is_integral_v<T>;
  const std::string name =
      rdna ? format("%s_%s", names.rdna_memory, type) : format("%s%s", names.memory, wide ? "_x2" : "");
  for (const auto& [prefix, space, category] : kMemorySpaces)
    table.add(format("%s_atomic_%s", prefix, name.c_str()),
              {category, execute, prepare_atomic, space | flags, sizeof(T)});
  const char* lds_name = rdna ? names.rdna_lds : names.lds;
  table.add(format("ds_%s_%s", lds_name, type), {"lds", execute, prepare_atomic, kLds | flags, sizeof(T)});
  table.add(format("ds_%s_rtn_%s", lds_name, type),
            {"lds", execute, prepare_atomic, kLds | flags | kReturns, sizeof(T)});
}

template <class U>
void add_integer_atomics(OpcodeTable& table, const char* u, const char* i, const char* b) {
  using I = std::make_signed_t<U>;
  add_atomic<U>(table, {"add", "add"}, u, [](U old, U value, U) { return old + value; });
  add_atomic<U>(table, {"sub", "sub"}, u, [](U old, U value, U) { return old - value; });
  add_atomic<U>(table, {"umin", "min"}, u, [](U old, U value, U) { return old < value ? old : value; });
  add_atomic<U>(table, {"umax", "max"}, u, [](U old, U value, U) { return old > value ? old : value; });
  add_atomic<I>(table, {"smin", "min"}, i, [](I old, I value, I) { return old < value ? old : value; });
  add_atomic<I>(table, {"smax", "max"}, i, [](I old, I value, I) { return old > value ? old : value; });
  add_atomic<U>(table, {"and", "and"}, b, [](U old, U value, U) { return old & value; });
  add_atomic<U>(table, {"or", "or"}, b, [](U old, U value, U) { return old | value; });
  add_atomic<U>(table, {"xor", "xor"}, b, [](U old, U value, U) { return old ^ value; });
  add_atomic<U>(table, {"inc", "inc"}, u, [](U old, U limit, U) { return old >= limit ? 0 : old + 1; });
  add_atomic<U>(table, {"swap", "wrxchg", "swap", "storexchg"}, b, [](U, U value, U) { return value; });
  add_atomic<U>(
      table, {"cmpswap", "cmpst", "cmpswap", "cmpstore"}, b,
      [](U old, U value, U expected) { return old == expected ? value : old; }, kCompares);
}

void add_float_atomics(OpcodeTable& table) {
  const bool gfx12 = table.architecture == Architecture::gfx12;
  add_atomic<f32>(table, {"add_f32", "add"}, "f32", [](f32 old, f32 value, f32) { return old + value; });
  add_atomic<f64>(table, {"add_f64", "add"}, "f64", [](f64 old, f64 value, f64) { return old + value; });
  add_atomic<f32>(table, {"max_f32", gfx12 ? "max_num" : "max"}, "f32",
                  [](f32 old, f32 value, f32) { return __builtin_fmaxf(old, value); });
  add_atomic<f32>(table, {"min_f32", gfx12 ? "min_num" : "min"}, "f32",
                  [](f32 old, f32 value, f32) { return __builtin_fminf(old, value); });
  add_atomic<u32>(table, {"pk_add_f16", "pk_add"}, "f16", [](u32 a, u32 b, u32) {
    return to_f16(from_f16(a) + from_f16(b)) | u32{to_f16(from_f16(a >> 16) + from_f16(b >> 16))} << 16;
  });
  add_atomic<u32>(table, {"pk_add_bf16", "pk_add"}, "bf16", [](u32 a, u32 b, u32) {
    return to_bf16(from_bf16(a) + from_bf16(b)) | u32{to_bf16(from_bf16(a >> 16) + from_bf16(b >> 16))} << 16;
  });
}

}  // namespace

void add_atomic_opcodes(OpcodeTable& table) {
  add_integer_atomics<u32>(table, "u32", "i32", "b32");
  add_integer_atomics<u64>(table, "u64", "i64", "b64");
  add_float_atomics(table);
}

}  // namespace emulator
