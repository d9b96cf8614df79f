"""Runs a command with CPU tensors going through one GPU architecture's planner, launch code and kernels.

Whatever is missing is built first. FLASH_ATTN_KERNELS and FLASH_ATTN_BUILD_DIR mean what they mean to tools/build.
"""

import argparse
import os
import sys

from flash_attn._kernels.architectures import AMD_ARCHS, NVIDIA_ARCHS, cards_of
from tools.build_support.common import BuildError
from tools.emulator.amd import build as amd
from tools.emulator.ptx import build as nvidia


def main() -> None:
    parser = argparse.ArgumentParser("tools/emulate", description=__doc__)
    parser.add_argument("arch", choices=[*NVIDIA_ARCHS, *(card for arch in AMD_ARCHS for card in cards_of(arch))])
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python script.py")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("the following arguments are required: command")
    try:
        environment = (nvidia if arguments.arch in NVIDIA_ARCHS else amd).emulated_environment(arguments.arch)
    except BuildError as error:
        sys.exit(f"flash-attn: {error}")
    try:
        os.execvpe(arguments.command[0], arguments.command, environment)
    except OSError as error:
        sys.exit(f"flash-attn: cannot run {arguments.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
