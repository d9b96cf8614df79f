"""The CPU back end rounds what the recipes say it does, on each instruction set and however it divides the work."""

import pytest
import torch

from tests.cpu.common import CPU, needs_the_kernels, same_bits
from tests.cpu.recipe import Recipe
from tests.low_precision.schemes import each_scheme, relative_error
from tests.support.case import Case
from tests.support.checks import GRADIENTS, run_backward, run_forward
from tests.support.inputs import Inputs

pytestmark = needs_the_kernels

# One E4M3 operand left unrounded would differ by 0.026. Only the few values that fp32 tips across a tie may differ.
LIMIT = 0.002

FP8 = Case(dtype="fp32", quantization="fp8")
SHAPES = {
    "narrow": FP8.but(head_dim=37, head_dim_v=19, len_q=131, len_k=203, heads=6, heads_k=2, causal=True),
    "wider values": FP8.but(head_dim=24, head_dim_v=83, len_q=70, len_k=101, dlse=True),
    "widest": FP8.but(head_dim=256, len_q=67, len_k=99, heads=1, softcap=8.0),
}
each_shape = pytest.mark.parametrize("case", SHAPES.values(), ids=SHAPES)
ONE_LONG = FP8.but(head_dim=32, len_q=(5, 330, 9), len_k=(0, 500, 40), heads=2, heads_k=1, window=(300, 0), dropout=0.1)


def uneven_inputs(case):
    """Means, and sizes that change along rows and channels, so that every statistic matters."""
    inputs = Inputs(case)
    for tensor in (inputs.q, inputs.k, inputs.v, inputs.dout):
        tensor += tensor[:, :1].clone()
        tensor *= torch.linspace(0.2, 1, tensor.shape[1])[:, None, None]
    inputs.v *= torch.logspace(-3, 3, case.value_dim)
    return inputs


def by_head(tensor):
    return tensor[0].transpose(0, 1)


@each_scheme
@each_shape
def test_the_forward_pass_follows_the_recipe(instruction_set, scheme, case):
    inputs = uneven_inputs(case.but(quantization=scheme))
    out, lse = run_forward(CPU, inputs)
    expected_out, expected_lse = Recipe(inputs).forward()
    sizes = expected_out.norm(dim=1, keepdim=True)
    assert relative_error(by_head(out) / sizes, expected_out / sizes) < LIMIT
    assert (lse[0] - expected_lse).abs().median() < 1e-5


@each_shape
def test_the_backward_pass_follows_the_recipe(instruction_set, case):
    inputs = uneven_inputs(case)
    out, lse = run_forward(CPU, inputs)
    expected = Recipe(inputs).backward(by_head(out), lse[0])
    for name, actual, modelled in zip(GRADIENTS, run_backward(CPU, inputs, out, lse), expected, strict=False):
        assert relative_error(by_head(actual), modelled) < LIMIT, name


def both_passes(inputs):
    results = run_forward(CPU, inputs)
    return results if inputs.case.forward_only else (*results, *run_backward(CPU, inputs, *results))


@each_scheme
@pytest.mark.parametrize("threads", [2, 7])
def test_the_bits_do_not_depend_on_the_threads(instruction_set, set_threads, scheme, threads):
    """The short sequences stay whole, and the long one is divided."""
    inputs = Inputs(ONE_LONG.but(quantization=scheme))
    set_threads(1)
    alone = both_passes(inputs)
    set_threads(threads)
    assert same_bits(both_passes(inputs), alone)
