// Moves, logic and integer arithmetic.
#include "table.h"

namespace ptx {
namespace {

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

template <class T>
std::string suffix() {
  return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(kBits<T>);
}

// Operations in which the sign plays no part.
template <class T>
void add_signless(Table& table) {
  for (const char* kind : {".b", ".u", ".s", ".f"}) {
    const std::string type = kind + std::to_string(kBits<T>);
    table.add("mov" + type, [](T a) { return a; });
    table.add("selp" + type, [](T a, T b, bool c) { return c ? a : b; });
    if (kind[1] == 'f') continue;
    table.add("add" + type, [](T a, T b) -> T { return a + b; });
    table.add("sub" + type, [](T a, T b) -> T { return a - b; });
    table.add("neg" + type, [](T a) -> T { return -a; });
    table.add("mul.lo" + type, [](T a, T b) -> T { return a * b; });
    table.add("mad.lo" + type, [](T a, T b, T c) -> T { return a * b + c; });
    table.add("setp.eq" + type, [](T a, T b) { return a == b; });
    table.add("setp.ne" + type, [](T a, T b) { return a != b; });
  }
  const std::string type = ".b" + std::to_string(kBits<T>);
  table.add("and" + type, [](T a, T b) -> T { return a & b; });
  table.add("or" + type, [](T a, T b) -> T { return a | b; });
  table.add("xor" + type, [](T a, T b) -> T { return a ^ b; });
  table.add("not" + type, [](T a) -> T { return ~a; });
  table.add("shl" + type, [](T a, u32 b) -> T { return b < kBits<T> ? a << b : 0; });
  table.add("shr" + type, [](T a, u32 b) -> T { return b < kBits<T> ? a >> b : 0; });
  table.add("popc" + type, [](T a) { return std::popcount(a); });
  table.add("clz" + type, [](T a) { return std::countl_zero(a); });
  table.add("bfi" + type, [](T field, T into, u8 first, u8 count) -> T {
    return first < kBits<T> ? (into & ~(low_bits(count) << first)) | (field & low_bits(count)) << first : into;
  });
}

template <class T, class Wide>
void add_signed_or_not(Table& table) {
  constexpr bool kSigned = std::is_signed_v<T>;
  const std::string type = suffix<T>();
  table.add("min" + type, [](T a, T b) { return a < b ? a : b; });
  table.add("max" + type, [](T a, T b) { return a > b ? a : b; });
  table.add("setp.lt" + type, [](T a, T b) { return a < b; });
  table.add("setp.le" + type, [](T a, T b) { return a <= b; });
  table.add("setp.gt" + type, [](T a, T b) { return a > b; });
  table.add("setp.ge" + type, [](T a, T b) { return a >= b; });
  table.add("div" + type, [](T a, T b) -> T { return b == 0 ? T(kPoison) : kSigned && b == T(-1) ? -a : a / b; });
  table.add("rem" + type, [](T a, T b) -> T { return b == 0 ? T(kPoison) : kSigned && b == T(-1) ? 0 : a % b; });
  table.add("shr" + type, [](T a, u32 b) -> T { return b < kBits<T> ? a >> b : kSigned ? a >> (kBits<T> - 1) : 0; });
  table.add("mul.hi" + type, [](T a, T b) -> T { return Wide(a) * b >> kBits<T>; });
  table.add("bfe" + type, [](T a, u8 first, u8 count) -> T {
    const Wide field = Wide(a) >> std::min<u32>(first, kBits<T>);
    return kSigned ? sign_extend(field, std::min<u32>(count, 64)) : field & low_bits(count);
  });
  if constexpr (kSigned) table.add("abs" + type, [](T a) -> T { return a < 0 ? -a : a; });
  if constexpr (sizeof(T) < 8) {
    table.add("mul.wide" + type, [](T a, T b) -> Wide { return Wide(a) * b; });
    table.add("mad.wide" + type, [](T a, T b, Wide c) -> Wide { return Wide(a) * b + c; });
  }
}

template <class To, class From>
void add_conversion(Table& table) {
  table.add("cvt" + suffix<To>() + suffix<From>(), [](From a) { return To(a); });
}

template <class... Types>
void add_conversions(Table& table) {
  const auto add_to = [&]<class To>(To) { (add_conversion<To, Types>(table), ...); };
  (add_to(Types{}), ...);
}

u32 permute_bytes(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int index = 0; index < 4; ++index) {
    const u32 selector = selectors >> 4 * index;
    const u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * index;
  }
  return result;
}

u32 logic_by_table(u32 a, u32 b, u32 c, u32 truth) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row)
    result |= -(truth >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

template <int kParts, int kPartBits>
void unpack(Warp& warp, const Instruction& in) {
  Slot parts[kParts];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int part = 0; part < kParts; ++part)
      parts[part][lane] = warp.wide(in.operands[kParts], lane) >> part * kPartBits;
  }
  for (int part = 0; part < kParts; ++part) warp.write(in.operands[part].low, parts[part]);
}

