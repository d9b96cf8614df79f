"""Models with masks and biases, against eager attention in loss and gradients, by both routes to these kernels."""

import copy

import pytest
import torch
from torch.nn.attention import activate_flash_attention_impl

import flash_attn
from tests.api.test_sdpa import restore

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.native

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.1}
VISION = SIZES | {"num_attention_heads": 1, "image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
IMAGE, LENGTH = 127, 70
PYTORCHS_KERNELS = "aten::_scaled_dot_product_", "aten::_flash_attention", "aten::_efficient_attention"


def padded_text(side="right"):
    tokens, live = torch.randint(3, 120, (2, LENGTH)), torch.arange(LENGTH) < torch.tensor([[LENGTH], [41]])
    live = live.flip(1) if side == "left" else live
    predicted = live & live.roll(1, 1)
    return {"input_ids": tokens, "attention_mask": live.long(), "labels": tokens.where(predicted, -100)}


def with_images(starts):
    inputs = padded_text()
    is_image = (torch.arange(LENGTH) - torch.tensor(starts)[:, None]).floor_divide(4) == 0
    inputs["input_ids"] = inputs["input_ids"].masked_fill(is_image, IMAGE)
    return inputs | {"pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": is_image.long()}


def llama():
    return transformers.AutoModelForCausalLM, transformers.LlamaConfig(**TEXT), padded_text("left")


def bert():
    config = transformers.BertConfig(**SIZES, num_attention_heads=1, initializer_range=0.1)
    return transformers.AutoModelForMaskedLM, config, padded_text()


def t5():
    config = transformers.T5Config(
        vocab_size=128, d_model=64, d_ff=64, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return transformers.AutoModelForSeq2SeqLM, config, padded_text() | {"labels": torch.randint(3, 120, (2, 30))}


def llama4():
    config = transformers.Llama4TextConfig(
        **TEXT, intermediate_size_mlp=64, num_local_experts=2, attention_chunk_size=24
    )
    return transformers.AutoModelForCausalLM, config, padded_text("left")


def gemma3():
    text = TEXT | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION, image_token_index=IMAGE, mm_tokens_per_image=4
    )
    return transformers.AutoModelForImageTextToText, config, with_images([2, 30])


def paligemma():
    config = transformers.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma"}, vision_config=VISION, image_token_index=IMAGE, projection_dim=64
    )
    suffix = torch.arange(LENGTH) >= torch.tensor([[9], [20]])
    return transformers.AutoModelForImageTextToText, config, with_images([0, 0]) | {"token_type_ids": suffix.long()}


def swin():
    config = transformers.SwinConfig(image_size=56, embed_dim=64, depths=[2], num_heads=[2], initializer_range=0.1)
    inputs = {"pixel_values": torch.randn(2, 3, 56, 56), "labels": torch.tensor([0, 1])}
    return transformers.AutoModelForImageClassification, config, inputs


def gpt_oss():
    config = transformers.GptOssConfig(**TEXT, sliding_window=16, num_local_experts=2, num_experts_per_tok=2)
    return transformers.AutoModelForCausalLM, config, padded_text("left")


def step(auto, config, inputs, attention, device, dtype):
    """The loss, the gradients by name, and the names of the ops that ran."""
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), attn_implementation=attention).eval()
    for weight in model.parameters():  # Some tables and projections start as zeros.
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.2)
    model.to(device, dtype)
    inputs = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = model(**inputs).loss
        loss.backward()
    gradients = {name: x.grad.float() for name, x in model.named_parameters() if x.grad is not None}
    return loss.item(), gradients, {event.name for event in profile.events()}


def distance(actual, expected, names):
    wanted = torch.cat([expected[name].flatten() for name in names])
    return (torch.cat([actual[name].flatten() for name in names]) - wanted).norm() / wanted.norm()


@pytest.mark.parametrize("route", ["registered", "switch"])
@pytest.mark.parametrize("family", [llama, bert, t5, llama4, gemma3, paligemma, swin, gpt_oss])
def test_a_model_matches_eager_on_these_kernels(backend, family, route):
    if family is gpt_oss and route == "switch":
        pytest.skip("SDPA has no sinks, so transformers does not offer it for this model")
    dtype = torch.bfloat16 if backend.is_gpu else torch.float32
    backend.require(dtype=dtype, head_dim=64, attn_mask=True, backward=True)
    case = family()
    expected_loss, expected, _ = step(*case, "eager", backend.device, torch.float32)
    plain_loss, plain, _ = (
        step(*case, "eager", backend.device, dtype) if backend.is_gpu else (expected_loss, expected, 0)
    )
    if route == "switch":
        activate_flash_attention_impl("flash_attn")
    try:
        attention = "sdpa" if route == "switch" else flash_attn.register_with_transformers()
        loss, gradients, ran = step(*case, attention, backend.device, dtype)
    finally:
        restore()

    assert "flash_attn::fwd" in ran and any(name.startswith("flash_attn::") and "bwd" in name for name in ran)
    assert not [name for name in ran if name.startswith(PYTORCHS_KERNELS) and "overrideable" not in name]
    assert abs(loss - expected_loss) <= 2 * abs(plain_loss - expected_loss) + max(torch.finfo(dtype).eps, 1e-5) * loss
    assert gradients.keys() == expected.keys()
    biases = [name for name in expected if "relative_" in name or "sinks" in name]
    assert bool(biases) == (family in (t5, swin, gpt_oss))
    for names in filter(None, (list(expected), biases)):
        assert distance(gradients, expected, names) <= 3 * distance(plain, expected, names) + 1e-4


@pytest.mark.parametrize("window", [None, 16])
def test_generate_batch_gives_eagers_tokens(window):
    if not hasattr(transformers.ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        pytest.skip("this release of transformers batches only its own attention functions")
    config = transformers.MistralConfig(**TEXT, sliding_window=window)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    prompts = [torch.randint(3, 128, (length,)).tolist() for length in (37, 5, 20)]
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [model.generate(torch.tensor([x]), generation_config=settings)[0, len(x) :].tolist() for x in prompts]

    model.set_attn_implementation(flash_attn.register_with_transformers())
    calls = []
    kernel = flash_attn._integrations.transformers.attention.flash_attn_varlen_func
    # The long prompt takes two steps, beside the others' decoding. They run on a thread that a profiler would not see.
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "flash_attn._integrations.transformers.attention.flash_attn_varlen_func",
            lambda *arguments, **options: calls.append(1) or kernel(*arguments, **options),
        )
        outputs = model.generate_batch(prompts, settings, continuous_batching_config=batching, progress_bar=False)
    assert [output.generated_tokens for output in outputs.values()] == expected
    assert len(calls) >= 2 * 6 and model.config._attn_implementation == "fa2"
