"""A bad argument is named, and nothing is written."""

from functools import partial

import pytest
import torch
from torch import nn

from flash_attn.layers.patch_embed import PatchEmbed
from flash_attn.modules.block import Block, ParallelBlock
from flash_attn.modules.embedding import GPT2Embeddings, VocabParallelEmbedding
from flash_attn.modules.mha import MHA, ParallelMHA
from flash_attn.modules.mlp import FusedMLP, GatedMlp, Mlp, ParallelMLP
from flash_attn.ops.fused_dense import FusedDense
from flash_attn.ops.layer_norm import DropoutAddLayerNorm, dropout_add_layer_norm_subset
from flash_attn.ops.triton.linear import triton_dgrad_act
from flash_attn.utils import benchmark, generation, testing
from tests.modules.common import LanguageModel

pytestmark = pytest.mark.native
X, TOKENS = torch.zeros(2, 5, 64), torch.zeros(2, 5, dtype=torch.int64)
subset_norm = partial(dropout_add_layer_norm_subset, X, None, X[0, 0], None, 0.0, 1e-5)

CALLS = [
    ("activation", lambda: Mlp(8, activation="gelu")),
    ("activation", lambda: FusedMLP(8, activation="gelu")),
    ("checkpoint_lvl", lambda: FusedMLP(8, checkpoint_lvl=3)),
    ("heuristic", lambda: FusedMLP(8, heuristic=5)),
    ("multiple_of", lambda: GatedMlp(8, multiple_of=0)),
    ("x", lambda: FusedDense(8, 8)(X)),
    ("act_input", lambda: triton_dgrad_act(X, X[0].T, "gelu")),
    ("process_group", lambda: ParallelMLP(8)),
    ("process_group", lambda: ParallelMHA(64, 2, None)),
    ("num_heads", lambda: MHA(64, 0)),
    ("rotary_emb_dim", lambda: MHA(64, 2, rotary_emb_dim=64)),
    ("x", lambda: MHA(64, 2)(X[0])),
    ("inference_params", lambda: MHA(64, 2)(X, inference_params=generation.InferenceParams(8, 2))),
    ("residual_in_fp32", lambda: Block(64, prenorm=False, residual_in_fp32=True)),
    ("residual", lambda: Block(64, prenorm=False)(X, X)),
    ("drop_path2", lambda: Block(64, drop_path2=1.5)),
    ("fused_dropout_add_ln", lambda: Block(64, norm_cls=nn.Identity, fused_dropout_add_ln=True)),
    ("fused_dropout_add_ln", lambda: ParallelBlock(64, dropout_cls=nn.Dropout1d, fused_dropout_add_ln=True)),
    ("input_ids", lambda: GPT2Embeddings(8, 10, 4)(TOKENS)),
    ("padding_idx", lambda: VocabParallelEmbedding(10, 8, padding_idx=10)),
    ("patch_size", lambda: PatchEmbed(10, 4)),
    ("x", lambda: PatchEmbed(8, 4)(torch.zeros(1, 3, 8, 12))),
    ("p", lambda: DropoutAddLayerNorm(8, p=2)),
    ("layerscale", lambda: subset_norm(X[0])),
    ("out_subset", lambda: subset_norm(out_subset=TOKENS[0])),
    ("input_ids", lambda: generation.decode(TOKENS[0], None, 9)),
    ("max_length", lambda: generation.decode(TOKENS, None, 4)),
    ("top_p", lambda: generation.decode(TOKENS, None, 9, top_k=0, top_p=1.5)),
    ("temperature", lambda: generation.decode(TOKENS, None, 9, top_k=5, temperature=0)),
    ("teacher_outputs", lambda: generation.decode(TOKENS, None, 9, teacher_outputs=TOKENS[:1])),
    ("speculative_lookahead", lambda: generation.decode_speculative(TOKENS, None, None, 9, 0)),
    ("model_draft", lambda: generation.decode_speculative(TOKENS, *[LanguageModel()] * 2, 9, cg=True)),
    ("logits_draft", lambda: generation.sample_speculative(X, X, TOKENS)),
    ("grad", lambda: benchmark.benchmark_backward(torch.sin, X, grad=X[0])),
    ("mode", lambda: testing.generate_random_padding_mask(4, 4, "cpu", "half")),
]


@pytest.mark.parametrize(("name", "call"), CALLS, ids=[name for name, _ in CALLS])
def test_the_error_starts_with_the_argument(name, call):
    with pytest.raises(RuntimeError, match=rf"^{name} "):
        call()


@pytest.mark.parametrize("use_flash_attn", [False, True])
@pytest.mark.parametrize("offsets", [{"seqlen_offset": 4}, {"batch_size_offset": 1}])
def test_a_full_cache_is_left_as_it_was(offsets, use_flash_attn):
    layer, cache = MHA(64, 2, layer_idx=0, use_flash_attn=use_flash_attn), torch.zeros(2, 8, 2, 2, 32)
    with pytest.raises(RuntimeError, match="inference_params has room for 2 sequences of 8 tokens"):
        layer(X, inference_params=generation.InferenceParams(8, 2, key_value_memory_dict={0: cache}, **offsets))
    assert not cache.any()
