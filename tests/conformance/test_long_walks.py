"""Walks of more than 64 tiles. An AMD wave looks up 64 tiles at a time, in a mask's list or in the block table."""

import pytest

from tests.serving.step import Step
from tests.serving.step import check as check_step
from tests.support.case import Case
from tests.support.checks import check, each_pass

LONG = 3500


def cases():
    for head_dim in (64, 128):
        base = Case("fp16" if head_dim == 64 else "bf16", head_dim, heads=1, mask="squares", mask_axes="qk")
        yield f"keys-{head_dim}", base.but(len_q=130, len_k=LONG, deterministic=True)
        yield f"queries-{head_dim}", base.but(len_q=LONG, len_k=130)


@pytest.mark.parametrize(("direction", "case"), each_pass(cases()))
def test_a_list_of_tiles(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.parametrize(("dtype", "head_dim"), [("fp16", 64), ("bf16", 128)])
def test_a_block_table(backend, dtype, head_dim):
    step = Step((2 * 4096 + 77,), len_q=40, heads=1, heads_k=1, page_size=16, num_splits=1)
    check_step(backend, step.but(dtype=dtype, head_dim=head_dim))
