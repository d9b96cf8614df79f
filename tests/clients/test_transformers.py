"""transformers' models against their own eager attention."""

import copy

import pytest
import torch

import flash_attn

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.native

LENGTHS = (70, 23, 41)
SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # Large enough for attention to be far from uniform.
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 16},
    "gemma2": {"sliding_window": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "gpt_oss": {"sliding_window": 16, "num_local_experts": 2, "num_experts_per_tok": 2},  # It has sinks.
}


def small_model(family, device="cpu"):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device)


def batch_of(sequences, layout):
    """The same predictions in each layout: a sequence's first token is never a label."""
    labels = [torch.cat((tokens.new_tensor([-100]), tokens[1:])) for tokens in sequences]
    positions = [torch.arange(len(tokens), device=tokens.device) for tokens in sequences]
    if layout == "packed":
        parts = {"input_ids": sequences, "labels": labels, "position_ids": positions}
        return {name: torch.cat(rows)[None] for name, rows in parts.items()}

    def padded(rows, filler=0):
        return torch.nn.utils.rnn.pad_sequence(rows, True, filler, padding_side=layout)

    mask = padded([torch.ones_like(tokens) for tokens in sequences])
    return {
        "input_ids": padded(sequences),
        "labels": padded(labels, -100),
        "position_ids": padded(positions),
        "attention_mask": mask,
    }


def loss_and_gradients(model, attention, batch, parameters=None):
    model.set_attn_implementation(attention)
    assert model.config._attn_implementation == attention
    loss = model(**batch, use_cache=False).loss
    gradients = torch.autograd.grad(loss, parameters or list(model.parameters()))
    return loss.item(), torch.cat([gradient.flatten().float() for gradient in gradients])


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_errs_no_more_than_eager(backend, family, layout, attention):
    for backward in (False, True):
        softcap = FAMILIES[family].get("attn_logit_softcapping", 0.0)
        backend.require(dtype=torch.bfloat16, head_dim=64, varlen=True, softcap=softcap, backward=backward)
    model = small_model(family, backend.device)
    narrow = copy.deepcopy(model).bfloat16()
    sequences = [torch.randint(128, (length,), device=backend.device) for length in LENGTHS]
    exact_loss, exact = loss_and_gradients(model, "eager", batch_of(sequences, "right"))
    _, plain = loss_and_gradients(narrow, "eager", batch_of(sequences, "right"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss, ours = loss_and_gradients(narrow, attention, batch_of(sequences, layout))
    assert "flash_attn::_bwd_into" in {event.name for event in profile.events()}
    assert loss == pytest.approx(exact_loss, rel=2**-8)
    assert distance(ours, exact) <= 2 * distance(plain, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["left", "packed"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_flash_attention_2_errs_no_more_than_eager(backend, family, layout):
    assert_errs_no_more_than_eager(backend, family, layout, "flash_attention_2")


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_registered_name_matches_eager(family, layout):
    model, sequences = small_model(family), [torch.randint(128, (length,)) for length in LENGTHS]
    expected_loss, expected = loss_and_gradients(model, "eager", batch_of(sequences, "right"))
    loss, gradients = loss_and_gradients(model, flash_attn.register_with_transformers(), batch_of(sequences, layout))
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert distance(gradients, expected) < 1e-4


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_registered_name_generates_eagers_tokens(family, cache):
    model = small_model(family).eval()
    prompts = batch_of([torch.randint(3, 128, (length,)) for length in (13, 5)], "left")

    def generate(attention):
        model.set_attn_implementation(attention)
        inputs = {name: prompts[name] for name in ("input_ids", "attention_mask")}
        return model.generate(**inputs, max_new_tokens=8, do_sample=False, cache_implementation=cache, pad_token_id=0)

    assert torch.equal(generate(flash_attn.register_with_transformers()), generate("eager"))


def test_the_registered_name_keeps_every_query_of_padded_cross_attention():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    model = transformers.BartModel(transformers.BartConfig(vocab_size=128, d_model=64, init_std=0.2, **sizes)).eval()
    tokens, mask = torch.randint(128, (2, 9)), torch.arange(9) < torch.tensor([[9], [4]])
    outputs = []
    for attention in (flash_attn.register_with_transformers(), "eager"):
        model.set_attn_implementation(attention)
        outputs.append(model(tokens, mask, decoder_input_ids=tokens, use_cache=False).last_hidden_state)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_pretrained_weights_match_eager(pretrained):
    model, tokenizer = pretrained
    texts = ["Rivers carry sand from the mountains down to the sea.", "Bread rises in a warm kitchen."]
    sequences = [torch.tensor(tokens) for tokens in tokenizer(texts).input_ids]
    first_layer = list(model.model.layers[0].parameters())  # Its gradients pass through every other layer.
    expected_loss, expected = loss_and_gradients(model, "eager", batch_of(sequences, "right"), first_layer)
    for layout in ("left", "packed"):
        name = flash_attn.register_with_transformers()
        loss, gradients = loss_and_gradients(model, name, batch_of(sequences, layout), first_layer)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert distance(gradients, expected) < 1e-4


def test_pretrained_weights_generate_eagers_text_with_a_static_cache(pretrained):
    model, tokenizer = pretrained
    model.set_attn_implementation(flash_attn.register_with_transformers())
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=2, do_sample=False, cache_implementation="static")
    assert tokenizer.decode(tokens[0]) == "The capital of France is Paris."
