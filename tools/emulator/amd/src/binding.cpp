// The emulator's interface, for Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "emulator.h"

namespace py = pybind11;
using namespace emulator;

namespace {

// Plain dictionaries, which api.py turns into records: pybind11 classes are slow to compile.
py::dict describe(const Kernel& kernel) {
  py::dict fields;
  fields["name"] = kernel.name;
  for (const auto& [name, value] : {std::pair{"lds_bytes", kernel.lds_bytes},
                                    {"scratch_bytes", kernel.scratch_bytes},
                                    {"max_threads", kernel.max_threads},
                                    {"vgprs", kernel.vgprs},
                                    {"agprs", kernel.agprs},
                                    {"sgprs", kernel.sgprs},
                                    {"vgpr_spills", kernel.vgpr_spills},
                                    {"sgpr_spills", kernel.sgpr_spills}})
    fields[name] = value;
  return fields;
}

py::dict describe(const Profile& profile) {
  py::list listing;
  for (const ProfiledInstruction& line : profile.listing)
    listing.append(py::make_tuple(line.address, line.text, line.category, line.executions, line.conflict_cycles));
  py::dict fields;
  fields["kernel"] = describe(profile.kernel);
  fields["grid"] = profile.grid;
  fields["block"] = profile.block;
  fields["lds_bytes"] = profile.lds_bytes;
  fields["executed"] = profile.executed;
  fields["listing"] = listing;
  fields["traces"] = profile.traces;
  return fields;
}

template <class T>
py::list describe_all(const std::vector<T>& items) {
  py::list described;
  for (const T& item : items) described.append(describe(item));
  return described;
}

}  // namespace

PYBIND11_MODULE(_emulator, module) {
  py::register_exception<Fault>(module, "Fault", PyExc_RuntimeError);
  module.def("kernels", [](const std::string& elf) { return describe_all(CodeObject(elf).kernels()); });
  module.def("unbundle", [](const std::string& file, size_t offset, const std::string& architecture) {
    return py::bytes(unbundle(&file.at(offset), device_named(architecture)));
  });
  module.def("run", [](const std::string& elf, const std::string& kernel, std::array<uint32_t, 3> grid,
                       std::array<uint32_t, 3> block, uint32_t lds_bytes, const std::string& arguments,
                       const std::vector<std::array<uint64_t, 3>>& spans, uint64_t seed, bool profile) {
    Launch launch{kernel, grid, block, lds_bytes, arguments, {}, seed, profile};
    for (const auto& [begin, bytes, writable] : spans) launch.buffers.push_back({begin, bytes, writable != 0});
    return describe(run(CodeObject(elf), launch));
  });
  module.def("start_recording", start_recording);
  module.def("stop_recording", [] { return describe_all(stop_recording()); });
}
