#include "program.h"

#include <elf.h>

#include <algorithm>
#include <cstdlib>

namespace emulator {
namespace {

constexpr u32 kRelocationAbsolute64 = 3, kRelocationRelative64 = 13;

template <class T>
T read(std::string_view file, u64 offset) {
  return load_unaligned<T>(slice(file, offset, sizeof(T)).data());
}

const Instruction* find(const std::vector<Instruction>& function, u64 address) {
  const auto found = std::partition_point(function.begin(), function.end(),
                                          [&](const Instruction& other) { return other.address < address; });
  return found != function.end() && found->address == address && found->bytes ? &*found : nullptr;
}

// A wide store reads its data a cycle late on gfx942 and gfx950. Clang 22 pads for that only when
// the store has no scalar offset register.
bool overwrites_store_data(const Instruction& store, const Instruction& next) {
  const Operand &data = store.operands[0], &written = next.operands[0];
  return store.text.starts_with("buffer_store") && data.count > 2 && next.text.starts_with("v_") &&
         !next.text.starts_with("v_mfma") && written.kind == Operand::kVector &&
         written.index < data.index + data.count && data.index < written.index + written.count;
}

}  // namespace

std::string_view slice(std::string_view file, u64 offset, u64 bytes) {
  if (offset > file.size() || bytes > file.size() - offset) fail("the code object is truncated");
  return file.substr(offset, bytes);
}

Program::Program(std::string elf, const Device& device) : elf_(std::move(elf)), device_(device) {
  const auto header = read<Elf64_Ehdr>(elf_, 0);
  for (int i = 0; i < header.e_phnum; ++i) {
    const auto segment = read<Elf64_Phdr>(elf_, header.e_phoff + i * sizeof(Elf64_Phdr));
    if (segment.p_type != PT_LOAD) continue;
    const std::string_view bytes = slice(elf_, segment.p_offset, segment.p_filesz);
    image_.resize(std::max({image_.size(), segment.p_vaddr + segment.p_memsz, segment.p_vaddr + bytes.size()}));
    std::memcpy(image_.data() + segment.p_vaddr, bytes.data(), bytes.size());
  }
  const auto section_at = [&](u32 i) { return read<Elf64_Shdr>(elf_, header.e_shoff + i * sizeof(Elf64_Shdr)); };
  for (int i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr section = section_at(i);
    if (section.sh_type == SHT_SYMTAB || section.sh_type == SHT_DYNSYM) {
      const Elf64_Shdr names = section_at(section.sh_link);
      for (u64 at = 0; at < section.sh_size; at += sizeof(Elf64_Sym)) {
        const auto entry = read<Elf64_Sym>(elf_, section.sh_offset + at);
        const int type = ELF64_ST_TYPE(entry.st_info);
        if ((type != STT_FUNC && type != STT_OBJECT) || entry.st_shndx >= header.e_shnum) continue;
        // Hand-written assembly gives its kernel no size: it runs to the end of the section.
        const Elf64_Shdr home = section_at(entry.st_shndx);
        const u64 bytes = entry.st_size ? entry.st_size : home.sh_addr + home.sh_size - entry.st_value;
        symbols_.push_back(
            {slice(elf_, names.sh_offset + entry.st_name, 1).data(), entry.st_value, bytes, type == STT_FUNC});
      }
    } else if (section.sh_type == SHT_RELA) {
      for (u64 at = 0; at < section.sh_size; at += sizeof(Elf64_Rela)) {
        const auto entry = read<Elf64_Rela>(elf_, section.sh_offset + at);
        const u32 type = ELF64_R_TYPE(entry.r_info);
        if ((type != kRelocationAbsolute64 && type != kRelocationRelative64) || entry.r_offset + 8 > image_.size())
          fail("unknown relocation of type %u", type);
        const u64 symbol_at = section_at(section.sh_link).sh_offset + ELF64_R_SYM(entry.r_info) * sizeof(Elf64_Sym);
        const u64 value = base() + read<Elf64_Sym>(elf_, symbol_at).st_value + entry.r_addend;
        std::memcpy(image_.data() + entry.r_offset, &value, sizeof value);
      }
    }
  }
}

const Symbol& Program::symbol(std::string_view name) const {
  for (const Symbol& symbol : symbols_)
    if (symbol.name == name && symbol.address + symbol.bytes <= image_.size()) return symbol;
  fail("the code object has no symbol %s", std::string(name).c_str());
}

const Instruction* Program::instruction_at(u64 address) {
  for (const auto& function : functions_)
    if (const Instruction* found = find(function, address)) return found;
  for (const Symbol& symbol : symbols_) {
    if (!symbol.is_function || symbol.address != address) continue;
    decode_function(symbol);
    return functions_.back().data();
  }
  fail("no instruction at address 0x%lx", address);
}

void Program::decode_function(const Symbol& symbol) {
  const std::string_view image(reinterpret_cast<const char*>(image_.data()), image_.size());
  const std::string listing = disassemble(elf_, slice(image, symbol.address, symbol.bytes), symbol.address, device_);
  const OpcodeTable& table = OpcodeTable::of(device_.architecture);

  // An instruction's line is: tab, text, "// ADDRESS: WORD [WORD...]".
  std::vector<Instruction> function;
  for (size_t begin = 0, end; (end = listing.find('\n', begin)) != listing.npos; begin = end + 1) {
    const std::string_view line(listing.data() + begin, end - begin);
    const size_t comment = line.find("//");
    if (!line.starts_with('\t') || comment == line.npos) continue;
    Instruction instruction = decode(line.substr(1, line.find_last_not_of(' ', comment - 1)), table);
    instruction.address = std::strtoull(line.data() + comment + 2, nullptr, 16);
    function.push_back(std::move(instruction));
  }
  Instruction past_the_end = decode("(end of function)", table);
  past_the_end.refuse("execution ran past the end of the function");
  past_the_end.address = symbol.address + symbol.bytes;
  function.push_back(std::move(past_the_end));

  const bool has_store_hazard =
      table.architecture == Architecture::gfx942 || table.architecture == Architecture::gfx950;
  for (size_t i = 0; i < function.size(); ++i) {
    function[i].number = decoded_count_++;
    if (i == 0) continue;
    function[i - 1].bytes = function[i].address - function[i - 1].address;
    if (has_store_hazard && overwrites_store_data(function[i - 1], function[i]))
      function[i].refuse(
          "hazard: this overwrites the data of the wide store before it; give that store no scalar offset");
  }
  for (Instruction& instruction : function) {
    if (!instruction.text.starts_with("s_branch") && !instruction.text.starts_with("s_cbranch")) continue;
    instruction.target = find(function, instruction.address + 4 + 4 * read<i16>(image, instruction.address));
    if (!instruction.target) instruction.target = &function.back();
  }
  functions_.push_back(std::move(function));
}

}  // namespace emulator
