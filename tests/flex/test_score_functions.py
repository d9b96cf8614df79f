"""flex_attention with a score_mod. Each function here costs a compilation, so tests share them."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest
from torch.utils.checkpoint import checkpoint

from flash_attn import flex_attention
from tests.flex.common import (
    assert_right,
    blocks_for,
    by_definition,
    causal,
    inputs_for,
    ours,
    results,
    scores_by_definition,
)
from tests.flex.functions import OPERATIONS
from tests.support import compare


@pytest.fixture
def not_quick_in_an_emulator(backend, pytestconfig):
    if backend.emulated and not pytestconfig.getoption("--slow"):
        pytest.skip("slow: pass --slow")


def learned(backend, *shape, dtype=torch.float32):
    return torch.randn(shape).to(backend.device, dtype).requires_grad_()


class Shaped(torch.nn.Module):
    """A soft cap around learned temperatures and a learned table of distances, and then ALiBi."""

    def __init__(self, backend, distances=32):
        super().__init__()
        self.table = torch.nn.Parameter(learned(backend, 4, distances))
        self.temperature = torch.nn.Parameter(1 + learned(backend, 4, 4) / 10)
        self.cap, self.distances = 5.0, distances

    def forward(self, score, batch, head, query, key):
        score = score * self.temperature[head, key % 4] + self.table[head, (query - key).clamp(0, self.distances - 1)]
        return self.cap * torch.tanh(score / self.cap) + (key - query) * torch.exp2(-4.0 - head - batch)


def shaped_case(backend, **sizes):
    q, k, v = inputs = inputs_for(backend, **sizes, scored=True)
    score_mod = Shaped(backend)
    return inputs, score_mod, {"score_mod": score_mod, "block_mask": blocks_for(causal, q, k)}


@pytest.mark.parametrize(("len_q", "len_k"), [(200, 200), (150, 333), (3, 200)])
def test_both_passes_and_the_captured_tensors_gradients(backend, len_q, len_k):
    inputs, score_mod, arguments = shaped_case(backend, len_q=len_q, len_k=len_k)
    assert_right(inputs, list(score_mod.parameters()), **arguments, scale=0.1)


def test_the_gradient_of_a_single_number(backend, not_quick_in_an_emulator):
    """Plain PyTorch may get one number nearly exact by luck, so the errors are compared over many calls."""
    temperature = torch.ones((), device=backend.device, requires_grad=True)

    def gradients():
        inputs = inputs_for(backend, 20, 90, masked=False, scored=True)
        wide = [x.detach().double().requires_grad_() for x in inputs]
        ways = (ours, inputs), (by_definition, wide), (by_definition, inputs)
        return torch.stack([results(*way, [temperature], score_mod=lambda s, *_: s * temperature)[-1] for way in ways])

    actual, exact, plain = torch.stack([gradients() for _ in range(16)], 1)
    compare.assert_accurate("temperature", actual, exact.double(), plain, compare.GRADIENT_FACTOR)


@pytest.mark.parametrize("size", [256, 512])
def test_the_kernels_of_wide_heads(backend, size, not_quick_in_an_emulator):
    inputs, score_mod, arguments = shaped_case(backend, batch=1, size=size)
    assert_right(inputs, list(score_mod.parameters()), **arguments)


@pytest.mark.parametrize("len_q", [140, 2])
def test_without_a_block_mask(backend, len_q, not_quick_in_an_emulator):
    inputs, score_mod = inputs_for(backend, len_q, 90, masked=False, scored=True), Shaped(backend)
    assert_right(inputs, list(score_mod.parameters()), score_mod=score_mod)


def test_new_numbers_and_tensors_need_no_compiler_and_are_never_stale(backend, monkeypatch):
    inputs, score_mod, arguments = shaped_case(backend, batch=1)
    ours(*inputs, **arguments)
    monkeypatch.setattr("flash_attn._flex.library.library_for", None)
    score_mod.table.data.mul_(-2)
    score_mod.cap = 2
    assert_right(inputs, list(score_mod.parameters()), **arguments)
    score_mod.table, score_mod.distances = torch.nn.Parameter(learned(backend, 70, 4).T), 70
    assert_right(inputs, list(score_mod.parameters()), **arguments)


@pytest.mark.native
@pytest.mark.parametrize("compiler", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_compilation(backend, compiler):
    inputs, score_mod, arguments = shaped_case(backend)
    compiled = torch.compile(ours, fullgraph=True, backend=compiler)
    for score_mod.cap in (5.0, 2.0, 3.0):
        assert_right(inputs, list(score_mod.parameters()), compiled, **arguments)


@pytest.mark.native
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(backend, reentrant):
    inputs, score_mod, arguments = shaped_case(backend)
    gradients = []
    for run in (lambda f, *xs: f(*xs), lambda f, *xs: checkpoint(f, *xs, use_reentrant=reentrant)):
        score_mod.zero_grad()
        run(lambda *xs: ours(*xs, **arguments).sin(), *inputs).sum().backward()
        gradients.append(score_mod.table.grad)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.native
def test_derivatives_that_cannot_be_given_raise(backend):
    inputs, score_mod, arguments = shaped_case(backend)
    (dq,) = torch.autograd.grad(ours(*inputs, **arguments).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dq.sum().backward()
    out = ours(*inputs, **arguments)
    with torch.no_grad():
        score_mod.table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.gpu
def test_in_a_cuda_graph(backend):
    inputs, score_mod, arguments = shaped_case(backend)

    def step():
        out = ours(*inputs, **arguments)
        return out.detach(), *torch.autograd.grad(out.square().sum(), [*inputs, score_mod.table])

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        replayed = step()
    score_mod.table.data.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), atol=2e-2, rtol=2e-2)


def test_vectors_nested_indices_and_every_dtype(backend, not_quick_in_an_emulator):
    """As MLA's rotary term, Graphormer's distances and Sandwich's offsets use them."""
    inputs = inputs_for(backend, 70, 70, masked=False, scored=True)
    rope_q, rope_k = learned(backend, 2, 4, 70, 6), learned(backend, 2, 1, 70, 12)[..., ::2]
    by_hops, hops = learned(backend, 4, 5), torch.randint(5, (2, 70, 70), device=backend.device)
    dtypes = torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.uint8, torch.int16, torch.int32, torch.bool
    extras = [torch.randint(2, (70,)).to(backend.device, dtype) for dtype in dtypes]

    def score_mod(score, b, h, q, k):
        score = score + 0.2 * torch.dot(rope_q[b, h, q], rope_k[b, h // 4, k]) + by_hops[h][hops[b, q, k]]
        return score + sum(extra[q - k] for extra in extras) / 4  # A negative index counts from the end.

    assert_right(inputs, [rope_q, rope_k, by_hops], score_mod=score_mod)


def test_hidden_scores_and_bad_indices_do_no_harm(backend, not_quick_in_an_emulator):
    q, k, v = inputs = inputs_for(backend, scored=True)
    table, block_mask = learned(backend, 8), blocks_for(causal, q, k)

    def function_with(places, distance_of):
        places = torch.tensor(places, device=backend.device)

        def score_mod(score, b, h, q, k):
            distance = distance_of(q - k)
            score = score * torch.sqrt(distance / 50) + table[places[k % 3]] + 9 // (distance + 1)
            return torch.where((q == 5) | (k == 3), -torch.inf, score)

        return score_mod

    # Above the diagonal the first is NaN and divides by zero. An index that is outside reads the last element.
    wild, tame = function_with([1 << 40, -(1 << 40), 2], lambda x: x), function_with([7, 7, 2], torch.abs)
    assert_right(inputs, [table], lambda *xs, **_: ours(*xs, wild, block_mask), score_mod=tame, block_mask=block_mask)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 0.5)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.native
@pytest.mark.parametrize("part", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_every_operation(backend, part, pytestconfig):
    if backend.is_gpu and not pytestconfig.getoption("--slow"):
        pytest.skip("a GPU's compiler takes minutes over hundreds of operations: pass --slow")
    operations = [*list(OPERATIONS.values())[::-1], lambda s, q, k: _StraightThrough.apply(s)]
    operations = operations[:11] + operations[-1:] if part == 0 else operations[10 + part : -1 : 2]
    dtype = torch.bfloat16 if backend.is_gpu else torch.float32
    sizes = {"batch": 1, "heads": len(operations), "heads_k": 1, "dtype": dtype}
    inputs = inputs_for(backend, 40, 40, **sizes, masked=False, scored=True)

    def score_mod(score, b, h, q, k):
        bounded = 0.9 * torch.tanh(score)
        for head, operation in enumerate(operations):
            score = torch.where(h == head, operation(bounded, q, k), score)
        return score

    assert_right(inputs, score_mod=score_mod)


@pytest.mark.native
def test_a_custom_backward_survives_compilation(backend):
    inputs = inputs_for(backend, 40, 40, masked=False, scored=True)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    length = inputs[0].shape[2]
    assert_right(inputs, attend=compiled, score_mod=lambda s, b, h, q, k: _StraightThrough.apply(s) + (q - k) / length)


@pytest.mark.slow
@pytest.mark.native
def test_max_scores(backend):
    (q, k, v), score_mod, arguments = shaped_case(backend)
    _, aux = flex_attention(q, k, v, **arguments, enable_gqa=True, return_aux=AuxRequest(max_scores=True))
    expected = scores_by_definition(q.float(), k.float(), **arguments).amax(-1)
    torch.testing.assert_close(aux.max_scores, expected, atol=5e-3, rtol=0)
    with pytest.raises(RuntimeError, match="max_scores has no gradient"):
        aux.max_scores.sum().backward()
