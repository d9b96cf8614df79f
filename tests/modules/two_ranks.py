"""Each sharded layer against the whole one, in outputs and gradients. test_parallel.py runs this under torchrun."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from flash_attn.modules import embedding, mlp
from flash_attn.modules.block import Block
from flash_attn.modules.mha import MHA, ParallelMHA
from flash_attn.ops import fused_dense
from flash_attn.utils import distributed
from flash_attn.utils.generation import InferenceParams
from tests.modules.common import assert_close, randomised
from tests.support.ranks import leave

dist.init_process_group("gloo")
GROUP, RANK = dist.group.WORLD, dist.get_rank()


def halves(dim, blocks=2):
    """This rank's part of a dimension that consists of equal blocks. The first rank gets any odd one."""
    return lambda x: x.unflatten(dim, (blocks, -1)).tensor_split(2, dim)[RANK].flatten(dim, dim + 1)


def halves_of_each(widths, blocks):
    return lambda x: torch.cat([halves(0, blocks)(part) for part in x.split(widths)])


def mlp_cuts(hidden, gated=False):
    return {"fc1.": halves_of_each([hidden] * (1 + gated), hidden), "fc2.weight": halves(1, hidden)}


def attention_cuts(heads, heads_kv):
    widths = [8 * heads, 8 * heads_kv, 8 * heads_kv]
    return {"Wqkv.": halves_of_each(widths, heads_kv), "out_proj.weight": halves(1, heads_kv)}


def shards(tensors, sharded, cuts):
    def cut(name):
        return next((function for key, function in cuts.items() if key in name), lambda x: x)(tensors[name])

    return {name: cut(name) for name in sharded.state_dict()}


def compare(build_whole, sharded, cuts, sequence_parallel, x=None, call=nn.Module.__call__, outputs=None):
    torch.manual_seed(0)
    whole, rows = randomised(build_whole()), halves(0) if sequence_parallel else lambda x: x
    sharded.load_state_dict(shards(whole.state_dict(), sharded, cuts))
    x = torch.randn(2, 6, 48, requires_grad=True) if x is None else x
    local = rows(x).detach().requires_grad_() if x.requires_grad else x
    expected, actual = (torch.stack(y, -1) if isinstance(y, tuple) else y for y in (whole(x), call(sharded, local)))
    dout = torch.randn_like(expected)
    assert_close(actual, (outputs or rows)(expected))
    expected.backward(dout)
    actual.backward((outputs or rows)(dout))
    distributed.allreduce_sequence_parallel_grad(sharded, GROUP)
    gradients = [{name: each.grad for name, each in layer.named_parameters()} for layer in (sharded, whole)]
    assert_close(gradients[0], shards(gradients[1], sharded, cuts))
    if x.requires_grad:
        assert_close(local.grad, rows(x.grad))


def mlps(split):
    on = {"process_group": GROUP, "sequence_parallel": split}
    compare(partial(mlp.Mlp, 48, 21), mlp.ParallelMLP(48, 21, **on), mlp_cuts(21), split)
    for activation in (F.sigmoid, F.silu):
        gated = {"hidden_features": 21, "multiple_of": 1, "activation": activation}
        compare(partial(mlp.GatedMlp, 48, **gated), mlp.ParallelGatedMlp(48, **gated, **on), mlp_cuts(21, True), split)
    for level in range(3):
        sharded = mlp.ParallelFusedMLP(48, 21, checkpoint_lvl=level, **on)
        compare(partial(mlp.FusedMLP, 48, 21), sharded, mlp_cuts(21), split)


