"""opcheck, torch.compile, torch.export and CUDA graphs."""

import pytest
import torch

import flash_attn
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.layers.rotary import apply_rotary_emb
from tests.api.common import DTYPE, assert_same, dense, indices, noise, ragged, require, with_gradients

ops = torch.ops.flash_attn
pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def rotary_tables(backend, positions):
    angles = torch.rand(positions, 16).to(backend.device)
    return angles.cos().to(DTYPE), angles.sin().to(DTYPE)


def op_samples(backend):
    q, k, v = dense(backend, grad=False)
    out, lse = ops.fwd(q, k, v)
    *packed, cu = ragged(backend, grad=False)
    packed_out, packed_lse = ops.fwd(*packed, cu_seqlens_q=cu, cu_seqlens_k=cu)
    sink, seed = torch.randn(4, device=backend.device), torch.tensor([1, 2], device=backend.device)
    head_major = q.transpose(1, 2).contiguous().transpose(1, 2)
    tracked = [x.clone().requires_grad_() for x in (head_major, k, v, sink)]
    new, lengths = noise(backend, 2, 1, 2, grad=False), indices(backend, [3, 20])
    scores = 0.0, 0.125, True, -1, -1, 0.0, None

    def gradients(*tensors):
        return [torch.zeros_like(x) for x in tensors]

    return {
        "fwd": (tracked[:3], {"sink": tracked[3], "dropout_p": 0.1, "rng_state": seed, "deterministic": True}),
        "bwd": ((out, head_major, k, v, out, lse), {"sink": sink, "dlse": lse, "deterministic": True}),
        "_bwd": ((out, lse, head_major, k, v, out, lse), {"deterministic": True}),
        "_fwd_into": ((*packed, *gradients(packed_out)), {"cu_seqlens_q": cu, "cu_seqlens_k": cu}),
        "_bwd_into": ((out, None, q, k, v, out, lse, *gradients(q, k, v)), {"deterministic": True}),
        "_fwd_kvcache": ((q[:, :1], k, v, new, new, None, *rotary_tables(backend, 56)), {"seqused_k": lengths}),
        "_rotary_": ((q, *rotary_tables(backend, 56), 2), {}),
        "_dropout_mask": ((q, k), {"dropout_p": 0.1, "rng_state": seed}),
        "_flash_attn_forward": ((q, k, v, *scores, False), {}),
        "_flash_attn_varlen_forward": ((*packed, cu, cu, 40, 40, *scores), {}),
        "_flash_attn_backward": ((out, q, k, v, out, lse, *gradients(q, k, v), *scores, True), {}),
        "_flash_attn_varlen_backward": (
            (packed_out, *packed, packed_out, packed_lse, *gradients(*packed), cu, cu, 40, 40, *scores, True),
            {},
        ),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("fwd", "bwd", "_fwd_into", "_bwd_into", "_fwd_kvcache", "_rotary_", "_dropout_mask", "_flash_attn_forward"),
        *("_bwd", "_flash_attn_varlen_forward", "_flash_attn_backward", "_flash_attn_varlen_backward"),
    ],
)
def test_opcheck(backend, name):
    require(backend, dropout_p=0.1, deterministic=True)
    require(backend, deterministic=True)
    arguments, keywords = op_samples(backend)[name]
    torch.library.opcheck(getattr(ops, name).default, tuple(arguments), keywords)


def test_one_dynamic_graph_serves_every_length(backend):
    require(backend, deterministic=True)

    def attend(q, kv):
        return flash_attn.flash_attn_kvpacked_func(q, kv, causal=True, window_size=(20, 0), deterministic=True)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for len_q, len_k in ((40, 56), (33, 70)):
            inputs = noise(backend, 5, len_q, 6), noise(backend, 5, len_k, 2, 3)
            assert_same(with_gradients(compiled, *inputs), with_gradients(attend, *inputs))


def test_a_tensor_as_max_seqlen_does_not_break_the_graph(backend):
    require(backend, varlen=True, deterministic=True)

    def attend(q, k, v, cu_seqlens):
        longest = cu_seqlens.diff().max()
        return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, longest, longest, deterministic=True)

    inputs = ragged(backend)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled, *inputs), with_gradients(attend, *inputs))


def test_every_option_compiles_under_autocast(backend):
    require(backend, softcap=5.0, alibi=True, deterministic=True)
    slopes, sink = torch.rand(2, 4, device=backend.device)

    def attend(q, k, v, sink, scale):
        options = 0.0, scale, True, (20, 0), 5.0, slopes, True, True
        with torch.autocast(backend.device, DTYPE):
            out, lse, _ = flash_attn_func(q.float(), k, v, *options, learnable_sink=sink)
        return out.float() * lse.mT[..., None]

    inputs = *dense(backend), sink.clone().requires_grad_(), 0.1
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(with_gradients(compiled, *inputs), with_gradients(attend, *inputs))


