// Floating-point arithmetic and conversions. Approximate instructions give the host's exact results.
#include <cmath>
#include <limits>

#include "table.h"

namespace ptx {
namespace {

f32 flushed(f32 value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.f, value) : value; }
f32 either_nan(f32 a, f32 b, f32 otherwise) { return a != a || b != b ? NAN : otherwise; }

// A NaN loses to a number, and -0 is less than +0.
f32 smaller(f32 a, f32 b) {
  return a == b ? bit_cast<f32>(bit_cast<u32>(a) | bit_cast<u32>(b)) : a < b || b != b ? a : b;
}
f32 larger(f32 a, f32 b) { return -smaller(-a, -b); }

// An exact product and the sum's own error tell on which side of the true result the nearest float lies.
f32 fma_rounding_down(f32 a, f32 b, f32 c) {
  const f64 product = f64{a} * b, sum = product + c, part = sum - product;
  const f64 error = (product - (sum - part)) + (c - part);
  const f32 nearest = sum;
  return nearest > sum || (nearest == sum && error < 0) ? std::nextafter(nearest, -INFINITY) : nearest;
}

f32 towards_zero(f64 exact) {
  const f32 nearest = exact;
  return std::fabs(nearest) > std::fabs(exact) ? std::nextafter(nearest, 0.f) : nearest;
}

template <class T>
T saturated(f32 whole) {
  using Limits = std::numeric_limits<T>;
  return whole != whole                ? 0
         : whole <= f32(Limits::min()) ? Limits::min()
         : whole >= f32(Limits::max()) ? Limits::max()
                                       : T(whole);
}

struct Fp16 {
  static f32 widen(u32 bits) { return from_f16(bits); }
  static u32 narrow(f32 value) { return value != value ? 0x7fff : to_f16(value); }
};

struct Bf16 {
  static f32 widen(u32 bits) { return from_bf16(bits); }
  static u32 narrow(f32 value) { return value != value ? 0x7fff : to_bf16(value); }
};

u32 to_e4m3(f32 value) { return value != value ? 0x7f : kFp8Ocp.encode(std::clamp(value, -448.f, 448.f)); }

template <class Format, class Function, class... Words>
u32 on_both_halves(Function function, Words... words) {
  return Format::narrow(function(Format::widen(words)...)) | Format::narrow(function(Format::widen(words >> 16)...))
                                                                 << 16;
}

template <class Format>
void add_16_bit(Table& table, const std::string& single) {
  table.add("cvt.f32" + single, [](u32 a) { return Format::widen(a); });
  table.add("cvt.rn" + single + ".f32", [](f32 a) { return Format::narrow(a); });
  table.add("cvt.rn" + single + "x2.f32", [](f32 a, f32 b) { return Format::narrow(a) << 16 | Format::narrow(b); });
  for (const std::string& type : {single, single + "x2"}) {
    for (const std::string& rounded : {type, ".rn" + type}) {
      table.add("add" + rounded, [](u32 a, u32 b) { return on_both_halves<Format>(std::plus{}, a, b); });
      table.add("sub" + rounded, [](u32 a, u32 b) { return on_both_halves<Format>(std::minus{}, a, b); });
      table.add("mul" + rounded, [](u32 a, u32 b) { return on_both_halves<Format>(std::multiplies{}, a, b); });
    }
    table.add("fma.rn" + type, [](u32 a, u32 b, u32 c) { return on_both_halves<Format>(fmaf, a, b, c); });
    table.add("min" + type, [](u32 a, u32 b) { return on_both_halves<Format>(smaller, a, b); });
    table.add("max" + type, [](u32 a, u32 b) { return on_both_halves<Format>(larger, a, b); });
    table.add("max.xorsign.abs" + type, [](u32 a, u32 b) {
      const auto by_size = [](f32 x, f32 y) {
        return std::copysign(larger(std::fabs(x), std::fabs(y)), std::signbit(x) == std::signbit(y) ? 1.f : -1.f);
      };
      return on_both_halves<Format>(by_size, a, b);
    });
  }
}

template <class Function>
void add_approximation(Table& table, const std::string& name, Function) {
  table.add(name + ".approx.f32", [](f32 a) { return Function{}(a); });
  table.add(name + ".approx.ftz.f32", [](f32 a) { return flushed(Function{}(flushed(a))); });
}

template <class Round>
void add_rounding(Table& table, const std::string& name, Round) {
  table.add(name + ".f32.f32", [](f32 a) { return Round{}(a); });
  table.add(name + ".s32.f32", [](f32 a) { return saturated<i32>(Round{}(a)); });
  table.add(name + ".u32.f32", [](f32 a) { return saturated<u32>(Round{}(a)); });
  for (const char* type : {".s8.f32", ".sat.s8.f32"})
    table.add(name + type, [](f32 a) { return saturated<i8>(Round{}(a)); });
}

template <class Compare>
void add_comparison(Table& table, const std::string& name, Compare) {
  table.add("setp." + name + ".f32", [](f32 a, f32 b) { return (a == a) & (b == b) & Compare{}(a, b); });
  table.add("setp." + name + "u.f32", [](f32 a, f32 b) { return (a != a) | (b != b) | Compare{}(a, b); });
}

}  // namespace

