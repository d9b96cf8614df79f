// The table of instructions: whole mnemonics, and families that read their own modifiers.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "machine.h"

namespace ptx {

// The words between a mnemonic's dots, after its family's name. One that nobody takes makes the instruction unknown.
class Modifiers {
 public:
  using Words = std::initializer_list<std::string_view>;

  explicit Modifiers(std::string_view dotted);
  bool take(std::string_view word) { return choose({word}) == 0; }
  int choose(Words words);   // takes one and gives its index, or -1
  int require(Words words);  // the same, but without one the instruction is unknown
  void ignore(Words words) {
    for (const std::string_view word : words) take(word);
  }
  Space space();
  bool understood() const { return words_.empty() && complete_; }

 private:
  std::vector<std::string_view> words_;
  bool complete_ = true;
};

using Handler = void (*)(Warp&, const Instruction&);

struct Table {
  struct Entry {
    Handler handler;
    size_t operands;
    Gathers gathers = Gathers::kNone;
  };
  std::map<std::string, Entry, std::less<>> exact;
  std::map<std::string, Action (*)(Instruction&, Modifiers&), std::less<>> families;

  // A function of one lane, whose types say how its operands are read.
  template <class Function>
  void add(const std::string& mnemonic, Function) {
    add_lanewise<Function>(mnemonic, &Function::operator());
  }

 private:
  template <class T>
  static T read(const Slot* slots, const Operand& operand, int lane) {
    const u32 low = slots[operand.low][lane];
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(u64{slots[operand.high][lane]} << 32 | low);
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(low);
    } else {
      return T(low);
    }
  }

  template <class Function, class Result, class... Arguments, size_t... kIndex>
  static void apply(Warp& warp, const Operand* operands, std::index_sequence<kIndex...>) {
    Slot low, high;
    const Slot* slots = warp.slots.data();
    for (int lane = 0; lane < kLanes; ++lane) {
      const Result result = Function{}(read<Arguments>(slots, operands[kIndex + 1], lane)...);
      if constexpr (sizeof(Result) == 8) {
        low[lane] = bit_cast<u64>(result), high[lane] = bit_cast<u64>(result) >> 32;
      } else if constexpr (std::is_same_v<Result, f32>) {
        low[lane] = result != result ? 0x7fffffff : bit_cast<u32>(result);  // the only NaN that the hardware makes
      } else {
        low[lane] = result;
      }
    }
    warp.write(operands[0].low, low);
    if constexpr (sizeof(Result) == 8) warp.write(operands[0].high, high);
  }

  template <class Function, class Result, class... Arguments>
  void add_lanewise(const std::string& mnemonic, Result (Function::*)(Arguments...) const) {
    const Handler handler = [](Warp& warp, const Instruction& in) {
      apply<Function, Result, Arguments...>(warp, in.operands.data(), std::index_sequence_for<Arguments...>{});
    };
    insert(mnemonic, {handler, 1 + sizeof...(Arguments)});
  }

  void insert(const std::string& mnemonic, const Entry& entry);
};

void add_integer(Table& table);
void add_floating(Table& table);
void add_memory(Table& table);
void add_cross_lane(Table& table);
void add_barriers(Table& table);
void add_copies(Table& table);
void add_matrix(Table& table);

}  // namespace ptx
