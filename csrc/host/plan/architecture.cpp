#include "host/plan/architecture.h"

#include <cctype>
#include <iterator>

#include "host/error.h"

namespace fa {
namespace {

// "RTX 4090" becomes "rtx4090", "sm_90a" becomes "sm90", and "gfx942:xnack-" becomes "gfx942".
std::string spelled_as_in_table(const std::string& card) {
  std::string name;
  for (unsigned char letter : card.substr(0, card.find(':'))) {
    if (letter != ' ' && letter != '_' && letter != '-') name += static_cast<char>(std::tolower(letter));
  }
  if (name.rfind("sm", 0) == 0 && (name.back() == 'a' || name.back() == 'f')) name.pop_back();
  return name;
}

bool is_sm80_or_later(const std::string& name) {
  if (name.rfind("sm", 0) != 0 || name.find_first_not_of("0123456789", 2) != std::string::npos) return false;
  return name.size() == 4 ? name[2] >= '8' : name.size() == 5 && name[2] != '0';
}

}  // namespace

std::optional<Arch> arch_for(const std::string& card) {
  const std::string name = spelled_as_in_table(card);
  if (name.empty()) return std::nullopt;
  for (size_t index = 0; index < std::size(kArchitectures); ++index) {
    const std::string names = std::string(" ") + kArchitectures[index].name + " " + kArchitectures[index].cards + " ";
    if (names.find(" " + name + " ") != std::string::npos) return static_cast<Arch>(index);
  }
  return is_sm80_or_later(name) ? std::optional(kOtherNvidia) : std::nullopt;
}

std::string unsupported_card_message(const std::string& card) {
  return join("there are no kernels for ", card, "; supported are cpu, ", kSupportedCards);
}

}  // namespace fa
