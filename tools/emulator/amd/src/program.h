// A code object loaded into memory. Its functions are disassembled and decoded when first reached.
#pragma once

#include <deque>

#include "instruction.h"

namespace emulator {

struct Symbol {
  std::string name;
  u64 address;
  u64 bytes;
  bool is_function;
};

class Program {
 public:
  Program(std::string elf, const Device& device);

  const Symbol& symbol(std::string_view name) const;
  const Instruction* instruction_at(u64 address);
  const std::deque<std::vector<Instruction>>& decoded_functions() const { return functions_; }
  u32 decoded_count() const { return decoded_count_; }

  // The loaded segments: kernels reach their constants through the program counter.
  const std::vector<u8>& image() const { return image_; }
  u64 base() const { return reinterpret_cast<u64>(image_.data()); }

 private:
  void decode_function(const Symbol& function);

  std::string elf_;
  const Device& device_;
  std::vector<u8> image_;
  std::vector<Symbol> symbols_;
  std::deque<std::vector<Instruction>> functions_;
  u32 decoded_count_ = 0;
};

// llvm-objdump's text for a range of addresses, kept on disk by the hash of the code.
std::string disassemble(std::string_view elf, std::string_view code, u64 address, const Device& device);

// A checked view of part of a file.
std::string_view slice(std::string_view file, u64 offset, u64 bytes);

}  // namespace emulator
