"""Every quantized kernel of the manifest, on lengths chosen from its own tile. The ids hold the kernel's name."""

import itertools

import pytest

from flash_attn._kernels.manifest import GENERAL, PLAIN, all_instances
from tests.conformance.test_instances import aimed, shapes
from tests.low_precision.lattice import check_exact
from tests.low_precision.schemes import SCHEMES, check_noisy
from tests.support import backends
from tests.support.case import Case

OUTPUT_DTYPES = ("bf16", "fp16", "fp32")


def kernels_of(backend):
    """(name, direction, base case, block_q, block_k, features) for each quantized kernel of the back end."""
    if backend.arch == "cpu":
        passes = [*(("forward", scheme) for scheme in SCHEMES), ("backward", "fp8")]
        for (direction, scheme), size, general in itertools.product(passes, (64, 128, 256), (False, True)):
            name = f"quantised_{direction}_{scheme}_d{size}{'_general' * general}"
            yield name, direction, Case(head_dim=size, quantization=scheme), 64, 48, GENERAL if general else PLAIN
        return
    for kernel in all_instances():
        if backend.runs(kernel) and kernel.quantized and not kernel.on_request:
            base = Case(head_dim=kernel.head_dim, quantization=kernel.dtype)
            direction = kernel.role.removeprefix("quantized_")
            yield kernel.name, direction, base, kernel.block_q, kernel.block_k, kernel.features


def parameters(wanted):
    """One kernel writes every dtype, so the shapes take them in turn."""
    for backend in backends.present():
        for kernel, direction, *tile in kernels_of(backend):
            for (name, case), dtype in zip(shapes(*tile).items(), itertools.cycle(OUTPUT_DTYPES)):
                if wanted(backend, name):
                    case = aimed(backend.arch, kernel, direction, case.but(dtype=dtype))
                    marks = [*backend.marks, *([pytest.mark.small] if name == "ragged_window" else [])]
                    yield pytest.param(backend, direction, case, id=f"{backend.name}-{kernel}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("backend", "direction", "case"), list(parameters(lambda backend, name: backend.is_gpu or "many" not in name))
)
def test_kernel(backend, direction, case):
    check_exact(backend, direction, case)


@pytest.mark.parametrize(("backend", "direction", "case"), list(parameters(lambda _, name: name == "partial_tiles")))
def test_kernel_on_normal_inputs(backend, direction, case):
    check_noisy(backend, direction, case)
