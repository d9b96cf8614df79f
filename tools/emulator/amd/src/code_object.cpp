// Reads what describes kernels: the offload bundle, the ELF header and the MessagePack metadata note.
#include <elf.h>

#include "program.h"

namespace emulator {
namespace {

// HIP counts each pair of RDNA compute units as one multiprocessor.
constexpr Device kDevices[] = {
    {Architecture::gfx90a, "gfx90a", 0x3f, 64 << 10, 110, 8 << 20},   // one die of an MI250X
    {Architecture::gfx942, "gfx942", 0x4c, 64 << 10, 304, 4 << 20},   // MI300X
    {Architecture::gfx950, "gfx950", 0x4f, 160 << 10, 256, 4 << 20},  // MI355X
    {Architecture::gfx11, "gfx1100", 0x41, 64 << 10, 48, 6 << 20},    // RX 7900 XTX
    {Architecture::gfx11, "gfx1101", 0x46, 64 << 10, 30, 4 << 20},    // RX 7800 XT
    {Architecture::gfx11, "gfx1102", 0x47, 64 << 10, 16, 2 << 20},    // RX 7600
    {Architecture::gfx11, "gfx1103", 0x44, 64 << 10, 6, 2 << 20},     // 780M
    {Architecture::gfx11, "gfx1150", 0x43, 64 << 10, 8, 2 << 20},     // 890M
    {Architecture::gfx11, "gfx1151", 0x4a, 64 << 10, 20, 2 << 20},    // 8060S
    {Architecture::gfx11, "gfx1152", 0x55, 64 << 10, 4, 1 << 20},     // 860M
    {Architecture::gfx11, "gfx1153", 0x58, 64 << 10, 1, 1 << 20},     // 820M
    {Architecture::gfx12, "gfx1200", 0x48, 64 << 10, 16, 4 << 20},    // RX 9060 XT
    {Architecture::gfx12, "gfx1201", 0x4e, 64 << 10, 32, 8 << 20},    // RX 9070 XT
    {Architecture::gfx11, "gfx11-generic", 0x54, 64 << 10, 1, 1 << 20},
    {Architecture::gfx12, "gfx12-generic", 0x59, 64 << 10, 1, 1 << 20},
};
constexpr u32 kMetadataNote = 32;

// A MessagePack value. A map's items alternate between keys and values.
struct Node {
  u64 number = 0;
  std::string_view text;
  std::vector<Node> items;

