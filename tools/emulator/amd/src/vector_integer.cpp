// Integer and bitwise vector instructions.
#include <limits>

#include "vector.h"

namespace emulator {
namespace {

template <class T>
T saturate(i64 value) {
  return std::min<i64>(std::max<i64>(value, std::numeric_limits<T>::min()), std::numeric_limits<T>::max());
}

template <class Function>
void add_saturating(OpcodeTable& table, std::string_view mnemonic, Function) {
  table.find(mnemonic)->saturating = lanes::describe(&Function::operator()).lanewise;
}

template <class T>
void add_arithmetic(OpcodeTable& table, const char* type) {
  const auto name = [&](const char* stem) { return format("v_%s_%s", stem, type); };
  constexpr u32 kHalf = sizeof(T) == 2 ? kKeepsOtherHalf : 0u;
  constexpr u32 kSumFlags = std::is_signed_v<T> ? kHalf : 0;
  add(table, name("add"), [](T a, T b) -> T { return a + b; }, kSumFlags);
  add(table, name("sub"), [](T a, T b) -> T { return a - b; }, kSumFlags);
  add_saturating(table, name("add"), [](T a, T b) { return saturate<T>(i64{a} + b); });
  add_saturating(table, name("sub"), [](T a, T b) { return saturate<T>(i64{a} - b); });
  if constexpr (std::is_unsigned_v<T>) {
    add(table, name("subrev"), [](T a, T b) -> T { return b - a; });
    add_saturating(table, name("subrev"), [](T a, T b) { return saturate<T>(i64{b} - a); });
  }
  add(table, name("min"), [](T a, T b) -> T { return std::min(a, b); });
  add(table, name("max"), [](T a, T b) -> T { return std::max(a, b); });
  add(table, name("min3"), [](T a, T b, T c) -> T { return std::min(std::min(a, b), c); }, kHalf);
  add(table, name("max3"), [](T a, T b, T c) -> T { return std::max(std::max(a, b), c); }, kHalf);
  add(
      table, name("med3"), [](T a, T b, T c) -> T { return std::max(std::min(a, b), std::min(std::max(a, b), c)); },
      kHalf);
  if constexpr (sizeof(T) == 4) {
    add(table, name("minmax"), [](T a, T b, T c) -> T { return std::max(std::min(a, b), c); });
    add(table, name("maxmin"), [](T a, T b, T c) -> T { return std::min(std::max(a, b), c); });
  } else {
    add(table, name("mad_legacy"), [](T a, T b, T c) -> T { return a * b + c; });
    add_alias(table, name("mad"), name("mad_legacy"), kHalf);
    for (const char* stem : {"add", "sub", "min", "max", "mad"})
      add_packed(table, format("v_pk_%s_%s", stem, type), name(stem));
  }
}

u32 unsigned24(u32 a) { return a & 0xffffff; }
i32 signed24(u32 a) { return i32(a << 8) >> 8; }
WithCarry<u32> carried(u64 wide) { return {u32(wide), wide >> 32 != 0}; }

void add_products_and_carries(OpcodeTable& table) {
  add(table, "v_add_co_u32", [](u32 a, u32 b) { return carried(u64{a} + b); });
  add(table, "v_sub_co_u32", [](u32 a, u32 b) { return carried(u64{a} - b); });
  add(table, "v_subrev_co_u32", [](u32 a, u32 b) { return carried(u64{b} - a); });
  add(table, "v_addc_co_u32", [](u32 a, u32 b, LaneBit c) { return carried(u64{a} + b + c.value); });
  add(table, "v_subb_co_u32", [](u32 a, u32 b, LaneBit c) { return carried(u64{a} - b - c.value); });
  add(table, "v_subbrev_co_u32", [](u32 a, u32 b, LaneBit c) { return carried(u64{b} - a - c.value); });
  add(table, "v_mul_lo_u16", [](u16 a, u16 b) -> u16 { return a * b; });
  add(table, "v_mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  add(table, "v_mul_hi_u32", [](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; });
  add(table, "v_mul_hi_i32", [](i32 a, i32 b) -> i32 { return i64{a} * b >> 32; });
  add(table, "v_mul_u32_u24", [](u32 a, u32 b) { return unsigned24(a) * unsigned24(b); });
  add(table, "v_mul_i32_i24", [](u32 a, u32 b) { return signed24(a) * signed24(b); });
  add(table, "v_mul_hi_u32_u24", [](u32 a, u32 b) -> u32 { return u64{unsigned24(a)} * unsigned24(b) >> 32; });
  add(table, "v_mul_hi_i32_i24", [](u32 a, u32 b) -> i32 { return i64{signed24(a)} * signed24(b) >> 32; });
  add(table, "v_mad_u32_u24", [](u32 a, u32 b, u32 c) { return unsigned24(a) * unsigned24(b) + c; });
  add(table, "v_mad_i32_i24", [](u32 a, u32 b, i32 c) { return signed24(a) * signed24(b) + c; });
  add(table, "v_mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32{a} * b + c; });
  add(table, "v_mad_i32_i16", [](i16 a, i16 b, i32 c) { return a * b + c; });
  add(table, "v_mad_u64_u32", [](u32 a, u32 b, u64 c) { return WithCarry<u64>{u64{a} * b + c, u64{a} * b + c < c}; });
  add(table, "v_mad_i64_i32",
      [](i32 a, i32 b, i64 c) { return WithCarry<i64>{i64{a} * b + c, __int128{i64{a} * b} + c < 0}; });
  add(table, "v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  add(table, "v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  add(table, "v_sad_u32", [](u32 a, u32 b, u32 c) { return (a > b ? a - b : b - a) + c; });
  add(table, "v_dot4_i32_i8", [](u32 a, u32 b, i32 sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
    return sum;
  });
  add(
      table, "v_dot4_i32_iu8",
      [](u32 a, u32 b, i32 sum, u32 signs) {
        const auto byte = [](u32 bits, bool is_signed) -> i32 { return is_signed ? i8(bits) : u8(bits); };
        for (int shift = 0; shift < 32; shift += 8) sum += byte(a >> shift, signs & 1) * byte(b >> shift, signs & 2);
        return sum;
      },
      kSignedness);
  add_alias(table, "v_dot4_u32_u8", "v_dot4_i32_iu8");
  add_alias(table, "v_dot4c_i32_i8", "v_dot4_i32_i8", kAccumulates);
}

void add_shifts(OpcodeTable& table) {
  add(table, "v_lshlrev_b16", [](u16 n, u16 a) -> u16 { return a << n % 16; });
  add(table, "v_lshrrev_b16", [](u16 n, u16 a) -> u16 { return a >> n % 16; });
  add(table, "v_ashrrev_i16", [](u16 n, i16 a) -> i16 { return a >> n % 16; });
  add(table, "v_lshlrev_b32", [](u32 n, u32 a) { return a << n % 32; });
  add(table, "v_lshrrev_b32", [](u32 n, u32 a) { return a >> n % 32; });
  add(table, "v_ashrrev_i32", [](u32 n, i32 a) { return a >> n % 32; });
  add(table, "v_lshlrev_b64", [](u32 n, u64 a) { return a << n % 64; });
  add(table, "v_lshrrev_b64", [](u32 n, u64 a) { return a >> n % 64; });
  add(table, "v_ashrrev_i64", [](u32 n, i64 a) { return a >> n % 64; });
  add(table, "v_lshl_add_u32", [](u32 a, u32 n, u32 c) { return (a << n % 32) + c; });
  add(table, "v_lshl_add_u64", [](u64 a, u32 n, u64 c) { return (a << n % 8) + c; });
  add(table, "v_add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << n % 32; });
  add(table, "v_lshl_or_b32", [](u32 a, u32 n, u32 c) { return a << n % 32 | c; });
  add(table, "v_alignbit_b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> n % 32; });
  add(table, "v_alignbyte_b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> n % 4 * 8; });
  add(table, "v_bfe_u32", [](u32 a, u32 at, u32 width) { return a >> at % 32 & ((1u << width % 32) - 1); });
  add(table, "v_bfe_i32", [](i32 a, u32 at, u32 width) -> i32 { return sign_extend(a >> at % 32, width % 32); });
  add(table, "v_bfm_b32", [](u32 width, u32 at) { return ((1u << width % 32) - 1) << at % 32; });
  for (const char* stem : {"lshlrev_b16", "lshrrev_b16", "ashrrev_i16", "mul_lo_u16"})
    add_packed(table, format("v_pk_%s", stem), format("v_%s", stem));
}

[[gnu::always_inline]] inline u32 permuted_byte(u32 high, u32 low, u32 selector) {
  const u32 byte = (selector & 4 ? high : low) >> selector % 4 * 8 & 0xff;
  const u32 sign = i32((selector & 2 ? high : low) << (selector & 1 ? 0 : 16)) >> 31 & 0xff;
  return selector < 8 ? byte : selector < 12 ? sign : selector == 12 ? 0 : 0xff;
}

[[gnu::always_inline]] inline u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

void add_bitwise(OpcodeTable& table) {
  add(table, "v_mov_b32", [](u32 a) { return a; });
  add(table, "v_mov_b64", [](u64 a) { return a; });
  for (const char* mnemonic : {"v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"})
    add_alias(table, mnemonic, "v_mov_b32");
  add_packed(table, "v_pk_mov_b32", "v_mov_b32");
  add(table, "v_cndmask_b32", [](u32 a, u32 b, LaneBit second) { return second.value ? b : a; });
  add(table, "v_mov_b16", [](u16 a) { return a; });
  add(table, "v_cndmask_b16", [](u16 a, u16 b, LaneBit second) { return second.value ? b : a; });
  add(table, "v_not_b32", [](u32 a) { return ~a; });
  add(table, "v_and_b32", [](u32 a, u32 b) { return a & b; });
  add(table, "v_or_b32", [](u32 a, u32 b) { return a | b; });
  add(table, "v_xor_b32", [](u32 a, u32 b) { return a ^ b; });
  add(table, "v_xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  add(table, "v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  add(table, "v_xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; });
  add(table, "v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  add(table, "v_bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  add(table, "v_bitop3_b32", [](u32 a, u32 b, u32 c, u32 rows) { return truth_table(a, b, c, rows); }, kTruthTable);
  add(
      table, "v_bitop3_b16", [](u16 a, u16 b, u16 c, u32 rows) -> u16 { return truth_table(a, b, c, rows); },
      kTruthTable | kKeepsOtherHalf);
  add(table, "v_perm_b32", [](u32 high, u32 low, u32 selectors) {
    u32 result = 0;
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8) result |= permuted_byte(high, low, selectors >> shift & 0xff) << shift;
    return result;
  });
  add(table, "v_bfrev_b32", [](u32 a) { return reverse_bits(a); });
  add(table, "v_bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  add(table, "v_ffbh_u32", [](u32 a) { return first_one_from_top(a); });
  add(table, "v_ffbh_i32", [](i32 a) { return first_one_from_top<u32>(a < 0 ? ~a : a); });
  add(table, "v_ffbl_b32", [](u32 a) { return first_one_from_bottom(a); });
  add(table, "v_mbcnt_lo_u32_b32",
      [](u32 a, u32 b, LaneIndex lane) { return std::popcount(a & low_bits(lane.value)) + b; });
  add(table, "v_mbcnt_hi_u32_b32",
      [](u32 a, u32 b, LaneIndex lane) { return std::popcount(a & low_bits(lane.value) >> 32) + b; });
  add(table, "v_cvt_i32_i16", [](i16 a) -> i32 { return a; });
  add(table, "v_cvt_u32_u16", [](u16 a) -> u32 { return a; });
  add(table, "v_sat_pk_u8_i16", [](u32 a) -> u16 { return saturate<u8>(i16(a)) | saturate<u8>(i16(a >> 16)) << 8; });
  add(table, "v_cvt_pk_u16_u32", [](u32 a, u32 b) { return saturate<u16>(a) | u32{saturate<u16>(b)} << 16; });
  add(table, "v_cvt_pk_i16_i32", [](i32 a, i32 b) { return u16(saturate<i16>(a)) | u32(saturate<i16>(b)) << 16; });
}

}  // namespace

void add_integer_opcodes(OpcodeTable& table) {
  add_arithmetic<u32>(table, "u32");
  add_arithmetic<i32>(table, "i32");
  add_arithmetic<u16>(table, "u16");
  add_arithmetic<i16>(table, "i16");
  add_products_and_carries(table);
  add_shifts(table);
  add_bitwise(table);
}

}  // namespace emulator
