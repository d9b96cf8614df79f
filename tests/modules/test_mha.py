"""The attention layers."""

import pytest
import torch

from flash_attn.modules.mha import MHA, _update_kv_cache, get_alibi_slopes
from flash_attn.utils.generation import InferenceParams
from tests.api.common import with_gradients
from tests.support import oracle

pytestmark = pytest.mark.native


def test_alibi_slopes():
    assert get_alibi_slopes(6) == pytest.approx([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])


LAYERS = {
    "self": ({"rotary_emb_dim": 8}, {"Wqkv"}),
    "grouped": ({"num_heads_kv": 2, "rotary_emb_dim": 8, "checkpointing": True}, {"Wqkv"}),
    "cross": ({"cross_attn": True, "dwconv": True}, {"Wq", "Wkv", "dwconv_q", "dwconv_kv"}),
    "convolved": ({"dwconv": True}, {"Wqkv", "dwconv_qkv"}),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_gives_the_same_through_either_attention(kind):
    options, names = LAYERS[kind]
    ours, plain = (MHA(64, 4, causal=True, use_flash_attn=flash, **options) for flash in (True, False))
    plain.load_state_dict(ours.state_dict())
    assert {name.partition(".")[0] for name in ours.state_dict()} == {*names, "out_proj"}
    inputs = [torch.randn(2, length, 64, requires_grad=True) for length in ((9, 14) if kind == "cross" else (9,))]
    torch.testing.assert_close(with_gradients(ours, *inputs), with_gradients(plain, *inputs))


@pytest.mark.parametrize("num_heads_kv", [4, 2])
def test_a_layer_honours_alibi_windows_and_ragged_batches(num_heads_kv):
    layer = MHA(64, 4, num_heads_kv, use_alibi=True, window_size=(3, 1), use_flash_attn=True)
    x = torch.randn(2, 9, 64)
    q, k, v = layer.Wqkv(x).unflatten(-1, (-1, 16)).split([4, num_heads_kv, num_heads_kv], 2)
    context, _ = oracle.attention(q, k, v, window=(3, 1), slopes=torch.tensor(get_alibi_slopes(4)))
    expected = layer.out_proj(context.flatten(2).float())
    torch.testing.assert_close(layer(x), expected)
    cu_seqlens = torch.tensor([0, 9, 18], dtype=torch.int32)
    torch.testing.assert_close(layer(x.flatten(0, 1), cu_seqlens=cu_seqlens, max_seqlen=9), expected.flatten(0, 1))


def test_a_padding_mask_hides_keys():
    layer, x = MHA(64, 4), torch.randn(1, 9, 64)
    torch.testing.assert_close(layer(x, key_padding_mask=torch.arange(9)[None] < 6)[:, :6], layer(x[:, :6]))


@pytest.mark.parametrize("options", [{"use_flash_attn": True, "window_size": (4, 0)}, {"num_heads_kv": 2}])
@torch.no_grad()
def test_decoding_through_a_layers_cache_equals_one_pass(options):
    layer, x = MHA(64, 4, causal=True, layer_idx=0, rotary_emb_dim=8, **options), torch.randn(2, 9, 64)
    state = InferenceParams(16, 3, batch_size_offset=1)
    pieces = []
    for state.seqlen_offset, end in ((0, 6), (6, 7), (7, 9)):  # noqa: B020
        pieces.append(layer(x[:, state.seqlen_offset : end], inference_params=state))
    torch.testing.assert_close(torch.cat(pieces, 1), layer(x))


@pytest.mark.parametrize("use_flash_attn", [False, True])
@torch.no_grad()
def test_each_sequence_decodes_from_its_own_length(use_flash_attn):
    layer = MHA(64, 4, causal=True, layer_idx=0, rotary_emb_dim=8, use_flash_attn=use_flash_attn)
    x, state = torch.randn(2, 8, 64), InferenceParams(16, 2)
    layer(x[:, :6], inference_params=state)
    state.seqlen_offset, state.lengths_per_sample = 6, torch.tensor([3, 6], dtype=torch.int32)

    def next_two(whole):
        return torch.stack((whole[0, 3:5], whole[1, 6:8]))

    torch.testing.assert_close(layer(next_two(x), inference_params=state), next_two(layer(x)))


def test_a_prompt_that_fills_a_cache_has_a_gradient():
    layer = MHA(64, 4, causal=True, layer_idx=0, rotary_emb_dim=8, use_flash_attn=True)
    x = torch.randn(2, 9, 64, requires_grad=True)
    cached = with_gradients(lambda x: layer(x, inference_params=InferenceParams(16, 2)), x)
    torch.testing.assert_close(cached, with_gradients(layer, x))


def test_a_client_may_widen_the_kv_heads_after_construction():
    layer, wide, x = MHA(64, 4, 2), MHA(64, 4), torch.randn(2, 9, 64)
    layer.num_heads_kv, layer.Wqkv, layer.out_proj = 4, wide.Wqkv, wide.out_proj
    assert torch.equal(layer(x), wide(x))


def test_a_clients_own_layer_can_use_the_cache():
    kv, state = torch.randn(2, 5, 2, 3, 8), InferenceParams(16, 4)
    _update_kv_cache(kv[:, :4], state, 7)
    state.seqlen_offset = 4
    assert torch.equal(_update_kv_cache(kv[:, 4:], state, 7), kv)
    assert state.key_value_memory_dict[7].shape == (4, 16, 2, 3, 8)
