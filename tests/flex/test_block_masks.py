"""flex_attention with a BlockMask, which needs no compiler."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as pytorchs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, or_masks

from flash_attn import flex_attention
from flash_attn._flex import blocks
from tests.flex.common import assert_right, blocks_for, causal, inputs_for, ours, results, scores_by_definition


@pytest.fixture(autouse=True)
def as_if_large_and_without_a_compiler(monkeypatch):
    monkeypatch.setattr(blocks, "_FEW_SCORES", 0)
    monkeypatch.setattr(blocks, "_SCORES_AT_ONCE", 1 << 16)
    monkeypatch.setattr("flash_attn._flex.library.library_for", None)


def mask_mods(device):
    documents = torch.tensor([[0] * 70 + [1] * 130, [0] * 150 + [1] * 50], device=device)
    noise = (torch.rand(4, 200, 200) < 0.5).to(device)
    widths, sinks = torch.tensor([3, 40, 100, 0], dtype=torch.uint8).to(device), torch.tensor([0, 7], device=device)
    return {
        "causal": causal,
        "documents": lambda b, h, q, k: (documents[b, q] == documents[b][k]) & (k <= q),
        "grid": lambda b, h, q, k: ((q // 14 - k // 14).abs() <= 2) & ((q % 14 - k % 14).abs() <= 2),
        "noise": lambda b, h, q, k: noise[h, q, k],
        "keys alone": lambda b, h, q, k: k < 60 + 100 * b,
        "combined": or_masks(and_masks(causal, lambda b, h, q, k: q - k < 30), lambda b, h, q, k: k == 1),
        "narrow dtype": lambda b, h, q, k: (q - k).abs() < widths[h],
        "any operator": lambda b, h, q, k: torch.stack((q - k, k)).amin() < sinks.max() + h,
    }


@pytest.mark.parametrize("name", mask_mods("cpu"))
def test_any_mask_mod(backend, name):
    q, k, v = inputs = inputs_for(backend)
    assert_right(inputs, block_mask=blocks_for(mask_mods(q.device)[name], q, k, True, True))


@pytest.mark.parametrize("size", [64, (128, 64), (64, 256), 32, (48, 80)])
def test_any_block_size(backend, size):
    q, k, v = inputs = inputs_for(backend, 150, 270, batch=1, heads=2)
    assert_right(inputs, block_mask=blocks_for(lambda b, h, q, k: (k - q - 60 * h).abs() < 70, q, k, False, True, size))


@pytest.mark.parametrize("few", [0, 1 << 22])
@pytest.mark.parametrize("len_q", [1, 5])
def test_decoding(backend, monkeypatch, few, len_q):
    monkeypatch.setattr(blocks, "_FEW_SCORES", few)
    q, k, v = inputs = inputs_for(backend, len_q, 300)
    lengths = torch.tensor([290, 100], device=q.device)
    assert_right(inputs, block_mask=blocks_for(lambda b, h, q, k: k <= q + lengths[b], q, k, True))


def test_partial_blocks_see_the_batch_and_head_where_the_lists_broadcast(backend):
    q, k, v = inputs = inputs_for(backend)
    assert_right(inputs, block_mask=blocks_for(lambda b, h, q, k: k <= q - 5 * h - 9 * b, q, k))


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_lists_are_bounded_and_an_empty_row_gives_zeros(backend, mask_mod):
    q, k, v = inputs = inputs_for(backend, 250, 250, batch=1, heads=2)
    counts = torch.tensor([[[3, 0, 99, -4]]], dtype=torch.int32, device=q.device)
    indices = torch.tensor([[[[0, 0, -1], [1, 1, 1], [2, 1 << 30, 0], [3, 2, 1]]]], dtype=torch.int32, device=q.device)
    lists = {"BLOCK_SIZE": 64, "mask_mod": mask_mod, "seq_lengths": (250, 250), "compute_q_blocks": False}
    block_mask = BlockMask.from_kv_blocks(counts, indices, **lists)
    assert_right(inputs, block_mask=block_mask)
    out, aux = flex_attention(q, k, v, block_mask=block_mask, return_aux=AuxRequest(lse=True))
    assert not out[:, :, 64:128].any() and (aux.lse[:, :, 192:] == -torch.inf).all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_nothing_goes_stale(backend, mode):
    with mode():
        q, k, v = inputs = inputs_for(backend, batch=1, heads=2)
        reach, state = torch.tensor([20], device=q.device), {"reach": 20}
        by_tensor = blocks_for(lambda b, h, q, k: (q - k).abs() < reach[0], q, k)
        by_number = blocks_for(lambda b, h, q, k: (q - k).abs() < state["reach"], q, k)
        for change in (lambda: None, lambda: reach.add_(9), lambda: reach.data.sub_(25)):
            change()
            state["reach"] = int(reach)
            assert_right(inputs, block_mask=by_tensor)
            assert_right(inputs, block_mask=by_number)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_lists_may_change_in_place(backend, mode):
    with mode():
        q, k, v = inputs = inputs_for(backend, batch=1, heads=2)
        block_mask, other = (
            blocks_for(causal, q, k, size=64),
            blocks_for(lambda b, h, q, k: q % 3 == k % 3, q, k, size=64),
        )
        ours(q, k, v, block_mask=block_mask)
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks"):
            getattr(block_mask, name).copy_(getattr(other, name))
        assert_right(inputs, block_mask=block_mask)


def test_a_mask_that_reads_no_tensor_is_evaluated_once_and_only_in_partial_blocks(backend, monkeypatch):
    q, k, v = inputs_for(backend, 512, 512, batch=1, heads=2)
    evaluated, values = [], blocks._values
    monkeypatch.setattr(blocks, "_values", lambda *arguments: evaluated.append(values(*arguments)) or evaluated[-1])
    block_mask = blocks_for(causal, q, k)
    assert ours(q, k, v, block_mask=block_mask).equal(ours(q, k, v, block_mask=block_mask))
    assert [tuple(each.shape) for each in evaluated] == [(4, 128, 128)]


def test_the_signature_and_results_are_pytorchs(backend):
    assert list(inspect.signature(flex_attention).parameters) == list(
        inspect.signature(pytorchs.flex_attention).parameters
    )
    q, k, v = (x.detach() for x in inputs_for(backend, heads_k=4))
    block_mask = blocks_for(lambda b, h, q, k: q > k, q, k, True)
    for query in (q, q.transpose(1, 2).contiguous().transpose(1, 2)):
        arguments = {"block_mask": block_mask, "scale": 0.2, "return_aux": AuxRequest(lse=True)}
        out, aux = flex_attention(query, k[:1], v[:1], **arguments)
        with pytest.MonkeyPatch.context() as patch:  # As it is, this would start Dynamo.
            patch.setattr(pytorchs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
            expected, _ = pytorchs.flex_attention(query.float(), k[:1].float(), v[:1].float(), **arguments)
        torch.testing.assert_close(out.float(), expected, atol=3e-2, rtol=2e-2)
        assert out.stride() == expected.stride() and aux.max_scores is None
        scores = scores_by_definition(query.float(), k[:1].float(), None, block_mask, 0.2)
        torch.testing.assert_close(aux.lse, scores.logsumexp(-1), atol=1e-3, rtol=1e-4)
    _, aux = flex_attention(q, k[:1], v[:1], None, block_mask, 0.2, return_aux=AuxRequest(max_scores=True))
    torch.testing.assert_close(aux.max_scores, scores.amax(-1), atol=1e-3, rtol=1e-4)


def test_the_lse_has_a_gradient(backend):
    q, k, v = inputs_for(backend, batch=1, heads=2)
    block_mask = blocks_for(causal, q, k)
    _, lse = flex_attention(q, k, v, block_mask=block_mask, return_lse=True)
    expected = scores_by_definition(q.float(), k.float(), None, block_mask).logsumexp(-1)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (q, k)) for x in (lse, expected)), atol=2e-2, rtol=2e-2)


@pytest.mark.native
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["documents", "combined"])
def test_under_compilation(backend, compiler, name):
    q, k, v = inputs = inputs_for(backend)
    block_mask = blocks_for(mask_mods(q.device)[name], q, k, True)
    assert_right(inputs, attend=torch.compile(ours, fullgraph=True, backend=compiler), block_mask=block_mask)


@pytest.mark.gpu
def test_a_later_call_does_not_wait_and_a_graph_sees_new_values(backend):
    q, k, v = inputs = inputs_for(backend)
    reach = torch.tensor(20, device=q.device)
    block_mask = blocks_for(lambda b, h, q, k: (q - k).abs() < reach, q, k)
    results(ours, inputs, block_mask=block_mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours(q, k, v, block_mask=block_mask).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        out = ours(q, k, v, block_mask=block_mask)
    reach.fill_(5)
    graph.replay()
    assert out.equal(ours(q, k, v, block_mask=block_mask))


@pytest.mark.gpu
def test_memory_follows_the_visible_blocks(backend):
    length, rows = 1 << 18, 1 << 11
    q, k, v = inputs_for(backend, length, length, batch=1, heads=1, heads_k=1)
    indices = torch.arange(rows, dtype=torch.int32, device=q.device)[:, None]
    lists = {"mask_mod": causal, "seq_lengths": (length, length), "compute_q_blocks": False}
    block_mask = BlockMask.from_kv_blocks(torch.ones_like(indices[:, 0]), indices, **lists)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours(q, k, v, block_mask=block_mask).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < length * length // 64


def test_bad_input_names_the_argument(backend):
    q, k, v = inputs_for(backend)
    other_heads = pytorchs.create_block_mask(causal, None, 3, 200, 200, q.device)
    for arguments, message in [
        ({"block_mask": blocks_for(causal, q[:, :, :100], k)}, r"block_mask has shape \(1, 1, 100, 200\).*\(2, 4, 200"),
        ({"block_mask": other_heads}, "do not broadcast"),
        ({"block_mask": blocks_for(causal, q, k).to("meta")}, "block_mask's lists are torch.int32 on meta"),
        ({"enable_gqa": False}, "enable_gqa"),
        ({"return_lse": True, "return_aux": AuxRequest()}, "return_lse and return_aux"),
    ]:
        with pytest.raises(ValueError, match=message):
            flex_attention(q, k, v, **{"enable_gqa": True} | arguments)
