// Runs a launch: one block after another, and within a block each wave up to the next barrier.
#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>

#include "program.h"
#include "wave.h"

namespace emulator {
namespace {

constexpr u64 kInstructionsPerBlockLimit = 500'000'000;
constexpr u32 kArgumentAlignment = 64;  // the compiler may widen a load of the last argument

// The fields of the 64-byte kernel descriptor that decide a wave's initial state.
struct Descriptor {
  u32 lds_bytes, scratch_bytes, argument_bytes, reserved0;
  i64 entry_offset;
  u32 reserved1[5];
  u32 resources3, resources1, resources2;
  u16 properties, preload;
  u32 reserved2;
};
static_assert(sizeof(Descriptor) == 64);
constexpr u16 kWave32 = 1 << 10;  // among the properties

struct DispatchPacket {
  u16 header, dimensions, block[3], reserved;
  u32 threads[3], scratch_bytes, lds_bytes;
  u64 kernel, arguments, unused[2];
};

template <class T>
void shuffle(std::vector<T>& items, u64& state) {
  for (size_t i = items.size(); i > 1; --i) {
    state = state * 6364136223846793005 + 1442695040888963407;
    std::swap(items[i - 1], items[(state >> 24) % i]);
  }
}

std::string readable(const std::string& name) {
  const std::unique_ptr<char, void (*)(void*)> demangled(abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr),
                                                         std::free);
  const std::string text = demangled ? demangled.get() : name;
  return text.size() > 300 ? text.substr(0, 300) + "..." : text;
}

void check_launch(const Launch& launch, const Kernel& kernel, const Device& device) {
  u64 threads = 1;
  for (int axis = 0; axis < 3; ++axis) {
    threads *= std::min(launch.block[axis], 1u << 16);
    const u64 extent = u64{launch.grid[axis]} * launch.block[axis];
    if (extent == 0 || extent > 0xffffffff || launch.grid[axis] > (axis == 0 ? 0x7fffffffu : 65536u))
      fail("invalid launch: %u blocks of %u threads along %c", launch.grid[axis], launch.block[axis], 'x' + axis);
  }
  if (threads > std::min(kernel.max_threads, 1024u))
    fail("invalid launch: %lu threads in a block; the kernel allows %u", threads, kernel.max_threads);
  if (u64{kernel.lds_bytes} + launch.dynamic_lds_bytes > device.lds_bytes)
    fail("invalid launch: %u static and %u dynamic bytes of LDS; %s has %u", kernel.lds_bytes, launch.dynamic_lds_bytes,
         device.name, device.lds_bytes);
  if (launch.arguments.size() > kernel.argument_bytes)
    fail("invalid launch: %zu bytes of arguments; the kernel takes %u", launch.arguments.size(), kernel.argument_bytes);
}

u64 hidden_argument(std::string_view kind, const Launch& launch) {
  const int axis = kind.back() - 'x';
  if (kind.starts_with("hidden_block_count_")) return launch.grid[axis];
  if (kind.starts_with("hidden_group_size_")) return launch.block[axis];
  if (kind == "hidden_grid_dims") return 3;
  if (kind == "hidden_dynamic_lds_size") return launch.dynamic_lds_bytes;
  if (kind == "hidden_shared_base") return kLdsAperture;
  if (kind == "hidden_private_base") return kScratchAperture;
  return 0;  // remainders and global offsets; a null service pointer faults where it is used
}

std::vector<u32> argument_segment(const Launch& launch, const Kernel& kernel) {
  std::vector<u32> words((kernel.argument_bytes / kArgumentAlignment + 1) * kArgumentAlignment / 4, kPoison);
  char* bytes = reinterpret_cast<char*>(words.data());
  launch.arguments.copy(bytes, launch.arguments.size());
  for (const KernelArgument& argument : kernel.arguments) {
    if (!argument.kind.starts_with("hidden_") || argument.offset + argument.size > kernel.argument_bytes) continue;
    const u64 value = hidden_argument(argument.kind, launch);
    std::memcpy(bytes + argument.offset, &value, std::min<size_t>(argument.size, sizeof value));
  }
  return words;
}

class Dispatch {
 public:
  Dispatch(const CodeObject& code, const Launch& launch, const Kernel& kernel)
      : launch_(launch),
        program_(code.program()),
        descriptor_address_(program_.symbol(kernel.name + ".kd").address),
        descriptor_(load_unaligned<Descriptor>(program_.image().data() + descriptor_address_)),
        entry_(program_.instruction_at(descriptor_address_ + descriptor_.entry_offset)),
        arguments_(argument_segment(launch, kernel)),
        threads_(launch.block[0] * launch.block[1] * launch.block[2]),
        block_{code.device().architecture,
               program_,
               GlobalMemory(reachable_buffers()),
               {},
               kernel.scratch_bytes,
               launch.profile ? &conflicts_ : nullptr},
        random_(launch.seed),
        profile_{kernel, launch.grid, launch.block, kernel.lds_bytes + launch.dynamic_lds_bytes} {
    packet_ = {.dimensions = 3, .scratch_bytes = kernel.scratch_bytes, .lds_bytes = profile_.lds_bytes};
    for (int axis = 0; axis < 3; ++axis)
      packet_.block[axis] = launch.block[axis], packet_.threads[axis] = launch.grid[axis] * launch.block[axis];
    const int size = wave_size(block_.architecture);
    if (size == 32 && !(descriptor_.properties & kWave32))
      fail("invalid launch: waves of 64 lanes on RDNA are not modelled");
    for (u32 first = 0; first < threads_; first += size) {
      Wave& wave = *waves_.emplace_back(new Wave);
      wave.index = first / size, wave.size = size, wave.all_lanes = low_bits(size), wave.block = &block_;
    }
  }

