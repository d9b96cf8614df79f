"""A layer's results depend on its arguments and weights, not on how it was built, cast or called before."""

import pytest
import torch

from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.modules.mha import MHA
from tests.api.common import with_gradients

POSITIONS = {
    "rotary": {"rotary_emb_dim": 8},
    "xpos": {"rotary_emb_dim": 8, "rotary_emb_scale_base": 16},
    "alibi": {"use_alibi": True},
}


def layer(kind, **options):
    return MHA(96, 12, causal=True, use_flash_attn=True, **POSITIONS[kind], **options)


def materialised(kind, weights):
    module = layer(kind, device="meta").to_empty(device="cpu")
    module.load_state_dict(weights)
    return module


def assigned(kind, weights):
    with torch.device("meta"):
        module = layer(kind)
    module.load_state_dict(weights, assign=True)
    return module.cpu()


def cast_and_back(kind, weights):
    module = layer(kind).bfloat16().to("meta").to_empty(device="cpu").float()
    module.load_state_dict(weights)
    return module


@pytest.mark.parametrize("build", [materialised, assigned, cast_and_back])
@pytest.mark.parametrize("kind", POSITIONS)
def test_a_loaded_layer_gives_the_saved_layers_output(kind, build):
    saved, x = layer(kind), torch.randn(2, 40, 96)
    assert torch.equal(build(kind, saved.state_dict())(x), saved(x))


@pytest.mark.parametrize("kind", POSITIONS)
def test_transformers_loads_a_model_made_of_these_layers(kind, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer = layer(kind)
            self.post_init()

    saved, x = Model(transformers.PretrainedConfig()), 8 * torch.randn(2, 40, 96)
    saved.save_pretrained(tmp_path)
    assert torch.equal(Model.from_pretrained(tmp_path).layer(x), saved.layer(x))


@pytest.mark.parametrize("way", ["assigned", "in_place", "buffer"])
def test_a_users_frequencies_are_kept(way):
    module, expected, x = RotaryEmbedding(8), RotaryEmbedding(8, base=100), torch.randn(1, 9, 3, 2, 8)
    if way == "assigned":
        module.inv_freq = expected.inv_freq
    elif way == "in_place":
        module.inv_freq.copy_(expected.inv_freq)
    else:
        module.register_buffer("inv_freq", expected.inv_freq, persistent=False)
    assert torch.equal(module.cpu()(x.clone()), expected(x))


def test_xpos_scores_do_not_change_as_the_tables_grow():
    qkv = torch.randn(1, 1024, 3, 1, 16)

    def scores(*ends):
        module = RotaryEmbedding(16, scale_base=512)
        parts = [module(qkv[:, a:b].clone(), seqlen_offset=a) for a, b in zip((0, *ends), ends, strict=False)]
        q, k, _ = torch.cat(parts, 1)[0, :, :, 0].unbind(1)
        return (q @ k.T).tril()

    torch.testing.assert_close(scores(512, 1023, 1024), scores(1024), atol=1e-4, rtol=1e-4)


def test_xpos_refuses_positions_that_overflow():
    module, qkv = RotaryEmbedding(16, scale_base=4), torch.zeros(1, 100, 3, 1, 16, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="xPos with scale_base 4 overflows torch.float16"):
        module(qkv)
    assert module(qkv[:, :70]).isfinite().all()


def test_a_short_call_in_another_dtype_does_not_shorten_the_tables():
    module, x = RotaryEmbedding(8), torch.randn(1, 2, 3, 1, 8)
    expected = module(x.clone(), seqlen_offset=torch.tensor([50]), max_seqlen=64)
    module(x.bfloat16())
    assert torch.equal(module(x, seqlen_offset=torch.tensor([50])), expected)


@pytest.mark.native
@pytest.mark.parametrize("compiled_inference", [False, True])
@pytest.mark.parametrize("kind", ["rotary", "xpos"])
def test_compiled_training_follows_inference(kind, compiled_inference):
    torch.compiler.reset()
    module, x = layer(kind), torch.randn(2, 9, 96, requires_grad=True)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        (compiled if compiled_inference else module)(x.detach())
    torch.testing.assert_close(with_gradients(compiled, x), with_gradients(module, x))


@pytest.mark.gpu
def test_a_graph_outlives_the_tables_that_it_captured(backend):
    module, x = RotaryEmbedding(8).to(backend.device), torch.randn(1, 9, 3, 1, 8, device=backend.device)
    expected, graph = module(x.clone()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = module(x.clone())
    module(x.clone(), max_seqlen=4096)
    litter = [torch.full((9, 4), torch.nan, device=backend.device) for _ in range(64)]
    graph.replay()
    assert torch.equal(out, expected) and litter


@pytest.mark.gpu
def test_constants_follow_weights_that_were_assigned_on_a_gpu(backend):
    saved = MHA(256, 4, use_alibi=True, rotary_emb_dim=8, use_flash_attn=True).to(backend.device, torch.bfloat16)
    loaded = MHA(256, 4, use_alibi=True, rotary_emb_dim=8, use_flash_attn=True, device="meta")
    loaded.load_state_dict(saved.state_dict(), assign=True)
    x = torch.randn(2, 9, 256).to(backend.device, torch.bfloat16).requires_grad_()
    with torch.inference_mode():
        loaded(x)
    torch.testing.assert_close(with_gradients(loaded, x), with_gradients(saved, x))
