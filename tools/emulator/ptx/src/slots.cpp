// nvcc names thousands of registers. Most are written and then read before the next label: those take turns in a few
// slots.
#include "kernel.h"

namespace ptx {
namespace {

struct Life {
  i64 first = -1, last = -1;
  bool brief = false;
};

// Calls visit(slot, whether it is in the first operand, which is the result if there is one).
template <class Visit>
void for_each_slot(Instruction& in, Visit visit) {
  visit(in.guard, false);
  for (size_t index = in.operands.size(); index-- > 0;) {
    visit(in.operands[index].low, index < in.shape[0]);
    visit(in.operands[index].high, index < in.shape[0]);
  }
}

}  // namespace

void share_slots(Kernel& kernel, const std::vector<bool>& is_register) {
  std::vector<Life> lives(is_register.size());
  i64 label = 0;
  for (i64 index = 0; index < std::ssize(kernel.code); ++index) {
    Instruction& in = kernel.code[index];
    if (in.is_label) label = index;
    for_each_slot(in, [&](u32 slot, bool written) {
      Life& life = lives[slot];
      if (life.first < 0) life = {index, index, is_register[slot] && written && in.guard == kSink};
      life.last = index;
      life.brief &= life.first >= label && !in.is_product();
    });
  }

  std::vector<Slot> initial(kernel.initial_slots.begin(), kernel.initial_slots.begin() + kFixedSlots);
  std::vector<u32> renumbered(lives.size()), unused, ended;
  for (i64 index = 0; index < std::ssize(kernel.code); ++index) {
    for_each_slot(kernel.code[index], [&](u32& slot, bool) {
      if (slot < kFixedSlots) return;
      Life& life = lives[slot];
      if (!renumbered[slot] && life.brief && !unused.empty()) renumbered[slot] = unused.back(), unused.pop_back();
      if (!renumbered[slot]) renumbered[slot] = initial.size(), initial.push_back(kernel.initial_slots[slot]);
      slot = renumbered[slot];
      if (life.brief && life.last == index) ended.push_back(slot), life.brief = false;
    });
    unused.insert(unused.end(), ended.begin(), ended.end());
    ended.clear();
  }
  kernel.initial_slots = std::move(initial);
}

}  // namespace ptx
