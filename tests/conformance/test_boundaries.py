"""Boundaries count as their running maximum, so a buffer of fixed size may end in zeros or -1."""

import itertools

import pytest
import torch

from tests.support.case import Case
from tests.support.checks import PASSES, check
from tests.support.inputs import Inputs

# The boundaries as they are passed. Rows past the largest belong to no sequence.
BOUNDARIES = {
    "zeros": (0, 130, 200, 0, 0),
    "minus_ones": (0, 130, 200, -1, -1),
    "swapped": (0, 150, 20, 200),
    "negative": (0, -70, 90, 200),
    "single_tokens": (0, 1, 2, 0, 0),
}
VARIANTS = {
    "causal": {"causal": True},
    "deterministic": {"causal": True, "deterministic": True, "head_dim": 64},
    "pages": {"page_size": 16},
}
CASES = [
    pytest.param(direction, bounds, changes, id=f"{direction}-{name}-{variant}")
    for name, bounds in BOUNDARIES.items()
    for variant, changes in VARIANTS.items()
    for direction in PASSES[: 1 if variant == "pages" else 2]
]


def ordered_case(bounds, **changes):
    lengths = tuple(end - begin for begin, end in itertools.pairwise(itertools.accumulate(bounds, max)))
    return Case(len_q=lengths, len_k=lengths, heads=2, heads_k=1, margins=(0, 5), **changes)


def pass_boundaries(monkeypatch, bounds):
    """Makes every check hand over these boundaries, in place of the ordered ones that the oracle uses."""
    ordered = Inputs.op_options

    def op_options(inputs, device):
        given = [torch.tensor(bounds, dtype=torch.int32, device=device) for _ in "qk"]
        return ordered(inputs, device) | {"cu_seqlens_q": given[0], "cu_seqlens_k": given[1]}

    monkeypatch.setattr(Inputs, "op_options", op_options)


@pytest.mark.small
@pytest.mark.parametrize(("direction", "bounds", "changes"), CASES)
def test_boundaries_out_of_order(backend, direction, bounds, changes, monkeypatch):
    pass_boundaries(monkeypatch, bounds)
    check(backend, direction, ordered_case(bounds, **changes))


@pytest.mark.parametrize("direction", PASSES)
def test_a_tail_longer_than_a_block_of_threads(backend, direction, monkeypatch):
    bounds = (*range(0, 40, 2), *[0] * (300 if backend.emulated else 1500), 70, -1)
    pass_boundaries(monkeypatch, bounds)
    check(backend, direction, ordered_case(bounds, head_dim=64))


@pytest.mark.parametrize("name", ["zeros", "minus_ones"])
def test_the_check_passes_a_tail(backend, name, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    pass_boundaries(monkeypatch, BOUNDARIES[name])
    check(backend, "forward", ordered_case(BOUNDARIES[name]))


@pytest.mark.parametrize("used", [(-1, 3), (21, 3)])
def test_the_check_names_seqused_q_out_of_range(backend, used, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    with pytest.raises(RuntimeError, match=r"seqused_q\[0\]"):
        check(backend, "forward", Case(head_dim=64, len_q=(20, 30), len_k=(60, 70), used_q=used))
