// mma.sync and wgmma. Either way a warp multiplies 16 rows by 32 bytes of terms, and lane 4r + q holds:
//   of D, in register 4j + 2h + c:  row r + 8h, column 8j + 2q + c
//   of A, in register 2s + h:       row r + 8h, bytes 16s + 4q to 16s + 4q + 3 of the terms
//   of B, in register s:            column r, the same bytes
#include <cmath>

#include "table.h"

namespace ptx {
namespace {

enum class Element { kF16, kBf16, kE4m3, kS8 };

constexpr int kTermBytes = 32, kMostTerms = 32, kMostColumns = 256;
constexpr int bytes_of(Element element) { return element <= Element::kBf16 ? 2 : 1; }

// Eight rows.
using Floats = f32 __attribute__((vector_size(32)));
using Integers = i32 __attribute__((vector_size(32)));

// Rows or columns of an operand, widened.
struct View {
  const f32* data;
  int line_stride, term_stride;

  f32 at(int line, int term) const { return data[line * line_stride + term * term_stride]; }
};

template <Element kElement>
void widen(const void* from, int pieces, f32* __restrict to) {
  static const auto e4m3 = [] {
    std::array<f32, 256> values;
    for (int byte = 0; byte < 256; ++byte) values[byte] = kFp8Ocp.decode(byte);
    return values;
  }();
  const auto* halves = static_cast<const u16*>(from);
  const auto* bytes = static_cast<const u8*>(from);
  for (int index = 0; index < pieces * int{kPieceBytes} / bytes_of(kElement); ++index) {
    if constexpr (kElement == Element::kF16) to[index] = from_f16(halves[index]);
    if constexpr (kElement == Element::kBf16) to[index] = from_bf16(halves[index]);
    if constexpr (kElement == Element::kE4m3) to[index] = e4m3[bytes[index]];
    if constexpr (kElement == Element::kS8) to[index] = i8(bytes[index]);
  }
}

// For 8 lines from two registers, `step` apart.
template <Element kElement>
void widen_registers(Warp& warp, const Operand* registers, int step, f32* to) {
  u32 words[8][2][4];
  for (int line = 0; line < 8; ++line) {
    for (int half = 0; half < 2; ++half)
      std::memcpy(words[line][half], &warp[registers[half * step]][4 * line], kPieceBytes);
  }
  widen<kElement>(words, 16, to);
}

template <Element kElement>
View rows_in_registers(Warp& warp, const Operand* registers, f32* to) {
  constexpr int kTerms = kTermBytes / bytes_of(kElement);
  for (int half = 0; half < 2; ++half) widen_registers<kElement>(warp, registers + half, 2, to + half * 8 * kTerms);
  return {to, kTerms, 1};
}

// Reads `lines` rows of A, or columns of B, through a matrix descriptor.
template <Element kElement>
View lines_in_shared(Block& block, u64 descriptor, bool transposed, u32 first, u32 lines, Snapshot& snapshot, f32* to) {
  if (descriptor & 0x3fffc000c000c000)
    fail("invalid descriptor: ", Hex{descriptor}, " has a base offset or stray bits");
  const auto field = [&](int bit) -> u32 { return (descriptor >> bit & 0x3fff) * kPieceBytes; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  const u32 span = std::array{16, 128, 64, 32}[descriptor >> 62], span_pieces = span / kPieceBytes;
  const bool swizzles = span > kPieceBytes;
  const size_t begin = snapshot.data.size();
  const auto take = [&](u32 offset) { block.take(snapshot, swizzled(start + offset, span)); };
  if (transposed) {
    for (u32 term = 0; term < 16; ++term) {
      for (u32 piece = first / 8; piece < (first + lines) / 8; ++piece) {
        take(term % 8 * span + (swizzles ? term / 8 * stride + (piece & (span_pieces - 1)) * kPieceBytes +
                                               (piece >> std::countr_zero(span_pieces)) * leading
                                         : term / 8 * leading + piece * stride));
      }
    }
  } else {
    for (u32 line = first; line < first + lines; ++line) {
      for (u32 piece = 0; piece < 2; ++piece)
        take(line / 8 * stride + line % 8 * span + piece * (swizzles ? kPieceBytes : leading));
    }
  }
  widen<kElement>(&snapshot.data[begin], 2 * lines, to);
  return transposed ? View{to, 1, int(lines)} : View{to, kTermBytes / bytes_of(kElement), 1};
}

Floats largest(Floats a, Floats b) { return a > b ? a : b; }
Floats binade_of(Floats values) { return Floats(Integers(values) & 0x7f800000); }

// 2 to the exponent that an e4m3 value is stored with; 0 for 0.
f32 stored_binade(f32 value) {
  return value == 0 ? 0 : std::max(bit_cast<f32>(bit_cast<u32>(value) & 0x7f800000), 0x1p-6f);
}

// Hopper's FP8 sum, after "MMA-Sim" (arXiv 2511.10909): the 32 exact products and the accumulator are aligned to the
// largest of their exponents and cut to 13 bits after the point, and their sum is cut to 13 bits of mantissa.
// A product's exponent is the sum of its factors'.
Floats truncating_sum(Floats start, const Floats* a, const Floats* a_binades, const f32* b, const f32* b_binades) {
  Floats tops[4] = {binade_of(start), Floats{} + 0x1p-100f};
#pragma GCC unroll 4
  for (int term = 0; term < kMostTerms; ++term)
    tops[term % 4] = largest(tops[term % 4], a_binades[term] * b_binades[term]);
  const Floats unit = largest(largest(tops[0], tops[1]), largest(tops[2], tops[3])) * 0x1p-13f, per_unit = 1 / unit;
  Integers units = __builtin_convertvector(start * per_unit, Integers);
  for (int term = 0; term < kMostTerms; ++term)
    units += __builtin_convertvector(a[term] * b[term] * per_unit, Integers);
  return Floats(Integers(__builtin_convertvector(units, Floats) * unit) & ~0x3ff);
}

// D = A B + C, or A B if `c` is null.
template <Element kElement>
void multiply(Warp& warp, const View& a, const View& b, int columns, const Operand* c, const Operand* d) {
  constexpr int kTerms = kTermBytes / bytes_of(kElement);
  constexpr bool kTruncates = kElement == Element::kE4m3;
  Floats rows[2][kTerms], row_binades[2][kTerms];
  for (int row = 0; row < 16; ++row) {
    for (int term = 0; term < kTerms; ++term) {
      rows[row / 8][term][row % 8] = a.at(row, term);
      if constexpr (kTruncates) row_binades[row / 8][term][row % 8] = stored_binade(a.at(row, term));
    }
  }
  for (int pair = 0; pair < columns / 4; ++pair) {
    const int first_column = pair / 2 * 8 + pair % 2;
    Floats sums[2][4] = {};
    for (int term = 0; term < kTerms; ++term) {
#pragma GCC unroll 8
      for (int at = 0; at < 8; ++at) sums[at % 2][at / 2] += rows[at % 2][term] * b.at(first_column + at / 2 * 2, term);
    }
    f32 column_binades[4][kTerms];
    for (int q = 0; kTruncates && q < 4; ++q) {
      for (int term = 0; term < kTerms; ++term)
        column_binades[q][term] = stored_binade(b.data[(first_column + 2 * q) * kTerms + term]);
    }
    for (int half = 0; half < 2; ++half) {
      const int index = pair / 2 * 4 + 2 * half + pair % 2;
      Slot result = c ? warp[c[index]] : Slot{};
      for (int q = 0; kTruncates && q < 4; ++q) {
        Floats start;
        for (int r = 0; r < 8; ++r) start[r] = bit_cast<f32>(result[4 * r + q]);
        const Floats plain = sums[half][q] + start;
        const Floats cut = truncating_sum(start, rows[half], row_binades[half],
                                          &b.data[(first_column + 2 * q) * kTerms], column_binades[q]);
        sums[half][q] = plain - plain == 0 ? cut : plain;
      }
      const auto values = bit_cast<std::array<std::array<f32, 8>, 4>>(sums[half]);
      f32 by_lane[kLanes];
      for (int r = 0; r < 8; ++r) {
#pragma GCC unroll 4
        for (int q = 0; q < 4; ++q) by_lane[4 * r + q] = values[q][r];
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        // A sum of 32 products of bytes is exact in fp32.
        const f32 total = kTruncates ? by_lane[lane] : by_lane[lane] + bit_cast<f32>(result[lane]);
        result[lane] = kElement == Element::kS8 ? result[lane] + i32(by_lane[lane])
                       : total != total         ? 0x7fffffff
                                                : bit_cast<u32>(total);
      }
      warp[d[index]] = result;
    }
  }
}

template <Element kElement>
void warp_product(Warp& warp, const Instruction& in) {
  f32 a[16 * kMostTerms], b[8 * kMostTerms];
  widen_registers<kElement>(warp, &in.operands[8], 1, b);
  multiply<kElement>(warp, rows_in_registers<kElement>(warp, &in.operands[4], a),
                     {b, kTermBytes / bytes_of(kElement), 1}, 8, &in.operands[10], &in.operands[0]);
}

// With sums in fp16, register h of C and D holds both columns of row r + 8h. They overflow to infinity.
void warp_product_in_halves(Warp& warp, const Instruction& in) {
  f32 a_values[16 * kMostTerms], b[8 * kMostTerms];
  const View a = rows_in_registers<Element::kE4m3>(warp, &in.operands[2], a_values);
  widen_registers<Element::kE4m3>(warp, &in.operands[6], 1, b);
  Slot results[2] = {};
  for (int value = 0; value < 4 * kLanes; ++value) {
    const int lane = value / 4, half = value / 2 % 2, shift = value % 2 * 16;
    const f32* column = b + (lane % 4 * 2 + value % 2) * kMostTerms;
    f32 sum = from_f16(warp[in.operands[8 + half]][lane] >> shift & 0xffff);
    for (int term = 0; term < kMostTerms; ++term) sum += a.at(lane / 4 + 8 * half, term) * column[term];
    results[half][lane] |= u32{sum != sum ? u16{0x7fff} : to_f16(sum)} << shift;
  }
  for (int half = 0; half < 2; ++half) warp[in.operands[half]] = results[half];
}

// D, A or its descriptor, B's descriptor, whether to add; the signs of A and B, except for s8; and for 16-bit elements,
// whether A (if it has a descriptor) and B are transposed. The result is there at once, but may not be read yet.
template <Element kElement>
void group_product(Warp& warp, const Instruction& in) {
  const u32 columns = 2 * in.shape[0];
  const bool a_in_registers = in.shape[1] == 4, may_transpose = bytes_of(kElement) == 2;
  const Operand* a = &in.operands[in.shape[0]];
  const Operand* b = a + in.shape[1];
  if (kElement != Element::kS8 && (warp.uniform(b[2]) != 1 || warp.uniform(b[3]) != 1))
    fail("unknown instruction: a negated operand");
  Snapshot snapshot;
  snapshot.addresses.reserve(2 * (16 + columns)), snapshot.data.reserve(2 * (16 + columns));
  f32 a_values[16 * kMostTerms], b_values[kMostColumns * kMostTerms];
  const View rows = a_in_registers ? rows_in_registers<kElement>(warp, a, a_values)
                                   : lines_in_shared<kElement>(*warp.block, warp.uniform(*a, true),
                                                               may_transpose && warp.uniform(b[4]), warp.index % 4 * 16,
                                                               16, snapshot, a_values);
  const View lines =
      lines_in_shared<kElement>(*warp.block, warp.uniform(*b, true), may_transpose && warp.uniform(in.operands.back()),
                                0, columns, snapshot, b_values);
  multiply<kElement>(warp, rows, lines, columns, warp.uniform(b[1]) ? &in.operands[0] : nullptr, &in.operands[0]);
  for (u32 index = 0; index < in.shape[0]; ++index)
    warp.product_of[in.operands[index].low] = warp.products.open_group() + 1;
  warp.products.add({&in, std::move(snapshot)});
}

Action decode_group_product(Instruction& in, Modifiers& modifiers) {
  const auto element = Element(modifiers.require({"f16", "bf16", "e4m3", "s8"}));
  const bool is_integer = element == Element::kS8;
  in.gathers = Gathers::kWholeWarp;
  if (in.shape.size() < 4 || (in.shape[1] != 1 && in.shape[1] != 4)) return {};
  const u32 columns = 2 * in.shape[0];
  modifiers.require({std::array{"f16", "bf16", "e4m3", "s8"}[int(element)]});
  modifiers.require({is_integer ? "s32" : "f32"});
  modifiers.require({join("m64n", columns, "k", kTermBytes / bytes_of(element))});
  const size_t operands = is_integer ? 4 : element == Element::kE4m3 ? 6 : in.shape[1] == 4 ? 7 : 8;
  if (in.shape.size() != operands || columns > kMostColumns || columns % 8) return {};
  return std::array{group_product<Element::kF16>, group_product<Element::kBf16>, group_product<Element::kE4m3>,
                    group_product<Element::kS8>}[int(element)];
}

// A product whose operands changed under it gives poison. That is no fault, since a kernel may discard the result.
void wait_for_products(Warp& warp, const Instruction& wait) {
  warp.products.wait(warp.uniform(wait.operands[0]), [&](const Product& product) {
    if (warp.block->unchanged(product.operands)) return;
    const Instruction& in = *product.instruction;
    for (u32 index = 0; index < in.shape[0]; ++index) warp[in.operands[index]].fill(kPoison);
  });
}

}  // namespace

void add_matrix(Table& table) {
  constexpr Gathers kAll = Gathers::kWholeWarp;
  table.exact["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"] = {warp_product<Element::kF16>, 14, kAll};
  table.exact["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = {warp_product<Element::kBf16>, 14, kAll};
  table.exact["mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"] = {warp_product<Element::kS8>, 14, kAll};
  table.exact["mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"] = {warp_product<Element::kE4m3>, 14, kAll};
  table.exact["mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16"] = {warp_product_in_halves, 10, kAll};
  table.families["wgmma.mma_async.sync.aligned"] = decode_group_product;
  table.exact["wgmma.commit_group.sync.aligned"] = {[](Warp& warp, const Instruction&) { warp.products.commit(); }, 0,
                                                    kAll};
  table.exact["wgmma.wait_group.sync.aligned"] = {wait_for_products, 1, kAll};
}

}  // namespace ptx