def test_paged_calls_compile(backend):
    require(backend, backward=False, varlen=True, page_size=8, seqlen_q=5)
    q, pages = noise(backend, 6, 4, grad=False), noise(backend, 4, 8, 2, grad=False)
    cu_q, cu_k, table = indices(backend, [0, 5, 6]), indices(backend, [0, 13, 16]), indices(backend, [[2, 0], [3, 1]])

    def attend(out):
        lengths = cu_q, 5, cu_k.diff(), 13
        flash_attn.unified_attention(q, pages, pages, out, *lengths, None, True, (-1, -1), table, 0.0, None, 0.5, 2.0)
        options = {"causal": True, "block_table": table, "k_descale": 0.5, "v_descale": 2.0}
        return flash_attn_varlen_func(q, pages, pages, cu_q, cu_k, 5, 13, **options)

    outs = torch.zeros_like(q), torch.zeros_like(q)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same([compiled(outs[0]), outs[0]], [attend(outs[1]), outs[1]])
    assert outs[0].all()


def test_the_cache_call_compiles_and_still_appends(backend):
    require(backend, backward=False, seqlen_q=1)
    q, k, v = dense(backend, 1, 1, grad=False)
    tables = rotary_tables(backend, 32)

    def decode(cache, lengths):
        return flash_attn_with_kvcache(q, cache[0], cache[1], k, v, *tables, lengths, causal=True)

    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    for lengths in (indices(backend, [3, 20]), 7):
        before = noise(backend, 2, 2, 32, 2, grad=False)
        ours, eager = before.clone(), before.clone()
        assert_same([compiled(ours, lengths), ours], [decode(eager, lengths), eager])
        assert not torch.equal(ours, before)


def test_a_compiled_cache_call_refuses_a_gradient_only_when_asked(backend):
    require(backend, backward=False, seqlen_q=1)
    q, k, v = dense(backend, 1)
    out = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")(q, k.detach(), v.detach())
    assert_same([out], [flash_attn_with_kvcache(q, k, v)])
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


def test_inductor_trains_through_rotary_and_dropout(backend):
    require(backend, dropout_p=0.2, deterministic=True)
    tables = rotary_tables(backend, 56)

    def attend(q, k, v):
        q = apply_rotary_emb(q * 2, *tables, inplace=True)
        return flash_attn_func(q.transpose(1, 2).contiguous().transpose(1, 2), k, v, 0.2, deterministic=True) * 2

    def seeded(function):
        torch.manual_seed(1)
        return with_gradients(function, *inputs)

    inputs = dense(backend)
    compiled = torch.compile(attend, fullgraph=True, options={"fallback_random": True})
    assert_same(seeded(compiled), seeded(attend))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op(backend, strict):
    require(backend, deterministic=True)

    class Layer(torch.nn.Module):
        def forward(self, qkv):
            return flash_attn.flash_attn_qkvpacked_func(qkv, causal=True, deterministic=True)

    lengths = ({1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Layer(), (noise(backend, 2, 40, 3, 4),), dynamic_shapes=lengths, strict=strict)
    assert ops.fwd.default in [node.target for node in program.graph.nodes]
    qkv = noise(backend, 2, 57, 3, 4)
    assert_same(with_gradients(program.module(), qkv), with_gradients(Layer(), qkv))


def captured(step):
    """A CUDA graph of `step`, and the results that each replay overwrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@pytest.mark.gpu
def test_a_graph_replays_both_passes_on_new_values_and_lengths(backend):
    require(backend, varlen=True, deterministic=True)
    *tensors, cu_seqlens = ragged(backend, grad=False)

    def step():
        leaves, longest = [x.detach().requires_grad_() for x in tensors], cu_seqlens.diff().max()
        out = flash_attn_varlen_func(*leaves, cu_seqlens, cu_seqlens, longest, longest, deterministic=True)
        return out.detach(), *torch.autograd.grad(out, leaves, tensors[0])

    graph, results = captured(step)
    for x in tensors:
        x.normal_()
    cu_seqlens.copy_(indices(backend, [0, 3, 50, 55]))
    graph.replay()
    assert_same(results, step())


@pytest.mark.gpu
def test_each_replay_draws_a_fresh_dropout_mask(backend):
    require(backend, backward=False, dropout_p=0.5)
    inputs = dense(backend, grad=False)
    graph, out = captured(lambda: flash_attn_func(*inputs, dropout_p=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all() and not torch.equal(out, first)
