"""Decodes a small DeepSeek-V3 with absorbed weights, and compares its tokens with those of eager attention.

DeepSeek caches one latent vector for each token, from which a matrix makes every head's key and value. Eager attention
applies that matrix to the whole cache at each step. Here its two halves are absorbed into the query and the output
instead, so attention runs on the cache as it is. The weights are random, so nothing is downloaded.

    python examples/latent_decoding.py [--new-tokens N]
"""

import argparse
import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

from flash_attn import flash_attn_with_kvcache

LATENT, ROTARY = 512, 64


class AbsorbedAttention(nn.Module):
    """Takes the place of one of the model's attention layers, and keeps that layer's cache."""

    def __init__(self, layer: Any, batch: int, capacity: int) -> None:
        super().__init__()
        self.layer = layer
        by_head = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1))
        self.to_keys, self.to_values = by_head.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
        self.cache = by_head.new_empty(batch, capacity, 1, LATENT + ROTARY)
        self.cached = 0

    def forward(self, hidden_states: Tensor, position_embeddings: Any, **others: Any) -> tuple[Tensor, None]:
        layer = self.layer
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden_states))).unflatten(-1, (layer.num_heads, -1))
        q_plain, q_rotary = q.split([layer.qk_nope_head_dim, ROTARY], dim=-1)
        latent, k_rotary = layer.kv_a_proj_with_mqa(hidden_states)[:, :, None].split([LATENT, ROTARY], dim=-1)
        cos, sin = position_embeddings
        q_rotary, k_rotary = apply_rotary_pos_emb_interleave(q_rotary, k_rotary, cos, sin, unsqueeze_dim=2)
        out = flash_attn_with_kvcache(
            torch.cat((torch.einsum("bshd,hdc->bshc", q_plain, self.to_keys), q_rotary), dim=-1),
            k_cache=self.cache,
            v_cache=self.cache[..., :LATENT],
            k=torch.cat((layer.kv_a_layernorm(latent), k_rotary), dim=-1),
            cache_seqlens=self.cached,
            softmax_scale=layer.scaling,  # That of the model's own head size, and not of 576.
            causal=True,
        )
        self.cached += q.shape[1]
        return layer.o_proj(torch.einsum("bshc,hdc->bshd", out, self.to_values).flatten(2)), None


def small_model() -> Any:
    sizes: dict[str, Any] = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 6}
    model = DeepseekV3ForCausalLM(DeepseekV3Config(**sizes, initializer_range=0.1, eos_token_id=None))
    model.set_attn_implementation("eager")
    return model.eval()


@torch.no_grad()
def generate(model: Any, prompts: Tensor, new_tokens: int) -> Tensor:
    """The greedy tokens that follow each prompt. The first step is the prefill."""
    model = copy.deepcopy(model)
    for block in model.model.layers:
        block.self_attn = AbsorbedAttention(block.self_attn, len(prompts), prompts.shape[1] + new_tokens)
    tokens, cached = prompts, 0
    for _ in range(new_tokens):
        positions = torch.arange(cached, tokens.shape[1], device=tokens.device)
        logits = model(tokens[:, cached:], position_ids=positions[None], use_cache=False).logits
        tokens, cached = torch.cat((tokens, logits[:, -1:].argmax(-1)), dim=1), tokens.shape[1]
    return tokens[:, prompts.shape[1] :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--new-tokens", type=int, default=16)
    new_tokens = parser.parse_args().new_tokens
    if new_tokens < 1:
        parser.error(f"--new-tokens is {new_tokens}; it must be at least 1")
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    model, prompts = small_model().to(device, dtype), torch.randint(256, (2, 70)).to(device)
    absorbed = generate(model, prompts, new_tokens)
    eager = model.generate(prompts, max_new_tokens=new_tokens, do_sample=False)[:, prompts.shape[1] :]
    print(f"absorbed  {absorbed.tolist()}\neager     {eager.tolist()}")
    return 0 if torch.equal(absorbed, eager) else 1


if __name__ == "__main__":
    sys.exit(main())
