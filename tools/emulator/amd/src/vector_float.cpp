// Floating-point vector instructions and conversions.
#include <math.h>

#include <limits>

#include "vector.h"

namespace emulator {
namespace {

// fp16 is computed in fp64, where products and sums of halves are rounded only once in effect.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, f32>, f32, f64>;

// These prefer a number to a NaN, and order -0 below +0.
template <class T>
[[gnu::always_inline]] inline T larger(T a, T b) {
  return a == b ? (a == 0 ? a + b : a) : a > b || b != b ? a : b;
}
template <class T>
[[gnu::always_inline]] inline T smaller(T a, T b) {
  return -larger<T>(-a, -b);
}

// IEEE 754-2019's minimum and maximum, which pass a NaN on.
template <class T>
[[gnu::always_inline]] inline T maximum(T a, T b) {
  return a != a || b != b ? T(NAN) : larger(a, b);
}
template <class T>
[[gnu::always_inline]] inline T minimum(T a, T b) {
  return a != a || b != b ? T(NAN) : smaller(a, b);
}

template <class T>
void add_arithmetic(OpcodeTable& table, const char* type) {
  using W = Wide<T>;
  const auto name = [&](const char* stem) { return format("v_%s_%s", stem, type); };
  constexpr u32 kHalf = sizeof(T) == 2 ? kKeepsOtherHalf : 0u;
  add(table, name("add"), [](T a, T b) -> T { return a + b; });
  add(table, name("sub"), [](T a, T b) -> T { return a - b; });
  add(table, name("subrev"), [](T a, T b) -> T { return b - a; });
  add(table, name("mul"), [](T a, T b) -> T { return a * b; });
  add(table, name("fma"), [](T a, T b, T c) -> T { return fma(W(a), W(b), W(c)); }, kHalf);
  add_alias(table, name("fmac"), name("fma"), kAccumulates);
  add(table, name("min"), [](T a, T b) { return smaller(a, b); });
  add(table, name("max"), [](T a, T b) { return larger(a, b); });
  add(table, name("minimum"), [](T a, T b) { return minimum(a, b); });
  add(table, name("maximum"), [](T a, T b) { return maximum(a, b); });
  add(table, name("floor"), [](T a) -> T { return floor(W(a)); });
  add(table, name("ceil"), [](T a) -> T { return ceil(W(a)); });
  add(table, name("trunc"), [](T a) -> T { return trunc(W(a)); });
  add(table, name("rndne"), [](T a) -> T { return rint(W(a)); });
  using Exponent = std::conditional_t<sizeof(T) == 2, i16, i32>;
  add(table, name("ldexp"), [](T a, Exponent n) -> T { return ldexp(W(a), int{n}); });
  // Division is a fixed sequence of scale, refine and fix-up, whose result is the correctly rounded quotient.
  // The last step computes it outright, so the others need not scale.
  add(table, name("div_fixup"), [](T, T denominator, T numerator) -> T { return numerator / denominator; }, kHalf);
  if constexpr (sizeof(T) >= 4) {
    add(table, name("div_scale"), [](T a, T, T) { return WithCarry<T>{a, false}; });
    add(table, name("div_fmas"), [](T a, T b, T c, LaneBit) { return fma(a, b, c); }, kReadsVcc);
    add(table, name("fract"), [](T a) { return a - floor(a) == 1 ? nextafter(T(1), T(0)) : a - floor(a); });
    add(table, name("frexp_mant"), [](T a) {
      int exponent;
      return frexp(a, &exponent);
    });
    add(table, name("frexp_exp_i32"), [](T a) { return isfinite(a) && a != 0 ? ilogb(a) + 1 : 0; });
  }
  if constexpr (sizeof(T) <= 4) {
    add(table, name("min3"), [](T a, T b, T c) { return smaller(smaller(a, b), c); }, kHalf);
    add(table, name("max3"), [](T a, T b, T c) { return larger(larger(a, b), c); }, kHalf);
    add(
        table, name("med3"),
        [](T a, T b, T c) {
          const bool any_nan = a != a || b != b || c != c;
          return any_nan ? smaller(smaller(a, b), c) : larger(smaller(a, b), smaller(larger(a, b), c));
        },
        kHalf);
    add(table, name("minmax"), [](T a, T b, T c) { return larger(smaller(a, b), c); });
    add(table, name("maxmin"), [](T a, T b, T c) { return smaller(larger(a, b), c); });
    add(table, name("minimum3"), [](T a, T b, T c) { return minimum(minimum(a, b), c); });
    add(table, name("maximum3"), [](T a, T b, T c) { return maximum(maximum(a, b), c); });
    add(table, name("minimummaximum"), [](T a, T b, T c) { return maximum(minimum(a, b), c); });
    add(table, name("maximumminimum"), [](T a, T b, T c) { return minimum(maximum(a, b), c); });
    for (const char* stem : {"fmaak", "fmamk"}) add_alias(table, name(stem), name("fma"));
    for (const char* stem : {"add", "mul", "fma", "min", "max", "minimum", "maximum", "minimum3", "maximum3"})
      add_packed(table, format("v_pk_%s_%s", stem, type), name(stem));
  }
}

// The fp32 transcendental unit has no subnormals, whatever the mode.
template <class T>
[[gnu::always_inline]] inline Wide<T> flushed(T a) {
  if constexpr (std::is_same_v<T, f32>)
    return fabs(a) < 0x1p-126f ? copysign(0.f, a) : a;
  else
    return a;
}

template <class T>
void add_transcendentals(OpcodeTable& table, const char* type) {
  const auto name = [&](const char* stem) { return format("v_%s_%s", stem, type); };
  add(table, name("rcp"), [](T a) -> T { return flushed<T>(1 / flushed(a)); }, kTranscendental);
  add(table, name("rsq"), [](T a) -> T { return 1 / sqrt(f64(flushed(a))); }, kTranscendental);
  add(table, name("sqrt"), [](T a) -> T { return sqrt(flushed(a)); }, kTranscendental);
  if constexpr (sizeof(T) <= 4) {
    add(table, name("exp"), [](T a) -> T { return a < -126 ? 0 : exp2(Wide<T>(a)); }, kTranscendental);
    add(table, name("log"), [](T a) -> T { return log2(flushed(a)); }, kTranscendental);
    add(table, name("sin"), [](T turns) -> T { return sin(2 * M_PI * f64(turns)); }, kTranscendental);
    add(table, name("cos"), [](T turns) -> T { return cos(2 * M_PI * f64(turns)); }, kTranscendental);
  }
}

template <class Integer>
Integer truncated(f64 value) {
  using Limits = std::numeric_limits<Integer>;
  return value != value           ? 0
         : value <= Limits::min() ? Limits::min()
         : value >= Limits::max() ? Limits::max()
                                  : Integer(value);
}

u32 to_f16_toward_zero(f32 value) {
  const u16 nearest = to_f16(value);
  return fabs(from_f16(nearest)) > fabs(value) ? nearest - 1 : nearest;
}

u64 pack(f32 low, f32 high) { return bit_cast<u32>(low) | u64{bit_cast<u32>(high)} << 32; }

void add_conversions(OpcodeTable& table) {
  add(table, "v_cvt_f32_i32", [](i32 a) -> f32 { return a; });
  add(table, "v_cvt_f32_u32", [](u32 a) -> f32 { return a; });
  add(table, "v_cvt_f64_i32", [](i32 a) -> f64 { return a; });
  add(table, "v_cvt_f64_u32", [](u32 a) -> f64 { return a; });
  add(table, "v_cvt_f16_i16", [](i16 a) -> f16 { return a; });
  add(table, "v_cvt_f16_u16", [](u16 a) -> f16 { return a; });
  add(table, "v_cvt_i32_f32", [](f32 a) { return truncated<i32>(a); });
  add(table, "v_cvt_u32_f32", [](f32 a) { return truncated<u32>(a); });
  add(table, "v_cvt_i32_f64", [](f64 a) { return truncated<i32>(a); });
  add(table, "v_cvt_u32_f64", [](f64 a) { return truncated<u32>(a); });
  add(table, "v_cvt_i16_f16", [](f16 a) { return truncated<i16>(a); });
  add(table, "v_cvt_u16_f16", [](f16 a) { return truncated<u16>(a); });
  add(table, "v_cvt_pk_i16_f32", [](f32 a, f32 b) { return u16(truncated<i16>(a)) | u32(truncated<i16>(b)) << 16; });
  add(table, "v_cvt_pk_u16_f32", [](f32 a, f32 b) { return truncated<u16>(a) | u32{truncated<u16>(b)} << 16; });
  add(table, "v_cvt_flr_i32_f32", [](f32 a) { return truncated<i32>(floor(a)); });
  add(table, "v_cvt_rpi_i32_f32", [](f32 a) { return truncated<i32>(floor(a + 0.5)); });
  add(table, "v_cvt_f32_f64", [](f64 a) -> f32 { return a; });
  add(table, "v_cvt_f64_f32", [](f32 a) -> f64 { return a; });
  add(table, "v_cvt_f16_f32", [](f32 a) -> f16 { return a; });
  add(table, "v_cvt_f32_f16", [](f16 a) -> f32 { return a; });
  add(table, "v_cvt_f32_bf16", [](u16 a) { return from_bf16(a); });
  add(table, "v_cvt_f32_ubyte0", [](u32 a) -> f32 { return a & 0xff; });
  add(table, "v_cvt_f32_ubyte1", [](u32 a) -> f32 { return a >> 8 & 0xff; });
  add(table, "v_cvt_f32_ubyte2", [](u32 a) -> f32 { return a >> 16 & 0xff; });
  add(table, "v_cvt_f32_ubyte3", [](u32 a) -> f32 { return a >> 24; });
  add(table, "v_pack_b32_f16", [](f16 a, f16 b) { return bit_cast<u16>(a) | u32{bit_cast<u16>(b)} << 16; });
  add(table, "v_cvt_pk_f16_f32", [](f32 a, f32 b) { return to_f16(a) | u32{to_f16(b)} << 16; });
  add(table, "v_cvt_pk_bf16_f32", [](f32 a, f32 b) { return to_bf16(a) | u32{to_bf16(b)} << 16; });
  add(table, "v_cvt_pkrtz_f16_f32", [](f32 a, f32 b) { return to_f16_toward_zero(a) | to_f16_toward_zero(b) << 16; });
}

// The scaled conversions use only the exponent of their scale.
f32 power_of_two(f32 scale) { return from_e8m0(bit_cast<u32>(scale) >> 23); }

template <const Float8& kFormat>
void add_float8_conversions(OpcodeTable& table, const char* type) {
  add(table, format("v_cvt_f32_%s", type), [](u32 a) { return kFormat.decode(a); }, kPicksByte);
  add(table, format("v_cvt_pk_f32_%s", type), [](u16 a) { return pack(kFormat.decode(a), kFormat.decode(a >> 8)); });
  add(
      table, format("v_cvt_pk_%s_f32", type),
      [](f32 a, f32 b) -> u16 { return kFormat.encode(a) | kFormat.encode(b) << 8; }, kKeepsOtherHalf);
  if constexpr (!kFormat.fnuz) {
    static constexpr auto scaled = [](u32 byte, f32 scale) { return kFormat.decode(byte) * power_of_two(scale); };
    add(
        table, format("v_cvt_scalef32_pk_%s_f32", type),
        [](f32 a, f32 b, f32 scale) -> u16 {
          return kFormat.encode(a / power_of_two(scale)) | kFormat.encode(b / power_of_two(scale)) << 8;
        },
        kKeepsOtherHalf);
    add(table, format("v_cvt_scalef32_pk_f32_%s", type),
        [](u16 a, f32 scale) { return pack(scaled(a, scale), scaled(a >> 8, scale)); });
    add(table, format("v_cvt_scalef32_pk_f16_%s", type),
        [](u16 a, f32 scale) { return to_f16(scaled(a, scale)) | u32{to_f16(scaled(a >> 8, scale))} << 16; });
    add(table, format("v_cvt_scalef32_pk_bf16_%s", type),
        [](u16 a, f32 scale) { return to_bf16(scaled(a, scale)) | u32{to_bf16(scaled(a >> 8, scale))} << 16; });
  }
}

void add_mixed_precision(OpcodeTable& table) {
  add_alias(table, "v_fma_mix_f32", "v_fma_f32", kMixedPrecision);
  add(
      table, "v_fma_mixlo_f16", [](f32 a, f32 b, f32 c) -> f16 { return fma(a, b, c); },
      kMixedPrecision | kKeepsOtherHalf);
  add_alias(table, "v_fma_mixhi_f16", "v_fma_mixlo_f16", kWritesHighHalf);
  add(
      table, "v_dot2_f32_f16",
      [](u32 a, u32 b, f32 c) { return from_f16(a) * from_f16(b) + from_f16(a >> 16) * from_f16(b >> 16) + c; },
      kPairs);
  add(
      table, "v_dot2_f32_bf16",
      [](u32 a, u32 b, f32 c) { return from_bf16(a) * from_bf16(b) + from_bf16(a >> 16) * from_bf16(b >> 16) + c; },
      kPairs);
  add_alias(table, "v_dot2c_f32_f16", "v_dot2_f32_f16", kAccumulates);
  add_alias(table, "v_dot2c_f32_bf16", "v_dot2_f32_bf16", kAccumulates);
}

}  // namespace

void add_float_opcodes(OpcodeTable& table) {
  add_arithmetic<f16>(table, "f16");
  add_arithmetic<f32>(table, "f32");
  add_arithmetic<f64>(table, "f64");
  add_transcendentals<f16>(table, "f16");
  add_transcendentals<f32>(table, "f32");
  add_transcendentals<f64>(table, "f64");
  add_alias(table, "v_rcp_iflag_f32", "v_rcp_f32");
  add(table, "v_mul_legacy_f32", [](f32 a, f32 b) { return a == 0 || b == 0 ? 0 : a * b; });
  // gfx90a's unfused multiply-add.
  add(table, "v_mad_f32", [](f32 a, f32 b, f32 c) { return flushed(flushed(flushed(a) * flushed(b)) + flushed(c)); });
  add_alias(table, "v_mac_f32", "v_mad_f32", kAccumulates);
  add_alias(table, "v_madak_f32", "v_mad_f32");
  add_alias(table, "v_madmk_f32", "v_mad_f32");
  add_conversions(table);
  add_mixed_precision(table);
  if (table.architecture == Architecture::gfx942) {
    add_float8_conversions<kFp8Fnuz>(table, "fp8");
    add_float8_conversions<kBf8Fnuz>(table, "bf8");
  } else if (table.architecture == Architecture::gfx950 || table.architecture == Architecture::gfx12) {
    add_float8_conversions<kFp8Ocp>(table, "fp8");
    add_float8_conversions<kBf8Ocp>(table, "bf8");
  }
}

}  // namespace emulator
