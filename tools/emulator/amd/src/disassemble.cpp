// Runs llvm-objdump, whose path and cache folder are fixed when the emulator is built.
#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "locations.h"
#include "program.h"

namespace emulator {
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

bool read_file(const std::string& path, std::string& contents) {
  const File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) return false;
  char chunk[1 << 16];
  while (const size_t count = std::fread(chunk, 1, sizeof chunk, file.get())) contents.append(chunk, count);
  return true;
}

struct TemporaryFile {
  std::string path = std::string(kDisassemblyCache) + "/partial-XXXXXX";
  int descriptor = mkostemp(path.data(), O_CLOEXEC);

  TemporaryFile() {
    if (descriptor < 0) fail("cannot write in %s: %s", kDisassemblyCache, std::strerror(errno));
  }
  ~TemporaryFile() { close(descriptor), unlink(path.c_str()); }
};

bool run_with_output_to(int descriptor, const char* const* command) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, descriptor, STDOUT_FILENO);
  pid_t child;
  const int error = posix_spawn(&child, command[0], &actions, nullptr, const_cast<char* const*>(command), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = -1;
  while (!error && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

}  // namespace

std::string disassemble(std::string_view elf, std::string_view code, u64 address, const Device& device) {
  const std::string cached = format("%s/%s-%lx-%zx-%016zx.s", kDisassemblyCache, device.name, address, code.size(),
                                    std::hash<std::string_view>()(code));
  std::string listing;
  if (read_file(cached, listing)) return listing;

  mkdir(kDisassemblyCache, 0777);
  const TemporaryFile input, output;
  const std::string start = format("--start-address=%lu", address);
  const std::string stop = format("--stop-address=%lu", address + code.size());
  // Unless asked, it does not say which half of a register each of gfx12's 16-bit operands means.
  const char* halves = is_rdna(device.architecture) ? "--mattr=+real-true16" : nullptr;
  const char* const command[] = {kObjdump,           "-d",   "-z",   start.c_str(), stop.c_str(),
                                 input.path.c_str(), halves, nullptr};
  if (write(input.descriptor, elf.data(), elf.size()) != ssize_t(elf.size()) ||
      !run_with_output_to(output.descriptor, command) || std::rename(output.path.c_str(), cached.c_str()) != 0 ||
      !read_file(cached, listing))
    fail("%s could not disassemble the code object", kObjdump);
  return listing;
}

}  // namespace emulator
