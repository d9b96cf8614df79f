// MFMA: D = A B + C on N x N tiles. With group = lane / N:
//   A: the lane holds row (lane % N), and the group-th run of consecutive k; B likewise holds a column.
//   C, D: the lane holds column (lane % N); register r holds row 4 * (r / 4 * (64 / N) + group) + r % 4.
// The f8f6f4 forms differ for 8-bit factors: a lane holds the group-th run of 16 from each half of k. In the scaled
// forms a lane's exponent is for the group-th 32 of k, whichever lanes hold those.
#include "matrix.h"

namespace emulator {
namespace {

using namespace matrix;

// `side` is 0 for A and 1 for B.
void apply_exponents(Wave& wave, const Instruction& instruction, int side, Elements& elements) {
  const int n = instruction.opcode->size, groups = kLanes / n;
  const int byte = (instruction.select_low >> side & 1) | (instruction.select_high >> side & 1) << 1;
  const u32* exponents = wave.row(instruction.operands[4 + side]);
  for (int run = 0; run < 2; ++run) {
    f32 scales[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int block = instruction.flags == kE2m1 ? lane / n : (run * groups + lane / n) / 2;
      scales[lane] = from_e8m0(exponents[block * n + lane % n] >> 8 * byte);
    }
    for (int element = 16 * run; element < 16 * run + 16; ++element)
      for (int lane = 0; lane < kLanes; ++lane) elements[element][lane] *= scales[lane];
  }
}

template <int kN>
void multiply_tiles(const Elements& a, const Elements& b, int elements, const u32* c, u32* d) {
  constexpr int kGroups = kLanes / kN;
  multiply<kN, kLanes>(a, b, elements, c, d,
                       [](int row) { return (row / (4 * kGroups) * 4 + row % 4) * kLanes + row / 4 % kGroups * kN; });
}

// Sixteen independent 4 x 4 products, each within four lanes.
void multiply_blocks(const Elements& a, const Elements& b, int elements, const u32* c, u32* d) {
  for (int row = 0; row < 4; ++row) {
    for (int lane = 0; lane < kLanes; ++lane) {
      f32 sum = bit_cast<f32>(c[row * kLanes + lane]);
      for (int k = 0; k < elements; ++k) sum += a[k][(lane & ~3) + row] * b[k][lane];
      d[row * kLanes + lane] = bit_cast<u32>(sum);
    }
  }
}

void execute_matrix(Wave& wave, const Instruction& instruction) {
  // The matrix core ignores EXEC, so a kernel that masks lanes here has overwritten their registers.
  wave.require_all_lanes();
  const Operand &d = instruction.operands[0], &a = instruction.operands[1], &b = instruction.operands[2];
  const Operand& c = instruction.operands[3];
  const auto& format = kFormats<kLanes>[instruction.flags];
  alignas(64) Elements a_elements, b_elements;
  format.unpack(wave.row(a), a.count, a_elements[0]);
  format.unpack(wave.row(b), b.count, b_elements[0]);
  if (instruction.operand_count == 6) {
    apply_exponents(wave, instruction, 0, a_elements);
    apply_exponents(wave, instruction, 1, b_elements);
  }

  alignas(64) u32 copy[16 * kLanes];
  const u32* addend = copy;
  if (c.kind != Operand::kVector)
    for (int i = 0; i < d.count * kLanes; ++i) copy[i] = c.value;
  else if (c.index == d.index)
    addend = wave.row(c);
  else
    std::memcpy(copy, wave.row(c), d.count * kLanes * sizeof(u32));

  const int n = instruction.opcode->size, elements = a.count * format.per_register;
  const auto product = n == 32 ? multiply_tiles<32> : n == 16 ? multiply_tiles<16> : multiply_blocks;
  u32* result = wave.row(d);
  if (instruction.flags != kI8) return product(a_elements, b_elements, elements, addend, result);

  // One instruction's products of bytes sum to less than 2^24, so fp32 holds them exactly. C may be larger.
  alignas(64) u32 sums[16 * kLanes] = {};
  product(a_elements, b_elements, elements, sums, sums);
  for (int i = 0; i < d.count * kLanes; ++i) result[i] = addend[i] + i32(bit_cast<f32>(sums[i]));
}

void prepare_matrix(Instruction& instruction, Modifiers&) {
  if (instruction.operands[1].kind != Operand::kVector || instruction.operands[2].kind != Operand::kVector ||
      instruction.operands[3].kind == Operand::kScalar)
    fail("unknown form of MFMA operand");
  resolve_constant(instruction.operands[3], {Type::kFloat, 32});
  instruction.flags = instruction.opcode->flags;
}

// The f8f6f4 forms name A's format in cbsz and B's in blgp.
void prepare_chosen_format(Instruction& instruction, Modifiers& modifiers) {
  prepare_matrix(instruction, modifiers);
  const int a = modifiers.take_number("cbsz", 0), b = modifiers.take_number("blgp", 0);
  if (a != b || (a != 0 && a != 4)) fail("unknown modifier: formats %d and %d", a, b);
  instruction.flags = a == 0 ? kE4m3 : kE2m1;
  // Assembly may name more registers than the format fills.
  instruction.operands[1].count = instruction.operands[2].count =
      kMostElements / kFormats<kLanes>[instruction.flags].per_register;
  if (instruction.operand_count < 6) return;
  if (instruction.operands[4].kind != Operand::kVector || instruction.operands[5].kind != Operand::kVector)
    fail("unknown form of MFMA exponent");
  instruction.select_low = modifiers.take_list("op_sel", 0);
  instruction.select_high = modifiers.take_list("op_sel_hi", 0);
}

}  // namespace

void add_mfma_opcodes(OpcodeTable& table) {
  const auto add = [&](const char* name, int n, Format type) {
    table.add(format("v_mfma_%s_%dx%dx%s", type == kI8 ? "i32" : "f32", n, n, name),
              {"mfma", execute_matrix, prepare_matrix, type, u32(n)});
  };
  if (table.architecture == Architecture::gfx90a) {
    add("2f32", 32, kF32), add("4f32", 16, kF32);
    add("8f16", 32, kFlushedF16), add("16f16", 16, kFlushedF16), add("4f16", 4, kFlushedF16);
    add("8bf16_1k", 32, kFlushedBf16), add("16bf16_1k", 16, kFlushedBf16), add("4bf16_1k", 4, kFlushedBf16);
    return;
  }
  add("2_f32", 32, kF32), add("4_f32", 16, kF32);
  add("8_f16", 32, kF16), add("16_f16", 16, kF16), add("4_16b_f16", 4, kF16);
  add("8_bf16", 32, kBf16), add("16_bf16", 16, kBf16), add("4_16b_bf16", 4, kBf16);
  const Format fp8 = table.architecture == Architecture::gfx950 ? kE4m3 : kE4m3Fnuz;
  add("16_fp8_fp8", 32, fp8), add("32_fp8_fp8", 16, fp8);
  add("16_i8", 32, kI8), add("32_i8", 16, kI8);
  if (table.architecture != Architecture::gfx950) return;
  add("16_f16", 32, kF16), add("32_f16", 16, kF16);
  add("16_bf16", 32, kBf16), add("32_bf16", 16, kBf16);
  add("32_i8", 32, kI8), add("64_i8", 16, kI8);
  for (const char* stem : {"v_mfma", "v_mfma_scale"}) {
    table.add(format("%s_f32_32x32x64_f8f6f4", stem), {"mfma", execute_matrix, prepare_chosen_format, 0, 32});
    table.add(format("%s_f32_16x16x128_f8f6f4", stem), {"mfma", execute_matrix, prepare_chosen_format, 0, 16});
  }
}

}  // namespace emulator
