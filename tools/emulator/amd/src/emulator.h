// The emulator's whole interface: load a code object, run one launch of one of its kernels.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace emulator {

// The kernel broke a rule, or used something that the emulator does not know.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An instruction set. RDNA's cards share one for each generation, and are emulated with waves of 32 lanes only.
enum class Architecture : uint8_t { gfx90a, gfx942, gfx950, gfx11, gfx12 };

constexpr bool is_rdna(Architecture architecture) { return architecture >= Architecture::gfx11; }
constexpr int wave_size(Architecture architecture) { return is_rdna(architecture) ? 32 : 64; }

struct Device {
  Architecture architecture;
  const char* name;
  uint32_t elf_machine;
  uint32_t lds_bytes;
  int multiprocessors;
  int l2_bytes;
};

const Device& device_named(std::string_view name);

struct KernelArgument {
  std::string kind;
  uint32_t offset;
  uint32_t size;
};

// What a code object's metadata says about a kernel.
struct Kernel {
  std::string name;
  std::vector<KernelArgument> arguments;
  uint32_t argument_bytes = 0;
  uint32_t lds_bytes = 0;
  uint32_t scratch_bytes = 0;
  uint32_t max_threads = 0;
  uint32_t vgprs = 0;  // AGPRs included
  uint32_t agprs = 0;
  uint32_t sgprs = 0;
  uint32_t vgpr_spills = 0;
  uint32_t sgpr_spills = 0;
};

class Program;

class CodeObject {
 public:
  explicit CodeObject(std::string elf);
  ~CodeObject();

  const Device& device() const { return *device_; }
  const std::vector<Kernel>& kernels() const { return kernels_; }
  const Kernel& kernel(std::string_view name) const;
  Program& program() const { return *program_; }

 private:
  const Device* device_;
  std::vector<Kernel> kernels_;
  std::unique_ptr<Program> program_;
};

// The code object for one device in a clang offload bundle, or else its generation's; empty if it has neither.
std::string unbundle(const char* bundle, const Device& device);

struct Buffer {
  uint64_t begin;
  uint64_t bytes;
  bool writable;
};

struct Launch {
  std::string kernel;
  std::array<uint32_t, 3> grid{1, 1, 1};  // in blocks
  std::array<uint32_t, 3> block{1, 1, 1};
  uint32_t dynamic_lds_bytes = 0;
  std::string arguments;  // the explicit ones; the hidden ones are filled in
  std::vector<Buffer> buffers;
  uint64_t seed = 0;  // orders the blocks, and the waves of a block
  bool profile = false;
  bool tolerate_races = false;  // between waves in LDS, for outside kernels that have them
};

struct ProfiledInstruction {
  uint64_t address;
  std::string text;
  std::string category;
  uint64_t executions = 0;
  uint64_t conflict_cycles = 0;
};

struct Profile {
  Kernel kernel;
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t lds_bytes = 0;  // static and dynamic
  uint64_t executed = 0;   // wave-instructions
  // The rest is filled only when the launch asks for a profile.
  std::vector<ProfiledInstruction> listing;
  std::vector<std::vector<uint32_t>> traces;  // for each wave of the longest block, indices into the listing
};

Profile run(const CodeObject& code, const Launch& launch);

// The stand-in HIP runtime profiles every launch between these two calls.
void start_recording();
std::vector<Profile> stop_recording();

}  // namespace emulator