void add_floating(Table& table) {
  for (const std::string type : {".f32", ".rn.f32"}) {
    table.add("add" + type, [](f32 a, f32 b) { return a + b; });
    table.add("sub" + type, [](f32 a, f32 b) { return a - b; });
    table.add("mul" + type, [](f32 a, f32 b) { return a * b; });
  }
  table.add("fma.rn.f32", [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
  table.add("fma.rm.f32", [](f32 a, f32 b, f32 c) { return fma_rounding_down(a, b, c); });
  table.add("fma.rz.f32", [](f32 a, f32 b, f32 c) {
    return f64{a} * b + c < 0 ? -fma_rounding_down(-a, b, -c) : fma_rounding_down(a, b, c);
  });
  table.add("mul.rz.f32", [](f32 a, f32 b) { return towards_zero(f64{a} * b); });
  table.add("div.rn.f32", [](f32 a, f32 b) { return a / b; });
  table.add("div.approx.f32", [](f32 a, f32 b) { return a * flushed(1 / b); });
  table.add("rcp.rn.f32", [](f32 a) { return 1 / a; });
  table.add("sqrt.rn.f32", [](f32 a) { return std::sqrt(a); });
  table.add("neg.f32", [](f32 a) { return -a; });
  table.add("abs.f32", [](f32 a) { return std::fabs(a); });
  table.add("copysign.f32", [](f32 sign, f32 magnitude) { return std::copysign(magnitude, sign); });
  table.add("min.f32", [](f32 a, f32 b) { return smaller(a, b); });
  table.add("max.f32", [](f32 a, f32 b) { return larger(a, b); });
  table.add("min.NaN.f32", [](f32 a, f32 b) { return either_nan(a, b, smaller(a, b)); });
  table.add("max.NaN.f32", [](f32 a, f32 b) { return either_nan(a, b, larger(a, b)); });

  add_approximation(table, "ex2", [](f32 a) { return std::exp2(a); });
  add_approximation(table, "lg2", [](f32 a) { return std::log2(a); });
  add_approximation(table, "rcp", [](f32 a) { return 1 / a; });
  add_approximation(table, "rsqrt", [](f32 a) { return 1 / std::sqrt(a); });
  add_approximation(table, "tanh", [](f32 a) { return std::tanh(a); });

  add_comparison(table, "eq", std::equal_to{}), add_comparison(table, "ne", std::not_equal_to{});
  add_comparison(table, "lt", std::less{}), add_comparison(table, "le", std::less_equal{});
  add_comparison(table, "gt", std::greater{}), add_comparison(table, "ge", std::greater_equal{});
  table.add("setp.nan.f32", [](f32 a, f32 b) { return (a != a) | (b != b); });
  table.add("setp.num.f32", [](f32 a, f32 b) { return (a == a) & (b == b); });

  add_rounding(table, "cvt.rni", [](f32 a) { return std::rint(a); });
  add_rounding(table, "cvt.rzi", [](f32 a) { return std::trunc(a); });
  add_rounding(table, "cvt.rmi", [](f32 a) { return std::floor(a); });
  add_rounding(table, "cvt.rpi", [](f32 a) { return std::ceil(a); });
  table.add("cvt.rni.s64.f32", [](f32 a) { return saturated<i64>(std::rint(a)); });
  table.add("cvt.rzi.s64.f32", [](f32 a) { return saturated<i64>(std::trunc(a)); });
  table.add("cvt.sat.f32.f32", [](f32 a) { return a > 0 ? std::min(a, 1.f) : 0.f; });
  table.add("cvt.rn.f32.s16", [](i16 a) { return f32(a); });
  table.add("cvt.rn.f32.u16", [](u16 a) { return f32(a); });
  table.add("cvt.rn.f32.s32", [](i32 a) { return f32(a); });
  table.add("cvt.rn.f32.u32", [](u32 a) { return f32(a); });
  table.add("cvt.rn.f32.s64", [](i64 a) { return f32(a); });
  table.add("cvt.rn.f32.u64", [](u64 a) { return f32(a); });

  add_16_bit<Fp16>(table, ".f16"), add_16_bit<Bf16>(table, ".bf16");
  table.add("cvt.rn.satfinite.e4m3x2.f32", [](f32 a, f32 b) { return to_e4m3(a) << 8 | to_e4m3(b); });
  table.add("cvt.rn.f16x2.e4m3x2",
            [](u16 a) { return Fp16::narrow(kFp8Ocp.decode(a >> 8)) << 16 | Fp16::narrow(kFp8Ocp.decode(a & 0xff)); });
}

}  // namespace ptx
