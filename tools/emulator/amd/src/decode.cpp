// Turns one line of llvm-objdump's text into an Instruction.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "instruction.h"

namespace emulator {
namespace {

std::string format_list(const char* pattern, va_list arguments) {
  char* text = nullptr;
  if (vasprintf(&text, pattern, arguments) < 0) throw std::bad_alloc();
  return std::unique_ptr<char, void (*)(void*)>(text, std::free).get();
}

bool strip(std::string_view& text, std::string_view prefix, std::string_view suffix = "") {
  if (text.size() <= prefix.size() + suffix.size() || !text.starts_with(prefix) || !text.ends_with(suffix))
    return false;
  text = text.substr(prefix.size(), text.size() - prefix.size() - suffix.size());
  return true;
}

i64 parse_integer(const std::string& text) {
  char* end;
  const i64 value = std::strtoull(text.c_str(), &end, 0);
  if (text.empty() || *end) fail("unknown operand '%s'", text.c_str());
  return value;
}

struct NamedRegister {
  std::string_view name;
  u16 index;
  u8 count;
};
constexpr NamedRegister kNamedRegisters[] = {
    {"vcc", kVcc, 2},   {"vcc_lo", kVcc, 1},      {"vcc_hi", kVcc + 1, 1},     {"m0", kM0, 1},
    {"exec", kExec, 2}, {"exec_lo", kExec, 1},    {"exec_hi", kExec + 1, 1},   {"src_scc", kScc, 1},
    {"scc", kScc, 1},   {"flat_scratch", 102, 2}, {"flat_scratch_lo", 102, 1}, {"flat_scratch_hi", 103, 1},
};

constexpr struct RegisterFile {
  std::string_view prefix;
  Operand::Kind kind;
  u16 first, count;
} kRegisterFiles[] = {{"v", Operand::kVector, 0, kFirstAgpr},
                      {"a", Operand::kVector, kFirstAgpr, kFirstAgpr},
                      {"s", Operand::kScalar, 0, kScalarRegisters},
                      {"ttmp", Operand::kScalar, kFirstTtmp, 16}};

bool parse_register(const std::string& text, Operand& operand) {
  for (const NamedRegister& named : kNamedRegisters) {
    if (text != named.name) continue;
    operand.kind = Operand::kScalar, operand.index = named.index, operand.count = named.count;
    return true;
  }
  for (const RegisterFile& file : kRegisterFiles) {
    if (!text.starts_with(file.prefix)) continue;
    const char* numbers = text.c_str() + file.prefix.size();
    unsigned first, last;
    if (std::sscanf(numbers, "[%u:%u]", &first, &last) != 2) {
      if (std::sscanf(numbers, "%u", &first) != 1) return false;
      last = first;
    }
    operand.kind = file.kind, operand.index = file.first + first, operand.count = last - first + 1;
    if (text.ends_with(".l") || text.ends_with(".h")) operand.bits = 16, operand.shift = text.back() == 'h' ? 16 : 0;
    return last >= first && last < file.count;
  }
  return false;
}

Operand parse_operand(std::string_view token) {
  Operand operand;
  if (token == "off" || token.starts_with("hwreg(")) return operand;
  const bool is_negative_number = token.size() > 1 && token[0] == '-' && token[1] >= '0' && token[1] <= '9';
  operand.negate = strip(token, "neg(", ")") || (!is_negative_number && strip(token, "-"));
  operand.absolute = strip(token, "|", "|") || strip(token, "abs(", ")");
  operand.sign_extend = strip(token, "sext(", ")");
  strip(token, "lit(", ")");
  const std::string text(token);
  if (parse_register(text, operand)) return operand;
  operand.kind = Operand::kConstant;
  if (text == "null") return operand;  // reads as zero, and discards what is written to it
  if (text == "src_shared_base" || text == "src_private_base") {
    operand.value = u64{text == "src_shared_base" ? kLdsAperture : kScratchAperture} << 32;
  } else if (text.starts_with("gpr_idx(")) {
    const char* const names[] = {"SRC0", "SRC1", "SRC2", "DST"};
    for (int i = 0; i < 4; ++i) operand.value |= (text.find(names[i]) != text.npos) << i;
  } else if (text.find('.') != std::string::npos) {
    operand.is_real = true;
    operand.value = bit_cast<u64>(std::strtod(text.c_str(), nullptr));
  } else {
    operand.value = parse_integer(text);
  }
  return operand;
}

// Operands come first and are joined by commas; modifiers follow, joined by spaces.
void parse_tokens(std::string_view text, bool has_operands, Instruction& instruction, Modifiers& modifiers) {
  bool is_operand = has_operands;
  while (!text.empty()) {
    size_t end = 0;
    for (int depth = 0; end < text.size() && (depth > 0 || (text[end] != ' ' && text[end] != ',')); ++end)
      depth += (text[end] == '[' || text[end] == '(') - (text[end] == ']' || text[end] == ')');
    if (end > 0) {
      if (!is_operand)
        modifiers.add(text.substr(0, end));
      else if (instruction.operand_count < 6)
        instruction.operands[instruction.operand_count++] = parse_operand(text.substr(0, end));
      else
        fail("too many operands");
      is_operand = end < text.size() && text[end] == ',';
    }
    text.remove_prefix(std::min(end + 1, text.size()));
  }
}

void decode_single(std::string_view text, const OpcodeTable& table, Instruction& instruction) {
  instruction.architecture = table.architecture;
  const size_t space = std::min(text.find(' '), text.size());
  std::string_view mnemonic = text.substr(0, space);
  for (const char* encoding : {"_dpp", "_sdwa", "_e32", "_e64"}) strip(mnemonic, "", encoding);
  const Opcode* opcode = instruction.opcode = table.find(mnemonic);
  if (!opcode) fail("unknown instruction %s", std::string(mnemonic).c_str());
  instruction.execute = opcode->execute;
  if (opcode->syntax == Syntax::kIgnored) return;
  Modifiers modifiers;
  parse_tokens(text.substr(space), opcode->syntax == Syntax::kOperands, instruction, modifiers);
  for (const Operand& operand : instruction.operands) instruction.touch(operand);
  if (opcode->prepare) opcode->prepare(instruction, modifiers);
  modifiers.require_all_taken();
}

void decode_dual(std::string_view first, std::string_view second, const OpcodeTable& table, Instruction& instruction) {
  instruction.opcode = table.find("v_dual");
  instruction.execute = instruction.opcode->execute;
  for (const std::string_view text : {first, second}) {
    decode_single(text, table, instruction.halves.emplace_back());
    for (const Operand& operand : instruction.halves.back().operands) instruction.touch(operand);
  }
}

}  // namespace

void Instruction::refuse(std::string reason) {
  problem = std::move(reason);
  execute = [](Wave&, const Instruction& instruction) { throw Fault(instruction.problem); };
}

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string text = format_list(pattern, arguments);
  va_end(arguments);
  return text;
}

