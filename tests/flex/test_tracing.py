"""What a score function becomes before any compiler sees it."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flash_attn import flex_attention
from flash_attn._flex import capture
from flash_attn._flex.evaluate import evaluate
from flash_attn._flex.program import to_text
from flash_attn._flex.source import function_source
from tests.flex.functions import OPERATIONS

pytestmark = pytest.mark.native

QUERY = torch.zeros(1, 1, 4, 8, requires_grad=True)


def traced(score_mod):
    return capture.closure_of(capture.call("score_mod", score_mod, QUERY), [QUERY])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_derivative_are_pytorchs(name, mode):
    scores, q, k = (
        (torch.rand(20, 20) * 1.8 - 0.9).requires_grad_(),
        *torch.meshgrid([torch.arange(20)] * 2, indexing="ij"),
    )
    expected = OPERATIONS[name](scores, q, k)
    with mode():
        closure = traced(lambda s, b, h, q, k: OPERATIONS[name](s, q, k))
    arguments = [q * 0, q * 0, q.int(), k.int(), scores.detach()]
    torch.testing.assert_close(evaluate(closure, arguments), expected.detach(), atol=1e-5, rtol=1e-4)
    if mode is torch.enable_grad:
        derivative = closure._replace(text=to_text(closure.program._replace(result=closure.program.derivative)))
        (gradient,) = torch.autograd.grad(expected.sum(), scores)
        torch.testing.assert_close(evaluate(derivative, arguments).expand(20, 20), gradient, atol=1e-5, rtol=1e-4)


@given(st.integers(-99, 99) | st.floats(-99, 99), st.integers(1, 1000), st.integers(1, 9))
def test_numbers_and_tensors_are_not_part_of_the_program(cap, period, size):
    def program_with(cap, period, table):
        return traced(lambda s, b, h, q, k: cap * torch.tanh(s / cap) + table[h, (q - k) % period]).text

    assert program_with(cap, period, torch.zeros(size, period).T) == program_with(30.0, 32, torch.zeros(4, 32))


def test_no_text_of_the_users_reaches_the_source():
    def telltale(score, batch, head, query, key):
        return score + TELLTALE[head]

    TELLTALE = torch.zeros(4, requires_grad=True)
    telltale.__name__ = telltale.__qualname__ = 'telltale"; $(false)'
    closure = traced(telltale)
    assert "telltale" not in (closure.text + function_source(closure.program, True)).lower()


def unknown_operator(score, batch, head, query, key):
    return torch.lgamma(score)


def branch(score, batch, head, query, key):
    return score if query > key else -score


def random(score, batch, head, query, key):
    return score + torch.rand_like(score)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("score_mod", "named"), [(unknown_operator, "lgamma"), (random, "rand_like"), (branch, "branch")]
)
def test_what_cannot_be_compiled_is_named_with_the_users_line(score_mod, named, compiled):
    attend = torch.compile(flex_attention, fullgraph=True, backend="aot_eager") if compiled else flex_attention
    with pytest.raises(Exception if compiled else NotImplementedError, match=named) as raised:
        attend(QUERY, QUERY, QUERY, score_mod)
    assert re.search(rf"test_tracing.py(:|\", line ){score_mod.__code__.co_firstlineno + 1}\b", str(raised.value))


def test_a_result_must_be_one_number():
    with pytest.raises(ValueError, match=r"score_mod must return a tensor with no dimensions, but gave shape \(3,\)"):
        traced(lambda s, b, h, q, k: s + torch.zeros(3))


def test_a_gradient_that_would_be_lost_is_refused():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, score, factor: score * factor)

    factor = torch.ones((), requires_grad=True)
    with pytest.raises(NotImplementedError, match="requires a gradient inside no_grad or an autograd.Function"):
        traced(lambda s, b, h, q, k: Scale.apply(s, factor))
