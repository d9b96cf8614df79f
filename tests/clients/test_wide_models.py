"""Models with head size 512 or with MLA, against their own eager attention."""

import copy
import sys

import pytest
import torch
from torch.nn.attention import activate_flash_attention_impl

import flash_attn
from tests.api.test_sdpa import BACKWARD_OPS, recording, restore
from tests.clients.test_transformers import batch_of, distance, loss_and_gradients, transformers

pytestmark = pytest.mark.native


def require(backend):
    for backward in (False, True):
        backend.require(head_dim=512, seqlen_q=70, varlen=True, backward=backward)


def gemma_4(device):
    """Its first layer has a window and heads of 256, and its second sees everything with heads of 512."""
    sizes = {"vocab_size": 128, "vocab_size_per_layer_input": 128, "hidden_size": 64, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 16}
    config = transformers.AutoConfig.for_model(
        "gemma4_text", **sizes, layer_types=["sliding_attention", "full_attention"], hidden_size_per_layer_input=8
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device)
    assert model.model.layers[1].self_attn.head_dim == 512
    # Gemma 4 does not scale its scores, and its trained norms are small.
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data.fill_(0.1)
    return model


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_gemma_4_trains_with_no_more_error_than_eager(backend, layout):
    require(backend)
    model = gemma_4(backend.device)
    narrow = copy.deepcopy(model).bfloat16()
    sequences = [torch.randint(128, (length,), device=backend.device) for length in (70, 23)]
    exact_loss, exact = loss_and_gradients(model, "eager", batch_of(sequences, "right"))
    _, plain = loss_and_gradients(narrow, "eager", batch_of(sequences, "right"))
    loss, ours = loss_and_gradients(narrow, flash_attn.register_with_transformers(), batch_of(sequences, layout))
    assert loss == pytest.approx(exact_loss, rel=2**-8)
    assert distance(ours, exact) <= 2 * distance(plain, exact)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma_4_generates_eagers_tokens(backend, cache):
    dtype = torch.float16 if backend.is_gpu else torch.float32
    backend.require(head_dim=512, dtype=dtype, seqlen_q=1)
    model = gemma_4(backend.device).to(dtype).eval()
    prompts = batch_of([torch.randint(3, 128, (length,)).to(backend.device) for length in (30, 5)], "left")

    def generate(attention):
        model.set_attn_implementation(attention)
        return model.generate(
            prompts["input_ids"], attention_mask=prompts["attention_mask"], max_new_tokens=6, do_sample=False,
            cache_implementation=cache, disable_compile=True, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip

    ours, eager = generate(flash_attn.register_with_transformers()), generate("eager")
    assert torch.equal(ours.sequences, eager.sequences)
    assert distance(torch.stack(ours.logits), torch.stack(eager.logits)) < (1e-2 if backend.is_gpu else 1e-4)


def test_an_autoencoder_runs_through_the_sdpa_switch(backend):
    diffusers = pytest.importorskip("diffusers")
    require(backend)
    model = diffusers.AutoencoderKL(block_out_channels=(512,), layers_per_block=0).to(backend.device)
    narrow, latents = copy.deepcopy(model).bfloat16(), torch.randn(1, 4, 9, 9, device=backend.device)

    def run(model):
        image = model.decode(latents.to(model.dtype)).sample.float()
        return image, torch.autograd.grad(image.square().sum(), model.decoder.mid_block.attentions[0].to_q.weight)[0]

    activate_flash_attention_impl("flash_attn")
    try:
        with recording() as ran:
            results = run(narrow)
    finally:
        restore()
    assert ran & BACKWARD_OPS
    for ours, plain, exact in zip(results, run(narrow), run(model), strict=True):
        assert distance(ours, exact) <= 2 * distance(plain, exact)


def test_the_latent_example_gets_eagers_tokens(monkeypatch, capsys):
    from examples import latent_decoding

    monkeypatch.setattr(sys, "argv", ["latent_decoding.py", "--new-tokens=6"])
    assert latent_decoding.main() == 0
    absorbed, eager = (line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines())
    assert absorbed == eager and len(set(absorbed.split())) > 6
