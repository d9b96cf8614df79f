"""Every 16-bit forward and backward kernel of the manifest, on lengths chosen from its own tile. The ids name it."""

import itertools

import pytest

from flash_attn import explain
from flash_attn._kernels.manifest import DTYPES as GPU_DTYPES
from flash_attn._kernels.manifest import GENERAL, MASKED, PLAIN, Feature, all_instances
from tests.support import backends
from tests.support.case import DTYPES, Case
from tests.support.checks import PASSES, check

RARE_FEATURES = {"softcap": 3.0, "alibi": "batch", "dropout": 0.17}
NEEDS = {"softcap": Feature.SOFT_CAP, "alibi": Feature.ALIBI, "dropout": Feature.DROPOUT}
MOST_KEYS = {kernel.name: kernel.most_keys for kernel in all_instances()}


def with_masks(cases, features):
    """The same shapes under the masks that a kernel takes. Only the slopes' gradient brings it a ragged batch."""
    hides, adds, learns = (each in features for each in (Feature.TILE_MASK, Feature.BIAS, Feature.BIAS_GRADIENT))
    # For each shape: a boolean mask, a bias, and their axes and layout.
    masks = {
        "whole_tiles": ("squares", "", "qk", "contiguous"),
        "partial_tiles": ("", "own", "hqk", "contiguous"),
        "causal_gqa": ("blocks", "fp32", "bhqk", "gaps"),
        "narrow_heads": ("random", "", "bhqk", "transposed"),
        "one_token": ("", "fp32", "bk", "contiguous"),
        "many_items": ("blocks", "own", "hqk", "contiguous"),
    }
    result = {name: case.but(learned=True) for name, case in cases.items() if case.ragged and case.alibi and learns}
    for name, (mask, bias, axes, layout) in masks.items():
        mask, bias = (mask or "squares" * (not adds)) * hides, (bias or "own" * (not hides)) * adds
        case = cases[name].but(mask=mask, bias=bias, mask_axes=axes, mask_layout=layout)
        result[name] = case.but(learned=learns and bool(bias or case.alibi))
    return result


def shapes(base, block_q, block_k, features):
    """{name: case}. A kernel gets its features singly and together, since it branches on them."""

    carried = {name for name in NEEDS if NEEDS[name] in features and not (base.page_size and name == "dropout")}

    def using(*names):
        return base.but(**{name: RARE_FEATURES[name] for name in (names if carried >= set(names) else carried)})

    tile = max(block_q, block_k)
    cases = {
        "whole_tiles": using("dropout").but(len_q=2 * block_q, len_k=2 * block_k, heads=1),
        "partial_tiles": using("softcap").but(len_q=block_q + 37, len_k=3 * block_k + 5, batch=2, heads=1),
        "causal_gqa": using("alibi").but(len_q=tile + 71, len_k=tile + 90, heads_k=1, causal=True),
        "ragged_window": using(*RARE_FEATURES).but(
            len_q=(tile + 9, 0, 1, 70), len_k=(2 * block_k + 3, 5, 33, 19), window=(block_k + 7, 3), margins=(0, 5)
        ),
        "narrow_heads": using("softcap", "dropout").but(
            len_q=77, len_k=block_k + 11, head_dim=base.head_dim - 8, head_dim_v=base.value_dim - 8, layouts=("gaps",)
        ),
        "one_token": using(*RARE_FEATURES).but(len_q=1, len_k=64, batch=2, heads=8, heads_k=2),
        "many_items": using("softcap").but(len_q=777, len_k=901, batch=5, heads=16, heads_k=8, causal=True),
        "many_ragged": using("alibi").but(len_q=(1531, 3, 260, 700), len_k=(1400, 513, 1, 2100), heads=12),
    }
    if Feature.CACHE_MASK in features:
        cases = {name: case.but(qq_bias=90) for name, case in cases.items()}
    if features & MASKED & ~GENERAL:
        return with_masks(cases, features)
    if base.page_size:
        del cases["one_token"]
        cases = {name: case.but(len_q=case.lengths_q, len_k=case.lengths_k) for name, case in cases.items()}
    return cases


def kernels_of(backend):
    """(name, direction, base case, block_q, block_k, features) for each kernel that the back end can reach."""
    if backend.arch == "cpu" or backend.reference:
        sizes = ((64, 64), (128, 128), (192, 128), (256, 256))
        dtypes = DTYPES if backend.arch == "cpu" else GPU_DTYPES
        for direction, dtype, size, general in itertools.product(PASSES, dtypes, sizes, (False, True)):
            base = Case(dtype, *size)
            name = f"{direction}_{base.but(softcap=float(general)).label.replace('-', '_')}"
            yield name, direction, base, 64, 48, GENERAL if general else PLAIN
            if general and size == (64, 64):
                yield name.replace("general", "masked"), direction, base, 64, 48, MASKED
        return
    for kernel in all_instances():
        if not backend.runs(kernel) or kernel.role == "decode" or kernel.quantized or kernel.on_request:
            continue
        deterministic = kernel.deterministic or kernel.role == "backward_dq"
        base = Case(kernel.dtype, kernel.head_dim, kernel.head_dim_v, deterministic=deterministic)
        kv_dtype = "" if kernel.kv_dtype == kernel.dtype else kernel.kv_dtype
        base = base.but(page_size=48 if kernel.aligned_pages else 24 if kernel.paged else 0, kv_dtype=kv_dtype)
        direction = "forward" if kernel.role == "forward" else "backward"
        yield kernel.name, direction, base, kernel.block_q, kernel.block_k, kernel.features


def reaches(arch, kernel, direction, case):
    return kernel in [chosen.name for chosen in explain(arch, **case.query(direction == "backward")).kernels]


def aimed(arch, kernel, direction, case):
    """Where the length decides between two tiles, the first sequence grows until the planner picks this kernel."""
    if most := MOST_KEYS.get(kernel):
        lengths = tuple(length if length <= most else most - length % 16 for length in case.lengths_k)
        case = case.but(len_k=lengths if case.ragged else lengths[0])
    if case.len_q == 1:
        return case

    def grown(lengths, more):
        return (lengths[0] + more, *lengths[1:]) if case.ragged else lengths[0] + more

    longer = (
        case.but(len_q=grown(case.lengths_q, queries), len_k=grown(case.lengths_k, keys))
        for keys, queries in itertools.product(range(0, 256, 64), range(0, 512, 64))
    )
    return next((each for each in longer if reaches(arch, kernel, direction, each)), case)


def round_keys(inputs):
    """The oracle must see the values that an FP8 cache holds."""
    for tensor in (inputs.k, inputs.v):
        tensor.copy_(tensor.to(inputs.case.stored_dtypes[1]))


def parameters():
    for backend in backends.present():
        for kernel, direction, *tile in kernels_of(backend):
            for name, case in shapes(*tile).items():
                large = name.startswith("many")
                if backend.is_gpu or not large:
                    case = aimed(backend.arch, kernel, direction, case)
                    marks = [*backend.marks, *([pytest.mark.small] if name == "ragged_window" else [])]
                    yield pytest.param(backend, direction, case, id=f"{backend.name}-{kernel}-{name}", marks=marks)


@pytest.mark.parametrize(("backend", "direction", "case"), list(parameters()))
def test_kernel(backend, direction, case):
    check(backend, direction, case, round_keys if case.kv_dtype else None)
