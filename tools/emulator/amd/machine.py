"""What the kernel report assumes about four SIMDs and their LDS: a CDNA compute unit, or a pair of RDNA's."""

import re
from typing import NamedTuple

from flash_attn._kernels.architectures import ARCHITECTURES

from .api import Line, Profile

SIMDS = 4
LATENCY = {"lds": 64, "smem": 64, "vmem": 500, "scratch": 500}
SLOW_INTEGER = re.compile(r"v_mul_(lo|hi)_[ui]32$|v_mad_(co_)?[ui]64_")
LARGE_REGISTER_FILES = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")


class Cost(NamedTuple):
    unit: str  # the shared unit that the instruction occupies, if any
    cycles: int  # for which it occupies that unit
    issue: int  # until the wave's next instruction, and for a matrix instruction until the vector unit is free


def is_rdna(arch: str) -> bool:
    return not arch.startswith("gfx9")


def resident_blocks(profile: Profile, arch: str) -> int:
    if is_rdna(arch):
        registers, granule = (1536, 24) if arch in LARGE_REGISTER_FILES else (1024, 16)
        most_waves, lds_kb = 16, 128
    else:
        registers, granule, most_waves, lds_kb = 512, 8, 8, ARCHITECTURES[arch].shared_kb
    waves = min(registers // granule // -(-profile.kernel.vgprs // granule), most_waves) * SIMDS
    return min(waves // len(profile.traces), lds_kb * 1024 // max(profile.lds_bytes, 1))


def counter(line: Line, arch: str) -> str | None:
    """The counter that waits for this instruction, by its name before gfx12. RDNA counts stores apart."""
    if line.category in ("vmem", "scratch"):
        return None if is_rdna(arch) and not re.search("_load_| glc|_RETURN", line.text) else "vmcnt"
    if line.category == "smem" and arch.startswith("gfx12"):
        return "kmcnt"
    return "lgkmcnt" if line.category in LATENCY else None


def wait_counts(line: Line) -> dict[str, int]:
    """How many instructions this wait leaves outstanding on each counter."""
    if match := re.fullmatch(r"s_wait_(\w+cnt) (\w+)", line.text):
        names, counts = {"loadcnt": "vmcnt", "dscnt": "lgkmcnt", "kmcnt": "kmcnt"}, int(match[2], 0)
        fields = enumerate(reversed(match[1].split("_")))
        return {names[name]: counts >> 8 * byte & 63 for byte, name in fields if name in names}
    return {name: int(count) for name, count in re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", line.text)}


def cost(line: Line, arch: str) -> Cost:
    mnemonic, issue = line.text.split()[0], 1 if is_rdna(arch) else 4
    if line.category == "mfma":
        return _matrix_cost(mnemonic, line, arch)
    if line.category == "transcendental":
        cycles = issue * (2 if arch == "gfx950" else 4)
        return Cost("valu", cycles, cycles)
    if line.category == "valu":
        cycles = issue * (4 if SLOW_INTEGER.match(mnemonic) else 1)
        return Cost("packed" if re.match(r"v_pk_\w+_f32", mnemonic) else "valu", cycles, cycles)
    if line.category == "lds":
        width = re.search(r"_[bui](\d+)", mnemonic)
        words = (max(int(width[1]) // 32, 1) if width else 1) * (2 if re.search(r"(read|write|_)2", mnemonic) else 1)
        quick = is_rdna(arch) or (arch == "gfx950" and mnemonic.startswith(("ds_read_b64", "ds_read_b128")))
        return Cost("lds", words * (1 if quick else 2) + round(line.conflict_cycles / max(line.executions, 1)), issue)
    if mnemonic == "s_nop":
        return Cost("", 0, issue * (int(line.text.split()[1], 0) + 1))
    return Cost("", 0, issue)


def _matrix_cost(mnemonic: str, line: Line, arch: str) -> Cost:
    if is_rdna(arch):  # WMMA runs on the vector unit.
        cycles = 32 if arch.startswith("gfx11") else 8 if mnemonic.endswith("8") else 16
        return Cost("mfma", cycles, cycles)
    # A quicker type sums more terms in the same time: a cycle for each row, or two in these cases.
    slow = arch == "gfx90a" or (mnemonic.endswith("f8f6f4") and "cbsz:4" not in line.text)
    rows = int(re.findall(r"_(\d+)x", mnemonic)[0])
    return Cost("mfma", max(rows * (2 if slow else 1), 8), 4)
