"""Boolean masks, block masks and biases, in every shape and layout and with every other option."""

import pytest
import torch

from tests.support.case import Case
from tests.support.checks import PASSES, check, each_pass, forward_faults, run_backward, run_forward
from tests.support.compare import assert_identical, report
from tests.support.inputs import Inputs
from tests.support.masks import MASK_LAYOUTS

BASE = Case(head_dim=64, len_q=139, len_k=273, batch=2, heads=2, heads_k=1)
SMALL = BASE.but(len_q=70, len_k=133)
LEARNED = SMALL.but(bias="own", learned=True)
OPTIONS = {
    "causal": {"causal": True},
    "window": {"window": (70, 9)},
    "chunks": {"chunk": 96},
    "lengths": {"used_q": (131, 3), "used_k": (70, 200)},
    "softcap_alibi": {"softcap": 3.0, "alibi": "batch", "learned": True},
    "dropout_sink": {"dropout": 0.2, "sink": True, "dlse": True},
    "deterministic": {"deterministic": True, "alibi": "head", "learned": True, "dlse": True},
    "negative_scale": {"scale": -0.1},
}


def cases():
    for axes in ("bhqk", "qk", "bk", "hq", "bqk", ""):
        yield f"boolean-{axes}", BASE.but(mask="squares", mask_axes=axes)
        yield f"bias-{axes}", LEARNED.but(mask_axes=axes)
    for layout in MASK_LAYOUTS[1:]:
        yield f"boolean-{layout}", BASE.but(mask="squares", mask_axes="bqk", mask_layout=layout, len_k=272)
        yield f"bias-{layout}", SMALL.but(bias="fp32", mask_axes="hqk", mask_layout=layout)
    for block in ((64, 64), (128, 64), (64, 192)):
        yield f"blocks-{block[0]}x{block[1]}", BASE.but(mask="blocks", mask_block=block, mask_axes="hqk")
    for name, options in OPTIONS.items():
        yield f"boolean-{name}", BASE.but(mask="squares", mask_axes="hqk", **options)
        yield (
            f"blocks_and_bias-{name}",
            BASE.but(mask="blocks", bias="own", mask_axes="hqk", learned=True).but(**options),
        )
    yield "wide_lengths", LEARNED.but(head_dim=256, used_q=(7, 66), used_k=(70, 133), alibi="head")
    yield "fp32_bias", LEARNED.but(bias="fp32")
    yield "fp16", LEARNED.but(dtype="fp16", mask_axes="hqk")
    yield "fp16_whole", LEARNED.but(dtype="fp16")
    yield "odd_head_size", LEARNED.but(head_dim=20, mask_axes="hqk")
    yield "few_queries", LEARNED.but(len_q=3, heads=4)
    yield "few_queries_boolean", BASE.but(mask="squares", len_q=3, heads=4)
    yield "few_queries_blocks", BASE.but(mask="blocks", len_q=1)
    yield "long", BASE.but(mask="squares", len_q=520, len_k=600, batch=1, heads=1)
    yield "qq_bias", BASE.but(qq_bias=100)
    yield (
        "qq_bias_ragged",
        BASE.but(len_q=(70, 2, 33), len_k=(290, 140, 20), qq_bias=40, causal=True, heads=8, sink=True),
    )
    yield "slopes_ragged", BASE.but(len_q=(70, 0, 33), len_k=(90, 4, 140), alibi="batch", learned=True, causal=True)


@pytest.mark.parametrize(("direction", "case"), each_pass(cases()))
def test_against_the_oracle(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.native
@pytest.mark.parametrize("direction", PASSES)
def test_no_keys(backend, direction):
    backend.require_case(SMALL.but(alibi="head"), direction == "backward")  # An empty mask needs no kernel of its own.
    check(backend, direction, LEARNED.but(len_k=0, alibi="head"))


@pytest.mark.parametrize("axes", ["hqk", "k"])
def test_deterministic_gradients_repeat(backend, axes):
    case = LEARNED.but(batch=5, mask_axes=axes, bias="fp32", alibi="head", deterministic=True)
    for first, second in zip(check(backend, "backward", case), check(backend, "backward", case), strict=True):
        assert_identical("a gradient", first, second)


@pytest.mark.parametrize(("dtype", "head_dim"), [("fp16", 64), ("bf16", 128), ("bf16", 256)])
@pytest.mark.parametrize("options", [{}, {"causal": True, "sink": True, "softcap": 9.0}], ids=["plain", "general"])
def test_split_keys_of_which_a_whole_part_is_hidden(backend, dtype, head_dim, options):
    case = Case(dtype, head_dim, len_q=70, len_k=1100, heads=2, heads_k=1, mask="squares", **options)
    backend.require_case(case, False)
    inputs = Inputs(case)
    inputs.visible[..., 192:832] = inputs.visible[..., 5, :] = False
    exact, plain = inputs.expected(False)
    report(*forward_faults(inputs, *run_forward(backend, inputs, num_splits=4), exact, plain))


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("mask", ["squares", "blocks"])
def test_hidden_tiles_are_never_read(backend, direction, mask):
    """Any tile that holds one of the NaN keys is hidden from every query."""
    case = Case(head_dim=64, len_q=130, len_k=1200, heads=1, mask=mask, deterministic=True)
    if backend.reference:
        pytest.skip("the reference multiplies hidden values by zero")
    backend.require_case(case, direction == "backward")
    inputs = Inputs(case)
    inputs.visible[..., 192:1024] = False
    exact = inputs.evaluate(None, False)

    def run():
        return (
            run_forward(backend, inputs)
            if direction == "forward"
            else run_backward(backend, inputs, exact.out, exact.lse)
        )

    clean = run()
    inputs.k[:, 384:768] = inputs.v[:, 384:768] = torch.nan
    for actual, expected in zip(run(), clean, strict=True):
        assert_identical("a result", actual, expected)