  const Node& operator[](std::string_view key) const {
    static const Node missing;
    for (size_t i = 0; i + 1 < items.size(); i += 2)
      if (items[i].text == key) return items[i + 1];
    return missing;
  }
};

Node parse_node(std::string_view& input) {
  const auto take = [&](u64 bytes) {
    const std::string_view taken = slice(input, 0, bytes);
    input.remove_prefix(bytes);
    return taken;
  };
  const auto big_endian = [&](int bytes) {
    u64 value = 0;
    for (const u8 byte : take(bytes)) value = value << 8 | byte;
    return value;
  };
  Node node;
  u64 items = 0;
  const u32 tag = big_endian(1);
  if (tag < 0x80)
    node.number = tag;
  else if (tag < 0x90)
    items = 2 * (tag & 15);
  else if (tag < 0xa0)
    items = tag & 15;
  else if (tag < 0xc0)
    node.text = take(tag & 31);
  else if (tag <= 0xc3)
    node.number = tag == 0xc3;
  else if (tag >= 0xcc && tag <= 0xd3)
    node.number = big_endian(1 << (tag & 3));
  else if (tag >= 0xd9 && tag <= 0xdb)
    node.text = take(big_endian(1 << (tag - 0xd9)));
  else if (tag >= 0xdc && tag <= 0xdf)
    items = big_endian(2 << (tag & 1)) * (tag >= 0xde ? 2 : 1);
  else
    fail("unknown MessagePack tag 0x%x in the code object's metadata", tag);
  while (items--) node.items.push_back(parse_node(input));
  return node;
}

Node read_metadata(std::string_view elf, const Elf64_Ehdr& header) {
  const auto padded = [](u64 bytes) { return (bytes + 3) / 4 * 4; };
  for (int i = 0; i < header.e_phnum; ++i) {
    const auto segment =
        load_unaligned<Elf64_Phdr>(slice(elf, header.e_phoff + i * sizeof(Elf64_Phdr), sizeof(Elf64_Phdr)).data());
    for (u64 at = segment.p_offset; segment.p_type == PT_NOTE && at < segment.p_offset + segment.p_filesz;) {
      const auto note = load_unaligned<Elf64_Nhdr>(slice(elf, at, sizeof(Elf64_Nhdr)).data());
      at += sizeof note + padded(note.n_namesz);
      std::string_view contents = slice(elf, at, note.n_descsz);
      if (note.n_type == kMetadataNote) return parse_node(contents);
      at += padded(note.n_descsz);
    }
  }
  fail("the code object has no kernel metadata");
}

Kernel describe_kernel(const Node& node) {
  Kernel kernel;
  kernel.name = node[".name"].text;
  kernel.argument_bytes = node[".kernarg_segment_size"].number;
  kernel.lds_bytes = node[".group_segment_fixed_size"].number;
  kernel.scratch_bytes = node[".private_segment_fixed_size"].number;
  kernel.max_threads = node[".max_flat_workgroup_size"].number;
  kernel.vgprs = node[".vgpr_count"].number;
  kernel.agprs = node[".agpr_count"].number;
  kernel.sgprs = node[".sgpr_count"].number;
  kernel.vgpr_spills = node[".vgpr_spill_count"].number;
  kernel.sgpr_spills = node[".sgpr_spill_count"].number;
  for (const Node& argument : node[".args"].items)
    kernel.arguments.push_back(
        {std::string(argument[".value_kind"].text), u32(argument[".offset"].number), u32(argument[".size"].number)});
  return kernel;
}

std::string device_names() {
  std::string names;
  for (const Device& device : kDevices) names += (names.empty() ? "" : ", ") + std::string(device.name);
  return names;
}

}  // namespace

const Device& device_named(std::string_view name) {
  for (const Device& device : kDevices)
    if (name == device.name) return device;
  fail("unknown architecture '%s': the emulator has %s", std::string(name).c_str(), device_names().c_str());
}

CodeObject::CodeObject(std::string elf) : device_(nullptr) {
  if (!elf.starts_with(ELFMAG)) fail("the code object is not an ELF file");
  const auto header = load_unaligned<Elf64_Ehdr>(slice(elf, 0, sizeof(Elf64_Ehdr)).data());
  for (const Device& device : kDevices)
    if (header.e_machine == EM_AMDGPU && (header.e_flags & 0xff) == device.elf_machine) device_ = &device;
  if (!device_) fail("the code object is for none of %s", device_names().c_str());
  const Node metadata = read_metadata(elf, header);
  for (const Node& node : metadata["amdhsa.kernels"].items) kernels_.push_back(describe_kernel(node));
  program_ = std::make_unique<Program>(std::move(elf), *device_);
}

CodeObject::~CodeObject() = default;

const Kernel& CodeObject::kernel(std::string_view name) const {
  for (const Kernel& kernel : kernels_)
    if (kernel.name == name) return kernel;
  fail("the %s code object has no kernel %s", device_->name, std::string(name).c_str());
}

std::string unbundle(const char* bundle, const Device& device) {
  constexpr std::string_view kMagic = "__CLANG_OFFLOAD_BUNDLE__";
  if (std::strncmp(bundle, kMagic.data(), kMagic.size()) != 0)
    fail("the fat binary is not a plain offload bundle; build without --offload-compress");
  struct Entry {
    u64 offset, bytes, name_bytes;
  };
  const std::string generic = format("%.5s-generic", device.name);
  std::string_view fallback;
  const char* at = bundle + kMagic.size() + sizeof(u64);
  for (u64 count = load_unaligned<u64>(bundle + kMagic.size()); count > 0; --count) {
    const auto entry = load_unaligned<Entry>(at);
    const std::string_view target(at + sizeof entry, entry.name_bytes);
    if (target.find(device.name) != target.npos) return std::string(bundle + entry.offset, entry.bytes);
    if (target.find(generic) != target.npos) fallback = {bundle + entry.offset, entry.bytes};
    at += sizeof entry + entry.name_bytes;
  }
  return std::string(fallback);
}

}  // namespace emulator
