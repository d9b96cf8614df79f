// Vector comparisons.
#include "vector.h"

namespace emulator {
namespace {

template <class Function>
void add_compare(OpcodeTable& table, const char* relation, const char* type, Function function) {
  const std::string mnemonic = format("v_cmp_%s_%s", relation, type);
  add(table, mnemonic, function);
  add_alias(table, format("v_cmpx_%s_%s", relation, type), mnemonic, kWritesExec);
}

template <class T>
void add_orderings(OpcodeTable& table, const char* type) {
  add_compare(table, "eq", type, [](T a, T b) { return a == b; });
  add_compare(table, std::is_integral_v<T> ? "ne" : "neq", type, [](T a, T b) { return a != b; });
  add_compare(table, "lt", type, [](T a, T b) { return a < b; });
  add_compare(table, "le", type, [](T a, T b) { return a <= b; });
  add_compare(table, "gt", type, [](T a, T b) { return a > b; });
  add_compare(table, "ge", type, [](T a, T b) { return a >= b; });
}

// Bits 0 and 1 are the NaNs; 2 to 9 run from -infinity through normal, subnormal and zero to +infinity.
template <class Bits, int kMantissaBits>
int class_bit(Bits bits) {
  const u64 magnitude = bits & low_bits(sizeof(Bits) * 8 - 1);
  const u64 infinity = low_bits(sizeof(Bits) * 8 - 1) & ~low_bits(kMantissaBits);
  if (magnitude > infinity) return magnitude >> (kMantissaBits - 1) & 1;
  const int size = magnitude == infinity ? 3 : magnitude >> kMantissaBits ? 2 : magnitude ? 1 : 0;
  return magnitude == bits ? 6 + size : 5 - size;
}

template <class T, class Bits, int kMantissaBits>
void add_float_relations(OpcodeTable& table, const char* type) {
  add_orderings<T>(table, type);
  add_compare(table, "lg", type, [](T a, T b) { return a < b || a > b; });
  add_compare(table, "nlg", type, [](T a, T b) { return !(a < b || a > b); });
  add_compare(table, "nlt", type, [](T a, T b) { return !(a < b); });
  add_compare(table, "nle", type, [](T a, T b) { return !(a <= b); });
  add_compare(table, "ngt", type, [](T a, T b) { return !(a > b); });
  add_compare(table, "nge", type, [](T a, T b) { return !(a >= b); });
  add_compare(table, "o", type, [](T a, T b) -> bool { return (a == a) & (b == b); });
  add_compare(table, "u", type, [](T a, T b) -> bool { return (a != a) | (b != b); });
  add_compare(table, "class", type, [](T a, u32 classes) -> bool {
    return classes >> class_bit<Bits, kMantissaBits>(bit_cast<Bits>(a)) & 1;
  });
}

}  // namespace

void add_compare_opcodes(OpcodeTable& table) {
  add_orderings<u16>(table, "u16");
  add_orderings<i16>(table, "i16");
  add_orderings<u32>(table, "u32");
  add_orderings<i32>(table, "i32");
  add_orderings<u64>(table, "u64");
  add_orderings<i64>(table, "i64");
  add_float_relations<f16, u16, 10>(table, "f16");
  add_float_relations<f32, u32, 23>(table, "f32");
  add_float_relations<f64, u64, 52>(table, "f64");
}

}  // namespace emulator
