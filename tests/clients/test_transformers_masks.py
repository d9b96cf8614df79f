"""Under register_with_transformers(), each query sees the keys that it sees in eager attention."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import flash_attn

transformers = pytest.importorskip("transformers")
from flash_attn._integrations.transformers import masks  # noqa: E402
from flash_attn._integrations.transformers.attention import attention  # noqa: E402

pytestmark = pytest.mark.native

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.1}
VISION = SIZES | {"num_attention_heads": 1, "image_size": 8, "patch_size": 4, "num_hidden_layers": 1}


def pair(config, auto=transformers.AutoModelForCausalLM):
    """The same model with this attention and with eager attention."""
    models = []
    for name in (flash_attn.register_with_transformers(), "eager"):
        torch.manual_seed(0)
        models.append(auto.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    return models


def llama():
    return pair(transformers.LlamaConfig(**TEXT))


def assert_same_logits(models, live=..., **inputs):
    ours, eager = (model(**inputs).logits[live] for model in models)
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


def generated_logits(model, tokens, **options):
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens, pad_token_id=0, eos_token_id=None, **settings, **options).logits)


def test_the_unused_slots_of_a_static_cache_are_hidden():
    tokens = torch.randint(3, 128, (2, 7))
    ours, eager = (generated_logits(model, tokens, cache_implementation="static") for model in llama())
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


def test_a_model_with_attention_code_of_its_own_gets_eagers_mask():
    models = pair(transformers.BloomConfig(vocab_size=128, hidden_size=64, initializer_range=0.2))
    assert_same_logits(models, input_ids=torch.randint(128, (2, 9)))


def test_a_mask_made_with_vmap_can_be_read():
    arguments = {"inputs_embeds": torch.randn(2, 6, 8), "attention_mask": None}
    arguments["and_mask_function"] = lambda batch, head, query, key: query // 2 >= key // 2
    ours, eager = (transformers.masking_utils.create_bidirectional_mask(x.config, **arguments) for x in llama())
    assert (ours == 0).equal(eager == 0)
    with pytest.raises(NotImplementedError, match="reads its mask as booleans"):
        ours.logical_not()


def test_is_causal_counts_only_in_a_model_that_declares_another_attention():
    """BridgeTower's image layers say that they are causal, get no mask, and see everything in eager attention."""
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention

    q, config = torch.randn(1, 2, 5, 8), transformers.BridgeTowerTextConfig(hidden_size=16, num_attention_heads=2)
    layers = {False: BridgeTowerSelfAttention(config, is_causal=True), True: llama()[0].model.layers[0].self_attn}
    for causal, layer in layers.items():
        expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=causal).transpose(1, 2)
        for attend in (attention, torch.compile(attention, fullgraph=True, backend="eager")):
            torch.testing.assert_close(attend(layer, q, q, q, None)[0], expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("lengths", [[6], [9, 6], [7, 6]])
@pytest.mark.parametrize("window", [None, 5])
def test_padding_tokens_see_what_they_do_in_eager_attention(monkeypatch, window, lengths, mode):
    """FLUX.2, for one, conditions on its text encoder's states at every position."""
    monkeypatch.setattr("flash_attn._integrations.transformers.attention.attend_densely", None)
    models = pair(transformers.MistralConfig(**TEXT, sliding_window=window))
    live = torch.arange(9) < torch.tensor(lengths)[:, None]
    with mode():
        assert_same_logits(models, input_ids=torch.randint(128, live.shape), attention_mask=live)


def test_an_image_prefix_sees_itself_whole():
    config = transformers.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma"}, vision_config=VISION, image_token_index=127, projection_dim=64
    )
    tokens, suffix = torch.randint(127, (2, 12)), torch.arange(12) >= torch.tensor([[6], [9]])
    tokens[:, :4] = 127
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": suffix.long()}
    assert_same_logits(pair(config, transformers.AutoModelForImageTextToText), **inputs)


def test_chunks_count_from_each_sequences_first_token():
    config = transformers.Llama4TextConfig(
        **TEXT, intermediate_size_mlp=64, num_local_experts=2, attention_chunk_size=4
    )
    tokens, mask = torch.randint(3, 128, (2, 11)), (torch.arange(11) >= torch.tensor([[0], [3]])).long()
    ours, eager = (generated_logits(model, tokens, attention_mask=mask) for model in pair(config))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


def test_packed_sequences_stay_apart_with_a_cache_too():
    (ours, eager), tokens, positions = llama(), torch.randint(128, (1, 7)), torch.tensor([[0, 1, 2, 0, 0, 1, 2]])
    expected = torch.cat([eager(part).logits for part in tokens.split([3, 1, 3], 1)], 1)
    torch.testing.assert_close(ours(tokens, position_ids=positions, use_cache=True).logits, expected)


def test_a_mask_that_is_only_passed_on_is_never_computed(monkeypatch):
    monkeypatch.setattr(masks, "_eager_mask", None)
    monkeypatch.setattr(masks, "_BLOCK_ELEMENTS", 50)
    models, mask = llama(), torch.arange(9) >= torch.tensor([[0], [3]])
    for model in models:
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
    assert_same_logits(models, mask, input_ids=torch.randint(128, (2, 9)), attention_mask=mask)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mask_that_a_model_changes_in_place_counts_as_changed(mode):
    def hide_a_key(layer, arguments, keywords):
        keywords["attention_mask"][:, :, :, 2] = -torch.inf

    models = llama()
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with mode():
        assert_same_logits(models, input_ids=torch.randint(128, (2, 9)))