  Profile run() {
    const auto [width, height, depth] = launch_.grid;
    std::vector<u64> order(u64{width} * height * depth);
    for (u64 i = 0; i < order.size(); ++i) order[i] = i;
    shuffle(order, random_);
    for (const u64 i : order) run_block({u32(i % width), u32(i / width % height), u32(i / width / height)});
    if (launch_.profile) write_listing();
    return std::move(profile_);
  }

 private:
  std::vector<Buffer> reachable_buffers() const {
    std::vector<Buffer> buffers = launch_.buffers;
    buffers.push_back({reinterpret_cast<u64>(arguments_.data()), arguments_.size() * sizeof(u32), false});
    buffers.push_back({reinterpret_cast<u64>(&packet_), sizeof packet_, false});
    buffers.push_back({program_.base(), program_.image().size(), false});
    return buffers;
  }

  void start_wave(Wave& wave, const std::array<u32, 3>& position) const {
    const int allocated = ((descriptor_.resources1 & 63) + 1) * 8, vgprs = ((descriptor_.resources3 & 63) + 1) * 4;
    std::fill_n(wave.vgpr[0], std::min(allocated, kFirstAgpr) * kLanes, kPoison);
    if (!is_rdna(block_.architecture))
      std::fill_n(wave.vgpr[kFirstAgpr], std::clamp(allocated - vgprs, 0, kFirstAgpr) * kLanes, kPoison);
    std::fill_n(wave.sgpr, kScalarRegisters, kPoison);
    wave.scratch.assign((block_.scratch_bytes + 3) / 4 * kLanes, kPoison);
    wave.scoreboard.reset();
    wave.scc() = 0;
    wave.relative_operands = 0;
    wave.signaled = false;
    wave.next = entry_;
    wave.state = Wave::kRunning;
    give_user_registers(wave);
    give_position(wave, position);
  }

  // In the order of the descriptor's property bits.
  void give_user_registers(Wave& wave) const {
    int next = 0;
    const auto give_pair = [&](int property, u64 value) {
      if (descriptor_.properties >> property & 1) wave.set_pair(next, value), next += 2;
    };
    give_pair(0, 0);
    give_pair(0, u64{1} << 55);  // the scratch resource, known by its "add thread id" bit
    give_pair(1, reinterpret_cast<u64>(&packet_));
    give_pair(2, 0);
    give_pair(3, reinterpret_cast<u64>(arguments_.data()));
    give_pair(4, 0);
    give_pair(5, 0);
    if (descriptor_.properties >> 6 & 1) wave.sgpr[next++] = block_.scratch_bytes;
    for (int i = 0; i < (descriptor_.preload & 127); ++i)
      wave.sgpr[next++] = arguments_.at((descriptor_.preload >> 7) + i);
    if (descriptor_.preload & 127) wave.next = program_.instruction_at(entry_->address + 256);
  }

  // The descriptor says which of the block's and the thread's coordinates the kernel asks for.
  void give_position(Wave& wave, const std::array<u32, 3>& position) const {
    const auto asks_for = [&](int axis) { return descriptor_.resources2 >> (7 + axis) & 1; };
    if (block_.architecture == Architecture::gfx12) {
      wave.sgpr[kFirstTtmp + 9] = position[0];
      wave.sgpr[kFirstTtmp + 8] = wave.index << 25;
      if (asks_for(1) || asks_for(2)) wave.sgpr[kFirstTtmp + 7] = position[1] | (asks_for(2) ? position[2] << 16 : 0);
    } else {
      int next = descriptor_.resources2 >> 1 & 31;
      for (int axis = 0; axis < 3; ++axis)
        if (asks_for(axis)) wave.sgpr[next++] = position[axis];
      if (descriptor_.resources2 >> 10 & 1) ++next;
      if (descriptor_.resources2 & 1 && block_.architecture == Architecture::gfx90a) wave.sgpr[next] = 0;
    }

    const u32 first = wave.index * wave.size, width = launch_.block[0], height = launch_.block[1];
    const u32 given = low_bits(10 + 10 * (descriptor_.resources2 >> 11 & 3));
    wave.set_pair(kExec, low_bits(threads_ - first) & wave.all_lanes);
    for_each_lane(wave.exec(), [&](int lane) {
      const u32 thread = first + lane;
      wave.vgpr[0][lane] = (thread % width | thread / width % height << 10 | thread / width / height << 20) & given;
    });
  }

