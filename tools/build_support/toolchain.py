"""Sets up a HIP compiler and the Composable Kernel headers without ROCm, and prints the compiler's prefix."""

import argparse
import sys

from . import composable_kernel, hip_toolchain
from .common import BuildError


def main() -> None:
    parser = argparse.ArgumentParser("tools/toolchain", description=__doc__)
    parser.add_argument("--baselines", action="store_true", help="instead unpack AMD's kernels, and print their folder")
    try:
        if parser.parse_args().baselines:
            print(composable_kernel.baselines())
        else:
            composable_kernel.include_dir()
            print(hip_toolchain.install())
    except BuildError as error:
        sys.exit(f"flash-attn: {error}")


if __name__ == "__main__":
    main()
