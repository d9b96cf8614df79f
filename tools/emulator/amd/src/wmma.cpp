// WMMA: D = A B + C on 16 x 16 x 16 tiles. A lane holds row (lane % 16) of A, and that column of B, C and D.
//   gfx11: it holds every k, so the two half-waves must hold the same factors. Register r of D is row 2r + lane / 16.
//   gfx12: it holds half of k, the same for A as for B. Register r of D is row 8 * (lane / 16) + r.
#include <algorithm>

#include "matrix.h"

namespace emulator {
namespace {

using namespace matrix;

constexpr int kN = 16, kWave = 32, kSums = 8;

void require_equal_halves(Wave& wave, const Operand& factor) {
  for (int i = 0; i < factor.count; ++i) {
    const u32* row = wave.row(factor, i);
    if (std::memcmp(row, row + kN, kN * sizeof(u32)) == 0) continue;
    const int lane = std::mismatch(row, row + kN, row + kN).first - row;
    fail("WMMA inputs differ: v%d holds 0x%08x in lane %d, but 0x%08x in lane %d", factor.index + i, row[lane], lane,
         row[lane + kN], lane + kN);
  }
}

// `side` is 0 for A and 1 for B. Returns the number of elements in a lane.
template <int kUsedLanes>
int unpack(Wave& wave, const Instruction& instruction, int side, Elements& elements) {
  const Operand& factor = instruction.operands[1 + side];
  if (kUsedLanes < kWave) require_equal_halves(wave, factor);
  const Unpacker& format = kFormats<kUsedLanes>[u8(instruction.flags >> 8 * side)];
  format.unpack(wave.row(factor), factor.count, elements[0]);
  const int count = factor.count * format.per_register;
  for (int element = 0; element < count; ++element)
    if ((element % 2 ? instruction.negate_high : instruction.negate_low) >> side & 1)
      for (int lane = 0; lane < kUsedLanes; ++lane) elements[element][lane] = -elements[element][lane];
  return count;
}

template <int kUsedLanes>
void execute_wmma(Wave& wave, const Instruction& instruction) {
  wave.require_all_lanes();
  alignas(64) Elements a, b;
  unpack<kUsedLanes>(wave, instruction, 0, a);
  const int elements = unpack<kUsedLanes>(wave, instruction, 1, b);

  const Operand& c = instruction.operands[3];
  const u32 keep = c.absolute ? 0x7fffffff : ~0u, flip = c.negate ? 0x80000000 : 0;
  alignas(64) u32 addend[kSums * kLanes];
  for (int i = 0; i < kSums; ++i) {
    u32* row = addend + i * kLanes;
    c.kind == Operand::kVector ? std::copy_n(wave.row(c, i), kWave, row) : std::fill_n(row, kWave, c.value);
    for (int lane = 0; lane < kWave; ++lane) row[lane] = (row[lane] & keep) ^ flip;
  }

  const auto slot = [](int row) {
    return kUsedLanes < kWave ? row / 2 * kLanes + row % 2 * kN : row % kSums * kLanes + row / kSums * kN;
  };
  u32* result = wave.row(instruction.operands[0]);
  if (u8(instruction.opcode->flags) != kI8) return multiply<kN, kUsedLanes>(a, b, elements, addend, result, slot);

  // One instruction's products of bytes sum to less than 2^24, so fp32 holds them exactly. C may be larger.
  alignas(64) u32 sums[kSums * kLanes] = {};
  multiply<kN, kUsedLanes>(a, b, elements, sums, sums, slot);
  for (int first = 0; first < kSums * kLanes; first += kLanes) {
    for (int i = first; i < first + kWave; ++i) {
      const i64 sum = i64{i32(addend[i])} + i32(bit_cast<f32>(sums[i]));
      result[i] = instruction.clamp ? std::clamp<i64>(sum, INT32_MIN, INT32_MAX) : sum;
    }
  }
}

// The flags hold A's format in their first byte, and B's in their second.
void prepare_wmma(Instruction& instruction, Modifiers& modifiers) {
  Operand& c = instruction.operands[3];
  if (c.kind == Operand::kScalar) fail("unknown form of WMMA operand");
  resolve_constant(c, {Type::kFloat, 32});
  instruction.flags = instruction.opcode->flags;
  const u32 low = modifiers.take_list("neg_lo", 0);
  if (u8(instruction.flags) == kI8) {
    instruction.flags = (low & 1 ? kI8 : kU8) | (low & 2 ? kI8 : kU8) << 8;
    instruction.clamp = modifiers.take("clamp");
    return;
  }
  instruction.negate_low = low, instruction.negate_high = modifiers.take_list("neg_hi", 0);
  c.negate = instruction.negate_low & 4, c.absolute = instruction.negate_high & 4;
}

}  // namespace

void add_wmma_opcodes(OpcodeTable& table) {
  const Execute execute = table.architecture == Architecture::gfx11 ? execute_wmma<kN> : execute_wmma<kWave>;
  const auto add = [&](const char* types, Format a, Format b) {
    table.add(format("v_wmma_%s_16x16x16_%s", a == kI8 ? "i32" : "f32", types),
              {"mfma", execute, prepare_wmma, u32(a | b << 8)});
  };
  add("f16", kF16, kF16), add("bf16", kBf16, kBf16), add("iu8", kI8, kI8);
  add("fp8_fp8", kE4m3, kE4m3), add("fp8_bf8", kE4m3, kE5m2), add("bf8_fp8", kE5m2, kE4m3),
      add("bf8_bf8", kE5m2, kE5m2);
}

}  // namespace emulator