void fail(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  const std::string text = format_list(pattern, arguments);
  va_end(arguments);
  throw Fault(text);
}

void Modifiers::add(std::string_view token) {
  const size_t split = token.find_first_of(":(");
  if (split == token.npos) {
    entries_.emplace_back(token, "1");
    return;
  }
  std::string_view value = token.substr(split + 1);
  if (token[split] == '(') value.remove_suffix(1);
  entries_.emplace_back(token.substr(0, split), value);
}

std::string Modifiers::take_text(std::string_view name) {
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->first != name) continue;
    std::string value = entry->second;
    entries_.erase(entry);
    return value;
  }
  return "";
}

bool Modifiers::take(std::string_view name) { return !take_text(name).empty(); }

i64 Modifiers::take_number(std::string_view name, i64 otherwise) {
  const std::string text = take_text(name);
  return text.empty() ? otherwise : parse_integer(text);
}

u32 Modifiers::take_list(std::string_view name, u32 otherwise, int bits_each) {
  const std::string text = take_text(name);
  if (text.empty()) return otherwise;
  u32 packed = 0;
  for (size_t i = 1; i < text.size(); i += 2) packed |= (text[i] - '0') << (i / 2 * bits_each);
  return packed;
}

void Modifiers::require_all_taken() const {
  if (!entries_.empty()) fail("unknown modifier '%s'", entries_[0].first.c_str());
}

struct OpcodeTable::Entries : std::map<std::string, Opcode, std::less<>> {};

OpcodeTable::OpcodeTable(Architecture architecture) : architecture(architecture), entries_(new Entries) {
  for (auto add_family : {add_scalar_opcodes, add_control_opcodes, add_integer_opcodes, add_float_opcodes,
                          add_compare_opcodes, add_cross_lane_opcodes, add_memory_opcodes, add_atomic_opcodes})
    add_family(*this);
  if (is_rdna(architecture))
    add_wmma_opcodes(*this), add_rdna_opcodes(*this);
  else
    add_mfma_opcodes(*this);
}

const OpcodeTable& OpcodeTable::of(Architecture architecture) {
  static std::mutex mutex;
  static std::map<Architecture, const OpcodeTable*> tables;
  const std::lock_guard lock(mutex);
  const OpcodeTable*& table = tables[architecture];
  return *(table ? table : table = new OpcodeTable(architecture));
}

Opcode& OpcodeTable::add(std::string_view mnemonic, const Opcode& opcode) {
  return (*entries_)[std::string(mnemonic)] = opcode;
}

Opcode& OpcodeTable::alias(std::string_view mnemonic, std::string_view original) {
  return add(mnemonic, entries_->at(std::string(original)));
}

Opcode* OpcodeTable::find(std::string_view mnemonic) const {
  const auto entry = entries_->find(mnemonic);
  return entry == entries_->end() ? nullptr : &entry->second;
}

void resolve_constant(Operand& operand, Type type) {
  if (operand.kind != Operand::kConstant) return;
  const bool is_literal = operand.value > 64 && operand.value <= 0xffffffff;
  if (operand.is_real) {
    const f32 real = bit_cast<f64>(operand.value);
    if (type.bits < 64)
      operand.value = type.bits == 16 && type.kind == Type::kFloat ? to_f16(real) : bit_cast<u32>(real);
    operand.is_real = false;
  } else if (type.bits == 64 && is_literal) {
    if (type.kind == Type::kFloat) operand.value <<= 32;
    if (type.kind == Type::kSigned) operand.value = sign_extend(operand.value, 32);
  }
}

void prepare_constants(Instruction& instruction, Modifiers&) {
  for (Operand& operand : instruction.operands) resolve_constant(operand, {Type::kUnsigned, 32});
}

Instruction decode(std::string_view text, const OpcodeTable& table) {
  Instruction instruction;
  instruction.text = text;
  try {
    if (const size_t join = text.find(" :: "); join != text.npos)
      decode_dual(text.substr(0, join), text.substr(join + 4), table, instruction);
    else
      decode_single(text, table, instruction);
  } catch (const Fault& fault) {
    instruction.refuse(fault.what());
  }
  return instruction;
}

}  // namespace emulator
