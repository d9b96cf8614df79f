"""Finds instructions that AMD reports its cards to execute wrongly. No emulator shows such a fault."""

import re
import subprocess

from tools.build_support import hip_toolchain

FAULTY_FORMS = {
    "gfx950": [
        # Now and then the low half's addition is skipped: ROCm/rocMLIR, pull request 2459.
        r"v_pk_fma_f32 .* op_sel:\[",
        # The last two operands are the scales, which must not be scalar registers: llvm-project, pull request 158117.
        r"v_mfma_scale_\w+ (?:[^,]+, ){4,5}(?:s\d|vcc|m0|ttmp)",
    ],
}


def faulty_instructions(code_object: bytes, arch: str) -> list[str]:
    """Each distinct one in any kernel of the code object."""
    objdump = hip_toolchain.install() / "bin" / "llvm-objdump"
    listing = subprocess.run([objdump, "--disassemble", "-"], input=code_object, capture_output=True, check=True).stdout
    instructions = set(re.findall(r"^\t(.*?)\s*//", listing.decode(), re.MULTILINE))
    if not instructions:
        raise ValueError("the code object has no instructions")
    return sorted(text for text in instructions if any(re.match(form, text) for form in FAULTY_FORMS.get(arch, ())))