def test_a_mask_made_for_inference_also_serves_a_gradient():
    live, (q, k) = torch.arange(6) >= torch.tensor([[0], [2]]), torch.randn(2, 2, 1, 6, 8, requires_grad=True)
    config = llama()[0].config
    with torch.no_grad():
        mask = transformers.masking_utils.create_bidirectional_mask(config, q[:, 0], live)
    out = attention(None, q, k, k, mask)[0].transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k, live[:, None, None])
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), (q, k)) for x in (out, expected)))


@pytest.mark.parametrize("padded", [None, "left", "right"])
def test_a_compiled_model_is_right(padded):
    torch.compiler.reset()
    (ours, eager), mask = llama(), torch.arange(9) >= torch.tensor([[0], [3 if padded else 0]])
    mask = mask.flip(1) if padded == "right" else mask
    inputs = {"input_ids": torch.randint(128, (2, 9)), "attention_mask": mask if padded else None}
    assert_same_logits((torch.compile(ours, backend="eager"), eager), mask, **inputs)


def test_one_graph_serves_every_step_of_a_static_cache():
    torch.compiler.reset()
    (ours, eager), tokens, graphs = llama(), torch.randint(3, 128, (2, 7)), []
    compiled = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda g, _: graphs.append(g) or g)
    compiled._compile_all_devices = True
    options = {"attention_mask": (torch.arange(7) >= torch.tensor([[0], [3]])).long(), "cache_implementation": "static"}
    actual = generated_logits(ours, tokens, compile_config=compiled, **options)
    torch.testing.assert_close(actual, generated_logits(eager, tokens, **options), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


@st.composite
def patterns(draw):
    """A boolean mask, and whether it is of a kind that the kernels need not read."""
    queries = draw(st.integers(1, 12))
    keys = queries + draw(st.integers(0, 5))
    at, key = torch.arange(queries)[:, None] + draw(st.integers(0, keys - queries)), torch.arange(keys)
    size = draw(st.integers(1, 6))
    noise = torch.rand(2, queries, keys, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    kinds = {
        "full": key >= 0,
        "causal": key <= at,
        "window": (key <= at) & (key > at - size),
        "chunks": (key <= at) & (key // size == at // size),
        "prefix": (key <= at) | (key < size),
        "blocks": key // size <= at // size,
        "band": (key - at).abs() <= size,
        "noise": noise < 0.7,
    }
    padded = torch.tensor([0, draw(st.integers(0, keys))])[:, None, None]
    paddings = {"left": key >= padded, "right": key < keys - padded, "holes": noise[:, :1] < 0.8}
    kind, padding = draw(st.sampled_from(list(kinds))), draw(st.sampled_from(list(paddings)))
    windowed = kind in ("full", "causal", "window", "band") and at[-1] == keys - 1
    unread = windowed or (kind not in ("band", "noise") and padding == "left")
    return (kinds[kind] & paddings[padding]).expand(2, queries, keys)[:, None], unread


@given(patterns(), st.booleans(), st.booleans())
def test_any_mask_is_applied_exactly(pattern, training, additive):
    mask, ragged = pattern
    q, k, v = (torch.randn(2, 2, mask.shape[axis], 8, requires_grad=True) for axis in (2, 3, 3))
    given = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf) if additive else mask
    with torch.set_grad_enabled(training), pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_WORTH_EXAMINING", 0)
        if additive and ragged:
            patch.setattr("flash_attn._integrations.transformers.attention.attend_densely", None)
        out, _ = attention(None, q, k, v, given)
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
    expected = exact.float().transpose(1, 2)
    torch.testing.assert_close(out, expected)
    if training and mask.any():
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, expected)))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("kind", ["bias", "by head", "longer"])
def test_a_mask_with_values_or_heads_is_added(monkeypatch, kind, biased):
    monkeypatch.setattr(masks, "_WORTH_EXAMINING", 0)
    q, bias = torch.randn(2, 2, 4, 8), torch.randn(1, 2, 4, 4) if biased else None
    mask = {
        "bias": torch.randn(2, 1, 4, 4),
        "by head": torch.rand(1, 2, 4, 4) < 0.7,
        "longer": torch.randn(2, 1, 1, 6),
    }[kind]
    added = mask[..., :4] if mask.is_floating_point() else mask.float().log()
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, added + bias if biased else added)
    torch.testing.assert_close(attention(None, q, q, q, mask, position_bias=bias)[0], expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("mask", "extras", "message"),
    [
        (torch.ones(1, 4), {}, r"has shape \(1, 4\)"),
        (None, {"block_indices": torch.zeros(1, 2, 4, 1)}, "takes block_indices"),
    ],
)
def test_what_the_kernels_cannot_apply_is_refused(mask, extras, message):
    with pytest.raises(NotImplementedError, match=message):
        attention(None, *torch.randn(3, 1, 2, 4, 8), mask, **extras)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generation_on_a_gpu_errs_no_more_than_eager(backend, family):
    torch.compiler.reset()
    models = pair(transformers.AutoConfig.for_model(family, **TEXT, sliding_window=32 if family == "mistral" else None))
    ours, exact = (model.to(backend.device) for model in models)
    tokens, mask = torch.randint(3, 128, (2, 70)), (torch.arange(70) >= torch.tensor([[0], [33]])).long()
    options = {"attention_mask": mask.to(backend.device), "prefix_allowed_tokens_fn": lambda row, tokens: [5]}
    expected = generated_logits(exact, tokens.to(backend.device), **options)
    plain = generated_logits(exact.bfloat16(), tokens.to(backend.device), **options)
    for cache in (None, "static"):  # With a static cache, generate() compiles its step into a CUDA graph.
        actual = generated_logits(ours.bfloat16(), tokens.to(backend.device), cache_implementation=cache, **options)
        assert (actual - expected).norm() <= 2 * (plain - expected).norm()