template <bool kTakesCarry, bool kGivesCarry>
void add_with_carry(Warp& warp, const Instruction& in) {
  Slot sums, carries;
  for (int lane = 0; lane < kLanes; ++lane) {
    const u64 carry = kTakesCarry ? warp.slots[kCarry][lane] : 0;
    const u64 sum = carry + warp[in.operands[1]][lane] + warp[in.operands[2]][lane];
    sums[lane] = sum, carries[lane] = sum >> 32;
  }
  warp.write(in.operands[0].low, sums);
  if (kGivesCarry) warp.write(kCarry, carries);
}

}  // namespace

void add_integer(Table& table) {
  add_signless<u16>(table), add_signless<u32>(table), add_signless<u64>(table);
  add_signed_or_not<u16, u32>(table), add_signed_or_not<u32, u64>(table), add_signed_or_not<u64, __uint128_t>(table);
  add_signed_or_not<i16, i32>(table), add_signed_or_not<i32, i64>(table), add_signed_or_not<i64, __int128_t>(table);
  add_conversions<u8, i8, u16, i16, u32, i32, u64, i64>(table);

  table.add("mov.pred", [](u32 a) { return a; });
  table.add("not.pred", [](u32 a) { return a == 0; });
  table.add("and.pred", [](u32 a, u32 b) { return (a != 0) & (b != 0); });
  table.add("or.pred", [](u32 a, u32 b) { return a | b; });
  table.add("xor.pred", [](u32 a, u32 b) { return (a != 0) ^ (b != 0); });

  table.add("pack2.b32", [](u16 a, u16 b) { return u32{b} << 16 | a; });
  table.add("pack2.b64", [](u32 a, u32 b) { return u64{b} << 32 | a; });
  table.add("pack4.b64", [](u16 a, u16 b, u16 c, u16 d) { return u64{d} << 48 | u64{c} << 32 | u64{b} << 16 | a; });
  table.exact["unpack2.b32"] = {unpack<2, 16>, 3};
  table.exact["unpack2.b64"] = {unpack<2, 32>, 3};
  table.exact["unpack4.b64"] = {unpack<4, 16>, 5};

  table.exact["add.cc.u32"] = {add_with_carry<false, true>, 3};
  table.exact["addc.u32"] = {add_with_carry<true, false>, 3};
  table.add("prmt.b32", [](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  table.add("lop3.b32", [](u32 a, u32 b, u32 c, u32 truth) { return logic_by_table(a, b, c, truth); });
  table.add("brev.b32", [](u32 a) { return reverse_bits(a); });
  table.add("bfind.u32", [](u32 a) { return 31 - std::countl_zero(a); });
  table.add("bfind.shiftamt.u32", [](u32 a) { return first_one_from_top(a); });
  table.add("shf.l.wrap.b32", [](u32 a, u32 b, u32 c) -> u32 { return (u64{b} << 32 | a) << c % 32 >> 32; });
  table.add("shf.r.wrap.b32", [](u32 a, u32 b, u32 c) -> u32 { return (u64{b} << 32 | a) >> c % 32; });
  table.add("shf.l.clamp.b32", [](u32 a, u32 b, u32 c) -> u32 { return (u64{b} << 32 | a) << std::min(c, 32u) >> 32; });
  table.add("shf.r.clamp.b32", [](u32 a, u32 b, u32 c) -> u32 { return (u64{b} << 32 | a) >> std::min(c, 32u); });
}

}  // namespace ptx
