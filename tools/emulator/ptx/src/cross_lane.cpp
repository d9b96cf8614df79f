// Shuffles, votes, and the moves of 8 x 8 matrices. A mask of members is always the last operand.
#include "table.h"

namespace ptx {
namespace {

Action decode_shuffle(Instruction& in, Modifiers& modifiers) {
  enum { kUp, kDown, kButterfly, kIndex };
  const int mode = modifiers.require({"up", "down", "bfly", "idx"});
  modifiers.require({"b32"});
  in.gathers = Gathers::kMaskOperand;
  if (in.shape.size() != 5) return {};
  return [mode](Warp& warp, const Instruction& in) {
    const Operand* sources = &in.operands[in.shape[0]];
    Slot values, in_range;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int step = warp[sources[1]][lane] & 31, control = warp[sources[2]][lane];
      const int segment = control >> 8 & 31, first = lane & segment, bound = first | (control & 31 & ~segment);
      const int wanted = mode == kUp          ? lane - step
                         : mode == kDown      ? lane + step
                         : mode == kButterfly ? lane ^ step
                                              : first | (step & ~segment);
      in_range[lane] = mode == kUp ? wanted >= bound : wanted <= bound;
      const int source = in_range[lane] ? wanted : lane;
      values[lane] = (warp.active & warp[sources[3]][lane]) >> source & 1 ? warp[sources[0]][source] : kPoison;
    }
    warp.write(in.operands[0].low, values);
    if (in.shape[0] == 2) warp.write(in.operands[1].low, in_range);
  };
}

// answer(the members whose predicate holds, all members)
template <auto kAnswer>
void vote(Warp& warp, const Instruction& in) {
  const u32 ayes = warp.lanes_where(in.operands[1].low);
  warp.for_each_lane([&](int lane) {
    const u32 members = warp[in.operands[2]][lane] & warp.active;
    warp[in.operands[0]][lane] = kAnswer(ayes & members, members);
  });
}

u32 any(u32 ayes, u32) { return ayes != 0; }
u32 all(u32 ayes, u32 members) { return ayes == members; }
u32 ballot(u32 ayes, u32) { return ayes; }

void elect(Warp& warp, const Instruction& in) {
  warp.for_each_lane([&](int lane) {
    const int leader = std::countr_zero(warp[in.operands[2]][lane] & warp.active);
    warp[in.operands[0]][lane] = leader;
    warp[in.operands[1]][lane] = lane == leader;
  });
}

// Row r of a matrix is the words of lanes 4r to 4r + 3.
Slot transposed(const Slot& matrix) {
  using Elements = std::array<u16, 64>;
  const auto from = bit_cast<Elements>(matrix);
  Elements to;
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < 8; ++column) to[8 * row + column] = from[8 * column + row];
  }
  return bit_cast<Slot>(to);
}

// Lane 8i + r gives the address of row r of matrix i.
template <bool kStores>
Action decode_matrix_move(Instruction& in, Modifiers& modifiers) {
  const u32 count = 1 << modifiers.require({"x1", "x2", "x4"});
  modifiers.require({"m8n8"}), modifiers.require({"b16"}), modifiers.require({"shared", "shared::cta"});
  in.gathers = Gathers::kWholeWarp;
  if (in.operands.size() != count + 1) return {};
  return [count, transposes = modifiers.take("trans")](Warp& warp, const Instruction& in) {
    const Operand& address = in.operands[kStores ? 0 : count];
    const Slot addresses = warp[address];
    for (u32 index = 0; index < count; ++index) {
      Slot& held = warp[in.operands[kStores + index]];
      Slot matrix = kStores && transposes ? transposed(held) : held;
      for (int row = 0; row < 8; ++row) {
        const u32 at = addresses[8 * index + row] + address.offset;
        if (kStores) warp.block->store(at, &matrix[4 * row], kPieceBytes);
        if (!kStores) std::memcpy(&matrix[4 * row], warp.block->at(at, kPieceBytes, kPieceBytes), kPieceBytes);
      }
      if (!kStores) held = transposes ? transposed(matrix) : matrix;
    }
  };
}

}  // namespace

void add_cross_lane(Table& table) {
  table.families["shfl.sync"] = decode_shuffle;
  table.exact["vote.sync.any.pred"] = {vote<any>, 3, Gathers::kMaskOperand};
  table.exact["vote.sync.all.pred"] = {vote<all>, 3, Gathers::kMaskOperand};
  table.exact["vote.sync.ballot.b32"] = {vote<ballot>, 3, Gathers::kMaskOperand};
  table.exact["elect.sync"] = {elect, 3, Gathers::kMaskOperand};
  table.families["ldmatrix.sync.aligned"] = decode_matrix_move<false>;
  table.families["stmatrix.sync.aligned"] = decode_matrix_move<true>;
  table.exact["movmatrix.sync.aligned.m8n8.trans.b16"] = {
      [](Warp& warp, const Instruction& in) { warp[in.operands[0]] = transposed(warp[in.operands[1]]); }, 2,
      Gathers::kWholeWarp};
}

}  // namespace ptx
