#include "table.h"

namespace ptx {

Modifiers::Modifiers(std::string_view dotted) {
  while (!dotted.empty()) {
    const size_t end = std::min(dotted.find('.', 1), dotted.size());
    words_.push_back(dotted.substr(1, end - 1));
    dotted.remove_prefix(end);
  }
}

int Modifiers::choose(Words words) {
  for (auto word = words_.begin(); word != words_.end(); ++word) {
    const auto found = std::find(words.begin(), words.end(), *word);
    if (found == words.end()) continue;
    words_.erase(word);
    return found - words.begin();
  }
  return -1;
}

int Modifiers::require(Words words) {
  const int index = choose(words);
  complete_ &= index >= 0;
  return std::max(index, 0);
}

Space Modifiers::space() {
  if (take("shared::cta")) return Space::kShared;
  const int index = choose({"global", "shared", "local", "param", "const"});
  return index < 0 ? Space::kGeneric : Space(index);
}

void Table::insert(const std::string& mnemonic, const Entry& entry) { exact[mnemonic] = entry; }

bool decode(Instruction& in) {
  static const Table table = [] {
    Table table;
    for (auto add : {add_integer, add_floating, add_memory, add_cross_lane, add_barriers, add_copies, add_matrix}) {
      add(table);
    }
    return table;
  }();
  std::string name(in.mnemonic);
  if (name.starts_with("mov.") && in.operands.size() > 2) {
    name = join(in.shape[0] > 1 ? "unpack" : "pack", in.operands.size() - 1, name.substr(3));
  }
  if (const auto found = table.exact.find(name); found != table.exact.end()) {
    in.action = found->second.handler;
    in.gathers = found->second.gathers;
    return in.operands.size() == found->second.operands;
  }
  for (size_t end = name.size(); end != name.npos; end = name.rfind('.', end - 1)) {
    const auto family = table.families.find(name.substr(0, end));
    if (family == table.families.end()) continue;
    Modifiers modifiers(in.mnemonic.substr(end));
    in.action = family->second(in, modifiers);
    return in.action && modifiers.understood();
  }
  return false;
}

}  // namespace ptx