def linear_layers(split):
    column = fused_dense.ColumnParallelLinear(48, 12, GROUP, sequence_parallel=split, multiple_of=4)

    def in_place(layer, x):
        return layer(x).mul_(1)

    compare(partial(nn.Linear, 48, 12), column, {"": halves(0, 3)}, split, call=in_place, outputs=halves(2, 3))
    x = torch.randn(2, 48, requires_grad=True)
    column.zero_grad()
    column.weight.requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        out = column(x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and x.grad.dtype == torch.float32 and (column.bias.grad == len(out)).all()


def attention(split):
    def by_token(layer, x):
        return layer(x.flatten(0, 1), seqlen=6).view(x.shape)

    flash = {"use_flash_attn": True, "use_alibi": True, "window_size": (3, 0), "rotary_emb_dim": 8, "causal": True}
    for heads_kv, options in ((6, flash), (3, flash), (2, {"checkpointing": True, "qkv_proj_bias": False})):
        for call in (nn.Module.__call__, by_token):
            sharded = ParallelMHA(48, 6, GROUP, heads_kv, sequence_parallel=split, **options)
            compare(partial(MHA, 48, 6, heads_kv, **options), sharded, attention_cuts(6, heads_kv), split, call=call)


@torch.no_grad()
def decoding(split):
    options = {"num_heads_kv": 3, "causal": True, "layer_idx": 0, "rotary_emb_dim": 8, "use_flash_attn": True}
    sharded = ParallelMHA(48, 6, GROUP, sequence_parallel=split, **options)
    torch.manual_seed(0)
    whole, x, rows = MHA(48, 6, **options), torch.randn(2, 6, 48), halves(0) if split else lambda x: x
    sharded.load_state_dict(shards(whole.state_dict(), sharded, attention_cuts(6, 3)))
    state = InferenceParams(8, 2, key_value_memory_dict={0: sharded.allocate_inference_cache(2, 8)})
    prompt = sharded(rows(x)[:, :5], inference_params=state)
    state.seqlen_offset = 5
    assert_close(torch.cat((prompt, sharded(rows(x)[:, 5:], inference_params=state)), 1), rows(whole(x)))


def embeddings(split):
    tokens, cuts = torch.arange(12).view(2, 6) * 7 % 10, {"word": halves(0), "position": halves(1)}
    for positions in (0, 6):
        sharded = embedding.ParallelGPT2Embeddings(48, 10, positions, GROUP, 7, split)
        compare(partial(embedding.GPT2Embeddings, 48, 10, positions, 7), sharded, cuts, split, tokens)
    assert torch.equal(sharded(tokens, combine_batch_seqlen_dim=True), sharded(tokens).flatten(0, 1))


def blocks(split):
    on = {"process_group": GROUP, "sequence_parallel": split}
    parts = partial(ParallelMHA, num_heads=6, **on), partial(mlp.ParallelFusedMLP, **on)
    with torch.device("meta"):
        sharded = Block(48, *parts, fused_dropout_add_ln=True, sequence_parallel=split, mark_shared_params=True)
    sharded = sharded.to_empty(device="cpu")
    whole = partial(Block, 48, partial(MHA, num_heads=6), mlp.FusedMLP)
    compare(whole, sharded, attention_cuts(6, 6) | mlp_cuts(192), split)
    for parameter in sharded.parameters():
        nn.init.constant_(parameter, RANK)
    distributed.sync_shared_params(sharded, GROUP)
    assert all((value == RANK * ("norm" not in name)).all() for name, value in sharded.state_dict().items())


def collectives():
    x = torch.full((4, 3), RANK + 1.0, requires_grad=True)
    total = distributed.all_reduce(x, GROUP)
    assert (total == 3).all() and (x == RANK + 1).all() and (torch.autograd.grad(total.sum(), x)[0] == 1).all()
    share = distributed.reduce_scatter(x, GROUP)
    assert torch.autograd.grad(share.sum() * (RANK + 1), x)[0][:, 0].tolist() == [1, 1, 2, 2]
    whole, handle = distributed.all_gather_raw(x.detach().T, GROUP, async_op=True)
    handle.wait()
    assert whole[:, 0].tolist() == [1, 1, 1, 2, 2, 2]


def bad_input():
    for error, text, call in (
        (RuntimeError, "input_ has shape", lambda: distributed.reduce_scatter(torch.ones(3), GROUP)),
        (ValueError, "out_features is 6", lambda: fused_dense.ColumnParallelLinear(4, 6, GROUP, multiple_of=4)),
        (ValueError, "in_features is 1", lambda: fused_dense.RowParallelLinear(1, 6, GROUP)),
        (ValueError, "num_embeddings is 9", lambda: embedding.VocabParallelEmbedding(9, 4, process_group=GROUP)),
        (IndexError, "out of range", lambda: embedding.ParallelGPT2Embeddings(4, 8, 0, GROUP)(torch.tensor([[8]]))),
        (RuntimeError, "num_heads_kv is 1", lambda: ParallelMHA(48, 6, GROUP, 1)),
        (RuntimeError, "seqlen is 5", lambda: ParallelMHA(48, 6, GROUP)(torch.ones(6, 48), seqlen=5)),
    ):
        with pytest.raises(error, match=text):
            call()


for check in (mlps, linear_layers, attention, decoding, embeddings, blocks):
    check(split=False)
    check(split=True)
collectives()
bad_input()
print("all agree", flush=True)
leave()
