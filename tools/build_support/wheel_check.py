"""Opens a wheel and confirms its identity, its use of torch's stable ABI, and machine code for every instance."""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

from flash_attn._kernels.architectures import ARCHITECTURES
from flash_attn._kernels.manifest import Instance, all_instances

from .builder import BUILD_INFO
from .ninja_file import LIBRARY

REQUIRED_FILES = (f"flash_attn/{LIBRARY}", f"flash_attn/{BUILD_INFO}", "flash_attn/py.typed", "flash_attn_2_cuda.py")
MEGABYTES_PER_ARCH = 40
HIP_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
CUDA_FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)
CUDA_MACHINE_CODE = 2


def unstable_symbols(library: Path) -> list[str]:
    """What the library needs beyond the system's libraries, HIP, and the C functions of torch's stable ABI."""
    command = ["nm", "--dynamic", "--undefined-only", "--with-symbol-versions", str(library)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    allowed = re.compile(r"(aoti_torch_|torch_|hip|__hip)\w+(@.*)?|\S+@(GLIBC|GLIBCXX|CXXABI|GCC)_.*")
    return [name for name in re.findall(r"^ +U (\S+)$", listing, re.MULTILINE) if not allowed.fullmatch(name)]


def code_images(library: bytes) -> Iterator[tuple[str, bytes]]:
    """Each piece of GPU machine code in the library, with its architecture."""
    for bundle in re.finditer(HIP_BUNDLE, library):
        (count,) = struct.unpack_from("<Q", library, bundle.end())
        position = bundle.end() + 8
        for _ in range(count):
            offset, size, name_size = struct.unpack_from("<QQQ", library, position)
            position += 24 + name_size
            if arch := re.search(rb"gfx[\w-]+", library[position - name_size : position]):
                yield arch[0].decode(), library[bundle.start() + offset : bundle.start() + offset + size]
    for fatbin in re.finditer(re.escape(CUDA_FATBIN), library):
        position = fatbin.end() + 8
        end = position + struct.unpack_from("<Q", library, fatbin.end())[0]
        while position < end <= len(library):
            kind, header_size, size, capability = struct.unpack_from("<HxxIQ12xI", library, position)
            position += max(header_size, 1) + size
            if kind == CUDA_MACHINE_CODE:
                yield f"sm{capability}", library[position - size : position]


def missing_instances(library: bytes, instances: Iterable[Instance], cards: Iterable[str]) -> list[str]:
    """Names those without machine code for a card that runs them."""
    images, missing = list(code_images(library)), []
    for instance, card in product(instances, (ARCHITECTURES[name] for name in cards)):
        mangled = f"{len(instance.name)}{instance.name}".encode()
        if instance.arch in card.lineage() and not any(
            arch == card.target and mangled in code for arch, code in images
        ):
            missing.append(f"{instance.name} has no machine code for {card.name}")
    return missing


def check_wheel(wheel: Path, partial: bool = False) -> list[str]:
    """Returns the faults. With `partial`, a wheel built under FLASH_ATTN_KERNELS needs only the matching instances."""
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as scratch:
        if absent := [name for name in REQUIRED_FILES if name not in archive.namelist()]:
            return [f"{name} is missing" for name in absent]
        faults = [] if "flash_attn-2.8.3.dist-info/METADATA" in archive.namelist() else ["it is not flash-attn 2.8.3"]
        info = json.loads(archive.read(f"flash_attn/{BUILD_INFO}"))
        library = Path(archive.extract(f"flash_attn/{LIBRARY}", scratch))
        faults += [f"{symbol} is outside torch's stable ABI" for symbol in unstable_symbols(library)]
        content = library.read_bytes()
    pattern = (info["kernel_filter"] if partial else None) or ""
    wanted = [
        instance
        for instance in all_instances()
        if instance.arch in info["archs"] and not instance.on_request and re.search(pattern, instance.name)
    ]
    faults += missing_instances(content, wanted, info["cards"])
    targets = {ARCHITECTURES[card].target for card in info["cards"]}
    megabytes, limit = len(content) / 10**6, MEGABYTES_PER_ARCH * max(1, len(targets))
    if megabytes > limit:
        faults.append(f"the library has {megabytes:.0f} MB, over its budget of {limit}")
    print(f"{wheel.name}: {len(wanted)} instances for {', '.join(info['archs']) or 'no GPU'}, {megabytes:.1f} MB")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--partial", action="store_true", help="accept a wheel built with FLASH_ATTN_KERNELS")
    options = parser.parse_args()
    try:
        faults = check_wheel(options.wheel, options.partial)
    except (OSError, zipfile.BadZipFile) as error:
        faults = [str(error)]
    if faults:
        sys.exit("\n".join(f"{options.wheel.name}: {fault}" for fault in faults))


if __name__ == "__main__":
    main()
