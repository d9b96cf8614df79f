"""The six training functions from end to end: both passes through autograd, dropout's streams, streams and memory."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash_attn
from tests.support.case import Case
from tests.support.checks import forward_faults, gradient_faults
from tests.support.compare import assert_identical, report
from tests.support.inputs import Inputs
from tests.support.memory import peak_bytes, poisoned_allocations


def require_both_passes(backend, case):
    for backward in (False, True):
        backend.require_case(case, backward)


def call_packed(inputs, packing, q, k, v, sink):
    """(out, lse, S_dmask) from the function that takes this packing."""
    case = inputs.case
    options = inputs.op_options(q.device)
    operands = [q, k, v]
    if packing:
        separate = 1 if packing == "kvpacked_" else 0
        operands[separate:] = [torch.stack(operands[separate:], -3)]
    if case.ragged:
        names = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
        operands += [options[name] for name in (names[::2] if packing == "qkvpacked_" else names)]
    function = getattr(
        flash_attn, f"flash_attn_{'varlen_' * case.ragged}{packing}{'fp8_' * bool(case.quantization)}func"
    )
    tail = (case.dropout, case.scale, case.causal, case.window, case.softcap, options.get("alibi_slopes"))
    return function(*operands, *tail, case.deterministic, True, **({"learnable_sink": sink} if case.sink else {}))


def run_function(backend, case, packing=""):
    """(inputs, out, lse, gradients), through autograd. The inputs learn the dropout mask."""
    require_both_passes(backend, case)
    inputs = Inputs(case, backend.device)
    given = (inputs.q, inputs.k, inputs.v, *([inputs.sink] if case.sink else []))
    leaves = [x.to(backend.device, copy=True).requires_grad_() for x in given]
    torch.manual_seed(case.seed)
    with poisoned_allocations():
        out, lse, signed_weights = call_packed(inputs, packing, *(*leaves, None)[:4])
    results, incoming = zip(*[(out, inputs.dout), (lse, inputs.dlse)][: 1 + case.dlse], strict=True)
    gradients = torch.autograd.grad(results, leaves, [x.to(backend.device) for x in incoming])
    if case.dropout:
        inputs.keep = ~signed_weights.signbit()
    return inputs, out, lse, gradients


def check_function(backend, case, packing=""):
    inputs, out, lse, gradients = run_function(backend, case, packing)
    exact, plain = inputs.expected(backward=True)
    if case.sink:
        gradients = (*gradients[:3], gradients[3].to(case.torch_dtype))  # It is only as exact as the output.
    faults = forward_faults(inputs, out, lse, exact, plain) + gradient_faults(inputs, gradients, exact, plain)
    report(*faults, context=repr(case))


OPTIONS = {
    "bf16-d128-plain": {"causal": True},
    "fp16-d59-plain": {"dtype": "fp16", "head_dim": 59, "window": (30, 10), "scale": 0.2, "dlse": True},
    "bf16-d64-general": {"head_dim": 64, "dropout": 0.17, "softcap": 2.0, "alibi": "batch", "deterministic": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"], ids=["separate", "kvpacked", "qkvpacked"])
@pytest.mark.parametrize("lengths", [97, (17, 130)], ids=["dense", "ragged"])
def test_function(backend, lengths, packing, options):
    case = Case(len_q=lengths, len_k=lengths, batch=2, heads_k=2 if packing == "qkvpacked_" else 1, **options)
    check_function(backend, case, packing)


@pytest.mark.parametrize("lengths", [97, (17, 130)], ids=["dense", "ragged"])
@pytest.mark.parametrize("dlse", [False, True])
def test_sink_gradient(backend, lengths, dlse):
    check_function(backend, Case(len_q=lengths, len_k=lengths, heads=4, heads_k=2, causal=True, sink=True, dlse=dlse))


def test_value_head_size_of_its_own(backend):
    check_function(backend, Case(head_dim=192, head_dim_v=128, len_q=70, causal=True))


def leaves_of(backend, case):
    require_both_passes(backend, case)
    inputs = Inputs(case, backend.device)
    return [x.to(backend.device).requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]


def results_of(out, leaves):
    """The gradient of a sum reaches the backward pass as an expanded tensor, with every stride 0."""
    return out, *torch.autograd.grad(out.sum(), leaves)


def assert_same_results(actual, expected):
    for name, one, other in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        assert_identical(name, one, other)


SMALL = Case(head_dim=64, len_q=70, len_k=60, deterministic=True)


def test_expanded_output_gradient(backend):
    leaves = leaves_of(backend, SMALL)
    out = flash_attn.flash_attn_func(*leaves, deterministic=True)
    expected = torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
    assert_same_results(results_of(out, leaves), (out, *expected))


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "heads"])
@pytest.mark.parametrize("which", [0, 1, 2], ids=["q", "k", "v"])
def test_expanded_input(backend, which, axis):
    leaves = leaves_of(backend, SMALL.but(batch=2, heads=4, heads_k=2))
    leaves[which] = leaves[which].narrow(axis, 0, 1).expand_as(leaves[which])
    copies = [x.contiguous() for x in leaves]
    actual, expected = (results_of(flash_attn.flash_attn_func(*xs, deterministic=True), xs) for xs in (leaves, copies))
    assert_same_results(actual, expected)


def with_dropout(*leaves):
    return flash_attn.flash_attn_func(*leaves, dropout_p=0.5, deterministic=True)


def test_dropout_is_fresh_on_each_call_and_follows_the_seed(backend):
    leaves = leaves_of(backend, SMALL.but(dropout=0.5))
    torch.manual_seed(1)
    first, second = with_dropout(*leaves), with_dropout(*leaves)
    torch.manual_seed(1)
    assert_identical("out", with_dropout(*leaves), first)
    assert (first != second).float().mean() > 0.9


def test_dropout_differs_between_heads_0_and_256(backend):
    case = Case(head_dim=64, len_q=8, len_k=32, heads=1, dropout=0.5)
    out = with_dropout(*(x.expand(-1, -1, 257, -1) for x in leaves_of(backend, case)))
    assert len(out[0].detach().transpose(0, 1).flatten(1).float().unique(dim=0)) == 257


def test_dropout_repeats_its_mask_under_checkpointing(backend):
    leaves = leaves_of(backend, SMALL.but(dropout=0.5))
    torch.manual_seed(2)
    expected = results_of(with_dropout(*leaves), leaves)
    torch.manual_seed(2)
    out = checkpoint(with_dropout, *leaves, use_reentrant=True)
    out.sum().backward()
    assert_same_results((out, *(leaf.grad for leaf in leaves)), expected)


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.75])
def test_dropout_rate(backend, dropout_p):
    """With equal weights and V of ones, a row of the output is the share of its scores that survive, over 1 - p."""
    case = Case("fp16", 64, len_q=256, len_k=512, dropout=dropout_p)
    backend.require_case(case, backward=False)
    q, k = (torch.zeros(1, rows, 2, 64, dtype=torch.float16, device=backend.device) for rows in (256, 512))
    torch.manual_seed(3)
    kept = flash_attn.flash_attn_func(q, k, k + 1, dropout_p).double().mean().item() * (1 - dropout_p)
    deviation = (dropout_p * (1 - dropout_p) / case.scores) ** 0.5
    assert abs(kept - (1 - dropout_p)) < 4 * deviation + 2**-11


def training_step(leaves, ragged, dropout_p=0.0):
    if ragged is None:
        out = flash_attn.flash_attn_func(*leaves, dropout_p, causal=True, deterministic=True)
    else:
        tokens = [leaf[0] for leaf in leaves]
        out = flash_attn.flash_attn_varlen_func(*tokens, ragged, ragged, 300, 300, dropout_p, deterministic=True)
    return results_of(out, leaves)


@pytest.fixture(params=["dense", "ragged"])
def boundaries(request, backend):
    if backend.reference:
        pytest.skip("the reference reads lengths on the host")
    return None if request.param == "dense" else torch.tensor([0, 100, 300], dtype=torch.int32, device=backend.device)


GRAPHED = Case(len_q=300, len_k=300, deterministic=True)


def captured(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        return graph, step()


@pytest.mark.gpu
def test_graph_replay_reads_new_inputs(backend, boundaries):
    leaves = leaves_of(backend, GRAPHED)
    graph, results = captured(lambda: training_step(leaves, boundaries))
    for seed in (1, 2):
        for leaf, fresh in zip(leaves, leaves_of(backend, GRAPHED.but(seed=seed)), strict=True):
            leaf.detach().copy_(fresh.detach())
        if boundaries is not None:
            boundaries[1] += 77
        graph.replay()
        assert_same_results(results, training_step([leaf.detach().requires_grad_() for leaf in leaves], boundaries))


@pytest.mark.gpu
def test_graph_replay_draws_a_fresh_dropout_mask(backend, boundaries):
    leaves = leaves_of(backend, GRAPHED.but(dropout=0.5))
    graph, (out, *_) = captured(lambda: training_step(leaves, boundaries, 0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert (out != first).float().mean() > 0.9


@pytest.mark.gpu
def test_side_stream_orders_every_launch_and_nothing_waits(backend, boundaries):
    values = leaves_of(backend, GRAPHED)
    expected = training_step(values, boundaries)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        leaves = [torch.full_like(value, torch.nan) for value in values]
        training_step([leaf.clone().requires_grad_() for leaf in leaves], boundaries)  # Fills this stream's pool.
        torch.cuda.synchronize()
        torch.cuda._sleep(400_000_000)
        leaves = [leaf.copy_(value.detach()).requires_grad_() for leaf, value in zip(leaves, values, strict=True)]
        results = training_step(leaves, boundaries)
        assert not side.query(), "a call waited for the device"
    side.synchronize()
    assert_same_results(results, expected)


@pytest.mark.native
@pytest.mark.parametrize(
    "options", [{}, {"dropout_p": 0.1}, {"deterministic": True}], ids=["plain", "general", "fixed"]
)
def test_memory_is_linear_in_the_length(backend, options):
    """At 65,536 tokens, even one bit for each score would take 64 times the bytes of q."""
    if backend.reference:
        pytest.skip("the reference holds every score")
    case = Case(head_dim=64, dropout=options.get("dropout_p", 0.0), deterministic="deterministic" in options)
    require_both_passes(backend, case)
    leaves = [torch.ones(1, 65536, 1, 64, dtype=torch.bfloat16, device=backend.device).requires_grad_() for _ in "qkv"]
    window = (-1, -1) if backend.is_gpu else (16, 0)
    peak = peak_bytes(
        backend, lambda: results_of(flash_attn.flash_attn_func(*leaves, window_size=window, **options), leaves)
    )
    assert peak < 16 * leaves[0].nbytes
