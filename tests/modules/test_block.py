"""Blocks and input layers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flash_attn.layers.patch_embed import PatchEmbed
from flash_attn.modules.block import Block, ParallelBlock
from flash_attn.modules.embedding import BertEmbeddings, GPT2Embeddings
from flash_attn.modules.mha import MHA
from flash_attn.modules.mlp import Mlp
from flash_attn.ops.triton.layer_norm import RMSNorm
from tests.modules.common import LanguageModel, assert_close, both_passes, randomised

pytestmark = pytest.mark.native
fused_or_not = pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
NORMS = {
    "layer": nn.LayerNorm,
    "torch_rms": partial(nn.RMSNorm, eps=1e-3),
    "zero_centred_rms": partial(RMSNorm, zero_centered_weight=True),
}


def compare(block, formula, count, device):
    inputs, parameters = torch.randn(count, 2, 7, 64, device=device), list(randomised(block.to(device)).parameters())
    assert_close(both_passes(block, inputs, parameters), both_passes(formula, inputs, parameters))


@fused_or_not
@pytest.mark.parametrize("norm", NORMS)
def test_a_prenorm_block(backend, norm, fused):
    block = Block(64, norm_cls=NORMS[norm], resid_dropout1=0.5, drop_path2=0.5, fused_dropout_add_ln=fused).eval()

    def formula(x, residual):
        stream = x + residual + block.mixer(block.norm1(x + residual))
        return block.mlp(block.norm2(stream)), stream

    compare(block, formula, 2, backend.device)


@fused_or_not
@pytest.mark.parametrize("pairs", [False, True])
def test_a_postnorm_block(backend, pairs, fused):
    halves = partial(MHA, num_heads=2, return_residual=pairs), partial(Mlp, return_residual=pairs)
    block = Block(64, *halves, prenorm=False, return_residual=pairs, fused_dropout_add_ln=fused)

    def formula(x):
        for branch, norm in ((block.mixer, block.norm1), (block.mlp, block.norm2)):
            x = norm(x + (branch(x)[0] if pairs else branch(x)))
        return x

    compare(block, formula, 1, backend.device)


@fused_or_not
@pytest.mark.parametrize("tied", [False, True])
def test_a_parallel_block(backend, tied, fused):
    block = ParallelBlock(64, tied_norm=tied, fused_dropout_add_ln=fused)

    def formula(*parts):
        total = sum(parts)
        return block.mixer(block.norm1(total)), block.mlp((block.norm1 if tied else block.norm2)(total)), total

    compare(block, formula, 3, backend.device)
    compare(block, formula, 1, backend.device)


@fused_or_not
def test_each_branch_of_a_parallel_block_has_its_own_dropout_rate(fused):
    block, ones = ParallelBlock(64, resid_dropout2=0.5, fused_dropout_add_ln=fused), torch.ones(2, 7, 64)
    assert block(ones, ones)[2].unique().tolist() == [1, 3]


@fused_or_not
def test_dropout_drops_elements_and_stochastic_depth_drops_samples(fused):
    block = Block(64, nn.Identity, nn.Identity, resid_dropout1=0.5, drop_path1=0.5, fused_dropout_add_ln=fused)
    assert list(block.state_dict()) == ["norm1.weight", "norm1.bias"]
    _, stream = block(torch.ones(64, 3, 64))
    assert stream.unique().tolist() == [0, 4]
    kept = stream.flatten(1).any(1)
    assert 16 < kept.sum() < 48 and stream[kept].any(-1).all() and 1.8 < stream[kept].mean() < 2.2


@fused_or_not
@pytest.mark.parametrize("kind", [Block, ParallelBlock])
def test_the_residual_stream_can_stay_in_fp32(kind, fused):
    block = kind(64, residual_in_fp32=True, fused_dropout_add_ln=fused).bfloat16()
    *branches, stream = block(*block(torch.randn(2, 7, 64).bfloat16()))
    assert stream.dtype == torch.float32 and all(branch.dtype == torch.bfloat16 for branch in branches)


def test_a_mixer_subset_gives_those_positions_of_the_whole():
    block, x, options = Block(64, partial(MHA, num_heads=2, cross_attn=True)), torch.randn(2, 7, 64), {}
    assert_close(block(x, None, slice(0, 1), options), [whole[:, :1] for whole in block(x)])
    assert options == {}


def test_embeddings_add_their_tables():
    tokens, positions, types = torch.randint(2, (3, 2, 5))
    gpt = GPT2Embeddings(16, 10, 5, padding_idx=1, word_embed_proj_dim=8)
    words = gpt.word_embeddings.weight[tokens] @ gpt.project_in.weight.T
    assert_close(gpt(tokens), words + gpt.position_embeddings.weight)
    assert not gpt.word_embeddings.weight[1].any()
    assert list(GPT2Embeddings(16, 10, 0).state_dict()) == ["word_embeddings.weight"]
    bert = BertEmbeddings(16, 10, 5, 2)
    words, places, kinds = bert.parameters()
    assert_close(bert(tokens, positions, types), words[tokens] + places[positions] + kinds[types])
    assert_close(bert(tokens), words[tokens] + places + kinds[0])


def test_a_patch_embedding_is_a_strided_convolution():
    layer, images = PatchEmbed((8, 18), (4, 6), 3, 16, nn.LayerNorm), torch.randn(2, 3, 8, 18)
    grid = F.conv2d(images, layer.proj.weight.view(16, 3, 4, 6), layer.proj.bias, stride=(4, 6)).permute(0, 2, 3, 1)
    assert (layer.grid_size, layer.num_patches) == ((2, 3), 6)
    assert_close(layer(images), layer.norm(grid).flatten(1, 2))
    layer.flatten = False
    assert_close(layer(images), layer.norm(grid))


def test_a_model_built_on_the_meta_device_is_whole_once_loaded():
    build = partial(LanguageModel, rotary_emb_dim=16, use_alibi=True)
    saved, tokens = build(), torch.randint(50, (2, 9))
    with torch.device("meta"):
        loaded = build()
    loaded.to_empty(device="cpu").load_state_dict(saved.state_dict())
    assert not list(loaded.buffers()) and torch.equal(loaded(tokens).logits, saved(tokens).logits)


@pytest.mark.parametrize("kind", [Block, ParallelBlock])
def test_a_block_compiles_as_one_graph(kind):
    block = kind(64, partial(MHA, num_heads=2, use_flash_attn=True, rotary_emb_dim=16), fused_dropout_add_ln=True)
    inputs, parameters = torch.randn(2, 2, 7, 64), list(block.parameters())
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert_close(both_passes(compiled, inputs, parameters), both_passes(block, inputs, parameters))
