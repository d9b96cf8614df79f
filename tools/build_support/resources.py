"""Reads registers and spills out of the reports that ptxas and clang leave beside each object."""

import re

# ptxas reports bytes; clang reports registers, and scratch bytes per lane.
PATTERNS = {
    "registers": r"Used (\d+) registers",
    "stack": r"(\d+) bytes stack frame",
    "spill_stores": r"(\d+) bytes spill stores",
    "spill_loads": r"(\d+) bytes spill loads",
    "vgprs": r" VGPRs: (\d+)",
    "agprs": r" AGPRs: (\d+)",
    "sgprs": r"[ l]SGPRs: (\d+)",
    "scratch": r"ScratchSize \[bytes/lane\]: (\d+)",
    "vgpr_spills": r"VGPRs Spill: (\d+)",
    "sgpr_spills": r"SGPRs Spill: (\d+)",
    "waves_per_simd": r"Occupancy \[waves/SIMD\]: (\d+)",
    "static_lds": r"LDS Size \[bytes/block\]: (\d+)",
}


def parse_resources(log: str) -> dict[str, dict[str, int]]:
    """A record for each kernel function in the log, by its symbol."""
    sections = re.split(r"Compiling entry function|Function Name:", log)[1:]
    return {section.split()[0]: _record(section) for section in sections}


def _record(section: str) -> dict[str, int]:
    return {name: int(match[1]) for name, pattern in PATTERNS.items() if (match := re.search(pattern, section))}