  void run_block(const std::array<u32, 3>& position) {
    block_.lds.reset(profile_.lds_bytes, launch_.tolerate_races);
    for (const auto& wave : waves_) start_wave(*wave, position);
    std::vector<std::vector<u32>> traces(waves_.size());
    u64 executed = 0;
    for (bool any_alive = true; any_alive; block_.lds.pass_barrier()) {
      any_alive = false;
      shuffle(waves_, random_);
      for (const auto& wave : waves_) {
        if (wave->state == Wave::kEnded) continue;
        run_to_barrier(*wave, position, executed, launch_.profile ? &traces[wave->index] : nullptr);
        any_alive |= wave->state != Wave::kEnded;
      }
    }
    profile_.executed += executed;
    if (!launch_.profile) return;
    executions_.resize(program_.decoded_count());
    for (const auto& trace : traces)
      for (const u32 number : trace) ++executions_[number];
    if (executed > longest_block_) longest_block_ = executed, profile_.traces = std::move(traces);
  }

  void run_to_barrier(Wave& wave, const std::array<u32, 3>& position, u64& executed, std::vector<u32>* trace) const {
    const Instruction* instruction = nullptr;
    try {
      for (wave.state = Wave::kRunning; wave.state == Wave::kRunning;) {
        instruction = wave.next++;
        if (++executed > kInstructionsPerBlockLimit)
          fail("the block has not ended after %lu instructions", executed - 1);
        if (trace) trace->push_back(instruction->number);
        wave.scoreboard.check(*instruction);
        instruction->execute(wave, *instruction);
      }
    } catch (const Fault& fault) {
      fail("%s\n  at 0x%lx: %s\n  in wave %d of block (%u, %u, %u), exec 0x%0*lx%s", fault.what(), instruction->address,
           instruction->text.c_str(), wave.index, position[0], position[1], position[2], wave.size / 4, wave.exec(),
           instruction->problem.empty() ? "" : other_problems(*instruction).c_str());
    }
  }

  // Naming them all at once saves a round of fixing for each.
  std::string other_problems(const Instruction& met) const {
    std::string found;
    for (const Instruction* other = entry_; other->bytes; ++other)
      if (other->problem != met.problem && found.find(other->problem) == found.npos)
        found += "\n  also: " + other->problem;
    return found;
  }

  // A code object holds many kernels, so this lists only the functions that ran, and renumbers the traces to match.
  void write_listing() {
    conflicts_.resize(executions_.size());
    std::vector<u32> line_of(executions_.size());
    for (const auto& function : program_.decoded_functions()) {
      if (std::ranges::none_of(function, [&](const Instruction& each) { return executions_[each.number]; })) continue;
      for (const Instruction& instruction : function) {
        line_of[instruction.number] = profile_.listing.size();
        profile_.listing.push_back({instruction.address, instruction.text,
                                    instruction.opcode ? instruction.opcode->category : "unknown",
                                    executions_[instruction.number], conflicts_[instruction.number]});
      }
    }
    for (auto& trace : profile_.traces)
      for (u32& number : trace) number = line_of[number];
  }

  const Launch& launch_;
  Program& program_;
  const u64 descriptor_address_;
  const Descriptor descriptor_;
  const Instruction* const entry_;
  const std::vector<u32> arguments_;
  const u32 threads_;
  DispatchPacket packet_;
  std::vector<u64> executions_, conflicts_;
  Block block_;
  std::vector<std::unique_ptr<Wave>> waves_;
  u64 random_;
  u64 longest_block_ = 0;
  Profile profile_;
};

}  // namespace

Profile run(const CodeObject& code, const Launch& launch) {
  const Kernel& kernel = code.kernel(launch.kernel);
  try {
    check_launch(launch, kernel, code.device());
    return Dispatch(code, launch, kernel).run();
  } catch (const Fault& fault) {
    fail("%s\n  of %s kernel %s", fault.what(), code.device().name, readable(kernel.name).c_str());
  }
}

}  // namespace emulator
